// SPDX-License-Identifier: MIT
/* Turns recorded operations, which name ids, into a graph's, which name bindings. */
#include <inttypes.h>

#include "graph/scratch.h"
#include "storage/stream.h"
#include "tensor/tensor.h"

/* The bytes of a storage that a binding or an operand takes. */
struct claim {
	gmm_id id;
	uint64_t start, end;
	size_t binding;
};

static int by_position(const void *left, const void *right)
{
	const struct claim *a = left, *b = right;

	if (a->id != b->id)
		return compare(a->id, b->id);
	return a->start != b->start ? compare(a->start, b->start) : compare(a->end, b->end);
}

/* For bsearch(): claims do not overlap, so at most one holds any byte. */
static int by_containment(const void *key, const void *member)
{
	const struct claim *operand = key, *claim = member;

	if (operand->id != claim->id)
		return compare(operand->id, claim->id);
	return operand->start < claim->start ? -1 : operand->end > claim->end;
}

/* With overlaps it would be a guess which binding an operand should follow. */
static int stake_claims(const struct gmm_graph *graph, const struct gmm_list *list,
			struct claim *claims)
{
	for (size_t i = 0; i < graph->count; i++) {
		const struct gmm_tensor *tensor = &list->tensors[i];

		claims[i] = (struct claim){ tensor->id, tensor->offset,
					    tensor->offset + graph->bindings[i].extent, i };
	}
	qsort(claims, graph->count, sizeof(*claims), by_position);

	for (size_t i = 1; i < graph->count; i++)
		if (claims[i].id == claims[i - 1].id && claims[i].start < claims[i - 1].end)
			return fail(-EINVAL,
				    "bindings \"%s\" and \"%s\" overlap; give one that covers both",
				    list->names[claims[i - 1].binding],
				    list->names[claims[i].binding]);
	return 0;
}

static int relocate(const struct gmm_graph *graph, const struct claim *claims, struct op *op)
{
	for (size_t i = 0; i < op->nr_operands; i++) {
		struct operand *operand = &op->operands[i];
		struct gmm_tensor *tensor = &operand->tensor;
		const struct claim wanted = { tensor->id, tensor->offset,
					      tensor->offset + operand->extent };
		const struct claim *claim =
			bsearch(&wanted, claims, graph->count, sizeof(*claims), by_containment);

		if (!claim)
			return fail(-EINVAL,
				    "a %s uses %s at offset %" PRIu64
				    " of %s, which no binding covers",
				    op_name(op->kind), layout_of(tensor), tensor->offset,
				    name_of(graph->gmm, tensor->id));
		operand->binding = claim->binding;
		tensor->offset -= claim->start;
		tensor->id = 0;
	}
	return 0;
}

static int add_ops(struct gmm_graph *graph, const struct gmm_list *bindings, struct list *ops)
{
	struct claim *claims = new_array(graph->count, sizeof(*claims));
	int ret = claims ? stake_claims(graph, bindings, claims) : no_memory();

	while (!ret && !list_empty(ops)) {
		ret = relocate(graph, claims, list_first(ops, struct op, link));
		if (!ret)
			ret = graph_add(graph, container_of(list_shift(ops), struct op, link));
	}
	free(claims);
	return ret;
}

int gmm_capture_begin(struct gmm_stream *stream)
{
	int ret = stream_check(stream);

	return ret ? ret : stream_begin_capture(stream);
}

int gmm_capture_end(struct gmm_stream *stream, const struct gmm_list *bindings,
		    struct gmm_graph **out)
{
	struct gmm_graph *graph = NULL;
	struct full_list full = {};
	int ret = stream_check(stream);
	struct list ops;

	if (ret)
		return ret;
	list_init(&ops);
	ret = stream_end_capture(stream, &ops);
	if (!ret)
		ret = out ? full_list_init(&full, bindings, &ops) : fail_null();
	if (!ret)
		ret = graph_create(stream->gmm, &full.list, &graph);
	if (!ret)
		ret = add_ops(graph, &full.list, &ops);
	if (!ret)
		ret = gmm_graph_bind(graph, &full.list, 0);
	if (!ret)
		ret = scratch_mark(graph, bindings->count);
	full_list_release(&full);
	ops_free(&ops);
	if (ret) {
		gmm_graph_destroy(graph);
		return fail_in(ret, "cannot make the graph");
	}
	*out = graph;
	return 0;
}
