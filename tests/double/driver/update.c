// SPDX-License-Identifier: GPL-2.0
/*
 * Updating an executable from another graph. Nodes, and each node's dependencies, are paired in
 * insertion order. Only what the operations recorded at their creation is compared, since the old
 * ones' memory and modules may have been freed.
 */
#include <stdlib.h>
#include <string.h>

#include "graph.h"

static CUresult refuse(CUgraphExecUpdateResultInfo *info, CUgraphExecUpdateResult why,
		       const struct node *node, const struct node *from)
{
	*info = (CUgraphExecUpdateResultInfo){ why, node ? node->handle : NULL,
					       from ? from->handle : NULL };
	return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
}

static CUresult check_edges(const struct step *step, const struct node *node,
			    CUgraphExecUpdateResultInfo *info)
{
	if (step->dependency_count != node->dependencies.count)
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node, NULL);
	for (size_t i = 0; i < step->dependency_count; i++) {
		const struct node *from = node->dependencies.at[i];

		if (step->dependencies[i] != from->index ||
		    memcmp(&step->edges[i], &node->edges[i], sizeof(*step->edges)) != 0)
			return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, node,
				      from);
	}
	return CUDA_SUCCESS;
}

static bool operands_match(const struct operand *old, const struct operand *new)
{
	return old->place == new->place && old->type == new->type && old->device == new->device;
}

/* Rejects a new shape for a memset or a 2D or 3D copy, which a driver may or may not accept. */
static bool copies_match(const struct copy *old, const struct copy *new)
{
	bool flat = old->shape.height * old->shape.depth == 1 &&
		    new->shape.height *new->shape.depth == 1;

	if ((old->from.place == PLACE_PATTERN || !flat) &&
	    (memcmp(&old->shape, &new->shape, sizeof(old->shape)) != 0 ||
	     old->element != new->element))
		return false;
	return operands_match(&old->to, &new->to) && operands_match(&old->from, &new->from);
}

static CUresult check_op(const struct op *old, const struct node *node,
			 CUgraphExecUpdateResultInfo *info)
{
	const struct op *new = node->op;

	if (op_node_type(old) != op_node_type(new))
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, node, NULL);
	if (old->kind == OP_COPY && !copies_match(&old->copy, &new->copy))
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED, node, NULL);
	if (old->kind == OP_LAUNCH && old->launch.context != new->launch.context)
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE, node,
			      NULL);
	if (old->kind == OP_LAUNCH &&
	    !old->launch.attributes.cooperative != !new->launch.attributes.cooperative)
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED, node, NULL);
	return CUDA_SUCCESS;
}

static CUresult check(const struct executable *executable, const struct nodes *nodes,
		      CUgraphExecUpdateResultInfo *info)
{
	CUresult result = CUDA_SUCCESS;

	if (config.update_refused)
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR, NULL, NULL);
	if (executable->count != nodes->count)
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED, NULL, NULL);
	for (size_t i = 0; !result && i < nodes->count; i++)
		result = check_edges(&executable->steps[i], nodes->at[i], info);
	for (size_t i = 0; !result && i < nodes->count; i++) {
		const struct step *step = &executable->steps[i];

		result = check_op(step->op, nodes->at[i], info);
		if (!result && step->child)
			result = check(step->child, &nodes->at[i]->child->nodes, info);
	}
	return result;
}

/* The edges are unchanged, so the execution order stays valid. */
static void apply(struct executable *executable, const struct graph *graph)
{
	for (size_t i = 0; i < executable->count; i++) {
		struct step *step = &executable->steps[i];

		free(step->op);
		step->op = op_clone(graph->nodes.at[i]->op);
		if (step->child)
			apply(step->child, graph->nodes.at[i]->child);
	}
}

static CUresult update(struct executable *executable, const struct graph *graph,
		       CUgraphExecUpdateResultInfo *info)
{
	CUresult result;

	if (!info)
		return CUDA_ERROR_INVALID_VALUE;
	if (!executable || !graph) {
		*info = (CUgraphExecUpdateResultInfo){ CU_GRAPH_EXEC_UPDATE_ERROR };
		return CUDA_ERROR_INVALID_VALUE;
	}
	if (executable->device_updatable || graph_is_device_updatable(graph))
		return refuse(info, CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED, NULL, NULL);
	result = check(executable, &graph->nodes, info);
	if (result)
		return result;

	apply(executable, graph);
	*info = (CUgraphExecUpdateResultInfo){ CU_GRAPH_EXEC_UPDATE_SUCCESS };
	counters.exec_updates++;
	return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate(CUgraphExec hGraphExec, CUgraph hGraph,
			   CUgraphExecUpdateResultInfo *resultInfo)
{
	return CALL(NEED_CONTEXT,
		    update(executable_get(hGraphExec), graph_get(hGraph), resultInfo));
}
