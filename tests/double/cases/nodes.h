/* SPDX-License-Identifier: GPL-2.0 */
/* What copy and memset nodes hold, and child, event and allocation nodes. */

static CUgraphNodeType type_of(CUgraphNode node)
{
	CUgraphNodeType type;

	MUST(cuGraphNodeGetType(node, &type));
	return type;
}

TEST_F(gpu, a_3d_copy_node_runs_and_returns_its_parameters)
{
	CUDA_MEMCPY3D box = { .WidthInBytes = 2, .Height = 2, .Depth = 2 }, got;
	CUgraph graph = new_graph();
	CUgraphNode node = download_node(graph, NULL);

	box.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
	box.srcDevice = (uintptr_t)pinned;
	box.srcXInBytes = box.srcY = box.srcZ = 1;
	box.srcPitch = 4;
	box.srcHeight = 3;
	box.dstMemoryType = CU_MEMORYTYPE_DEVICE;
	box.dstDevice = device;
	box.dstPitch = 3;
	box.dstHeight = 2;
	MUST(cuGraphMemcpyNodeSetParams(node, &box));
	MUST(cuGraphMemcpyNodeGetParams(node, &got));
	EXPECT_TRUE(got.srcMemoryType == CU_MEMORYTYPE_UNIFIED && got.srcDevice == box.srcDevice &&
		    !got.srcHost);
	EXPECT_TRUE(got.srcXInBytes == 1 && got.srcY == 1 && got.srcZ == 1 && got.Depth == 2);
	MUST(cuGraphMemcpyNodeSetParams(node, &got));

	got.srcHeight = 2;
	EXPECT_INVALID(cuGraphMemcpyNodeSetParams(node, &got));
	box.dstPitch = SIZE / 2;
	EXPECT_INVALID(cuMemcpy3DAsync(&box, stream));
	EXPECT_INVALID(cuGraphMemcpyNodeGetParams(memset_node(new_graph(), NULL), &got));

	for (char i = 0; i < 36; i++)
		pinned[(int)i] = i;
	device_fill(0);
	MUST(replay(instantiate(graph)));
	EXPECT_EQ(0,
		  memcmp(downloaded(), (char[]){ 17, 18, 0, 21, 22, 0, 29, 30, 0, 33, 34, 0 }, 12));
}

TEST_F(gpu, a_captured_copy_names_its_operands_as_the_call_did)
{
	CUDA_MEMCPY3D got;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuMemcpyHtoDAsync(device, pinned, 5, stream));
	MUST(cuGraphMemcpyNodeGetParams(captured_node(), &got));
	EXPECT_TRUE(got.srcMemoryType == CU_MEMORYTYPE_HOST && got.srcHost == pinned &&
		    !got.srcDevice);
	EXPECT_TRUE(got.dstDevice == device && got.WidthInBytes == 5 && got.Height == 1);
}

TEST_F(gpu, a_2d_memset_node_runs_and_returns_its_parameters)
{
	CUDA_MEMSET_NODE_PARAMS rows = { device, 6, 0x0201, 2, 2, 2 }, got;
	CUgraph graph = new_graph();
	CUgraphNode node = memset_node(graph, NULL);

	MUST(cuGraphMemsetNodeSetParams(node, &rows));
	MUST(cuGraphMemsetNodeGetParams(node, &got));
	EXPECT_EQ(0, memcmp(&rows, &got, sizeof(got)));
	rows.pitch = 2;
	EXPECT_INVALID(cuGraphMemsetNodeSetParams(node, &rows));
	rows.pitch = SIZE;
	EXPECT_INVALID(cuGraphMemsetNodeSetParams(node, &rows));

	device_fill(0);
	MUST(replay(instantiate(graph)));
	EXPECT_EQ(0, memcmp(downloaded(), (char[]){ 1, 2, 1, 2, 0, 0, 1, 2, 1, 2, 0, 0, 0 }, 13));
}

TEST_F(gpu, a_child_graph_is_cloned_and_owned_by_its_node)
{
	CUgraph graph = new_graph(), child = new_graph(), borrowed, clone;
	CUgraphNode inner = add_node(child, NULL), node;

	MUST(cuGraphAddChildGraphNode(&node, graph, NULL, 0, child));
	download_node(graph, node);
	MUST(cuGraphChildGraphNodeGetGraph(node, &borrowed));
	EXPECT_TRUE(borrowed != child && type_of(node) == CU_GRAPH_NODE_TYPE_GRAPH);
	EXPECT_INVALID(cuGraphChildGraphNodeGetGraph(inner, &clone));
	EXPECT_INVALID(cuGraphDestroy(borrowed));
	add_node(borrowed, NULL);
	MUST(cuGraphDestroy(child));

	MUST(cuGraphClone(&clone, graph));
	MUST(cuGraphDestroy(graph));
	EXPECT_INVALID(cuGraphGetNodes(borrowed, NULL, &(size_t){ 0 }));
	device_fill(1);
	MUST(replay(instantiate(clone)));
	EXPECT_TRUE(all(pinned, 3, SIZE));
}

TEST_F(gpu, event_nodes_order_work_outside_their_graph)
{
	CUevent event = record(stream);
	CUstream other = new_stream(CU_STREAM_NON_BLOCKING);
	CUgraph writer = new_graph(), reader = new_graph();
	CUgraphNode node = add_node(writer, NULL);

	MUST(cuGraphAddEventRecordNode(&node, writer, &(CUgraphNode){ node }, 1, event));
	MUST(cuGraphAddEventWaitNode(&node, reader, NULL, 0, event));
	download_node(reader, node);
	EXPECT_INVALID(cuGraphAddEventWaitNode(&node, reader, NULL, 0, NULL));
	device_fill(1);
	MUST(cuGraphLaunch(instantiate(writer), other));
	MUST(replay(instantiate(reader)));
	EXPECT_TRUE(all(pinned, 2, SIZE));

	EXPECT_INVALID(cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_EXTERNAL));
	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_EXTERNAL));
	node = captured_node();
	EXPECT_EQ(CU_GRAPH_NODE_TYPE_EVENT_RECORD, type_of(node));
	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuStreamWaitEvent(stream, event, CU_EVENT_WAIT_EXTERNAL));
	node = captured_node();
	EXPECT_EQ(CU_GRAPH_NODE_TYPE_WAIT_EVENT, type_of(node));
}

TEST_F(gpu, a_graph_that_allocates_is_neither_cloned_nor_a_child)
{
	CUDA_MEM_ALLOC_NODE_PARAMS params = {
		.poolProps = { .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
			       .location.type = CU_MEM_LOCATION_TYPE_DEVICE },
		.bytesize = SIZE
	};
	CUgraph graph = new_graph(), clone;
	CUgraphNode made, freed;

	MUST(cuGraphAddMemAllocNode(&made, graph, NULL, 0, &params));
	EXPECT_INVALID(cuGraphAddMemFreeNode(&freed, graph, &made, 1, device));
	MUST(cuGraphAddMemFreeNode(&freed, graph, &made, 1, params.dptr));
	EXPECT_EQ(CU_GRAPH_NODE_TYPE_MEM_ALLOC, type_of(made));
	EXPECT_EQ(CU_GRAPH_NODE_TYPE_MEM_FREE, type_of(freed));
	EXPECT_ERROR(NOT_SUPPORTED, cuGraphClone(&clone, graph));
	EXPECT_ERROR(NOT_SUPPORTED, cuGraphAddChildGraphNode(&made, new_graph(), NULL, 0, graph));
}
