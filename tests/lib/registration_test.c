// SPDX-License-Identifier: GPL-2.0
/* Copies of adopted memory, however it is registered. The module must not change a result. */
#include "driver.h"
#include "fixture.h"

NEEDS_DRIVER
RIG_FIXTURE(registration, ON_CUDA)

/* Only the double counts. On a real GPU the bytes are what is checked. */
#define EXPECT_COUNT(count, name) EXPECT_EQ(on_double() ? (count) : 0, double_stats().name)

/* Up to the device and back, with new bytes each way. The driver never sees a pageable address. */
static bool copies_both_ways(struct rig *rig, struct gmm_tensor tensor)
{
	size_t bytes = 4 * gmm_tensor_count(&tensor);
	char *addr = (char *)address(rig, tensor.id) + tensor.offset;
	static uint32_t pattern;
	struct gmm_tensor up = words(rig, bytes, GMM_DEVICE);
	struct gmm_tensor down = patterned(rig, bytes, GMM_DEVICE, pattern += 2);

	pattern_set(addr, bytes, pattern + 1);
	must(gmm_copy(rig->stream, &up, &tensor));
	must(gmm_copy(rig->stream, &tensor, &down));
	return holds_pattern(rig, &up, pattern + 1) && pattern_is(addr, bytes, pattern) &&
	       !double_stats().pageable_copies;
}

TEST_F(registration, large_buffers_are_registered_exactly_and_small_ones_staged)
{
	char *buffer = map(NULL, 2 * MIB);
	struct gmm_tensor small = adopted(RIG, buffer, 4096, 0), large;

	EXPECT_COUNT(0, registered_bytes);
	large = adopted(RIG, buffer + 8200, MIB + 4, 0);
	EXPECT_COUNT(MIB + 4, registered_bytes);
	EXPECT_TRUE(copies_both_ways(RIG, small));
	EXPECT_TRUE(copies_both_ways(RIG, large));
}

TEST_F(registration, neighbours_may_share_a_page)
{
	char *buffer = map(NULL, 4 * MIB);
	struct gmm_tensor tensors[3];

	for (int i = 0; i < 3; i++)
		tensors[i] = adopted(RIG, buffer + (i * 2 % 3) * (MIB + 100), MIB + 100, 0);
	EXPECT_COUNT(3, registrations);
	for (int i = 0; i < 3; i++)
		EXPECT_TRUE(copies_both_ways(RIG, tensors[i]));
}

TEST_F(registration, random_overlaps_and_frees)
{
	const size_t room = MIB / 2;
	char *buffer = map(NULL, room);
	struct gmm_tensor live[5] = {};
	unsigned int seed = 1;

	for (int round = 0; round < 150; round++) {
		struct gmm_tensor *slot = &live[rand_r(&seed) % ARRAY_SIZE(live)];
		size_t start = rand_r(&seed) % (room / 4) * 4;
		size_t bytes = 4 + rand_r(&seed) % ((room - start) / 4) * 4;

		if (slot->id)
			OK(gmm_free(GMM, slot->id));
		*slot = adopted(RIG, buffer + start, bytes, 0);
		slot = &live[rand_r(&seed) % ARRAY_SIZE(live)];
		if (slot->id)
			ASSERT_TRUE(copies_both_ways(RIG, *slot)) TH_LOG("round %d", round);
	}
}

TEST_F(registration, a_borrowed_registration_lasts_for_the_copy_and_a_flush_releases_it)
{
	char *buffer = map(NULL, MIB);
	struct gmm_tensor whole = adopted(RIG, buffer, MIB, 0),
			  part = adopted(RIG, buffer, MIB / 2, 0);
	struct gmm_tensor dst = words(RIG, MIB / 2, GMM_DEVICE);

	pattern_set(buffer, MIB, 1);
	OK(gmm_copy(STREAM, &dst, &part));
	OK(gmm_free(GMM, whole.id));
	OK(gmm_flush(GMM));
	/* Only a stage may be left. */
	EXPECT_EQ(0, double_stats().registered_bytes % (4 * MIB));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
	EXPECT_TRUE(copies_both_ways(RIG, part));
}

TEST_F(registration, a_foreign_registration_is_neither_trusted_nor_removed)
{
	char *buffer = map(NULL, MIB);
	struct gmm_tensor tensor;
	void *context;

	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuMemHostRegister_v2, buffer + MIB / 4, MIB / 2, 0);
	map(buffer, MIB);
	tensor = adopted(RIG, buffer, MIB, 0);
	EXPECT_TRUE(copies_both_ways(RIG, tensor));
	OK(gmm_free(GMM, tensor.id));
	OK(gmm_flush(GMM));
	CU(cuMemHostUnregister, buffer + MIB / 4);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
}

static char *plug(size_t size)
{
	return mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Plugs the gaps that the kernel would fill first. */
static bool steer_mappings_into(char *hole, size_t size)
{
	for (int tries = 0; tries < 10000; tries++) {
		char *next = plug(4 * MIB);

		if (next >= hole && next + 4 * MIB <= hole + size)
			return !munmap(next, 4 * MIB);
	}
	return false;
}

TEST_F(registration, a_registration_of_unmapped_memory_does_not_block_pinning)
{
	struct gmm_tensor small = adopted(RIG, map(NULL, 4096), 4096, 0);
	char *hole = map(plug(24 * MIB), 24 * MIB);
	struct rig careless;

	if (!on_double())
		SKIP(return, "a real driver's own mappings may take the hole");
	/* The double's first allocation reserves address space, which would take the hole. */
	words(RIG, 4, GMM_DEVICE);
	/* Another context's, which this one can do nothing about. */
	rig_open(&careless, GMM_OPTS(gmm_opts, .device = "cuda", .flags = GMM_OPEN_NO_MODULE));
	adopted(&careless, hole, 24 * MIB, 0);
	munmap(hole, 24 * MIB);
	ASSERT_TRUE(steer_mappings_into(hole, 24 * MIB));

	EXPECT_TRUE(copies_both_ways(RIG, small));
	/* That one, the host pool's segment and the stream's stage. */
	EXPECT_COUNT(3, registrations);
	rig_close(&careless);
}

TEST_F(registration, nothing_is_cached_without_the_module)
{
	struct rig rig;

	if (!on_double())
		SKIP(return, "only the double counts registrations");
	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "cuda", .flags = GMM_OPEN_NO_MODULE));
	OK(gmm_free(rig.gmm, adopted(&rig, map(NULL, MIB), MIB, 0).id));
	EXPECT_COUNT(1, register_calls);
	EXPECT_COUNT(0, registrations);
	rig_close(&rig);
}

/* The first adoption is never freed, and its registration keeps the old pages. */
TEST_F(registration, an_untracked_registration_serves_no_new_adoption)
{
	char *buffer = map(NULL, MIB);
	struct gmm_tensor forgotten, fresh;
	struct rig rig;

	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "cuda", .flags = GMM_OPEN_NO_MODULE));
	forgotten = adopted(&rig, buffer, MIB, 0);
	EXPECT_TRUE(copies_both_ways(&rig, forgotten));
	fresh = adopted(&rig, map(buffer, MIB), MIB, 0);
	EXPECT_TRUE(copies_both_ways(&rig, fresh));
	EXPECT_TRUE(copies_both_ways(&rig, adopted(&rig, buffer, MIB / 2, 0)));
	EXPECT_TRUE(copies_both_ways(RIG, adopted(RIG, buffer, MIB, 0)));

	OK(gmm_free(rig.gmm, forgotten.id));
	EXPECT_TRUE(copies_both_ways(&rig, fresh));
	rig_close(&rig);
}

/* Maps, fills, adopts, copies, frees and unmaps, all at one address. */
TEST_F(registration, a_reused_address_always_delivers_its_new_bytes)
{
	struct gmm_tensor dst = words(RIG, MIB, GMM_DEVICE);
	char *buffer = address_aside(MIB);

	for (uint32_t round = 0; round < 40; round++) {
		struct gmm_tensor src;

		pattern_set(map(buffer, MIB), MIB, round);
		src = adopted(RIG, buffer, round % 4 == 3 ? MIB / 2 : MIB, 0);
		dst.shape[0] = src.shape[0];
		OK(gmm_copy(STREAM, &dst, &src));
		OK(gmm_free(GMM, src.id));
		munmap(buffer, MIB);
		ASSERT_TRUE(holds_pattern(RIG, &dst, round));
	}
	EXPECT_LE(on_double() ? 40 : 0, double_stats().register_calls);
}

/* The same loop, with a cache that keeps the first adoption because the address is the same. */
TEST_F(registration, a_cache_keyed_on_the_address_delivers_old_bytes)
{
	struct gmm_tensor dst, cached = {};
	char *buffer = map(NULL, MIB);
	struct rig rig;

	if (!on_double())
		SKIP(return, "the conformance program asks a real driver this");
	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "cuda", .flags = GMM_OPEN_NO_MODULE));
	dst = words(&rig, MIB, GMM_DEVICE);
	for (uint32_t round = 0; round < 4 && !double_stats().unbound_registrations; round++) {
		pattern_set(map(buffer, MIB), MIB, round);
		if (!cached.id)
			cached = adopted(&rig, buffer, MIB, 0);
		OK(gmm_copy(rig.stream, &dst, &cached));
		EXPECT_TRUE(holds_pattern(&rig, &dst, 0));
	}
	rig_close(&rig);
	if (double_stats().unbound_registrations)
		SKIP(return, "the double cannot pin pages here");
}

TEST_HARNESS_MAIN
