// SPDX-License-Identifier: MIT
/*
 * Chooses how a load reads, from what is in the page cache and what would fit there.
 *
 * The mode is warm, buffered, direct, sequential or remote. The last has a thread for each request,
 * and polls the progress callback while it waits. Direct reads get their depth from an io_uring for
 * each thread, or from more threads where a container forbids that.
 */
#include <sys/mman.h>

#include "core/limits.h"
#include "load/worker.h"

#define PROBES 16
/* A smaller load is left to the kernel's readahead, unless it asks for direct I/O. */
#define MIN_PROBED MIB

/* Returns a source that may not have all that the targets need in memory, or NULL. */
static struct source *find_cold(const struct load_pipeline *p, uint64_t bytes)
{
	const uint64_t step = max_u64(bytes / PROBES, MIN_PROBED);
	uint64_t probe = min_u64(step, bytes) / 2;

	for (const struct read_target *t = p->targets; t < p->targets + p->count; t++) {
		const uint64_t size = slice_bytes_before(&t->slice, t->entry->size);
		struct source *source = t->entry->shard->source;

		for (; probe < size; probe += step) {
			uint64_t run = probe / t->slice.size * t->slice.period + t->slice.start;

			if (source->ops->probe(source, t->entry->offset + run, t->slice.size) !=
			    RESIDENCY_WARM)
				return source;
		}
		probe -= size;
	}
	return NULL;
}

static bool is_resident(const char *addr)
{
	unsigned char resident;

	return !mincore((void *)align_down((uintptr_t)addr, page_size()), 1, &resident) &&
	       (resident & 1);
}

/* Returns how many bytes of new host memory the targets take for each byte of their entries. */
static double copy_ratio(const struct load_pipeline *p)
{
	uint64_t input = 0, output = 0;

	for (size_t i = 0; i < p->count; i++) {
		const struct read_target *t = &p->targets[i];
		const uint64_t size = load_output_before(t, t->entry->size);

		input += t->entry->size;
		if (t->dst && !t->on_gpu && !t->mapped &&
		    (size < CHUNK_SIZE || !is_resident(t->dst + size / 2)))
			output += size;
	}
	return (double)output / (double)max_u64(input, 1);
}

/*
 * A checkpoint may be loaded a tensor at a time, so the first cold load stands for all of them.
 * Later ones would count the memory that the earlier ones took a second time.
 */
static bool fits_page_cache(const struct load_pipeline *p, struct source_set *set)
{
	if (set->fit == FIT_UNKNOWN) {
		double needed = (double)set->size * (1 + copy_ratio(p));

		set->fit = needed <= (double)limits_available_memory() ? FIT_YES : FIT_NO;
	}
	return set->fit == FIT_YES;
}

static bool allows_direct(struct source *source)
{
	if (source->ops->get_direct(source) < 0)
		return false;
	source->ops->put_direct(source, false);
	return true;
}

static bool is_remote(const struct load_pipeline *p)
{
	for (const struct read_target *t = p->targets; t < p->targets + p->count; t++)
		if (t->entry->size)
			return source_is_remote(t->entry->shard->source, t->entry->offset);
	return false;
}

enum read_mode load_choose_mode(const struct load_pipeline *p)
{
	const uint32_t flags = p->opts->flags;
	struct source *cold;
	uint64_t bytes = 0;

	if (is_remote(p))
		return READ_REMOTE;
	for (const struct read_target *t = p->targets; t < p->targets + p->count; t++)
		bytes += slice_bytes_before(&t->slice, t->entry->size);
	if (bytes < MIN_PROBED && !(flags & GMM_LOAD_DIRECT))
		return p->targets->entry->shard->source->sequential ? READ_SEQUENTIAL : READ_WARM;
	cold = find_cold(p, bytes);
	if (!cold)
		return READ_WARM;
	if (cold->sequential)
		return READ_SEQUENTIAL;
	if (flags & (GMM_LOAD_BUFFERED | GMM_LOAD_MAP))
		return READ_BUFFERED;
	if ((flags & GMM_LOAD_DIRECT) || (cold->set && !fits_page_cache(p, cold->set)))
		return allows_direct(cold) ? READ_DIRECT : READ_BUFFERED;
	return READ_BUFFERED;
}
