// SPDX-License-Identifier: GPL-2.0
/* On a GPU that is full, every allocation takes what gmm only caches. */
#include "driver.h"
#include "fixture.h"

#define MEMORY (64 * MIB)
#define RESULT (8 * MIB)

static void __attribute__((constructor(101))) choose_a_small_gpu(void)
{
	double_setting("memory=64");
}

NEEDS_DOUBLE
RIG_FIXTURE(reclaim, ON_CUDA)

/* Leaves the driver no memory. */
static void fill_the_gpu(struct rig *rig)
{
	for (size_t size = MEMORY; size >= 2 * MIB; size -= 2 * MIB)
		if (size <= MEMORY - double_stats().device_bytes)
			words(rig, size, GMM_DEVICE);
}

static uint64_t idle_casts(struct rig *rig)
{
	struct gmm_cast_cache_info info = { .size = sizeof(info) };

	must(gmm_cast_cache_query(rig->gmm, GMM_DEVICE, &info));
	return info.bytes;
}

/* All that can be had then is a result of the cast cache, whose cast has not even run. */
static void fill_beside_an_idle_cast(struct rig *rig)
{
	struct gmm_tensor source = words(rig, 2 * RESULT, GMM_DEVICE);
	struct gmm_list *results;

	source.dtype = GMM_F32;
	must(gmm_cast_cached(rig->stream, LIST(NULL, source), GMM_BF16, NULL, &results));
	gmm_list_release(results);
	fill_the_gpu(rig);
	if (idle_casts(rig) != RESULT || double_stats().device_bytes != MEMORY)
		errx(1, "the GPU is not full, or the cast has gone");
}

TEST_F(reclaim, an_arena_takes_an_idle_casts_memory)
{
	struct gmm_arena *arena;
	gmm_id id;

	if (gmm_arena_create(GMM, NULL, &arena) == -EOPNOTSUPP)
		SKIP(return, "an arena needs virtual memory");
	fill_beside_an_idle_cast(RIG);
	OK(gmm_alloc(GMM, RESULT, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .arena = arena),
		     &id));
	EXPECT_EQ(0, idle_casts(RIG));
}

#define MANY 200

/* A list that long needs a table on the GPU, which the backend takes from the driver. */
static int cast_many(struct rig *rig, struct gmm_tensor all)
{
	struct gmm_tensor to[MANY], from[MANY];

	for (size_t i = 0; i < MANY; i++) {
		to[i] = words_at(all.id, 512 * i, 16);
		from[i] = words_at(all.id, 512 * i + 256, 16);
		to[i].dtype = GMM_BF16;
		from[i].dtype = GMM_F32;
	}
	return gmm_cast_list(rig->stream, &(struct gmm_list){ MANY, to },
			     &(struct gmm_list){ MANY, from }, NULL);
}

TEST_F(reclaim, an_operation_takes_an_idle_casts_memory)
{
	struct gmm_tensor all = words(RIG, MIB, GMM_DEVICE);

	fill_beside_an_idle_cast(RIG);
	OK(cast_many(RIG, all));
	OK(gmm_stream_sync(STREAM));
	EXPECT_EQ(0, idle_casts(RIG));
}

TEST_F(reclaim, a_graph_takes_an_idle_casts_memory)
{
	struct gmm_tensor all = words(RIG, MIB, GMM_DEVICE);
	struct gmm_graph *graph;

	fill_beside_an_idle_cast(RIG);
	OK(gmm_capture_begin(STREAM));
	OK(cast_many(RIG, all));
	OK(gmm_capture_end(STREAM, LIST(NAMES("all"), all), NULL, &graph));
	EXPECT_EQ(0, idle_casts(RIG));
}

TEST_F(reclaim, another_allocator_can_reclaim_cached_memory)
{
	fill_beside_an_idle_cast(RIG);
	OK(gmm_pool_trim(GMM, GMM_DEVICE, 0));
	EXPECT_EQ(MEMORY, double_stats().device_bytes);
	OK(gmm_pool_reclaim(GMM, GMM_DEVICE));
	EXPECT_EQ(MEMORY - RESULT, double_stats().device_bytes);
	FAILS(EINVAL, "place", gmm_pool_reclaim(GMM, 2));
}

TEST_F(reclaim, another_context_releases_free_memory_first_and_casts_last)
{
	const struct gmm_alloc_opts *opts = GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE);
	gmm_id spare = words(RIG, RESULT, GMM_DEVICE).id, id;
	struct rig peer;

	rig_open(&peer, ON_CUDA);
	fill_beside_an_idle_cast(RIG);
	OK(gmm_free(GMM, spare));

	/* A pool's own limit is no reason. */
	OK(gmm_pool_set_limit(peer.gmm, GMM_DEVICE, RESULT / 2));
	EXPECT_EQ(-ENOMEM, gmm_alloc(peer.gmm, RESULT, opts, &id));
	EXPECT_EQ(MEMORY, double_stats().device_bytes);
	OK(gmm_pool_set_limit(peer.gmm, GMM_DEVICE, 0));

	OK(gmm_alloc(peer.gmm, RESULT, opts, &id));
	EXPECT_EQ(RESULT, idle_casts(RIG));
	OK(gmm_alloc(peer.gmm, RESULT, opts, &id));
	EXPECT_EQ(0, idle_casts(RIG));
	EXPECT_EQ(-ENOMEM, gmm_alloc(peer.gmm, RESULT, opts, &id));
	rig_close(&peer);
}

#define SIDE 1024

TEST_F(reclaim, a_save_of_strided_tensors_needs_no_memory_there)
{
	const size_t bytes = sizeof(uint32_t) * SIDE * SIDE;
	struct gmm_tensor dense = patterned(RIG, bytes, GMM_DEVICE, 1);
	struct gmm_tensor turned = patterned(RIG, bytes, GMM_DEVICE, 2);
	struct gmm_tensor last = patterned(RIG, bytes, GMM_DEVICE, 3);
	struct gmm_list *loaded;
	const uint32_t *got;

	turned.ndim = 2;
	turned.shape[0] = turned.shape[1] = turned.strides[1] = SIDE;
	fill_the_gpu(RIG);
	OK(gmm_save(GMM, scratch("f"), LIST(NAMES("a", "b", "c"), dense, turned, last), NULL));

	OK(gmm_load(GMM, scratch("f"), NULL, &loaded));
	EXPECT_TRUE(holds_pattern(RIG, gmm_list_find(loaded, "a"), 1));
	EXPECT_TRUE(holds_pattern(RIG, gmm_list_find(loaded, "c"), 3));
	got = address(RIG, gmm_list_find(loaded, "b")->id);
	for (size_t i = 0; i < bytes / sizeof(*got); i++)
		ASSERT_EQ(pattern_word(2, i % SIDE * SIDE + i / SIDE), got[i]);
}

TEST_HARNESS_MAIN
