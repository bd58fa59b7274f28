// SPDX-License-Identifier: MIT
#include "context/peers.h"
#include "pool/pool.h"
#include "stream/back_pressure.h"

/* Enough queued work to keep a device busy while the caller sleeps. */
#define MIN_BACKLOG (128 * MIB)

/* The freed memory of one pool that one stream's work still needs. */
struct backlog {
	struct gmm_stream *stream;
	uint64_t serial; /* of the stream's context */
	uint64_t bytes; /* a storage counts once for each job that holds it */
	uint64_t first, last; /* the tickets of that work */
};

/* The request itself is allowed for, so that a loop over large tensors is double-buffered. */
static uint64_t allowance(const struct pool *pool, uint64_t size)
{
	return min_u64(max_u64(MIN_BACKLOG, size), pool->capacity / 8);
}

static void backlog_add(struct backlog *backlog, uint64_t bytes, uint64_t first, uint64_t last)
{
	if (!bytes)
		return;
	backlog->first = backlog->bytes ? min_u64(backlog->first, first) : first;
	backlog->last = max_u64(backlog->last, last);
	backlog->bytes += bytes;
}

static uint64_t freed_bytes(const struct pool *pool, struct storage *s)
{
	const struct storage *owner = storage_owner(s);

	if (!owner->block || load_relaxed(&owner->live) || load_relaxed(&owner->gmm) != pool->gmm ||
	    owner->place != pool->place)
		return 0;
	return pool_rounded(owner->size);
}

static uint64_t freed_bytes_in(const struct pool *pool, const struct submission *submission)
{
	uint64_t bytes = submission->held ? freed_bytes(pool, submission->held) : 0;

	for (size_t i = 0; submission->job && i < submission->job->held.count; i++)
		bytes += freed_bytes(pool, submission->job->held.at[i]);
	return bytes;
}

static struct backlog backlog_of(struct pool *pool, struct gmm_stream *stream)
{
	struct backlog backlog = { stream, stream->gmm->serial };
	const struct job *previous = NULL;
	const struct submission *submission;

	pthread_mutex_lock(&stream->lock);
	list_for_each_entry(submission, &stream->submissions, link) {
		/* Launches of a graph share one job, which may hold thousands of storages. */
		if (!submission->job || submission->job != previous)
			backlog_add(&backlog, freed_bytes_in(pool, submission), submission->ticket,
				    submission->ticket);
		previous = submission->job;
	}
	pthread_mutex_unlock(&stream->lock);

	if (pool != stream->gmm->pools[GMM_DEVICE])
		return backlog;
	spin_lock(&pool->lock);
	if (stream->heap.bytes)
		backlog_add(&backlog, stream->heap.bytes, heap_oldest(&stream->heap)->fence.ticket,
			    heap_last_ticket(&stream->heap));
	spin_unlock(&pool->lock);
	return backlog;
}

/* Returns the sum over the streams of @gmm, and keeps the largest backlog in @largest. */
static uint64_t sum_backlogs(struct pool *pool, struct gmm *gmm, struct backlog *largest)
{
	struct gmm_stream *stream;
	uint64_t bytes = 0;

	for_each_stream(stream, gmm) {
		struct backlog backlog = backlog_of(pool, stream);

		bytes += backlog.bytes;
		if (backlog.bytes > largest->bytes)
			*largest = backlog;
	}
	return bytes;
}

/* A cheap upper bound, which also counts what calls in progress and saves hold. */
static uint64_t freed_but_needed(struct pool *pool)
{
	uint64_t bytes = load_relaxed(&pool->deferred);
	struct gmm_stream *stream;

	if (pool->place != GMM_DEVICE)
		return bytes;
	spin_lock(&pool->lock);
	for_each_stream(stream, pool->gmm)
		bytes += stream->heap.bytes;
	spin_unlock(&pool->lock);
	return bytes;
}

/* Waits for half, so that the stream stays busy and one scan covers many allocations. */
static bool wait_for_half(struct gmm *gmm, const struct backlog *backlog)
{
	struct gmm_stream *stream = backlog->stream;
	struct gmm *peer = NULL;
	int ret;

	if (backlog->serial != gmm->serial) {
		peer = peers_get(backlog->serial);
		if (!peer)
			return true;
	}
	ret = with_lock(
		&stream->lock,
		stream_wait_through(stream, backlog->first + (backlog->last - backlog->first) / 2));
	peers_put(peer);
	return !ret;
}

bool back_pressure_on_growth(struct gmm *gmm, enum gmm_place place, uint64_t size)
{
	struct pool *pool = gmm->pools[place];
	struct backlog largest = {};
	struct gmm *peer;
	uint64_t queued;

	if (freed_but_needed(pool) <= allowance(pool, size))
		return false;
	queued = sum_backlogs(pool, gmm, &largest);
	if (gmm->shared_deferred)
		for_each_peer(peer, gmm)
			queued += sum_backlogs(pool, peer, &largest);
	if (queued <= allowance(pool, size) || !largest.stream || !wait_for_half(gmm, &largest))
		return false;
	context_reclaim(gmm, place, RECLAIM_IDLE);
	return true;
}
