/* SPDX-License-Identifier: GPL-2.0 */
/* The attributes of functions, launches and kernel nodes. */

#define DYNAMIC_SHARED CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
#define MUCH_SHARED (100 << 10)

/* strict_nothing, on 16 blocks. */
static CUresult launch_with(CUlaunchAttributeID id, CUlaunchAttributeValue value)
{
	CUlaunchAttribute attribute = { .id = id, .value = value };
	CUlaunchConfig how = { 16, 1, 1, 1, 1, 1, 0, stream, &attribute, 1 };

	return cuLaunchKernelEx(&how, kernel("strict_nothing"), NULL, NULL);
}

static CUresult launch_clusters(unsigned int size)
{
	return launch_with(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
			   (CUlaunchAttributeValue){ .clusterDim = { size, 1, 1 } });
}

TEST_F(gpu, large_shared_memory_needs_an_opt_in_after_each_load)
{
	CUDA_KERNEL_NODE_PARAMS params = {
		kernel("strict_nothing"), 1, 1, 1, 1, 1, 1, MUCH_SHARED
	};
	CUgraph graph = new_graph();
	CUgraphNode node;

	EXPECT_INVALID(launch_nothing(params.func, MUCH_SHARED));
	EXPECT_INVALID(cuGraphAddKernelNode(&node, graph, NULL, 0, &params));
	EXPECT_INVALID(cuFuncSetAttribute(params.func, DYNAMIC_SHARED, 1 << 20));
	EXPECT_INVALID(cuFuncSetAttribute(params.func, CU_FUNC_ATTRIBUTE_NUM_REGS, 32));
	MUST(cuFuncSetAttribute(params.func, DYNAMIC_SHARED, MUCH_SHARED));
	EXPECT_EQ(CUDA_SUCCESS, launch_nothing(params.func, MUCH_SHARED));
	EXPECT_INVALID(launch_nothing(params.func, MUCH_SHARED + 1));
	MUST(cuGraphAddKernelNode(&node, graph, NULL, 0, &params));

	MUST(cuModuleLoadData(&module, strict_kernels_image));
	params.func = kernel("strict_nothing");
	EXPECT_INVALID(cuGraphKernelNodeSetParams(node, &params));
}

TEST_F(gpu, a_functions_attribute_overrides_its_kernels)
{
	CUkernel nothing = library_kernel(new_library(), "strict_nothing");
	CUfunction function;
	int value;

	MUST(cuKernelGetFunction(&function, nothing));
	MUST(cuKernelSetAttribute(DYNAMIC_SHARED, 60000, nothing, 0));
	MUST(cuFuncGetAttribute(&value, DYNAMIC_SHARED, function));
	EXPECT_EQ(60000, value);

	MUST(cuFuncSetAttribute(function, DYNAMIC_SHARED, MUCH_SHARED));
	MUST(cuKernelSetAttribute(DYNAMIC_SHARED, 70000, nothing, 0));
	MUST(cuKernelGetAttribute(&value, DYNAMIC_SHARED, nothing, 0));
	EXPECT_EQ(70000, value);
	EXPECT_EQ(CUDA_SUCCESS, launch_nothing((CUfunction)nothing, MUCH_SHARED));
	EXPECT_ERROR(INVALID_HANDLE,
		     cuFuncGetAttribute(&value, DYNAMIC_SHARED, (CUfunction)nothing));
}

TEST_F(gpu, clusters_must_suit_the_grid_and_the_function)
{
	CUfunction function = kernel("strict_nothing");

	EXPECT_EQ(CUDA_SUCCESS, launch_clusters(8));
	EXPECT_ERROR(INVALID_CLUSTER_SIZE, launch_clusters(0));
	EXPECT_ERROR(INVALID_CLUSTER_SIZE, launch_clusters(3));
	EXPECT_ERROR(INVALID_CLUSTER_SIZE, launch_clusters(16));
	MUST(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
	EXPECT_EQ(CUDA_SUCCESS, launch_clusters(16));
	MUST(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 2));
	EXPECT_ERROR(INVALID_CLUSTER_SIZE, launch_clusters(16));
}

TEST_F(gpu, a_node_keeps_each_attribute_through_a_clone_and_new_parameters)
{
	const CUlaunchAttribute wanted[] = {
		{ CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
		  .value.accessPolicyWindow = { (void *)device, SIZE, 0.5F, 2, 1 } },
		{ CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1 },
		{ CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = { 2, 1, 1 } },
		{ CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
		  .value.clusterSchedulingPolicyPreference = 1 },
		{ CU_LAUNCH_ATTRIBUTE_PRIORITY, .value.priority = -2 },
		{ CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, .value.memSyncDomainMap = { 2, 3 } },
		{ CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, .value.memSyncDomain = 1 },
		{ CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE,
		  .value.deviceUpdatableKernelNode = { 1 } },
#if CUDA_VERSION >= 12080
		{ CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
		  .value.sharedMemCarveout = 25 },
#endif
	};

	for (size_t i = 0; i < ARRAY_SIZE(wanted); i++) {
		CUlaunchAttributeValue got = {}, usual = {};
		CUDA_KERNEL_NODE_PARAMS params;
		CUgraph graph, clone;
		CUgraphNode node, fresh;

		MUST(cuStreamBeginCapture(stream, RELAXED));
		MUST(launch_with(wanted[i].id, wanted[i].value));
		MUST(cuStreamEndCapture(stream, &graph));
		MUST(cuGraphClone(&clone, graph));
		MUST(cuGraphGetNodes(clone, &node, &(size_t){ 1 }));
		MUST(cuGraphKernelNodeGetParams(node, &params));
		MUST(cuGraphAddKernelNode(&fresh, clone, NULL, 0, &params));
		MUST(cuGraphKernelNodeSetParams(node, &params));

		MUST(cuGraphKernelNodeGetAttribute(node, wanted[i].id, &got));
		EXPECT_EQ(0, memcmp(got.pad, wanted[i].value.pad, 28));
		MUST(cuGraphKernelNodeGetAttribute(fresh, wanted[i].id, &usual));
		EXPECT_NE(0, memcmp(got.pad, usual.pad, sizeof(got.pad)));
		MUST(cuGraphKernelNodeSetAttribute(fresh, wanted[i].id, &got));
		MUST(cuGraphKernelNodeGetAttribute(fresh, wanted[i].id, &usual));
		EXPECT_EQ(0, memcmp(got.pad, usual.pad, sizeof(got.pad)));
	}
}

TEST_F(gpu, invalid_node_attributes_are_refused)
{
	CUlaunchAttributeValue value = { .priority = 9 };
	CUgraph graph = new_graph();
	CUgraphNode node = add_node(graph, NULL);

	EXPECT_INVALID(cuGraphKernelNodeGetAttribute(
		node, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &value));
	EXPECT_INVALID(cuGraphKernelNodeGetAttribute(empty_node(graph, NULL),
						     CU_LAUNCH_ATTRIBUTE_PRIORITY, &value));
	EXPECT_INVALID(
		cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, &value));
}

TEST_F(gpu, a_device_updatable_node_stays_so_and_has_one_executable)
{
	const CUlaunchAttributeID id = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;
	CUlaunchAttributeValue on = { .deviceUpdatableKernelNode = { 1 } }, off = {};
	CUgraph graph = new_graph();
	CUgraphNode node = add_node(graph, NULL);
	CUgraphExecUpdateResultInfo info;
	CUgraphExec executable;

	EXPECT_INVALID(launch_with(id, on));
	MUST(cuGraphKernelNodeSetAttribute(node, id, &on));
	EXPECT_INVALID(cuGraphKernelNodeSetAttribute(node, id, &off));
	MUST(cuGraphInstantiateWithFlags(&executable, graph, 0));
	EXPECT_ERROR(GRAPH_EXEC_UPDATE_FAILURE, cuGraphExecUpdate(executable, graph, &info));
	EXPECT_ERROR(NOT_SUPPORTED, cuGraphInstantiateWithFlags(&executable, graph, 0));
}

TEST_F(gpu, an_executable_remembers_its_flags)
{
	CUgraphExec executable;
	cuuint64_t flags;

	MUST(cuGraphInstantiateWithFlags(&executable, new_graph(),
					 CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY));
	MUST(cuGraphExecGetFlags(executable, &flags));
	EXPECT_EQ(CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY, flags);
}
