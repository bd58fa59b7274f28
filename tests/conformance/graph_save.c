// SPDX-License-Identifier: GPL-2.0
/*
 * Questions that saving a graph depends on: whether all that a capture keeps can be read and set.
 */
#include <string.h>

#include "conformance_kernels.h"
#include "setup.h"

#define DYNAMIC_SHARED CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
#define MUCH_SHARED (60 << 10)

static void *arguments[] = { &(uint64_t){ 0 }, &(struct store_args){} };

static CUDA_KERNEL_NODE_PARAMS node_params(CUfunction function)
{
	return (CUDA_KERNEL_NODE_PARAMS){ function, 2, 1, 1, 1, 1, 1, 0, arguments };
}

static CUresult node_new(const CUDA_KERNEL_NODE_PARAMS *params, CUgraphNode *node)
{
	CUgraph graph = NULL;

	MUST(GraphCreate, &graph, 0);
	return TRY(GraphAddKernelNode, node, graph, NULL, 0, params);
}

static CUgraphNode only_node(CUgraph graph)
{
	CUgraphNode node = NULL;

	MUST(GraphGetNodes, graph, &node, &(size_t){ 1 });
	return node;
}

static CUgraph clone_of(CUgraph graph)
{
	CUgraph clone = NULL;

	MUST(GraphClone, &clone, graph);
	return clone;
}

/* Captures @count launches with @attribute. If one is rejected, answers so and returns NULL. */
static CUgraph capture_with(CUlaunchAttribute attribute, int count)
{
	CUlaunchConfig how = { 2, 1, 1, 1, 1, 1, 0, stream, &attribute, 1 };
	CUfunction function = store_kernel();
	CUgraph graph = NULL;

	/* A lazy load must not fall inside the capture. */
	must("cuLaunchKernel", store_launch(function, 0, 0, 0));
	MUST(StreamSynchronize, stream);
	MUST(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
	while (count--) {
		CUresult result = TRY(LaunchKernelEx, &how, function, arguments, NULL);

		if (result) {
			answer_result("launch", result);
			return NULL;
		}
	}
	MUST(StreamEndCapture, stream, &graph);
	return graph;
}

static void need_clusters(void)
{
	if (device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9)
		cannot_ask("the device is older than sm_90");
}

static void answer_edge(const char *what, CUgraph graph)
{
	CUgraphEdgeData data = {};
	CUgraphNode from, to;
	size_t count = 1;

	if (answer_result(what, TRY(GraphGetEdges, graph, &from, &to, &data, &count)))
		answer("edges=%zu type=%d ports=%d,%d", count, data.type, data.from_port,
		       data.to_port);
}

static void programmatic_edge(int variant)
{
	CUDA_KERNEL_NODE_PARAMS params;
	CUgraphNode from = NULL, to = NULL;
	CUgraphExec exec = NULL;
	CUgraph graph;

	(void)ENTRY(GraphGetEdges);
	setup_context();
	need_clusters();
	graph = capture_with(
		(CUlaunchAttribute){ CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
				     .value.programmaticStreamSerializationAllowed = 1 },
		2);
	if (!graph)
		return;
	answer_edge("captured", graph);
	answer_edge("cloned", clone_of(graph));
	answer_result("without data", TRY(GraphGetEdges, graph, &from, &to, NULL, &(size_t){ 1 }));

	params = node_params(store_kernel());
	MUST(GraphCreate, &graph, 0);
	MUST(GraphAddKernelNode, &from, graph, NULL, 0, &params);
	MUST(GraphAddKernelNode, &to, graph, NULL, 0, &params);
	if (answer_result("added", TRY(GraphAddDependencies, graph, &from, &to,
				       &(CUgraphEdgeData){ 1, 0, 1 }, 1)))
		answer_result("run",
			      TRY(GraphInstantiateWithFlags, &exec, graph, 0) ?: replay(exec));
}

/* One call adds two edges from one kernel, of which only one is programmatic. */
static void edge_data_each(int programmatic)
{
	CUgraphNode from[2], to[2], found_from[2], found_to[2];
	CUgraphEdgeData data[2] = {}, found[2];
	CUDA_KERNEL_NODE_PARAMS params;
	size_t count = 2;
	CUgraph graph;

	(void)ENTRY(GraphGetEdges);
	setup_context();
	need_clusters();
	params = node_params(store_kernel());
	MUST(GraphCreate, &graph, 0);
	MUST(GraphAddKernelNode, &from[0], graph, NULL, 0, &params);
	from[1] = from[0];
	for (size_t i = 0; i < 2; i++)
		MUST(GraphAddKernelNode, &to[i], graph, NULL, 0, &params);
	data[programmatic] = (CUgraphEdgeData){ 1, 0, 1 };
	if (!answer_result("added", TRY(GraphAddDependencies, graph, from, to, data, 2)))
		return;
	MUST(GraphGetEdges, graph, found_from, found_to, found, &count);
	answer("types=%d,%d", found[found_to[0] != to[0]].type, found[found_to[0] == to[0]].type);
}

/* By number, since older toolkits lack some names. The first words of the value are given. */
static CUlaunchAttribute non_default_attribute(int id)
{
	static const int words[][3] = {
		[2] = { 1 },	  [4] = { 2, 1, 1 }, [5] = { 1 },  [8] = { -1 },
		[9] = { 0x0001 }, [10] = { 1 },	     [13] = { 1 }, [14] = { 25 },
	};
	CUlaunchAttribute attribute = { (CUlaunchAttributeID)id };

	memcpy(&attribute.value, words[id], sizeof(words[id]));
	if (id == CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW)
		attribute.value.accessPolicyWindow =
			(CUaccessPolicyWindow){ (void *)device_new(MIB, 0), MIB, 0.5F,
						CU_ACCESS_PROPERTY_STREAMING };
	return attribute;
}

static void answer_attribute(const char *what, CUgraphNode node, const CUlaunchAttribute *wanted)
{
	/* A device-updatable node's handle follows its flag. */
	size_t size = wanted->id == CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW ? 28 :
		      wanted->id == 13					     ? 4 :
									       12;
	CUlaunchAttributeValue got = {};
	CUresult result = TRY(GraphKernelNodeGetAttribute, node, wanted->id, &got);

	answer("%s=%s", what,
	       result					? result_name(result) :
	       memcmp(got.pad, wanted->value.pad, size) ? "another" :
							  "kept");
}

static void attribute_kept(int id)
{
	CUDA_KERNEL_NODE_PARAMS params;
	CUlaunchAttribute attribute;
	CUlaunchAttributeValue default_value = {};
	CUgraph graph, clone = NULL;
	CUgraphNode node = NULL;

	setup_context();
	need_clusters();
	attribute = non_default_attribute(id);
	graph = capture_with(attribute, 1);
	if (!graph)
		return;
	answer_attribute("captured", only_node(graph), &attribute);
	if (answer_result("clone", TRY(GraphClone, &clone, graph)))
		answer_attribute("cloned", only_node(clone), &attribute);

	params = node_params(store_kernel());
	must("cuGraphAddKernelNode", node_new(&params, &node));
	answer_result("setting the default",
		      TRY(GraphKernelNodeGetAttribute, node, attribute.id, &default_value) ?:
			      TRY(GraphKernelNodeSetAttribute, node, attribute.id, &default_value));
	if (answer_result("setting it",
			  TRY(GraphKernelNodeSetAttribute, node, attribute.id, &attribute.value)))
		answer_attribute("set", node, &attribute);
}

struct library_kernel {
	CUlibrary library;
	CUkernel kernel;
	CUfunction function;
};

static struct library_kernel library_new(void)
{
	struct library_kernel made = {};

	MUST(LibraryLoadData, &made.library, conformance_kernels_image, NULL, NULL, 0, NULL, NULL,
	     0);
	MUST(LibraryGetKernel, &made.kernel, made.library, "conformance_store");
	MUST(KernelGetFunction, &made.function, made.kernel);
	return made;
}

static const char *kind_of(const void *handle, const struct library_kernel *known)
{
	if (handle == known->kernel)
		return "the kernel";
	return !handle ? "null" : handle == known->function ? "its function" : "another";
}

static void nodes_resolve_kernels(int by_kern)
{
	CUDA_KERNEL_NODE_PARAMS params;
	struct library_kernel known;
	CUgraphNode node = NULL;

	setup_context();
	known = library_new();
	params = node_params(by_kern ? NULL : known.function);
	params.kern = by_kern ? known.kernel : NULL;
	if (!answer_result("node", node_new(&params, &node)))
		return;
	MUST(GraphKernelNodeGetParams, node, &params);
	answer("func=%s", kind_of(params.func, &known));
	answer("kern=%s", kind_of(params.kern, &known));
}

/* Whether a function's library can be found from the function, as the image recorder requires. */
static void library_module(int variant)
{
	CUmodule of_function = NULL, of_library = NULL;
	struct library_kernel known;

	setup_context();
	known = library_new();
	if (answer_result("function's", TRY(FuncGetModule, &of_function, known.function)) &&
	    answer_result("library's", TRY(LibraryGetModule, &of_library, known.library)))
		answer("they are %s", of_function == of_library ? "the same" : "different");
}

/* Older toolkits do not declare it. */
static CUresult kernel_library(CUkernel kernel)
{
	CUresult (*get)(CUlibrary *, CUkernel) = driver_entry("cuKernelGetLibrary", 12050);
	CUlibrary library;
	CUresult result;

	set_current_call("cuKernelGetLibrary", false);
	result = get(&library, kernel);
	set_current_call(NULL, false);
	return result;
}

/* A node's "func" may be a CUfunction or a CUkernel, and only trying a call tells which. */
static void wrong_kind_of_handle(int as_kernel)
{
	struct library_kernel known;
	CUmodule module;

	setup_context();
	known = library_new();
	if (as_kernel)
		answer_result("result", kernel_library((CUkernel)known.function));
	else
		answer_result("result", TRY(FuncGetModule, &module, (CUfunction)known.kernel));
}

static void shared_memory_leave(int variant)
{
	CUDA_KERNEL_NODE_PARAMS params;
	struct library_kernel known;
	CUgraphNode node;
	int value = 0;

	setup_context();
	known = library_new();
	params = node_params(known.function);
	params.sharedMemBytes = MUCH_SHARED;
	answer_result("node without it", node_new(&params, &node));
	MUST(FuncSetAttribute, known.function, DYNAMIC_SHARED, MUCH_SHARED);
	answer_result("node with it", node_new(&params, &node));
	MUST(KernelGetAttribute, &value, DYNAMIC_SHARED, known.kernel, device);
	answer("the kernel's=%d", value);
	known = library_new();
	MUST(FuncGetAttribute, &value, DYNAMIC_SHARED, known.function);
	answer("after another load=%d", value);
}

static void copy_node_params(int variant)
{
	CUDA_MEMCPY3D got = {};
	CUgraph graph = NULL;
	CUgraphNode node;
	CUdeviceptr to;
	char *from;

	setup_context();
	to = device_new(MIB, BLANK);
	from = registered_new(MIB, NEW);
	MUST(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
	MUST(MemcpyAsync, to + 8, (uintptr_t)from, 100, stream);
	MUST(StreamEndCapture, stream, &graph);
	node = only_node(graph);
	if (!answer_result("result", TRY(GraphMemcpyNodeGetParams, node, &got)))
		return;
	answer("types=%d to %d", got.srcMemoryType, got.dstMemoryType);
	answer("shape=%zux%zux%zu", got.WidthInBytes, got.Height, got.Depth);
	answer("offset=%zu", got.dstXInBytes);
	answer_result("adding it again",
		      TRY(GraphAddMemcpyNode, &node, graph, NULL, 0, &got, context));
}

const struct question graph_save_questions[] = {
	{ "programmatic_edge", programmatic_edge },
	{ "edge_data_each/first_programmatic", edge_data_each, 0 },
	{ "edge_data_each/second_programmatic", edge_data_each, 1 },
	{ "attribute_kept/access_policy", attribute_kept, 1 },
	{ "attribute_kept/cooperative", attribute_kept, 2 },
	{ "attribute_kept/cluster", attribute_kept, 4 },
	{ "attribute_kept/cluster_scheduling", attribute_kept, 5 },
	{ "attribute_kept/priority", attribute_kept, 8 },
	{ "attribute_kept/sync_domain_map", attribute_kept, 9 },
	{ "attribute_kept/sync_domain", attribute_kept, 10 },
	{ "attribute_kept/device_updatable", attribute_kept, 13 },
	{ "attribute_kept/carveout", attribute_kept, 14 },
	{ "nodes_resolve_kernels/given_kern", nodes_resolve_kernels, true },
	{ "nodes_resolve_kernels/given_function", nodes_resolve_kernels, false },
	{ "library_module", library_module },
	{ "wrong_kind_of_handle/kernel", wrong_kind_of_handle, false },
	{ "wrong_kind_of_handle/function", wrong_kind_of_handle, true },
	{ "shared_memory_leave", shared_memory_leave },
	{ "copy_node_params", copy_node_params },
	{},
};
