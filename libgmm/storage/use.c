// SPDX-License-Identifier: MIT
#include "storage/use.h"

int use_create(struct gmm_stream *stream, struct use **out)
{
	*out = malloc(sizeof(**out));
	if (!*out)
		return no_memory();
	**out = (struct use){ .stream = stream, .tenancy = stream->tenancy };
	return 0;
}

/* Under the storage's lock. */
static bool has_use(const struct storage *s, const struct gmm_stream *stream)
{
	for (const struct use *use = s->state & STORAGE_DECLARED ? s->uses : NULL; use;
	     use = use->next)
		if (use->stream == stream && use->tenancy == stream->tenancy)
			return true;
	return false;
}

bool is_declared_on(struct storage *s, const struct gmm_stream *stream)
{
	struct storage *owner = storage_owner(s);
	bool declared;

	spin_lock(&owner->lock);
	declared = has_use(owner, stream);
	spin_unlock(&owner->lock);
	return declared;
}

bool use_attach(struct storage *s, struct use *use)
{
	bool alive;

	spin_lock(&s->lock);
	alive = !(s->state & STORAGE_FREED);
	if (!(s->state & STORAGE_DECLARED))
		s->uses = NULL;
	if (alive && !has_use(s, use->stream)) {
		use->next = s->uses;
		s->uses = use;
		s->state |= STORAGE_DECLARED;
		use = NULL;
	}
	spin_unlock(&s->lock);
	free(use);
	return alive;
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
	if (fence_passed(&fence) || storage_stamp(s, fence))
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

		uses = use->next;
		pthread_mutex_lock(&stream->lock);
		if (!retire(s, use))
			free(use);
		pthread_mutex_unlock(&stream->lock);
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

/* The memory may have come from another stream's heap, whose work the caller cannot know of. */
static int order_behind_last_tenant(struct gmm_stream *stream, const struct storage *s)
{
	int ret;

	pthread_mutex_lock(&stream->lock);
	ret = await_last_tenant(s, stream->queue);
	pthread_mutex_unlock(&stream->lock);
	return ret;
}

int gmm_stream_use(struct gmm_stream *stream, gmm_id id)
{
	int ret = stream_check(stream);
	struct storage *s;
	struct use *use;

	if (!ret)
		ret = storage_get(stream->gmm, id, &s);
	if (ret)
		return ret;
	ret = order_behind_last_tenant(stream, s);
	if (!ret)
		ret = use_create(stream, &use);
	if (!ret && !use_attach(storage_owner(s), use))
		ret = fail_stale(stream->gmm, id);
	storage_put(s);
	return ret;
}
