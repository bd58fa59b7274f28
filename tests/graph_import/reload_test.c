// SPDX-License-Identifier: GPL-2.0
/* Files of imported graphs. */
#include "../lib/fixture.h"
#include "built.h"
#include "client.h"

#define WITH_TEST GMM_OPTS(gmm_graph_save_opts, .flags = GMM_GRAPH_SAVE_TEST)
#define NO_BINDINGS (&(struct gmm_list){})

CLIENT_FIXTURE(reload)

static const unsigned int batches[] = { 1, 8, 32 };
static const char *const batch_names[] = { "1", "8", "32" };

/* Also gives the checkpoint "model", with an input of pattern 10 + i for graph i. */
static void save_steps(struct client *c, struct step steps[3])
{
	struct gmm_tensor model[4] = { [3] = c->w };
	struct gmm_graph *graphs[3];

	for (size_t i = 0; i < 3; i++) {
		steps[i] = capture_step(c, batches[i]);
		graphs[i] = steps[i].graph;
		model[i] = patterned(&c->rig, steps[i].bytes, GMM_HOST, 10 + i);
	}
	must(gmm_graph_launch(graphs[0], c->rig.stream));
	must(gmm_graphs_save(&(struct gmm_graphs){ 3, graphs, batch_names }, scratch("graphs"),
			     WITH_TEST));
	must(gmm_save(c->rig.gmm, scratch("model"),
		      &(struct gmm_list){ 4, model, NAMES("x.1", "x.8", "x.32", "w") }, NULL));
}

/* The client's memory and its graphs go, and so its arena. */
static void start_afresh(struct client *c)
{
	rig_close(&c->rig);
	rig_open(&c->rig, GMM_OPTS(gmm_opts, .device = "cuda"));
}

static int load_with(struct client *c, const char *weights, uint32_t flags, struct gmm_graphs **out)
{
	struct gmm_checkpoint *checkpoint = NULL;
	int ret;

	if (weights)
		must(gmm_checkpoint_open(scratch(weights), &checkpoint));
	ret = gmm_graphs_load(c->rig.gmm, scratch("graphs"),
			      GMM_OPTS(gmm_graph_load_opts, .flags = flags, .weights = checkpoint),
			      out);
	gmm_checkpoint_close(checkpoint);
	return ret;
}

static int load_elsewhere(const char *setting)
{
	return run_loader(setting, scratch("graphs"), scratch("model"), scratch("results"));
}

static struct gmm_tensor slot_of(struct gmm_graph *graph, size_t index)
{
	struct gmm_binding binding = { .size = sizeof(binding) };

	must(gmm_graph_binding(graph, index, &binding));
	return binding.slot;
}

TEST_F(reload, three_batch_sizes_give_the_same_results_in_another_process)
{
	struct gmm_list *results;
	struct step steps[3];

	save_steps(CLIENT, steps);
	ASSERT_EQ(0, load_elsewhere(NULL));
	OK(gmm_load(GMM, scratch("results"), NULL, &results));
	for (size_t i = 3; i--;) {
		const struct gmm_tensor x = patterned(RIG, steps[i].bytes, GMM_HOST, 10 + i);

		EXPECT_TRUE(is_result(RIG, gmm_list_find(results, batch_names[i]), 10 + i, 3 - i));
		/* Recording the test has left the state as it was. */
		OK(gmm_graph_bind(steps[i].graph, LIST(NAMES("x"), x), NULL));
		OK(gmm_graph_launch(steps[i].graph, STREAM));
		EXPECT_TRUE(is_result(RIG, &steps[i].tensors[Y], 10 + i, 3 - i));
	}
	gmm_list_release(results);
}

TEST_F(reload, the_file_has_each_image_once_and_neither_weights_nor_scratch)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	struct gmm_checkpoint *file;
	size_t images = 0, kept = 0;
	struct step steps[3];

	save_steps(CLIENT, steps);
	OK(gmm_checkpoint_open(scratch("graphs"), &file));
	for (size_t i = 0; !gmm_checkpoint_entry(file, i, &entry); i++) {
		images += !strncmp(entry.name, "image.", 6);
		kept += strncmp(entry.name, "memory.", 7) ? 0 : entry.bytes;
	}
	gmm_checkpoint_close(file);
	EXPECT_EQ(1, images);
	EXPECT_EQ(ROW + sizeof(CUdeviceptr) + sizeof(uint32_t), kept);
}

TEST_F(reload, weights_and_inputs_must_be_bound_also_after_the_test)
{
	struct gmm_tensor w, x, y, weights;
	struct gmm_graphs *graphs;
	struct step steps[3];
	uint32_t got[WIDTH];

	save_steps(CLIENT, steps);
	start_afresh(CLIENT);
	FAILS(EINVAL, "needs the weights", load_with(CLIENT, NULL, GMM_GRAPH_LOAD_TEST, &graphs));
	OK(load_with(CLIENT, "model", GMM_GRAPH_LOAD_TEST, &graphs));
	FAILS(ESTALE, "binding \"x\" is not bound; call",
	      gmm_graph_launch(graphs->graphs[0], STREAM));
	gmm_graphs_release(graphs);

	OK(load_with(CLIENT, NULL, 0, &graphs));
	FAILS(ESTALE, "\"w\" is not bound", gmm_graph_launch(graphs->graphs[0], STREAM));
	w = slot_of(graphs->graphs[0], W);
	y = slot_of(graphs->graphs[0], Y);
	EXPECT_EQ(w.id, slot_of(graphs->graphs[2], W).id);
	download(RIG, &y, got);
	EXPECT_EQ(0, memcmp(got, (uint32_t[WIDTH]){}, sizeof(got)));

	weights = patterned(RIG, ROW, GMM_HOST, WEIGHT_PATTERN);
	x = patterned(RIG, ROW, GMM_DEVICE, 4);
	OK(gmm_copy(STREAM, &w, &weights));
	OK(gmm_graph_bind(graphs->graphs[0], LIST(NAMES("w", "x"), w, x), NULL));
	OK(gmm_graph_launch(graphs->graphs[0], STREAM));
	EXPECT_TRUE(is_result(RIG, &y, 4, 1));
}

TEST_F(reload, a_loaded_graph_can_be_saved_again)
{
	struct gmm_graphs *graphs;
	struct step steps[3];

	save_steps(CLIENT, steps);
	start_afresh(CLIENT);
	OK(load_with(CLIENT, "model", 0, &graphs));
	for (size_t i = 0; i < 3; i++) {
		struct gmm_tensor x = slot_of(graphs->graphs[i], X);

		pattern_set(address(RIG, x.id), batches[i] * ROW, 5);
		OK(gmm_graph_bind(graphs->graphs[i], LIST(NAMES("x"), x), NULL));
	}
	OK(gmm_graphs_save(graphs, scratch("graphs"), WITH_TEST));
	EXPECT_EQ(0, load_elsewhere(NULL));
}

TEST_F(reload, other_weights_fail_the_test)
{
	struct gmm_graphs *graphs;
	struct step steps[3];

	save_steps(CLIENT, steps);
	OK(gmm_save(GMM, scratch("other"), LIST(NAMES("w"), patterned(RIG, ROW, GMM_HOST, 99)),
		    NULL));
	start_afresh(CLIENT);
	FAILS(EILSEQ, "graph \"1\": it fails its test: output \"y\"",
	      load_with(CLIENT, "other", GMM_GRAPH_LOAD_TEST, &graphs));
	OK(load_with(CLIENT, "model", GMM_GRAPH_LOAD_TEST, &graphs));
}

TEST_F(reload, a_refused_base_has_its_own_error)
{
	struct gmm_graphs *graphs;
	struct step steps[3];

	save_steps(CLIENT, steps);
	FAILS(EADDRNOTAVAIL, "capture its graphs again", load_with(CLIENT, "model", 0, &graphs));
	if (on_double())
		EXPECT_EQ(EADDRNOTAVAIL, load_elsewhere("no_fixed_address"));
}

TEST_F(reload, so_has_another_gpu_model_or_driver)
{
	struct gmm_graphs *graphs;
	struct step steps[3];
	struct gmm *host;

	save_steps(CLIENT, steps);
	OK(gmm_open(GMM_OPTS(gmm_opts, .device = "host"), &host));
	FAILS(EXDEV, "on the host",
	      gmm_graphs_load(host, scratch("graphs"),
			      GMM_OPTS(gmm_graph_load_opts, .flags = GMM_GRAPH_LOAD_ANY_DEVICE),
			      &graphs));
	gmm_close(host);
	if (!on_double())
		SKIP(return, "only the double can be another GPU");
	EXPECT_EQ(EXDEV, load_elsewhere("model=Other"));
	EXPECT_EQ(EXDEV, load_elsewhere("driver=12080"));
}

TEST_F(reload, edge_data_attributes_and_both_forms_of_arguments_come_back)
{
	CUgraphNode from[8], to[8];
	CUDA_KERNEL_NODE_PARAMS params;
	CUkernelNodeAttrValue priority;
	struct gmm_graphs *graphs;
	CUgraphEdgeData data[8];
	size_t count = 8, found = 0;
	struct step steps[3];

	save_steps(CLIENT, steps);
	start_afresh(CLIENT);
	OK(load_with(CLIENT, "model", GMM_GRAPH_LOAD_TEST, &graphs));
	CU(cuGraphGetEdges_v2(built_graph(graphs->graphs[0]), from, to, data, &count));
	ASSERT_EQ(5, count);
	for (size_t i = 0; i < count; i++) {
		if (!data[i].type)
			continue;
		found++;
		EXPECT_EQ(CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, data[i].from_port);
		CU(cuGraphKernelNodeGetAttribute(from[i], CU_LAUNCH_ATTRIBUTE_PRIORITY, &priority));
		EXPECT_EQ(PRIORITY, priority.priority);
		CU(cuGraphKernelNodeGetParams(from[i], &params));
		EXPECT_EQ(SHARED_BYTES, params.sharedMemBytes);
		/* A driver may give the arguments back in either form. */
		EXPECT_TRUE(params.kernelParams || !on_double());
		CU(cuGraphKernelNodeGetParams(to[i], &params));
		EXPECT_TRUE(params.extra || !on_double());
	}
	EXPECT_EQ(CLIENT->programmatic, found);
}

#define CHAIN 6

/* Bit i says whether the edge into kernel i is programmatic. Each has its index as its grid. */
static unsigned int programmatic_edges(CUgraph graph)
{
	CUgraphNode from[CHAIN], to[CHAIN];
	CUDA_KERNEL_NODE_PARAMS ends[2];
	CUgraphEdgeData data[CHAIN];
	unsigned int found = 0;
	size_t count = CHAIN;

	CU(cuGraphGetEdges_v2(graph, from, to, data, &count));
	for (size_t i = 0; i < count; i++) {
		CU(cuGraphKernelNodeGetParams(from[i], &ends[0]));
		CU(cuGraphKernelNodeGetParams(to[i], &ends[1]));
		if (count != CHAIN - 1 || ends[1].gridDimX != ends[0].gridDimX + 1 ||
		    data[i].from_port != data[i].type)
			errx(1, "the graph is no longer that chain");
		found |= data[i].type << (ends[1].gridDimX - 1);
	}
	return found;
}

static CUgraph capture_chain(struct client *c, unsigned int programmatic)
{
	CUdeviceptr steps = pointer(c, c->steps);

	begin_capture(c);
	for (unsigned int i = 0; i < CHAIN; i++) {
		CUlaunchAttribute early = { CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
					    .value.programmaticStreamSerializationAllowed = 1 };
		const CUlaunchConfig config = {
			i + 1, 1, 1, 1, 1, 1, 0, c->stream, &early, programmatic >> i & 1
		};

		CU(cuLaunchKernelEx(&config, c->count, (void *[]){ &steps, &(uint64_t){ 0 } },
				    NULL));
	}
	return end_capture(c);
}

/* An ordinary edge that came back programmatic would let its kernel start too early. */
TEST_F(reload, each_edge_of_a_loaded_graph_has_its_own_data)
{
	static const unsigned int patterns[] = { 0x02, 0x3c, 0x2a };
	struct gmm_graph *imported[ARRAY_SIZE(patterns)];
	struct gmm_graphs *graphs;

	if (!CLIENT->programmatic)
		SKIP(return, "programmatic edges need sm_90");
	for (size_t i = 0; i < ARRAY_SIZE(patterns); i++) {
		CUgraph graph = capture_chain(CLIENT, patterns[i]);

		ASSERT_EQ(patterns[i], programmatic_edges(graph));
		OK(gmm_graph_import(GMM, graph, NO_BINDINGS, NULL, &imported[i]));
		CU(cuGraphDestroy(graph));
	}
	OK(gmm_graphs_save(&(struct gmm_graphs){ 3, imported, batch_names }, scratch("graphs"),
			   NULL));
	start_afresh(CLIENT);
	OK(load_with(CLIENT, NULL, 0, &graphs));
	for (size_t i = 0; i < ARRAY_SIZE(patterns); i++)
		EXPECT_EQ(patterns[i], programmatic_edges(built_graph(graphs->graphs[i])));
}

TEST_F(reload, child_graphs_and_pitched_copies_come_back)
{
	struct gmm_tensor in = in_arena(CLIENT, 4 * ROW, "in", 0),
			  out = in_arena(CLIENT, ROW, "out", 0);
	CUDA_MEMCPY3D copy = { .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
			       .srcDevice = pointer(CLIENT, in),
			       .srcPitch = ROW,
			       .srcHeight = 4,
			       .srcXInBytes = 8,
			       .srcY = 1,
			       .dstMemoryType = CU_MEMORYTYPE_DEVICE,
			       .dstDevice = pointer(CLIENT, out),
			       .dstPitch = 4,
			       .dstHeight = 3,
			       .WidthInBytes = 4,
			       .Height = 3,
			       .Depth = 1 };
	uint32_t bytes[4 * WIDTH];
	CUgraphNode child, last;
	struct gmm_graph *graph;
	CUgraph inner, outer;

	pattern_set(bytes, sizeof(bytes), 6);
	upload(RIG, &in, bytes);
	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, in) + ROW + 8, 0);
	queue_count(CLIENT, pointer(CLIENT, in) + ROW + 8, 0);
	inner = end_capture(CLIENT);
	CU(cuGraphCreate(&outer, 0));
	CU(cuGraphAddChildGraphNode(&child, outer, NULL, 0, inner));
	CU(cuGraphAddMemcpyNode(&last, outer, &child, 1, &copy, CLIENT->context));
	OK(gmm_graph_import(GMM, outer, LIST(NAMES("out"), out), NULL, &graph));
	CU(cuGraphDestroy(outer));
	CU(cuGraphDestroy(inner));
	OK(gmm_graph_save(graph, scratch("graphs"), NULL));

	start_afresh(CLIENT);
	FAILS(ENOENT, "has no test",
	      gmm_graph_load(GMM, scratch("graphs"),
			     GMM_OPTS(gmm_graph_load_opts, .flags = GMM_GRAPH_LOAD_TEST), &graph));
	OK(gmm_graph_load(GMM, scratch("graphs"), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	out = slot_of(graph, 0);
	download(RIG, &out, bytes);
	EXPECT_EQ(pattern_word(6, WIDTH + 2) + 2, bytes[0]);
	EXPECT_EQ(pattern_word(6, 3 * WIDTH + 2), bytes[2]);
}

/* Ends the capture. A save that fails leaves no file. */
static int try_to_save(struct client *c, const struct gmm_list *bindings,
		       const struct gmm_import_opts *opts)
{
	struct gmm_graph *graph;
	int ret;

	must(import(c, bindings, opts, &graph));
	ret = gmm_graph_save(graph, scratch("refused"), NULL);
	return ret && !access(scratch("refused"), F_OK) ? 1 : ret;
}

TEST_F(reload, a_pointer_outside_the_arena_stops_the_save)
{
	struct gmm_tensor pooled = words(RIG, ROW, GMM_DEVICE), host = words(RIG, ROW, GMM_HOST);
	const struct gmm_site site = { "import_count", 8 };
	CUdeviceptr steps = pointer(CLIENT, CLIENT->steps), theirs;

	CU(cuMemAlloc(&theirs, ROW));
	begin_capture(CLIENT);
	queue_count(CLIENT, steps, 0);
	queue_count(CLIENT, steps, theirs);
	FAILS(EXDEV, "node 1 (kernel \"import_count\"): the argument at offset 8",
	      try_to_save(CLIENT, NO_BINDINGS, NULL));
	EXPECT_MESSAGE("outside the arena");

	begin_capture(CLIENT);
	queue_count(CLIENT, steps, 0);
	CU(cuMemsetD32Async(pointer(CLIENT, pooled), 0, WIDTH, CLIENT->stream));
	FAILS(EXDEV, "node 1 (a memset): its destination",
	      try_to_save(CLIENT, LIST(NAMES("t"), pooled), NULL));

	begin_capture(CLIENT);
	queue_count(CLIENT, steps, pointer(CLIENT, host));
	FAILS(EXDEV, "points at host memory", try_to_save(CLIENT, LIST(NAMES("t"), host), NULL));

	begin_capture(CLIENT);
	queue_count(CLIENT, steps, 0);
	FAILS(EXDEV, "binding \"t\" is outside",
	      try_to_save(CLIENT, LIST(NAMES("t"), pooled), NULL));

	begin_capture(CLIENT);
	queue_count(CLIENT, steps, theirs);
	OK(try_to_save(CLIENT, NO_BINDINGS,
		       GMM_OPTS(gmm_import_opts, .ignored = &site, .nr_ignored = 1)));
	CU(cuMemFree(theirs));
}

TEST_F(reload, so_does_a_pointer_in_a_struct_or_in_an_access_window)
{
	CUkernelNodeAttrValue window = { .accessPolicyWindow = { .num_bytes = ROW,
								 .hitRatio = 1 } };
	struct gmm_graph *graph;
	struct step step;
	CUgraph captured;
	CUgraphNode node;

	CLIENT->w = words(RIG, ROW, GMM_DEVICE);
	step = capture_step(CLIENT, 1);
	FAILS(EXDEV, "(kernel \"import_weigh\"): the argument at offset 24",
	      gmm_graph_save(step.graph, scratch("refused"), NULL));

	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), 0);
	captured = end_capture(CLIENT);
	window.accessPolicyWindow.base_ptr = address(RIG, CLIENT->w.id);
	CU(cuGraphGetNodes(captured, &node, &(size_t){ 1 }));
	CU(cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, &window));
	OK(gmm_graph_import(GMM, captured, NO_BINDINGS, NULL, &graph));
	CU(cuGraphDestroy(captured));
	FAILS(EXDEV, "its access policy window", gmm_graph_save(graph, scratch("refused"), NULL));
}

TEST_F(reload, a_host_operand_that_no_binding_covers_stops_the_save)
{
	struct gmm_tensor pinned = words(RIG, 4, GMM_HOST);
	uint32_t local = 1;

	begin_capture(CLIENT);
	CU(cuMemcpyHtoDAsync(pointer(CLIENT, CLIENT->steps), &local, 4, CLIENT->stream));
	FAILS(EXDEV, "node 0 (a copy): its source", try_to_save(CLIENT, NO_BINDINGS, NULL));
	EXPECT_MESSAGE("pageable");

	begin_capture(CLIENT);
	CU(cuMemcpyHtoDAsync(pointer(CLIENT, CLIENT->steps), address(RIG, pinned.id), 4,
			     CLIENT->stream));
	FAILS(EXDEV, "pinned memory that no binding covers",
	      try_to_save(CLIENT, NO_BINDINGS, NULL));
}

static void CUDA_CB do_nothing(void *unused)
{
}

TEST_F(reload, an_unsupported_node_stops_the_save)
{
	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), 0);
	CU(cuLaunchHostFunc(CLIENT->stream, do_nothing, NULL));
	FAILS(EOPNOTSUPP, "node 1 (a host function) cannot be restored",
	      try_to_save(CLIENT, NO_BINDINGS, NULL));
}

TEST_F(reload, an_unknown_image_stops_the_save)
{
	extern const char import_kernels_image[];
	CUjit_option option = CU_JIT_MAX_REGISTERS;
	CUmodule module;

	/* Nobody could load it the same way from its bytes alone. */
	CU(cuModuleLoadDataEx(&module, import_kernels_image, 1, &option, (void *[]){ (void *)64 }));
	CU(cuModuleGetFunction(&CLIENT->count, module, "import_count"));
	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), 0);
	FAILS(ENOENT, "node 0 (kernel \"import_count\"): its image is unknown",
	      try_to_save(CLIENT, NO_BINDINGS, NULL));
	CU(cuModuleUnload(module));
}

TEST_F(reload, a_weight_that_only_one_graph_names_stops_the_save)
{
	struct gmm_graph *graphs[2] = { capture_step(CLIENT, 1).graph };

	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), pointer(CLIENT, CLIENT->w));
	OK(import(CLIENT, NO_BINDINGS, NULL, &graphs[1]));
	FAILS(EINVAL, "points at the weight \"w\" of graph \"1\"",
	      gmm_graphs_save(&(struct gmm_graphs){ 2, graphs, batch_names }, scratch("refused"),
			      NULL));
	FAILS(EINVAL, "no binding has that role",
	      gmm_graphs_save(&(struct gmm_graphs){ 1, graphs + 1, batch_names },
			      scratch("refused"), WITH_TEST));
}

TEST_F(reload, state_that_is_not_in_its_slot_or_memory_that_has_gone_stops_the_save)
{
	struct step step = capture_step(CLIENT, 1);

	OK(gmm_graph_bind(step.graph, LIST(NAMES("steps"), words(RIG, 4, GMM_DEVICE)), NULL));
	FAILS(EINVAL, "state \"steps\" is not bound to its slot",
	      gmm_graph_save(step.graph, scratch("refused"), NULL));
	OK(gmm_free(GMM, CLIENT->table.id));
	FAILS(ESTALE, "(kernel \"import_finish\") points at",
	      gmm_graph_save(step.graph, scratch("refused"), NULL));
}

static int round_trip(struct client *c, CUgraph captured, struct gmm_tensor t)
{
	struct gmm_graph *graph;
	int ret = gmm_graph_import(c->rig.gmm, captured, LIST(NAMES("t"), t),
				   ROLES(GMM_ROLE_OUTPUT), &graph);

	if (ret)
		return ret;
	ret = gmm_graphs_save(&(struct gmm_graphs){ 1, &graph, batch_names }, scratch("again"),
			      NULL);
	gmm_graph_destroy(graph);
	return ret;
}

/* Teardown finds what has leaked. */
TEST_F(reload, each_driver_call_may_fail)
{
	typeof(cuda_double_fail_nth) *fail_nth = driver_symbol("cuda_double_fail_nth");
	typeof(cuda_double_failed) *failed = driver_symbol("cuda_double_failed");
	struct gmm_tensor t = in_arena(CLIENT, ROW, "t", 0);
	unsigned int n, refusals = 0;
	struct gmm_graph *graph = NULL;
	CUgraph captured;

	if (!on_double())
		SKIP(return, "only the double fails on request");
	begin_capture(CLIENT);
	CU(cuMemsetD32Async(pointer(CLIENT, t), 1, WIDTH, CLIENT->stream));
	queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), 0);
	captured = end_capture(CLIENT);
	for (n = 1;; n++) {
		int ret;

		fail_nth(n, CUDA_ERROR_UNKNOWN);
		ret = round_trip(CLIENT, captured, t);
		if (!failed())
			break;
		refusals += !!ret;
	}
	fail_nth(0, 0);
	CU(cuGraphDestroy(captured));

	start_afresh(CLIENT);
	for (n = 1;; n++) {
		int ret;

		fail_nth(n, CUDA_ERROR_UNKNOWN);
		ret = gmm_graph_load(GMM, scratch("again"), NULL, &graph);
		if (!failed())
			break;
		fail_nth(0, 0);
		refusals += !!ret;
		if (!ret)
			gmm_graph_destroy(graph);
	}
	fail_nth(0, 0);
	EXPECT_LT(100, refusals);
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_stream_sync(STREAM));
}

TEST_F(reload, what_lies_between_an_outputs_elements_comes_back)
{
	struct gmm_tensor column = { CLIENT->bias.id, 0, GMM_U32, 1, { WIDTH / 2 }, { 2 } };
	struct gmm_graph *graph;
	uint32_t got[WIDTH];

	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, column), 0);
	OK(import(CLIENT, LIST(NAMES("t"), column), ROLES(GMM_ROLE_OUTPUT), &graph));
	OK(gmm_graph_save(graph, scratch("graphs"), NULL));
	start_afresh(CLIENT);
	OK(gmm_graph_load(GMM, scratch("graphs"), NULL, &graph));
	download(RIG, TENSORS(words_at(slot_of(graph, 0).id, 0, ROW)), got);
	EXPECT_EQ(pattern_word(BIAS_PATTERN, 1), got[1]);
}

TEST_F(reload, a_leftover_word_does_not_tie_a_loaded_graph_to_another_arena)
{
	const uint64_t base = (uint64_t)0x30 << 40;
	const struct gmm_site site = { "import_count", 8 };
	struct gmm_graph *graph;
	struct gmm_arena *other;
	CUdeviceptr steps = pointer(CLIENT, CLIENT->steps);
	uint64_t offset;
	gmm_id id;

	begin_capture(CLIENT);
	queue_count(CLIENT, 0, base);
	queue_count(CLIENT, steps, 0);
	OK(import(CLIENT, NO_BINDINGS, GMM_OPTS(gmm_import_opts, .ignored = &site, .nr_ignored = 1),
		  &graph));
	OK(gmm_graph_save(graph, scratch("graphs"), NULL));
	start_afresh(CLIENT);
	OK(gmm_arena_create(GMM, GMM_OPTS(gmm_arena_opts, .base = base), &other));
	OK(gmm_graph_load(GMM, scratch("graphs"), NULL, &graph));
	OK(gmm_lookup(GMM, (void *)(uintptr_t)steps, &id, &offset));
	OK(gmm_free(GMM, id));
	FAILS(ESTALE, "points at is dead", gmm_graph_check(graph, NULL, NULL));
}

static void queue_with_shared(struct client *c, int bytes)
{
	CU(cuFuncSetAttribute(c->count, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes));
	CU(cuLaunchKernel(c->count, 1, 1, 1, 1, 1, 1, bytes, c->stream,
			  (void *[]){ &(CUdeviceptr){ pointer(c, c->steps) }, &(uint64_t){ 0 } },
			  NULL));
}

TEST_F(reload, each_graph_keeps_the_shared_memory_that_its_launches_were_allowed)
{
	struct gmm_graph *graphs[2];
	struct gmm_graphs *loaded;

	begin_capture(CLIENT);
	queue_with_shared(CLIENT, 1024);
	OK(import(CLIENT, NO_BINDINGS, NULL, &graphs[0]));
	begin_capture(CLIENT);
	queue_with_shared(CLIENT, SHARED_BYTES);
	OK(import(CLIENT, NO_BINDINGS, NULL, &graphs[1]));
	OK(gmm_graphs_save(&(struct gmm_graphs){ 2, graphs, batch_names }, scratch("graphs"),
			   NULL));
	start_afresh(CLIENT);
	OK(load_with(CLIENT, NULL, 0, &loaded));
}

TEST_F(reload, so_does_a_launch_whose_allowance_was_lowered_for_the_next)
{
	struct gmm_graph *graph;

	begin_capture(CLIENT);
	queue_with_shared(CLIENT, SHARED_BYTES);
	queue_with_shared(CLIENT, 1024);
	OK(import(CLIENT, NO_BINDINGS, NULL, &graph));
	OK(gmm_graph_save(graph, scratch("graphs"), NULL));
	start_afresh(CLIENT);
	OK(gmm_graph_load(GMM, scratch("graphs"), NULL, &graph));
}

TEST_F(reload, a_kernels_image_is_found_without_asking_every_library)
{
	extern const char import_kernels_image[];
	struct gmm_graph *graph;
	CUlibrary others[200];
	CUkernel kernel;
	uint64_t calls;

	if (!on_double())
		SKIP(return, "only the double counts calls");
	for (size_t i = 0; i < 200; i++)
		CU(cuLibraryLoadData(&others[i], import_kernels_image, NULL, NULL, 0, NULL, NULL,
				     0));
	CU(cuLibraryGetKernel(&kernel, CLIENT->library, "import_count"));
	CLIENT->count = (CUfunction)kernel;
	begin_capture(CLIENT);
	queue_count(CLIENT, 0, 0);
	OK(import(CLIENT, NO_BINDINGS, NULL, &graph));
	calls = double_stats().calls;
	OK(gmm_graph_save(graph, scratch("graphs"), NULL));
	EXPECT_GT(200, double_stats().calls - calls);
	for (size_t i = 0; i < 200; i++)
		CU(cuLibraryUnload(others[i]));
}

TEST_F(reload, a_load_makes_few_driver_calls_for_each_node)
{
	const uint64_t nodes = 500;
	struct gmm_graph *graph;
	uint64_t calls;

	if (!on_double())
		SKIP(return, "only the double counts calls");
	begin_capture(CLIENT);
	for (uint64_t i = 0; i < nodes; i++)
		queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), 0);
	OK(import(CLIENT, NO_BINDINGS, NULL, &graph));
	OK(gmm_graph_save(graph, scratch("graphs"), NULL));
	start_afresh(CLIENT);
	calls = double_stats().calls;
	OK(gmm_graph_load(GMM, scratch("graphs"), NULL, &graph));
	EXPECT_GT(10 * nodes, double_stats().calls - calls);
}

TEST_HARNESS_MAIN
