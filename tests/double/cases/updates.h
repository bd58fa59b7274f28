/* SPDX-License-Identifier: GPL-2.0 */
/* Updating an executable graph. */

/* What the last update() said. */
static CUgraphExecUpdateResultInfo said;

static CUresult update(CUgraphExec executable, CUgraph graph)
{
	memset(&said, 1, sizeof(said));
	return cuGraphExecUpdate(executable, graph, &said);
}

#define NOT_UPDATED(executable, graph, why, node, from)                      \
	do {                                                                 \
		GIVES(GRAPH_EXEC_UPDATE_FAILURE, update(executable, graph)); \
		EXPECT_EQ(CU_GRAPH_EXEC_UPDATE_ERROR_##why, said.result);    \
		EXPECT_EQ(node, said.errorNode);                             \
		EXPECT_EQ(from, said.errorFromNode);                         \
	} while (0)

/* One node of each type, on @device and @pinned as they are now. Gives the last. */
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

/* The old memory stays as it is. */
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
	EXPECT_TRUE(!said.result && !said.errorNode && !said.errorFromNode);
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

TEST_F(gpu, an_update_mends_nodes_that_a_remap_broke)
{
	CUgraphExec executable;

	device = straddle();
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
	NOT_UPDATED(executable, graph, NODE_TYPE_CHANGED, last, NULL);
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
	REFUSED(cuGraphExecUpdate(executable, graph, NULL));
	REFUSED(update(NULL, graph));
	REFUSED(update(executable, NULL));
	EXPECT_TRUE(said.result == CU_GRAPH_EXEC_UPDATE_ERROR && !said.errorNode);
	REFUSED(cuGraphInstantiateWithFlags(&executable, NULL, 0));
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
	NOT_UPDATED(executable, graph, TOPOLOGY_CHANGED, NULL, NULL);
	NOT_UPDATED(executable, new_graph(), TOPOLOGY_CHANGED, NULL, NULL);
	NOT_UPDATED(executable, join("0", nodes), TOPOLOGY_CHANGED, nodes[3], NULL);
	NOT_UPDATED(executable, join("012", nodes), TOPOLOGY_CHANGED, nodes[3], NULL);
	NOT_UPDATED(executable, join("02", nodes), TOPOLOGY_CHANGED, nodes[3], nodes[2]);
	NOT_UPDATED(executable, join("10", nodes), TOPOLOGY_CHANGED, nodes[3], nodes[1]);
}

TEST_F(gpu, an_update_needs_the_same_node_types)
{
	for (size_t old = 0; old < ARRAY_SIZE(node_kinds); old++) {
		CUgraphExec executable = of_one(node_kinds[old].add);

		for (size_t new = 0; new < ARRAY_SIZE(node_kinds); new ++) {
			CUgraph graph = new_graph();
			CUgraphNode node = node_kinds[new].add(graph, NULL);

			if (new != old)
				NOT_UPDATED(executable, graph, NODE_TYPE_CHANGED, node, NULL);
			else
				EXPECT_EQ(CUDA_SUCCESS, update(executable, graph));
		}
	}
}

static CUgraph of_copy(CUDA_MEMCPY3D copy, CUgraphNode *node)
{
	CUgraph graph = new_graph();

	MUST(cuGraphAddMemcpyNode(node, graph, NULL, 0, &copy, context));
	return graph;
}

TEST_F(gpu, an_update_keeps_a_copys_kinds_of_memory)
{
	CUgraphExec executable = of_one(download_node);
	CUDA_MEMCPY3D copy = download();
	CUgraphNode node;

	copy.WidthInBytes = 1;
	EXPECT_EQ(CUDA_SUCCESS, update(executable, of_copy(copy, &node)));
	copy.dstHost = map(NULL, SIZE);
	NOT_UPDATED(executable, of_copy(copy, &node), PARAMETERS_CHANGED, node, NULL);
	executable = instantiate(of_copy(copy, &node));
	NOT_UPDATED(executable, of_copy(download(), &node), PARAMETERS_CHANGED, node, NULL);

	/* The same memory under another name, and then other memory under the same name. */
	copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
	NOT_UPDATED(executable, of_copy(copy, &node), PARAMETERS_CHANGED, node, NULL);
	executable = instantiate(of_copy(copy, &node));
	copy.srcDevice = (uintptr_t)pinned;
	NOT_UPDATED(executable, of_copy(copy, &node), PARAMETERS_CHANGED, node, NULL);
}

static CUgraph of_memset(size_t offset, unsigned int element, size_t width, CUgraphNode *node)
{
	CUDA_MEMSET_NODE_PARAMS params = { device + offset, 0, 1, element, width, 1 };
	CUgraph graph = new_graph();

	MUST(cuGraphAddMemsetNode(node, graph, NULL, 0, &params, context));
	return graph;
}

TEST_F(gpu, an_update_keeps_a_memsets_shape)
{
	CUgraphNode node;
	CUgraphExec executable = instantiate(of_memset(0, 1, 8, &node));

	EXPECT_EQ(CUDA_SUCCESS, update(executable, of_memset(16, 1, 8, &node)));
	NOT_UPDATED(executable, of_memset(0, 1, 4, &node), PARAMETERS_CHANGED, node, NULL);
	NOT_UPDATED(executable, of_memset(0, 2, 4, &node), PARAMETERS_CHANGED, node, NULL);
}

TEST(an_update_keeps_each_node_on_its_device)
{
	CUgraphExec executables[3];

	open_gpu_with("devices=2");
	move_to_new_memory();
	for (size_t i = 0; i < ARRAY_SIZE(executables); i++)
		executables[i] = of_one(node_kinds[i].add);
	MUST(cuDevicePrimaryCtxRetain(&context, 1));
	MUST(cuCtxSetCurrent(context));
	MUST(cuModuleLoadData(&module, strict_kernels_image));
	move_to_new_memory();

	for (size_t i = 0; i < ARRAY_SIZE(executables); i++) {
		CUgraph graph = new_graph();
		CUgraphNode node = node_kinds[i].add(graph, NULL);

		if (node_kinds[i].type == CU_GRAPH_NODE_TYPE_KERNEL)
			NOT_UPDATED(executables[i], graph, UNSUPPORTED_FUNCTION_CHANGE, node, NULL);
		else
			NOT_UPDATED(executables[i], graph, PARAMETERS_CHANGED, node, NULL);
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

/* The processor time of a graph's whole life. */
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
