// SPDX-License-Identifier: GPL-2.0
/* The registration cache, with the module below it and the CUDA double beside it. */
#include <pthread.h>

#include "../kmod/util.h"
#include "fixture.h"

#define SIZE (MIB / 4)

NEEDS_MODULE
NEEDS_DOUBLE
RIG_FIXTURE(cache, GMM_OPTS(gmm_opts, .device = "cuda", .cache_bytes = 3 * SIZE))

/* Adopts and frees. Returns whether that was a hit. */
static bool hit(struct rig *rig, void *buffer, size_t size)
{
	uint64_t calls = double_stats().register_calls;

	must(gmm_free(rig->gmm, adopted(rig, buffer, size, 0).id));
	return double_stats().register_calls == calls;
}

TEST_F(cache, the_next_adoption_reuses_the_registration_under_a_new_id)
{
	struct gmm_tensor dst = patterned(RIG, SIZE, GMM_DEVICE, 0), src;
	uint64_t calls = double_stats().register_calls;
	char *buffer = map(NULL, SIZE);
	gmm_id last = 0;

	for (uint32_t round = 1; round < 5; round++) {
		pattern_set(buffer, SIZE, round);
		src = adopted(RIG, buffer, SIZE, 0);
		EXPECT_EQ(-ESTALE, gmm_check(GMM, last));
		OK(gmm_copy(STREAM, &dst, &src));
		OK(gmm_free(GMM, last = src.id));
		EXPECT_EQ(-ESTALE, gmm_free(GMM, last));
		EXPECT_TRUE(holds_pattern(RIG, &dst, round));
	}
	EXPECT_EQ(calls + 1, double_stats().register_calls);
}

TEST(by_default_no_registration_outlives_its_adoption)
{
	char *buffer = map(NULL, SIZE);
	struct gmm *gmm;
	gmm_id id;

	OK(gmm_open(GMM_OPTS(gmm_opts, .device = "cuda", .flags = GMM_OPEN_REQUIRE_MODULE), &gmm));
	OK(gmm_adopt(gmm, buffer, SIZE, NULL, &id));
	EXPECT_EQ(1, double_stats().registrations);
	OK(gmm_free(gmm, id));
	EXPECT_EQ(0, double_stats().registrations);
	gmm_close(gmm);
}

TEST_F(cache, a_hit_takes_the_new_label_and_respects_the_flags)
{
	char *buffer = map(NULL, SIZE);
	gmm_id id;

	OK(gmm_adopt(GMM, buffer, SIZE, GMM_OPTS(gmm_adopt_opts, .label = "first"), &id));
	OK(gmm_free(GMM, id));
	OK(gmm_adopt(GMM, buffer, SIZE, NULL, &id));
	OK(gmm_free(GMM, id));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, id));
	EXPECT_EQ(NULL, strstr(gmm_last_error(), "first"));
	EXPECT_EQ(-EROFS, gmm_touch(GMM, adopted(RIG, buffer, SIZE, GMM_ADOPT_READONLY).id));
}

TEST_F(cache, part_of_a_cached_buffer_borrows_its_registration)
{
	struct gmm_tensor dst = patterned(RIG, SIZE, GMM_DEVICE, 0), part;
	char *buffer = map(NULL, 2 * SIZE);
	uint64_t calls;

	EXPECT_FALSE(hit(RIG, buffer, 2 * SIZE));
	calls = double_stats().register_calls;
	pattern_set(buffer + 100, SIZE, 1);
	part = adopted(RIG, buffer + 100, SIZE, 0);
	OK(gmm_copy(STREAM, &dst, &part));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
	/* Not even the stage has been needed. */
	EXPECT_EQ(calls, double_stats().register_calls);
}

TEST_F(cache, the_least_recently_used_is_evicted_first)
{
	char *b[5];

	for (int i = 0; i < 5; i++)
		b[i] = map(NULL, SIZE);
	for (int i = 0; i < 3; i++)
		EXPECT_FALSE(hit(RIG, b[i], SIZE));
	EXPECT_TRUE(hit(RIG, b[1], SIZE));
	EXPECT_TRUE(hit(RIG, b[0], SIZE));

	EXPECT_FALSE(hit(RIG, b[3], SIZE));
	EXPECT_FALSE(hit(RIG, b[4], SIZE));
	EXPECT_EQ(3 * SIZE, double_stats().registered_bytes);
	EXPECT_TRUE(hit(RIG, b[0], SIZE));
	EXPECT_FALSE(hit(RIG, b[1], SIZE));

	EXPECT_FALSE(hit(RIG, map(NULL, 4 * SIZE), 4 * SIZE));
	EXPECT_TRUE(hit(RIG, b[0], SIZE));
	OK(gmm_flush(GMM));
	EXPECT_EQ(0, double_stats().registrations);
}

TEST_F(cache, a_stale_registration_is_released_without_a_look_up)
{
	char *idle = map(NULL, SIZE), *bound = map(NULL, SIZE);
	struct gmm_tensor src = adopted(RIG, bound, SIZE, 0), dst = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_graph *graph;

	hit(RIG, idle, SIZE);
	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &dst, &src));
	OK(gmm_capture_end(STREAM, LIST(NAMES("dst", "src"), dst, src), NULL, &graph));
	ASSERT_EQ(2, double_stats().registrations);

	munmap(idle, SIZE);
	EXPECT_TRUE(EVENTUALLY(double_stats().registrations == 1));
	ASSERT_EQ(0, madvise(bound, SIZE, MADV_DONTNEED));
	EXPECT_TRUE(EVENTUALLY(double_stats().registrations == 0));
}

TEST_F(cache, a_stale_registration_that_is_still_in_flight_is_not_used)
{
	struct gmm_tensor dst = words(RIG, SIZE, GMM_DEVICE), src;
	char *buffer = map(NULL, SIZE);
	struct rig side = *RIG;

	OK(gmm_stream_create(GMM, NULL, &side.stream));
	src = adopted(RIG, buffer, SIZE, 0);
	OK(gmm_copy(side.stream, TENSORS(words(RIG, SIZE, GMM_DEVICE)), &src));

	pattern_set(map(buffer, SIZE), SIZE, 1);
	src = adopted(RIG, buffer, SIZE, 0);
	OK(gmm_copy(STREAM, &dst, &src));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
	EXPECT_EQ(-ESTALE, gmm_stream_sync(side.stream));
}

static char *shared_buffers[6];

/* More buffers than the budget holds, shared between threads, and one that is remapped. */
static void *use_buffers(void *arg)
{
	struct rig rig = *(struct rig *)arg;
	unsigned int seed = gettid();
	char *own = map(NULL, SIZE);
	struct gmm_tensor dst, src;

	must(gmm_stream_create(rig.gmm, NULL, &rig.stream));
	dst = words(&rig, SIZE, GMM_DEVICE);
	for (uint32_t round = 0; round < 100; round++) {
		uint32_t i = rand_r(&seed) % (ARRAY_SIZE(shared_buffers) + 2);
		char *buffer = i < ARRAY_SIZE(shared_buffers) ? shared_buffers[i] : own;
		uint32_t pattern = buffer == own ? round : i;

		if (buffer == own)
			pattern_set(i % 2 ? map(own, SIZE) : own, SIZE, pattern);
		src = adopted(&rig, buffer, SIZE, 0);
		must(gmm_copy(rig.stream, &dst, &src));
		must(gmm_free(rig.gmm, src.id));
		if (!holds_pattern(&rig, &dst, pattern))
			return "wrong bytes";
		if (round % 32 == 0)
			must(gmm_flush(rig.gmm));
	}
	return NULL;
}

TEST_F(cache, threads_hit_evict_and_remap_at_once)
{
	pthread_t threads[3];
	void *problem;

	for (size_t i = 0; i < ARRAY_SIZE(shared_buffers); i++)
		pattern_set(shared_buffers[i] = map(NULL, SIZE), SIZE, i);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, use_buffers, RIG));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		pthread_join(threads[i], &problem);
		EXPECT_EQ(NULL, problem);
	}
}

TEST_HARNESS_MAIN
