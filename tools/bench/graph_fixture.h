/* SPDX-License-Identifier: MIT */
#ifndef BENCH_GRAPH_SCENE_H
#define BENCH_GRAPH_SCENE_H

#include "rounds.h"

/*
 * What a graph is captured on: a context of its own, and bindings of one U32 each
 * on its device. The first is @sum, which starts as 0. The @terms follow, and are 1.
 */
struct scene {
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_list bindings;
	struct gmm_tensor *sum, *terms;
};

void scene_open(struct scene *scene, const char *device, size_t nr_terms);
/* Ends the capture on its stream, with @sum as state and the @terms as weights. */
struct gmm_graph *scene_capture_end(const struct scene *scene);
/* Ends the program unless the work that was timed has really brought @sum to @expected. */
void scene_close(struct scene *scene, uint32_t expected);

#endif /* BENCH_GRAPH_SCENE_H */
