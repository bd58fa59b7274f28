// SPDX-License-Identifier: GPL-2.0
/* Sleep and wake. */
#include "scenario.h"

static struct gmm_tensor in_arena(struct rig *rig, struct gmm_arena *arena, uint32_t pattern)
{
	struct gmm_tensor source = patterned(rig, BYTES, GMM_HOST, pattern), tensor;
	gmm_id id;

	must(gmm_alloc(rig->gmm, BYTES, ON_DEVICE(gmm_alloc_opts, .arena = arena), &id));
	tensor = words_at(id, 0, BYTES);
	must(gmm_copy(rig->stream, &tensor, &source) ?: gmm_stream_sync(rig->stream));
	return tensor;
}

static void save_weight(struct rig *rig)
{
	must(gmm_save(rig->gmm, "in/weight", LIST(NAMES("w"), patterned(rig, BYTES, GMM_HOST, 1)),
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC)));
}

SCENARIO(sleeping, .prepare = save_weight)
{
	struct gmm_tensor w, state, kv;
	struct gmm_arena *arena;
	uint64_t digest;

	must(gmm_arena_create(rig->gmm, NULL, &arena));
	w = in_arena(rig, arena, 1);
	state = in_arena(rig, arena, 2);
	kv = in_arena(rig, arena, 3);
	TRY_KEEPING(holds_pattern(rig, &kv, 3),
		    gmm_arena_sleep(arena, GMM_OPTS(gmm_sleep_opts, .keep = LIST(NAMES("w"), w),
						    .discard = LIST(NAMES("kv"), kv),
						    .checkpoint = "in/weight")));
	TRY(gmm_arena_wake(arena));
	CHECK(gmm_arena_check(arena) == -ENODATA);
	must(gmm_copy(rig->stream, &kv, &state));
	TRY(gmm_arena_check(arena));
	TRY(gmm_list_digest(rig->gmm, LIST(NULL, w, kv), &digest));
	CHECK(holds_pattern(rig, &w, 1) && holds_pattern(rig, &kv, 2));
	DO(gmm_arena_destroy(arena));
}
