/* SPDX-License-Identifier: MIT */
/* Words the nodes of an execution trace, schema 1.1.1. One node is one line. */
#ifndef TRACE_RECORD_NODE_H
#define TRACE_RECORD_NODE_H

#include <libgmm.h>

#include "core/util.h"

#define PROCESS_NODE 1

/* All zeroes is empty; free() its @at. */
struct draft_text {
	char *at;
	size_t length, room;
	bool failed; /* for want of memory */
};

/* An operand. Written ones are outputs as well as inputs, as in PyTorch's in-place operators. */
struct mention {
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
	const char *name; /* behind "gmm::" */
	const char *kernel; /* or NULL */
	const char *label; /* a last input, or NULL */
	const struct mention *mentions;
	size_t count;
};

/* These add to @text. The head includes the process's node. */
void word_head(struct draft_text *text);
void word_thread(struct draft_text *text, struct recorded_thread thread);
void word_call(struct draft_text *text, uint64_t node, struct recorded_thread thread,
	       const struct recorded_call *call);
void word_tail(struct draft_text *text);

#endif /* TRACE_RECORD_NODE_H */
