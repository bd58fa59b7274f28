// SPDX-License-Identifier: GPL-2.0
#include "../lib/fixture.h"
#include "client.h"

#define BASE ((uint64_t)0x30 << 40)
#define AT_BASE GMM_OPTS(gmm_arena_opts, .base = BASE, .capacity = 64 * MIB)
#define IN(which) GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .arena = (which))

CLIENT_FIXTURE(arena)

TEST_F(arena, storage_lies_at_the_base_and_holds_its_contents)
{
	struct gmm_tensor pattern = patterned(RIG, 5 * MIB, GMM_HOST, 3), tensor = pattern;
	struct gmm_arena *arena;
	gmm_id first, inside;

	OK(gmm_arena_create(GMM, AT_BASE, &arena));
	OK(gmm_alloc(GMM, 100, IN(arena), &first));
	OK(gmm_alloc(GMM, 5 * MIB, IN(arena), &tensor.id));
	EXPECT_EQ(BASE, (uintptr_t)address(RIG, first));
	EXPECT_EQ(BASE + 512, pointer(CLIENT, tensor));
	OK(gmm_copy(STREAM, &tensor, &pattern));
	EXPECT_TRUE(holds_pattern(RIG, &tensor, 3));

	OK(gmm_adopt(GMM, (char *)address(RIG, tensor.id) + 8, 8, NULL, &inside));
	OK(gmm_free(GMM, tensor.id));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, inside));
}

TEST_F(arena, a_base_that_is_taken_has_its_own_error_and_the_default_moves_on)
{
	struct gmm_arena *arena, *other;
	gmm_id id;

	OK(gmm_arena_create(GMM, AT_BASE, &arena));
	FAILS(EADDRNOTAVAIL, "0x300000000000", gmm_arena_create(GMM, AT_BASE, &other));
	OK(gmm_arena_create(GMM, NULL, &other));
	OK(gmm_alloc(GMM, 1, IN(other), &id));
	EXPECT_EQ(pointer(CLIENT, CLIENT->w) + ((uint64_t)1 << 40), (uintptr_t)address(RIG, id));
}

TEST_F(arena, it_lasts_as_long_as_its_storage_and_the_work_on_that)
{
	struct gmm_pool_info before = pool_info(RIG, GMM_DEVICE), info;
	struct gmm_tensor tensor = words_at(0, 0, MIB);
	struct gmm_arena *arena;

	OK(gmm_arena_create(GMM, AT_BASE, &arena));
	OK(gmm_alloc(GMM, MIB, IN(arena), &tensor.id));
	gmm_arena_destroy(arena);
	info = pool_info(RIG, GMM_DEVICE);
	EXPECT_EQ(before.used + MIB, info.used);
	EXPECT_LT(before.reserved, info.reserved);
	EXPECT_EQ(0, info.pending);
	FAILS(EADDRNOTAVAIL, "may overlap", gmm_arena_create(GMM, AT_BASE, &arena));

	OK(gmm_fill(STREAM, &tensor, &(uint32_t){ 1 }));
	OK(gmm_free(GMM, tensor.id));
	OK(gmm_arena_create(GMM, AT_BASE, &arena));
	EXPECT_EQ(before.reserved, pool_info(RIG, GMM_DEVICE).reserved);
}

TEST_F(arena, its_freed_blocks_serve_nobody_else)
{
	for (int round = 0; round < 4; round++) {
		struct gmm_tensor tensor = in_arena(CLIENT, MIB, "ours", 0);
		CUdeviceptr at = pointer(CLIENT, tensor);
		gmm_id other;

		if (round % 2)
			OK(gmm_fill(STREAM, &tensor, &(uint32_t){ 1 }));
		OK(gmm_free(GMM, tensor.id));
		OK(gmm_pool_set_limit(GMM, GMM_DEVICE,
				      round < 2 ? 0 : pool_info(RIG, GMM_DEVICE).reserved));
		if (gmm_alloc(GMM, MIB,
			      GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = STREAM),
			      &other))
			continue;
		EXPECT_NE(at, (uintptr_t)address(RIG, other));
	}
}

TEST_F(arena, it_keeps_to_its_capacity_and_the_pools_limit)
{
	struct gmm_arena *arena;
	gmm_id id;

	OK(gmm_arena_create(GMM, AT_BASE, &arena));
	FAILS(ENOMEM, "out of addresses", gmm_alloc(GMM, 65 * MIB, IN(arena), &id));
	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, 32 * MIB));
	FAILS(ENOMEM, "exceed its limit", gmm_alloc(GMM, 48 * MIB, IN(arena), &id));
	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, 0));
	OK(gmm_alloc(GMM, 64 * MIB, IN(arena), &id));
}

TEST_F(arena, bad_requests_are_refused)
{
	struct gmm_arena *arena;
	struct gmm *host;
	gmm_id id;

	FAILS(EINVAL, "multiple",
	      gmm_arena_create(GMM, GMM_OPTS(gmm_arena_opts, .base = BASE + 4096), &arena));
	FAILS(EINVAL, "GMM_DEVICE",
	      gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .arena = CLIENT->arena), &id));
	EXPECT_EQ(-EINVAL,
		  gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .flags = GMM_ALLOC_SCRATCH), &id));
	OK(gmm_open(GMM_OPTS(gmm_opts, .device = "host"), &host));
	FAILS(EINVAL, "another context", gmm_alloc(host, 1, IN(CLIENT->arena), &id));
	gmm_close(host);
}

TEST_F(arena, two_dimensions_side_by_side_do_not_point_into_it)
{
	struct gmm_graph *graph;

	begin_capture(CLIENT);
	for (uint64_t n = 8192; n <= 16384; n += 128)
		queue_count(CLIENT, pointer(CLIENT, CLIENT->steps), n << 32 | 16);
	OK(import(CLIENT, &(struct gmm_list){}, NULL, &graph));
	OK(gmm_free(GMM, CLIENT->w.id));
	OK(gmm_graph_check(graph, NULL, NULL));
}

TEST_HARNESS_MAIN
