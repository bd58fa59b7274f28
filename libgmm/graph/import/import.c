// SPDX-License-Identifier: MIT
/* Imports a foreign graph: one that other code has captured. */
#include "core/opts.h"
#include "graph/import/import.h"

void import_free_ids(struct gmm *gmm, id_vec *ids)
{
	for (size_t i = 0; i < ids->count; i++)
		gmm_free(gmm, ids->at[i]);
	free(ids->at);
}

void import_put_storages(struct loaded_storages *storages)
{
	if (!storages || --storages->refs)
		return;
	import_free_ids(storages->gmm, &storages->ids);
	free(storages);
}

void import_destroy(struct gmm *gmm, struct import *import)
{
	if (!import)
		return;
	foreign_release(gmm->device, &import->foreign);
	import_free_ids(gmm, &import->adoptions);
	import_put_storages(import->storages);
	arena_put(import->arena);
	free(import->typed_operands.at);
	free(import->unbound_pointers.at);
	free(import->pointers.at);
	free(import);
}

static uint32_t role_by_use(const struct captured_range *slot)
{
	if (slot->opaque || (slot->written && (slot->read || !slot->filled)))
		return GMM_ROLE_STATE;
	return slot->written ? GMM_ROLE_OUTPUT : GMM_ROLE_INPUT;
}

static int add_named(struct gmm_graph *graph, const struct pointer_scan *scan, size_t index)
{
	uint32_t role = scan->opts->roles ? scan->opts->roles[index] : GMM_ROLE_AUTO;
	const struct captured_range *slot = &scan->slots[index];
	const char *name = scan->list->names[index];
	struct binding *binding = &graph->bindings[index];
	int ret = graph_check_binding(name, role);

	if (!ret)
		ret = graph_add_binding(graph, name, &scan->list->tensors[index],
					role ? role : role_by_use(slot), slot->place);
	if (ret)
		return ret;
	binding->typed = !slot->opaque;
	binding->has_memset = slot->has_memset;
	binding->written = binding->role == GMM_ROLE_OUTPUT || binding->role == GMM_ROLE_STATE;
	return slot->written ? graph_check_writable(binding) : 0;
}

static int add_hidden(struct gmm_graph *graph, enum binding_kind kind, const char *name,
		      const struct gmm_tensor *tensor)
{
	size_t index = graph->count;
	int ret = graph_add_binding(graph, name, tensor, GMM_ROLE_STATE, GMM_DEVICE);

	if (ret)
		return ret;
	graph->bindings[index].kind = kind;
	graph->bindings[index].written = true;
	graph->bindings[index].dormant = kind == BINDING_SLOT;
	return graph_bind_hidden(graph, index, tensor);
}

static int add_bindings(struct gmm_graph *graph, const struct pointer_scan *scan)
{
	const struct gmm_list *list = scan->list;
	int ret = 0;

	for (size_t i = 0; i < list->count; i++) {
		ret = add_named(graph, scan, i);
		if (ret)
			return fail_in(ret, "binding \"%s\"", list->names[i]);
	}
	ret = graph_sort_names(graph);
	for (size_t i = 0; i < list->count && !ret; i++)
		ret = add_hidden(graph, BINDING_SLOT, list->names[i], &list->tensors[i]);
	for (size_t i = 0; i < scan->referenced.count && !ret; i++) {
		const struct referenced_memory *memory = scan->referenced.at[i];
		const struct gmm_tensor bytes = bytes_at(memory->id, 0, memory->bytes);

		ret = add_hidden(graph, BINDING_REFERENCED,
				 node_name(&scan->import->foreign, memory->node), &bytes);
		graph->bindings[graph->count - 1].written = !memory->readonly;
	}
	return ret;
}

static void count(const struct gmm_graph *graph, struct gmm_graph_info *info)
{
	info->nodes = graph->import->foreign.nodes.count;
	for (size_t i = 0; i < info->nodes; i++)
		info->edges += graph->import->foreign.nodes.at[i].after.count;
}

static void destroy(struct gmm_graph *graph)
{
	import_destroy(graph->gmm, graph->import);
}

static const struct graph_ops import_ops = { import_hold_slots, import_add_commands, count,
					     destroy };

static int by_value(const void *left, const void *right)
{
	return compare(*(const uint64_t *)left, *(const uint64_t *)right);
}

int import_make_graph(struct gmm *gmm, struct import *import, const struct gmm_list *slots,
		      const struct gmm_import_opts *opts, struct gmm_graph **out)
{
	struct pointer_scan scan = { gmm, import, slots, opts };
	int ret;

	import->all_opaque = opts->flags & GMM_IMPORT_OPAQUE;
	ret = import_scan_pointers(&scan);
	vec_sort(&import->pointers, by_value);
	if (!ret)
		ret = graph_alloc(2 * slots->count + scan.referenced.count, out);
	if (ret) {
		import_destroy(gmm, import);
	} else {
		struct gmm_graph *graph = *out;

		graph->import = import;
		graph->replay.foreign = &import->foreign;
		graph->order = import->arena ? &import->arena->launch_order : NULL;
		graph_register(graph, gmm, &import_ops);
		ret = add_bindings(graph, &scan) ?: graph_finish(graph, NULL);
	}
	import_scan_release(&scan);
	return ret;
}

static int read_opts(const struct gmm *gmm, struct gmm_import_opts *opts,
		     const struct gmm_import_opts *theirs)
{
	int ret = opts_read(opts, theirs) ?: check_flags(opts->flags, GMM_IMPORT_OPAQUE);

	if (!ret)
		ret = check_flags(opts->reserved, 0);
	if (ret)
		return ret;
	for (size_t i = 0; i < opts->nr_ignored; i++)
		if (!opts->ignored || !opts->ignored[i].kernel)
			return fail(-EINVAL, "ignored site %zu names no kernel", i);
	if (!gmm->device->is_gpu)
		return fail(-EOPNOTSUPP, "the host backend has no CUDA graphs");
	return import_check_operators(opts->operators);
}

static int read_graph(struct gmm *gmm, void *cugraph, const struct gmm_import_opts *opts,
		      struct import **out)
{
	struct import *import = calloc(1, sizeof(*import));
	int ret = import ? gmm->device->graphs->read_graph(gmm->device, cugraph, &import->foreign) :
			   no_memory();

	if (!ret && opts->operators)
		ret = gmm->device->graphs->find_originals(gmm->device, cugraph, &import->foreign);
	if (ret)
		import_destroy(gmm, import);
	else
		*out = import;
	return ret;
}

int gmm_graph_import(struct gmm *gmm, void *cugraph, const struct gmm_list *bindings,
		     const struct gmm_import_opts *theirs, struct gmm_graph **out)
{
	int ret = cugraph && out ? context_check(gmm) : fail_null();
	struct gmm_import_opts opts = {};
	struct gmm_graph *graph = NULL;
	struct import *import;

	if (!ret)
		ret = read_opts(gmm, &opts, theirs) ?: tensor_list_check(bindings, true);
	if (!ret)
		ret = read_graph(gmm, cugraph, &opts, &import);
	if (!ret)
		ret = import_make_graph(gmm, import, bindings, &opts, &graph);
	if (!ret)
		ret = gmm_graph_bind(graph, bindings, NULL);
	/* A borrowed CUgraph cannot be used after this call, so it must be instantiated by now. */
	if (!ret && !graph->replay.executable)
		ret = gmm_graph_check(graph, NULL, NULL) ?: -ESTALE;
	if (ret) {
		gmm_graph_destroy(graph);
		return fail_in(ret, "cannot import the graph");
	}
	*out = graph;
	return 0;
}
