// SPDX-License-Identifier: GPL-2.0
#include <err.h>

#include "graph_model.h"
#include "rewrite.h"

RIG_FIXTURE(graph_file, NULL)

TEST_F(graph_file, a_saved_graph_runs_in_another_context_at_other_addresses)
{
	struct gmm_binding binding = { .size = sizeof(binding) };
	struct gmm_tensor in, work, out;
	struct gmm_graph *graph;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g"), NULL));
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

	OK(gmm_graph_bind(graph, LIST(NAMES("out", "in"), out, in), NULL));
	FAILS(ESTALE, "\"work\" is not bound", gmm_graph_launch(graph, STREAM));
	OK(gmm_graph_bind(graph, LIST(NAMES("work"), work), NULL));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 5));
}

TEST_F(graph_file, only_a_gpu_takes_kernels_from_the_file)
{
	struct gmm_graph *graph;
	struct gmm *bare;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g"), NULL));
	OK(gmm_open(NULL, &bare));
	if (RIG->gpu) {
		OK(gmm_graph_load(bare, scratch("g"), NULL, &graph));
	} else {
		FAILS(ENOENT, "kernel \"axpy\"", gmm_graph_load(bare, scratch("g"), NULL, &graph));
	}
	gmm_close(bare);
}

static struct gmm_graph *with_scratch(struct rig *rig, size_t bytes)
{
	const struct gmm_list *list = LIST(NAMES("in", "out"), words(rig, bytes, GMM_DEVICE),
					   words(rig, bytes, GMM_DEVICE));
	const uint32_t roles[] = { GMM_ROLE_WEIGHT, GMM_ROLE_STATE };
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	must(through_scratch(NULL, rig->stream, list));
	must(gmm_capture_end(rig->stream, list, GMM_OPTS(gmm_capture_opts, .roles = roles),
			     &graph));
	return graph;
}

static size_t count_tensors(const char *path)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	struct gmm_checkpoint *checkpoint;
	size_t count = 0;

	must(gmm_checkpoint_open(path, &checkpoint));
	while (!gmm_checkpoint_entry(checkpoint, count, &entry))
		count++;
	gmm_checkpoint_close(checkpoint);
	return count;
}

TEST_F(graph_file, many_graphs_share_a_file_its_images_and_an_area)
{
	struct gmm_graph *saved[] = { capture(RIG, 1).graph, capture(RIG, 2).graph,
				      with_scratch(RIG, SIZE), with_scratch(RIG, MIB) };
	struct gmm_binding small = { .size = sizeof(small) }, large = small;
	struct gmm_scratch_area *area;
	struct gmm_graphs *all;
	struct gmm_graph *one;

	FAILS(EEXIST, "two graphs",
	      gmm_graphs_save(&(struct gmm_graphs){ 2, saved, NAMES("a", "a") }, scratch("g"),
			      NULL));
	OK(gmm_graphs_save(&(struct gmm_graphs){ 4, saved, NAMES("a", "b", "small", "large") },
			   scratch("g"), NULL));
	EXPECT_EQ(1 + 4 + !!axpy_def().image, count_tensors(scratch("g")));

	FAILS(EINVAL, "holds 4 graphs", gmm_graph_load(GMM, scratch("g"), NULL, &one));
	FAILS(ENOENT, "no graph \"c\"",
	      gmm_graph_load(GMM, scratch("g"), GMM_OPTS(gmm_graph_load_opts, .name = "c"), &one));
	OK(gmm_graph_load(GMM, scratch("g"), GMM_OPTS(gmm_graph_load_opts, .name = "large"), &one));
	EXPECT_EQ(MIB, graph_info(one).scratch_peak);
	OK(gmm_graph_binding(one, 0, &large));
	EXPECT_TRUE(large.role == GMM_ROLE_WEIGHT && large.place == GMM_DEVICE);

	OK(gmm_scratch_area_create(GMM, NULL, &area));
	OK(gmm_graphs_load(GMM, scratch("g"), GMM_OPTS(gmm_graph_load_opts, .area = area), &all));
	gmm_scratch_area_destroy(area);
	ASSERT_EQ(4, all->count);
	EXPECT_STREQ("small", all->names[2]);
	for (size_t i = 2; i < 4; i++) {
		size_t bytes = i == 2 ? SIZE : MIB;
		struct gmm_tensor out = words(RIG, bytes, GMM_DEVICE);

		OK(gmm_graph_bind(
			all->graphs[i],
			LIST(NAMES("out", "in"), out, patterned(RIG, bytes, GMM_DEVICE, i)), NULL));
		OK(gmm_graph_launch(all->graphs[i], STREAM));
		EXPECT_TRUE(holds_pattern(RIG, &out, i));
		OK(gmm_graph_binding(all->graphs[i], 2, i == 2 ? &small : &large));
	}
	EXPECT_EQ(small.tensor.id, large.tensor.id);
	gmm_graphs_release(all);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, small.tensor.id));
	OK(gmm_graphs_load(GMM, scratch("g"), NULL, &all));
}

TEST_F(graph_file, weights_are_bound_by_name_from_a_checkpoint)
{
	struct gmm_tensor w = patterned(RIG, SIZE, GMM_HOST, 7), out = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_list *weights;
	struct gmm_graph *graph;

	OK(gmm_graph_save(with_scratch(RIG, SIZE), scratch("g"), NULL));
	OK(gmm_save(GMM, scratch("w"), LIST(NAMES("a", "in"), words(RIG, 12, GMM_HOST), w), NULL));
	FAILS(EBADMSG, "not a graph", gmm_graph_load(GMM, scratch("w"), NULL, &graph));
	OK(gmm_graph_load(GMM, scratch("g"), NULL, &graph));
	OK(gmm_graph_bind(graph, LIST(NAMES("out"), out), NULL));
	FAILS(ESTALE, "graph: binding \"in\" is not bound; call", gmm_graph_launch(graph, STREAM));
	OK(gmm_load(GMM, scratch("w"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &weights));
	OK(gmm_graph_bind(graph, weights, GMM_OPTS(gmm_bind_opts, .flags = GMM_BIND_IGNORE_EXTRA)));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 7));
	gmm_list_release(weights);
}

TEST_F(graph_file, a_description_needs_no_context_and_refers_to_bindings_by_index)
{
	struct gmm_graph *saved[] = { capture(RIG, 1).graph, with_scratch(RIG, MIB) };
	char *json = NULL;

	OK(gmm_graphs_save(&(struct gmm_graphs){ 2, saved, NAMES("a", "b") }, scratch("g"), NULL));
	rig_close(RIG);
	EXPECT_EQ(-EINVAL, gmm_graphs_describe(NULL, NULL, &json));
	EXPECT_EQ(-EINVAL, gmm_graphs_describe(scratch("g"), NULL, NULL));
	FAILS(ENOENT, "no graph \"c\"", gmm_graphs_describe(scratch("g"), "c", &json));
	EXPECT_EQ(NULL, json);

	OK(gmm_graphs_describe(scratch("g"), NULL, &json));
	EXPECT_TRUE(strstr(json, "{\"name\":\"a\"") && strstr(json, "{\"name\":\"b\""));
	EXPECT_TRUE(strstr(json, "\"kernel\":0,") && strstr(json, "\"binding\":1,\"offset\":2048"));
	free(json);
	OK(gmm_graphs_describe(scratch("g"), "b", &json));
	EXPECT_TRUE(!strstr(json, "{\"name\":\"a\"") && strstr(json, "\"scratch_bytes\":1048576,"));
	free(json);
	rig_open(RIG, NULL);
}

static void replace(char *bytes, size_t size, const char *from, const char *to)
{
	char *at = memmem(bytes, size, from, strlen(from));

	if (!at || strlen(from) != strlen(to))
		errx(1, "cannot replace %s", from);
	memcpy(at, to, strlen(from));
}

/* A copy of "g" with an edit, and without checksums if that is to reach the parser. */
static const char *edited(const char *from, const char *to, bool checksums)
{
	size_t size;
	char *bytes = read_file(scratch("g"), &size);

	replace(bytes, size, from, to);
	if (!checksums)
		drop_header_checksum(bytes);
	write_file(scratch("edited"), bytes, size);
	free(bytes);
	return scratch("edited");
}

TEST_F(graph_file, checksums_find_damage)
{
	struct gmm_graph *graph;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g"), NULL));
	FAILS(EBADMSG, "\"graph.0\" does not match",
	      gmm_graph_load(GMM, edited("\"args\":\"00", "\"args\":\"01", true), NULL, &graph));
	FAILS(EBADMSG, "header is damaged",
	      gmm_graph_load(GMM, edited("\"U8\"", "\"I8\"", true), NULL, &graph));
}

TEST_F(graph_file, another_device_is_refused_unless_that_is_allowed)
{
	const struct gmm_graph_load_opts *any =
		GMM_OPTS(gmm_graph_load_opts, .flags = GMM_GRAPH_LOAD_ANY_DEVICE);
	struct gmm_graph *graph;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g"), NULL));
	edited(RIG->gpu ? "\"arch\":\"sm_" : "\"arch\":\"hos", "\"arch\":\"gfx", false);
	FAILS(EXDEV, "another device, gfx", gmm_graph_load(GMM, scratch("edited"), NULL, &graph));
	OK(gmm_graph_load(GMM, scratch("edited"), any, &graph));
}

TEST_F(graph_file, wrong_contents_are_refused_before_anything_runs)
{
	static const struct {
		const char *from, *to, *message;
	} edits[] = {
		{ "[1,2048,", "[1,2052,", "outside binding \"work\"" },
		{ "[1,2048,", "[1,-204,", "outside binding" },
		{ "[[2,0,0]", "[[3,0,0]", "no binding 3" },
		{ "[[2,0,0]", "[[2,0,9]", "no layout 9" },
		{ "[[2,0,0]", "[[2,0  ]", "not a binding, an offset" },
		{ "\"after\":[0]", "\"after\":[1]", "cycle" },
		{ "\"after\":[1]", "\"after\":[4]", "cycle" },
		{ "\"after\":[1]", "\"after\":\"1\"", "increasing indices" },
		{ "\"kernel\":0", "\"kernel\":1", "no kernel 1" },
		{ "\"op\":\"fill\"", "\"op\":\"frob\"", "\"frob\" is unknown" },
		{ "\"op\":\"copy\"", "\"op\":\"fill\"", "args" },
		{ "\"args\":\"00", "\"args\":\"zz", "hex" },
		{ "\"name\":\"work\"", "\"name\":\"out\" ", "two bindings" },
		{ "\"output\"", "\"weight\"", "writes its weight" },
		{ "\"output\"", "\"outpot\"", "role \"outpot\"" },
		{ "\"place\":\"host", "\"place\":\"disk", "place \"disk\"" },
		{ "\"strides\":[1]", "\"strides\":[ ]", "strides" },
		{ "\"nodes\"", "\"nodez\"", "\"nodes\" is not a list" },
		{ "{\"layouts\"", "[\"layouts\"", "JSON" },
		{ "[\"main\"]", "[      ]", "names no graph" },
		{ "\"graph.0\"", "\"graph.1\"", "missing" },
		{ "\"manifest\"", "\"manifast\"", "missing" },
	};
	struct gmm_graph *graph;

	OK(gmm_graph_save(capture(RIG, 1).graph, scratch("g"), NULL));
	for (size_t i = 0; i < ARRAY_SIZE(edits); i++)
		FAILS(EBADMSG, edits[i].message,
		      gmm_graph_load(GMM, edited(edits[i].from, edits[i].to, false), NULL, &graph));
}

TEST_HARNESS_MAIN
