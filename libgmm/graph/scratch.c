// SPDX-License-Identifier: MIT
#include <stdio.h>

#include "graph/scratch.h"
#include "tensor/tensor.h"

static int by_value(const void *a, const void *b)
{
	return compare(*(const gmm_id *)a, *(const gmm_id *)b);
}

int full_list_init(struct full_list *full, const struct gmm_list *theirs, const struct list *ops)
{
	struct gmm_list *list = &full->list;
	size_t most = 0, added = 0;
	const struct op *op;
	const char **names;
	gmm_id *listed;
	int ret = list_check(theirs, true);

	if (ret)
		return ret;
	list_for_each_entry(op, ops, link)
		most += op->lease ? op->nr_operands / 2 : 0;
	list->tensors = new_array(theirs->count + most, sizeof(*list->tensors));
	list->names = names = new_array(theirs->count + most, sizeof(*names));
	full->scratch_names = new_array(most, sizeof(*full->scratch_names));
	listed = new_array(theirs->count, sizeof(*listed));
	if (!list->tensors || !names || !full->scratch_names || !listed) {
		free(listed);
		return no_memory();
	}

	for (size_t i = 0; i < theirs->count; i++) {
		listed[i] = theirs->tensors[i].id;
		list->tensors[i] = theirs->tensors[i];
		names[list->count++] = theirs->names[i];
	}
	qsort(listed, theirs->count, sizeof(*listed), by_value);

	list_for_each_entry(op, ops, link) {
		for (size_t i = 0; op->lease && i < op->nr_operands; i += 2) {
			const struct gmm_tensor *result = &op->operands[i].tensor;

			if (bsearch(&result->id, listed, theirs->count, sizeof(*listed), by_value))
				continue;
			snprintf(full->scratch_names[added], SCRATCH_NAME_MAX, "gmm.scratch.%zu",
				 added);
			list->tensors[list->count] = *result;
			names[list->count++] = full->scratch_names[added++];
		}
	}
	free(listed);
	return 0;
}

void full_list_release(struct full_list *full)
{
	free(full->list.tensors);
	free((void *)full->list.names);
	free(full->scratch_names);
}

int scratch_mark(struct gmm_graph *graph, size_t first)
{
	for (size_t i = first; i < graph->count; i++) {
		struct gmm_storage_info info = { .size = sizeof(info) };
		int ret = gmm_query(graph->gmm, graph->tensors[i].id, &info);

		if (ret)
			return ret;
		graph->bindings[i].scratch = true;
		graph->bindings[i].place = info.place;
	}
	return 0;
}

int scratch_provide(struct gmm_graph *graph)
{
	struct gmm_list list = { 0, new_array(graph->count, sizeof(*list.tensors)) };
	const char **names = new_array(graph->count, sizeof(*names));
	int ret = list.tensors && names ? 0 : no_memory();

	for (size_t i = 0; i < graph->count && !ret; i++) {
		struct binding *binding = &graph->bindings[i];

		if (!binding->scratch)
			continue;
		ret = gmm_alloc(
			graph->gmm, binding->extent,
			GMM_OPTS(gmm_alloc_opts, .label = binding->name, .place = binding->place),
			&binding->own);
		list.tensors[list.count] = graph->tensors[i];
		list.tensors[list.count].id = binding->own;
		names[list.count++] = binding->name;
	}
	list.names = names;
	if (!ret && list.count)
		ret = gmm_graph_bind(graph, &list, 0);
	free(list.tensors);
	free(names);
	return ret;
}
