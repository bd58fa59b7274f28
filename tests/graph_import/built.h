/* SPDX-License-Identifier: GPL-2.0 */
#ifndef BUILT_H
#define BUILT_H

#include <cuda.h>
#include <libgmm.h>

/* The driver's graph that gmm instantiates for an imported one. */
CUgraph built_graph(const struct gmm_graph *graph);

#endif /* BUILT_H */
