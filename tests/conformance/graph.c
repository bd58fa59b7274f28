// SPDX-License-Identifier: GPL-2.0
/* Questions about graphs: what their nodes hold, and what they survive. */
#include "conformance_kernels.h"
#include "setup.h"

enum {
	MEMCPY_NODE,
	MEMSET_NODE
};

/* Makes a graph of one node that fills the range with NEW. */
static CUresult writer_new(int kind, CUdeviceptr to, size_t size, CUgraphExec *exec)
{
	CUDA_MEMCPY3D copy = copy_params(to, device_new(size, NEW), NULL, size);
	CUDA_MEMSET_NODE_PARAMS set = {
		.dst = to, .pitch = size, .value = NEW, .elementSize = 1, .width = size, .height = 1
	};
	CUgraph graph = NULL;
	CUgraphNode node;
	CUresult result;

	MUST(GraphCreate, &graph, 0);
	if (kind == MEMCPY_NODE)
		result = TRY(GraphAddMemcpyNode, &node, graph, NULL, 0, &copy, context);
	else
		result = TRY(GraphAddMemsetNode, &node, graph, NULL, 0, &set, context);
	return result ?: TRY(GraphInstantiateWithFlags, exec, graph, 0);
}

static void answer_written(const char *what, CUdeviceptr at, size_t size)
{
	int byte = device_byte(at, size);

	answer("%s=%s", what, byte == NEW ? "written" : byte == BLANK ? "untouched" : "damaged");
}

/* The old memory is first moved aside, where a write to it would show, and then released. */
static void nodes_follow_remap(int kind)
{
	CUmemGenericAllocationHandle old;
	CUdeviceptr base, aside;
	CUgraphExec exec = NULL;
	size_t size;

	setup_context();
	size = granule();
	base = reservation_new(1);
	aside = reservation_new(1);
	old = physical_new();
	physical_map(base, old);
	must("making the graph", writer_new(kind, base, size, &exec));
	must("the first launch", replay(exec));

	MUST(MemUnmap, base, size);
	physical_map(aside, old);
	physical_map(base, physical_new());
	device_fill(aside, size, BLANK);
	device_fill(base, size, BLANK);
	if (!answer_result("launch", replay(exec)))
		return;
	answer_written("new memory", base, size);
	answer_written("old memory", aside, size);

	MUST(MemUnmap, aside, size);
	MUST(MemRelease, old);
	device_fill(base, size, BLANK);
	if (answer_result("launch after its release", replay(exec)))
		answer_written("new memory", base, size);
}

/* Two adjacent mappings, in one reservation. */
static CUdeviceptr two_mappings(size_t size)
{
	CUdeviceptr base = reservation_new(2);

	for (size_t i = 0; i < 2; i++) {
		physical_map(base + i * size, physical_new());
		device_fill(base + i * size, size, BLANK);
	}
	return base;
}

static void answer_both_written(CUdeviceptr base, size_t size)
{
	answer_written("first", base, size);
	answer_written("second", base + size, size);
}

static void nodes_one_mapping(int kind)
{
	CUgraphExec exec = NULL;
	CUdeviceptr base;
	size_t size;

	setup_context();
	size = granule();
	base = two_mappings(size);
	if (answer_result("node", writer_new(kind, base, 2 * size, &exec)) &&
	    answer_result("launch", replay(exec)))
		answer_both_written(base, size);
}

static void copy_spans_mappings(int variant)
{
	CUdeviceptr base;
	CUresult result;
	size_t size;
	char *host;

	setup_context();
	size = granule();
	base = two_mappings(size);
	host = registered_new(2 * size, NEW);
	result = TRY(MemcpyHtoDAsync, base, host, 2 * size, stream);
	if (answer_result("copy", result ?: TRY(StreamSynchronize, stream)))
		answer_both_written(base, size);
}

static void update_copy_source(int to_pageable)
{
	CUDA_MEMCPY3D before, after;
	CUgraphExec exec = NULL;
	CUgraphNode node = NULL;
	CUgraph graph = NULL;
	CUdeviceptr to;

	setup_context();
	to = device_new(MIB, BLANK);
	before = copy_params(to, 0, registered_new(MIB, OLD), MIB);
	after = copy_params(to, 0, to_pageable ? host_new(MIB, NEW) : registered_new(MIB, NEW),
			    MIB);
	MUST(GraphCreate, &graph, 0);
	MUST(GraphAddMemcpyNode, &node, graph, NULL, 0, &before, context);
	MUST(GraphInstantiateWithFlags, &exec, graph, 0);
	answer_result("update", TRY(GraphExecMemcpyNodeSetParams, exec, node, &after, context));
	if (answer_result("launch", replay(exec)))
		answer("copied=%s", byte_name(device_byte(to, MIB)));
}

enum {
	FROM_MODULE,
	PACKED_ARGUMENTS,
	FROM_LIBRARY
};

/* The runtime API launches a library's kernels, and cuBLAS packs its arguments. */
static CUgraphNode captured_kernel(int how, CUfunction *function)
{
	struct {
		uint64_t count;
		struct store_args args;
	} packed = { .count = 1 };
	size_t size = sizeof(packed), count = 1;
	void *extra[] = { CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE,
			  &size, CU_LAUNCH_PARAM_END };
	CUlibrary library = NULL;
	CUgraphNode node = NULL;
	CUkernel kernel = NULL;
	CUgraph graph = NULL;

	/* Ends the question early if the driver cannot read a node back. */
	(void)ENTRY(GraphKernelNodeGetParams);
	setup_context();
	if (how == FROM_LIBRARY) {
		MUST(LibraryLoadData, &library, conformance_kernels_image, NULL, NULL, 0, NULL,
		     NULL, 0);
		MUST(LibraryGetKernel, &kernel, library, "conformance_store");
	}
	*function = kernel ? (CUfunction)kernel : store_kernel();
	/* A lazy load must not fall inside the capture. */
	must("cuLaunchKernel", store_launch(*function, 0, 0, 0));
	MUST(StreamSynchronize, stream);

	MUST(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
	if (how == PACKED_ARGUMENTS)
		MUST(LaunchKernel, *function, 1, 1, 1, 1, 1, 1, 0, stream, NULL, extra);
	else
		must("cuLaunchKernel", store_launch(*function, 0, 0, 0));
	MUST(StreamEndCapture, stream, &graph);
	MUST(GraphGetNodes, graph, &node, &count);
	return node;
}

static const char *handle_name(const void *handle, const void *known, const char *name)
{
	return !handle ? "null" : handle == known ? name : "another";
}

static void kernel_node_params(int how)
{
	CUDA_KERNEL_NODE_PARAMS params = {};
	CUfunction function;
	CUgraphNode node = captured_kernel(how, &function);

	if (!answer_result("result", TRY(GraphKernelNodeGetParams, node, &params)))
		return;
	answer("func=%s", handle_name(params.func, function, "as launched"));
	answer("kern=%s", handle_name(params.kern, function, "as launched"));
	answer("ctx=%s", handle_name(params.ctx, context, "current"));
	answer("kernelParams=%s", params.kernelParams ? "set" : "null");
	answer("extra=%s", params.extra ? "set" : "null");
}

static void kernel_node_name(int how)
{
	CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
	CUDA_KERNEL_NODE_PARAMS params = {};
	const char *name = NULL;
	CUfunction function;
	CUgraphNode node;

	(void)ENTRY(FuncGetName);
	node = captured_kernel(how, &function);
	MUST(GraphNodeGetType, node, &type);
	answer("type=%s", type == CU_GRAPH_NODE_TYPE_KERNEL ? "kernel" : "another");
	MUST(GraphKernelNodeGetParams, node, &params);
	if (answer_result("result", TRY(FuncGetName, &name, params.func)))
		answer("name=%s", name ?: "null");
}

static void kernel_node_attributes(int variant)
{
	/* By number, since older toolkits lack some names. Only the first words are shown. */
	static const struct {
		const char *name;
		int id;
	} attributes[] = {
		{ "access policy", 1 },	    { "cooperative", 2 },
		{ "cluster", 4 },	    { "cluster scheduling", 5 },
		{ "priority", 8 },	    { "sync domain map", 9 },
		{ "sync domain", 10 },	    { "preferred cluster", 11 },
		{ "device-updatable", 13 }, { "carveout", 14 },
		{ "NVLink hint", 16 },
	};
	CUfunction function;
	CUgraphNode node = captured_kernel(FROM_MODULE, &function);

	for (size_t i = 0; i < ARRAY_SIZE(attributes); i++) {
		union {
			CUkernelNodeAttrValue value;
			unsigned int words[sizeof(CUkernelNodeAttrValue) / sizeof(int)];
		} got = { .words = {} };
		CUresult result = TRY(GraphKernelNodeGetAttribute, node,
				      (CUkernelNodeAttrID)attributes[i].id, &got.value);

		if (result)
			answer_result(attributes[i].name, result);
		else
			answer("%s=%#x %#x %#x", attributes[i].name, got.words[0], got.words[1],
			       got.words[2]);
	}
}

#define NEEDS_RUNTIME "it needs PyTorch and cuBLAS, which the driver API alone cannot run"

const struct question graph_questions[] = {
	{ "nodes_follow_remap/memcpy", nodes_follow_remap, MEMCPY_NODE },
	{ "nodes_follow_remap/memset", nodes_follow_remap, MEMSET_NODE },
	{ "nodes_one_mapping/memcpy", nodes_one_mapping, MEMCPY_NODE },
	{ "nodes_one_mapping/memset", nodes_one_mapping, MEMSET_NODE },
	{ "copy_spans_mappings", copy_spans_mappings },
	{ "update_copy_source/pinned", update_copy_source, false },
	{ "update_copy_source/pageable", update_copy_source, true },
	{ "kernel_node_params/module", kernel_node_params, FROM_MODULE },
	{ "kernel_node_params/packed", kernel_node_params, PACKED_ARGUMENTS },
	{ "nodes_resolve_kernels/captured", kernel_node_params, FROM_LIBRARY },
	{ "kernel_node_name/module", kernel_node_name, FROM_MODULE },
	{ "kernel_node_name/library", kernel_node_name, FROM_LIBRARY },
	{ "kernel_node_attributes", kernel_node_attributes },
	{ "pytorch_graph/pointers_outside_pools", .why_not = NEEDS_RUNTIME },
	{ "pytorch_graph/images_seen", .why_not = NEEDS_RUNTIME },
	{ "pytorch_graph/kernel_nodes", .why_not = NEEDS_RUNTIME },
	{},
};
