// SPDX-License-Identifier: GPL-2.0
/* Imported graphs in the process that captured them. */
#include "../lib/fixture.h"
#include "client.h"

CLIENT_FIXTURE(imported)

static struct gmm_binding binding_of(struct gmm_graph *graph, size_t index)
{
	struct gmm_binding binding = { .size = sizeof(binding) };

	must(gmm_graph_binding(graph, index, &binding));
	return binding;
}

static uint32_t bind_one(struct gmm_graph *graph, const char *name, struct gmm_tensor tensor)
{
	uint32_t how = -1;

	must(gmm_graph_bind(graph, LIST(NAMES(name), tensor),
			    GMM_OPTS(gmm_bind_opts, .how = &how)));
	return how;
}

TEST_F(imported, it_runs_and_describes_itself)
{
	struct gmm_graph_info info = { .size = sizeof(info) };
	struct step step = capture_step(CLIENT, 8);
	struct gmm_output first;

	OK(gmm_graph_launch(step.graph, STREAM));
	OK(gmm_graph_output(step.graph, "y", &first));
	EXPECT_TRUE(is_result(RIG, &step.tensors[OUT], 1, 0));
	OK(gmm_output_check(GMM, &first));
	OK(gmm_graph_launch(step.graph, STREAM));
	EXPECT_TRUE(is_result(RIG, &step.tensors[Y], 1, 1));
	EXPECT_EQ(-ESTALE, gmm_output_check(GMM, &first));

	OK(gmm_graph_query(step.graph, &info));
	EXPECT_EQ(6, info.nodes);
	EXPECT_EQ(5, info.edges);
	EXPECT_EQ(NR_BINDINGS, info.bindings);
	EXPECT_EQ(1, info.instantiations);
	EXPECT_EQ(GMM_ROLE_INPUT, binding_of(step.graph, X).role);
	EXPECT_EQ(GMM_ROLE_OUTPUT, binding_of(step.graph, OUT).role);
	EXPECT_EQ(GMM_ROLE_STATE, binding_of(step.graph, STEPS).role);
	EXPECT_EQ(CLIENT->w.id, binding_of(step.graph, W).slot.id);
	EXPECT_EQ(-ENOENT, gmm_graph_binding(step.graph, NR_BINDINGS, &(struct gmm_binding){}));
}

TEST_F(imported, a_binding_whose_address_came_back_is_reported_as_gmms_own_are)
{
	struct step step = capture_step(CLIENT, 1);
	CUdeviceptr was = pointer(CLIENT, step.tensors[Y]);
	struct gmm_tensor newcomer;

	OK(gmm_free(GMM, step.tensors[Y].id));
	newcomer = in_arena(CLIENT, step.bytes, "newcomer", 0);
	ASSERT_EQ(was, pointer(CLIENT, newcomer));
	FAILS(ESTALE, "binding \"y\" is dead", gmm_graph_launch(step.graph, STREAM));
	EXPECT_MESSAGE("now holds storage");
	EXPECT_MESSAGE("\"newcomer\"; call gmm_graph_bind()");

	FAILS(ESTALE, "memory that it was captured with",
	      gmm_graph_bind(step.graph, LIST(NAMES("y"), words(RIG, step.bytes, GMM_DEVICE)),
			     NULL));
	EXPECT_EQ(GMM_BOUND_IN_PLACE, bind_one(step.graph, "y", newcomer));
	OK(gmm_graph_launch(step.graph, STREAM));
	EXPECT_TRUE(is_result(RIG, &newcomer, 1, 0));
}

TEST_F(imported, a_workspace_that_nobody_named_is_checked_and_counts_as_written)
{
	struct step step = capture_step(CLIENT, 1);
	uint64_t version = query(RIG, CLIENT->work.id).version;

	OK(gmm_graph_launch(step.graph, STREAM));
	EXPECT_NE(version, query(RIG, CLIENT->work.id).version);
	OK(gmm_free(GMM, CLIENT->work.id));
	FAILS(ESTALE, "memory that node 0 (a memset) points at is dead",
	      gmm_graph_launch(step.graph, STREAM));
	EXPECT_MESSAGE("\"workspace\"");
	EXPECT_MESSAGE("capture the graph again");
	EXPECT_TRUE(is_result(RIG, &step.tensors[OUT], 1, 0));
}

TEST_F(imported, so_is_an_allocation_of_the_drivers_that_came_back_at_its_address)
{
	struct gmm_graph *graph;
	CUdeviceptr theirs;

	CU(cuMemAlloc(&theirs, 4096));
	begin_capture(CLIENT);
	queue_count(CLIENT, theirs + 64, 0);
	OK(import(CLIENT, &(struct gmm_list){}, NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_stream_sync(STREAM));

	CU(cuMemFree(theirs));
	CU(cuMemAlloc(&theirs, 4096));
	FAILS(ESTALE, "(kernel \"import_count\") points at is dead",
	      gmm_graph_launch(graph, STREAM));
	CU(cuMemFree(theirs));
}

TEST_F(imported, so_is_each_storage_of_another_context)
{
	struct gmm_tensor first, second;
	struct gmm_graph *graph;
	struct rig peer;

	rig_open(&peer, GMM_OPTS(gmm_opts, .device = "cuda"));
	first = words(&peer, 512, GMM_DEVICE);
	second = words(&peer, 512, GMM_DEVICE);
	begin_capture(CLIENT);
	queue_count(CLIENT, (uintptr_t)address(&peer, first.id), 0);
	queue_count(CLIENT, (uintptr_t)address(&peer, second.id) + 64, 0);
	OK(import(CLIENT, &(struct gmm_list){}, NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));

	OK(gmm_free(peer.gmm, second.id));
	FAILS(ESTALE, "node 1 (kernel \"import_count\") points at is dead",
	      gmm_graph_launch(graph, STREAM));
	rig_close(&peer);
}

TEST_F(imported, so_is_adopted_host_memory_that_a_copy_reads)
{
	struct gmm_tensor source = adopted(RIG, map(NULL, ROW), ROW, GMM_ADOPT_READONLY);
	struct gmm_graph *graph;

	begin_capture(CLIENT);
	CU(cuMemcpyHtoDAsync(pointer(CLIENT, CLIENT->bias), address(RIG, source.id), ROW,
			     CLIENT->stream));
	OK(import(CLIENT, &(struct gmm_list){}, NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_free(GMM, source.id));
	FAILS(ESTALE, "(a copy) points at is dead", gmm_graph_launch(graph, STREAM));
}

TEST_F(imported, memory_that_was_freed_before_the_import_is_refused_unless_it_is_no_pointer)
{
	const struct gmm_site site = { "import_count", 8 };
	struct gmm_tensor kept = in_arena(CLIENT, 512, "kept", 0),
			  gone = in_arena(CLIENT, 512, "gone", 0);
	CUdeviceptr was = pointer(CLIENT, gone);
	struct gmm_graph *graph;

	OK(gmm_free(GMM, gone.id));
	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, kept), was + 4);
	FAILS(ESTALE, "(kernel \"import_count\"): the argument at offset 8",
	      import(CLIENT, &(struct gmm_list){}, NULL, &graph));

	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, kept), was + 4);
	OK(import(CLIENT, &(struct gmm_list){},
		  GMM_OPTS(gmm_import_opts, .ignored = &site, .nr_ignored = 1), &graph));

	/* This is the end of the one before it too. */
	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, kept), was);
	FAILS(ESTALE, "has freed", import(CLIENT, &(struct gmm_list){}, NULL, &graph));

	/* Nothing has ever been there. */
	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, kept), was + 512);
	OK(import(CLIENT, &(struct gmm_list){}, NULL, &graph));
}

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)

static int import_long_name(struct client *c, CUdeviceptr word, const char *ignored)
{
	const struct gmm_site site = { ignored, 0 };
	struct gmm_graph *graph;
	CUfunction function;

	CU(cuModuleGetFunction(&function, c->module, QUOTE(LONG_NAME)));
	begin_capture(c);
	CU(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, c->stream, (void *[]){ &word }, NULL));
	return import(c, &(struct gmm_list){},
		      GMM_OPTS(gmm_import_opts, .ignored = &site, .nr_ignored = 1), &graph);
}

TEST_F(imported, a_long_name_is_ignored_as_the_error_quotes_it)
{
	struct gmm_tensor gone = in_arena(CLIENT, 512, "gone", 0);
	CUdeviceptr was = pointer(CLIENT, gone);
	char quoted[sizeof(QUOTE(LONG_NAME))];

	OK(gmm_free(GMM, gone.id));
	FAILS(ESTALE, "has freed", import_long_name(CLIENT, was, "import_long_name"));
	ASSERT_EQ(1, sscanf(gmm_last_error(), "%*[^\"]\"%512[^\"]", quoted));
	OK(import_long_name(CLIENT, was, quoted));
	OK(import_long_name(CLIENT, was, QUOTE(LONG_NAME)));
}

TEST_F(imported, typed_operands_move_in_place_and_leave_their_slots_free)
{
	struct step step = capture_step(CLIENT, 8);
	struct gmm_tensor out = words(RIG, step.bytes, GMM_DEVICE);
	uint32_t how[3];

	OK(gmm_graph_launch(step.graph, STREAM));
	OK(gmm_graph_bind(
		step.graph,
		LIST(NAMES("x", "extra", "out"), patterned(RIG, step.bytes, GMM_HOST, 2), out, out),
		GMM_OPTS(gmm_bind_opts, .flags = GMM_BIND_IGNORE_EXTRA, .how = how)));
	EXPECT_EQ(GMM_BOUND_IN_PLACE, how[0]);
	EXPECT_EQ(GMM_BOUND_NOT, how[1]);
	EXPECT_EQ(GMM_BOUND_IN_PLACE, how[2]);
	EXPECT_TRUE(is_result(RIG, &step.tensors[OUT], 1, 0));

	OK(gmm_free(GMM, step.tensors[X].id));
	OK(gmm_graph_launch(step.graph, STREAM));
	EXPECT_TRUE(is_result(RIG, &out, 2, 1));
	EXPECT_TRUE(is_result(RIG, &step.tensors[OUT], 1, 0));
}

TEST_F(imported, they_are_set_again_when_other_memory_has_come_to_their_address)
{
	struct gmm_tensor kept = words(RIG, 8 * MIB, GMM_DEVICE),
			  t = words(RIG, 8 * MIB, GMM_DEVICE);
	CUdeviceptr was = pointer(CLIENT, t);
	struct gmm_graph *graph;
	uint32_t got;

	begin_capture(CLIENT);
	CU(cuMemsetD32Async(was, 77, 8 * MIB / sizeof(got), CLIENT->stream));
	OK(import(CLIENT, LIST(NAMES("t"), t), NULL, &graph));
	OK(gmm_free(GMM, t.id));
	OK(gmm_pool_trim(GMM, GMM_DEVICE, 0));
	t = words(RIG, 8 * MIB, GMM_DEVICE);
	ASSERT_EQ(was, pointer(CLIENT, t));

	EXPECT_EQ(GMM_BOUND_IN_PLACE, bind_one(graph, "t", t));
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_stream_sync(STREAM));
	download(RIG, TENSORS(words_at(t.id, MIB, sizeof(got))), &got);
	EXPECT_EQ(77, got);
	OK(gmm_free(GMM, kept.id));
}

TEST_F(imported, others_are_copied_at_every_launch)
{
	struct step step = capture_step(CLIENT, 8);
	struct gmm_tensor y = words(RIG, step.bytes, GMM_DEVICE), steps = words(RIG, 4, GMM_HOST);
	uint32_t *pageable = map(NULL, step.bytes), *count = address(RIG, steps.id);

	*count = FIRST_STEP + 50;
	EXPECT_EQ(GMM_BOUND_BY_COPY, bind_one(step.graph, "y", y));
	EXPECT_EQ(GMM_BOUND_BY_COPY, bind_one(step.graph, "steps", steps));
	EXPECT_EQ(GMM_BOUND_BY_COPY,
		  bind_one(step.graph, "x", adopted(RIG, pageable, step.bytes, 0)));
	for (uint32_t i = 0; i < 2; i++) {
		pattern_set(pageable, step.bytes, 3 + i);
		OK(gmm_graph_launch(step.graph, STREAM));
		EXPECT_TRUE(is_result(RIG, &y, 3 + i, 50 + i));
		EXPECT_EQ(FIRST_STEP + 51 + i, *count);
	}

	OK(gmm_free(GMM, step.tensors[Y].id));
	FAILS(ESTALE, "the slot of binding \"y\" is dead", gmm_graph_launch(step.graph, STREAM));
}

TEST_F(imported, a_tensor_may_not_lie_on_a_slot_that_is_copied_into)
{
	struct step step = capture_step(CLIENT, 1);

	FAILS(EINVAL, "as it was captured",
	      gmm_graph_bind(step.graph,
			     LIST(NAMES("y", "x"), words(RIG, ROW, GMM_DEVICE), step.tensors[Y]),
			     NULL));
	OK(gmm_graph_launch(step.graph, STREAM));
	EXPECT_TRUE(is_result(RIG, &step.tensors[Y], 1, 0));
}

/* A memset of @tensor, and a kernel with a pointer to @seen. */
static uint32_t rebind_memset(struct client *c, struct gmm_tensor tensor, CUdeviceptr seen,
			      uint32_t flags, struct gmm_tensor other)
{
	struct gmm_graph *graph;
	uint32_t how, got[WIDTH];

	begin_capture(c);
	CU(cuMemsetD32Async(pointer(c, tensor), 77, WIDTH, c->stream));
	queue_count(c, pointer(c, c->steps), seen);
	must(import(c, LIST(NAMES("t"), tensor), GMM_OPTS(gmm_import_opts, .flags = flags),
		    &graph));
	how = bind_one(graph, "t", other);
	must(gmm_graph_launch(graph, c->rig.stream));
	download(&c->rig, &other, got);
	return got[0] == 77 && got[WIDTH - 1] == 77 ? how : GMM_BOUND_NOT;
}

TEST_F(imported, a_pointer_anywhere_in_its_storage_makes_a_binding_opaque)
{
	struct gmm_tensor t = words_at(in_arena(CLIENT, 2 * ROW, "t", 0).id, 0, ROW);
	CUdeviceptr behind = pointer(CLIENT, t) + ROW + 8;

	EXPECT_EQ(GMM_BOUND_IN_PLACE, rebind_memset(CLIENT, t, 0, 0, words(RIG, ROW, GMM_DEVICE)));
	EXPECT_EQ(GMM_BOUND_BY_COPY,
		  rebind_memset(CLIENT, t, behind, 0, words(RIG, ROW, GMM_DEVICE)));
	EXPECT_EQ(GMM_BOUND_BY_COPY,
		  rebind_memset(CLIENT, t, 0, GMM_IMPORT_OPAQUE, words(RIG, ROW, GMM_DEVICE)));
	EXPECT_EQ(GMM_BOUND_BY_COPY, rebind_memset(CLIENT, t, 0, 0, words(RIG, ROW, GMM_HOST)));
}

TEST_F(imported, so_does_one_to_the_array_that_it_was_adopted_in)
{
	CUdeviceptr arrays[2] = { pointer(CLIENT, in_arena(CLIENT, 2 * ROW, "ours", 0)) };

	CU(cuMemAlloc(&arrays[1], 2 * ROW));
	for (size_t i = 0; i < 2; i++) {
		struct gmm_tensor t = adopted(RIG, (void *)(uintptr_t)(arrays[i] + ROW), ROW, 0);

		EXPECT_EQ(GMM_BOUND_BY_COPY,
			  rebind_memset(CLIENT, t, arrays[i], 0, words(RIG, ROW, GMM_DEVICE)));
	}
	CU(cuMemFree(arrays[1]));
}

TEST_F(imported, so_does_an_operand_that_is_partly_in_it)
{
	struct gmm_tensor whole = in_arena(CLIENT, 2 * ROW, "t", 0),
			  half = words_at(whole.id, ROW, ROW);
	struct gmm_graph *graph;

	begin_capture(CLIENT);
	CU(cuMemsetD32Async(pointer(CLIENT, half), 1, WIDTH, CLIENT->stream));
	CU(cuMemsetD32Async(pointer(CLIENT, whole), 2, WIDTH + 1, CLIENT->stream));
	OK(import(CLIENT, LIST(NAMES("t"), half), NULL, &graph));
	EXPECT_EQ(GMM_BOUND_BY_COPY, bind_one(graph, "t", words(RIG, ROW, GMM_DEVICE)));
}

TEST_F(imported, graphs_of_one_arena_take_turns_on_any_streams)
{
	struct step first = capture_step(CLIENT, 1), second = capture_step(CLIENT, 8);
	struct gmm_stream *other = new_stream(RIG);

	OK(gmm_graph_launch(first.graph, other));
	OK(gmm_graph_launch(second.graph, STREAM));
	EXPECT_TRUE(is_result(RIG, &second.tensors[Y], 1, 1));
	OK(gmm_stream_sync(other));
	EXPECT_TRUE(is_result(RIG, &first.tensors[Y], 1, 0));
}

TEST_F(imported, a_copy_node_is_set_again_when_its_registration_is_renewed)
{
	struct gmm_graph_info before = { .size = sizeof(before) }, after = before;
	struct gmm_tensor to = in_arena(CLIENT, MIB, "to", 0), from;
	void *buffer = map(NULL, MIB);
	struct gmm_graph *graph;

	if (access("/dev/gmm", R_OK))
		SKIP(return, "only the module sees pages change");
	limit_pins(0);
	from = adopted(RIG, buffer, MIB, 0);
	ASSERT_EQ(GMM_WATCHED, query(RIG, from.id).guarantee);
	begin_capture(CLIENT);
	CU(cuMemcpyHtoDAsync(pointer(CLIENT, to), buffer, MIB, CLIENT->stream));
	OK(import(CLIENT, LIST(NAMES("from"), from), NULL, &graph));
	OK(gmm_graph_query(graph, &before));

	ASSERT_EQ(0, madvise(buffer, MIB, MADV_DONTNEED));
	pattern_set(buffer, MIB, 9);
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &to, 9));
	OK(gmm_graph_query(graph, &after));
	EXPECT_LT(before.updates + before.instantiations, after.updates + after.instantiations);
}

static void CUDA_CB note(void *calls)
{
	++*(int *)calls;
}

TEST_F(imported, nodes_that_gmm_cannot_save_still_run)
{
	struct gmm_tensor t = in_arena(CLIENT, ROW, "t", 0);
	struct gmm_graph *graph;
	int calls = 0;

	begin_capture(CLIENT);
	CU(cuMemsetD32Async(pointer(CLIENT, t), 1, WIDTH, CLIENT->stream));
	CU(cuLaunchHostFunc(CLIENT->stream, note, &calls));
	OK(import(CLIENT, LIST(NAMES("t"), t), NULL, &graph));
	EXPECT_EQ(GMM_BOUND_BY_COPY, bind_one(graph, "t", words(RIG, ROW, GMM_DEVICE)));
	OK(gmm_graph_launch(graph, STREAM));
	gmm_graph_destroy(graph);
	OK(gmm_stream_sync(STREAM));
	EXPECT_EQ(1, calls);
}

TEST_F(imported, bad_requests_are_refused)
{
	struct gmm_tensor t = in_arena(CLIENT, ROW, "t", 0);
	struct gmm_graph *graph;
	struct gmm *host;
	CUgraph captured;

	begin_capture(CLIENT);
	CU(cuMemsetD32Async(pointer(CLIENT, t), 1, WIDTH, CLIENT->stream));
	captured = end_capture(CLIENT);
	FAILS(EINVAL, "writes its weight \"t\"",
	      gmm_graph_import(GMM, captured, LIST(NAMES("t"), t), ROLES(GMM_ROLE_WEIGHT), &graph));
	FAILS(EINVAL, "not a role",
	      gmm_graph_import(GMM, captured, LIST(NAMES("t"), t), ROLES(GMM_ROLE_SCRATCH),
			       &graph));
	FAILS(EINVAL, "overlap",
	      gmm_graph_import(GMM, captured,
			       LIST(NAMES("a", "b"), t, adopted(RIG, address(RIG, t.id), 8, 0)),
			       NULL, &graph));
	FAILS(EEXIST, "two bindings",
	      gmm_graph_import(GMM, captured, LIST(NAMES("a", "a"), t, CLIENT->w), NULL, &graph));
	FAILS(EINVAL, "overrun",
	      gmm_graph_import(GMM, captured, LIST(NAMES("t"), words_at(t.id, 4, ROW)), NULL,
			       &graph));
	FAILS(EINVAL, "NULL", gmm_graph_import(GMM, NULL, LIST(NAMES("t"), t), NULL, &graph));
	OK(gmm_open(GMM_OPTS(gmm_opts, .device = "host"), &host));
	FAILS(EOPNOTSUPP, "host backend",
	      gmm_graph_import(host, captured, &(struct gmm_list){}, NULL, &graph));
	gmm_close(host);
	CU(cuGraphDestroy(captured));
}

TEST_F(imported, what_a_node_leaves_alone_of_a_binding_is_kept)
{
	struct gmm_tensor t = in_arena(CLIENT, ROW, "t", 0),
			  other = patterned(RIG, ROW, GMM_HOST, 5);
	struct gmm_graph *graph;
	uint32_t got[WIDTH];

	begin_capture(CLIENT);
	CU(cuMemsetD32Async(pointer(CLIENT, t), 77, 1, CLIENT->stream));
	OK(import(CLIENT, LIST(NAMES("t"), t), NULL, &graph));
	EXPECT_EQ(GMM_BOUND_BY_COPY, bind_one(graph, "t", other));
	OK(gmm_graph_launch(graph, STREAM));
	download(RIG, &other, got);
	EXPECT_EQ(77, got[0]);
	EXPECT_EQ(pattern_word(5, 1), got[1]);
}

TEST_F(imported, no_copy_overwrites_what_lies_between_a_slots_elements)
{
	struct gmm_tensor column = { CLIENT->bias.id, 0, GMM_U32, 1, { WIDTH / 2 }, { 2 } };
	struct gmm_graph *graph;

	begin_capture(CLIENT);
	queue_count(CLIENT, pointer(CLIENT, column), 0);
	OK(import(CLIENT, LIST(NAMES("t"), column), NULL, &graph));
	column.id = words(RIG, ROW, GMM_DEVICE).id;
	FAILS(EOPNOTSUPP, "\"t\" has gaps", gmm_graph_bind(graph, LIST(NAMES("t"), column), NULL));
}

TEST_HARNESS_MAIN
