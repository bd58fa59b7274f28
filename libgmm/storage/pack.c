// SPDX-License-Identifier: MIT
/*
 * The largest parcel goes first, and each into the smallest gap that those placed
 * before leave during its life. The time is that of sorting each parcel's rivals.
 */
#include "core/vec.h"
#include "storage/pack.h"
#include "storage/pool.h"

struct stretch {
	uint64_t start, end;
};

struct packer {
	parcels_apart_fn apart;
	void *arg;
	struct span *placed;
	VEC(struct stretch) taken;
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

static int find_taken(struct packer *p, const struct parcel *parcel)
{
	struct span *life;

	p->taken.count = 0;
	span_for_each(life, p->placed, parcel->life.start, parcel->life.end) {
		const struct parcel *rival = container_of(life, struct parcel, life);
		const struct stretch its = { rival->offset,
					     rival->offset + pool_rounded(rival->bytes) };

		if (!(p->apart && p->apart(p->arg, parcel, rival)) && vec_push(&p->taken, its))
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

int pack(struct parcel *parcels, size_t count, parcels_apart_fn apart, void *arg, uint64_t *total)
{
	struct packer p = { apart, arg };
	int ret = 0;

	*total = 0;
	qsort(parcels, count, sizeof(*parcels), by_falling_size);
	for (struct parcel *parcel = parcels; parcel < parcels + count && !ret; parcel++) {
		ret = find_taken(&p, parcel);
		parcel->offset = best_gap(&p, parcel->bytes);
		span_insert(&p.placed, &parcel->life);
		*total = max_u64(*total, parcel->offset + parcel->bytes);
		if (*total > POOL_MAX_SIZE)
			ret = fail(-ENOMEM, "no address space is that large");
	}
	free(p.taken.at);
	return ret;
}
