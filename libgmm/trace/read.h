/* SPDX-License-Identifier: MIT */
/* What read.c, which follows the document, shares with node.c, which understands one node. */
#ifndef TRACE_READ_H
#define TRACE_READ_H

#include "trace/scan.h"
#include "trace/trace.h"

struct trace_reader {
	struct gmm_trace *trace;
	struct outline *outline;
	struct text text; /* its window starts with the scanned value */
	struct scan scan;
	VEC(char) decoded;
	bool given_opaque; /* the node has an input that hides its storage, as a sparse one does */

	uint64_t keys, raw_names;
	bool has_nodes;
	/* The end of the last whole piece, and what would make JSON of the text up to there. */
	struct position whole;
	const char *closing;
	struct position cut;
};

/* Takes the scanned value for a node. */
int read_node(struct trace_reader *r);
/* Gives the trace's copy of a string. */
int read_string(struct trace_reader *r, const struct token *token, const char **out);
/* Fails with the position of @at, which is in the window. */
int read_fail(const struct trace_reader *r, const char *at, const char *problem);

#endif /* TRACE_READ_H */
