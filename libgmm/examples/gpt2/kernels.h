/* SPDX-License-Identifier: MIT */
/*
 * The kernels' arguments. A graph keeps their values from the capture, so the token and its
 * position, which change from step to step, are passed by pointer.
 */
#ifndef GPT2_KERNELS_H
#define GPT2_KERNELS_H

#include <stdint.h>

/*
 * In the heavy kernels one index handles this many adjacent floats: whole cache lines, and a loop
 * that the host's compiler vectorises.
 */
#define TILE 32

/* The search for the best token starts from this many parts of the vocabulary. */
#define CANDIDATES 256

struct embed_args {
	float *x;
	const float *tokens, *positions;
	const int32_t *token, *position;
	uint32_t width;
};

struct norm_args {
	float *y;
	const float *x, *weight, *bias;
	uint32_t width;
	float epsilon;
};

struct multiply_args {
	float *partial; /* [rows / TILE, columns] */
	const float *x, *weight;
	uint32_t columns, stride;
};

enum finish {
	FINISH_STORE,
	FINISH_GELU,
	FINISH_ADD,
};

struct reduce_args {
	float *y;
	const float *partial, *bias;
	uint32_t bands, columns;
	uint32_t finish; /* enum finish */
};

struct append_args {
	float *cache;
	const float *row;
	const int32_t *position;
	uint32_t stride;
};

struct cache_layout {
	uint32_t positions, head_size, stride;
};

struct score_args {
	float *scores; /* [heads, positions] */
	const float *query, *keys;
	const int32_t *position;
	struct cache_layout cache;
};

struct softmax_args {
	float *scores;
	const int32_t *position;
	uint32_t positions;
};

struct mix_args {
	float *y;
	const float *scores, *values;
	const int32_t *position;
	struct cache_layout cache;
};

struct logits_args {
	float *logits;
	const float *x, *tokens;
	uint32_t width;
};

struct shortlist_args {
	int32_t *best; /* [CANDIDATES] */
	const float *logits;
	uint32_t vocabulary;
};

struct pick_args {
	int32_t *next, *position;
	const int32_t *best;
	const float *logits;
};

#endif /* GPT2_KERNELS_H */
