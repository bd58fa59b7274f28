/* SPDX-License-Identifier: MIT */
/* Formats the nodes of an execution trace, schema 1.1.1, one on each line. */
#ifndef TRACE_RECORD_NODE_H
#define TRACE_RECORD_NODE_H

#include <libgmm.h>

#include "json/writer.h"

#define PROCESS_NODE 1

/* An operand. Written ones are outputs as well as inputs, as in PyTorch's in-place operators. */
struct recorded_operand {
	struct gmm_tensor tensor; /* its offset counts from the start of @storage */
	uint64_t extent;
	gmm_id storage; /* 0 for an undefined tensor */
	const char *device;
	bool input, output;
};

struct recorded_thread {
	uint64_t node, number;
};

struct recorded_call {
	const char *name; /* after "gmm::" */
	const char *kernel; /* or NULL */
	const char *label; /* a last input, or NULL */
	const struct recorded_operand *operands;
	size_t count;
};

/* Appends the start of the document, with the process's node. */
void record_format_head(struct json_writer *w);
void record_format_thread(struct json_writer *w, struct recorded_thread thread);
void record_format_call(struct json_writer *w, uint64_t node, struct recorded_thread thread,
			const struct recorded_call *call);
void record_format_tail(struct json_writer *w);

#endif /* TRACE_RECORD_NODE_H */
