// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "stream/use.h"

int use_create(struct gmm_stream *stream, struct use **out)
{
	*out = malloc(sizeof(**out));
	if (!*out)
		return no_memory();
	**out = (struct use){ .stream = stream,
			      .serial = stream->gmm->serial,
			      .generation = stream->generation };
	return 0;
}

/* The result may be from an earlier generation of the stream. Caller holds the storage's lock. */
static struct use *find_use(const struct storage *s, const struct gmm_stream *stream)
{
	struct use *use = s->state & STORAGE_DECLARED ? s->uses : NULL;

	while (use && (use->stream != stream || use->serial != stream->gmm->serial))
		use = use->next;
	return use;
}

bool use_is_declared(struct storage *s, const struct gmm_stream *stream)
{
	struct storage *owner = storage_owner(s);
	const struct use *use;
	bool declared;

	spin_lock(&owner->lock);
	use = find_use(owner, stream);
	declared = use && use->generation == stream->generation;
	spin_unlock(&owner->lock);
	return declared;
}

struct declared_work {
	const struct gmm_stream *stream;
	bool declared, touched;
};

static void add_declared_work(struct storage *s, void *arg)
{
	struct declared_work *work = arg;

	work->declared |= use_is_declared(s, work->stream);
	work->touched |= storage_owner_has(s, STORAGE_TOUCHED);
}

bool use_may_write(struct storage *s, const struct gmm_stream *stream)
{
	struct declared_work work = { stream };

	if (s->region)
		region_visit_aliases(regions_of(s), s->region, add_declared_work, &work);
	else
		add_declared_work(s, &work);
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
		old->generation = use->generation;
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

void use_wait_all(struct storage *s)
{
	struct gmm_stream *stream;

	for_each_stream(stream, load_relaxed(&s->gmm)) {
		if (!use_is_declared(s, stream))
			continue;
		pthread_mutex_lock(&stream->lock);
		if (!queue_ready(stream->queue))
			stream_wait_through(stream, stream_tail(stream));
		pthread_mutex_unlock(&stream->lock);
	}
}

int use_check_all(const struct use *uses)
{
	int ret = 0;

	for (const struct use *use = uses; use && !ret; use = use->next) {
		pthread_mutex_lock(&use->stream->lock);
		if (use->generation == use->stream->generation)
			ret = queue_ready(use->stream->queue);
		pthread_mutex_unlock(&use->stream->lock);
	}
	return ret;
}

/* Returns whether the stream has taken ownership of @use. Caller holds the stream's lock. */
static bool retire(struct storage *s, struct use *use)
{
	struct gmm_stream *stream = use->stream;
	struct fence fence = { &stream->heap };

	if (use->generation != stream->generation)
		return false;
	fence.ticket = stream_tail(stream);
	/* A stream's heap takes only the blocks of its own context. */
	if (fence_passed(&fence) ||
	    (stream->gmm == load_relaxed(&s->gmm) && storage_set_fence(s, fence)))
		return false;

	storage_hold(s);
	use->submission = (struct submission){ .ticket = fence.ticket, .held = s };
	list_add_tail(&use->submission.link, &stream->submissions);
	return true;
}

void use_retire_all(struct storage *s, struct use *uses)
{
	while (uses) {
		struct use *use = uses;
		struct gmm_stream *stream = use->stream;
		bool foreign = use->serial != load_relaxed(&s->gmm)->serial;
		struct gmm *peer = foreign ? peers_get(use->serial) : NULL;

		uses = use->next;
		if (foreign && !peer) {
			free(use);
			continue;
		}
		pthread_mutex_lock(&stream->lock);
		if (!retire(s, use))
			free(use);
		pthread_mutex_unlock(&stream->lock);
		peers_put(peer);
	}
}

void use_free_all(struct use *uses)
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
	ret = with_lock(&stream->lock, stream_wait_previous_owner(s, stream->queue));
	if (ret || use_is_declared(s, stream))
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
