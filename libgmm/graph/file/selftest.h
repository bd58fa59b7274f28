/* SPDX-License-Identifier: MIT */
/*
 * A file's test has, for each imported graph, its inputs and the outputs of one launch. Each launch
 * starts from the file's contents and from zeroed outputs.
 */
#ifndef GRAPH_FILE_SELFTEST_H
#define GRAPH_FILE_SELFTEST_H

#include "graph/file/encode.h"
#include "graph/file/loader.h"

/*
 * Launches each graph and adds its test to @blobs, which must contain only the arena's snapshot.
 * Moves that snapshot to host memory, and adds each storage that it allocates to @temporaries.
 */
int selftest_record(const struct gmm_graphs *graphs, blob_vec *blobs, id_vec *temporaries);
/* Runs the test of the file's graph @index. Returns -EILSEQ if an output differs. */
int selftest_run(const struct graph_loader *l, struct gmm_graph *graph, size_t index,
		 struct gmm_stream *stream);

#endif /* GRAPH_FILE_SELFTEST_H */
