// SPDX-License-Identifier: GPL-2.0
/* Reaches inside the library, so that a test can ask any driver about what gmm has built. */
#include "built.h"
#include "graph/import/import.h"

CUgraph built_graph(const struct gmm_graph *graph)
{
	return graph->import->foreign.graph;
}
