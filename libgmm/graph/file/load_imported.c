// SPDX-License-Identifier: MIT
/* Loads imported graphs: builds each again, and imports that with slots in the restored arena. */
#include <string.h>

#include "graph/file/import_format.h"
#include "alloc/alloc.h"
#include "tensor/tensor.h"

/* Libraries choose their kernels, and size their grids, by all of these. */
static int check_fingerprint(const struct loader *l)
{
	static const char way_out[] =
		"capture it again here, or load it with the flag GMM_GRAPH_LOAD_ANY_DEVICE";
	const struct device *device = l->gmm->device;
	int processors, driver;
	const char *model;
	int ret = unpack(l->manifest, "{s:{s:s}, s:i, s:i}", "device", "model", &model,
			 "processors", &processors, "driver", &driver);

	if (ret)
		return fail_in(ret, "its manifest");
	if (!device->is_gpu)
		return fail(-EXDEV, "its graphs are CUDA's, and this context is on the host");
	if (l->opts.flags & GMM_GRAPH_LOAD_ANY_DEVICE)
		return 0;
	if (strcmp(model, device->model) != 0 || processors != device->processors)
		return fail(-EXDEV,
			    "it was captured on another GPU model, %.100s with %d multiprocessors, "
			    "and this is %s with %d; %s",
			    model, processors, device->model, device->processors, way_out);
	if (driver != device->driver_version)
		return fail(-EXDEV,
			    "it was captured with another driver, for CUDA %d.%d, and this one is "
			    "for %d.%d; %s",
			    driver / 1000, driver % 1000 / 10, device->driver_version / 1000,
			    device->driver_version % 1000 / 10, way_out);
	return 0;
}

int load_imported_begin(struct loader *l)
{
	int ret = check_fingerprint(l);

	if (ret)
		return ret;
	if (l->opts.area)
		return fail(-EINVAL, "its graphs are imported ones, which take no scratch area");
	if ((l->opts.flags & GMM_GRAPH_LOAD_TEST) &&
	    !json_is_true(json_object_get(l->manifest, "test")))
		return fail(-ENOENT, "it has no test; save it with the flag GMM_GRAPH_SAVE_TEST");
	l->estate = calloc(1, sizeof(*l->estate));
	if (!l->estate)
		return no_memory();
	l->estate->gmm = l->gmm;
	l->estate->refs = 1;
	return restore_arena(l);
}

/* A list that grows, with a role for each tensor. */
struct slots {
	VEC(struct gmm_tensor) tensors;
	VEC(const char *) names;
	VEC(uint32_t) roles;
};

static int slots_add(struct slots *s, const struct gmm_tensor *tensor, const char *name,
		     uint32_t role)
{
	return vec_push(&s->names, name)	 ?:
		       vec_push(&s->roles, role) ?:
						   vec_push(&s->tensors, *tensor);
}

#define slots_list(s) (&(struct gmm_list){ (s)->tensors.count, (s)->tensors.at, (s)->names.at })

static void slots_release(struct slots *s)
{
	free(s->tensors.at);
	free(s->names.at);
	free(s->roles.at);
}

/* One without an address is typed or empty, and may lie anywhere. */
static int place_slot(struct loader *l, const json_t *address, struct declared *binding)
{
	const struct gmm_alloc_opts opts = { .label = binding->name,
					     .origin = l->file->path,
					     .place = binding->place };
	id_vec *ids = &l->estate->ids;
	uint64_t extent;
	int ret;

	if (address)
		return restore_locate(l, json_integer_value(address), &binding->tensor);
	ret = tensor_extent(&binding->tensor, &extent) ?: vec_reserve(ids, ids->count + 1);
	if (!ret && extent && binding->place == GMM_DEVICE)
		ret = fail(-EBADMSG, "it has no address");
	if (!ret)
		ret = loader_claim(l, binding->place, extent);
	if (!ret)
		ret = storage_alloc(l->gmm, extent, &opts, &binding->tensor.id);
	if (!ret)
		ids->at[ids->count++] = binding->tensor.id;
	return ret;
}

static int read_slots(struct loader *l, json_t *json, struct slots *slots)
{
	const json_t *bindings = json_object_get(json, "bindings");
	layout_vec layouts = {};
	int ret = decode_layouts(json, &layouts);

	for (size_t i = 0; i < json_array_size(bindings) && !ret; i++) {
		json_t *each = json_array_get(bindings, i);
		struct declared binding;

		ret = decode_binding(each, &layouts, &binding);
		if (!ret)
			ret = place_slot(l, json_object_get(each, "address"), &binding);
		if (!ret)
			ret = slots_add(slots, &binding.tensor, binding.name, binding.role);
		if (ret)
			error_prefix("binding %zu", i);
	}
	free(layouts.at);
	return ret;
}

int load_imported_graph(struct loader *l, json_t *json, size_t index, struct gmm_graph **out)
{
	struct import *import = calloc(1, sizeof(*import));
	struct device *device = l->gmm->device;
	struct gmm_import_opts opts = {};
	struct slots slots = {};
	int ret;

	if (!import)
		return no_memory();
	import->estate = l->estate;
	import->estate->refs++;
	import->arena = l->arena;
	if (l->arena)
		l->arena->refs++;
	ret = read_slots(l, json, &slots);
	if (!ret)
		ret = decode_nodes(l, json, index, slots_list(&slots), &import->foreign);
	if (!ret)
		ret = device->graphs->build_graph(device, &import->foreign);

	opts.roles = slots.roles.at;
	opts.flags = json_is_false(json_object_get(json, "opaque")) ? 0 : GMM_IMPORT_OPAQUE;
	if (ret)
		import_destroy(l->gmm, import);
	else
		ret = import_make(l->gmm, import, slots_list(&slots), &opts, out);
	slots_release(&slots);
	return ret == -EINVAL || ret == -EEXIST || ret == -ESTALE ? -EBADMSG : ret;
}

static int add_slot(struct slots *slots, const struct gmm_graph *graph, size_t index)
{
	return slots_add(slots, &graph->tensors[slot_index(graph, index)],
			 graph->bindings[index].name, graph->bindings[index].role);
}

/* A weight that several graphs name alike is read once. */
static int load_weights(const struct loader *l, const struct gmm_graphs *graphs)
{
	struct slots weights = {};
	int ret = 0;

	for (size_t g = 0; g < graphs->count; g++)
		for (size_t i = 0; i < graphs->graphs[g]->nr_visible && !ret; i++)
			if (graphs->graphs[g]->bindings[i].role == GMM_ROLE_WEIGHT)
				ret = add_slot(&weights, graphs->graphs[g], i);
	if (!ret && weights.tensors.count)
		ret = gmm_checkpoint_load_into(l->gmm, l->opts.weights, slots_list(&weights), NULL);
	slots_release(&weights);
	return ret ? fail_in(ret, "its weights") : 0;
}

static bool is_supplied(const struct loader *l, const struct binding *binding)
{
	return binding->role == GMM_ROLE_WEIGHT ? !!l->opts.weights : !is_external(binding);
}

static int bind_slots(const struct loader *l, struct gmm_graph *graph, bool for_test)
{
	struct slots slots = {};
	int ret = 0;

	for (size_t i = 0; i < graph->nr_visible && !ret; i++) {
		const struct binding *binding = &graph->bindings[i];

		if (for_test && binding->role == GMM_ROLE_WEIGHT && !l->opts.weights)
			ret = fail(-EINVAL, "its test needs the weights; give their checkpoint");
		else if (for_test || is_supplied(l, binding))
			ret = add_slot(&slots, graph, i);
	}
	if (!ret)
		ret = gmm_graph_bind(graph, slots_list(&slots), NULL);
	slots_release(&slots);
	return ret;
}

static int ready_graph(const struct loader *l, struct gmm_graph *graph, size_t index,
		       struct gmm_stream *stream)
{
	bool test = l->opts.flags & GMM_GRAPH_LOAD_TEST;
	int ret = bind_slots(l, graph, test);

	if (ret || !test)
		return ret;
	ret = test_run(l, graph, index, stream) ?: restore_contents(l, stream);
	for (size_t i = 0; i < graph->nr_visible; i++) {
		graph->bindings[i].launched = false;
		if (!is_supplied(l, &graph->bindings[i]))
			graph_unbind(graph, i);
	}
	graph->launches = 0;
	return ret;
}

int load_imported_finish(struct loader *l, const struct gmm_graphs *graphs, const size_t *indices)
{
	struct gmm_stream *stream;
	int ret = gmm_stream_create(l->gmm, NULL, &stream);

	if (ret)
		return ret;
	ret = restore_contents(l, stream);
	if (!ret && l->opts.weights)
		ret = load_weights(l, graphs);
	for (size_t i = 0; i < graphs->count && !ret; i++) {
		ret = ready_graph(l, graphs->graphs[i], indices[i], stream);
		if (ret)
			error_prefix("graph \"%.200s\"", graphs->names[i]);
	}
	gmm_stream_destroy(stream);
	return ret;
}
