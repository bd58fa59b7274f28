// SPDX-License-Identifier: MIT
/* The graph_ops of a captured graph, whose nodes are gmm's own operations. */
#include "graph/graph.h"
#include "graph/scratch_area.h"

/* Scratch is allocated only for a graph that can be launched. */
static int hold_scratch(struct bind_txn *txn)
{
	int ret = 0;

	for (size_t i = 0; txn->complete && i < txn->graph->count && !ret; i++) {
		const struct binding *binding = &txn->graph->bindings[i];

		if (binding->role != GMM_ROLE_SCRATCH)
			continue;
		txn->pending[i].changed = true;
		ret = scratch_area_alloc(txn->graph->area, binding->place, binding->extent,
					 &txn->tensors[i].id);
		if (!ret)
			ret = graph_txn_hold(txn, i);
	}
	return ret;
}

static bool can_resolve(const struct bind_txn *txn, const struct op *op)
{
	for (size_t i = 0; i < op->nr_operands; i++)
		if (!txn->pending[op->operands[i].binding].held.storage)
			return false;
	return true;
}

static int add_commands(struct bind_txn *txn)
{
	for (size_t i = 0; i < txn->graph->nodes.count; i++) {
		const struct op *op = txn->graph->nodes.at[i];
		int ret = can_resolve(txn, op) ? job_add(txn->job, op, txn->tensors) : 0;

		txn->graph->replay.nodes[i].end = txn->job->commands.count;
		if (ret)
			return fail_in(ret, "node %zu, a %s", i, op_name(op->kind));
	}
	return 0;
}

static void count(const struct gmm_graph *graph, struct gmm_graph_info *info)
{
	info->nodes = graph->nodes.count;
	for (size_t i = 0; i < graph->nodes.count; i++)
		info->edges += graph->nodes.at[i]->nr_after;
}

static void destroy(struct gmm_graph *graph)
{
	scratch_area_put(graph->area);
}

const struct graph_ops graph_captured_ops = { hold_scratch, add_commands, count, destroy };
