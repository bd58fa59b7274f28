// SPDX-License-Identifier: GPL-2.0
/* Two GPUs: one registration for both, and copies from one to the other. */
#include <pthread.h>
#include <stdatomic.h>

#include "driver.h"
#include "fixture.h"

#define BYTES MIB

NEEDS_DRIVER

FIXTURE(peer)
{
	struct rig rig, other;
	bool module;
};

FIXTURE_VARIANT(peer)
{
	bool access;
};

/* clang-format off */
FIXTURE_VARIANT_ADD(peer, with_access) { true };
FIXTURE_VARIANT_ADD(peer, without) { false };
/* clang-format on */

FIXTURE_SETUP(peer)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm *second;

	double_setting(variant->access ? "devices=2,peer_access" : "devices=2");
	rig_open(&self->rig, ON_CUDA);
	must(gmm_query(GMM, &info));
	self->module = info.module_abi;
	if (gmm_open(GMM_OPTS(gmm_opts, .device = "cuda:1"), &second))
		return;
	rig_open(&self->other, GMM_OPTS(gmm_opts, .device = "cuda:1"));
	gmm_close(second);
}

FIXTURE_TEARDOWN(peer)
{
	if (self->other.gmm)
		rig_close(&self->other);
	EXPECT_TRUE(self->rig.gmm ? rig_finish(RIG) : !leaked());
}

#define OTHER (&self->other)
#define NEEDS_TWO()      \
	if (!OTHER->gmm) \
	SKIP(return, "needs two GPUs")
#define NEEDS_TWO_DOUBLES()              \
	if (!OTHER->gmm || !on_double()) \
	SKIP(return, "needs the test double")

static void close_early(struct rig *rig)
{
	rig_close(rig);
	rig->gmm = NULL;
}

/* Returns how many bytes a first copy registers besides, which it does only to stage. */
static uint64_t upload_cost(struct rig *rig, struct gmm_tensor from, uint32_t pattern)
{
	struct gmm_tensor to = words(rig, BYTES, GMM_DEVICE);
	struct gmm_stream *stream = new_stream(rig);
	uint64_t before = double_stats().registered_bytes, cost;

	pattern_set(address(rig, from.id), BYTES, pattern);
	must(gmm_copy(stream, &to, &from));
	must(gmm_stream_sync(stream));
	cost = double_stats().registered_bytes - before;
	must_syscall(holds_pattern(rig, &to, pattern), "the bytes are wrong");
	return cost;
}

TEST_F(peer, a_buffer_is_registered_once_for_both)
{
	char *buffer = map(NULL, BYTES);
	struct gmm_tensor first, second;

	NEEDS_TWO_DOUBLES();
	first = adopted(RIG, buffer, BYTES, 0);
	second = adopted(OTHER, buffer, BYTES, 0);
	EXPECT_EQ(1, double_stats().registrations);
	EXPECT_EQ(self->module ? 1 : 2, double_stats().register_calls);
	EXPECT_EQ(0, upload_cost(RIG, first, 1));
	EXPECT_EQ(0, upload_cost(OTHER, second, 2));
}

TEST_F(peer, a_shared_registration_outlives_the_context_that_made_it)
{
	char *buffer = map(NULL, BYTES);
	struct gmm_tensor second;
	uint64_t before;

	NEEDS_TWO_DOUBLES();
	adopted(RIG, buffer, BYTES, 0);
	second = adopted(OTHER, buffer, BYTES, 0);
	close_early(RIG);
	EXPECT_EQ(0, upload_cost(OTHER, second, 1));
	EXPECT_EQ(0, double_stats().pageable_copies);
	before = double_stats().registered_bytes;
	OK(gmm_free(OTHER->gmm, second.id));
	OK(gmm_flush(OTHER->gmm));
	EXPECT_EQ(before - BYTES, double_stats().registered_bytes);
	EXPECT_EQ(1, double_stats().context_refs);
}

TEST_F(peer, the_second_adopter_of_a_reused_address_gets_the_new_pages)
{
	char *buffer = map(NULL, BYTES);

	NEEDS_TWO();
	pattern_set(buffer, BYTES, 1);
	adopted(RIG, buffer, BYTES, 0);
	map(buffer, BYTES);
	upload_cost(OTHER, adopted(OTHER, buffer, BYTES, 0), 2);
	EXPECT_TRUE(pattern_is(buffer, BYTES, 2));
}

TEST_F(peer, a_registration_in_use_is_not_renewed)
{
	char *buffer = map(NULL, BYTES);
	struct gmm_tensor first, second, to;

	NEEDS_TWO_DOUBLES();
	first = adopted(RIG, buffer, BYTES, 0);
	to = words(RIG, BYTES, GMM_DEVICE);
	pattern_set(buffer, BYTES, 1);
	OK(gmm_copy(STREAM, &to, &first));
	second = adopted(OTHER, buffer, BYTES, 0);
	EXPECT_EQ(1, double_stats().register_calls);
	EXPECT_TRUE(holds_pattern(RIG, &to, 1));
	EXPECT_EQ(0, upload_cost(OTHER, second, 2));
}

TEST_F(peer, a_failed_renewal_leaves_both_with_staged_copies)
{
	char *buffer = map(NULL, BYTES);
	struct gmm_tensor first, second;

	NEEDS_TWO_DOUBLES();
	if (self->module)
		SKIP(return, "with the module nothing is renewed");
	first = adopted(RIG, buffer, BYTES, 0);
	double_fail("cuMemHostRegister", 0, CU_OUT_OF_MEMORY);
	second = adopted(OTHER, buffer, BYTES, 0);
	EXPECT_NE(0, upload_cost(RIG, first, 1));
	upload_cost(OTHER, second, 2);
	EXPECT_EQ(0, double_stats().pageable_copies);
}

TEST_F(peer, storage_is_copied_in_both_directions)
{
	struct gmm_tensor here, there, part;
	uint64_t version;

	NEEDS_TWO();
	here = words(RIG, BYTES, GMM_DEVICE);
	there = patterned(OTHER, BYTES, GMM_DEVICE, 1);
	OK(gmm_stream_sync(OTHER->stream));
	OK(gmm_copy_peer(STREAM, &here, &there));
	EXPECT_TRUE(holds_pattern(RIG, &here, 1));

	here = patterned(RIG, BYTES, GMM_DEVICE, 2);
	there = words(OTHER, 2 * BYTES, GMM_DEVICE);
	part = words_at(there.id, BYTES, BYTES);
	version = query(OTHER, there.id).version;
	OK(gmm_copy_peer(STREAM, &part, &here));
	EXPECT_GT(query(OTHER, there.id).version, version);
	OK(gmm_stream_sync(STREAM));
	EXPECT_TRUE(holds_pattern(OTHER, &part, 2));
	EXPECT_EQ(on_double() && variant->access ? 2 : 0, double_stats().peer_copies);
}

TEST_F(peer, an_event_orders_it_after_the_other_gpus_work)
{
	struct gmm_tensor here, there, source;
	struct gmm_event written;

	NEEDS_TWO();
	here = words(RIG, BYTES, GMM_DEVICE);
	there = words(OTHER, BYTES, GMM_DEVICE);
	source = patterned(OTHER, BYTES, GMM_DEVICE, 3);
	OK(gmm_copy(OTHER->stream, &there, &source));
	OK(gmm_event_record(OTHER->stream, &written));
	OK(gmm_stream_wait(STREAM, &written));
	OK(gmm_copy_peer(STREAM, &here, &there));
	EXPECT_TRUE(holds_pattern(RIG, &here, 3));
}

TEST_F(peer, the_source_may_be_freed_and_its_context_closed_at_once)
{
	struct gmm_tensor here[2], there;

	NEEDS_TWO();
	for (int i = 0; i < 2; i++) {
		here[i] = words(RIG, BYTES, GMM_DEVICE);
		there = patterned(OTHER, BYTES, GMM_DEVICE, i + 1);
		OK(gmm_stream_sync(OTHER->stream));
		OK(gmm_copy_peer(STREAM, &here[i], &there));
		OK(gmm_free(OTHER->gmm, there.id));
	}
	close_early(OTHER);
	EXPECT_TRUE(holds_pattern(RIG, &here[0], 1));
	EXPECT_TRUE(holds_pattern(RIG, &here[1], 2));
}

TEST_F(peer, adopted_memory_has_been_copied_on_return)
{
	struct gmm_tensor here, there, source;
	void *context, *addr;

	NEEDS_TWO();
	CU(cuDevicePrimaryCtxRetain, &context, 1);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuMemAlloc_v2, &addr, BYTES);
	there = adopted(OTHER, addr, BYTES, 0);
	source = patterned(OTHER, BYTES, GMM_DEVICE, 4);
	OK(gmm_copy(OTHER->stream, &there, &source));
	OK(gmm_stream_sync(OTHER->stream));

	here = words(RIG, BYTES, GMM_DEVICE);
	OK(gmm_copy_peer(STREAM, &here, &there));
	OK(gmm_free(OTHER->gmm, there.id));
	CU(cuMemFree_v2, addr);
	CU(cuCtxPopCurrent_v2, &context);
	CU(cuDevicePrimaryCtxRelease_v2, 1);
	EXPECT_TRUE(holds_pattern(RIG, &here, 4));
	EXPECT_EQ(on_double() && variant->access, double_stats().peer_copies);
}

TEST_F(peer, host_storage_of_another_context_is_copied)
{
	struct gmm_tensor here, there;

	NEEDS_TWO();
	here = words(RIG, BYTES, GMM_DEVICE);
	there = patterned(OTHER, BYTES, GMM_HOST, 5);
	OK(gmm_stream_sync(OTHER->stream));
	OK(gmm_copy_peer(STREAM, &here, &there));
	EXPECT_TRUE(holds_pattern(RIG, &here, 5));
}

TEST_F(peer, bad_requests_are_refused_by_name)
{
	struct gmm_tensor here, host, there, shorter;
	struct gmm_graph *graph;

	NEEDS_TWO();
	here = words(RIG, BYTES, GMM_DEVICE);
	host = words(RIG, BYTES, GMM_HOST);
	there = words(OTHER, BYTES, GMM_DEVICE);
	shorter = words_at(there.id, 0, 4);
	FAILS(EXDEV, "use a stream of cuda:1", gmm_copy_peer(STREAM, &host, &there));
	FAILS(EINVAL, "the source is", gmm_copy_peer(STREAM, &here, &shorter));
	FAILS(EINVAL, "NULL", gmm_copy_peer(STREAM, &here, NULL));
	EXPECT_EQ(-EXDEV, gmm_copy(STREAM, &here, &there));

	OK(gmm_capture_begin(STREAM));
	FAILS(EBUSY, "another context's ids", gmm_copy_peer(STREAM, &here, &there));
	EXPECT_NE(0, gmm_capture_end(STREAM, NULL, NULL, &graph));

	OK(gmm_free(OTHER->gmm, there.id));
	EXPECT_EQ(-ESTALE, gmm_copy_peer(STREAM, &here, &there));
}

static void *adopt_and_upload(void *arg)
{
	static char *_Atomic shared;
	struct rig *rig = arg;
	struct gmm_tensor to = words(rig, BYTES / 8, GMM_DEVICE);
	char *buffer = map(NULL, BYTES / 8), *none = NULL;

	pattern_set(buffer, BYTES / 8, 6);
	atomic_compare_exchange_strong(&shared, &none, buffer);
	for (int i = 0; i < 100; i++) {
		struct gmm_tensor from = adopted(rig, shared, BYTES / 8, 0);

		must(gmm_copy(rig->stream, &to, &from));
		must(gmm_free(rig->gmm, from.id));
	}
	return holds_pattern(rig, &to, 6) ? rig : NULL;
}

TEST_F(peer, two_contexts_race_for_one_buffer)
{
	pthread_t thread;
	void *result;

	NEEDS_TWO();
	ASSERT_EQ(0, pthread_create(&thread, NULL, adopt_and_upload, OTHER));
	EXPECT_EQ(RIG, adopt_and_upload(RIG));
	ASSERT_EQ(0, pthread_join(thread, &result));
	EXPECT_EQ(OTHER, result);
	EXPECT_EQ(0, double_stats().pageable_copies);
}

TEST_HARNESS_MAIN
