/* SPDX-License-Identifier: MIT */
#ifndef GPT2_H
#define GPT2_H

#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include <libgmm.h>

#include "kernels.h"

struct config {
	uint32_t layers, heads, width, inner, positions, vocabulary;
	float epsilon;
};

struct affine {
	struct gmm_tensor weight, bias;
};

struct layer {
	struct affine attention_norm, qkv, attention_out, mlp_norm, mlp_in, mlp_out;
	struct gmm_tensor cache; /* a row for each position: its keys, then its values */
};

struct model {
	struct config config;
	struct gmm_tensor tokens, positions; /* the embeddings */
	struct layer *layers;
	struct affine norm;
	struct gmm_tensor token, position, next;

	/* Each tensor above, with its name and its role. */
	struct gmm_list bindings;
	char **names;
	uint32_t *roles;
};

enum kernel {
	EMBED,
	NORM,
	MULTIPLY,
	REDUCE,
	APPEND,
	SCORE,
	SOFTMAX,
	MIX,
	LOGITS,
	SHORTLIST,
	PICK,
	NR_KERNELS,
};

struct gpt2 {
	struct gmm *gmm;
	struct gmm_stream *stream, *side;
	struct gmm_kernel *kernels[NR_KERNELS];
	struct model model;
};

void config_read(struct config *config, const char *dir);
void model_load(struct gmm *gmm, struct model *model, const char *dir);
void model_release(struct model *model);
void kernels_register(struct gpt2 *gpt2);

/* A step reads model.token, advances the caches and the position, and writes model.next. */
void step_run(struct gpt2 *gpt2);
struct gmm_graph *step_capture(struct gpt2 *gpt2);

/* Loads the step's graph from @path, or else captures it and saves it there. */
struct gmm_graph *graph_get(struct gpt2 *gpt2, const char *path);

/* The example exits at the first error. */
#define die(...) errx(EXIT_FAILURE, __VA_ARGS__)
void check(int ret);
void *must(void *allocated);
char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif /* GPT2_H */
