// SPDX-License-Identifier: GPL-2.0
/* The calls on a trace, and a small trace damaged in every place. */
#include <stdio.h>

#include "fixture.h"

#define NOTHING "{\"values\": [], \"shapes\": [], \"types\": []}"
#define SIDE(storage, length)                                                      \
	"{\"values\": [[[1," #storage ",0," #length ",4,\"cpu\"]],-1.5e+3,true], " \
	"\"shapes\": [[[" #length "]],[],[]], \"strides\": [[[1]],[],[]], "        \
	"\"types\": [\"GenericList[Tensor(float)]\",\"Double\",\"Bool\"]}"
#define NODE(id, parent, name, inputs, outputs)                               \
	"\n{\"id\": " #id ", \"name\": \"" name "\", \"ctrl_deps\": " #parent \
	", \"inputs\": " inputs ", \"outputs\": " outputs                     \
	", \"attrs\": [{\"name\": \"op_schema\", \"value\": \"f\"}]}"
#define NODE_END "\"f\"}]}"

/* clang-format off */
static const char sample[] =
	"{\"schema\": \"1.1.1\", \"nodes\": ["
	NODE(3, 2, "inner", NOTHING, SIDE(8, 100)) ","
	NODE(2, 1, "out\\u00e9r \\\"\\u0000\\ud800", SIDE(9, 1), SIDE(8, 100)) ","
	NODE(4, 1, "\xe2\x82\xac \"raw\"", SIDE(8, 100), SIDE(9, 50))
	"\n], \"finish_ts\": 12}";
/* clang-format on */

FIXTURE(trace)
{
	struct gmm_trace *trace;
};

FIXTURE_SETUP(trace)
{
	write_file(scratch("in"), sample, strlen(sample));
	OK(gmm_trace_open(scratch("in"), NULL, &self->trace));
}

FIXTURE_TEARDOWN(trace)
{
	gmm_trace_close(self->trace);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

static int open_text(const char *text, size_t size, struct gmm_trace **out)
{
	/* Writing over a file makes some file systems wait for the disk. */
	unlink(scratch("in"));
	write_file(scratch("in"), text, size);
	return gmm_trace_open(scratch("in"), NULL, out);
}

static uint64_t nodes_of(const struct gmm_trace *trace)
{
	struct gmm_trace_info info = { sizeof(info) };

	must(gmm_trace_query(trace, &info));
	return info.nodes;
}

/* Whether its fix is a whole trace with the same storages, each with an id of its own. */
static bool fix_is_valid(const struct gmm_trace *trace)
{
	struct gmm_traced_figures before = { sizeof(before) }, after = before;
	struct gmm_trace_info info = { sizeof(info) };
	struct gmm_trace *again;
	const char *warning;
	bool holds;

	must(gmm_trace_fix(trace, scratch("out")));
	must(gmm_trace_open(scratch("out"), NULL, &again));
	must(gmm_trace_figures(trace, GMM_TRACE_ALL_DEVICES, &before));
	must(gmm_trace_figures(again, GMM_TRACE_ALL_DEVICES, &after));
	must(gmm_trace_query(trace, &info));
	warning = gmm_trace_warning(again, 0);
	holds = (!warning || strstr(warning, "newer")) &&
		nodes_of(again) == info.nodes + info.added_nodes &&
		after.ids_in_file == before.storages && after.storages == before.storages &&
		after.peak_bytes == before.peak_bytes &&
		after.resident_peak_bytes == before.resident_peak_bytes;
	gmm_trace_close(again);
	return holds;
}

TEST_F(trace, a_storage_reports_its_lifetime)
{
	struct gmm_traced_storage s = { sizeof(s) };

	OK(gmm_trace_storage(self->trace, 0, &s));
	EXPECT_TRUE(s.id == 9 && s.bytes == 4 && s.first == 0 && s.last == 0 && !s.made_by);
	OK(gmm_trace_storage(self->trace, 1, &s));
	EXPECT_TRUE(s.id == 8 && s.bytes == 400 && s.first == 1 && s.last == 3);
	EXPECT_STREQ("out\u00e9r \"\ufffd\ufffd", s.made_by);
	EXPECT_STREQ("inner", s.first_used_by);
	EXPECT_STREQ("\u20ac \"raw\"", s.last_used_by);
	OK(gmm_trace_storage(self->trace, 2, &s));
	EXPECT_TRUE(s.id == 10 && s.id_in_file == 9 && s.bytes == 200 && s.first == 4);
	FAILS(ENOENT, "no storage 3", gmm_trace_storage(self->trace, 3, &s));
}

TEST_F(trace, a_device_has_figures)
{
	struct gmm_traced_figures f = { sizeof(f) };

	OK(gmm_trace_figures(self->trace, 0, &f));
	EXPECT_STREQ("cpu", f.device);
	EXPECT_TRUE(f.ids_in_file == 2 && f.storages == 3 && f.believed_peak_bytes == 600);
	EXPECT_TRUE(f.peak_bytes == 400 && f.peak_moment == 1 && f.planned_bytes == 400);
	EXPECT_TRUE(f.resident_peak_bytes == 604 && f.resident_peak_moment == 4);
	EXPECT_STREQ("forward", f.resident_peak_phase);
	FAILS(ENOENT, "no device 1", gmm_trace_figures(self->trace, 1, &f));
	FAILS(EINVAL, "NULL", gmm_trace_figures(NULL, 0, &f));
	FAILS(ENOENT, "missing: cannot open",
	      gmm_trace_open(scratch("missing"), NULL, &self->trace));
	FAILS(EIO, "Is a directory", gmm_trace_open(scratch(""), NULL, &self->trace));
}

TEST_F(trace, the_plan_can_be_left_out)
{
	struct gmm_trace_opts opts = { sizeof(opts), GMM_TRACE_NO_PLAN };
	struct gmm_traced_figures f = { sizeof(f) };
	struct gmm_trace *trace;

	OK(gmm_trace_open(scratch("in"), &opts, &trace));
	OK(gmm_trace_figures(trace, 0, &f));
	EXPECT_TRUE(f.storages == 3 && f.peak_bytes == 400 && f.planned_bytes == 0);
	EXPECT_TRUE(fix_is_valid(trace));
	gmm_trace_close(trace);

	opts.flags <<= 1;
	FAILS(EINVAL, "flag", gmm_trace_open(scratch("in"), &opts, &trace));
}

TEST_F(trace, a_file_that_has_changed_is_not_fixed)
{
	char *text = strdup(sample);

	*strstr(text, "inner") = 'I';
	write_file(scratch("in"), text, strlen(text));
	free(text);
	FAILS(EBADMSG, "has changed", gmm_trace_fix(self->trace, scratch("out")));
	write_file(scratch("in"), sample, strlen(sample) - 1);
	FAILS(EBADMSG, "has changed", gmm_trace_fix(self->trace, scratch("out")));
	EXPECT_EQ(1, scratch_files());
}

TEST_F(trace, a_cut_anywhere_keeps_the_whole_nodes)
{
	const size_t first = strchr(sample, '[') + 1 - sample, tail = strlen(NODE_END);
	char text[sizeof(sample) + 8];

	for (size_t cut = 0, nodes = 0; cut < strlen(sample); cut++) {
		nodes += cut >= tail && !memcmp(sample + cut - tail, NODE_END, tail);
		for (int padding = 0; padding < 3; padding++) {
			struct gmm_trace *trace;
			int ret;

			memset(text, padding == 1 ? ' ' : 0, sizeof(text));
			memcpy(text, sample, cut);
			ret = open_text(text, padding ? sizeof(text) : cut, &trace);
			ASSERT_EQ(cut < first ? -EBADMSG : 0, ret)
			TH_LOG("at %zu: %s", cut, gmm_last_error());
			if (ret)
				continue;
			ASSERT_EQ(nodes, nodes_of(trace));
			ASSERT_NE(NULL, strstr(gmm_trace_warning(trace, nodes == 3), "cut off"));
			ASSERT_TRUE(cut % 8 || fix_is_valid(trace)) TH_LOG("at %zu", cut);
			gmm_trace_close(trace);
		}
	}
}

TEST_F(trace, a_changed_byte_gives_a_position_or_loses_no_node)
{
	static const char bytes[] = "\"\\{}[],: 09-\xff";
	char text[sizeof(sample)];
	size_t read = 0;

	for (size_t i = 0; i < strlen(sample) * sizeof(bytes); i++) {
		struct gmm_trace *trace;
		int ret;

		memcpy(text, sample, sizeof(text));
		text[i / sizeof(bytes)] = bytes[i % sizeof(bytes)];
		ret = open_text(text, strlen(sample), &trace);
		if (ret) {
			ASSERT_EQ(-EBADMSG, ret);
			EXPECT_MESSAGE(", column ");
			continue;
		}
		ASSERT_EQ(3, nodes_of(trace)) TH_LOG("%s", text);
		ASSERT_TRUE(++read % 16 || fix_is_valid(trace)) TH_LOG("%s", text);
		gmm_trace_close(trace);
	}
	EXPECT_GT(read, 100);
}

TEST_HARNESS_MAIN
