// SPDX-License-Identifier: GPL-2.0
/* What only CUDA has: the caller's streams and memory, arenas, and imported graphs. */
#include "../graph_import/client.h"
#include "scenario.h"

#define IMPORTING .flags = (CUDA_ONLY | OPENS_ITS_OWN)

SCENARIO(the_callers_own, IMPORTING)
{
	struct gmm_tensor theirs = words_at(0, 0, BYTES), ours;
	struct gmm_stream *stream;
	struct gmm_arena *arena;
	struct client c;
	CUdeviceptr addr;
	void *handle;

	TRY(gmm_driver_query(INFO(gmm_driver_info)));
	client_open(&c);
	CU(cuMemAlloc(&addr, BYTES));
	TRY(gmm_stream_adopt(c.rig.gmm, c.stream, &stream));
	TRY(gmm_stream_handle(stream, &handle));
	TRY(gmm_adopt(c.rig.gmm, (void *)(uintptr_t)addr, BYTES, NULL, &theirs.id));
	TRY(gmm_arena_create(c.rig.gmm, NULL, &arena));
	TRY(gmm_tensor_alloc(c.rig.gmm, GMM_U32, 1, theirs.shape,
			     ON_DEVICE(gmm_alloc_opts, .arena = arena, .label = "ours"), &ours));
	ours.shape[0] = c.w.shape[0];
	TRY(gmm_copy(stream, &ours, &c.w));
	TRY(gmm_copy(stream, &theirs, &ours));
	TRY(gmm_stream_sync(stream));
	CHECK(holds_pattern(&c.rig, &theirs, WEIGHT_PATTERN));
	DO(gmm_arena_destroy(arena));
	TRY(gmm_free(c.rig.gmm, ours.id));
	TRY(gmm_free(c.rig.gmm, theirs.id));
	CU(cuMemFree(addr));
	client_close(&c);
}

SCENARIO(importing_a_graph, IMPORTING)
{
	struct gmm_tensor x, y;
	struct client c;
	struct step step;
	CUgraph graph;

	client_open(&c);
	step = queue_step(&c, 1);
	graph = end_capture(&c);
	TRY(import_step(&c, graph, &step));
	CU(cuGraphDestroy(graph));
	TRY(gmm_graph_launch(step.graph, c.rig.stream));
	CHECK(is_result(&c.rig, &step.tensors[OUT], 1, 0));

	x = patterned(&c.rig, step.bytes, GMM_DEVICE, 2);
	y = words(&c.rig, step.bytes, GMM_DEVICE);
	TRY(gmm_graph_bind(step.graph, LIST(NAMES("x", "y"), x, y), NULL));
	TRY(gmm_graph_launch(step.graph, c.rig.stream));
	CHECK(is_result(&c.rig, &y, 2, 1));
	client_close(&c);
}

static int save_step(struct step *step, const char *path)
{
	return gmm_graphs_save(&(struct gmm_graphs){ 1, &step->graph, NAMES("step") }, path,
			       GMM_OPTS(gmm_graph_save_opts, .flags = GMM_GRAPH_SAVE_TEST));
}

SCENARIO(saving_an_imported_graph, IMPORTING)
{
	struct client c;
	struct step step;

	client_open(&c);
	step = capture_step(&c, 1);
	TRY_WRITING(save_step(&step, "out/graph"));
	must(gmm_graph_launch(step.graph, c.rig.stream));
	CHECK(is_result(&c.rig, &step.tensors[OUT], 1, 0));
	client_close(&c);
}

static void save_imported(struct rig *rig)
{
	struct client c;
	struct step step;

	client_open(&c);
	step = capture_step(&c, 1);
	must(save_step(&step, "in/graph"));
	must(gmm_save(c.rig.gmm, "in/weights", LIST(NAMES("w"), c.w), NULL));
	client_close(&c);
}

SCENARIO(loading_an_imported_graph, .prepare = save_imported, .flags = CUDA_ONLY)
{
	struct gmm_tensor x = patterned(rig, ROW, GMM_HOST, 2), y = words(rig, ROW, GMM_DEVICE);
	struct gmm_checkpoint *weights;
	struct gmm_graphs *graphs;

	must(gmm_checkpoint_open("in/weights", &weights));
	TRY(gmm_graphs_load(
		rig->gmm, "in/graph",
		GMM_OPTS(gmm_graph_load_opts, .flags = GMM_GRAPH_LOAD_TEST, .weights = weights),
		&graphs));
	gmm_checkpoint_close(weights);
	must(gmm_graph_bind(graphs->graphs[0], LIST(NAMES("x", "y"), x, y), NULL));
	TRY(gmm_graph_launch(graphs->graphs[0], rig->stream));
	CHECK(is_result(rig, &y, 2, 0));
	DO(gmm_graphs_release(graphs));
}
