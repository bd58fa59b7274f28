// SPDX-License-Identifier: MIT
/*
 * Saves a graph, times loading it, and prints JSON for graph.py.
 *
 * The graph is made of blocks of four nodes, each with a binding and two scratch
 * tensors of its own, so that all that a loader reads grows together.
 */
#include "graph_kernels.h"
#include "graph_fixture.h"

#define BLOCK_NODES 4

static void record_block(const struct fixture *fixture, struct gmm_kernel *kernel,
			 const struct gmm_tensor *term)
{
	struct gmm_stream *stream = fixture->stream;
	struct gmm_tensor a, b;

	need(!gmm_capture_scratch(stream, GMM_DEVICE, GMM_U32, 0, NULL, &a) &&
		     !gmm_capture_scratch(stream, GMM_DEVICE, GMM_U32, 0, NULL, &b) &&
		     !gmm_fill(stream, &a, &(uint32_t){ 0 }) &&
		     !gmm_launch(stream, kernel, 1, NULL,
				 &(struct gmm_list){ 2, (struct gmm_tensor[]){ a, *term } }) &&
		     !gmm_copy(stream, &b, &a) &&
		     !gmm_launch(
			     stream, kernel, 1, NULL,
			     &(struct gmm_list){ 2, (struct gmm_tensor[]){ *fixture->sum, b } }),
	     "a node was refused");
}

static void save(const struct fixture *fixture, size_t blocks, const char *path)
{
	struct gmm_kernel *kernel;
	struct gmm_graph *graph;

	need(!register_accumulate(fixture->gmm, NULL, 0, &kernel) &&
		     !gmm_capture_begin(fixture->stream),
	     "no capture");
	for (size_t i = 0; i < blocks; i++)
		record_block(fixture, kernel, &fixture->terms[i]);
	graph = fixture_capture_end(fixture);
	need(!gmm_graph_save(graph, path, NULL), "the save failed");
	gmm_graph_destroy(graph);
}

/* *@first, the first bind and launch, would show any work that the load defers. */
static void time_load(const struct fixture *fixture, const char *path, double *load, double *first)
{
	struct gmm_graph *graph;
	double start = now();

	need(!gmm_graph_load(fixture->gmm, path, NULL, &graph), "the load failed");
	*load = now() - start;

	start = now();
	need(!gmm_graph_bind(graph, &fixture->bindings, NULL) &&
		     !gmm_graph_launch(graph, fixture->stream) && !gmm_stream_sync(fixture->stream),
	     "the launch failed");
	*first = now() - start;
	gmm_graph_destroy(graph);
}

int main(int argc, char **argv)
{
	size_t blocks = argc == 3 ? strtoul(argv[1], NULL, 10) / BLOCK_NODES : 0;
	double load[ROUNDS], first[ROUNDS];
	struct fixture fixture;

	if (!blocks) {
		fprintf(stderr, "Usage: graph_load NODES FILE\n");
		return 2;
	}
	fixture_open(&fixture, "host", blocks);
	save(&fixture, blocks, argv[2]);
	/* The first round warms up, and is overwritten. */
	for (int i = 0; i <= ROUNDS; i++)
		time_load(&fixture, argv[2], &load[i % ROUNDS], &first[i % ROUNDS]);
	fixture_close(&fixture, (ROUNDS + 1) * blocks);

	print_rounds("{", "load", load);
	print_rounds(", ", "first", first);
	puts("}");
	return 0;
}
