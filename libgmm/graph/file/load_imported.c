// SPDX-License-Identifier: MIT
/* Loads imported graphs: rebuilds each CUDA graph, and imports it with slots in the new arena. */
#include <string.h>

#include "alloc/alloc.h"
#include "graph/file/loader.h"

/* Libraries choose their kernels and size their grids by the model, its size and the driver. */
static int check_device(const struct graph_loader *l)
{
	const struct graph_file *file = &l->file;
	const struct device *device = l->gmm->device;

	if (!device->is_gpu)
		return fail(-EXDEV, "its graphs are CUDA's, and this context is on the host");
	if (l->opts.flags & GMM_GRAPH_LOAD_ANY_DEVICE)
		return 0;
	if (strcmp(file->model, device->model) != 0 || file->processors != device->processors)
		return fail(-EXDEV,
			    "it was captured on another GPU model, %.100s with %d multiprocessors, "
			    "and this is %s with %d; " ANY_DEVICE_ADVICE,
			    file->model, file->processors, device->model, device->processors);
	if (file->driver != device->driver_version)
		return fail(-EXDEV,
			    "it was captured with another driver, for CUDA %d.%d, and this one is "
			    "for %d.%d; " ANY_DEVICE_ADVICE,
			    file->driver / 1000, file->driver % 1000 / 10,
			    device->driver_version / 1000, device->driver_version % 1000 / 10);
	return 0;
}

static int check(const struct graph_loader *l)
{
	int ret = check_device(l);

	if (!ret && l->opts.area)
		return fail(-EINVAL, "its graphs are imported ones, which take no scratch area");
	if (!ret && (l->opts.flags & GMM_GRAPH_LOAD_TEST) && !l->file.has_test)
		return fail(-ENOENT, "it has no test; save it with the flag GMM_GRAPH_SAVE_TEST");
	return ret;
}

static int begin(struct graph_loader *l)
{
	l->storages = calloc(1, sizeof(*l->storages));
	if (!l->storages)
		return no_memory();
	l->storages->gmm = l->gmm;
	l->storages->refs = 1;
	return loader_restore_arena(l);
}

/* A growing list, with a role for each tensor. */
struct slot_list {
	VEC(struct gmm_tensor) tensors;
	VEC(const char *) names;
	VEC(uint32_t) roles;
};

static int slots_add(struct slot_list *s, const struct gmm_tensor *tensor, const char *name,
		     uint32_t role)
{
	int ret = vec_push(&s->names, name) ?: vec_push(&s->roles, role);

	return ret ? ret : vec_push(&s->tensors, *tensor);
}

#define slots_list(s) (&(struct gmm_list){ (s)->tensors.count, (s)->tensors.at, (s)->names.at })

static void slots_release(struct slot_list *s)
{
	free(s->tensors.at);
	free(s->names.at);
	free(s->roles.at);
}

static int allocate_slot(struct graph_loader *l, const struct binding *binding, gmm_id *out)
{
	const struct gmm_alloc_opts opts = { .label = binding->name,
					     .origin = l->file.checkpoint->path,
					     .place = binding->place };
	id_vec *ids = &l->storages->ids;
	int ret = loader_charge(l, binding->place, binding->extent);

	if (!ret)
		ret = vec_reserve(ids, ids->count + 1);
	if (!ret)
		ret = alloc_storage(l->gmm, binding->extent, &opts, out);
	if (!ret)
		ids->at[ids->count++] = *out;
	return ret;
}

static int place_slots(struct graph_loader *l, const struct parsed_graph *parsed,
		       struct slot_list *slots)
{
	for (size_t i = 0; i < parsed->graph->count; i++) {
		const struct binding *binding = &parsed->graph->bindings[i];
		struct gmm_tensor *tensor = &parsed->graph->tensors[i];
		int ret = parsed_slot_in_arena(parsed, i) ?
				  loader_locate(l, parsed->slots[i].start, tensor) :
				  allocate_slot(l, binding, &tensor->id);

		if (!ret)
			ret = slots_add(slots, tensor, binding->name, binding->role);
		if (ret)
			return fail_in(ret, "binding %zu", i);
	}
	return 0;
}

/* Replaces the placeholder address of an operand in host memory. */
static int relocate(const struct graph_loader *l, const struct parsed_graph *parsed,
		    struct foreign_operand *operand)
{
	size_t slot = parsed_slot_at(parsed, operand->captured.addr);
	uint64_t offset = operand->captured.addr - parsed->slots[slot].start;
	void *addr;
	int ret = gmm_address(l->gmm, parsed->graph->tensors[slot].id, &addr);

	if (!ret)
		foreign_operand_place(operand, (uintptr_t)addr + offset, true);
	return ret;
}

static int load_function(struct graph_loader *l, const struct parsed_kernel *kernel,
			 struct foreign *foreign)
{
	struct device *device = l->gmm->device;
	struct foreign_function *f;
	struct image *image;
	int ret = vec_push(&foreign->functions, (struct foreign_function){});

	if (ret)
		return ret;
	f = &foreign->functions.at[foreign->functions.count - 1];
	f->name = strdup(kernel->name);
	ret = f->name ? vec_append(&f->params, &kernel->function.params) : no_memory();
	if (!ret)
		ret = vec_append(&f->attributes, &kernel->function.attributes);
	if (!ret)
		ret = loader_image(l, kernel, &image);
	if (!ret) {
		f->image = (struct foreign_image){ image->bytes, image->size };
		ret = device->graphs->restore_function(device, image->module, f);
	}
	return ret ? fail_in(ret, "kernel \"%.450s\"", kernel->name) : 0;
}

/* Loads the functions that the nodes use, and relocates their operands. */
static int resolve_nodes(struct graph_loader *l, const struct parsed_graph *parsed,
			 struct foreign *foreign)
{
	/* For each of the file's kernels, its index in @foreign plus 1. */
	size_t *functions = new_array(l->file.kernels.count, sizeof(*functions));
	int ret = functions ? 0 : no_memory();

	for (size_t i = 0; i < foreign->nodes.count && !ret; i++) {
		struct foreign_node *node = &foreign->nodes.at[i];

		for (size_t k = 0; k < foreign_nr_operands(node) && !ret; k++)
			if (node->operands[k].captured.on_host)
				ret = relocate(l, parsed, &node->operands[k]);
		if (node->kind != FOREIGN_KERNEL)
			continue;
		if (!functions[node->function]) {
			ret = load_function(l, l->file.kernels.at[node->function], foreign);
			functions[node->function] = foreign->functions.count;
		}
		node->function = functions[node->function] - 1;
	}
	free(functions);
	return ret;
}

static int build(struct graph_loader *l, struct parsed_graph *parsed, struct gmm_graph **out)
{
	struct gmm_import_opts opts = { .flags = parsed->opaque ? GMM_IMPORT_OPAQUE : 0 };
	struct import *import = calloc(1, sizeof(*import));
	struct device *device = l->gmm->device;
	struct slot_list slots = {};
	int ret;

	if (!import)
		return no_memory();
	import->foreign = parsed->foreign;
	parsed->foreign = (struct foreign){};
	import->storages = l->storages;
	import->storages->refs++;
	import->arena = l->arena;
	if (l->arena)
		l->arena->refs++;
	ret = place_slots(l, parsed, &slots) ?: resolve_nodes(l, parsed, &import->foreign);
	if (!ret)
		ret = device->graphs->build_graph(device, &import->foreign);

	opts.roles = slots.roles.at;
	if (ret)
		import_destroy(l->gmm, import);
	else
		ret = import_make_graph(l->gmm, import, slots_list(&slots), &opts, out);
	slots_release(&slots);
	return ret == -EINVAL || ret == -ESTALE ? -EBADMSG : ret;
}

static int add_slot(struct slot_list *slots, const struct gmm_graph *graph, size_t index)
{
	return slots_add(slots, &graph->tensors[slot_index(graph, index)],
			 graph->bindings[index].name, graph->bindings[index].role);
}

/* A weight that has the same name in several graphs is read once. */
static int load_weights(const struct graph_loader *l, const struct gmm_graphs *graphs)
{
	struct slot_list weights = {};
	int ret = 0;

	for (size_t g = 0; g < graphs->count; g++)
		for (size_t i = 0; i < graphs->graphs[g]->nr_named && !ret; i++)
			if (graphs->graphs[g]->bindings[i].role == GMM_ROLE_WEIGHT)
				ret = add_slot(&weights, graphs->graphs[g], i);
	if (!ret && weights.tensors.count)
		ret = gmm_checkpoint_load_into(l->gmm, l->opts.weights, slots_list(&weights),
					       GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_ONE_PASS));
	slots_release(&weights);
	return ret ? fail_in(ret, "its weights") : 0;
}

static bool is_supplied(const struct graph_loader *l, const struct binding *binding)
{
	return binding->role == GMM_ROLE_WEIGHT ? !!l->opts.weights : !is_external(binding);
}

static int bind_slots(const struct graph_loader *l, struct gmm_graph *graph, bool for_test)
{
	struct slot_list slots = {};
	int ret = 0;

	for (size_t i = 0; i < graph->nr_named && !ret; i++) {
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

static int bind_and_test(const struct graph_loader *l, struct gmm_graph *graph, size_t index,
			 struct gmm_stream *stream)
{
	bool test = l->opts.flags & GMM_GRAPH_LOAD_TEST;
	int ret = bind_slots(l, graph, test);

	if (ret || !test)
		return ret;
	ret = loader_run_selftest(l, graph, index, stream) ?: loader_restore_contents(l, stream);
	for (size_t i = 0; i < graph->nr_named; i++) {
		graph->bindings[i].launched = false;
		if (!is_supplied(l, &graph->bindings[i]))
			graph_unbind(graph, i);
	}
	graph->launches = 0;
	return ret;
}

static int finish(struct graph_loader *l, const struct gmm_graphs *graphs)
{
	struct gmm_stream *stream;
	int ret = gmm_stream_create(l->gmm, NULL, &stream);

	if (ret)
		return ret;
	ret = loader_restore_contents(l, stream);
	if (!ret && l->opts.weights)
		ret = load_weights(l, graphs);
	for (size_t i = 0; i < graphs->count && !ret; i++) {
		ret = bind_and_test(l, graphs->graphs[i], l->file.graphs.at[i].index, stream);
		if (ret)
			error_prefix("graph \"%.200s\"", graphs->names[i]);
	}
	gmm_stream_destroy(stream);
	return ret;
}

const struct loader_ops loader_imported_ops = { check, begin, build, finish };
