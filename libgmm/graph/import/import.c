// SPDX-License-Identifier: MIT
/* Makes a graph of a foreign one. */
#include "core/opts.h"
#include "graph/import/import.h"
#include "graph/import/operators.h"
#include "tensor/tensor.h"

void ids_free(struct gmm *gmm, id_vec *ids)
{
	for (size_t i = 0; i < ids->count; i++)
		gmm_free(gmm, ids->at[i]);
	free(ids->at);
}

void estate_put(struct estate *estate)
{
	if (!estate || --estate->refs)
		return;
	ids_free(estate->gmm, &estate->ids);
	free(estate);
}

void import_destroy(struct gmm *gmm, struct import *import)
{
	if (!import)
		return;
	foreign_release(gmm->device, &import->foreign);
	ids_free(gmm, &import->adoptions);
	estate_put(import->estate);
	arena_put(import->arena);
	free(import->sites.at);
	free(import->strays.at);
	free(import);
}

static uint32_t role_by_use(const struct slot *slot)
{
	if (slot->opaque || (slot->written && (slot->read || !slot->filled)))
		return GMM_ROLE_STATE;
	return slot->written ? GMM_ROLE_OUTPUT : GMM_ROLE_INPUT;
}

static int add_named(struct gmm_graph *graph, const struct survey *survey, size_t index)
{
	uint32_t role = survey->opts->roles ? survey->opts->roles[index] : GMM_ROLE_AUTO;
	const struct slot *slot = &survey->slots[index];
	const char *name = survey->list->names[index];
	struct binding *binding = &graph->bindings[index];
	int ret = check_binding(name, role);

	if (!ret)
		ret = graph_add_binding(graph, name, &survey->list->tensors[index],
					role ? role : role_by_use(slot), slot->place);
	if (ret)
		return ret;
	binding->typed = !slot->opaque;
	binding->has_memset = slot->has_memset;
	binding->written = binding->role == GMM_ROLE_OUTPUT || binding->role == GMM_ROLE_STATE;
	return slot->written ? check_may_write(binding) : 0;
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
	return graph_attach(graph, index, tensor);
}

static int add_bindings(struct gmm_graph *graph, const struct survey *survey)
{
	const struct gmm_list *list = survey->list;
	int ret = 0;

	for (size_t i = 0; i < list->count; i++) {
		ret = add_named(graph, survey, i);
		if (ret)
			return fail_in(ret, "binding \"%s\"", list->names[i]);
	}
	ret = graph_index(graph);
	for (size_t i = 0; i < list->count && !ret; i++)
		ret = add_hidden(graph, BINDING_SLOT, list->names[i], &list->tensors[i]);
	for (size_t i = 0; i < survey->reached.count && !ret; i++) {
		const struct reached *reached = survey->reached.at[i];
		const struct gmm_tensor bytes = bytes_at(reached->id, 0, reached->bytes);

		ret = add_hidden(graph, BINDING_REACHED,
				 node_name(&survey->import->foreign, reached->node), &bytes);
		graph->bindings[graph->count - 1].written = !reached->readonly;
	}
	return ret;
}

int import_make(struct gmm *gmm, struct import *import, const struct gmm_list *slots,
		const struct gmm_import_opts *opts, struct gmm_graph **out)
{
	struct survey survey = { gmm, import, slots, opts };
	struct gmm_graph *graph = NULL;
	int ret;

	import->all_opaque = opts->flags & GMM_IMPORT_OPAQUE;
	ret = survey_make(&survey) ?:
		      graph_create(gmm, 2 * slots->count + survey.reached.count, &graph);
	if (graph) {
		graph->import = import;
		graph->replay.foreign = &import->foreign;
		graph->turn = import->arena ? &import->arena->launch_order : NULL;
		if (!ret)
			ret = add_bindings(graph, &survey) ?: graph_finish(graph, NULL);
	} else {
		import_destroy(gmm, import);
	}
	survey_release(&survey);
	*out = graph;
	return ret;
}

static int read_opts(const struct gmm *gmm, struct gmm_import_opts *opts,
		     const struct gmm_import_opts *theirs)
{
	int ret = opts_read(opts, theirs)			      ?:
			  check_flags(opts->flags, GMM_IMPORT_OPAQUE) ?:
			  check_flags(opts->reserved, 0);

	if (ret)
		return ret;
	for (size_t i = 0; i < opts->nr_ignored; i++)
		if (!opts->ignored || !opts->ignored[i].kernel)
			return fail(-EINVAL, "ignored site %zu names no kernel", i);
	if (!gmm->device->is_gpu)
		return fail(-EOPNOTSUPP, "the host backend has no CUDA graphs");
	return operators_check(opts->operators);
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
		ret = import_make(gmm, import, bindings, &opts, &graph);
	if (!ret)
		ret = gmm_graph_bind(graph, bindings, NULL);
	/* A borrowed graph is of no use after this call, so it must have been instantiated. */
	if (!ret && !graph->replay.executable)
		ret = gmm_graph_check(graph, NULL, NULL) ?: -ESTALE;
	if (ret) {
		gmm_graph_destroy(graph);
		return fail_in(ret, "cannot import the graph");
	}
	*out = graph;
	return 0;
}
