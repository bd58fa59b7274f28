// SPDX-License-Identifier: GPL-2.0
/* Memory that stays bounded in long loops, and time that stays near linear in large ones. */
#include <time.h>

#include "fixture.h"

RIG_FIXTURE(scaling, NULL)

#define TENSOR (4 * MIB)
#define BACKLOG (128 * MIB)
/* The backlog, the tensor at hand and a step of growth. */
#define BOUND (BACKLOG + 48 * MIB)

/* The gate keeps the stream behind for longer than the loop needs to pass any bound. */
static void fill_and_free(struct rig *rig, struct rig *writer, enum gmm_place place,
			  const struct gmm_tensor *source)
{
	gate_close(writer, 300);
	for (int i = 0; i < 100; i++) {
		struct gmm_tensor x = words(rig, TENSOR, place), seen = x;

		if (writer != rig)
			seen = adopted(writer, address(rig, x.id), TENSOR, 0);
		seen.shape[0] = source->shape[0];
		must(gmm_copy(writer->stream, &seen, source));
		must(gmm_free(rig->gmm, x.id));
	}
}

TEST_F(scaling, a_loop_that_never_synchronises_is_held_back)
{
	struct gmm_tensor source = patterned(RIG, 256, GMM_DEVICE, 1);

	for (enum gmm_place place = GMM_HOST; place <= GMM_DEVICE; place++) {
		fill_and_free(RIG, RIG, place, &source);
		EXPECT_GE(BOUND, pool_info(RIG, place).peak_reserved);
		OK(gmm_pool_reclaim(GMM, place));
	}
}

TEST_F(scaling, also_if_the_work_is_another_contexts)
{
	struct gmm_tensor source;
	struct rig peer;

	rig_open(&peer, NULL);
	source = patterned(&peer, 256, GMM_DEVICE, 1);
	fill_and_free(RIG, &peer, GMM_DEVICE, &source);
	EXPECT_GE(BOUND, pool_info(RIG, GMM_DEVICE).peak_reserved);
	rig_close(&peer);
}

TEST_F(scaling, a_short_backlog_makes_nobody_wait)
{
	struct gmm_event first;

	if (!gate_holds(RIG))
		SKIP(return, "a real GPU cannot be held back");
	gate_close(RIG, 10000);
	OK(gmm_event_record(STREAM, &first));
	for (int i = 0; i < 8; i++) {
		struct gmm_tensor x = words(RIG, TENSOR, GMM_DEVICE);

		x.shape[0] = 1;
		OK(gmm_fill(STREAM, &x, &i));
		OK(gmm_free(GMM, x.id));
	}
	if (!RIG->gpu)
		EXPECT_EQ(-EAGAIN, gmm_event_poll(&first));
	EXPECT_LE(8 * TENSOR, pool_info(RIG, GMM_DEVICE).peak_reserved);
	gate_open();
}

TEST_F(scaling, a_stream_queues_only_so_many_operations)
{
	struct gmm_tensor x = words(RIG, 4, GMM_DEVICE);
	struct gmm_event first;

	gate_close(RIG, 2000);
	OK(gmm_event_record(STREAM, &first));
	for (uint32_t i = 0; i < 66000; i++)
		OK(gmm_fill(STREAM, &x, &i));
	OK(gmm_event_poll(&first));
}

/* This thread's, so a busy machine matters little. */
static double cpu_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Eight times the size would take 64 times as long if the time were quadratic. */
#define EXPECT_NEAR_LINEAR(seconds, rig, n, ...)                                    \
	do {                                                                        \
		double small = seconds(rig, n, ##__VA_ARGS__);                      \
		double large = seconds(rig, (size_t)8 * (n), ##__VA_ARGS__);        \
                                                                                    \
		EXPECT_TRUE(large < 30 * small + 0.1)                               \
		TH_LOG("%.3f s, and %.3f s for eight times as many", small, large); \
	} while (0)

/* Every other one goes first, so that none merges; and a query follows each free. */
static double free_out_of_order(struct rig *rig, size_t count)
{
	gmm_id *ids = calloc(count, sizeof(*ids));
	double start;

	for (size_t i = 0; i < count; i++)
		ids[i] = words(rig, 256, GMM_HOST).id;
	start = cpu_seconds();
	for (size_t i = 0; i < count; i++) {
		must(gmm_free(rig->gmm, ids[2 * i < count ? 2 * i : 2 * i - count + 1]));
		pool_info(rig, GMM_HOST);
	}
	free(ids);
	return cpu_seconds() - start;
}

TEST_F(scaling, freeing_out_of_order)
{
	EXPECT_NEAR_LINEAR(free_out_of_order, RIG, 5000);
}

/* Each event that passes frees one of many blocks that wait for the stream. */
static double pass_fences_one_by_one(struct rig *rig, size_t count)
{
	struct gmm_event *events = calloc(count, sizeof(*events));
	gmm_id *ids = calloc(2 * count, sizeof(*ids));
	double start;

	for (size_t i = 0; i < 2 * count; i++)
		ids[i] = words(rig, 256, GMM_DEVICE).id;
	gate_close(rig, 10000);
	for (size_t i = 0; i < count; i++) {
		struct gmm_tensor x = words_at(ids[2 * i], 0, 4);

		must(gmm_fill(rig->stream, &x, &(uint32_t){ 1 }));
		must(gmm_event_record(rig->stream, &events[i]));
		must(gmm_free(rig->gmm, x.id));
	}
	gate_open();
	start = cpu_seconds();
	for (size_t i = 0; i < count; i++)
		must(gmm_event_sync(&events[i]));
	free(events);
	free(ids);
	return cpu_seconds() - start;
}

TEST_F(scaling, collecting_a_streams_blocks)
{
	EXPECT_NEAR_LINEAR(pass_fences_one_by_one, RIG, 3000);
	EXPECT_EQ(0, pool_info(RIG, GMM_DEVICE).pending);
}

static double free_adoptions_under_work(struct rig *rig, size_t count)
{
	struct gmm_tensor source = words(rig, 4, GMM_HOST);
	uint32_t *buffer = calloc(count, sizeof(*buffer));
	gmm_id *ids = calloc(count, sizeof(*ids));
	double start;

	gate_close(rig, 10000);
	for (size_t i = 0; i < count; i++) {
		struct gmm_tensor x = adopted(rig, buffer + i, 4, 0);

		ids[i] = x.id;
		must(gmm_copy(rig->stream, &x, &source));
	}
	gate_open();
	start = cpu_seconds();
	for (size_t i = 0; i < count; i++)
		must(gmm_free(rig->gmm, ids[i]));
	free(buffer);
	free(ids);
	return cpu_seconds() - start;
}

TEST_F(scaling, freeing_adoptions_that_work_is_queued_on)
{
	EXPECT_NEAR_LINEAR(free_adoptions_under_work, RIG, 2000);
}

static void make_wait(struct gmm_stream *stream, struct gmm_stream *leader)
{
	struct gmm_event event;

	must(gmm_event_record(leader, &event));
	must(gmm_stream_wait(stream, &event));
}

struct outcome {
	size_t wrong;
	uint64_t scratch_bytes;
};

/*
 * Scratch i is filled with i, and gives its last word to word i of the output. That comes next on
 * its stream, or after all fills if they are @kept. The streams take turns, and never meet.
 */
static double capture_scratch(struct rig *rig, size_t count, size_t nr_streams, bool kept,
			      struct outcome *outcome)
{
	struct gmm_stream *streams[] = { rig->stream, new_stream(rig) };
	struct gmm_tensor out = words(rig, 4 * count, GMM_DEVICE), *each;
	struct gmm_graph_info info = { .size = sizeof(info) };
	uint32_t *got = calloc(count, sizeof(*got));
	struct gmm_graph *graph;
	unsigned int seed = 1;
	double seconds;

	each = calloc(count, sizeof(*each));
	must(gmm_capture_begin(rig->stream));
	if (nr_streams > 1)
		make_wait(streams[1], streams[0]);
	for (uint32_t filled = 0, read = 0; read < count;) {
		if (filled < count && (kept || filled < read + nr_streams)) {
			must(gmm_capture_scratch(rig->stream, GMM_DEVICE, GMM_U32, 1,
						 (int64_t[]){ 1 + rand_r(&seed) % 256 },
						 &each[filled]));
			must(gmm_fill(streams[filled % nr_streams], &each[filled], &filled));
			filled++;
		} else {
			size_t i = kept ? count - 1 - read : read;
			struct gmm_tensor to = words_at(out.id, 4 * i, 4);
			struct gmm_tensor from = words_at(each[i].id, 4 * each[i].shape[0] - 4, 4);

			must(gmm_copy(streams[i % nr_streams], &to, &from));
			read++;
		}
	}
	seconds = cpu_seconds();
	must(gmm_capture_end(rig->stream, LIST(NAMES("out"), out), NULL, &graph));
	seconds = cpu_seconds() - seconds;

	must(gmm_graph_launch(graph, rig->stream));
	download(rig, &out, got);
	for (size_t i = 0; i < count; i++)
		outcome->wrong += got[i] != i;
	must(gmm_graph_query(graph, &info));
	outcome->scratch_bytes = info.scratch_bytes;
	gmm_graph_destroy(graph);
	free(each);
	free(got);
	return seconds;
}

TEST_F(scaling, ending_a_capture_with_all_scratch_alive)
{
	struct outcome outcome = {};

	EXPECT_NEAR_LINEAR(capture_scratch, RIG, 2500, 1, true, &outcome);
	EXPECT_NEAR_LINEAR(capture_scratch, RIG, 2500, 2, true, &outcome);
	EXPECT_EQ(0, outcome.wrong);
}

/* One each is alive, and the two streams may not share. */
TEST_F(scaling, streams_that_never_meet_still_reuse_their_own_scratch)
{
	struct outcome outcome = {};

	EXPECT_NEAR_LINEAR(capture_scratch, RIG, 2500, 2, false, &outcome);
	EXPECT_EQ(0, outcome.wrong);
	EXPECT_EQ(2048, outcome.scratch_bytes);
}

TEST_HARNESS_MAIN
