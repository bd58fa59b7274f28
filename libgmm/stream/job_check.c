// SPDX-License-Identifier: MIT
/* Seals a job, and checks afterwards that its memory is still valid. */
#include "stream/job.h"

/* Searching for one changed slot costs as much as loading this many. */
#define SEARCH_COST 8

static int by_slot(const void *left, const void *right)
{
	const struct tracked *a = left, *b = right;

	return compare(GMM_SLOT_INDEX(a->handle), GMM_SLOT_INDEX(b->handle));
}

struct slot_scan {
	const struct job *job;
	bool found;
};

static int compare_slot(const void *slot, const void *member)
{
	return compare(*(const size_t *)slot,
		       GMM_SLOT_INDEX(((const struct tracked *)member)->handle));
}

static void scan_slot(void *arg, size_t slot)
{
	struct slot_scan *scan = arg;

	scan->found |= !!bsearch(&slot, scan->job->tracked.at, scan->job->tracked.count,
				 sizeof(struct tracked), compare_slot);
}

/* Returns whether no gmm.ko slot of the job has changed, up to @epoch at least. */
static bool is_unchanged(struct job *job, uint64_t epoch)
{
	uint64_t seen = load_relaxed(&job->valid_epoch);
	struct slot_scan scan = { job };

	if (!seen--)
		return false;
	if (seen == epoch)
		return true;
	if (epoch - seen >= job->tracked.count / SEARCH_COST ||
	    !track_changes(&job->gmm->tracker, &seen, scan_slot, &scan) || scan.found)
		return false;
	store_relaxed(&job->valid_epoch, seen + 1);
	return true;
}

/* A purge gives a segment another range, and the old slot may be another range's by now. */
static uint64_t current_handle(const struct tracked *tracked)
{
	const struct block *block = storage_owner(tracked->storage)->block;

	return block ? load_acquire(&block->segment->handle) : tracked->handle;
}

/*
 * Keeps the CPU off memory that has been unmapped since the job was queued. A
 * stale slot stays stale, so job_verify() reports whatever this skips.
 */
static bool precheck(const struct batch *batch)
{
	struct job *job = container_of(batch, struct job, batch);
	const struct tracker *tracker = &job->gmm->tracker;

	if (is_unchanged(job, load_acquire(tracker->epoch)))
		return true;
	for (size_t i = 0; i < job->tracked.count; i++)
		if (track_stale(tracker, current_handle(&job->tracked.at[i])))
			return false;
	return true;
}

int job_seal(struct job *job)
{
	if (job->tracked.count > SEARCH_COST)
		qsort(job->tracked.at, job->tracked.count, sizeof(*job->tracked.at), by_slot);
	job->batch.commands = job->commands.at;
	job->batch.count = job->commands.count;
	job->batch.precheck = job->tracked.count ? precheck : NULL;
	return device_prepare(job->gmm->device, &job->batch, job->queue);
}

int job_verify(struct job *job)
{
	const struct tracker *tracker = &job->gmm->tracker;
	bool all_valid = true, renew = false;
	uint64_t epoch;

	for (size_t i = 0; i < job->driver_checked.count; i++) {
		const struct tracked *checked = &job->driver_checked.at[i];
		int ret = storage_verify(checked->storage);

		if (ret)
			return ret;
		renew |= load_acquire(storage_handle(checked->storage)) != checked->handle;
	}
	if (!job->tracked.count)
		return renew;
	epoch = load_acquire(tracker->epoch);
	if (is_unchanged(job, epoch))
		return renew;

	for (size_t i = 0; i < job->tracked.count; i++) {
		const struct tracked *tracked = &job->tracked.at[i];
		int ret;

		if (track_valid(tracker, tracked->handle))
			continue;
		all_valid = false;
		ret = storage_verify(tracked->storage);
		if (ret)
			return ret;
		renew |= load_acquire(&tracked->storage->handle) != tracked->handle;
	}
	if (all_valid)
		store_relaxed(&job->valid_epoch, epoch + 1);
	return renew;
}

bool job_uses(const struct job *job, const struct storage *s)
{
	for (size_t i = 0; i < job->held.count; i++)
		if (storages_overlap(job->held.at[i], s))
			return true;
	return false;
}

bool job_writes(const struct job *job, uint64_t start, uint64_t end)
{
	for (size_t i = 0; i < job->written.count; i++)
		if (job->written.at[i].start < end && start < job->written.at[i].end)
			return true;
	return false;
}
