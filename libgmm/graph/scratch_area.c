// SPDX-License-Identifier: MIT
#include "core/opts.h"
#include "graph/scratch_area.h"

int scratch_area_get(struct gmm *gmm, struct gmm_scratch_area *area, struct gmm_scratch_area **out)
{
	if (!area) {
		area = calloc(1, sizeof(*area));
		if (!area)
			return no_memory();
		area->gmm = gmm;
		pthread_mutex_init(&area->order.lock, NULL);
	}
	area->refs++;
	*out = area;
	return 0;
}

static void free_place(struct gmm_scratch_area *area, enum gmm_place place)
{
	if (area->places[place].id)
		gmm_free(area->gmm, area->places[place].id);
	area->places[place].id = 0;
}

void scratch_area_put(struct gmm_scratch_area *area)
{
	if (!area || --area->refs)
		return;
	free_place(area, GMM_HOST);
	free_place(area, GMM_DEVICE);
	free(area);
}

void scratch_area_expect(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes)
{
	pthread_mutex_lock(&area->order.lock);
	area->places[place].expected = max_u64(area->places[place].expected, bytes);
	pthread_mutex_unlock(&area->order.lock);
}

static int allocate(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes)
{
	area->places[place].bytes = area->places[place].expected = bytes;
	return gmm_alloc(area->gmm, bytes,
			 GMM_OPTS(gmm_alloc_opts, .label = "graphs' scratch", .place = place),
			 &area->places[place].id);
}

int scratch_area_alloc(struct gmm_scratch_area *area, enum gmm_place place, uint64_t bytes,
		       gmm_id *id)
{
	uint64_t expected = area->places[place].expected;
	int ret = 0;

	if (area->places[place].bytes < bytes || gmm_check(area->gmm, area->places[place].id)) {
		free_place(area, place);
		/* If the largest graph does not fit, the others must still be able to run. */
		if (expected <= bytes || allocate(area, place, expected))
			ret = allocate(area, place, bytes);
	}
	*id = area->places[place].id;
	return ret;
}

static void destroy_child(struct context_child *child)
{
	gmm_scratch_area_destroy(container_of(child, struct gmm_scratch_area, child));
}

int gmm_scratch_area_create(struct gmm *gmm, const struct gmm_scratch_area_opts *theirs,
			    struct gmm_scratch_area **out)
{
	int ret = out ? context_check(gmm) : fail_null();
	struct gmm_scratch_area_opts opts = {};

	if (!ret)
		ret = opts_read(&opts, theirs);
	if (!ret)
		ret = scratch_area_get(gmm, NULL, out);
	if (ret)
		return ret;
	context_add(gmm, &(*out)->child, destroy_child);
	return 0;
}

void gmm_scratch_area_destroy(struct gmm_scratch_area *area)
{
	if (!area || context_inherited(area->gmm))
		return;
	context_remove(area->gmm, &area->child);
	scratch_area_put(area);
}
