// SPDX-License-Identifier: GPL-2.0
/* The examples of gmm's own graphs. */
#include "harness.h"

static struct gmm_graph *captured(void)
{
#include "capture.inc"
	return graph;
}

EXAMPLE(capture)
{
	x = filled(257);
	captured();
	assert(element(&y, 0) == 256);
}

EXAMPLE(bind)
{
	struct gmm_graph *graph = captured();
	struct gmm_tensor other = filled(3);

#include "bind.inc"
	check(gmm_graph_launch(graph, stream));
	assert(element(&y, 0) == 3);
}

/* It leaves step.graph for the examples of the commands too. */
EXAMPLE(file)
{
	struct gmm_graph *graph = captured();
	struct gmm_list *tensors;

#include "file.inc"
	assert(element(gmm_list_find(tensors, "y"), 5) == 5);
	assert(element(gmm_list_find(tensors, "y"), 257) == 256);
}
