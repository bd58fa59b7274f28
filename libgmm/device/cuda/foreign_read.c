// SPDX-License-Identifier: MIT
/* Reads the application's CUgraph into a struct foreign, with the nodes in topological order. */
#include <string.h>

#include "device/cuda/foreign_graph.h"

#define MAX_NESTING 32
#define NONE SIZE_MAX

struct cuda_reader {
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
		return fail(-EIO, "the driver does not report the arguments of kernel \"%s\"",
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

static int read_kernel(const struct cuda_reader *r, struct foreign_node *node)
{
	struct foreign_function *function;
	CUDA_KERNEL_NODE_PARAMS_v2 p = {};
	int ret = cuda_do(r->dev, GraphKernelNodeGetParams, node->handle, &p);

	if (!ret)
		ret = cuda_function_intern(r->dev, r->foreign, p.func, p.kern, &node->function);
	if (ret)
		return ret;
	function = &r->foreign->functions.at[node->function];
	node->kind = FOREIGN_KERNEL;
	memcpy(node->grid, (uint32_t[]){ p.gridDimX, p.gridDimY, p.gridDimZ }, sizeof(node->grid));
	memcpy(node->block, (uint32_t[]){ p.blockDimX, p.blockDimY, p.blockDimZ },
	       sizeof(node->block));
	node->shared = p.sharedMemBytes;
	cuda_function_allow_shared(function, (int)node->shared);
	if (strstr(function->name, "ncclDevKernel") || strstr(function->name, "ncclKernel") ||
	    strstr(function->name, "nvshmem"))
		node->unsupported = "a kernel that talks to other processes";
	return read_args(node, function, &p) ?: cuda_read_attributes(r->dev, node);
}

/* One side of a CUDA_MEMCPY3D. */
struct memcpy_side {
	CUmemorytype type;
	const void *host;
	uint64_t device, x, y, z, pitch, rows;
};

#define SIDE(p, which)                                                                            \
	((struct memcpy_side){ (p).which##MemoryType, (p).which##Host, (p).which##Device,         \
			       (p).which##XInBytes, (p).which##Y, (p).which##Z, (p).which##Pitch, \
			       (p).which##Height })

static int read_side(const struct cuda_reader *r, struct memcpy_side side,
		     struct foreign_operand *operand)
{
	uint64_t addr = side.type == CU_MEMORYTYPE_HOST ? (uintptr_t)side.host : side.device;
	struct location location = { MEMORY_PAGEABLE };
	int ret = 0;

	addr += side.x + (side.y + side.z * side.rows) * side.pitch;
	if (side.type != CU_MEMORYTYPE_HOST)
		ret = r->dev->base.memory->locate(&r->dev->base, addr, &location);
	operand->pitch = side.pitch;
	operand->rows = side.rows;
	foreign_operand_place(operand, addr, location.kind != MEMORY_DEVICE);
	return ret;
}

static int read_copy(const struct cuda_reader *r, struct foreign_node *node)
{
	CUDA_MEMCPY3D p = {};
	int ret = cuda_do(r->dev, GraphMemcpyNodeGetParams, node->handle, &p);

	if (ret)
		return ret;
	if (p.dstMemoryType == CU_MEMORYTYPE_ARRAY || p.srcMemoryType == CU_MEMORYTYPE_ARRAY) {
		node->unsupported = "a copy of a CUDA array";
		return 0;
	}
	node->kind = FOREIGN_COPY;
	node->width = p.WidthInBytes;
	node->height = p.Height;
	node->depth = p.Depth;
	ret = read_side(r, SIDE(p, dst), &node->operands[0]) ?:
		      read_side(r, SIDE(p, src), &node->operands[1]);
	if (!ret && foreign_copies_onto_itself(node))
		node->unsupported = "a copy onto itself";
	return ret;
}

static int read_memset(const struct cuda_reader *r, struct foreign_node *node)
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
	return read_side(
		r, (struct memcpy_side){ CU_MEMORYTYPE_DEVICE, .device = p.dst, .pitch = p.pitch },
		node->operands);
}

static const char *describe_unsupported(CUgraphNodeType type)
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

static int read_node(const struct cuda_reader *r, struct foreign_node *node, CUgraphNodeType type)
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
		node->unsupported = describe_unsupported(type);
	r->foreign->allocates |= type == CU_GRAPH_NODE_TYPE_MEM_ALLOC;
	return 0;
}

struct topo_vertex {
	CUgraphNode handle;
	size_t in_degree; /* the number of dependencies that have not been read */
	VEC(struct foreign_edge) out; /* outgoing edges; @from is the target vertex */
	VEC(struct foreign_edge) after;
};

/* The state of the topological sort of one graph, which may be a child graph. */
struct topo_sort {
	struct topo_vertex *vertices; /* sorted by handle */
	size_t count;
	size_t *ready, nr_ready;
};

static int by_handle(const void *a, const void *b)
{
	return compare((uintptr_t)((const struct topo_vertex *)a)->handle,
		       (uintptr_t)((const struct topo_vertex *)b)->handle);
}

/* Lists a graph's nodes. The caller frees *@nodes, also on failure. An empty graph sets it NULL. */
static int get_nodes(struct cuda_device *dev, CUgraph graph, CUgraphNode **nodes, size_t *count)
{
	int ret = cuda_do(dev, GraphGetNodes, graph, NULL, count);

	*nodes = NULL;
	if (ret || !*count)
		return ret;
	*nodes = new_array(*count, sizeof(CUgraphNode));
	return *nodes ? cuda_do(dev, GraphGetNodes, graph, *nodes, count) : no_memory();
}

static int list_vertices(const struct cuda_reader *r, CUgraph graph, struct topo_sort *sort)
{
	CUgraphNode *handles;
	size_t count = 0;
	int ret = get_nodes(r->dev, graph, &handles, &count);

	if (!handles)
		return ret;
	sort->vertices = new_array(count, sizeof(*sort->vertices));
	sort->ready = new_array(count, sizeof(*sort->ready));
	if (!ret && (!sort->vertices || !sort->ready))
		ret = no_memory();
	for (; !ret && sort->count < count; sort->count++)
		sort->vertices[sort->count].handle = handles[sort->count];
	if (!ret)
		qsort(sort->vertices, count, sizeof(*sort->vertices), by_handle);
	free(handles);
	return ret;
}

static int add_edge(struct topo_sort *sort, CUgraphNode from, CUgraphNode to, const void *data)
{
	struct topo_vertex *ends[2] = { &(struct topo_vertex){ from },
					&(struct topo_vertex){ to } };
	struct foreign_edge edge;

	for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
		ends[i] = bsearch(ends[i], sort->vertices, sort->count, sizeof(**ends), by_handle);
		if (!ends[i])
			return fail(-EIO, "the driver reports an edge to an unknown node");
	}
	edge.from = ends[1] - sort->vertices;
	memcpy(edge.data, data, sizeof(edge.data));
	ends[1]->in_degree++;
	return vec_push(&ends[0]->out, edge);
}

static int list_edges(const struct cuda_reader *r, CUgraph graph, struct topo_sort *sort)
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
		ret = add_edge(sort, ends[i], ends[count + i], data + i * EDGE_DATA_SIZE);
	free(ends);
	free(data);
	return ret;
}

/* Tells the successors of @vertex that it has been read, and is node @index. */
static int release_successors(struct topo_sort *sort, const struct topo_vertex *vertex,
			      size_t index)
{
	for (size_t i = 0; i < vertex->out.count; i++) {
		struct foreign_edge edge = vertex->out.at[i];
		struct topo_vertex *next = &sort->vertices[edge.from];
		size_t count = next->after.count;

		if (!--next->in_degree)
			sort->ready[sort->nr_ready++] = edge.from;
		edge.from = index;
		/* Merge two edges between the same nodes: an ordinary edge implies both. */
		if (count && next->after.at[count - 1].from == index)
			next->after.at[count - 1] = (struct foreign_edge){ index };
		else if (vec_push(&next->after, edge))
			return -ENOMEM;
	}
	return 0;
}

static int read_graph(const struct cuda_reader *r, CUgraph graph, size_t entry, unsigned int depth);

/* Inlines a child graph between two empty nodes. The caller has added the entry node. */
static int read_child(const struct cuda_reader *r, CUgraphNode handle, unsigned int depth)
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

static int read_vertex(const struct cuda_reader *r, struct topo_vertex *vertex, size_t entry,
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

static int read_graph(const struct cuda_reader *r, CUgraph graph, size_t entry, unsigned int depth)
{
	struct topo_sort sort = {};
	int ret = list_vertices(r, graph, &sort);

	if (!ret && sort.count)
		ret = list_edges(r, graph, &sort);
	for (size_t i = 0; i < sort.count; i++)
		if (!sort.vertices[i].in_degree)
			sort.ready[sort.nr_ready++] = i;
	for (size_t i = 0; i < sort.nr_ready && !ret; i++) {
		struct topo_vertex *vertex = &sort.vertices[sort.ready[i]];

		ret = read_vertex(r, vertex, entry, depth);
		if (!ret)
			ret = release_successors(&sort, vertex, r->foreign->nodes.count - 1);
	}
	if (!ret && sort.nr_ready < sort.count)
		ret = fail(-EINVAL, "its edges form a cycle");

	for (size_t i = 0; i < sort.count; i++) {
		free(sort.vertices[i].out.at);
		free(sort.vertices[i].after.at);
	}
	free(sort.vertices);
	free(sort.ready);
	return ret;
}

/* gmm launches a clone, which keeps any property that the driver knows of and we do not. */
static int cuda_read_graph(struct device *device, void *graph, struct foreign *foreign)
{
	const struct cuda_reader r = { to_cuda(device), foreign };
	CUresult result;
	CUgraph clone;
	int ret = check_foreign_calls(r.dev);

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

static void cuda_drop_graph(struct device *device, void *graph)
{
	cuda_release(to_cuda(device), GraphDestroy, graph);
}

struct cloned_node {
	CUgraphNode clone, original;
};

static int by_clone(const void *a, const void *b)
{
	return compare((uintptr_t)((const struct cloned_node *)a)->clone,
		       (uintptr_t)((const struct cloned_node *)b)->clone);
}

static int cuda_find_originals(struct device *device, void *graph, struct foreign *foreign)
{
	struct cuda_device *dev = to_cuda(device);
	struct cloned_node *pairs;
	CUgraphNode *nodes;
	size_t count = 0;
	int ret = get_nodes(dev, graph, &nodes, &count);

	if (!nodes)
		return ret;
	pairs = new_array(count, sizeof(*pairs));
	if (!ret && !pairs)
		ret = no_memory();
	for (size_t i = 0; i < count && !ret; i++) {
		pairs[i] = (struct cloned_node){ nodes[i], nodes[i] };
		if (!foreign->borrowed)
			ret = cuda_do(dev, GraphNodeFindInClone, &pairs[i].clone, nodes[i],
				      foreign->graph);
	}
	if (!ret)
		qsort(pairs, count, sizeof(*pairs), by_clone);
	for (size_t i = 0; i < foreign->nodes.count && !ret; i++) {
		const struct cloned_node key = { foreign->nodes.at[i].handle }, *pair;

		pair = bsearch(&key, pairs, count, sizeof(*pairs), by_clone);
		foreign->nodes.at[i].original = pair ? pair->original : NULL;
	}
	free(pairs);
	free(nodes);
	return ret;
}

static int cuda_capture_position(struct device *device, void *native, void *const **nodes,
				 size_t *count)
{
	struct cuda_device *dev = to_cuda(device);
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
	const CUgraphNode *found = NULL;
	const void *data; /* unless this is requested, the call fails if an edge has data */
	int ret = check_foreign_calls(dev);

	if (!ret)
		ret = cuda_do(dev, StreamGetCaptureInfo, native, &status, NULL, NULL, &found, &data,
			      count);
	if (!ret && status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
		ret = fail(-ENOENT, "the stream is not being captured");
	if (!ret)
		*nodes = (void *const *)found;
	return ret;
}

const struct device_graph_ops cuda_graph_ops = {
	.read_graph = cuda_read_graph,
	.find_originals = cuda_find_originals,
	.capture_position = cuda_capture_position,
	.build_graph = cuda_build_graph,
	.drop_graph = cuda_drop_graph,
	.find_image = cuda_find_image,
	.restore_function = cuda_restore_function,
};
