/* SPDX-License-Identifier: MIT */
/*
 * State shared by the parts of the reader. read.c parses the document, read_node.c parses one node,
 * unescaped_name.c finds the end of an unescaped name, and damage.c lists the edits that remove
 * damage.
 */
#ifndef TRACE_READ_H
#define TRACE_READ_H

#include "json/tokenizer.h"
#include "trace/trace.h"

/* Where to end the document if nothing valid follows. */
struct document_end {
	struct text_pos complete_to; /* the end of the last complete element */
	const char *closing; /* the text that closes the document there */
	size_t nodes; /* the nodes in the array */
	uint64_t nodes_end; /* the offset of the array's ']', or the end of its last node */
	bool bad_separator; /* a bad separator precedes @nodes_end */
};

#define NAME_WARNINGS_MAX 10

struct trace_reader {
	struct gmm_trace *trace;
	struct parsed_trace *parsed;
	struct trace_input in; /* its window starts with the scanned value */
	struct tokenizer scan;
	VEC(char) decoded;
	bool hidden_input; /* an input of this node, such as a sparse one, hides its storage */
	uint64_t last_id; /* the highest tensor or storage id in these inputs or outputs */

	uint64_t keys, unescaped_names;
	bool has_nodes;
	bool by_observer; /* PyTorch's observer wrote the header, so its faults are tolerated */
	bool bad_separator; /* a bad separator has been seen since the last node */
	uint64_t nodes_start; /* the offset after the array's '[' */
	struct document_end doc_end;
	bool written_after_end; /* a forked process has written after the closing brace */
	struct text_pos truncated_at, first_bad_separator;
};

/* Parses the scanned value as a node, and appends it to @r->parsed. */
int trace_read_node(struct trace_reader *r);
/* Decodes @token, and sets *@out to the trace's copy of the string. */
int trace_read_string(struct trace_reader *r, const struct token *token, const char **out);
/* Returns -EBADMSG, with the position of @at in the message. @at is in the window. */
int trace_fail_at(const struct trace_reader *r, const char *at, const char *problem);
/* Adds a warning to the trace. */
__printf(2, 3) int trace_warn(struct trace_reader *r, const char *format, ...);

/* Scans the node at the window's start like tokenizer_scan(), but accepts an unescaped name. */
int trace_scan_node(struct trace_reader *r);
/* Lists the edit that escapes the scanned node's name. */
int trace_escape_name(struct trace_reader *r);
/* Drops the nodes of forked processes, and lists the edits that leave one complete tree. */
int trace_fix_damage(struct trace_reader *r, bool truncated);

#endif /* TRACE_READ_H */
