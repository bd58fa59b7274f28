// SPDX-License-Identifier: GPL-2.0
/* What a sleep has discarded cannot be read until it has been written; and digests of contents. */
#include "driver.h"
#include "sleep_fixture.h"

static struct gmm_tensor bytes_of(gmm_id id, uint64_t offset, int64_t size)
{
	return (struct gmm_tensor){ id, offset, GMM_U8, 1, { size }, { 1 } };
}

/* As another library would, on a stream of its own and without waiting. */
static void write_unseen(struct rig *rig, struct gmm_tensor to, size_t bytes, uint32_t pattern)
{
	struct gmm_tensor from = patterned(rig, bytes, GMM_DEVICE, pattern);
	void *context, *stream;

	must(gmm_stream_sync(rig->stream));
	if (!rig->gpu) {
		pattern_set(address(rig, to.id), bytes, pattern);
		return;
	}
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuStreamCreate, &stream, CU_NON_BLOCKING);
	CU(cuMemcpyDtoDAsync_v2, address(rig, to.id), address(rig, from.id), bytes, stream);
	CU(cuStreamDestroy_v2, stream);
	CU(cuCtxPopCurrent_v2, &context);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
}

TEST_F(sleep, every_read_is_refused_until_another_library_has_written_all_of_it)
{
	struct gmm_tensor w = IN_ARENA(3 * MIB, "w", 1), out = words(RIG, 3 * MIB, GMM_DEVICE);
	struct gmm_graph *graph = copying(RIG, out, w);
	const uint64_t version = query(RIG, w.id).version;
	uint64_t digest;

	OK(SLEEP(.rest = GMM_DISCARD) ?: gmm_arena_wake(ARENA));
	EXPECT_EQ(0, info_of(ARENA).backups);
	EXPECT_NE(version, query(RIG, w.id).version);
	FAILS(ENODATA, "\"w\" was discarded", gmm_copy(STREAM, &out, &w));
	FAILS(ENODATA, "\"w\"", launch_axpy(RIG, out, 1, w));
	FAILS(ENODATA, "\"w\"", gmm_graph_launch(graph, STREAM));
	FAILS(ENODATA, "\"w\"", gmm_graph_check(graph, NULL, NULL));
	FAILS(ENODATA, "\"w\"", gmm_save(GMM, scratch("f"), LIST(NAMES("w"), w), NULL));
	FAILS(ENODATA, "\"w\"", gmm_list_digest(GMM, LIST(NULL, w), &digest));
	FAILS(ENODATA, "\"w\"", gmm_arena_check(ARENA));
	FAILS(ENODATA, "\"w\"", gmm_check_access(GMM, address(RIG, w.id), 8, GMM_READ));
	OK(gmm_check_access(GMM, address(RIG, w.id), 8, GMM_WRITE));

	write_unseen(RIG, w, 3 * MIB - 8, 2);
	OK(gmm_touch(GMM, w.id));
	FAILS(ENODATA, "\"w\"", gmm_graph_launch(graph, STREAM));
	write_unseen(RIG, w, 3 * MIB, 2);
	OK(gmm_graph_launch(graph, STREAM) ?: gmm_arena_check(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &out, 2));
}

TEST_F(sleep, the_storage_that_a_reload_has_missed_is_named)
{
	struct gmm_tensor w = IN_ARENA(MIB, "w", 1), draft = IN_ARENA(4, "draft", 2),
			  kept = IN_ARENA(8, "kept", 3);
	struct gmm_checkpoint *file;

	OK(gmm_save(GMM, scratch("f"), LIST(NAMES("w"), w), NULL) ?:
		   gmm_checkpoint_open(scratch("f"), &file));
	OK(SLEEP(.keep = LIST(NULL, kept), .rest = GMM_DISCARD) ?: gmm_arena_wake(ARENA));
	FAILS(ENODATA, "\"draft\" were", gmm_arena_check(ARENA));
	OK(gmm_checkpoint_load_into(GMM, file, LIST(NAMES("w"), w), NULL));
	FAILS(ENODATA, "\"draft\" was", gmm_arena_check(ARENA));
	EXPECT_EQ(NULL, strstr(gmm_last_error(), "\"w\""));
	EXPECT_TRUE(holds_pattern(RIG, &w, 1) && holds_pattern(RIG, &kept, 3));
	OK(gmm_free(GMM, draft.id) ?: gmm_arena_check(ARENA));
	gmm_checkpoint_close(file);
}

TEST_F(sleep, a_graph_may_write_what_was_discarded)
{
	struct gmm_tensor in = IN_ARENA(MIB, "in", 1), out = IN_ARENA(MIB, "out", 2);
	struct gmm_graph *graph = copying(RIG, out, in);

	OK(SLEEP(.discard = LIST(NULL, out)) ?: gmm_arena_wake(ARENA));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 1));
}

TEST_F(sleep, it_stays_discarded_through_a_sleep_that_keeps_it_until_it_is_declared)
{
	struct gmm_tensor kv = IN_ARENA(MIB, "kv", 1), head = words_at(kv.id, 0, 4096);
	float *values = malloc(MIB);

	OK(SLEEP(.rest = GMM_DISCARD) ?: gmm_arena_wake(ARENA));
	refill(RIG, head, 2);
	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &head, 2));
	FAILS(ENODATA, "\"kv\"", gmm_arena_check(ARENA));
	OK(gmm_arena_declare(ARENA, address(RIG, kv.id), MIB) ?: gmm_arena_check(ARENA));
	download(RIG, &kv, values);
	EXPECT_TRUE(__builtin_isnan(values[1024]) && __builtin_isnan(values[1025]));
	free(values);
}

TEST_F(sleep, any_bytes_can_be_discarded_and_their_neighbours_stay)
{
	struct gmm_tensor x = IN_ARENA(64, "x", 1), out = words(RIG, 64, GMM_DEVICE);

	for (int start = 8; start < 17; start++) {
		for (int size = 1; size < 20; size += 3) {
			struct gmm_tensor part = bytes_of(x.id, start, size),
					  to = bytes_of(out.id, 0, size);
			char expected[64], found[64];

			pattern_set(expected, 64, 1);
			upload(RIG, &x, expected);
			OK(SLEEP(.keep = LIST(NULL, x), .discard = LIST(NAMES("part"), part)) ?:
				   gmm_arena_wake(ARENA));
			FAILS(ENODATA, "\"part\"", gmm_copy(STREAM, &to, &part));
			OK(gmm_fill(STREAM, &part, &(char){ 0 }));
			memset(expected + start, 0, size);
			download(RIG, &x, found);
			ASSERT_EQ(0, memcmp(expected, found, 64));
		}
	}
}

static uint64_t digest_of(struct rig *rig, struct gmm_tensor tensor)
{
	uint64_t digest;

	must(gmm_list_digest(rig->gmm, LIST(NULL, tensor), &digest));
	return digest;
}

TEST_F(sleep, a_digest_depends_on_the_contents_alone)
{
	const int64_t size = 2 * MIB + 13;
	struct gmm_tensor host = patterned(RIG, 3 * MIB, GMM_HOST, 1),
			  device = IN_ARENA(3 * MIB, "d", 2);
	char *bytes = address(RIG, host.id), first[8];
	uint64_t digest;

	host = bytes_of(host.id, 0, size);
	digest = digest_of(RIG, host);
	for (int offset = 0; offset < 8; offset += 3) {
		struct gmm_tensor there = bytes_of(device.id, offset, size);

		OK(gmm_copy(STREAM, &there, &host));
		EXPECT_EQ(digest, digest_of(RIG, there));
	}
	for (int64_t at = 0; at < size; at += size / 2) {
		bytes[at] ^= 1;
		EXPECT_NE(digest, digest_of(RIG, host));
		bytes[at] ^= 1;
	}
	memcpy(first, bytes, 8);
	memcpy(bytes, bytes + MIB, 8);
	memcpy(bytes + MIB, first, 8);
	EXPECT_NE(digest, digest_of(RIG, host));
}

TEST_HARNESS_MAIN
