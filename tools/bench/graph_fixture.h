/* SPDX-License-Identifier: MIT */
#ifndef BENCH_GRAPH_FIXTURE_H
#define BENCH_GRAPH_FIXTURE_H

#include "rounds.h"

/*
 * What the graph benchmarks capture on: a context, and device bindings of one U32 each. The first
 * binding is @sum, which starts as 0. The @terms follow, and are 1.
 */
struct fixture {
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_list bindings;
	struct gmm_tensor *sum, *terms;
};

void fixture_open(struct fixture *fixture, const char *device, size_t nr_terms);
/* Ends the capture on its stream, with @sum as state and the @terms as weights. */
struct gmm_graph *fixture_capture_end(const struct fixture *fixture);
/* Exits unless the work that was timed has brought @sum to @expected. */
void fixture_close(struct fixture *fixture, uint32_t expected);

#endif /* BENCH_GRAPH_FIXTURE_H */
