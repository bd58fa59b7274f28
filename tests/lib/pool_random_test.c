// SPDX-License-Identifier: GPL-2.0
/*
 * Threads allocate, use and free at random on several streams, and hardly ever
 * wait. Each storage is filled with a value of its own, and is checked by work
 * that is still queued when it is freed: so a block that is reused too early
 * fails a check.
 */
#include <pthread.h>
#include <stdio.h>

#include "fixture.h"

#define THREADS 3
#define STREAMS 3
#define LIVE 24
#define STEPS 1500

struct allocation {
	struct gmm_tensor tensor;
	char *addr;
	size_t bytes;
	uint32_t value;
	struct gmm_event filled;
};

struct world {
	struct rig *rig;
	pthread_mutex_t lock; /* guards the rest */
	struct {
		char *addr;
		size_t bytes;
	} claims[THREADS * LIVE];
	gmm_id ids[THREADS * STEPS];
	size_t nr_ids, overlaps;
};

struct worker {
	pthread_t thread;
	struct world *world;
	size_t number;
	unsigned int seed;
	struct gmm_stream *streams[STREAMS];
	uint32_t *wrong[STREAMS];
	struct allocation allocations[LIVE];
};

static size_t pick(struct worker *p, size_t choices)
{
	return rand_r(&p->seed) % choices;
}

/* Without bytes, this releases a claim. Returns a value that no other allocation has. */
static uint32_t claim(struct worker *p, const struct allocation *t, size_t bytes)
{
	struct world *w = p->world;
	size_t own = p->number * LIVE + (t - p->allocations);
	uint32_t value;

	pthread_mutex_lock(&w->lock);
	for (size_t i = 0; bytes && i < ARRAY_SIZE(w->claims); i++)
		w->overlaps += w->claims[i].bytes &&
			       t->addr < w->claims[i].addr + w->claims[i].bytes &&
			       w->claims[i].addr < t->addr + bytes;
	w->claims[own].addr = t->addr;
	w->claims[own].bytes = bytes;
	if (bytes)
		w->ids[w->nr_ids++] = t->tensor.id;
	value = w->nr_ids;
	pthread_mutex_unlock(&w->lock);
	return value;
}

/* Some sizes repeat, for the thread cache, and a few are large. Only a storage's ends are touched. */
static void allocate(struct worker *p, struct allocation *t)
{
	struct gmm_stream *hint = pick(p, 4) ? p->streams[pick(p, STREAMS)] : NULL;
	struct gmm_stream *writer = hint && pick(p, 4) ? hint : p->streams[pick(p, STREAMS)];
	struct rig *rig = p->world->rig;
	size_t touched;

	t->bytes = pick(p, 2) ? 1024UL << pick(p, 3) : 4 + 4 * pick(p, 2048);
	if (!pick(p, 40))
		t->bytes += (4 + pick(p, 4)) * MIB;
	touched = t->bytes < MIB ? t->bytes : 4096;
	t->tensor = words_at(0, pick(p, 2) ? 0 : t->bytes - touched, touched);
	must(gmm_alloc(rig->gmm, t->bytes,
		       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = hint),
		       &t->tensor.id));
	t->addr = address(rig, t->tensor.id);
	t->value = claim(p, t, t->bytes);
	must(gmm_fill(writer, &t->tensor, &t->value));
	must(gmm_event_record(writer, &t->filled));
}

static void inspect(struct worker *p, struct allocation *t)
{
	size_t i = pick(p, STREAMS);
	struct rig *rig = p->world->rig;

	must(gmm_stream_wait(p->streams[i], &t->filled));
	if (pick(p, 2)) {
		must(queue_expect(rig, p->streams[i], t->tensor, t->value, p->wrong[i]));
		return;
	}
	must(gmm_stream_use(p->streams[i], t->tensor.id));
	must(queue_expect_unseen(rig, p->streams[i], t->addr + t->tensor.offset,
				 4 * gmm_tensor_count(&t->tensor), t->value, p->wrong[i]));
}

static void *play(void *arg)
{
	struct worker *p = arg;
	struct gmm *gmm = p->world->rig->gmm;

	for (int step = 0; step < STEPS; step++) {
		struct allocation *t = &p->allocations[pick(p, LIVE)];

		if (t->bytes) {
			for (size_t checks = pick(p, 3); checks; checks--)
				inspect(p, t);
			claim(p, t, 0);
			must(gmm_free(gmm, t->tensor.id));
		}
		allocate(p, t);
		if (!pick(p, 100))
			must(gmm_stream_sync(p->streams[pick(p, STREAMS)]));
		if (!pick(p, 100))
			must(gmm_pool_trim(gmm, GMM_DEVICE, 0));
	}
	for (size_t i = 0; i < LIVE; i++) {
		claim(p, &p->allocations[i], 0);
		must(gmm_free(gmm, p->allocations[i].tensor.id));
	}
	return NULL;
}

static int by_value(const void *a, const void *b)
{
	return (*(const gmm_id *)a > *(const gmm_id *)b) -
	       (*(const gmm_id *)a < *(const gmm_id *)b);
}

RIG_FIXTURE(pool_random, NULL)

TEST_F_TIMEOUT(pool_random, no_overlap_no_repeated_id_and_no_early_reuse, 300)
{
	static struct world world = { .lock = PTHREAD_MUTEX_INITIALIZER };
	static struct worker workers[THREADS];
	struct gmm_pool_info info;

	world.rig = RIG;
	for (struct worker *p = workers; p < workers + THREADS; p++) {
		*p = (struct worker){ .world = &world,
				      .number = p - workers,
				      .seed = 1 + (p - workers) };
		for (size_t i = 0; i < STREAMS; i++) {
			p->streams[i] = new_stream(RIG);
			p->wrong[i] = verdict(RIG);
		}
	}
	for (struct worker *p = workers; p < workers + THREADS; p++)
		ASSERT_EQ(0, pthread_create(&p->thread, NULL, play, p));
	for (struct worker *p = workers; p < workers + THREADS; p++)
		pthread_join(p->thread, NULL);
	OK(gmm_flush(GMM));

	EXPECT_EQ(0, world.overlaps);
	for (struct worker *p = workers; p < workers + THREADS; p++)
		for (size_t i = 0; i < STREAMS; i++)
			EXPECT_FALSE(went_wrong(RIG, p->wrong[i]));
	ASSERT_EQ(THREADS * STEPS, world.nr_ids);
	qsort(world.ids, world.nr_ids, sizeof(gmm_id), by_value);
	for (size_t i = 1; i < world.nr_ids; i++)
		ASSERT_NE(world.ids[i - 1], world.ids[i]);

	info = pool_info(RIG, GMM_DEVICE);
	EXPECT_EQ(THREADS * STREAMS * 256, info.used);
	EXPECT_EQ(0, info.pending);
}

TEST_HARNESS_MAIN
