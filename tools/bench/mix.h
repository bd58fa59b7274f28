/* SPDX-License-Identifier: MIT */
/* The random mix by which a pool's waste is measured. The tests hold the pools to it too. */
#ifndef BENCH_MIX_H
#define BENCH_MIX_H

#include <math.h>

#include <libgmm.h>

#define MIX_RUNS 10
#define MIX_LIVE 1000
#define MIX_STEPS 20000

static inline uint32_t mix_random(uint64_t *state)
{
	*state = *state * 6364136223846793005 + 1442695040888963407;
	return *state >> 32;
}

static inline size_t log_uniform(uint64_t *state, size_t least, size_t most)
{
	return (double)least * pow((double)most / (double)least, mix_random(state) / 0x1p32);
}

/*
 * Allocates MIX_LIVE storages of 4 KiB to 64 MiB in a context that is new, then
 * replaces one at random in each step. *@ratio is the most that was reserved over
 * the most that was live. No memory is touched.
 */
static inline int mix_run(struct gmm *gmm, enum gmm_place place, uint64_t seed, double *ratio)
{
	struct gmm_pool_info info = { .size = sizeof(info) };
	size_t sizes[MIX_LIVE] = {}, live = 0, peak = 0;
	gmm_id ids[MIX_LIVE];
	int ret = 0;

	for (size_t step = 0; step < MIX_LIVE + MIX_STEPS && !ret; step++) {
		size_t i = step < MIX_LIVE ? step : mix_random(&seed) % MIX_LIVE;

		if (sizes[i])
			ret = gmm_free(gmm, ids[i]);
		live -= sizes[i];
		sizes[i] = log_uniform(&seed, 4 << 10, 64 << 20);
		live += sizes[i];
		peak = live > peak ? live : peak;
		if (!ret)
			ret = gmm_alloc(gmm, sizes[i], GMM_OPTS(gmm_alloc_opts, .place = place),
					&ids[i]);
	}
	if (!ret)
		ret = gmm_pool_query(gmm, place, &info);
	*ratio = (double)info.peak_reserved / (double)peak;
	return ret;
}

#endif /* BENCH_MIX_H */
