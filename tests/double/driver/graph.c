// SPDX-License-Identifier: GPL-2.0
/* Creating, cloning and destroying graphs. */
#include <stdlib.h>

#include "graph.h"

static const struct handle_type node_type = { .part = true };
static const struct handle_type child_type = { .release = graph_release, .part = true };

void nodes_push(struct nodes *nodes, struct node *node)
{
	nodes->at = xgrow(nodes->at, nodes->count, sizeof(struct node *));
	nodes->at[nodes->count++] = node;
}

bool nodes_contain(const struct nodes *nodes, const struct node *node)
{
	for (size_t i = 0; i < nodes->count; i++)
		if (nodes->at[i] == node)
			return true;
	return false;
}

void nodes_merge(struct nodes *into, const struct nodes *from)
{
	for (size_t i = 0; i < from->count; i++)
		if (!nodes_contain(into, from->at[i]))
			nodes_push(into, from->at[i]);
}

void nodes_clear(struct nodes *nodes)
{
	free(nodes->at);
	*nodes = (struct nodes){};
}

struct graph *graph_new(void)
{
	return xcalloc(sizeof(struct graph));
}

void graph_release(void *object)
{
	struct graph *graph = object;

	for (size_t i = 0; i < graph->nodes.count; i++) {
		struct node *node = graph->nodes.at[i];

		handle_free(&node_type, node->handle);
		nodes_clear(&node->dependencies);
		nodes_clear(&node->dependents);
		if (node->child)
			handle_free(&child_type, node->child->child_handle);
		free(node->edges);
		free(node->arguments);
		free(node->op);
		free(node);
	}
	nodes_clear(&graph->nodes);
	free(graph);
}

static const struct handle_type graph_type = { .release = graph_release };

struct graph *graph_get(CUgraph handle)
{
	return handle_get(&graph_type, handle) ?: handle_get(&child_type, handle);
}

struct node *node_get(CUgraphNode handle)
{
	return handle_get(&node_type, handle);
}

CUgraph graph_publish(struct graph *graph)
{
	return handle_new(&graph_type, graph);
}

static CUresult graph_create(CUgraph *out, unsigned int flags)
{
	if (!out || flags)
		return CUDA_ERROR_INVALID_VALUE;
	*out = graph_publish(graph_new());
	return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph *phGraph, unsigned int flags)
{
	return CALL(NEED_CONTEXT, graph_create(phGraph, flags));
}

CUresult graph_destroy(CUgraph handle)
{
	return handle_free(&graph_type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
	return CALL(NEED_CONTEXT, capture_check_unsafe() ?: graph_destroy(hGraph));
}

struct node *node_new(struct graph *graph, struct op *op)
{
	static uint64_t last_number;
	struct node *node = xcalloc(sizeof(*node));

	*node = (struct node){ graph, handle_new(&node_type, node), graph->nodes.count, op };
	node->number = ++last_number;
	nodes_push(&graph->nodes, node);
	return node;
}

void node_depend(struct node *node, struct node *from, CUgraphEdgeData edge)
{
	node->edges = xgrow(node->edges, node->dependencies.count, sizeof(edge));
	node->edges[node->dependencies.count] = edge;
	nodes_push(&node->dependencies, from);
	nodes_push(&from->dependents, node);
}

/* Adds a node that depends on @deps, and makes it the only member of @deps. */
void graph_append(struct graph *graph, struct nodes *deps, struct op *op)
{
	const CUgraphEdgeData early = { .from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
					.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC };
	bool programmatic = op->kind == OP_LAUNCH && op->launch.programmatic;
	struct node *node = node_new(graph, op);

	for (size_t i = 0; i < deps->count; i++)
		node_depend(node, deps->at[i],
			    programmatic && deps->at[i]->op->kind == OP_LAUNCH ?
				    early :
				    (CUgraphEdgeData){});
	deps->count = 0;
	nodes_push(deps, node);
}

/* Returns whether every node is in @deps or is an ancestor of a node in it. */
bool graph_is_joined(const struct graph *graph, const struct nodes *deps)
{
	for (size_t i = 0; i < graph->nodes.count; i++) {
		const struct node *node = graph->nodes.at[i];

		if (!node->dependents.count && !nodes_contain(deps, node))
			return false;
	}
	return true;
}

bool graph_allocates(const struct graph *graph)
{
	for (size_t i = 0; i < graph->nodes.count; i++) {
		CUgraphNodeType type = op_node_type(graph->nodes.at[i]->op);

		if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || type == CU_GRAPH_NODE_TYPE_MEM_FREE)
			return true;
	}
	return false;
}

bool graph_is_device_updatable(const struct graph *graph)
{
	for (size_t i = 0; i < graph->nodes.count; i++) {
		const struct op *op = graph->nodes.at[i]->op;

		if (op->kind == OP_LAUNCH && op->launch.attributes.device_updatable)
			return true;
	}
	return false;
}

/* Makes a clone of @child the child graph of @node. */
void node_set_child(struct node *node, const struct graph *child)
{
	node->child = graph_clone(child);
	node->child->child_handle = handle_new(&child_type, node->child);
}

struct graph *graph_clone(const struct graph *graph)
{
	struct graph *clone = graph_new();

	for (size_t i = 0; i < graph->nodes.count; i++) {
		const struct node *node = graph->nodes.at[i];
		struct node *copy = node_new(clone, op_clone(node->op));

		copy->original = node->number;
		if (node->child)
			node_set_child(copy, node->child);
	}
	for (size_t i = 0; i < graph->nodes.count; i++) {
		const struct node *node = graph->nodes.at[i];

		for (size_t j = 0; j < node->dependencies.count; j++)
			node_depend(clone->nodes.at[i],
				    clone->nodes.at[node->dependencies.at[j]->index],
				    node->edges[j]);
	}
	return clone;
}

static CUresult publish_clone(CUgraph *out, const struct graph *graph)
{
	if (!graph)
		return CUDA_ERROR_INVALID_VALUE;
	if (graph_allocates(graph))
		return CUDA_ERROR_NOT_SUPPORTED;
	return PUT(out, graph_publish(graph_clone(graph)));
}

CUresult cuGraphClone(CUgraph *phGraphClone, CUgraph originalGraph)
{
	return CALL(NEED_CONTEXT, publish_clone(phGraphClone, graph_get(originalGraph)));
}

static CUresult find_in_clone(CUgraphNode *out, const struct node *node, const struct graph *clone)
{
	if (!node || !clone || node->index >= clone->nodes.count ||
	    clone->nodes.at[node->index]->original != node->number)
		return CUDA_ERROR_INVALID_VALUE;
	return PUT(out, clone->nodes.at[node->index]->handle);
}

CUresult cuGraphNodeFindInClone(CUgraphNode *phNode, CUgraphNode hOriginalNode,
				CUgraph hClonedGraph)
{
	return CALL(NEED_CONTEXT,
		    find_in_clone(phNode, node_get(hOriginalNode), graph_get(hClonedGraph)));
}
