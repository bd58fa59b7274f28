/* SPDX-License-Identifier: MIT */
#ifndef GMM_REPLAY_H
#define GMM_REPLAY_H

#include "cli.h"

/* gmm_close() releases the stream, the graph and all storage. */
struct replay {
	const struct args *args;
	struct gmm *gmm;
	struct gmm_stream *stream;
	struct gmm_graph *graph;
	struct gmm_checkpoint **checkpoints; /* ends with NULL */
	bool imported, has_test, tested;
	size_t loaded, zeroed, kept; /* bindings */
};

/* Returns the last checkpoint that has this tensor, or NULL. */
const struct gmm_checkpoint *replay_source(const struct replay *replay, const char *name);

/*
 * Binds every binding, to its slot if the graph is imported. Each gets a checkpoint's data, or else
 * the state in the file, or else zeros. Returns the exit status.
 */
int replay_bind(struct replay *replay);

#endif /* GMM_REPLAY_H */
