// SPDX-License-Identifier: MIT
/* Turns recorded operations, which refer to ids, into a graph's, which refer to bindings. */
#include <inttypes.h>

#include "core/opts.h"
#include "graph/graph.h"
#include "storage/id.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

/* The bytes of a storage that a binding or an operand covers. */
struct tensor_range {
	gmm_id id;
	uint64_t start, end;
	size_t binding;
};

static int by_position(const void *left, const void *right)
{
	const struct tensor_range *a = left, *b = right;

	if (a->id != b->id)
		return compare(a->id, b->id);
	return a->start != b->start ? compare(a->start, b->start) : compare(a->end, b->end);
}

/* For bsearch(). The ranges do not overlap, so at most one contains any byte. */
static int by_containment(const void *key, const void *member)
{
	const struct tensor_range *operand = key, *range = member;

	if (operand->id != range->id)
		return compare(operand->id, range->id);
	return operand->start < range->start ? -1 : operand->end > range->end;
}

/*
 * Returns -EINVAL if two bindings overlap, since an operand could then belong to either. The caller
 * frees *@out, also on failure.
 */
static int sort_ranges(const struct gmm_list *list, struct tensor_range **out)
{
	struct tensor_range *ranges = *out = new_array(list->count, sizeof(*ranges));

	if (!ranges)
		return no_memory();
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_tensor *tensor = &list->tensors[i];
		uint64_t extent;
		int ret = tensor_extent(tensor, &extent);

		if (ret)
			return ret;
		ranges[i] = (struct tensor_range){ tensor->id, tensor->offset,
						   tensor->offset + extent, i };
	}
	qsort(ranges, list->count, sizeof(*ranges), by_position);

	for (size_t i = 1; i < list->count; i++)
		if (ranges[i].id == ranges[i - 1].id && ranges[i].start < ranges[i - 1].end)
			return fail(-EINVAL,
				    "bindings \"%s\" and \"%s\" overlap; give one that covers both",
				    list->names[ranges[i - 1].binding],
				    list->names[ranges[i].binding]);
	return 0;
}

int graph_check_disjoint(const struct gmm_list *list)
{
	struct tensor_range *ranges;
	int ret = sort_ranges(list, &ranges);

	free(ranges);
	return ret;
}

struct graph_builder {
	struct capture *capture;
	const struct gmm_list *list;
	struct gmm_capture_opts opts;
	struct gmm_graph *graph;
	struct tensor_range *ranges; /* one for each of @list */
	struct scratch_plan plan;
	size_t scratch_bindings[2];
};

static int add_binding(struct graph_builder *b, size_t index)
{
	uint32_t role = b->opts.roles ? b->opts.roles[index] : GMM_ROLE_AUTO;
	const struct gmm_tensor *tensor = &b->list->tensors[index];
	const char *name = b->list->names[index];
	enum gmm_place place;
	int ret = graph_check_binding(name, role) ?: id_place(b->graph->gmm, tensor->id, &place);

	return ret ? ret : graph_add_binding(b->graph, name, tensor, role, place);
}

static int add_scratch_binding(struct graph_builder *b, enum gmm_place place)
{
	const struct gmm_tensor bytes = bytes_at(0, 0, b->plan.bytes[place]);

	if (!b->plan.used[place])
		return 0;
	b->scratch_bindings[place] = b->graph->count;
	return graph_add_binding(b->graph,
				 place == GMM_HOST ? "gmm.scratch.host" : "gmm.scratch.device",
				 &bytes, GMM_ROLE_SCRATCH, place);
}

static int add_bindings(struct graph_builder *b)
{
	int ret;

	for (size_t i = 0; i < b->list->count; i++) {
		ret = add_binding(b, i);
		if (ret)
			return fail_in(ret, "binding \"%s\"", b->list->names[i]);
	}
	ret = add_scratch_binding(b, GMM_HOST) ?: add_scratch_binding(b, GMM_DEVICE);
	return ret ?: graph_sort_names(b->graph) ?: sort_ranges(b->list, &b->ranges);
}

static int relocate(const struct graph_builder *b, const struct op *op, struct operand *operand)
{
	struct gmm_tensor *tensor = &operand->tensor;
	const struct tensor_range wanted = { tensor->id, tensor->offset,
					     tensor->offset + operand->extent };
	const struct scratch *scratch = capture_scratch(b->capture, tensor->id);
	const struct tensor_range *range =
		bsearch(&wanted, b->ranges, b->list->count, sizeof(*range), by_containment);

	if (scratch) {
		operand->binding = b->scratch_bindings[scratch_place(scratch->id)];
		tensor->offset += b->plan.offsets[scratch - b->capture->scratch.at];
	} else if (range) {
		operand->binding = range->binding;
		tensor->offset -= range->start;
	} else {
		return fail(-EINVAL,
			    "a %s uses %s at offset %" PRIu64 " of %s, which no binding covers",
			    op_name(op->kind), layout_of(tensor), tensor->offset,
			    name_of(b->graph->gmm, tensor->id));
	}
	tensor->id = 0;
	return 0;
}

static int add_ops(struct graph_builder *b)
{
	int ret = 0;

	for (size_t i = 0; i < b->capture->ops.count && !ret; i++) {
		struct op *op = b->capture->ops.at[i];

		for (size_t j = 0; j < op->nr_operands && !ret; j++)
			ret = relocate(b, op, &op->operands[j]);
		if (!ret) {
			b->capture->ops.at[i] = NULL;
			ret = graph_add_op(b->graph, op);
		}
	}
	return ret;
}

static int build_graph(struct graph_builder *b, struct gmm *gmm)
{
	int ret = tensor_list_check(b->list, true);

	if (!ret)
		ret = graph_plan_scratch(b->capture, &b->plan);
	if (!ret)
		ret = graph_alloc(b->list->count + ARRAY_SIZE(b->scratch_bindings), &b->graph);
	if (ret)
		return ret;
	graph_register(b->graph, gmm, &graph_captured_ops);
	b->graph->scratch_peak = b->plan.peak;
	ret = add_bindings(b) ?: add_ops(b) ?: graph_finish(b->graph, b->opts.area);
	return ret ? ret : gmm_graph_bind(b->graph, b->list, NULL);
}

int gmm_capture_begin(struct gmm_stream *stream)
{
	int ret = stream_check(stream);

	return ret ? ret : capture_begin(stream);
}

int gmm_capture_end(struct gmm_stream *stream, const struct gmm_list *bindings,
		    const struct gmm_capture_opts *opts, struct gmm_graph **out)
{
	struct graph_builder b = { .list = bindings };
	int ret = stream_check(stream);

	if (ret)
		return ret;
	ret = capture_end(stream, &b.capture);
	if (!ret)
		ret = out ? opts_read(&b.opts, opts) : fail_null();
	if (!ret)
		ret = build_graph(&b, stream->gmm);
	free(b.ranges);
	free(b.plan.offsets);
	capture_put(b.capture);
	if (ret) {
		gmm_graph_destroy(b.graph);
		return fail_in(ret, "cannot make the graph");
	}
	*out = b.graph;
	return 0;
}
