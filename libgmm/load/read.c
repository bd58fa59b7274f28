// SPDX-License-Identifier: MIT
/*
 * Reads a slot's batch. A chunk that goes unchanged to host memory is read in place, as far as
 * direct I/O's alignment allows. Others are read to the slot's staging memory.
 */
#include <string.h>

#include "core/limits.h"
#include "load/worker.h"

/* Small enough to still be in the CPU's cache when it is verified. */
#define WARM_READ (512 * KIB)
/* A shorter segment of a direct read costs the device more than its copy costs the CPU. */
#define MIN_DIRECT_IN_PLACE (32 * KIB)
/* Of each tensor's staged data, for casts. */
#define STAGED_ALIGN 16

_Static_assert((BATCH_CHUNKS * STAGED_ALIGN) <= BATCH_PADDING, "a buffer has room to align");

char *load_chunk_in_place(const struct load_pipeline *p, const struct read_chunk *chunk)
{
	const struct read_target *t = chunk->target;
	uint64_t offset;

	if (!p->deliver || t->on_gpu || t->dtype != t->entry->dtype ||
	    load_chunk_output(chunk, &offset) != chunk->size)
		return NULL;
	return t->dst + offset;
}

static void add_segment(struct load_slot *slot, char *addr, size_t size)
{
	struct iovec *next = &slot->iov[slot->nr_iov];

	if (slot->nr_iov && (char *)next[-1].iov_base + next[-1].iov_len == addr)
		next[-1].iov_len += size;
	else if (size)
		slot->iov[slot->nr_iov++] = (struct iovec){ addr, size };
}

/* Consecutive chunks that are also consecutive in host memory. */
struct direct_run {
	size_t first, end; /* chunks */
	char *dst; /* NULL if they are staged */
	uint64_t start; /* in the source */
	size_t size;
	size_t head, tail; /* the bytes at its ends, which are staged since they share a page */
};

/* Advances @run, which starts as all zeroes. Returns false after the last. */
static bool next_run(const struct load_pipeline *p, const struct read_batch *b,
		     struct direct_run *run)
{
	const struct read_chunk *chunk = &b->chunks[run->end];
	const size_t page = page_size();

	if (run->end == b->count)
		return false;
	*run = (struct direct_run){ run->end, run->end + 1, load_chunk_in_place(p, chunk),
				    load_chunk_start(chunk), chunk->size };
	for (chunk++; run->dst && run->end < b->count; run->end++, chunk++) {
		if (load_chunk_start(chunk) != run->start + run->size ||
		    load_chunk_in_place(p, chunk) != run->dst + run->size)
			break;
		run->size += chunk->size;
	}
	run->head = -(uintptr_t)run->dst % page;
	run->tail = ((uintptr_t)run->dst + run->size) % page;
	if (((uintptr_t)run->dst - run->start) % DIRECT_ALIGN ||
	    run->size < run->head + MIN_DIRECT_IN_PLACE + run->tail)
		run->dst = NULL;
	return true;
}

/* The staging memory mirrors the blocks of a direct read. */
static char *mirror(const struct load_slot *slot, uint64_t offset)
{
	return slot->input + (offset - align_down(slot->batch.start, DIRECT_ALIGN));
}

static void plan_direct(const struct load_pipeline *p, struct load_slot *slot)
{
	const struct read_batch *b = &slot->batch;
	uint64_t at = align_down(b->start, DIRECT_ALIGN);

	slot->nr_iov = 0;
	for (struct direct_run run = {}; next_run(p, b, &run);) {
		if (!run.dst)
			continue;
		add_segment(slot, mirror(slot, at), run.start + run.head - at);
		add_segment(slot, run.dst + run.head, run.size - run.head - run.tail);
		at = run.start + run.size - run.tail;
	}
	add_segment(slot, mirror(slot, at), align_up(b->start + b->size, DIRECT_ALIGN) - at);
}

void load_begin_direct(struct load_pipeline *p, struct load_slot *slot, struct io_ring *ring)
{
	const struct read_batch *b = &slot->batch;
	struct source *source = b->source;

	if (p->mode != READ_DIRECT || source->sequential ||
	    source->ops->probe(source, b->start, b->size) == RESIDENCY_WARM)
		return;
	slot->direct_fd = source->ops->get_direct(source);
	if (slot->direct_fd < 0)
		return;
	plan_direct(p, slot);
	if (ring)
		io_ring_read(ring, &slot->request, slot->direct_fd, slot->iov, slot->nr_iov,
			     align_down(b->start, DIRECT_ALIGN));
}

static void complete_direct(const struct load_pipeline *p, struct load_slot *slot)
{
	const struct read_batch *b = &slot->batch;

	for (struct direct_run run = {}; next_run(p, b, &run);) {
		char *staged = mirror(slot, run.start);

		for (size_t i = run.first; i < run.end; i++)
			slot->data[i] =
				(run.dst ?: staged) + (load_chunk_start(&b->chunks[i]) - run.start);
		if (!run.dst)
			continue;
		memcpy(run.dst, staged, run.head);
		memcpy(run.dst + run.size - run.tail, staged + run.size - run.tail, run.tail);
	}
	slot->nr_read = b->count;
}

/* A real error recurs in the buffered read that follows, which reports it. */
void load_end_direct(struct load_pipeline *p, struct load_slot *slot, struct io_ring *ring)
{
	const struct read_batch *b = &slot->batch;
	const size_t lead = b->start % DIRECT_ALIGN;
	bool read;

	if (slot->direct_fd < 0)
		return;
	read = (ring && io_ring_wait(ring, &slot->request) >= (ssize_t)(lead + b->size)) ||
	       source_read_direct(slot->direct_fd, slot->iov, slot->nr_iov, b->start - lead,
				  lead + b->size);
	b->source->ops->put_direct(b->source, !read);
	slot->direct_fd = -1;
	if (read)
		complete_direct(p, slot);
}

/* Leaves out slices, whose neighbours another process may be meant to read. */
void load_prefetch(const struct load_pipeline *p, const struct read_batch *b)
{
	if (p->mode != READ_BUFFERED || !b->source->ops->prefetch || b->size < p->request_size / 2)
		return;
	for (const struct read_chunk *c = b->chunks; c < b->chunks + b->count; c++)
		if (c->target->slice.period - c->target->slice.size > p->max_gap)
			return;
	b->source->ops->prefetch(b->source, b->start, b->size);
}

static char *stage(struct load_slot *slot, size_t size)
{
	slot->input_used += size;
	return slot->input + slot->input_used - size;
}

int load_read_more(struct load_pipeline *p, struct load_slot *slot)
{
	const struct read_batch *b = &slot->batch;
	const uint64_t start = load_chunk_start(&b->chunks[slot->nr_read]);
	uint64_t end = start;

	/* Unless a GPU has yet to read it, each step reuses memory that is in the CPU's cache. */
	if (!p->queue)
		slot->input_used = 0;
	for (slot->nr_iov = 0; slot->nr_read < b->count; slot->nr_read++) {
		const struct read_chunk *chunk = &b->chunks[slot->nr_read];
		const uint64_t gap = load_chunk_start(chunk) - end;
		char *data = load_chunk_in_place(p, chunk);
		const size_t staged = gap + (data ? 0 : chunk->size);

		if (p->mode == READ_WARM && slot->nr_iov &&
		    (gap > p->max_gap || end - start >= WARM_READ ||
		     (!p->queue && slot->input_used + staged > CHUNK_SIZE)))
			break;
		if (staged && !slot->input) {
			slot->input = aligned_alloc(CACHE_LINE, p->slot_bytes);
			if (!slot->input)
				return no_memory();
		}
		if (gap)
			add_segment(slot, stage(slot, gap), gap);
		if (!data && slot->nr_read && chunk[-1].target != chunk->target)
			slot->input_used = align_up(slot->input_used, STAGED_ALIGN);
		slot->data[slot->nr_read] = data ?: stage(slot, chunk->size);
		add_segment(slot, slot->data[slot->nr_read], chunk->size);
		end += gap + chunk->size;
	}
	return source_readv(b->source, slot->iov, slot->nr_iov, start,
			    !(p->opts->flags & GMM_LOAD_NO_VERIFY));
}

int load_read_and_discard(struct load_slot *slot, uint64_t start, size_t size)
{
	struct source *source = slot->batch.source;
	int count = 0;

	for (size_t at = 0; at < size; at += CHUNK_SIZE)
		slot->iov[count++] = (struct iovec){ slot->input, min_u64(CHUNK_SIZE, size - at) };
	return source_readv(source, slot->iov, count, start, false);
}
