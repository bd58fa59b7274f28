/* SPDX-License-Identifier: GPL-2.0 */
/* Edges, their data, and clones. */

static CUresult add_edge(CUgraph graph, CUgraphNode from, CUgraphNode to, CUgraphEdgeData data)
{
	return cuGraphAddDependencies_v2(graph, &from, &to, &data, 1);
}

TEST_F(gpu, a_programmatic_launch_is_an_edge_that_the_old_query_cannot_show)
{
	CUresult (*old_query)(CUgraph, CUgraphNode *, CUgraphNode *, size_t *) =
		look_up("cuGraphGetEdges", 10000, 0, 0);
	const CUlaunchAttributeValue early = { .programmaticStreamSerializationAllowed = 1 };
	CUgraphNode from[3], to[3], in_clone;
	CUgraphEdgeData data[3];
	CUgraphNodeType type;
	CUgraph graph, clone;
	size_t count = 3;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuMemsetD8Async(device, 0, SIZE, stream));
	MUST(launch_with(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, early));
	MUST(launch_with(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, early));
	MUST(cuStreamEndCapture(stream, &graph));
	MUST(cuGraphClone(&clone, graph));

	EXPECT_ERROR(LOSSY_QUERY, old_query(clone, from, to, &count));
	EXPECT_ERROR(LOSSY_QUERY, cuGraphGetEdges_v2(clone, from, to, NULL, &count));
	EXPECT_INVALID(cuGraphGetEdges_v2(clone, NULL, NULL, data, &count));
	MUST(cuGraphGetEdges_v2(clone, from, to, data, &count));
	ASSERT_EQ(2, count);
	EXPECT_TRUE(!from[2] && !to[2]);
	for (size_t i = 0; i < count; i++) {
		MUST(cuGraphNodeGetType(from[i], &type));
		EXPECT_EQ(type == CU_GRAPH_NODE_TYPE_KERNEL, data[i].type);
		EXPECT_EQ(type == CU_GRAPH_NODE_TYPE_KERNEL, data[i].from_port);
	}
	EXPECT_INVALID(cuGraphNodeFindInClone(&in_clone, from[0], clone));
}

TEST_F(gpu, an_edge_is_checked)
{
	CUgraph graph = new_graph();
	CUgraphNode first = add_node(graph, NULL), second = add_node(graph, NULL);
	CUgraphNode empty = empty_node(graph, NULL);
	const CUgraphEdgeData plain = {}, early = { 1, 0, 1 };
	CUgraphExec executable;

	EXPECT_INVALID(add_edge(graph, first, first, plain));
	EXPECT_INVALID(add_edge(new_graph(), first, second, plain));
	EXPECT_INVALID(add_edge(graph, first, empty, early));
	EXPECT_INVALID(add_edge(graph, empty, first, early));
	EXPECT_INVALID(add_edge(graph, first, second, (CUgraphEdgeData){ 1, 0, 0 }));
	EXPECT_INVALID(add_edge(graph, first, second, (CUgraphEdgeData){ 0, 0, 1 }));
	EXPECT_INVALID(add_edge(graph, first, second, (CUgraphEdgeData){ 1, 1, 1 }));
	MUST(add_edge(graph, first, second, early));
	EXPECT_INVALID(add_edge(graph, first, second, plain));
	MUST(add_edge(graph, second, first, plain));
	EXPECT_INVALID(cuGraphInstantiateWithFlags(&executable, graph, 0));
}

TEST_F(gpu, a_later_edge_orders_nodes_and_leaves_a_clone_alone)
{
	CUgraph graph = new_graph(), clone;
	CUgraphNode first = add_node(graph, NULL), second = download_node(graph, NULL), found;
	size_t count = 1;

	MUST(cuGraphClone(&clone, graph));
	MUST(add_edge(graph, first, second, (CUgraphEdgeData){}));
	MUST(cuGraphNodeGetDependencies_v2(second, &found, NULL, &count));
	EXPECT_EQ(first, found);
	MUST(cuGraphNodeFindInClone(&found, second, clone));
	MUST(cuGraphNodeGetDependencies_v2(found, NULL, NULL, &count));
	EXPECT_EQ(0, count);

	device_fill(1);
	MUST(replay(instantiate(graph)));
	EXPECT_TRUE(all(pinned, 2, SIZE));
	device_fill(1);
	MUST(replay(instantiate(clone)));
	EXPECT_TRUE(all(pinned, 1, SIZE));
}

TEST_F(gpu, an_update_cannot_change_an_edges_data)
{
	CUgraph graphs[] = { new_graph(), new_graph() };
	CUgraphExecUpdateResultInfo info;

	for (unsigned char i = 0; i < 2; i++) {
		CUgraphNode first = add_node(graphs[i], NULL), second = add_node(graphs[i], NULL);

		MUST(add_edge(graphs[i], first, second, (CUgraphEdgeData){ i, 0, i }));
	}
	EXPECT_ERROR(GRAPH_EXEC_UPDATE_FAILURE,
		     cuGraphExecUpdate(instantiate(graphs[0]), graphs[1], &info));
}
