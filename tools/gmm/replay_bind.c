// SPDX-License-Identifier: MIT
#include <stdlib.h>
#include <string.h>

#include "layout.h"
#include "replay.h"

#define MOST_NAMED 20

/* What one binding is to get. */
struct supply {
	struct gmm_binding binding;
	const struct gmm_checkpoint *source; /* or NULL for zeros */
	struct gmm_tensor dense; /* what is loaded into: the binding itself, if that is dense */
};

struct binder {
	struct replay *replay;
	struct gmm_checkpoint **checkpoints; /* ends with NULL */
	struct supply *supplies;
	size_t count;
	/* Room for a list of them all: */
	struct gmm_tensor *tensors;
	const char **names;
};

static const struct gmm_checkpoint *last_source(const struct binder *b, const char *name)
{
	const struct gmm_checkpoint *source = NULL;
	size_t index;

	for (struct gmm_checkpoint **at = b->checkpoints; *at; at++)
		if (!gmm_checkpoint_find(*at, name, &index))
			source = *at;
	return source;
}

static int find_sources(struct binder *b)
{
	struct gmm_binding binding = { .size = sizeof(binding) };
	size_t missing = 0;

	for (size_t i = 0; !gmm_graph_binding(b->replay->graph, i, &binding); i++) {
		const struct gmm_checkpoint *source = last_source(b, binding.name);

		if (binding.role == GMM_ROLE_SCRATCH)
			continue;
		b->supplies[b->count++] = (struct supply){ binding, source };
		if (source)
			b->replay->loaded++;
		else if (binding.role == GMM_ROLE_OUTPUT || binding.role == GMM_ROLE_STATE)
			b->replay->zeroed++;
		else if (missing++ < MOST_NAMED)
			complain("%s \"%s\" is missing: %s", gmm_role_name(binding.role),
				 binding.name, text_of(&binding.tensor));
	}
	if (!missing)
		return EXIT_SUCCESS;
	return complain("%zu binding%s in no checkpoint; name those that hold the inputs and "
			"weights after the graph file",
			missing, missing == 1 ? " is" : "s are");
}

static struct gmm_tensor bytes_of(gmm_id id, const struct gmm_tensor *layout)
{
	return (struct gmm_tensor){ id, 0, GMM_U8, 1, { layout_span(layout) }, { 1 } };
}

static int zero(const struct replay *r, const struct gmm_tensor *tensor, uint32_t place)
{
	struct gmm_tensor bytes = bytes_of(tensor->id, tensor);
	void *addr;

	if (!bytes.shape[0])
		return 0;
	if (place == GMM_DEVICE)
		return gmm_fill(r->stream, &bytes, &(uint8_t){ 0 });
	if (gmm_address(r->gmm, tensor->id, &addr))
		return -1;
	memset(addr, 0, bytes.shape[0]);
	return 0;
}

static int allocate(const struct replay *r, struct supply *s)
{
	struct gmm_tensor *t = &s->binding.tensor;

	t->offset = 0;
	if (gmm_alloc(r->gmm, layout_span(t),
		      GMM_OPTS(gmm_alloc_opts, .label = s->binding.name, .place = s->binding.place),
		      &t->id))
		return -1;
	if (!s->source)
		return zero(r, t, s->binding.place);
	if (layout_is_dense(t))
		return gmm_tensor_init(&s->dense, t->id, t->dtype, t->ndim, t->shape);
	return gmm_tensor_alloc(r->gmm, t->dtype, t->ndim, t->shape, NULL, &s->dense);
}

static int load_from(const struct binder *b, const struct gmm_checkpoint *source)
{
	struct gmm_list list = { 0, b->tensors, b->names };

	for (const struct supply *s = b->supplies; s < b->supplies + b->count; s++) {
		if (s->source != source)
			continue;
		b->tensors[list.count] = s->dense;
		b->names[list.count++] = s->binding.name;
	}
	if (!list.count)
		return EXIT_SUCCESS;
	progress_begin("loading");
	if (gmm_checkpoint_load_into(b->replay->gmm, source, &list,
				     GMM_OPTS(gmm_load_opts, .flags = b->replay->args->load_flags,
					      .progress = progress_show)))
		return report_failure();
	progress_end();
	return EXIT_SUCCESS;
}

/* A load fills only dense tensors, so one with strides is put together in host memory. */
static int spread(const struct replay *r, const struct supply *s)
{
	const struct gmm_tensor *t = &s->binding.tensor;
	struct gmm_tensor whole = bytes_of(t->id, t), stage = whole;
	void *dst, *src;

	if (gmm_dtype_bits(t->dtype) % 8)
		return complain("\"%s\" is %s, and parts of bytes cannot be loaded with strides",
				s->binding.name, text_of(t));
	if (gmm_alloc(r->gmm, layout_span(t), NULL, &stage.id) || zero(r, &stage, GMM_HOST) ||
	    gmm_address(r->gmm, stage.id, &dst) || gmm_address(r->gmm, s->dense.id, &src))
		return report_failure();
	if (!layout_scatter(t, dst, src))
		return complain("\"%s\" is %s, so some of its elements share their memory; "
				"in the checkpoint those differ",
				s->binding.name, text_of(t));
	if (gmm_copy(r->stream, &whole, &stage) || gmm_free(r->gmm, stage.id) ||
	    gmm_free(r->gmm, s->dense.id))
		return report_failure();
	return EXIT_SUCCESS;
}

static int supply_all(struct binder *b)
{
	const struct replay *r = b->replay;

	if (find_sources(b))
		return EXIT_FAILURE;
	for (size_t i = 0; i < b->count; i++)
		if (allocate(r, &b->supplies[i]))
			return report_failure();
	for (struct gmm_checkpoint **at = b->checkpoints; *at; at++)
		if (load_from(b, *at))
			return EXIT_FAILURE;

	for (size_t i = 0; i < b->count; i++) {
		const struct supply *s = &b->supplies[i];

		if (s->source && s->dense.id != s->binding.tensor.id && spread(r, s))
			return EXIT_FAILURE;
		b->tensors[i] = s->binding.tensor;
		b->names[i] = s->binding.name;
	}
	if (gmm_graph_bind(r->graph, &(struct gmm_list){ b->count, b->tensors, b->names }, 0, NULL) ||
	    gmm_stream_sync(r->stream))
		return report_failure();
	return EXIT_SUCCESS;
}

static int open_and_supply(struct binder *b, char **paths, size_t count)
{
	int status = EXIT_SUCCESS;

	for (size_t i = 0; i < count && !status; i++)
		if (gmm_checkpoint_open(paths[i], &b->checkpoints[i]))
			status = report_failure();
		else
			warn_if_rewritten(b->checkpoints[i]);
	if (!status)
		status = supply_all(b);
	for (size_t i = 0; i < count; i++)
		gmm_checkpoint_close(b->checkpoints[i]);
	return status;
}

int replay_bind(struct replay *replay)
{
	struct gmm_graph_info info = { .size = sizeof(info) };
	char **paths = replay->args->operands + 1;
	struct binder b = { replay };
	size_t nr_paths = 0;
	int status;

	if (gmm_graph_query(replay->graph, &info))
		return report_failure();
	while (paths[nr_paths])
		nr_paths++;
	b.checkpoints = calloc(nr_paths + 1, sizeof(*b.checkpoints));
	b.supplies = calloc(info.bindings + 1, sizeof(*b.supplies));
	b.tensors = calloc(info.bindings + 1, sizeof(*b.tensors));
	b.names = calloc(info.bindings + 1, sizeof(*b.names));
	if (b.checkpoints && b.supplies && b.tensors && b.names)
		status = open_and_supply(&b, paths, nr_paths);
	else
		status = out_of_memory();
	free(b.checkpoints);
	free(b.supplies);
	free(b.tensors);
	free(b.names);
	return status;
}
