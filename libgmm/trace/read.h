/* SPDX-License-Identifier: MIT */
/*
 * What the parts of the reader share. read.c follows the document, name.c finds the end of an
 * unescaped name, node.c understands one node, and mend.c lists the edits that remove damage.
 */
#ifndef TRACE_READ_H
#define TRACE_READ_H

#include "json/tokenizer.h"
#include "trace/trace.h"

/* Where the document would end, if nothing sound followed. */
struct ending {
	struct position whole; /* the end of the last whole piece */
	const char *closing; /* what makes JSON of the text up to there */
	size_t nodes; /* how many the array has */
	uint64_t nodes_end; /* the byte of its ']', or behind its last node */
	bool bad_separator; /* before that byte */
};

#define NAME_WARNINGS_MAX 10

struct trace_reader {
	struct gmm_trace *trace;
	struct outline *outline;
	struct text text; /* its window starts with the scanned value */
	struct tokenizer scan;
	VEC(char) decoded;
	bool given_opaque; /* the node has an input that hides its storage, as a sparse one does */
	uint64_t last_id; /* of the tensors and storages on this side of the node */

	uint64_t keys, raw_names;
	bool has_nodes;
	bool by_observer; /* the header is that of PyTorch's observer, whose faults are forgiven */
	bool bad_separator; /* since the last node */
	uint64_t nodes_start; /* the byte behind the array's '[' */
	struct ending ending;
	bool overrun; /* a forked process has written behind the closing brace */
	struct position cut, first_bad_separator;
};

/* Takes the scanned value for a node. */
int read_node(struct trace_reader *r);
/* Gives the trace's copy of a string. */
int read_string(struct trace_reader *r, const struct token *token, const char **out);
/* Fails with the position of @at, which is in the window. */
int read_fail(const struct trace_reader *r, const char *at, const char *problem);
/* Adds a warning to the trace. */
__printf(2, 3) int read_warn(struct trace_reader *r, const char *format, ...);

/* Scans the node at the window's start like tokenizer_scan(), but allows it an unescaped name. */
int scan_node(struct trace_reader *r);
/* Lists the edit that escapes the scanned node's name. */
int mend_name(struct trace_reader *r);
/* Leaves the recording process's nodes in the outline, and lists the edits that make a tree. */
int mend_document(struct trace_reader *r, bool cut);

#endif /* TRACE_READ_H */
