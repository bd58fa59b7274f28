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
	size_t loaded, zeroed; /* bindings */
};

/* Gives every binding storage: with a checkpoint's data, or zeros. Returns the exit status. */
int replay_bind(struct replay *replay);

#endif /* GMM_REPLAY_H */
