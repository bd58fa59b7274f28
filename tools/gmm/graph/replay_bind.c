// SPDX-License-Identifier: MIT
/* Allocates, fills and binds the tensors of gmm graph replay. */
#include <unistd.h>

#include "graph.h"

#define MAX_NAMED 20

/* A binding that needs data, and where that comes from. */
struct binding_fill {
	struct gmm_binding binding;
	const struct gmm_checkpoint *source; /* or NULL for zeros */
	struct gmm_tensor dense; /* what is loaded into: the binding itself, if that is dense */
};

struct binder {
	struct replay *replay;
	struct binding_fill *fills;
	size_t count;
	/* Room for a list of them all: */
	struct gmm_tensor *tensors;
	const char **names;
};

const struct gmm_checkpoint *replay_source(const struct replay *replay, const char *name)
{
	const struct gmm_checkpoint *source = NULL;
	size_t index;

	for (struct gmm_checkpoint **at = replay->checkpoints; *at; at++)
		if (!gmm_checkpoint_find(*at, name, &index))
			source = *at;
	return source;
}

/* Whether loading the graph has filled and bound it. */
static bool is_supplied(const struct gmm_binding *binding)
{
	return binding->tensor.id && binding->role != GMM_ROLE_OUTPUT;
}

static int find_sources(struct binder *b)
{
	struct gmm_binding binding = { .size = sizeof(binding) };
	size_t missing = 0;

	for (size_t i = 0; !gmm_graph_binding(b->replay->graph, i, &binding); i++) {
		const struct gmm_checkpoint *source = replay_source(b->replay, binding.name);

		if (binding.role == GMM_ROLE_SCRATCH)
			continue;
		if (!is_supplied(&binding) || (source && binding.role == GMM_ROLE_STATE))
			b->fills[b->count++] = (struct binding_fill){ binding, source };
		if (source)
			b->replay->loaded++;
		else if (is_supplied(&binding))
			b->replay->kept++;
		else if (binding.role == GMM_ROLE_OUTPUT || binding.role == GMM_ROLE_STATE)
			b->replay->zeroed++;
		else if (missing++ < MAX_NAMED)
			complain("%s \"%s\" is missing: %s", gmm_role_name(binding.role),
				 binding.name, text_of(&binding.tensor));
	}
	if (!missing)
		return EXIT_SUCCESS;
	return complain("%zu binding%s in no checkpoint; name those that hold the inputs and "
			"weights after the graph file",
			missing, missing == 1 ? " is" : "s are");
}

static struct gmm_tensor bytes_of(const struct gmm_tensor *t)
{
	return (struct gmm_tensor){ t->id, t->offset, GMM_U8, 1, { layout_span(t) }, { 1 } };
}

static int zero(const struct replay *r, const struct gmm_tensor *tensor, uint32_t place)
{
	struct gmm_tensor bytes = bytes_of(tensor);
	void *addr;

	if (!bytes.shape[0])
		return 0;
	if (place == GMM_DEVICE)
		return gmm_fill(r->stream, &bytes, &(uint8_t){ 0 });
	if (gmm_address(r->gmm, tensor->id, &addr))
		return -1;
	memset((char *)addr + tensor->offset, 0, bytes.shape[0]);
	return 0;
}

static int allocate(const struct replay *r, struct binding_fill *s)
{
	struct gmm_tensor *t = &s->binding.tensor;

	t->offset = 0;
	if (r->imported)
		*t = s->binding.slot;
	else if (gmm_alloc(r->gmm, layout_span(t),
			   GMM_OPTS(gmm_alloc_opts, .label = s->binding.name,
				    .place = s->binding.place),
			   &t->id))
		return -1;
	if (!s->source)
		return zero(r, t, s->binding.place);
	if (!layout_is_dense(t))
		return gmm_tensor_alloc(r->gmm, t->dtype, t->ndim, t->shape, NULL, &s->dense);
	if (gmm_tensor_init(&s->dense, t->id, t->dtype, t->ndim, t->shape))
		return -1;
	s->dense.offset = t->offset;
	return 0;
}

static int load_from(const struct binder *b, const struct gmm_checkpoint *source)
{
	struct gmm_list list = { 0, b->tensors, b->names };

	for (const struct binding_fill *s = b->fills; s < b->fills + b->count; s++) {
		if (s->source != source)
			continue;
		b->tensors[list.count] = s->dense;
		b->names[list.count++] = s->binding.name;
	}
	if (!list.count)
		return EXIT_SUCCESS;
	progress_begin("loading");
	if (gmm_checkpoint_load_into(
		    b->replay->gmm, source, &list,
		    GMM_OPTS(gmm_load_opts,
			     .flags = b->replay->args->load_flags | GMM_LOAD_ONE_PASS,
			     .progress = progress_show)))
		return report_failure();
	progress_end();
	return EXIT_SUCCESS;
}

/* The gaps between the elements of a slot may contain other state from the file. */
static int fill_gaps(const struct replay *r, const struct gmm_tensor *stage,
		     const struct gmm_tensor *whole)
{
	if (!r->imported)
		return zero(r, stage, GMM_HOST);
	return gmm_copy(r->stream, stage, whole) || gmm_stream_sync(r->stream);
}

/* A load fills only dense tensors, so one with strides is assembled in host memory. */
static int load_strided(const struct replay *r, const struct binding_fill *s)
{
	const struct gmm_tensor *t = &s->binding.tensor;
	struct gmm_tensor whole = bytes_of(t), stage = whole;
	void *dst, *src;

	if (gmm_dtype_bits(t->dtype) % 8)
		return complain("\"%s\" is %s, and parts of bytes cannot be loaded with strides",
				s->binding.name, text_of(t));
	stage.offset = 0;
	if (gmm_alloc(r->gmm, layout_span(t), NULL, &stage.id) || fill_gaps(r, &stage, &whole) ||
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

/* The kernel would allow each allocation, and kill the process when they are filled. */
static int check_host_memory(const struct binder *b)
{
	const uint64_t room = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
	struct gmm_info info = { .size = sizeof(info) };
	uint64_t bytes = 0;

	if (gmm_query(b->replay->gmm, &info))
		return report_failure();
	for (const struct binding_fill *s = b->fills; s < b->fills + b->count && bytes <= room; s++)
		if (s->binding.place == GMM_HOST || !strcmp(info.device, "host"))
			bytes += layout_span(&s->binding.tensor);
	if (bytes <= room || b->replay->imported)
		return EXIT_SUCCESS;
	return complain("the bindings ask for at least %s of host memory; the limit is the %s "
			"that there are",
			size_of(bytes), size_of(room));
}

static int bind_all(struct binder *b)
{
	const struct replay *r = b->replay;

	if (find_sources(b) || check_host_memory(b))
		return EXIT_FAILURE;
	for (size_t i = 0; i < b->count; i++)
		if (allocate(r, &b->fills[i]))
			return report_failure();
	for (struct gmm_checkpoint **at = r->checkpoints; *at; at++)
		if (load_from(b, *at))
			return EXIT_FAILURE;

	for (size_t i = 0; i < b->count; i++) {
		const struct binding_fill *s = &b->fills[i];

		if (s->source && s->dense.id != s->binding.tensor.id && load_strided(r, s))
			return EXIT_FAILURE;
		b->tensors[i] = s->binding.tensor;
		b->names[i] = s->binding.name;
	}
	if (gmm_graph_bind(r->graph, &(struct gmm_list){ b->count, b->tensors, b->names }, NULL) ||
	    gmm_stream_sync(r->stream))
		return report_failure();
	return EXIT_SUCCESS;
}

int replay_bind(struct replay *replay)
{
	struct gmm_graph_info info = { .size = sizeof(info) };
	struct binder b = { replay };
	int status;

	if (gmm_graph_query(replay->graph, &info))
		return report_failure();
	b.fills = or_exit(calloc(info.bindings + 1, sizeof(*b.fills)));
	b.tensors = or_exit(calloc(info.bindings + 1, sizeof(*b.tensors)));
	b.names = or_exit(calloc(info.bindings + 1, sizeof(*b.names)));
	status = bind_all(&b);
	free(b.fills);
	free(b.tensors);
	free(b.names);
	return status;
}
