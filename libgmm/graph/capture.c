// SPDX-License-Identifier: MIT
/* Turns recorded operations, which name ids, into a graph's, which name bindings. */
#include <inttypes.h>

#include "core/opts.h"
#include "graph/graph.h"
#include "graph/scratch_plan.h"
#include "storage/id.h"
#include "stream/stream.h"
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

/* With overlaps it would be a guess which binding an operand should follow. *@out is to be freed. */
static int stake_claims(const struct gmm_list *list, struct claim **out)
{
	struct claim *claims = *out = new_array(list->count, sizeof(*claims));

	if (!claims)
		return no_memory();
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_tensor *tensor = &list->tensors[i];
		uint64_t extent;
		int ret = tensor_extent(tensor, &extent);

		if (ret)
			return ret;
		claims[i] =
			(struct claim){ tensor->id, tensor->offset, tensor->offset + extent, i };
	}
	qsort(claims, list->count, sizeof(*claims), by_position);

	for (size_t i = 1; i < list->count; i++)
		if (claims[i].id == claims[i - 1].id && claims[i].start < claims[i - 1].end)
			return fail(-EINVAL,
				    "bindings \"%s\" and \"%s\" overlap; give one that covers both",
				    list->names[claims[i - 1].binding],
				    list->names[claims[i].binding]);
	return 0;
}

int check_apart(const struct gmm_list *list)
{
	struct claim *claims;
	int ret = stake_claims(list, &claims);

	free(claims);
	return ret;
}

struct maker {
	struct capture *capture;
	const struct gmm_list *list;
	struct gmm_capture_opts opts;
	struct gmm_graph *graph;
	struct claim *claims; /* one for each of @list */
	struct scratch_plan plan;
	size_t scratch_bindings[2];
};

static int add_binding(struct maker *m, size_t index)
{
	uint32_t role = m->opts.roles ? m->opts.roles[index] : GMM_ROLE_AUTO;
	const struct gmm_tensor *tensor = &m->list->tensors[index];
	const char *name = m->list->names[index];
	enum gmm_place place;
	int ret = check_binding(name, role) ?: id_place(m->graph->gmm, tensor->id, &place);

	return ret ? ret : graph_add_binding(m->graph, name, tensor, role, place);
}

static int add_scratch_binding(struct maker *m, enum gmm_place place)
{
	const struct gmm_tensor bytes = bytes_at(0, 0, m->plan.bytes[place]);

	if (!m->plan.used[place])
		return 0;
	m->scratch_bindings[place] = m->graph->count;
	return graph_add_binding(m->graph,
				 place == GMM_HOST ? "gmm.scratch.host" : "gmm.scratch.device",
				 &bytes, GMM_ROLE_SCRATCH, place);
}

static int add_bindings(struct maker *m)
{
	for (size_t i = 0; i < m->list->count; i++) {
		int ret = add_binding(m, i);

		if (ret)
			return fail_in(ret, "binding \"%s\"", m->list->names[i]);
	}
	return add_scratch_binding(m, GMM_HOST)		  ?:
		       add_scratch_binding(m, GMM_DEVICE) ?:
		       graph_index(m->graph)		  ?:
							    stake_claims(m->list, &m->claims);
}

static int relocate(const struct maker *m, const struct op *op, struct operand *operand)
{
	struct gmm_tensor *tensor = &operand->tensor;
	const struct claim wanted = { tensor->id, tensor->offset,
				      tensor->offset + operand->extent };
	const struct scratch *scratch = capture_scratch(m->capture, tensor->id);
	const struct claim *claim =
		bsearch(&wanted, m->claims, m->list->count, sizeof(*claim), by_containment);

	if (scratch) {
		operand->binding = m->scratch_bindings[scratch_place(scratch->id)];
		tensor->offset += m->plan.offsets[scratch - m->capture->scratch.at];
	} else if (claim) {
		operand->binding = claim->binding;
		tensor->offset -= claim->start;
	} else {
		return fail(-EINVAL,
			    "a %s uses %s at offset %" PRIu64 " of %s, which no binding covers",
			    op_name(op->kind), layout_of(tensor), tensor->offset,
			    name_of(m->graph->gmm, tensor->id));
	}
	tensor->id = 0;
	return 0;
}

static int add_ops(struct maker *m)
{
	int ret = 0;

	for (size_t i = 0; i < m->capture->ops.count && !ret; i++) {
		struct op *op = m->capture->ops.at[i];

		for (size_t j = 0; j < op->nr_operands && !ret; j++)
			ret = relocate(m, op, &op->operands[j]);
		if (!ret) {
			m->capture->ops.at[i] = NULL;
			ret = graph_add(m->graph, op);
		}
	}
	return ret;
}

static int make(struct maker *m, struct gmm *gmm)
{
	int ret = tensor_list_check(m->list, true);

	if (!ret)
		ret = scratch_plan(m->capture, &m->plan);
	if (!ret)
		ret = graph_create(gmm, m->list->count + ARRAY_SIZE(m->scratch_bindings),
				   &m->graph);
	if (ret)
		return ret;
	m->graph->scratch_peak = m->plan.peak;
	ret = add_bindings(m);
	if (!ret)
		ret = add_ops(m);
	if (!ret)
		ret = graph_finish(m->graph, m->opts.area);
	return ret ? ret : gmm_graph_bind(m->graph, m->list, NULL);
}

int gmm_capture_begin(struct gmm_stream *stream)
{
	int ret = stream_check(stream);

	return ret ? ret : capture_begin(stream);
}

int gmm_capture_end(struct gmm_stream *stream, const struct gmm_list *bindings,
		    const struct gmm_capture_opts *opts, struct gmm_graph **out)
{
	struct maker m = { .list = bindings };
	int ret = stream_check(stream);

	if (ret)
		return ret;
	ret = capture_end(stream, &m.capture);
	if (!ret)
		ret = out ? opts_read(&m.opts, opts) : fail_null();
	if (!ret)
		ret = make(&m, stream->gmm);
	free(m.claims);
	free(m.plan.offsets);
	capture_put(m.capture);
	if (ret) {
		gmm_graph_destroy(m.graph);
		return fail_in(ret, "cannot make the graph");
	}
	*out = m.graph;
	return 0;
}
