/* SPDX-License-Identifier: GPL-2.0 */
/* Reading a graph back. */

static CUgraphNode empty_node(CUgraph graph, CUgraphNode after)
{
	CUgraphNode node;

	MUST(cuGraphAddEmptyNode(&node, graph, &after, !!after));
	return node;
}

static CUgraphNode memset_node(CUgraph graph, CUgraphNode after)
{
	CUDA_MEMSET_NODE_PARAMS params = { device, 0, 7, 1, SIZE, 1 };
	CUgraphNode node;

	MUST(cuGraphAddMemsetNode(&node, graph, &after, !!after, &params, context));
	return node;
}

/* Increments the first byte of @pinned. */
static CUgraphNode host_node(CUgraph graph, CUgraphNode after)
{
	CUDA_HOST_NODE_PARAMS params = { increment, pinned };
	CUgraphNode node;

	MUST(cuGraphAddHostNode(&node, graph, &after, !!after, &params));
	return node;
}

static const struct {
	CUgraphNode (*add)(CUgraph graph, CUgraphNode after);
	CUgraphNodeType type;
} node_kinds[] = {
	{ add_node, CU_GRAPH_NODE_TYPE_KERNEL },    { download_node, CU_GRAPH_NODE_TYPE_MEMCPY },
	{ memset_node, CU_GRAPH_NODE_TYPE_MEMSET }, { host_node, CU_GRAPH_NODE_TYPE_HOST },
	{ empty_node, CU_GRAPH_NODE_TYPE_EMPTY },
};

static size_t node_count(CUgraph graph)
{
	size_t count = SIZE_MAX;

	MUST(cuGraphGetNodes(graph, NULL, &count));
	return count;
}

/* Ends the capture on @stream, which holds one node. */
static CUgraphNode captured_node(void)
{
	CUgraphNode node;
	size_t count = 1;
	CUgraph graph;

	MUST(cuStreamEndCapture(stream, &graph));
	MUST(node_count(graph) != 1);
	MUST(cuGraphGetNodes(graph, &node, &count));
	return node;
}

TEST(graph_calls_are_found_from_their_versions_on)
{
	const struct {
		const char *name;
		void *function;
		int version;
	} calls[] = {
		{ "cuFuncGetName", cuFuncGetName, 12030 },
		{ "cuGraphAddEmptyNode", cuGraphAddEmptyNode, 10000 },
		{ "cuGraphExecUpdate", cuGraphExecUpdate, 12000 },
		{ "cuGraphGetNodes", cuGraphGetNodes, 10000 },
		{ "cuGraphKernelNodeGetParams", cuGraphKernelNodeGetParams, 12000 },
		{ "cuGraphNodeGetType", cuGraphNodeGetType, 10000 },
		{ "cuStreamBeginCapture", cuStreamBeginCapture, 10010 },
		{ "cuStreamEndCapture", cuStreamEndCapture, 10000 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		EXPECT_EQ(calls[i].function, look_up(calls[i].name, calls[i].version, 0, 0));
		EXPECT_EQ(NULL, look_up(calls[i].name, calls[i].version - 10, 0,
					CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
	}
}

TEST(an_older_driver_cannot_name_a_function)
{
	open_gpu_with("driver=12020");
	EXPECT_EQ(NULL, look_up("cuFuncGetName", 12020, 0, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
}

TEST_F(gpu, an_empty_node_only_orders_others)
{
	CUgraph graph = new_graph();
	CUgraphNode first = add_node(graph, NULL), node;

	download_node(graph, empty_node(graph, first));
	EXPECT_INVALID(cuGraphAddEmptyNode(&node, new_graph(), &first, 1));
	device_fill(1);
	MUST(replay(instantiate(graph)));
	EXPECT_TRUE(all(pinned, 2, SIZE));
}

TEST_F(gpu, nodes_are_listed_out_of_order)
{
	CUgraphNode added[8], listed[ARRAY_SIZE(added) + 1];
	size_t count = ARRAY_SIZE(listed);
	CUgraph graph = new_graph();

	for (size_t i = 0; i < ARRAY_SIZE(added); i++)
		added[i] = empty_node(graph, i ? added[i - 1] : NULL);
	EXPECT_EQ(ARRAY_SIZE(added), node_count(graph));
	memset(listed, 1, sizeof(listed));
	MUST(cuGraphGetNodes(graph, listed, &count));
	ASSERT_EQ(ARRAY_SIZE(added), count);
	EXPECT_EQ(NULL, listed[count]);
	for (size_t i = 0; i < count; i++) {
		int times = 0;

		for (size_t j = 0; j < count; j++)
			times += listed[j] == added[i];
		EXPECT_EQ(1, times);
		EXPECT_NE(added[i], listed[i]);
	}

	memset(listed, 0, sizeof(listed));
	count = 2;
	MUST(cuGraphGetNodes(graph, listed, &count));
	EXPECT_TRUE(count == 2 && listed[1] && !listed[2]);
	EXPECT_INVALID(cuGraphGetNodes(graph, listed, NULL));
	MUST(cuGraphDestroy(graph));
	EXPECT_INVALID(cuGraphGetNodes(graph, NULL, &count));
}

TEST_F(gpu, a_node_has_a_type_while_its_graph_lives)
{
	CUDA_KERNEL_NODE_PARAMS params;
	CUgraphNodeType type;

	for (size_t i = 0; i < ARRAY_SIZE(node_kinds); i++) {
		CUgraph graph = new_graph();
		CUgraphNode node = node_kinds[i].add(graph, NULL);

		MUST(cuGraphNodeGetType(node, &type));
		EXPECT_EQ(node_kinds[i].type, type);
		EXPECT_EQ(type == CU_GRAPH_NODE_TYPE_KERNEL ? CUDA_SUCCESS :
							      CUDA_ERROR_INVALID_VALUE,
			  cuGraphKernelNodeGetParams(node, &params));
		MUST(cuGraphDestroy(graph));
		EXPECT_INVALID(cuGraphNodeGetType(node, &type));
	}
}

TEST_F(gpu, a_captured_kernel_returns_its_parameters_and_its_name)
{
	struct add_args args = { (uint32_t *)device, 5 };
	void *each[] = { &(uint64_t){ 9 }, &args };
	CUDA_KERNEL_NODE_PARAMS got;
	const char *name;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuLaunchKernel(kernel("strict_scan"), 2, 3, 4, 5, 6, 7, 8, stream, each, NULL));
	args.by = 0;
	memset(&got, 1, sizeof(got));
	MUST(cuGraphKernelNodeGetParams(captured_node(), &got));

	EXPECT_EQ(kernel("strict_scan"), got.func);
	EXPECT_TRUE(got.gridDimX == 2 && got.gridDimY == 3 && got.gridDimZ == 4);
	EXPECT_TRUE(got.blockDimX == 5 && got.blockDimY == 6 && got.blockDimZ == 7);
	EXPECT_EQ(8, got.sharedMemBytes);
	EXPECT_TRUE(!got.extra && !got.kern && got.ctx == context);
	EXPECT_EQ(9, *(uint64_t *)got.kernelParams[0]);
	EXPECT_EQ(args.x, ((struct add_args *)got.kernelParams[1])->x);
	EXPECT_EQ(5, ((struct add_args *)got.kernelParams[1])->by);

	MUST(cuFuncGetName(&name, got.func));
	EXPECT_STREQ("strict_scan", name);
	EXPECT_INVALID(cuFuncGetName(NULL, got.func));
	MUST(cuModuleUnload(module));
	EXPECT_INVALID(cuFuncGetName(&name, got.func));
}

TEST_F(gpu, packed_arguments_come_back_packed)
{
	struct {
		uint64_t count;
		struct add_args args;
	} packed = { SIZE / 4, { (uint32_t *)device, 0x03030303 } };
	size_t size = sizeof(packed);
	void *extra[] = { CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_BUFFER_POINTER,
			  &packed, CU_LAUNCH_PARAM_END };
	void *each[] = { &packed.count, &packed.args };
	CUfunction function = kernel("strict_add");
	CUDA_KERNEL_NODE_PARAMS got;
	CUgraph graph = new_graph();
	CUgraphNode node;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, NULL, extra));
	MUST(cuGraphKernelNodeGetParams(captured_node(), &got));
	EXPECT_TRUE(got.extra && !got.kernelParams);
	MUST(cuGraphAddKernelNode(&node, graph, NULL, 0, &got));
	device_fill(1);
	MUST(replay(instantiate(graph)));
	EXPECT_TRUE(device_holds(4));

	EXPECT_INVALID(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, each, extra));
	EXPECT_INVALID(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, NULL, extra + 2));
	size--;
	EXPECT_INVALID(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, NULL, extra));
}

static void read_after_unload(void)
{
	CUgraphNode node = add_node(new_graph(), NULL);
	CUDA_KERNEL_NODE_PARAMS params;

	MUST(cuModuleUnload(module));
	cuGraphKernelNodeGetParams(node, &params);
}

TEST(reading_a_kernel_node_without_its_module_aborts)
{
	EXPECT_TRUE(aborts(read_after_unload, "unloaded"));
}

static void *end_into(void *graph)
{
	MUST(cuCtxSetCurrent(context));
	MUST(cuStreamEndCapture(stream, graph));
	return NULL;
}

TEST_F(gpu, a_relaxed_capture_stays_empty_while_an_older_event_is_polled)
{
	CUevent event = record(stream);
	CUgraph graph;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	EXPECT_ERROR(NOT_READY, cuEventQuery(event));
	EXPECT_EQ(CUDA_SUCCESS, cuEventSynchronize(event));
	EXPECT_EQ(CUDA_SUCCESS, cuEventQuery(event));
	in_thread(end_into, &graph);
	EXPECT_EQ(0, node_count(graph));
}
