/* SPDX-License-Identifier: GPL-2.0 */
/* Updating an executable graph. */

/* The result info of the last update(). */
static CUgraphExecUpdateResultInfo update_info;

static CUresult update(CUgraphExec executable, CUgraph graph)
{
	memset(&update_info, 1, sizeof(update_info));
	return cuGraphExecUpdate(executable, graph, &update_info);
}

#define EXPECT_UPDATE_FAILS(executable, graph, why, node, from)                     \
	do {                                                                        \
		EXPECT_ERROR(GRAPH_EXEC_UPDATE_FAILURE, update(executable, graph)); \
		EXPECT_EQ(CU_GRAPH_EXEC_UPDATE_ERROR_##why, update_info.result);    \
		EXPECT_EQ(node, update_info.errorNode);                             \
		EXPECT_EQ(from, update_info.errorFromNode);                         \
	} while (0)

/* Adds one node of each type, on the current @device and @pinned. Returns the last node. */
static CUgraphNode chain(CUgraph graph)
{
	CUgraphNode node = add_node(graph, memset_node(graph, NULL));

	return host_node(graph, download_node(graph, empty_node(graph, node)));
}

static CUgraph new_chain(void)
{
	CUgraph graph = new_graph();

	chain(graph);
	return graph;
}

static bool chain_ran(const char *host)
{
	return host[0] == 9 && all(host + 1, 8, SIZE - 1);
}

/* Points @device and @pinned at new memory, without freeing the old. */
static void move_to_new_memory(void)
{
	MUST(cuMemAlloc(&device, SIZE));
	pinned = map(NULL, SIZE);
	MUST(cuMemHostRegister(pinned, SIZE, CU_MEMHOSTREGISTER_PORTABLE));
}

TEST_F(gpu, an_update_changes_only_later_launches)
{
	CUgraphExec executable = instantiate(new_chain());
	const char *old = pinned;
	CUgraph graph;

	move_to_new_memory();
	graph = new_chain();
	MUST(cuGraphLaunch(executable, stream));
	EXPECT_EQ(CUDA_SUCCESS, update(executable, graph));
	EXPECT_TRUE(!update_info.result && !update_info.errorNode && !update_info.errorFromNode);
	MUST(cuGraphDestroy(graph));
	EXPECT_TRUE(all(old, 0, SIZE));

	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(chain_ran(old));
	EXPECT_TRUE(all(pinned, 0, SIZE));
	MUST(replay(executable));
	EXPECT_TRUE(chain_ran(old) && chain_ran(pinned));
	EXPECT_EQ(1, stats().instantiations);
	EXPECT_EQ(1, stats().exec_updates);
}

TEST_F(gpu, an_update_needs_nothing_that_the_old_nodes_used)
{
	CUgraphExec executable = instantiate(new_chain());
	CUdeviceptr old_device = device;
	char *old_pinned = pinned;

	move_to_new_memory();
	MUST(cuMemFree(old_device));
	MUST(cuMemHostUnregister(old_pinned));
	MUST(munmap(old_pinned, SIZE));
	MUST(cuModuleUnload(module));
	MUST(cuModuleLoadData(&module, strict_kernels_image));
	EXPECT_EQ(CUDA_SUCCESS, update(executable, new_chain()));
	EXPECT_EQ(CUDA_SUCCESS, replay(executable));
	EXPECT_TRUE(chain_ran(pinned));
}

TEST_F(gpu, an_update_fixes_nodes_that_a_remap_broke)
{
	CUgraphExec executable;

	device = map_two_granules();
	executable = instantiate(new_chain());
	remap(device);
	MUST(update(executable, new_chain()));
	EXPECT_EQ(CUDA_SUCCESS, replay(executable));
	EXPECT_TRUE(chain_ran(pinned));
}

TEST_F(gpu, a_refused_update_changes_no_node)
{
	CUgraph graph = new_graph();
	const char *old = pinned;
	CUgraphExec executable;
	CUgraphNode last;

	empty_node(graph, chain(graph));
	executable = instantiate(graph);
	move_to_new_memory();
	graph = new_graph();
	last = host_node(graph, chain(graph));
	EXPECT_UPDATE_FAILS(executable, graph, NODE_TYPE_CHANGED, last, NULL);
	MUST(replay(executable));
	EXPECT_TRUE(chain_ran(old));
	EXPECT_TRUE(all(pinned, 0, SIZE));
	EXPECT_EQ(0, stats().exec_updates);
}

TEST_F(gpu, an_update_checks_its_arguments)
{
	CUgraphExec executable = instantiate(new_graph());
	CUgraph graph = new_graph();

	EXPECT_EQ(CUDA_SUCCESS, update(executable, graph));
	EXPECT_INVALID(cuGraphExecUpdate(executable, graph, NULL));
	EXPECT_INVALID(update(NULL, graph));
	EXPECT_INVALID(update(executable, NULL));
	EXPECT_TRUE(update_info.result == CU_GRAPH_EXEC_UPDATE_ERROR && !update_info.errorNode);
	EXPECT_INVALID(cuGraphInstantiateWithFlags(&executable, NULL, 0));
	EXPECT_EQ(1, stats().instantiations);
}

/* Three roots, then a node that depends on those whose digits are in @edges. */
static CUgraph join(const char *edges, CUgraphNode nodes[4])
{
	CUgraph graph = new_graph();
	CUgraphNode from[3];

	for (size_t i = 0; i < 3; i++)
		nodes[i] = empty_node(graph, NULL);
	for (size_t i = 0; edges[i]; i++)
		from[i] = nodes[edges[i] - '0'];
	MUST(cuGraphAddEmptyNode(&nodes[3], graph, from, strlen(edges)));
	return graph;
}

TEST_F(gpu, an_update_needs_the_same_edges_in_the_same_order)
{
	CUgraphNode nodes[4];
	CUgraphExec executable = instantiate(join("01", nodes));
	CUgraph graph = join("01", nodes);

	EXPECT_EQ(CUDA_SUCCESS, update(executable, graph));
	empty_node(graph, NULL);
	EXPECT_UPDATE_FAILS(executable, graph, TOPOLOGY_CHANGED, NULL, NULL);
	EXPECT_UPDATE_FAILS(executable, new_graph(), TOPOLOGY_CHANGED, NULL, NULL);
	EXPECT_UPDATE_FAILS(executable, join("0", nodes), TOPOLOGY_CHANGED, nodes[3], NULL);
	EXPECT_UPDATE_FAILS(executable, join("012", nodes), TOPOLOGY_CHANGED, nodes[3], NULL);
	EXPECT_UPDATE_FAILS(executable, join("02", nodes), TOPOLOGY_CHANGED, nodes[3], nodes[2]);
	EXPECT_UPDATE_FAILS(executable, join("10", nodes), TOPOLOGY_CHANGED, nodes[3], nodes[1]);
}

TEST_F(gpu, an_update_needs_the_same_node_types)
{
	for (size_t old = 0; old < ARRAY_SIZE(node_kinds); old++) {
		CUgraphExec executable = single_node_exec(node_kinds[old].add);

		for (size_t new = 0; new < ARRAY_SIZE(node_kinds); new ++) {
			CUgraph graph = new_graph();
			CUgraphNode node = node_kinds[new].add(graph, NULL);

			if (new != old)
				EXPECT_UPDATE_FAILS(executable, graph, NODE_TYPE_CHANGED, node,
						    NULL);
			else
				EXPECT_EQ(CUDA_SUCCESS, update(executable, graph));
		}
	}
}

static CUgraph copy_graph(CUDA_MEMCPY3D copy, CUgraphNode *node)
{
	CUgraph graph = new_graph();

	MUST(cuGraphAddMemcpyNode(node, graph, NULL, 0, &copy, context));
	return graph;
}

TEST_F(gpu, an_update_keeps_a_copys_kinds_of_memory)
{
	CUgraphExec executable = single_node_exec(download_node);
	CUDA_MEMCPY3D copy = download();
	CUgraphNode node;

	copy.WidthInBytes = 1;
	EXPECT_EQ(CUDA_SUCCESS, update(executable, copy_graph(copy, &node)));
	copy.dstHost = map(NULL, SIZE);
	EXPECT_UPDATE_FAILS(executable, copy_graph(copy, &node), PARAMETERS_CHANGED, node, NULL);
	executable = instantiate(copy_graph(copy, &node));
	EXPECT_UPDATE_FAILS(executable, copy_graph(download(), &node), PARAMETERS_CHANGED, node,
			    NULL);

	/* The same memory with another memory type, then other memory with the same type. */
	copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
	EXPECT_UPDATE_FAILS(executable, copy_graph(copy, &node), PARAMETERS_CHANGED, node, NULL);
	executable = instantiate(copy_graph(copy, &node));
	copy.srcDevice = (uintptr_t)pinned;
	EXPECT_UPDATE_FAILS(executable, copy_graph(copy, &node), PARAMETERS_CHANGED, node, NULL);
}

static CUgraph memset_graph(size_t offset, unsigned int element, size_t width, CUgraphNode *node)
{
	CUDA_MEMSET_NODE_PARAMS params = { device + offset, 0, 1, element, width, 1 };
	CUgraph graph = new_graph();

	MUST(cuGraphAddMemsetNode(node, graph, NULL, 0, &params, context));
	return graph;
}

TEST_F(gpu, an_update_keeps_a_memsets_shape)
{
	CUgraphNode node;
	CUgraphExec executable = instantiate(memset_graph(0, 1, 8, &node));

	EXPECT_EQ(CUDA_SUCCESS, update(executable, memset_graph(16, 1, 8, &node)));
	EXPECT_UPDATE_FAILS(executable, memset_graph(0, 1, 4, &node), PARAMETERS_CHANGED, node,
			    NULL);
	EXPECT_UPDATE_FAILS(executable, memset_graph(0, 2, 4, &node), PARAMETERS_CHANGED, node,
			    NULL);
}

TEST(an_update_keeps_each_node_on_its_device)
{
	CUgraphExec executables[3];

	open_gpu_with("devices=2");
	move_to_new_memory();
	for (size_t i = 0; i < ARRAY_SIZE(executables); i++)
		executables[i] = single_node_exec(node_kinds[i].add);
	MUST(cuDevicePrimaryCtxRetain(&context, 1));
	MUST(cuCtxSetCurrent(context));
	MUST(cuModuleLoadData(&module, strict_kernels_image));
	move_to_new_memory();

	for (size_t i = 0; i < ARRAY_SIZE(executables); i++) {
		CUgraph graph = new_graph();
		CUgraphNode node = node_kinds[i].add(graph, NULL);

		if (node_kinds[i].type == CU_GRAPH_NODE_TYPE_KERNEL)
			EXPECT_UPDATE_FAILS(executables[i], graph, UNSUPPORTED_FUNCTION_CHANGE,
					    node, NULL);
		else
			EXPECT_UPDATE_FAILS(executables[i], graph, PARAMETERS_CHANGED, node, NULL);
	}
}

/* A root fans out to half of the nodes, which one node joins. The rest are a chain after it. */
static CUgraph wide_and_deep(size_t count, CUgraphNode *scratch)
{
	CUgraph graph = new_graph();
	CUgraphNode node = empty_node(graph, NULL);

	for (size_t i = 0; i < count / 2; i++)
		scratch[i] = empty_node(graph, node);
	MUST(cuGraphAddEmptyNode(&node, graph, scratch, count / 2));
	for (size_t i = count / 2 + 2; i < count; i++)
		node = i % 100 ? empty_node(graph, node) :
				 node_kinds[i / 100 % ARRAY_SIZE(node_kinds)].add(graph, node);
	return graph;
}

/* Returns the CPU time to build, instantiate, update, launch and destroy a graph. */
static clock_t cost_of_graph(size_t count)
{
	CUgraphNode *nodes = (CUgraphNode *)map(NULL, count * sizeof(CUgraphNode));
	clock_t start = clock();
	CUgraphExec executable = instantiate(wide_and_deep(count, nodes));
	CUgraph graph = wide_and_deep(count, nodes);

	MUST(cuGraphGetNodes(graph, nodes, &count));
	MUST(update(executable, graph));
	MUST(replay(executable));
	MUST(cuGraphDestroy(graph));
	MUST(cuGraphExecDestroy(executable));
	return clock() - start;
}

/* Twenty times the nodes: a quadratic step costs 400 times as much. */
TEST_F(gpu, a_graphs_cost_is_near_linear)
{
	clock_t small = cost_of_graph(5000);

	EXPECT_GT(70 * small, cost_of_graph(100000));
}
