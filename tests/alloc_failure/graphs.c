// SPDX-License-Identifier: GPL-2.0
/* Capture, graphs, their cache and their files. */
#include "scenario.h"

#define PAIR(x, y) LIST(NAMES("x", "y"), x, y)

/* Copies x to y, by way of each kind of operation, scratch and a second stream. */
static int record(void *arg, struct gmm_stream *stream, const struct gmm_list *bindings)
{
	const struct gmm_tensor *x = &bindings->tensors[0], *y = &bindings->tensors[1];
	struct gmm_tensor a, b, first;
	struct gmm_event event;
	struct rig *rig = arg;
	int ret = gmm_capture_scratch(stream, GMM_DEVICE, GMM_U32, 1, x->shape, &a) ?:
			  gmm_capture_scratch(stream, GMM_DEVICE, GMM_U32, 1, x->shape, &b);

	if (ret)
		return ret;
	first = words_at(b.id, 0, 4);
	ret = gmm_copy(stream, &a, x) ?: gmm_fill(stream, &b, &(uint32_t){ 0 });
	if (!ret)
		ret = gmm_put(stream, &first, &(uint32_t){ 0 }) ?: gmm_event_record(stream, &event);
	if (!ret)
		ret = gmm_stream_wait(rig->stream, &event) ?: launch_axpy(rig, b, 1, a);
	if (!ret)
		ret = gmm_event_record(rig->stream, &event) ?: gmm_stream_wait(stream, &event);
	return ret ?: gmm_cast(stream, y, &b, NULL);
}

static int capture(struct rig *rig, struct gmm_stream *stream, const struct gmm_list *bindings,
		   struct gmm_scratch_area *area, struct gmm_graph **out)
{
	int ret = gmm_capture_begin(stream), ended;

	if (ret)
		return ret;
	ret = record(rig, stream, bindings);
	ended = gmm_capture_end(stream, bindings, GMM_OPTS(gmm_capture_opts, .area = area), out);
	if (ret && !ended)
		gmm_graph_destroy(*out);
	return ret ?: ended;
}

static void check_replay(struct rig *rig, struct gmm_graph *graph, enum gmm_place place)
{
	struct gmm_tensor x = patterned(rig, BYTES, place, 2), y = words(rig, BYTES, place);

	TRY(gmm_graph_bind(graph, PAIR(x, y), NULL));
	TRY(gmm_graph_launch(graph, rig->stream));
	TRY(gmm_stream_sync(rig->stream));
	CHECK(holds_pattern(rig, &y, 2));
}

static void count_casualty(void *count, const struct gmm_casualty *casualty)
{
	*(size_t *)count += casualty->fate == GMM_FATE_FREED;
}

static int check_finds_one(struct gmm_graph *graph)
{
	size_t count = 0;
	int ret = gmm_graph_check(graph, count_casualty, &count);

	CHECK(ret);
	return ret == -ESTALE && count == 1 ? 0 : ret;
}

SCENARIO(a_graph)
{
	struct gmm_tensor x = patterned(rig, BYTES, GMM_DEVICE, 1),
			  y = words(rig, BYTES, GMM_DEVICE);
	struct gmm_stream *stream = new_stream(rig);
	struct gmm_scratch_area *area;
	struct gmm_graph *graph = NULL;
	struct gmm_output output;

	TRY(gmm_scratch_area_create(rig->gmm, NULL, &area));
	TRY(capture(rig, stream, PAIR(x, y), area, &graph));
	TRY(gmm_graph_launch(graph, stream));
	TRY(gmm_stream_sync(stream));
	TRY(gmm_graph_output(graph, "y", &output));
	TRY(gmm_output_check(rig->gmm, &output));
	CHECK(holds_pattern(rig, &y, 1));
	TRY(gmm_graph_query(graph, INFO(gmm_graph_info)));
	TRY(gmm_graph_binding(graph, 0, INFO(gmm_binding)));
	TRY(gmm_free(rig->gmm, x.id));
	TRY(check_finds_one(graph));
	check_replay(rig, graph, GMM_DEVICE);
	DO(gmm_scratch_area_destroy(area));
	DO(gmm_graph_destroy(graph));
}

static void explain(void *arg, const char *key, const char *why)
{
	CHECK(*why);
}

SCENARIO(the_graph_cache)
{
	static const size_t sizes[] = { BYTES, BYTES, 2 * BYTES };
	struct gmm_stream *stream = new_stream(rig);
	struct gmm_graph_cache *cache;

	TRY(gmm_graph_cache_create(
		rig->gmm, GMM_OPTS(gmm_graph_cache_opts, .limit = 1, .explain = explain), &cache));
	for (size_t i = 0; i < 3; i++) {
		struct gmm_tensor x = patterned(rig, sizes[i], GMM_DEVICE, i);
		struct gmm_tensor y = words(rig, sizes[i], GMM_DEVICE);

		TRY(gmm_graph_cache_launch(cache, stream, "key", PAIR(x, y), record, rig));
		TRY(gmm_stream_sync(stream));
		CHECK(holds_pattern(rig, &y, i));
	}
	TRY(gmm_graph_cache_query(cache, INFO(gmm_graph_cache_info)));
	DO(gmm_graph_cache_destroy(cache));
}

static struct gmm_graph *captured(struct rig *rig)
{
	struct gmm_tensor x = words(rig, BYTES, GMM_DEVICE), y = words(rig, BYTES, GMM_DEVICE);
	struct gmm_graph *graph = NULL;

	must(capture(rig, new_stream(rig), PAIR(x, y), NULL, &graph));
	return graph;
}

SCENARIO(saving_a_graph)
{
	struct gmm_graph *graph = captured(rig);

	TRY_WRITING(gmm_graph_save(graph, "out/graph", NULL));
}

static void save_graph(struct rig *rig)
{
	must(gmm_graph_save(captured(rig), "in/graph", NULL));
}

SCENARIO(loading_a_graph, .prepare = save_graph)
{
	struct gmm_graph *graph;

	TRY(gmm_graph_load(rig->gmm, "in/graph", NULL, &graph));
	check_replay(rig, graph, GMM_DEVICE);
}
