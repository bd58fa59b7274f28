// SPDX-License-Identifier: GPL-2.0
/* Events, and the reuse of memory in stream order. */
#include "fixture.h"

#define SIZE (4 * MIB)

FIXTURE(stream_order)
{
	struct rig rig;
	struct gmm_stream *other;
	uint32_t *wrong;
};

/* The pool has room for two blocks of SIZE, and gives the first of them first. */
FIXTURE_SETUP(stream_order)
{
	rig_open(RIG, NULL);
	self->other = new_stream(RIG);
	self->wrong = verdict(RIG);
	warm_pool(RIG, GMM_DEVICE, 2 * SIZE);
}

FIXTURE_TEARDOWN(stream_order)
{
	gate_open();
	OK(gmm_flush(GMM));
	EXPECT_FALSE(went_wrong(RIG, self->wrong));
	rig_close(RIG);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

/* Frees a storage that the rig's stream, held back for @ms, has yet to fill and check. */
static void *freed_under_work(struct rig *rig, unsigned int ms, uint32_t *wrong)
{
	struct gmm_tensor x;
	void *addr;

	gate_close(rig, ms);
	x = filled_on(rig, rig->stream, SIZE, 1);
	addr = address(rig, x.id);
	must(queue_expect(rig, rig->stream, x, 1, wrong));
	must(gmm_free(rig->gmm, x.id));
	return addr;
}

static struct gmm_tensor alloc_on(struct rig *rig, struct gmm_stream *stream)
{
	struct gmm_tensor x = words_at(0, 0, SIZE);

	must(gmm_alloc(rig->gmm, SIZE,
		       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = stream), &x.id));
	return x;
}

TEST_F(stream_order, a_stream_reuses_its_own_memory_at_once)
{
	void *addr = freed_under_work(RIG, 10000, self->wrong);

	for (uint32_t value = 2; value < 12; value++) {
		struct gmm_tensor x = filled_on(RIG, STREAM, SIZE, value);

		EXPECT_EQ(addr, address(RIG, x.id));
		OK(queue_expect(RIG, STREAM, x, value, self->wrong));
		OK(gmm_free(GMM, x.id));
	}
	if (gate_holds(RIG))
		EXPECT_EQ(SIZE, pool_info(RIG, GMM_DEVICE).pending);
	gate_open();
	OK(gmm_stream_sync(STREAM));
	EXPECT_EQ(0, pool_info(RIG, GMM_DEVICE).pending);
}

TEST_F(stream_order, a_streams_large_block_is_not_split_for_a_small_request)
{
	freed_under_work(RIG, 100, self->wrong);
	OK(gmm_pool_trim(GMM, GMM_DEVICE, 0));
	filled_on(RIG, STREAM, 2 * MIB, 2);
	OK(gmm_stream_sync(STREAM));
	OK(gmm_pool_trim(GMM, GMM_DEVICE, 0));
	EXPECT_GT(2 * SIZE, pool_info(RIG, GMM_DEVICE).reserved);
}

TEST_F(stream_order, another_stream_reuses_memory_only_after_the_work_finishes)
{
	void *addr = freed_under_work(RIG, 10000, self->wrong);
	struct gmm_tensor x = filled_on(RIG, self->other, SIZE, 2);

	EXPECT_TRUE(addr != address(RIG, x.id) || !gate_holds(RIG));
	gate_open();
	OK(gmm_stream_sync(STREAM));
	EXPECT_TRUE(addr == address(RIG, filled_on(RIG, self->other, SIZE, 2).id) ||
		    !gate_holds(RIG));
}

TEST_F(stream_order, host_memory_is_not_reused_even_on_its_own_stream)
{
	struct gmm_tensor host = words(RIG, SIZE, GMM_HOST), device = words(RIG, SIZE, GMM_DEVICE);
	void *addr = address(RIG, host.id);

	gate_close(RIG, 10000);
	OK(gmm_copy(STREAM, &host, &device));
	OK(gmm_free(GMM, host.id));
	EXPECT_NE(addr, address(RIG, alloc_on(RIG, STREAM).id));
	OK(gmm_alloc(GMM, SIZE, GMM_OPTS(gmm_alloc_opts, .stream = STREAM), &host.id));
	EXPECT_TRUE(addr != address(RIG, host.id) || !gate_holds(RIG));
}

TEST_F(stream_order, memory_that_two_streams_use_waits_for_both)
{
	struct gmm_tensor x = filled_on(RIG, self->other, SIZE, 1);
	void *addr = address(RIG, x.id);

	OK(gmm_stream_sync(self->other));
	gate_close(RIG, 10000);
	OK(queue_expect(RIG, STREAM, x, 1, self->wrong));
	OK(queue_expect(RIG, self->other, x, 1, self->wrong));
	OK(gmm_free(GMM, x.id));
	EXPECT_TRUE(addr != address(RIG, alloc_on(RIG, STREAM).id) || !gate_holds(RIG));
	OK(gmm_stream_sync(self->other));
	filled_on(RIG, self->other, SIZE, 2);
	OK(gmm_stream_sync(self->other));
}

/* In each of these, a write that did not wait would come before the previous owner's fill. */
static bool is_all(struct rig *rig, struct gmm_tensor x, uint32_t value)
{
	uint32_t *wrong;

	must(gmm_flush(rig->gmm));
	wrong = verdict(rig);
	must(queue_expect(rig, rig->stream, x, value, wrong));
	return !went_wrong(rig, wrong);
}

TEST_F(stream_order, an_operation_on_another_stream_waits_for_the_previous_owner)
{
	void *addr = freed_under_work(RIG, 100, self->wrong);
	struct gmm_tensor x = alloc_on(RIG, STREAM);

	ASSERT_EQ(addr, address(RIG, x.id));
	OK(gmm_fill(self->other, &x, &(uint32_t){ 2 }));
	OK(gmm_stream_sync(self->other));
	EXPECT_TRUE(is_all(RIG, x, 2));
}

TEST_F(stream_order, a_graph_waits_for_the_previous_owner)
{
	void *addr = freed_under_work(RIG, 100, self->wrong);
	struct gmm_tensor x = alloc_on(RIG, STREAM), stand_in = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_graph *graph;

	ASSERT_EQ(addr, address(RIG, x.id));
	OK(gmm_capture_begin(self->other));
	OK(gmm_fill(self->other, &stand_in, &(uint32_t){ 2 }));
	OK(gmm_capture_end(self->other, LIST(NAMES("x"), stand_in), NULL, &graph));
	OK(gmm_graph_bind(graph, LIST(NAMES("x"), x), NULL));
	OK(gmm_graph_launch(graph, self->other));
	OK(gmm_stream_sync(self->other));
	EXPECT_TRUE(is_all(RIG, x, 2));
}

TEST_F(stream_order, declared_work_waits_for_the_previous_owner)
{
	void *addr = freed_under_work(RIG, 100, self->wrong);
	struct gmm_tensor x = alloc_on(RIG, STREAM);

	ASSERT_EQ(addr, address(RIG, x.id));
	OK(gmm_stream_use(self->other, x.id));
	OK(queue_expect_unseen(RIG, self->other, addr, SIZE, 1, self->wrong));
	OK(gmm_stream_sync(self->other));
}

TEST_F(stream_order, a_save_waits_for_the_last_write)
{
	struct gmm_list *list;
	struct gmm_tensor x;

	gate_close(RIG, 100);
	x = filled_on(RIG, STREAM, SIZE, 7);
	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("x"), x), NULL));
	OK(gmm_load(GMM, scratch("a"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &list));
	EXPECT_TRUE(is_all(RIG, list->tensors[0], 7));
	gmm_list_release(list);
}

TEST_F(stream_order, declared_storage_is_not_recycled_until_its_stream_has_passed)
{
	for (int inside = 0; inside < 2; inside++) {
		struct gmm_tensor x = filled_on(RIG, self->other, SIZE, 1), next;
		void *addr = address(RIG, x.id);

		OK(gmm_stream_sync(self->other));
		OK(gmm_stream_use(STREAM, inside ? adopted(RIG, addr, SIZE, 0).id : x.id));
		gate_close(RIG, 10000);
		OK(queue_expect_unseen(RIG, STREAM, addr, SIZE, 1, self->wrong));
		OK(gmm_free(GMM, x.id));
		FAILS(ESTALE, "was freed", gmm_stream_use(STREAM, x.id));

		next = filled_on(RIG, self->other, SIZE, 2);
		EXPECT_TRUE(addr != address(RIG, next.id) || !gate_holds(RIG));
		OK(gmm_stream_sync(self->other));
		gate_open();
		OK(gmm_stream_sync(STREAM));
		OK(gmm_free(GMM, next.id));
		EXPECT_LE(2 * SIZE, pool_info(RIG, GMM_DEVICE).largest_free);
	}
}

TEST_F(stream_order, freeing_a_declared_adoption_waits_for_its_stream)
{
	struct gmm_tensor x = adopted(RIG, map(NULL, 64), 64, 0);
	struct gmm_event event;

	OK(gmm_stream_use(STREAM, x.id));
	gate_close(RIG, 100);
	filled_on(RIG, STREAM, 64, 0);
	OK(gmm_event_record(STREAM, &event));
	OK(gmm_free(GMM, x.id));
	OK(gmm_event_poll(&event));
}

TEST_F(stream_order, a_declaration_ends_with_its_stream)
{
	struct gmm_tensor x = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_stream *old = STREAM;

	OK(gmm_stream_use(STREAM, x.id));
	OK(gmm_stream_destroy(STREAM));
	STREAM = new_stream(RIG);
	ASSERT_EQ(old, STREAM);
	gate_close(RIG, 10000);
	filled_on(RIG, STREAM, 64, 0);
	OK(gmm_free(GMM, x.id));
	EXPECT_EQ(0, pool_info(RIG, GMM_DEVICE).pending);
}

TEST_F(stream_order, an_event_orders_two_streams)
{
	struct gmm_event filled, none = {};
	struct gmm_tensor x;

	gate_close(RIG, 10000);
	x = filled_on(RIG, STREAM, SIZE, 5);
	OK(gmm_event_record(STREAM, &filled));
	OK(gmm_stream_wait(self->other, &filled));
	OK(gmm_stream_wait(self->other, &none));
	OK(queue_expect(RIG, self->other, x, 5, self->wrong));
	if (gate_holds(RIG))
		FAILS(EAGAIN, "not completed", gmm_event_poll(&filled));
	usleep(20000);
	gate_open();

	OK(gmm_stream_sync(self->other));
	OK(gmm_event_poll(&filled));
	OK(gmm_event_sync(&filled));
	OK(gmm_event_sync(&none));
}

TEST_F(stream_order, an_event_orders_two_contexts)
{
	struct gmm_tensor from = patterned(RIG, MIB, GMM_DEVICE, 1), to, seen;
	void *buffer = map(NULL, MIB);
	struct gmm_event copied;
	struct rig host;

	rig_open(&host, GMM_OPTS(gmm_opts, .device = "host"));
	to = adopted(RIG, buffer, MIB, 0);
	seen = adopted(&host, buffer, MIB, 0);
	gate_close(RIG, 100);
	OK(gmm_copy(STREAM, &to, &from));
	OK(gmm_event_record(STREAM, &copied));
	OK(gmm_stream_wait(host.stream, &copied));
	EXPECT_TRUE(holds_pattern(&host, &seen, 1));

	FAILS(EINVAL, "another context",
	      gmm_alloc(host.gmm, 1, GMM_OPTS(gmm_alloc_opts, .stream = STREAM), &seen.id));
	FAILS(EOPNOTSUPP, "no CUDA streams", gmm_stream_adopt(host.gmm, NULL, &host.stream));
	FAILS(EOPNOTSUPP, "no CUDA streams", gmm_stream_handle(host.stream, &buffer));
	rig_close(&host);
}

TEST_F(stream_order, wrong_events_are_refused)
{
	struct gmm_event event = { STREAM, INT64_MAX };
	struct gmm_graph *graph;

	FAILS(EINVAL, "gmm_event_record()", gmm_event_sync(&event));
	FAILS(EINVAL, "NULL", gmm_stream_wait(STREAM, NULL));

	OK(gmm_event_record(self->other, &event));
	OK(gmm_capture_begin(STREAM));
	FAILS(EBUSY, "outside its capture", gmm_stream_wait(STREAM, &event));
	FAILS(EBUSY, "outside its capture",
	      gmm_capture_end(STREAM, &(struct gmm_list){}, NULL, &graph));
}

TEST_HARNESS_MAIN
