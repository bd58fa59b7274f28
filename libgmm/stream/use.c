// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "adopt/region.h"
#include "stream/use.h"

int use_create(struct gmm_stream *stream, struct use **out)
{
	*out = malloc(sizeof(**out));
	if (!*out)
		return no_memory();
	**out = (struct use){ .stream = stream,
			      .serial = stream->gmm->serial,
			      .tenancy = stream->tenancy };
	return 0;
}

/* Under the storage's lock. It may be that of a stream which had the same struct before. */
static struct use *find_use(const struct storage *s, const struct gmm_stream *stream)
{
	struct use *use = s->state & STORAGE_DECLARED ? s->uses : NULL;

	while (use && (use->stream != stream || use->serial != stream->gmm->serial))
		use = use->next;
	return use;
}

bool is_declared_on(struct storage *s, const struct gmm_stream *stream)
{
	struct storage *owner = storage_owner(s);
	const struct use *use;
	bool declared;

	spin_lock(&owner->lock);
	use = find_use(owner, stream);
	declared = use && use->tenancy == stream->tenancy;
	spin_unlock(&owner->lock);
	return declared;
}

struct own_work {
	const struct gmm_stream *stream;
	bool declared, touched;
};

static void note_own_work(struct storage *s, void *arg)
{
	struct own_work *work = arg;

	work->declared |= is_declared_on(s, work->stream);
	work->touched |= storage_touched(s);
}

bool may_write_unseen(struct storage *s, const struct gmm_stream *stream)
{
	struct own_work work = { stream };

	if (s->region)
		region_visit_sharers(load_relaxed(&s->gmm)->regions, s->region, note_own_work,
				     &work);
	else
		note_own_work(s, &work);
	return work.declared && work.touched;
}

bool use_attach(struct storage *s, struct use *use)
{
	struct use *old;
	bool alive;

	spin_lock(&s->lock);
	alive = !(s->state & STORAGE_FREED);
	if (!(s->state & STORAGE_DECLARED))
		s->uses = NULL;
	old = find_use(s, use->stream);
	if (alive && old) {
		old->tenancy = use->tenancy;
	} else if (alive) {
		use->next = s->uses;
		s->uses = use;
		s->state |= STORAGE_DECLARED;
		use = NULL;
	}
	spin_unlock(&s->lock);
	free(use);
	return alive;
}

void wait_for_uses(struct storage *s)
{
	struct gmm_stream *stream;

	for_each_stream(stream, load_relaxed(&s->gmm)) {
		if (!is_declared_on(s, stream))
			continue;
		pthread_mutex_lock(&stream->lock);
		if (!queue_ready(stream->queue))
			stream_wait_through(stream, stream_tail(stream));
		pthread_mutex_unlock(&stream->lock);
	}
}

int uses_check(const struct use *uses)
{
	int ret = 0;

	for (const struct use *use = uses; use && !ret; use = use->next) {
		pthread_mutex_lock(&use->stream->lock);
		if (use->tenancy == use->stream->tenancy)
			ret = queue_ready(use->stream->queue);
		pthread_mutex_unlock(&use->stream->lock);
	}
	return ret;
}

/* Under the stream's lock. Returns whether the stream has taken the use over. */
static bool retire(struct storage *s, struct use *use)
{
	struct gmm_stream *stream = use->stream;
	struct fence fence = { &stream->heap };

	if (use->tenancy != stream->tenancy)
		return false;
	fence.ticket = stream_tail(stream);
	/* A stream's heap takes only the blocks of its own context. */
	if (fence_passed(&fence) ||
	    (stream->gmm == load_relaxed(&s->gmm) && storage_stamp(s, fence)))
		return false;

	storage_hold(s);
	use->flight = (struct flight){ .ticket = fence.ticket, .held = s };
	list_add_tail(&use->flight.link, &stream->flights);
	return true;
}

void uses_retire(struct storage *s, struct use *uses)
{
	while (uses) {
		struct use *use = uses;
		struct gmm_stream *stream = use->stream;
		bool foreign = use->serial != load_relaxed(&s->gmm)->serial;
		struct gmm *peer = foreign ? peer_get(use->serial) : NULL;

		uses = use->next;
		if (foreign && !peer) {
			free(use);
			continue;
		}
		pthread_mutex_lock(&stream->lock);
		if (!retire(s, use))
			free(use);
		pthread_mutex_unlock(&stream->lock);
		peer_put(peer);
	}
}

void uses_drop(struct use *uses)
{
	while (uses) {
		struct use *use = uses;

		uses = use->next;
		free(use);
	}
}

static int declare(struct gmm_stream *stream, struct storage *s)
{
	struct use *use;
	int ret;

	/* The memory may have come from another stream, whose work the caller cannot know of. */
	pthread_mutex_lock(&stream->lock);
	ret = await_last_tenant(s, stream->queue);
	pthread_mutex_unlock(&stream->lock);
	if (ret || is_declared_on(s, stream))
		return ret;
	ret = use_create(stream, &use);
	if (!ret && !use_attach(storage_owner(s), use))
		ret = fail_stale(stream->gmm, s->id);
	return ret;
}

int gmm_stream_use(struct gmm_stream *stream, gmm_id id)
{
	int ret = stream_check(stream);
	struct storage *s;

	if (!ret)
		ret = storage_get(stream->gmm, id, &s);
	if (ret)
		return ret;
	ret = declare(stream, s);
	storage_put(s);
	return ret;
}
