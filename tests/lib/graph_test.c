// SPDX-License-Identifier: GPL-2.0
/* Capture, validation, rebinding and graph files. */
#include <pthread.h>
#include <stdatomic.h>

#include "fixture.h"

#define SIZE 4096

RIG_FIXTURE(graph, NULL)

/* out = in, by way of every kind of node: a fill, a kernel on each half, and a copy. */
struct model {
	struct gmm_tensor in, work, out;
	struct gmm_graph *graph;
};

static struct gmm_tensor half(struct gmm_tensor whole, int which)
{
	return words_at(whole.id, whole.offset + which * SIZE / 2, SIZE / 2);
}

static struct model capture(struct rig *rig, uint32_t pattern)
{
	struct model m = { patterned(rig, SIZE, GMM_DEVICE, pattern), words(rig, SIZE, GMM_DEVICE),
			   patterned(rig, SIZE, GMM_HOST, 0) };

	must(gmm_capture_begin(rig->stream));
	must(gmm_fill(rig->stream, &m.work, &(uint32_t){ 0 }));
	for (int i = 0; i < 2; i++) {
		must(launch_axpy(rig, half(m.work, i), 3, half(m.in, i)));
		must(launch_axpy(rig, half(m.work, i), -2, half(m.in, i)));
	}
	must(gmm_copy(rig->stream, &m.out, &m.work));
	must(gmm_capture_end(rig->stream, LIST(NAMES("in", "work", "out"), m.in, m.work, m.out),
			     NULL, &m.graph));
	return m;
}

TEST_F(graph, capture_runs_nothing_and_replay_reads_current_values)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor two = patterned(RIG, SIZE, GMM_HOST, 2);
	uint64_t in = query(RIG, m.in.id).version, out = query(RIG, m.out.id).version;

	EXPECT_TRUE(holds_pattern(RIG, &m.out, 0));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_LT(out, query(RIG, m.out.id).version);
	EXPECT_EQ(in, query(RIG, m.in.id).version);
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 1));

	OK(gmm_copy(STREAM, &m.in, &two));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 2));
	EXPECT_EQ(RIG->gpu && on_double() ? 2 : 0, double_stats().graph_launches);
}

TEST_F(graph, a_reused_address_is_refused_until_rebound)
{
	struct model m = capture(RIG, 1);
	void *addr = address(RIG, m.in.id);

	OK(gmm_free(GMM, m.in.id));
	m.in = patterned(RIG, SIZE, GMM_DEVICE, 2);
	ASSERT_EQ(addr, address(RIG, m.in.id));

	FAILS(ESTALE, "binding \"in\" is dead", gmm_graph_launch(m.graph, STREAM));
	EXPECT_MESSAGE("was freed, and its address");
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 0));

	OK(gmm_graph_bind(m.graph, LIST(NAMES("in"), m.in), 0));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 2));
}

TEST_F(graph, every_dead_binding_is_named_and_can_be_mended_alone)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor out = words(RIG, SIZE, GMM_HOST), work = words(RIG, SIZE, GMM_DEVICE);

	OK(gmm_free(GMM, m.out.id));
	OK(gmm_free(GMM, m.work.id));
	FAILS(ESTALE, "\"work\" is dead", gmm_graph_launch(m.graph, STREAM));
	EXPECT_MESSAGE("\"out\" is dead");

	OK(gmm_graph_bind(m.graph, LIST(NAMES("work"), work), 0));
	FAILS(ESTALE, "graph: binding \"out\" is dead", gmm_graph_launch(m.graph, STREAM));
	OK(gmm_graph_bind(m.graph, LIST(NAMES("out"), out), 0));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 1));
}

TEST_F(graph, a_replaced_binding_may_die)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor wide = words(RIG, 2 * SIZE, GMM_DEVICE), in = words_at(wide.id, 12, SIZE);
	struct gmm_tensor two = patterned(RIG, SIZE, GMM_HOST, 2);

	OK(gmm_copy(STREAM, &in, &two));
	OK(gmm_graph_bind(m.graph, LIST(NAMES("in"), in), 0));
	OK(gmm_free(GMM, m.in.id));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 2));
}

TEST_F(graph, a_queued_launch_outlives_its_storage_and_its_graph)
{
	struct model m = capture(RIG, 1);
	struct rig side = *RIG;

	OK(gmm_stream_create(GMM, NULL, &side.stream));
	gate_close(RIG, 10000);
	OK(gmm_graph_launch(m.graph, STREAM));
	OK(gmm_free(GMM, m.in.id));
	gmm_graph_destroy(m.graph);
	patterned(&side, SIZE, GMM_DEVICE, 2);
	gate_open();
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 1));
}

TEST_F(graph, binding_is_all_or_nothing)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor two = patterned(RIG, SIZE, GMM_DEVICE, 2), t = m.work;
	struct gmm_binding binding = { .size = sizeof(binding) };

#define REFUSED(err, text, name, tensor) \
	FAILS(err, text, gmm_graph_bind(m.graph, LIST(NAMES("in", name), two, tensor), 0))

	t.dtype = GMM_F32;
	REFUSED(EINVAL, "takes U32[1024], not F32[1024]", "work", t);
	REFUSED(EINVAL, "not U32[512]", "work", half(m.work, 0));
	t = words(RIG, 2 * SIZE, GMM_DEVICE);
	t.shape[0] /= 2;
	t.strides[0] = 2;
	REFUSED(EINVAL, "with strides [2]", "work", t);
	REFUSED(EINVAL, "overrun", "work", words_at(t.id, SIZE + 4, SIZE));
	REFUSED(EINVAL, "not aligned", "work", words_at(t.id, 1, SIZE));
	REFUSED(EINVAL, "overlap", "work", two);
	REFUSED(EINVAL, "overlap", "work", adopted(RIG, address(RIG, two.id), SIZE, 0));
	REFUSED(EROFS, "read-only", "out", adopted(RIG, map(NULL, SIZE), SIZE, GMM_ADOPT_READONLY));
	REFUSED(ENOENT, "\"typo\"", "typo", two);
	REFUSED(EEXIST, "twice", "in", two);
	OK(gmm_free(GMM, t.id));
	REFUSED(ESTALE, "was freed", "work", words_at(t.id, 0, SIZE));

	OK(gmm_graph_binding(m.graph, 0, &binding));
	EXPECT_EQ(m.in.id, binding.tensor.id);
	EXPECT_EQ(GMM_READ, binding.access);
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 1));

	OK(gmm_graph_bind(m.graph, LIST(NAMES("in", "typo"), two, two), GMM_BIND_IGNORE_EXTRA));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 2));
}

TEST_F(graph, a_capture_with_anything_missing_makes_no_graph)
{
	struct gmm_tensor a = words(RIG, SIZE, GMM_DEVICE), b = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_tensor part = half(a, 0);
	struct model m = capture(RIG, 1);
	struct gmm_graph *graph;

#define BAD_END(err, text, list)                                               \
	do {                                                                   \
		OK(gmm_capture_begin(STREAM));                                 \
		OK(gmm_copy(STREAM, &a, &b));                                  \
		FAILS(err, text, gmm_capture_end(STREAM, list, NULL, &graph)); \
	} while (0)

	BAD_END(EINVAL, "no binding covers", LIST(NAMES("a"), a));
	BAD_END(EINVAL, "no binding covers", LIST(NAMES("a", "b"), part, b));
	BAD_END(EINVAL, "overlap", LIST(NAMES("a", "b", "c"), a, b, half(b, 1)));
	BAD_END(EEXIST, "named \"a\"", LIST(NAMES("a", "a"), a, b));
	FAILS(EINVAL, "not capturing", gmm_capture_end(STREAM, LIST(NAMES("a"), a), NULL, &graph));

	OK(gmm_capture_begin(STREAM));
	FAILS(EBUSY, "already", gmm_capture_begin(STREAM));
	FAILS(EBUSY, "capturing", gmm_stream_sync(STREAM));
	EXPECT_EQ(-EINVAL, gmm_copy(STREAM, &part, &b));
	FAILS(EINVAL, "refused during capture",
	      gmm_capture_end(STREAM, LIST(NAMES("a"), a), NULL, &graph));

	OK(gmm_capture_begin(STREAM));
	FAILS(EBUSY, "capturing", gmm_graph_launch(m.graph, STREAM));
	FAILS(EBUSY, "refused during capture",
	      gmm_capture_end(STREAM, LIST(NAMES("a"), a), NULL, &graph));

	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &a, &b));
	OK(gmm_free(GMM, b.id));
	FAILS(ESTALE, "binding \"b\"",
	      gmm_capture_end(STREAM, LIST(NAMES("a", "b"), a, b), NULL, &graph));
}

TEST_F(graph, a_graph_of_adopted_memory_replays_and_dies_with_it)
{
	static const size_t sizes[] = { 100, 5 * MIB };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		size_t size = sizes[i];
		char *from = map(NULL, size), *to = map(NULL, size);
		struct gmm_tensor src = adopted(RIG, from, size, 0),
				  dst = adopted(RIG, to, size, 0);
		struct gmm_tensor mid = words(RIG, size, GMM_DEVICE);
		struct gmm_graph *graph;

		OK(gmm_capture_begin(STREAM));
		OK(gmm_copy(STREAM, &mid, &src));
		OK(gmm_copy(STREAM, &dst, &mid));
		OK(gmm_capture_end(STREAM, LIST(NAMES("src", "mid", "dst"), src, mid, dst), NULL,
				   &graph));
		for (uint32_t pattern = 1; pattern < 3; pattern++) {
			pattern_set(from, size, pattern);
			OK(gmm_graph_launch(graph, STREAM));
			OK(gmm_stream_sync(STREAM));
			EXPECT_TRUE(pattern_is(to, size, pattern));
		}
		OK(gmm_free(GMM, src.id));
		FAILS(ESTALE, "\"src\" is dead", gmm_graph_launch(graph, STREAM));
	}
}

struct race {
	struct rig rig;
	struct model model;
	atomic_bool done;
};

/* Every tenant that is ever bound holds pattern 1, and every other one holds pattern 2. */
static void *swap_inputs(void *arg)
{
	struct race *race = arg;
	struct gmm_tensor in = race->model.in;

	for (int i = 0; i < 200; i++) {
		must(gmm_free(race->rig.gmm, in.id));
		must(gmm_free(race->rig.gmm, patterned(&race->rig, SIZE, GMM_DEVICE, 2).id));
		in = patterned(&race->rig, SIZE, GMM_DEVICE, 1);
		must(gmm_graph_bind(race->model.graph, LIST(NAMES("in"), in), 0));
		usleep(100);
	}
	race->done = true;
	return NULL;
}

TEST_F(graph, a_launch_that_races_a_free_is_refused_or_right)
{
	struct race race = { *RIG, capture(RIG, 1) };
	size_t wrong = 0, ran = 0;
	pthread_t thread;

	OK(gmm_stream_create(GMM, NULL, &race.rig.stream));
	ASSERT_EQ(0, pthread_create(&thread, NULL, swap_inputs, &race));
	while (!race.done) {
		int ret = gmm_graph_launch(race.model.graph, STREAM);

		if (ret)
			usleep(10);
		ran += !ret;
		wrong += ret ? ret != -ESTALE : !holds_pattern(RIG, &race.model.out, 1);
	}
	pthread_join(thread, NULL);
	EXPECT_EQ(0, wrong);
	EXPECT_LT(0, ran);
}

TEST_F(graph, a_saved_graph_runs_in_another_context_at_other_addresses)
{
	struct gmm_binding binding = { .size = sizeof(binding) };
	struct gmm_tensor in, work, out;
	struct gmm_graph *graph;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g")));
	rig_close(RIG);
	rig_open(RIG, NULL);
	out = words(RIG, SIZE, GMM_HOST);
	work = words_at(words(RIG, 2 * SIZE, GMM_DEVICE).id, 4, SIZE);
	in = patterned(RIG, SIZE, GMM_DEVICE, 5);

	OK(gmm_graph_load(GMM, scratch("g"), NULL, &graph));
	OK(gmm_graph_binding(graph, 2, &binding));
	EXPECT_STREQ("out", binding.name);
	EXPECT_EQ(GMM_WRITE, binding.access);
	EXPECT_EQ(0, binding.tensor.id);
	EXPECT_EQ(-ENOENT, gmm_graph_binding(graph, 3, &binding));

	OK(gmm_graph_bind(graph, LIST(NAMES("out", "in"), out, in), 0));
	FAILS(ESTALE, "\"work\" is not bound", gmm_graph_launch(graph, STREAM));
	OK(gmm_graph_bind(graph, LIST(NAMES("work"), work), 0));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 5));
}

TEST_F(graph, only_a_gpu_takes_kernels_from_the_file)
{
	struct gmm_graph *graph;
	struct gmm *bare;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g")));
	OK(gmm_open(NULL, &bare));
	if (RIG->gpu) {
		OK(gmm_graph_load(bare, scratch("g"), NULL, &graph));
	} else {
		FAILS(ENOENT, "kernel \"axpy\"", gmm_graph_load(bare, scratch("g"), NULL, &graph));
	}
	gmm_close(bare);
}

TEST_F(graph, damaged_files_are_refused_before_anything_runs)
{
	static const struct {
		const char *from, *to, *message;
	} edits[] = {
		{ "\"offset\":2048", "\"offset\":2052", "outside binding \"work\"" },
		{ "\"offset\":2048", "\"offset\":-204", "outside binding" },
		{ "\"binding\":2", "\"binding\":3", "no binding 3" },
		{ "\"kernel\":0", "\"kernel\":1", "no kernel 1" },
		{ "\"op\":\"fill\"", "\"op\":\"frob\"", "\"frob\" is unknown" },
		{ "\"op\":\"copy\"", "\"op\":\"fill\"", "args" },
		{ "\"args\":\"00", "\"args\":\"zz", "hex" },
		{ "\"name\":\"work\"", "\"name\":\"out\" ", "two bindings" },
		{ "\"strides\":[1]", "\"strides\":[ ]", "strides" },
		{ "\"nodes\"", "\"nodez\"", "lacks" },
		{ "{\"bindings\"", "[\"bindings\"", "JSON" },
		{ "\"manifest\"", "\"manifast\"", "missing" },
		{ "\"graph\"", "\"grape\"", "not a graph" },
	};
	struct gmm_graph *graph;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g")));
	for (size_t i = 0; i < ARRAY_SIZE(edits); i++) {
		size_t size, length = strlen(edits[i].from);
		char *bytes = read_file(scratch("g"), &size);
		char *at = memmem(bytes, size, edits[i].from, length);

		ASSERT_NE(NULL, at) TH_LOG("%s", edits[i].from);
		memcpy(at, edits[i].to, length);
		write_file(scratch("bad"), bytes, size);
		free(bytes);
		FAILS(EBADMSG, edits[i].message, gmm_graph_load(GMM, scratch("bad"), NULL, &graph));
	}
}

TEST_HARNESS_MAIN
