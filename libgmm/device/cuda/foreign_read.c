// SPDX-License-Identifier: MIT
/* Reads a CUgraph into a struct foreign, in an order in which its nodes can run. */
#include <string.h>

#include "device/cuda/foreign.h"
#include "device/cuda/memory.h"

#define MAX_NESTING 32
#define NONE SIZE_MAX

struct reader {
	struct cuda_device *dev;
	struct foreign *foreign;
};

static int read_args(struct foreign_node *node, const struct foreign_function *function,
		     const CUDA_KERNEL_NODE_PARAMS_v2 *params)
{
	const struct foreign_param *each = function->params.at;
	size_t count = function->params.count;
	const void *buffer = NULL;

	node->args_size = count ? each[count - 1].offset + each[count - 1].size : 0;
	for (void **at = params->kernelParams ? NULL : params->extra;
	     at && *at != CU_LAUNCH_PARAM_END; at += 2) {
		if (*at == CU_LAUNCH_PARAM_BUFFER_POINTER)
			buffer = at[1];
		else if (*at == CU_LAUNCH_PARAM_BUFFER_SIZE)
			node->args_size = *(const size_t *)at[1];
	}
	if (node->args_size > FOREIGN_ARGS_MAX ||
	    (node->args_size && !buffer && !params->kernelParams))
		return fail(-EIO, "the driver does not give the arguments of kernel \"%s\"",
			    function->name);

	node->args = new_array(node->args_size, 1);
	if (!node->args)
		return no_memory();
	node->packed = buffer;
	if (buffer)
		memcpy(node->args, buffer, node->args_size);
	for (size_t i = 0; i < count && params->kernelParams; i++)
		memcpy(node->args + each[i].offset, params->kernelParams[i], each[i].size);
	return 0;
}

static int read_kernel(const struct reader *r, struct foreign_node *node)
{
	struct foreign_function *function;
	CUDA_KERNEL_NODE_PARAMS_v2 p = {};
	int ret = cuda_do(r->dev, GraphKernelNodeGetParams, node->handle, &p);

	if (!ret)
		ret = function_intern(r->dev, r->foreign, p.func, p.kern, &node->function);
	if (ret)
		return ret;
	function = &r->foreign->functions.at[node->function];
	node->kind = FOREIGN_KERNEL;
	memcpy(node->grid, (uint32_t[]){ p.gridDimX, p.gridDimY, p.gridDimZ }, sizeof(node->grid));
	memcpy(node->block, (uint32_t[]){ p.blockDimX, p.blockDimY, p.blockDimZ },
	       sizeof(node->block));
	node->shared = p.sharedMemBytes;
	function_allow_shared(function, (int)node->shared);
	if (strstr(function->name, "ncclDevKernel") || strstr(function->name, "ncclKernel") ||
	    strstr(function->name, "nvshmem"))
		node->flaw = "a kernel that talks to other processes";
	return read_args(node, function, &p) ?: attributes_read(r->dev, node);
}

/* One side of a CUDA_MEMCPY3D. */
struct side {
	CUmemorytype type;
	const void *host;
	uint64_t device, x, y, z, pitch, rows;
};

#define SIDE(p, which)                                                                     \
	((struct side){ (p).which##MemoryType, (p).which##Host, (p).which##Device,         \
			(p).which##XInBytes, (p).which##Y, (p).which##Z, (p).which##Pitch, \
			(p).which##Height })

static int read_side(const struct reader *r, struct side side, struct foreign_operand *operand)
{
	uint64_t addr = side.type == CU_MEMORYTYPE_HOST ? (uintptr_t)side.host : side.device;
	struct location location = { MEMORY_PAGEABLE };
	int ret = 0;

	addr += side.x + (side.y + side.z * side.rows) * side.pitch;
	if (side.type != CU_MEMORYTYPE_HOST)
		ret = cuda_locate(&r->dev->base, addr, &location);
	operand->pitch = side.pitch;
	operand->rows = side.rows;
	foreign_operand_place(operand, addr, location.kind != MEMORY_DEVICE);
	return ret;
}

static int read_copy(const struct reader *r, struct foreign_node *node)
{
	CUDA_MEMCPY3D p = {};
	int ret = cuda_do(r->dev, GraphMemcpyNodeGetParams, node->handle, &p);

	if (ret)
		return ret;
	if (p.dstMemoryType == CU_MEMORYTYPE_ARRAY || p.srcMemoryType == CU_MEMORYTYPE_ARRAY) {
		node->flaw = "a copy of a CUDA array";
		return 0;
	}
	node->kind = FOREIGN_COPY;
	node->width = p.WidthInBytes;
	node->height = p.Height;
	node->depth = p.Depth;
	ret = read_side(r, SIDE(p, dst), &node->operands[0]) ?:
		      read_side(r, SIDE(p, src), &node->operands[1]);
	if (!ret && foreign_copies_onto_itself(node))
		node->flaw = "a copy onto itself";
	return ret;
}

static int read_memset(const struct reader *r, struct foreign_node *node)
{
	CUDA_MEMSET_NODE_PARAMS p = {};
	int ret = cuda_do(r->dev, GraphMemsetNodeGetParams, node->handle, &p);

	if (ret)
		return ret;
	node->kind = FOREIGN_MEMSET;
	node->width = p.width * p.elementSize;
	node->height = p.height;
	node->depth = 1;
	node->value = p.value;
	node->element_size = p.elementSize;
	return read_side(r,
			 (struct side){ CU_MEMORYTYPE_DEVICE, .device = p.dst, .pitch = p.pitch },
			 node->operands);
}

static const char *flaw_of(CUgraphNodeType type)
{
	switch ((int)type) {
	case CU_GRAPH_NODE_TYPE_HOST:
		return "a host function";
	case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
		return "a wait for an event";
	case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
		return "a record of an event";
	case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL:
	case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT:
		return "a use of an external semaphore";
	case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
		return "an allocation, as cuBLAS makes when it has no workspace";
	case CU_GRAPH_NODE_TYPE_MEM_FREE:
		return "a release of memory";
	case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
		return "a batch of memory operations";
	case 13: /* CU_GRAPH_NODE_TYPE_CONDITIONAL, which older toolkits do not name */
		return "a conditional";
	default:
		return "of a type that libgmm does not know";
	}
}

static int read_node(const struct reader *r, struct foreign_node *node, CUgraphNodeType type)
{
	node->kind = FOREIGN_OTHER;
	if (type == CU_GRAPH_NODE_TYPE_KERNEL)
		return read_kernel(r, node);
	if (type == CU_GRAPH_NODE_TYPE_MEMCPY)
		return read_copy(r, node);
	if (type == CU_GRAPH_NODE_TYPE_MEMSET)
		return read_memset(r, node);
	if (type == CU_GRAPH_NODE_TYPE_EMPTY || type == CU_GRAPH_NODE_TYPE_GRAPH)
		node->kind = FOREIGN_EMPTY;
	else
		node->flaw = flaw_of(type);
	r->foreign->allocates |= type == CU_GRAPH_NODE_TYPE_MEM_ALLOC;
	return 0;
}

struct vertex {
	CUgraphNode handle;
	size_t waits; /* for so many that have not been read */
	VEC(struct foreign_edge) onward; /* with the vertex that each leads to in @from */
	VEC(struct foreign_edge) after;
};

/* One graph, which may be a child's. */
struct level {
	struct vertex *vertices; /* by handle */
	size_t count;
	size_t *ready, nr_ready;
};

static int by_handle(const void *a, const void *b)
{
	return compare((uintptr_t)((const struct vertex *)a)->handle,
		       (uintptr_t)((const struct vertex *)b)->handle);
}

static int list_vertices(const struct reader *r, CUgraph graph, struct level *level)
{
	CUgraphNode *handles;
	size_t count = 0;
	int ret = cuda_do(r->dev, GraphGetNodes, graph, NULL, &count);

	if (ret || !count)
		return ret;
	handles = new_array(count, sizeof(CUgraphNode));
	level->vertices = new_array(count, sizeof(*level->vertices));
	level->ready = new_array(count, sizeof(*level->ready));
	if (handles && level->vertices && level->ready)
		ret = cuda_do(r->dev, GraphGetNodes, graph, handles, &count);
	else
		ret = no_memory();
	for (; !ret && level->count < count; level->count++)
		level->vertices[level->count].handle = handles[level->count];
	if (!ret)
		qsort(level->vertices, count, sizeof(*level->vertices), by_handle);
	free(handles);
	return ret;
}

static int add_edge(struct level *level, CUgraphNode from, CUgraphNode to, const void *data)
{
	struct vertex *ends[2] = { &(struct vertex){ from }, &(struct vertex){ to } };
	struct foreign_edge edge;

	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		ends[i] =
			bsearch(ends[i], level->vertices, level->count, sizeof(**ends), by_handle);
		if (!ends[i])
			return fail(-EIO, "the driver gives an edge without its node");
	}
	edge.from = ends[1] - level->vertices;
	memcpy(edge.data, data, sizeof(edge.data));
	ends[1]->waits++;
	return vec_push(&ends[0]->onward, edge);
}

static int list_edges(const struct reader *r, CUgraph graph, struct level *level)
{
	CUgraphNode *ends;
	size_t count = 0;
	char *data;
	int ret = cuda_do(r->dev, GraphGetEdges, graph, NULL, NULL, NULL, &count);

	if (ret || !count)
		return ret;
	ends = new_array(2 * count, sizeof(CUgraphNode));
	data = new_array(count, EDGE_DATA_SIZE);
	if (ends && data)
		ret = cuda_do(r->dev, GraphGetEdges, graph, ends, ends + count, data,
			      &(size_t){ count });
	else
		ret = no_memory();
	for (size_t i = 0; i < count && !ret; i++)
		ret = add_edge(level, ends[i], ends[count + i], data + i * EDGE_DATA_SIZE);
	free(ends);
	free(data);
	return ret;
}

/* Tells those behind a vertex that it has become node @index. */
static int pass_on(struct level *level, const struct vertex *vertex, size_t index)
{
	for (size_t i = 0; i < vertex->onward.count; i++) {
		struct foreign_edge edge = vertex->onward.at[i];
		struct vertex *next = &level->vertices[edge.from];
		size_t count = next->after.count;

		if (!--next->waits)
			level->ready[level->nr_ready++] = edge.from;
		edge.from = index;
		/* An ordinary edge is as strong as any two. */
		if (count && next->after.at[count - 1].from == index)
			next->after.at[count - 1] = (struct foreign_edge){ index };
		else if (vec_push(&next->after, edge))
			return -ENOMEM;
	}
	return 0;
}

static int read_graph(const struct reader *r, CUgraph graph, size_t entry, unsigned int depth);

/* A child's nodes go between two empty ones, of which the first is there already. */
static int read_child(const struct reader *r, CUgraphNode handle, unsigned int depth)
{
	struct foreign *foreign = r->foreign;
	size_t entry = foreign->nodes.count - 1;
	struct foreign_node *exit;
	CUgraph child;
	int ret;

	if (depth == MAX_NESTING)
		return fail(-EOPNOTSUPP, "its child graphs nest more than %d deep", MAX_NESTING);
	ret = cuda_do(r->dev, GraphChildGraphNodeGetGraph, handle, &child);
	if (!ret)
		ret = read_graph(r, child, entry, depth + 1);
	if (!ret)
		ret = vec_push(&foreign->nodes, (struct foreign_node){ FOREIGN_EMPTY });
	if (ret)
		return ret;
	exit = &foreign->nodes.at[foreign->nodes.count - 1];
	for (size_t i = entry; i < foreign->nodes.count - 1 && !ret; i++)
		ret = vec_push(&exit->after, (struct foreign_edge){ i });
	return ret;
}

static int read_vertex(const struct reader *r, struct vertex *vertex, size_t entry,
		       unsigned int depth)
{
	struct foreign *foreign = r->foreign;
	struct foreign_node *node;
	CUgraphNodeType type;
	int ret = vec_push(&foreign->nodes, (struct foreign_node){ .handle = vertex->handle });

	if (ret)
		return ret;
	node = &foreign->nodes.at[foreign->nodes.count - 1];
	if (!vertex->after.count && entry != NONE)
		ret = vec_push(&node->after, (struct foreign_edge){ entry });
	for (size_t i = 0; i < vertex->after.count && !ret; i++)
		ret = vec_push(&node->after, vertex->after.at[i]);
	if (!ret)
		ret = cuda_do(r->dev, GraphNodeGetType, vertex->handle, &type);
	if (!ret)
		ret = read_node(r, node, type);
	return ret || type != CU_GRAPH_NODE_TYPE_GRAPH ? ret : read_child(r, vertex->handle, depth);
}

static int read_graph(const struct reader *r, CUgraph graph, size_t entry, unsigned int depth)
{
	struct level level = {};
	int ret = list_vertices(r, graph, &level);

	if (!ret && level.count)
		ret = list_edges(r, graph, &level);
	for (size_t i = 0; i < level.count; i++)
		if (!level.vertices[i].waits)
			level.ready[level.nr_ready++] = i;
	for (size_t i = 0; i < level.nr_ready && !ret; i++) {
		struct vertex *vertex = &level.vertices[level.ready[i]];

		ret = read_vertex(r, vertex, entry, depth);
		if (!ret)
			ret = pass_on(&level, vertex, r->foreign->nodes.count - 1);
	}
	if (!ret && level.nr_ready < level.count)
		ret = fail(-EINVAL, "its edges make a cycle");

	for (size_t i = 0; i < level.count; i++) {
		free(level.vertices[i].onward.at);
		free(level.vertices[i].after.at);
	}
	free(level.vertices);
	free(level.ready);
	return ret;
}

/* What is launched is a clone, and so has whatever the driver knows of that we do not. */
int cuda_read_graph(struct device *device, void *graph, struct foreign *foreign)
{
	const struct reader r = { to_cuda(device), foreign };
	CUresult result;
	CUgraph clone;
	int ret = check_inspectable(r.dev);

	if (ret)
		return ret;
	result = cuda_call(r.dev, GraphClone, &clone, graph);
	foreign->borrowed =
		result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE;
	if (result && !foreign->borrowed)
		return cuda_errno(r.dev, "cuGraphClone", result);
	foreign->graph = foreign->borrowed ? graph : clone;
	foreign->changed = true;
	return read_graph(&r, foreign->graph, NONE, 0);
}
