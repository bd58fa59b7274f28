// SPDX-License-Identifier: MIT
/* One decode step. The same calls run it, or record it while the stream captures. */
#include <stdbool.h>

#include "gpt2.h"

struct step {
	struct gpt2 *gpt2;
	const struct model *model;
	struct gmm_stream *stream; /* where launches go */
	bool capturing;
	gmm_id *allocated;
	size_t nr_allocated;
};

#define ARRAY(...) ((struct gmm_tensor[]){ __VA_ARGS__ })
#define LIST(...)                                                                    \
	(&(struct gmm_list){ sizeof(ARRAY(__VA_ARGS__)) / sizeof(struct gmm_tensor), \
			     ARRAY(__VA_ARGS__) })

/* @tensors are in the order of the kernel's pointers. */
static void launch(struct step *s, enum kernel kernel, uint64_t count, const void *args,
		   const struct gmm_list *tensors)
{
	check(gmm_launch(s->stream, s->gpt2->kernels[kernel], count, args, tensors));
}

/* Every intermediate is a new vector. A graph packs them by their lifetimes. */
static struct gmm_tensor scratch(struct step *s, enum gmm_dtype dtype, int64_t count)
{
	struct gmm_tensor tensor;

	if (s->capturing) {
		check(gmm_capture_scratch(s->stream, GMM_DEVICE, dtype, 1, &count, &tensor));
		return tensor;
	}
	check(gmm_tensor_alloc(s->gpt2->gmm, dtype, 1, &count,
			       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &tensor));
	s->allocated = must(reallocarray(s->allocated, s->nr_allocated + 1, sizeof(gmm_id)));
	s->allocated[s->nr_allocated++] = tensor.id;
	return tensor;
}

/* In a capture this makes an edge, and brings @waiter into the capture. */
static void wait_for(struct gmm_stream *waiter, struct gmm_stream *stream)
{
	struct gmm_event event;

	check(gmm_event_record(stream, &event));
	check(gmm_stream_wait(waiter, &event));
}

/* A view of some columns. A graph stores it as its binding and an offset. */
static struct gmm_tensor columns(struct gmm_tensor tensor, int64_t first, int64_t count)
{
	tensor.offset += first * sizeof(float);
	tensor.shape[tensor.ndim - 1] = count;
	return tensor;
}

static struct affine part(const struct affine *all, int64_t first, int64_t count)
{
	return (struct affine){ columns(all->weight, first, count),
				columns(all->bias, first, count) };
}

static struct gmm_tensor norm(struct step *s, struct gmm_tensor x, struct affine by)
{
	const struct config *c = &s->model->config;
	const struct norm_args args = { .width = c->width, .epsilon = c->epsilon };
	struct gmm_tensor y = scratch(s, GMM_F32, c->width);

	launch(s, NORM, c->width / TILE, &args, LIST(y, x, by.weight, by.bias));
	return y;
}

static void linear(struct step *s, struct gmm_tensor y, struct gmm_tensor x, struct affine by,
		   enum finish finish)
{
	int64_t bands = by.weight.shape[0] / TILE, width = by.weight.shape[1];
	const struct multiply_args multiply = { .columns = width, .stride = by.weight.strides[0] };
	const struct reduce_args reduce = { .bands = bands, .columns = width, .finish = finish };
	struct gmm_tensor partial = scratch(s, GMM_F32, bands * width);

	launch(s, MULTIPLY, bands * width / TILE, &multiply, LIST(partial, x, by.weight));
	launch(s, REDUCE, width / TILE, &reduce, LIST(y, partial, by.bias));
}

/* Returns the query. Meanwhile the second stream adds the key and the value to the cache. */
static struct gmm_tensor project(struct step *s, const struct layer *layer, struct gmm_tensor x)
{
	uint32_t width = s->model->config.width;
	struct gmm_tensor query = scratch(s, GMM_F32, width), row = scratch(s, GMM_F32, 2 * width);
	const struct append_args append = { .stride = 2 * width };

	wait_for(s->gpt2->side, s->gpt2->stream);
	s->stream = s->gpt2->side;
	linear(s, row, x, part(&layer->qkv, width, 2 * width), FINISH_STORE);
	launch(s, APPEND, 2 * width, &append, LIST(layer->cache, row, s->model->position));

	s->stream = s->gpt2->stream;
	linear(s, query, x, part(&layer->qkv, 0, width), FINISH_STORE);
	wait_for(s->gpt2->stream, s->gpt2->side);
	return query;
}

static struct gmm_tensor attend(struct step *s, struct gmm_tensor query, struct gmm_tensor cache)
{
	const struct config *c = &s->model->config;
	const struct cache_layout layout = { c->positions, c->width / c->heads, cache.strides[0] };
	int64_t count = (int64_t)c->heads * c->positions;
	struct gmm_tensor scores = scratch(s, GMM_F32, count), y = scratch(s, GMM_F32, c->width);
	struct gmm_tensor position = s->model->position;

	launch(s, SCORE, count, &(struct score_args){ .cache = layout },
	       LIST(scores, query, columns(cache, 0, c->width), position));
	launch(s, SOFTMAX, c->heads, &(struct softmax_args){ .positions = c->positions },
	       LIST(scores, position));
	launch(s, MIX, c->width / TILE, &(struct mix_args){ .cache = layout },
	       LIST(y, scores, columns(cache, c->width, c->width), position));
	return y;
}

static void run_layer(struct step *s, const struct layer *layer, struct gmm_tensor x)
{
	struct gmm_tensor query = project(s, layer, norm(s, x, layer->attention_norm));
	struct gmm_tensor hidden = scratch(s, GMM_F32, s->model->config.inner);

	linear(s, x, attend(s, query, layer->cache), layer->attention_out, FINISH_ADD);
	linear(s, hidden, norm(s, x, layer->mlp_norm), layer->mlp_in, FINISH_GELU);
	linear(s, x, hidden, layer->mlp_out, FINISH_ADD);
}

static void choose(struct step *s, struct gmm_tensor x)
{
	const struct model *model = s->model;
	const struct config *c = &model->config;
	struct gmm_tensor logits = scratch(s, GMM_F32, c->vocabulary);
	struct gmm_tensor best = scratch(s, GMM_I32, CANDIDATES), next = scratch(s, GMM_I32, 1);

	launch(s, LOGITS, c->vocabulary, &(struct logits_args){ .width = c->width },
	       LIST(logits, x, model->tokens));
	launch(s, SHORTLIST, CANDIDATES, &(struct shortlist_args){ .vocabulary = c->vocabulary },
	       LIST(best, logits));
	launch(s, PICK, 1, NULL, LIST(next, model->position, best, logits));
	check(gmm_copy(s->stream, &model->next, &next));
}

static void forward(struct step *s)
{
	const struct model *model = s->model;
	const struct config *c = &model->config;
	struct gmm_tensor x = scratch(s, GMM_F32, c->width);

	launch(s, EMBED, c->width, &(struct embed_args){ .width = c->width },
	       LIST(x, model->tokens, model->positions, model->token, model->position));
	for (uint32_t i = 0; i < c->layers; i++)
		run_layer(s, &model->layers[i], x);
	choose(s, norm(s, x, model->norm));
}

void step_run(struct gpt2 *gpt2)
{
	struct step s = { gpt2, &gpt2->model, gpt2->stream };

	forward(&s);

	/* The work may still be queued: gmm does not reuse the memory until it is done. */
	for (size_t i = 0; i < s.nr_allocated; i++)
		check(gmm_free(gpt2->gmm, s.allocated[i]));
	free(s.allocated);
}

struct gmm_graph *step_capture(struct gpt2 *gpt2)
{
	struct step s = { gpt2, &gpt2->model, gpt2->stream, .capturing = true };
	struct gmm_graph *graph;

	check(gmm_capture_begin(gpt2->stream));
	forward(&s);
	check(gmm_capture_end(gpt2->stream, &gpt2->model.bindings,
			      GMM_OPTS(gmm_capture_opts, .roles = gpt2->model.roles), &graph));
	return graph;
}
