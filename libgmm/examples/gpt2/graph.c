// SPDX-License-Identifier: MIT
/* Keeps the step's graph in a file, so that only the first run records it. */
#include <inttypes.h>
#include <unistd.h>

#include "gpt2.h"

/*
 * gmm checks the bindings' layouts, but cannot know which other numbers went into the kernels'
 * arguments. So the graph's name includes them all, and it works with any weights that match.
 */
static char *graph_name(const struct config *c)
{
	return text(
		"gpt2 layers=%u heads=%u width=%u inner=%u positions=%u vocabulary=%u epsilon=%g",
		c->layers, c->heads, c->width, c->inner, c->positions, c->vocabulary, c->epsilon);
}

static struct gmm_graph *load(struct gpt2 *gpt2, const char *path, const char *name)
{
	struct gmm_graph *graph;

	if (gmm_graph_load(gpt2->gmm, path, GMM_OPTS(gmm_graph_load_opts, .name = name), &graph) ||
	    gmm_graph_bind(graph, &gpt2->model.bindings, NULL))
		die("%s\nTo capture a graph for this model and device, name a file other than %s.",
		    gmm_last_error(), path);
	fprintf(stderr, "graph: loaded from %s\n", path);
	return graph;
}

static struct gmm_graph *capture(struct gpt2 *gpt2, const char *path, const char *name)
{
	struct gmm_graph *graph = step_capture(gpt2);

	check(gmm_graphs_save(&(struct gmm_graphs){ 1, &graph, &name }, path, NULL));
	fprintf(stderr, "graph: captured, and saved to %s\n", path);
	return graph;
}

struct gmm_graph *graph_get(struct gpt2 *gpt2, const char *path)
{
	struct gmm_graph_info info = { .size = sizeof(info) };
	char *name = graph_name(&gpt2->model.config);
	struct gmm_graph *graph;

	graph = access(path, F_OK) ? capture(gpt2, path, name) : load(gpt2, path, name);
	free(name);

	check(gmm_graph_query(graph, &info));
	fprintf(stderr, "scratch: %" PRIu64 " bytes, for a live peak of %" PRIu64 "\n",
		info.scratch_bytes, info.scratch_peak);
	return graph;
}
