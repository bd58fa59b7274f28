// SPDX-License-Identifier: MIT
/* Compiled twice: by cc for the host backend, and by nvcc for a GPU. */
#include <math.h>

#include <libgmm/kernel.h>

#include "kernels.h"

/* @count is a multiple of TILE. */
GMM_INLINE float dot(const float *a, const float *b, uint32_t count)
{
	float lanes[TILE] = { 0 }, sum = 0;

	for (uint64_t at = 0; at < count; at += TILE)
		for (int j = 0; j < TILE; j++)
			lanes[j] += a[at + j] * b[at + j];
	for (int j = 0; j < TILE; j++)
		sum += lanes[j];
	return sum;
}

/* The vector @x times TILE columns of a matrix. */
GMM_INLINE void combine(float *y, const float *x, const float *matrix, uint32_t rows,
			uint32_t stride)
{
	float sums[TILE] = { 0 };

	for (uint64_t row = 0; row < rows; row++)
		for (int j = 0; j < TILE; j++)
			sums[j] += x[row] * matrix[row * stride + j];
	for (int j = 0; j < TILE; j++)
		y[j] = sums[j];
}

GMM_INLINE float gelu(float x)
{
	return 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
}

/* An index is an element of x. */
GMM_KERNEL(gpt2_embed, struct embed_args, args, i)
{
	uint64_t token = *args->token, position = *args->position;

	args->x[i] =
		args->tokens[token * args->width + i] + args->positions[position * args->width + i];
}

/* An index is a tile of y. Each finds the mean and variance, which saves a launch. */
GMM_KERNEL(gpt2_norm, struct norm_args, args, i)
{
	float mean = 0, variance = 0, scale;

	for (uint32_t j = 0; j < args->width; j++)
		mean += args->x[j];
	mean /= args->width;
	for (uint32_t j = 0; j < args->width; j++)
		variance += (args->x[j] - mean) * (args->x[j] - mean);
	scale = 1 / sqrtf(variance / args->width + args->epsilon);

	for (uint64_t j = i * TILE; j < (i + 1) * TILE; j++)
		args->y[j] = (args->x[j] - mean) * scale * args->weight[j] + args->bias[j];
}

/*
 * An index is a square tile of the weight. The tiles run along a band of rows, so the host reads
 * each band from left to right, and there are enough of them to occupy a GPU.
 */
GMM_KERNEL(gpt2_multiply, struct multiply_args, args, i)
{
	uint64_t row = i * TILE / args->columns * TILE, column = i * TILE % args->columns;

	combine(args->partial + i * TILE, args->x + row, args->weight + row * args->stride + column,
		TILE, args->stride);
}

/* An index is a tile of y, for which it adds up the bands. */
GMM_KERNEL(gpt2_reduce, struct reduce_args, args, i)
{
	float sums[TILE] = { 0 }, *y = args->y + i * TILE;

	for (uint64_t band = 0; band < args->bands; band++)
		for (int j = 0; j < TILE; j++)
			sums[j] += args->partial[band * args->columns + i * TILE + j];

	for (int j = 0; j < TILE; j++) {
		float sum = sums[j] + args->bias[i * TILE + j];

		if (args->finish == FINISH_ADD)
			y[j] += sum;
		else
			y[j] = args->finish == FINISH_GELU ? gelu(sum) : sum;
	}
}

/* An index is an element of the row. */
GMM_KERNEL(gpt2_append, struct append_args, args, i)
{
	uint64_t position = *args->position;

	args->cache[position * args->stride + i] = args->row[i];
}

/* An index is a head and a position. The count is fixed, so later positions do nothing. */
GMM_KERNEL(gpt2_score, struct score_args, args, i)
{
	const struct cache_layout *cache = &args->cache;
	uint64_t head = i / cache->positions * cache->head_size, position = i % cache->positions;
	const float *key = args->keys + position * cache->stride + head;

	if (position <= (uint64_t)*args->position)
		args->scores[i] =
			dot(args->query + head, key, cache->head_size) / sqrtf(cache->head_size);
}

/* An index is a head. */
GMM_KERNEL(gpt2_softmax, struct softmax_args, args, i)
{
	float *scores = args->scores + i * args->positions, most = scores[0], sum = 0;
	int32_t count = *args->position + 1;

	for (int32_t j = 1; j < count; j++)
		most = fmaxf(most, scores[j]);
	for (int32_t j = 0; j < count; j++) {
		scores[j] = expf(scores[j] - most);
		sum += scores[j];
	}
	for (int32_t j = 0; j < count; j++)
		scores[j] /= sum;
}

/* An index is a tile of y, which is within one head. */
GMM_KERNEL(gpt2_mix, struct mix_args, args, i)
{
	const struct cache_layout *cache = &args->cache;
	uint64_t column = i * TILE, head = column / cache->head_size;

	combine(args->y + column, args->scores + head * cache->positions, args->values + column,
		*args->position + 1, cache->stride);
}

/* An index is a token. */
GMM_KERNEL(gpt2_logits, struct logits_args, args, i)
{
	args->logits[i] = dot(args->x, args->tokens + i * args->width, args->width);
}

/* An index is a part of the vocabulary. Among equals the first token wins, here and below. */
GMM_KERNEL(gpt2_shortlist, struct shortlist_args, args, i)
{
	uint64_t best = i * args->vocabulary / CANDIDATES;

	for (uint64_t token = best; token < (i + 1) * args->vocabulary / CANDIDATES; token++)
		if (args->logits[token] > args->logits[best])
			best = token;
	args->best[i] = best;
}

/* There is one index. It ends the step. */
GMM_KERNEL(gpt2_pick, struct pick_args, args, i)
{
	int32_t best = args->best[0];

	for (int j = 1; j < CANDIDATES; j++)
		if (args->logits[args->best[j]] > args->logits[best])
			best = args->best[j];
	*args->next = best;
	*args->position += 1;
}
