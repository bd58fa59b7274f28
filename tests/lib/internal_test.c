// SPDX-License-Identifier: GPL-2.0
/* What the public API cannot reach in a test's lifetime, or cannot see. */
#include "fixture.h"

#undef ARRAY_SIZE
#undef MIB
#include "core/span.h"
#include "graph/file/encode.h"
#include "core/lossy_index.h"
#include "storage/id.h"
#include "pool/planner.h"
#include "trace/trace.h"

RIG_FIXTURE(internal, NULL)

TEST_F(internal, a_slot_retires_before_its_generation_wraps)
{
	gmm_id first, last, next;

	OK(gmm_alloc(GMM, 1, NULL, &first));
	OK(gmm_free(GMM, first));
	id_slot(first)->id = first % ID_GENERATION - 2 * ID_GENERATION;

	OK(gmm_alloc(GMM, 1, NULL, &last));
	ASSERT_EQ(first % ID_GENERATION - ID_GENERATION, last);
	OK(gmm_free(GMM, last));
	OK(gmm_alloc(GMM, 1, NULL, &next));
	EXPECT_NE(id_slot(last), id_slot(next));
}

static bool never_alias(void *arg, const struct planned_buffer *a, const struct planned_buffer *b)
{
	return false;
}

/* Graphs compare each pair of buffers, and traces look up occupancy by time. */
TEST(graphs_and_traces_get_the_same_plan)
{
	static struct planned_buffer graph[200], trace[ARRAY_SIZE(graph)];
	unsigned int seed = 1;

	for (size_t count = 1; count <= ARRAY_SIZE(graph); count++) {
		uint64_t graphs, traces;

		for (size_t i = 0; i < count; i++) {
			uint64_t start = rand_r(&seed) % 100, length = 1 + rand_r(&seed) % count;

			graph[i] = trace[i] = (struct planned_buffer){ { start, start + length },
								       1 + rand_r(&seed) % 5000,
								       .index = i };
		}
		OK(planner_place(graph, count, never_alias, NULL, &graphs));
		OK(planner_place(trace, count, NULL, NULL, &traces));
		ASSERT_EQ(graphs, traces);
		for (size_t i = 0; i < count; i++)
			ASSERT_EQ(graph[i].offset, trace[i].offset);
	}
}

TEST(the_interval_tree_agrees_with_a_scan)
{
	static struct span spans[300];
	static bool present[ARRAY_SIZE(spans)];
	struct span *root = NULL, *span;
	unsigned int seed = 1;

	for (int round = 0; round < 20000; round++) {
		size_t i = rand_r(&seed) % ARRAY_SIZE(spans), want = 0, got = 0;
		uint64_t start = rand_r(&seed) % 500, end = start + 1 + rand_r(&seed) % 40,
			 last = 0;

		if (present[i]) {
			span_remove(&root, &spans[i]);
		} else {
			spans[i].start = rand_r(&seed) % 500;
			spans[i].end = spans[i].start + 1 + rand_r(&seed) % 60;
			span_insert(&root, &spans[i]);
		}
		present[i] = !present[i];

		for (i = 0; i < ARRAY_SIZE(spans); i++)
			want += present[i] && spans[i].start < end && spans[i].end > start;
		span_for_each(span, root, start, end) {
			ASSERT_TRUE(present[span - spans] && span->start < end &&
				    span->end > start);
			ASSERT_LE(last, span->start);
			last = span->start;
			got++;
		}
		ASSERT_EQ(want, got);
	}
}

static bool hinted(struct lossy_index *index, uint32_t value)
{
	uint32_t offered = 0;

	do
		offered = lossy_index_next(index, hash_u64(value), offered);
	while (offered && offered != value);
	return offered;
}

TEST(the_lossy_index_loses_few_entries_and_removes_exactly)
{
	/* Just short of where the table grows, and up to the greatest value. */
	const uint32_t count = 57000, first = (1 << LOSSY_INDEX_BITS) - count;
	struct lossy_index index = {};
	size_t found = 0;

	for (uint32_t i = 0; i < count; i++)
		for (uint32_t j = lossy_index_grow(&index) ? 0 : i; j <= i; j++)
			lossy_index_add(&index, hash_u64(first + j), first + j);
	for (uint32_t i = first; i < first + count; i += 2)
		lossy_index_remove(&index, hash_u64(i), i);
	for (uint32_t i = first; i < first + count; i += 2) {
		ASSERT_FALSE(hinted(&index, i));
		found += hinted(&index, i + 1);
	}
	EXPECT_LE(count / 2 * 99 / 100, found);
	lossy_index_destroy(&index);
}

TEST(escaping_keeps_text_and_never_cuts_a_character)
{
	static const char *const cases[][2] = {
		{ "gewicht.ä 重 🙂", "gewicht.ä 重 🙂" },
		{ "a\n\033[0m\177", "a\\x0a\\x1b[0m\\x7f" },
		{ "\xc2\x9b", "\\xc2\\x9b" },
		{ "\xc0\xaf\xed\xa0\x80\xe9", "\\xc0\\xaf\\xed\\xa0\\x80\\xe9" },
		{ "\xe2\x80\xa8", "\\xe2\\x80\\xa8" },
	};
	char buf[64];

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		EXPECT_EQ(strlen(cases[i][1]), gmm_escape(buf, sizeof(buf), cases[i][0]));
		EXPECT_STREQ(cases[i][1], buf);
	}
	EXPECT_EQ(5, gmm_escape(buf, 4, "a重b"));
	EXPECT_STREQ("a", buf);
	EXPECT_EQ(4, gmm_escape(NULL, 0, "\t"));
}

/* Reads two nodes with a tensor each, as if so many had come before. */
static int read_trace_after(size_t nodes, size_t mentions)
{
#define NODE                                                                                    \
	"{\"id\": 2, \"name\": \"\", \"parent\": 1, \"op_schema\": \"\", \"outputs\": [], "     \
	"\"output_shapes\": [], \"output_types\": [], \"inputs\": [[1, 2, 0, 1, 4, \"cpu\"]], " \
	"\"input_shapes\": [[1]], \"input_types\": [\"Tensor(float)\"]}"
	/* It ends in an error, since a whole trace is walked from its first node. */
	static const char text[] = "{\"schema\": \"1.0.1\", \"nodes\": [," NODE "," NODE "?]}";
	struct gmm_trace *trace = calloc(1, sizeof(*trace));
	struct trace_node node[2];
	struct tensor_ref mention[2];
	/* Only the two after the count are touched. */
	struct parsed_trace outline = {
		{ (void *)((uintptr_t)node - nodes * sizeof(*node)), nodes, nodes + 2 },
		{ (void *)((uintptr_t)mention - mentions * sizeof(*mention)), mentions,
		  mentions + 2 },
	};
	int ret;

	trace->strings = json_object();
	write_file(scratch("trace"), text, strlen(text));
	ret = trace_read(trace, scratch("trace"), &outline);
	free(outline.devices.at);
	gmm_trace_close(trace);
	return ret;
}

TEST_F(internal, a_trace_has_a_limit_on_nodes_and_on_tensors)
{
	FAILS(EBADMSG, "after a node", read_trace_after((1 << 25) - 2, (1 << 27) - 2));
	FAILS(EBADMSG, "nodes; the limit is 33554432", read_trace_after((1 << 25) - 1, 0));
	FAILS(EBADMSG, "tensors; the limit is 134217728", read_trace_after(1, (1 << 27) - 1));
}

TEST_F(internal, a_graph_file_is_not_saved_past_a_limit)
{
	json_t *names = json_array();
	blob_vec blobs = {};

	while (json_array_size(names) <= 65536)
		json_array_append(names, json_null());
	FAILS(EINVAL, "65537 graphs; the limit is 65536",
	      encode_add_json(&blobs, json_pack("{s:o}", "graphs", names), "manifest"));
}

TEST_HARNESS_MAIN
