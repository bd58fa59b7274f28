// SPDX-License-Identifier: GPL-2.0
/* gmm_pool_purge(), with gmm.ko and without. */
#include <pthread.h>

#include "../kmod/util.h"
#include "fixture.h"

RIG_FIXTURE(purge, NULL)

#define SMALL 1024
#define LARGE (20 * MIB)

/* Two live tensors in one segment, with freed memory between them. */
struct scene {
	struct gmm_tensor before, after;
	char *hole;
};

/* The neighbours have 4 MiB, since smaller blocks get segments of their own. */
static struct scene make_scene(struct rig *rig)
{
	struct gmm_tensor middle;
	struct scene scene;

	must(gmm_free(rig->gmm, words(rig, LARGE + 10 * MIB, GMM_HOST).id));
	scene.before = patterned(rig, 4 * MIB + SMALL, GMM_HOST, 1);
	middle = words(rig, LARGE, GMM_HOST);
	scene.after = patterned(rig, 4 * MIB, GMM_HOST, 2);
	scene.hole = memset(address(rig, middle.id), 7, LARGE);
	MUST(scene.hole + LARGE == address(rig, scene.after.id));
	must(gmm_stream_sync(rig->stream));
	must(gmm_free(rig->gmm, middle.id));
	return scene;
}

/* Counts the resident pages that are entirely in the hole. */
static size_t resident_pages(const struct scene *scene)
{
	size_t pages = LARGE / PAGE - 1, resident = 0;
	unsigned char *flags = malloc(pages);

	MUST(flags && !mincore(scene->hole - SMALL + PAGE, pages * PAGE, flags));
	for (size_t i = 0; i < pages; i++)
		resident += flags[i] & 1;
	free(flags);
	return resident;
}

TEST_F(purge, free_pages_are_released_and_neighbours_keep_their_data)
{
	struct scene scene = make_scene(RIG);
	struct gmm_pool_info pool = pool_info(RIG, GMM_HOST);
	struct gmm_tensor next;

	OK(gmm_pool_purge(GMM, pool.reserved));
	EXPECT_EQ(LARGE / PAGE - 1, resident_pages(&scene));
	OK(gmm_pool_purge(GMM, 0));
	EXPECT_EQ(pool.pinned ? LARGE / PAGE - 1 : 0, resident_pages(&scene));
	EXPECT_TRUE(holds_pattern(RIG, &scene.before, 1));
	EXPECT_TRUE(holds_pattern(RIG, &scene.after, 2));

	next = patterned(RIG, LARGE, GMM_HOST, 3);
	EXPECT_EQ(scene.hole, address(RIG, next.id));
	EXPECT_TRUE(holds_pattern(RIG, &next, 3));
	OK(gmm_free(GMM, next.id));
	OK(gmm_pool_purge(GMM, 0));
	EXPECT_EQ(pool.pinned ? LARGE / PAGE - 1 : 0, resident_pages(&scene));
	OK(gmm_check(GMM, scene.before.id));
}

TEST_F(purge, a_segment_is_released_with_its_last_storage)
{
	struct scene scene = make_scene(RIG);

	OK(gmm_free(GMM, scene.before.id));
	OK(gmm_pool_purge(GMM, 0));
	EXPECT_GT(pool_info(RIG, GMM_HOST).reserved, LARGE);
	OK(gmm_free(GMM, scene.after.id));
	OK(gmm_pool_purge(GMM, 0));
	EXPECT_EQ(0, pool_info(RIG, GMM_HOST).reserved);
}

#define SKIP_WITHOUT_MODULE()                                              \
	do {                                                               \
		if (access("/dev/gmm", R_OK) || RIG->gpu)                  \
			SKIP(return, "needs gmm.ko and the host backend"); \
	} while (0)

/* The sanitizer takes a mapping in a free block for the pool's free memory. */
static __attribute__((no_sanitize_address)) char exchange(char *at, char value)
{
	char old = *at;

	*at = value;
	return old;
}

TEST_F(purge, an_unmap_is_still_seen_and_what_takes_its_place_is_left_alone)
{
	struct scene scene;
	char *theirs;

	SKIP_WITHOUT_MODULE();
	scene = make_scene(RIG);
	OK(gmm_pool_purge(GMM, 0));
	OK(gmm_free(GMM, words(RIG, LARGE, GMM_HOST).id));
	theirs = map(scene.hole - SMALL + PAGE, PAGE);
	exchange(theirs, 5);
	OK(gmm_pool_purge(GMM, 0));
	EXPECT_EQ(5, exchange(theirs, 0));
	FAILS(ESTALE, "unmapped", gmm_check(GMM, scene.after.id));
}

TEST_F(purge, an_earlier_discard_by_the_application_is_not_forgotten)
{
	struct scene scene;

	SKIP_WITHOUT_MODULE();
	scene = make_scene(RIG);
	ASSERT_EQ(0, madvise(address(RIG, scene.before.id), PAGE, MADV_DONTNEED));
	OK(gmm_pool_purge(GMM, 0));
	FAILS(ESTALE, "discarded", gmm_check(GMM, scene.before.id));
}

TEST_F(purge, queued_work_runs_although_the_old_slot_has_gone_stale_for_another_range)
{
	struct gmm_tensor source;
	struct scene scene;
	char *buffer;
	gmm_id other;

	SKIP_WITHOUT_MODULE();
	scene = make_scene(RIG);
	source = words_at(scene.before.id, 0, 4 * MIB);
	gate_close(RIG, 100000);
	OK(gmm_copy(STREAM, &scene.after, &source));
	OK(gmm_pool_purge(GMM, 0));

	buffer = map(NULL, PAGE);
	other = adopted(RIG, buffer, PAGE, 0).id;
	map(buffer, PAGE);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, other));
	gate_open();
	EXPECT_TRUE(holds_pattern(RIG, &scene.after, 1));
}

TEST_F(purge, a_graph_follows_its_bindings_to_the_new_range)
{
	struct gmm_tensor source;
	struct gmm_graph *graph;
	struct scene scene;

	SKIP_WITHOUT_MODULE();
	scene = make_scene(RIG);
	source = words_at(scene.before.id, 0, 4 * MIB);
	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &scene.after, &source));
	OK(gmm_capture_end(STREAM, LIST(NAMES("dst", "src"), scene.after, source), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	OK(gmm_stream_sync(STREAM));

	OK(gmm_pool_purge(GMM, 0));
	pattern_set(scene.hole + LARGE, 4 * MIB, 2);
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &scene.after, 1));
	map(scene.hole - SMALL - PAGE, PAGE);
	FAILS(ESTALE, "unmapped", gmm_graph_launch(graph, STREAM));
}

/* Each round fills three blocks of odd sizes, and frees them with a purge in between. */
static void *churn(void *arg)
{
	struct rig *rig = arg;

	for (size_t round = 0; round < 12; round++) {
		size_t bytes = 2 * MIB + round * 1300;
		gmm_id ids[3];

		for (size_t i = 0; i < 3; i++) {
			ids[i] = words(rig, bytes, GMM_HOST).id;
			pattern_set(address(rig, ids[i]), bytes, (uint32_t)ids[i]);
		}
		for (size_t i = 0; i < 3; i++) {
			must(gmm_pool_purge(rig->gmm, 0));
			MUST(pattern_is(address(rig, ids[i]), bytes, (uint32_t)ids[i]));
			must(gmm_free(rig->gmm, ids[i]));
		}
	}
	return NULL;
}

TEST_F(purge, threads_lose_nothing_to_each_others_purges)
{
	pthread_t threads[4];

	for (size_t i = 0; i < 4; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, churn, RIG));
	for (size_t i = 0; i < 4; i++)
		pthread_join(threads[i], NULL);
	EXPECT_EQ(0, pool_info(RIG, GMM_HOST).used);
}

TEST_HARNESS_MAIN
