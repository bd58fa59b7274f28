/* SPDX-License-Identifier: MIT */
/* The random mix that measures a pool's fragmentation. The library's tests run it too. */
#ifndef BENCH_MIX_H
#define BENCH_MIX_H

#include <math.h>

#include <libgmm.h>

#define MIX_RUNS 10
#define MIX_LIVE 1000
#define MIX_STEPS 20000
#define MIX_SYNC_EVERY 100

static inline uint32_t mix_random(uint64_t *state)
{
	*state = *state * 6364136223846793005 + 1442695040888963407;
	return *state >> 32;
}

static inline size_t log_uniform(uint64_t *state, size_t least, size_t most)
{
	return (double)least * pow((double)most / (double)least, mix_random(state) / 0x1p32);
}

/* Uses a storage on a stream, so that its memory is freed in stream order. */
static inline int mix_use(struct gmm_stream *stream, gmm_id id, size_t step)
{
	struct gmm_tensor word;
	int ret = gmm_tensor_init(&word, id, GMM_U32, 0, NULL);

	if (!ret)
		ret = gmm_fill(stream, &word, &(uint32_t){ 0 });
	return ret || step % MIX_SYNC_EVERY ? ret : gmm_stream_sync(stream);
}

/*
 * Allocates MIX_LIVE device storages of 4 KiB to 64 MiB in a context that is new,
 * then replaces one at random in each step. *@ratio is the most that was reserved
 * over the most that was live.
 *
 * Without a @stream no memory is touched. With one, each storage is allocated on
 * it, and has a word written there just before it is freed.
 */
static inline int mix_run(struct gmm *gmm, struct gmm_stream *stream, uint64_t seed, double *ratio)
{
	struct gmm_alloc_opts opts = { sizeof(opts), .place = GMM_DEVICE, .stream = stream };
	struct gmm_pool_info info = { .size = sizeof(info) };
	size_t sizes[MIX_LIVE] = {}, live = 0, peak = 0;
	gmm_id ids[MIX_LIVE];
	int ret = 0;

	for (size_t step = 0; step < MIX_LIVE + MIX_STEPS && !ret; step++) {
		size_t i = step < MIX_LIVE ? step : mix_random(&seed) % MIX_LIVE;

		if (sizes[i] && stream)
			ret = mix_use(stream, ids[i], step);
		if (sizes[i] && !ret)
			ret = gmm_free(gmm, ids[i]);
		live -= sizes[i];
		sizes[i] = log_uniform(&seed, 4 << 10, 64 << 20);
		live += sizes[i];
		peak = live > peak ? live : peak;
		if (!ret)
			ret = gmm_alloc(gmm, sizes[i], &opts, &ids[i]);
	}
	if (!ret)
		ret = gmm_pool_query(gmm, GMM_DEVICE, &info);
	*ratio = (double)info.peak_reserved / (double)peak;
	return ret;
}

#endif /* BENCH_MIX_H */
