// SPDX-License-Identifier: GPL-2.0
/* What a capture can hold: several streams, scratch, values, host calls and roles. */
#include "graph_model.h"

RIG_FIXTURE(capture, NULL)

static void order(struct gmm_stream *first, struct gmm_stream *then)
{
	struct gmm_event event;

	must(gmm_event_record(first, &event));
	must(gmm_stream_wait(then, &event));
}

TEST_F(capture, waits_between_streams_become_edges)
{
	struct gmm_tensor in = patterned(RIG, SIZE, GMM_DEVICE, 1),
			  out = patterned(RIG, SIZE, GMM_HOST, 0);
	struct gmm_stream *side = new_stream(RIG);
	struct gmm_tensor a, b, halves[2][2];
	struct gmm_graph *graph;

	OK(gmm_capture_begin(STREAM));
	a = scratch_words(STREAM, SIZE, GMM_DEVICE);
	b = scratch_words(STREAM, SIZE, GMM_DEVICE);
	memcpy(halves, (struct gmm_tensor[]){ half(b, 0), half(a, 0), half(b, 1), half(a, 1) },
	       sizeof(halves));
	OK(gmm_copy(STREAM, &a, &in));
	order(STREAM, side);
	OK(gmm_copy(side, &halves[0][0], &halves[0][1]));
	OK(gmm_copy(STREAM, &halves[1][0], &halves[1][1]));
	order(STREAM, side);
	OK(gmm_copy(side, &out, &b));
	FAILS(EINVAL, "the stream that began it",
	      gmm_capture_end(side, LIST(NAMES("in"), in), NULL, &graph));
	OK(gmm_capture_end(STREAM, LIST(NAMES("in", "out"), in, out), NULL, &graph));

	OK(gmm_stream_sync(side));
	EXPECT_TRUE(holds_pattern(RIG, &out, 0));
	EXPECT_TRUE(graph_info(graph).nodes == 4 && graph_info(graph).edges == 4);
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 1));
}

TEST_F(capture, events_stay_inside_their_capture)
{
	struct gmm_stream *side = new_stream(RIG), *other = new_stream(RIG);
	struct gmm_tensor x = words(RIG, SIZE, GMM_DEVICE);
	const struct gmm_list *list = LIST(NAMES("x"), x);
	struct gmm_graph *graph;
	struct gmm_event event;

	OK(gmm_capture_begin(STREAM));
	OK(gmm_capture_begin(other));
	OK(gmm_event_record(STREAM, &event));
	FAILS(EBUSY, "marks no work", gmm_event_sync(&event));
	FAILS(EBUSY, "different captures", gmm_stream_wait(other, &event));
	EXPECT_EQ(-EBUSY, gmm_capture_end(other, list, NULL, &graph));
	EXPECT_EQ(-EBUSY, gmm_capture_end(STREAM, list, NULL, &graph));
	FAILS(EINVAL, "has ended", gmm_stream_wait(side, &event));

	/* A member's refusal spoils the whole. */
	OK(gmm_capture_begin(STREAM));
	FAILS(EINVAL, "has ended", gmm_stream_wait(side, &event));
	order(STREAM, side);
	EXPECT_EQ(-EINVAL, gmm_fill(side, &x, NULL));
	OK(gmm_stream_destroy(side));
	FAILS(EINVAL, "refused during", gmm_capture_end(STREAM, list, NULL, &graph));

	/* And the members go free with the stream that began it. */
	OK(gmm_capture_begin(other));
	order(other, STREAM);
	OK(gmm_stream_destroy(other));
	OK(gmm_stream_sync(STREAM));
}

/* Two uses of scratch, on streams that are ordered or not. */
static struct gmm_graph_info pack_two(struct rig *rig, bool ordered)
{
	struct gmm_stream *side = new_stream(rig);
	struct gmm_tensor a, b;
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	a = scratch_words(rig->stream, SIZE, GMM_DEVICE);
	b = scratch_words(rig->stream, SIZE, GMM_DEVICE);
	scratch_words(rig->stream, MIB, GMM_DEVICE);
	order(rig->stream, side);
	must(gmm_fill(rig->stream, &a, &(uint32_t){ 1 }));
	if (ordered)
		order(rig->stream, side);
	must(gmm_fill(side, &b, &(uint32_t){ 2 }));
	must(gmm_capture_end(rig->stream, &(struct gmm_list){}, NULL, &graph));
	return graph_info(graph);
}

TEST_F(capture, scratch_is_shared_only_along_edges)
{
	EXPECT_EQ(SIZE, pack_two(RIG, true).scratch_bytes);
	EXPECT_EQ(2 * SIZE, pack_two(RIG, false).scratch_bytes);
	EXPECT_EQ(SIZE, pack_two(RIG, false).scratch_peak);
}

TEST_F(capture, a_long_chain_of_scratch_takes_two_buffers)
{
	struct gmm_tensor in = patterned(RIG, 256, GMM_DEVICE, 1),
			  out = words(RIG, 256, GMM_DEVICE);
	struct gmm_tensor last = in, next;
	struct gmm_graph *graph;

	OK(gmm_capture_begin(STREAM));
	for (int i = 0; i < 500; i++, last = next) {
		next = scratch_words(STREAM, 256, GMM_DEVICE);
		OK(gmm_copy(STREAM, &next, &last));
	}
	OK(gmm_copy(STREAM, &out, &last));
	OK(gmm_capture_end(STREAM, LIST(NAMES("in", "out"), in, out), NULL, &graph));
	EXPECT_EQ(512, graph_info(graph).scratch_bytes);
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 1));
}

TEST_F(capture, scratch_is_invalid_outside_its_capture)
{
	const uint32_t one = 1;
	struct gmm_tensor old, wide;
	struct gmm_graph *graph;
	void *addr;

	FAILS(EINVAL, "not capturing",
	      gmm_capture_scratch(STREAM, GMM_HOST, GMM_U8, 0, NULL, &old));
	OK(gmm_capture_begin(STREAM));
	old = scratch_words(STREAM, SIZE, GMM_DEVICE);
	FAILS(ESTALE, "is scratch", gmm_address(GMM, old.id, &addr));
	FAILS(ESTALE, "is scratch", gmm_free(GMM, old.id));
	wide = words_at(old.id, 4, SIZE);
	FAILS(EINVAL, "overrun", gmm_fill(STREAM, &wide, &one));
	EXPECT_EQ(-EINVAL, gmm_capture_end(STREAM, &(struct gmm_list){}, NULL, &graph));

	FAILS(ESTALE, "is scratch", gmm_fill(STREAM, &old, &one));
	OK(gmm_capture_begin(STREAM));
	scratch_words(STREAM, SIZE, GMM_DEVICE);
	FAILS(ESTALE, "is scratch", gmm_fill(STREAM, &old, &one));
}

static struct gmm_graph *in_area(struct rig *rig, struct gmm_scratch_area *area,
				 const struct gmm_list *list)
{
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	must(through_scratch(NULL, rig->stream, list));
	must(gmm_capture_end(rig->stream, list, GMM_OPTS(gmm_capture_opts, .area = area), &graph));
	return graph;
}

TEST_F(capture, graphs_that_share_an_area_are_serialised)
{
	struct gmm_tensor x = patterned(RIG, SIZE, GMM_DEVICE, 1), y = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_tensor u = patterned(RIG, MIB, GMM_DEVICE, 2), v = words(RIG, MIB, GMM_DEVICE);
	struct gmm_stream *side = new_stream(RIG);
	uint64_t used = pool_info(RIG, GMM_DEVICE).used;
	struct gmm_scratch_area *area;
	struct gmm_graph *small, *large;
	struct gmm_event second;

	OK(gmm_scratch_area_create(GMM, NULL, &area));
	small = in_area(RIG, area, LIST(NAMES("in", "out"), x, y));
	large = in_area(RIG, area, LIST(NAMES("in", "out"), u, v));
	EXPECT_EQ(used + MIB, pool_info(RIG, GMM_DEVICE).used);

	/* The second alone is waited for, and the first must be over by then. */
	gate_close(RIG, 200);
	OK(gmm_graph_launch(small, STREAM));
	OK(gmm_graph_launch(large, side));
	OK(gmm_event_record(side, &second));
	OK(gmm_event_sync(&second));
	OK(gmm_copy(side, &u, &v));
	u = words_at(u.id, 0, SIZE);
	OK(gmm_copy(side, &u, &y));
	OK(gmm_stream_sync(side));
	EXPECT_TRUE(holds_pattern(RIG, &u, 1) && holds_pattern(RIG, &v, 2));
}

static void put_from_the_stack(struct rig *rig, const struct gmm_tensor *dst, uint32_t pattern)
{
	uint32_t local[GMM_PUT_MAX / 4];

	pattern_set(local, sizeof(local), pattern);
	must(gmm_put(rig->stream, dst, local));
	explicit_bzero(local, sizeof(local));
}

TEST_F(capture, a_stack_array_is_copied_into_the_graph_and_its_file)
{
	struct gmm_tensor far = patterned(RIG, GMM_PUT_MAX, GMM_DEVICE, 0),
			  near = patterned(RIG, 516, GMM_HOST, 0);
	struct gmm_tensor large = words(RIG, GMM_PUT_MAX + 4, GMM_DEVICE);
	const struct gmm_list *list = LIST(NAMES("far", "near"), far, near);
	struct gmm_graph *graphs[2];

	FAILS(EINVAL, "more than 4096 bytes", gmm_put(STREAM, &large, ""));
	FAILS(EINVAL, "NULL", gmm_put(STREAM, &near, NULL));
	OK(gmm_capture_begin(STREAM));
	put_from_the_stack(RIG, &far, 1);
	put_from_the_stack(RIG, &near, 2);
	OK(gmm_capture_end(STREAM, list, NULL, &graphs[0]));
	OK(gmm_graph_save(graphs[0], scratch("g"), NULL));
	OK(gmm_graph_load(GMM, scratch("g"), NULL, &graphs[1]));
	OK(gmm_graph_bind(graphs[1], list, NULL));

	for (int i = 0; i < 2; i++) {
		put_from_the_stack(RIG, &far, 3);
		put_from_the_stack(RIG, &near, 4);
		EXPECT_TRUE(holds_pattern(RIG, &far, 3) && holds_pattern(RIG, &near, 4));
		OK(gmm_graph_launch(graphs[i], STREAM));
		EXPECT_TRUE(holds_pattern(RIG, &far, 1) && holds_pattern(RIG, &near, 2));
	}
}

static _Atomic int calls;
static _Atomic bool saw_pattern;

static void peek(const void *args, uint64_t begin, uint64_t end)
{
	calls++;
	saw_pattern = pattern_is(*(const void *const *)args, SIZE, 1);
}

TEST_F(capture, a_host_call_runs_once_in_order_and_is_found_by_name)
{
	const struct gmm_kernel_def *def =
		GMM_OPTS(gmm_kernel_def, .name = "peek", .host = peek, .args_size = sizeof(void *),
			 .params = &(struct gmm_param){ 0, GMM_READ }, .nr_params = 1,
			 .flags = GMM_KERNEL_HOST_CALL);
	struct gmm_tensor in = patterned(RIG, SIZE, GMM_DEVICE, 1), near;
	struct gmm_kernel *kernel;
	struct gmm_graph *graph;

	OK(gmm_kernel_register(GMM, def, &kernel));
	EXPECT_EQ(RIG->gpu ? -EXDEV : 0, gmm_launch(STREAM, kernel, 0, NULL, LIST(NULL, in)));
	OK(gmm_stream_sync(STREAM));
	EXPECT_EQ(!RIG->gpu, (int)calls);

	OK(gmm_capture_begin(STREAM));
	near = scratch_words(STREAM, SIZE, GMM_HOST);
	OK(gmm_copy(STREAM, &near, &in));
	OK(gmm_launch(STREAM, kernel, 1 << 20, NULL, LIST(NULL, near)));
	OK(gmm_capture_end(STREAM, LIST(NAMES("in"), in), NULL, &graph));
	OK(gmm_graph_save(graph, scratch("g"), NULL));

	rig_close(RIG);
	rig_open(RIG, NULL);
	FAILS(ENOENT, "kernel \"peek\"", gmm_graph_load(GMM, scratch("g"), NULL, &graph));
	OK(gmm_kernel_register(GMM, def, NULL));
	OK(gmm_graph_load(GMM, scratch("g"), NULL, &graph));
	OK(gmm_graph_bind(graph, LIST(NAMES("in"), patterned(RIG, SIZE, GMM_DEVICE, 1)), NULL));
	calls = 0;
	saw_pattern = false;
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_stream_sync(STREAM));
	EXPECT_TRUE(calls == 1 && saw_pattern);
}

TEST_F(capture, an_undeclared_pointer_is_refused)
{
	void *addr = address(RIG, words(RIG, SIZE, GMM_HOST).id);
	struct gmm_kernel *kernel;

	OK(gmm_kernel_register(GMM,
			       GMM_OPTS(gmm_kernel_def, .name = "peek", .host = peek,
					.args_size = sizeof(addr), .flags = GMM_KERNEL_HOST_CALL),
			       &kernel));
	OK(gmm_capture_begin(STREAM));
	FAILS(EINVAL, "offset 0 of its arguments has the address",
	      gmm_launch(STREAM, kernel, 1, &addr, &(struct gmm_list){}));
}

TEST_F(capture, a_binding_read_then_written_is_state_and_serialises_launches)
{
	struct gmm_tensor x = patterned(RIG, SIZE, GMM_DEVICE, 1),
			  y = patterned(RIG, SIZE, GMM_DEVICE, 2);
	struct gmm_tensor spare = words(RIG, SIZE, GMM_DEVICE), copy = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_binding binding = { .size = sizeof(binding) };
	struct gmm_stream *side = new_stream(RIG);
	struct gmm_graph *swap;

	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &spare, &x)	    ?:
		   gmm_copy(STREAM, &x, &y) ?:
					      gmm_copy(STREAM, &y, &spare));
	OK(gmm_capture_end(STREAM, LIST(NAMES("x", "y", "spare"), x, y, spare), NULL, &swap));
	OK(gmm_graph_binding(swap, 0, &binding));
	EXPECT_EQ(GMM_ROLE_STATE, binding.role);

	gate_close(RIG, 200);
	OK(gmm_graph_launch(swap, STREAM));
	OK(gmm_graph_launch(swap, side));
	OK(gmm_copy(side, &copy, &x));
	OK(gmm_stream_sync(side));
	EXPECT_TRUE(holds_pattern(RIG, &copy, 1));
}

static int with_roles(struct rig *rig, const char *name, uint32_t role, struct gmm_graph **graph)
{
	struct gmm_tensor src = words(rig, SIZE, GMM_DEVICE), dst = words(rig, SIZE, GMM_HOST);
	const uint32_t roles[] = { GMM_ROLE_AUTO, role };

	must(gmm_capture_begin(rig->stream));
	must(gmm_copy(rig->stream, &dst, &src));
	return gmm_capture_end(rig->stream, LIST(NAMES("src", name), src, dst),
			       GMM_OPTS(gmm_capture_opts, .roles = roles), graph);
}

TEST_F(capture, roles_are_kept_and_checked)
{
	struct gmm_binding src = { .size = sizeof(src) }, dst = src;
	struct gmm_graph *graph;

	FAILS(EINVAL, "writes its weight \"w\"", with_roles(RIG, "w", GMM_ROLE_WEIGHT, &graph));
	FAILS(EINVAL, "writes its input", with_roles(RIG, "w", GMM_ROLE_INPUT, &graph));
	FAILS(EINVAL, "not a role", with_roles(RIG, "w", GMM_ROLE_SCRATCH, &graph));
	FAILS(EINVAL, "reserved for the library", with_roles(RIG, "gmm.w", GMM_ROLE_AUTO, &graph));
	OK(with_roles(RIG, "kv", GMM_ROLE_STATE, &graph));
	OK(gmm_graph_binding(graph, 0, &src));
	OK(gmm_graph_binding(graph, 1, &dst));
	EXPECT_TRUE(src.role == GMM_ROLE_INPUT && dst.role == GMM_ROLE_STATE &&
		    dst.place == GMM_HOST);
}

TEST_HARNESS_MAIN
