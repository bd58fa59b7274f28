// SPDX-License-Identifier: GPL-2.0
/* Launching, validation and rebinding. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "graph_model.h"

RIG_FIXTURE(graph, NULL)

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

	OK(gmm_graph_bind(m.graph, LIST(NAMES("in"), m.in), NULL));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 2));
}

TEST_F(graph, every_dead_binding_is_named_and_can_be_rebound_alone)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor out = words(RIG, SIZE, GMM_HOST), work = words(RIG, SIZE, GMM_DEVICE);

	OK(gmm_free(GMM, m.out.id));
	OK(gmm_free(GMM, m.work.id));
	FAILS(ESTALE, "\"work\" is dead", gmm_graph_launch(m.graph, STREAM));
	EXPECT_MESSAGE("\"out\" is dead");

	OK(gmm_graph_bind(m.graph, LIST(NAMES("work"), work), NULL));
	FAILS(ESTALE, "graph: binding \"out\" is dead", gmm_graph_launch(m.graph, STREAM));
	OK(gmm_graph_bind(m.graph, LIST(NAMES("out"), out), NULL));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 1));
}

TEST_F(graph, a_replaced_binding_may_die)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor wide = words(RIG, 2 * SIZE, GMM_DEVICE), in = words_at(wide.id, 12, SIZE);
	struct gmm_tensor two = patterned(RIG, SIZE, GMM_HOST, 2);

	OK(gmm_copy(STREAM, &in, &two));
	OK(gmm_graph_bind(m.graph, LIST(NAMES("in"), in), NULL));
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
	FAILS(err, text, gmm_graph_bind(m.graph, LIST(NAMES("in", name), two, tensor), NULL))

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

	OK(gmm_graph_bind(m.graph, LIST(NAMES("in", "typo"), two, two),
			  GMM_OPTS(gmm_bind_opts, .flags = GMM_BIND_IGNORE_EXTRA)));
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

/* Every owner that is ever bound holds pattern 1, and every other one holds pattern 2. */
static void *swap_inputs(void *arg)
{
	struct race *race = arg;
	struct gmm_tensor in = race->model.in;

	for (int i = 0; i < 200; i++) {
		must(gmm_free(race->rig.gmm, in.id));
		must(gmm_free(race->rig.gmm, patterned(&race->rig, SIZE, GMM_DEVICE, 2).id));
		in = patterned(&race->rig, SIZE, GMM_DEVICE, 1);
		must(gmm_graph_bind(race->model.graph, LIST(NAMES("in"), in), NULL));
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

struct heard {
	size_t count;
	struct gmm_casualty last;
	char text[1024], label[32], origin[32];
};

static void hear(void *arg, const struct gmm_casualty *casualty)
{
	struct heard *heard = arg;

	heard->count++;
	heard->last = *casualty;
	snprintf(heard->text, sizeof(heard->text), "%s", casualty->text);
	snprintf(heard->label, sizeof(heard->label), "%s", casualty->label ?: "(none)");
	snprintf(heard->origin, sizeof(heard->origin), "%s", casualty->origin ?: "(none)");
}

TEST_F(graph, the_report_has_the_facts_with_an_origin_and_without)
{
	const struct gmm_alloc_opts *noted = GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE,
						      .label = "x\033[2J", .origin = "model.c:7");
	struct model m = capture(RIG, 1);
	char *addr = address(RIG, m.in.id), want[256];
	struct heard heard = {};
	gmm_id id, owner;

	OK(gmm_graph_check(m.graph, hear, &heard));
	OK(gmm_free(GMM, m.in.id));
	FAILS(ESTALE, "\"in\" is dead", gmm_graph_check(m.graph, hear, &heard));
	snprintf(
		want, sizeof(want),
		"binding \"in\" is dead: storage %#lx was freed, and its address %p holds no storage now",
		m.in.id, addr);
	EXPECT_STREQ(want, heard.text);
	EXPECT_TRUE(heard.count == 1 && !heard.last.new_id && !heard.last.origin);

	OK(gmm_alloc(GMM, SIZE, noted, &id));
	OK(gmm_graph_bind(m.graph, LIST(NAMES("in"), words_at(id, 0, SIZE)), NULL));
	addr = address(RIG, id);
	OK(gmm_free(GMM, id));
	owner = words(RIG, SIZE, GMM_DEVICE).id;
	ASSERT_EQ(addr, address(RIG, owner));
	EXPECT_EQ(-ESTALE, gmm_graph_check(m.graph, hear, &heard));
	EXPECT_TRUE(heard.last.old_id == id && heard.last.old_address == addr);
	EXPECT_TRUE(heard.last.new_id == owner && heard.last.new_address == addr);
	EXPECT_EQ(GMM_FATE_FREED, heard.last.fate);
	EXPECT_STREQ("x\033[2J", heard.label);
	EXPECT_STREQ("model.c:7", heard.origin);
	EXPECT_NE(NULL,
		  strstr(heard.text, "\"x\\x1b[2J\" (from model.c:7) was freed, and its address"));
}

TEST_F(graph, the_report_lists_every_binding_however_many)
{
	struct gmm_tensor all = words(RIG, 4000, GMM_DEVICE), tensors[1000];
	static char text[1000][8];
	const char *names[1000];
	struct heard heard = {};
	struct gmm_graph *graph;

	for (size_t i = 0; i < 1000; i++) {
		snprintf(text[i], sizeof(text[i]), "w%zu", i);
		names[i] = text[i];
		tensors[i] = words_at(all.id, 4 * i, 4);
	}
	OK(gmm_capture_begin(STREAM));
	OK(gmm_capture_end(STREAM, &(struct gmm_list){ 1000, tensors, names }, NULL, &graph));
	OK(gmm_free(GMM, all.id));
	FAILS(ESTALE, "gmm_graph_check() lists 992 more", gmm_graph_launch(graph, STREAM));
	EXPECT_EQ(-ESTALE, gmm_graph_check(graph, hear, &heard));
	EXPECT_EQ(1000, heard.count);
	EXPECT_NE(NULL, strstr(heard.text, "\"w999\""));
}

TEST_F(graph, an_overwritten_output_is_told_from_a_fresh_one)
{
	struct model m = capture(RIG, 1);
	struct gmm_output first, second;

	FAILS(EINVAL, "no launch", gmm_graph_output(m.graph, "out", &first));
	OK(gmm_graph_launch(m.graph, STREAM));
	OK(gmm_graph_output(m.graph, "out", &first));
	FAILS(EINVAL, "no launch", gmm_graph_output(m.graph, "in", &second));
	OK(gmm_output_check(GMM, &first));

	OK(gmm_graph_launch(m.graph, STREAM));
	OK(gmm_graph_output(m.graph, "out", &second));
	FAILS(ESTALE, "written since", gmm_output_check(GMM, &first));

	OK(gmm_graph_bind(m.graph, LIST(NAMES("out"), words(RIG, SIZE, GMM_HOST)), NULL));
	FAILS(EINVAL, "no launch", gmm_graph_output(m.graph, "out", &first));
	OK(gmm_graph_launch(m.graph, STREAM));
	OK(gmm_output_check(GMM, &second));
	OK(gmm_touch(GMM, m.out.id));
	EXPECT_EQ(-ESTALE, gmm_output_check(GMM, &second));
}

/* A producer's buffer takes the place of the one that a consumer was captured with. */
TEST_F(graph, a_rebinding_reaches_later_launches_only_and_updates_in_place)
{
	struct model m = capture(RIG, 1);
	struct gmm_tensor produced = patterned(RIG, SIZE, GMM_DEVICE, 2);
	struct gmm_tensor out = words(RIG, SIZE, GMM_HOST);
	const char *setting = getenv("CUDA_DOUBLE");
	bool refused = setting && strstr(setting, "update_refused");

	gate_close(RIG, 10000);
	OK(gmm_graph_launch(m.graph, STREAM));
	OK(gmm_free(GMM, m.in.id));
	OK(gmm_graph_bind(m.graph, LIST(NAMES("in", "out"), produced, out), NULL));
	OK(gmm_graph_launch(m.graph, STREAM));
	gate_open();
	EXPECT_TRUE(holds_pattern(RIG, &m.out, 1) && holds_pattern(RIG, &out, 2));
	EXPECT_EQ(RIG->gpu && !refused, graph_info(m.graph).updates);
	EXPECT_EQ(RIG->gpu * (1 + refused), graph_info(m.graph).instantiations);

	/* A copy to another kind of memory is more than an update can do. */
	out = words(RIG, SIZE, GMM_DEVICE);
	OK(gmm_graph_bind(m.graph, LIST(NAMES("out"), out), NULL));
	OK(gmm_graph_launch(m.graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 2));
	EXPECT_EQ(3, graph_info(m.graph).launches);
}

TEST_F(graph, a_pinned_temporary_that_was_dropped_is_not_read_again)
{
	struct gmm_tensor temporary = patterned(RIG, SIZE, GMM_HOST, 1), next;
	struct gmm_tensor dst = patterned(RIG, SIZE, GMM_DEVICE, 0);
	void *addr = address(RIG, temporary.id);
	struct gmm_graph *graph;

	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &dst, &temporary));
	OK(gmm_capture_end(STREAM, LIST(NAMES("dst", "src"), dst, temporary), NULL, &graph));
	OK(gmm_free(GMM, temporary.id));
	next = patterned(RIG, SIZE, GMM_HOST, 2);
	ASSERT_EQ(addr, address(RIG, next.id));
	FAILS(ESTALE, "now holds", gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 0));
}

TEST_F(graph, a_local_vector_has_no_id_or_a_dead_one)
{
	struct gmm_tensor dst = words(RIG, SIZE, GMM_DEVICE), src = words_at(0, 0, SIZE);
	void *vector = calloc(1, SIZE);
	struct gmm_graph *graph;

	OK(gmm_capture_begin(STREAM));
	src.offset = (uintptr_t)vector;
	FAILS(ESTALE, "not a valid id", gmm_copy(STREAM, &dst, &src));
	EXPECT_EQ(-ESTALE, gmm_capture_end(STREAM, LIST(NAMES("dst"), dst), NULL, &graph));

	OK(gmm_capture_begin(STREAM));
	src = adopted(RIG, vector, SIZE, 0);
	OK(gmm_copy(STREAM, &dst, &src));
	OK(gmm_capture_end(STREAM, LIST(NAMES("dst", "vector"), dst, src), NULL, &graph));
	OK(gmm_free(GMM, src.id));
	free(vector);
	FAILS(ESTALE, "\"vector\" is dead", gmm_graph_launch(graph, STREAM));
}

TEST_HARNESS_MAIN
