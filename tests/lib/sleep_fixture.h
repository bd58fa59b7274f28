/* SPDX-License-Identifier: GPL-2.0 */
/* A context with an arena, on either backend. */
#ifndef SLEEP_FIXTURE_H
#define SLEEP_FIXTURE_H

#include "fixture.h"

FIXTURE(sleep)
{
	struct rig rig;
	struct gmm_arena *arena;
};

FIXTURE_SETUP(sleep)
{
	int ret;

	rig_open(&self->rig, NULL);
	ret = gmm_arena_create(GMM, NULL, &self->arena);
	if (ret == -EOPNOTSUPP)
		SKIP_IN_SETUP("needs virtual memory");
	must(ret);
}

FIXTURE_TEARDOWN(sleep)
{
	EXPECT_TRUE(rig_finish(RIG));
}

#define ARENA (self->arena)
#define SLEEP(...) gmm_arena_sleep(ARENA, GMM_OPTS(gmm_sleep_opts, __VA_ARGS__))
#define IN_ARENA(bytes, label, pattern) in_arena(RIG, ARENA, bytes, label, pattern)

static inline void refill(struct rig *rig, struct gmm_tensor tensor, uint32_t pattern)
{
	struct gmm_tensor source = patterned(rig, tensor.shape[0] * 4, GMM_HOST, pattern);

	must(gmm_copy(rig->stream, &tensor, &source) ?: gmm_stream_sync(rig->stream));
	must(gmm_free(rig->gmm, source.id));
}

static inline struct gmm_tensor in_arena(struct rig *rig, struct gmm_arena *arena, size_t bytes,
					 const char *label, uint32_t pattern)
{
	gmm_id id;

	must(gmm_alloc(
		rig->gmm, bytes,
		GMM_OPTS(gmm_alloc_opts, .label = label, .place = GMM_DEVICE, .arena = arena),
		&id));
	refill(rig, words_at(id, 0, bytes), pattern);
	return words_at(id, 0, bytes);
}

static inline struct gmm_arena_info info_of(struct gmm_arena *arena)
{
	struct gmm_arena_info info = { .size = sizeof(info) };

	must(gmm_arena_query(arena, &info));
	return info;
}

static inline struct gmm_graph *copying(struct rig *rig, struct gmm_tensor out,
					struct gmm_tensor in)
{
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream) ?: gmm_copy(rig->stream, &out, &in));
	must(gmm_capture_end(rig->stream, LIST(NAMES("out", "in"), out, in), NULL, &graph));
	return graph;
}

#endif /* SLEEP_FIXTURE_H */
