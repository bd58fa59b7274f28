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
	bool imported, tested;
	size_t loaded, zeroed, kept; /* bindings */
};

/* The last checkpoint that has this tensor, or NULL. */
const struct gmm_checkpoint *replay_source(const struct replay *replay, const char *name);

/*
 * Gives every binding storage, which for an imported graph is its slot: with a checkpoint's
 * data, or else with the state that the file has, or else with zeros. Returns the exit status.
 */
int replay_bind(struct replay *replay);

#endif /* GMM_REPLAY_H */
