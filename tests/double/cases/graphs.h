/* SPDX-License-Identifier: GPL-2.0 */
/* Graphs. In these helpers @after is the new node's one dependency, or NULL. */

static CUgraph new_graph(void)
{
	CUgraph graph;

	MUST(cuGraphCreate(&graph, 0));
	return graph;
}

/* As add(), on all of @device. */
static CUgraphNode add_node(CUgraph graph, CUgraphNode after)
{
	struct add_args args = { (uint32_t *)device, 0x01010101 };
	void *params[] = { &(uint64_t){ SIZE / 4 }, &args };
	CUDA_KERNEL_NODE_PARAMS launch = { kernel("strict_add"), 2, 1, 1, 64, 1, 1, 0, params };
	CUgraphNode node;

	MUST(cuGraphAddKernelNode(&node, graph, &after, !!after, &launch));
	return node;
}

static CUDA_MEMCPY3D download(void)
{
	return (CUDA_MEMCPY3D){
		.srcMemoryType = CU_MEMORYTYPE_DEVICE,
		.srcDevice = device,
		.dstMemoryType = CU_MEMORYTYPE_HOST,
		.dstHost = pinned,
		.WidthInBytes = SIZE,
		.Height = 1,
		.Depth = 1,
	};
}

static CUgraphNode download_node(CUgraph graph, CUgraphNode after)
{
	CUDA_MEMCPY3D copy = download();
	CUgraphNode node;

	MUST(cuGraphAddMemcpyNode(&node, graph, &after, !!after, &copy, context));
	return node;
}

/* Destroys @graph. */
static CUgraphExec instantiate(CUgraph graph)
{
	CUgraphExec executable;

	MUST(cuGraphInstantiateWithFlags(&executable, graph, 0));
	MUST(cuGraphDestroy(graph));
	return executable;
}

static CUgraphExec single_node_exec(CUgraphNode (*add_one)(CUgraph, CUgraphNode))
{
	CUgraph graph = new_graph();

	add_one(graph, NULL);
	return instantiate(graph);
}

static CUresult replay(CUgraphExec executable)
{
	MUST(cuGraphLaunch(executable, stream));
	return cuStreamSynchronize(stream);
}

TEST_F(gpu, a_graph_runs_late_and_follows_its_edges)
{
	CUgraph graph = new_graph();
	CUgraphNode copy = download_node(graph, add_node(graph, NULL)), node;
	CUDA_HOST_NODE_PARAMS host = { increment, pinned };
	CUgraphExec executable;

	MUST(cuGraphAddHostNode(&node, graph, &copy, 1, &host));
	executable = instantiate(graph);
	device_fill(0);
	MUST(cuGraphLaunch(executable, stream));
	MUST(cuGraphLaunch(executable, stream));
	MUST(cuGraphExecDestroy(executable));
	EXPECT_FALSE(pinned[1]);

	MUST(cuStreamSynchronize(stream));
	EXPECT_EQ(3, pinned[0]);
	EXPECT_TRUE(all(pinned + 1, 2, SIZE - 1));
	EXPECT_EQ(2, stats().graph_launches);
	EXPECT_EQ(2, stats().objects);
}

TEST_F(gpu, a_missing_edge_changes_the_result)
{
	CUgraph graph = new_graph();

	add_node(graph, NULL);
	download_node(graph, NULL);
	device_fill(1);
	MUST(replay(instantiate(graph)));
	EXPECT_TRUE(all(pinned, 1, SIZE));
	EXPECT_TRUE(device_holds(2));
}

TEST_F(gpu, nodes_are_checked)
{
	const CUresult refused = CUDA_ERROR_INVALID_VALUE;
	CUgraph graph = new_graph();
	CUgraphNode first = add_node(graph, NULL), twice[] = { first, first }, node;
	CUDA_MEMCPY3D copy = download();

	EXPECT_EQ(refused, cuGraphAddMemcpyNode(&node, graph, twice, 2, &copy, context));
	EXPECT_EQ(refused, cuGraphAddMemcpyNode(&node, new_graph(), &first, 1, &copy, context));
	EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT,
		  cuGraphAddMemcpyNode(&node, graph, NULL, 0, &copy, NULL));
	copy.srcXInBytes = 1;
	EXPECT_EQ(refused, cuGraphAddMemcpyNode(&node, graph, NULL, 0, &copy, context));
	copy = download();
	copy.Depth = 0;
	EXPECT_EQ(refused, cuGraphAddMemcpyNode(&node, graph, NULL, 0, &copy, context));
}

TEST_F(gpu, launches_of_one_executable_are_serialised)
{
	CUgraphExec executable = single_node_exec(add_node);

	device_fill(0);
	MUST(cuGraphLaunch(executable, new_stream(CU_STREAM_NON_BLOCKING)));
	MUST(replay(executable));
	EXPECT_TRUE(device_holds(2));
}

TEST_F(gpu, a_stale_graph_hits_the_new_owner)
{
	CUgraphExec executable = single_node_exec(add_node);

	MUST(cuMemFree(device));
	MUST(cuMemAlloc(&device, SIZE));
	device_fill(5);
	EXPECT_EQ(CUDA_SUCCESS, replay(executable));
	EXPECT_TRUE(device_holds(6));
}

TEST_F(gpu, a_graph_faults_on_freed_memory)
{
	CUgraphExec executable = single_node_exec(download_node);

	MUST(cuMemFree(device));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, replay(executable));
}

TEST_F(gpu, a_graph_faults_on_memory_no_longer_registered)
{
	CUgraphExec executable = single_node_exec(download_node);

	MUST(cuMemHostUnregister(pinned));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, replay(executable));
}

static void replay_after_unload(void)
{
	CUgraphExec executable = single_node_exec(add_node);

	MUST(cuModuleUnload(module));
	replay(executable);
}

TEST(a_graph_without_its_module_aborts)
{
	EXPECT_TRUE(aborts(replay_after_unload, "unloaded"));
}

/* Renaming the kernel in the image leaves it without an emulation. */
static void instantiate_an_empty_kernel_after_unload(void)
{
	const size_t size = strict_kernels_image_end - strict_kernels_image;
	char *image = memcpy(map(NULL, size), strict_kernels_image, size), *name;
	CUDA_KERNEL_NODE_PARAMS params = { NULL, 1, 1, 1, 1, 1, 1 };
	CUgraph graph = new_graph();
	CUgraphNode node;

	while ((name = memmem(image, size, "strict_nothing", strlen("strict_nothing"))))
		*name = 'S';
	MUST(cuModuleLoadData(&module, image));
	params.func = kernel("Strict_nothing");
	MUST(cuGraphAddKernelNode(&node, graph, NULL, 0, &params));
	MUST(cuModuleUnload(module));
	instantiate(graph);
}

TEST(an_empty_kernel_without_its_module_aborts)
{
	setenv("CUDA_DOUBLE", "empty_kernels", 1);
	EXPECT_TRUE(aborts(instantiate_an_empty_kernel_after_unload, "unloaded"));
}
