// SPDX-License-Identifier: MIT
/*
 * The largest parcel goes first, and each into the smallest gap that those placed
 * before leave during its life. What they have taken is looked up by time, unless the
 * caller can tell some of them apart: then each rival has to be asked about.
 *
 * Looking up by time slows down as the arena falls into pieces. When it has used up its
 * steps, the parcels that are left go into a new *layer*, above all that is placed.
 */
#include "pool/planner.h"
#include "pool/pool.h"
#include "pool/occupancy.h"

/* The first layer has the steps of all parcels, and a later one those of its own. */
struct effort {
	uint64_t steps_free, steps_each;
};

static const struct effort thorough = { 1 << 28, 4096 }, quick = { 1 << 24, 1024 };
/* Here a step is a question about one rival, which takes far longer. */
static const struct effort asking = { 1 << 21, 64 };

struct packer {
	const struct effort *effort;
	parcels_apart_fn apart;
	void *arg;
	struct span *placed; /* with @apart */
	uint64_t questions;
	struct taken by_time; /* without; its times are indexes into @starts */
	uint64_t *starts;
	uint64_t floor, steps_allowed; /* of the layer; @by_time counts from @floor */
	stretches taken; /* during the life of the parcel at hand */
};

static int by_falling_size(const void *left, const void *right)
{
	const struct parcel *a = left, *b = right;

	return a->bytes != b->bytes ? compare(b->bytes, a->bytes) : compare(a->index, b->index);
}

static int by_start(const void *a, const void *b)
{
	return compare(((const struct stretch *)a)->start, ((const struct stretch *)b)->start);
}

static int by_value(const void *a, const void *b)
{
	return compare(*(const uint64_t *)a, *(const uint64_t *)b);
}

static struct stretch memory_of(const struct parcel *parcel)
{
	return (struct stretch){ parcel->offset, parcel->offset + pool_rounded(parcel->bytes) };
}

static int ask_rivals(struct packer *p, const struct parcel *parcel)
{
	struct span *life;

	p->taken.count = 0;
	span_for_each(life, p->placed, parcel->life.start, parcel->life.end) {
		const struct parcel *rival = container_of(life, struct parcel, life);

		if (++p->questions > p->steps_allowed)
			return TOO_MANY_RIVALS;
		if (!p->apart(p->arg, parcel, rival) && vec_push(&p->taken, memory_of(rival)))
			return -ENOMEM;
	}
	if (p->taken.count)
		qsort(p->taken.at, p->taken.count, sizeof(*p->taken.at), by_start);
	return 0;
}

static uint64_t best_gap(const struct packer *p, uint64_t bytes)
{
	uint64_t reached = 0, best = 0, least = UINT64_MAX;

	for (size_t i = 0; i < p->taken.count; i++) {
		const struct stretch *next = &p->taken.at[i];

		if (next->start >= reached + bytes && next->start - reached < least) {
			best = reached;
			least = next->start - reached;
		}
		reached = max_u64(reached, next->end);
	}
	return least == UINT64_MAX ? reached : best;
}

static int place_among_rivals(struct packer *p, struct parcel *parcel)
{
	int ret = ask_rivals(p, parcel);

	parcel->offset = best_gap(p, parcel->bytes);
	span_insert(&p->placed, &parcel->life);
	return ret;
}

/* Lives that overlap do so at the start of one, so no other time matters. */
static int list_starts(struct packer *p, const struct parcel *parcels, size_t count)
{
	p->starts = new_array(count, sizeof(*p->starts));
	if (!p->starts)
		return no_memory();
	for (size_t i = 0; i < count; i++)
		p->starts[i] = parcels[i].life.start;
	qsort(p->starts, count, sizeof(*p->starts), by_value);
	return taken_init(&p->by_time, count);
}

static int start_layer(struct packer *p, uint64_t total)
{
	const size_t times = p->by_time.times;

	p->floor = pool_rounded(total);
	p->steps_allowed = times; /* so that starting layers costs no more than filling them */
	taken_destroy(&p->by_time);
	return taken_init(&p->by_time, times);
}

static size_t starts_before(const struct packer *p, uint64_t time)
{
	size_t low = 0, high = p->by_time.times;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (p->starts[middle] < time)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static int place_by_time(struct packer *p, struct parcel *parcel, uint64_t total)
{
	const struct stretch life = { starts_before(p, parcel->life.start),
				      starts_before(p, parcel->life.end) };
	int ret = p->by_time.steps > p->steps_allowed ? start_layer(p, total) : 0;

	if (!ret)
		ret = taken_during(&p->by_time, life, &p->taken);
	if (ret)
		return ret;
	if (p->floor)
		p->steps_allowed += p->effort->steps_each;
	parcel->offset = best_gap(p, parcel->bytes);
	ret = taken_add(&p->by_time, life, memory_of(parcel));
	parcel->offset += p->floor;
	return ret;
}

static int place_all(struct packer *p, struct parcel *parcels, size_t count, uint64_t *total)
{
	int ret = p->apart ? 0 : list_starts(p, parcels, count);

	*total = 0;
	p->steps_allowed = p->effort->steps_free + p->effort->steps_each * count;
	qsort(parcels, count, sizeof(*parcels), by_falling_size);
	for (struct parcel *parcel = parcels; parcel < parcels + count && !ret; parcel++) {
		ret = p->apart ? place_among_rivals(p, parcel) : place_by_time(p, parcel, *total);
		*total = max_u64(*total, parcel->offset + parcel->bytes);
		if (*total > POOL_MAX_SIZE)
			ret = fail(-ENOMEM, "no address space is that large");
	}
	taken_destroy(&p->by_time);
	free(p->starts);
	free(p->taken.at);
	return ret;
}

int pack(struct parcel *parcels, size_t count, parcels_apart_fn apart, void *arg, uint64_t *total)
{
	struct packer p = { apart ? &asking : &thorough, apart, arg };
	int ret = place_all(&p, parcels, count, total);

	return !ret && p.floor ? PACKED_IN_LAYERS : ret;
}

int pack_quickly(struct parcel *parcels, size_t count, uint64_t *total)
{
	return place_all(&(struct packer){ &quick }, parcels, count, total);
}
