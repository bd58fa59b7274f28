// SPDX-License-Identifier: MIT
/* Allocates all that outlives a step, lists it as a graph's bindings, and loads the weights. */
#include "gpt2.h"

/* 12 weights and a cache for each layer; 4 more weights, the token, its position and the next. */
#define NR_BINDINGS(layers) (13 * (size_t)(layers) + 7)

struct loader {
	struct gmm *gmm;
	struct model *model;
	struct gmm_checkpoint *checkpoint;
	const char *prefix;
};

/* Takes ownership of @name. If @rows is 0 the tensor is a vector. */
static struct gmm_tensor add(struct loader *l, char *name, enum gmm_role role, enum gmm_dtype dtype,
			     int64_t rows, int64_t columns)
{
	enum gmm_place place = role == GMM_ROLE_OUTPUT ? GMM_HOST : GMM_DEVICE;
	const int64_t shape[] = { rows ?: columns, columns };
	struct model *model = l->model;
	size_t at = model->bindings.count++;

	model->names[at] = name;
	model->roles[at] = role;
	check(gmm_tensor_alloc(l->gmm, dtype, rows ? 2 : 1, shape,
			       GMM_OPTS(gmm_alloc_opts, .place = place, .label = name),
			       &model->bindings.tensors[at]));
	return model->bindings.tensors[at];
}

static struct gmm_tensor weight(struct loader *l, char *name, int64_t rows, int64_t columns)
{
	size_t index;

	/* Before allocating, in case the configuration is of a far larger model. */
	check(gmm_checkpoint_find(l->checkpoint, name, &index));
	return add(l, name, GMM_ROLE_WEIGHT, GMM_F32, rows, columns);
}

static struct affine affine(struct loader *l, const char *stem, const char *name, int64_t rows,
			    int64_t columns)
{
	struct affine both;

	both.weight = weight(l, text("%s%s.weight", stem, name), rows, columns);
	both.bias = weight(l, text("%s%s.bias", stem, name), 0, columns);
	return both;
}

static void add_weights(struct loader *l)
{
	struct model *model = l->model;
	const struct config *c = &model->config;

	model->tokens = weight(l, text("%swte.weight", l->prefix), c->vocabulary, c->width);
	model->positions = weight(l, text("%swpe.weight", l->prefix), c->positions, c->width);
	for (uint32_t i = 0; i < c->layers; i++) {
		struct layer *layer = &model->layers[i];
		char *stem = text("%sh.%u.", l->prefix, i);

		layer->attention_norm = affine(l, stem, "ln_1", 0, c->width);
		layer->qkv = affine(l, stem, "attn.c_attn", c->width, 3 * c->width);
		layer->attention_out = affine(l, stem, "attn.c_proj", c->width, c->width);
		layer->mlp_norm = affine(l, stem, "ln_2", 0, c->width);
		layer->mlp_in = affine(l, stem, "mlp.c_fc", c->width, c->inner);
		layer->mlp_out = affine(l, stem, "mlp.c_proj", c->inner, c->width);
		free(stem);
	}
	model->norm = affine(l, l->prefix, "ln_f", 0, c->width);
}

void model_load(struct gmm *gmm, struct model *model, const char *dir)
{
	const struct config *c = &model->config;
	struct loader l = { gmm, model, .prefix = "" };
	size_t index;

	model->layers = must(calloc(c->layers, sizeof(*model->layers)));
	model->names = must(calloc(NR_BINDINGS(c->layers), sizeof(*model->names)));
	model->roles = must(calloc(NR_BINDINGS(c->layers), sizeof(*model->roles)));
	model->bindings.tensors = must(calloc(NR_BINDINGS(c->layers), sizeof(struct gmm_tensor)));
	model->bindings.names = (const char *const *)model->names;

	check(gmm_checkpoint_open(dir, &l.checkpoint));
	if (gmm_checkpoint_find(l.checkpoint, "transformer.wte.weight", &index) == 0)
		l.prefix = "transformer.";
	add_weights(&l);

	/* This checks the shapes, and leaves the rest, such as the masks "attn.bias", unread. */
	check(gmm_checkpoint_load_into(
		gmm, l.checkpoint, &model->bindings,
		GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_CONVERT | GMM_LOAD_ONE_PASS)));
	gmm_checkpoint_close(l.checkpoint);

	for (uint32_t i = 0; i < c->layers; i++)
		model->layers[i].cache = add(&l, text("cache.%u", i), GMM_ROLE_STATE, GMM_F32,
					     c->positions, 2 * c->width);
	model->position = add(&l, text("position"), GMM_ROLE_STATE, GMM_I32, 0, 1);
	model->token = add(&l, text("token"), GMM_ROLE_INPUT, GMM_I32, 0, 1);
	model->next = add(&l, text("next"), GMM_ROLE_OUTPUT, GMM_I32, 0, 1);
}

/* gmm_close() frees the storage. */
void model_release(struct model *model)
{
	for (size_t i = 0; i < model->bindings.count; i++)
		free(model->names[i]);
	free(model->names);
	free(model->roles);
	free(model->bindings.tensors);
	free(model->layers);
}
