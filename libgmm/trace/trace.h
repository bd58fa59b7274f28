/* SPDX-License-Identifier: MIT */
/*
 * Opening a trace has three steps. Reading keeps, of each node, its place in the tree and its
 * *mentions*: the tensors among its inputs and outputs. Repair puts the mentions in the order of
 * time, groups them into storages, and estimates how long each is resident. Then the storages are
 * added up and planned, and the mentions go.
 */
#ifndef TRACE_TRACE_H
#define TRACE_TRACE_H

#include <string.h>

#include <jansson.h>
#include <libgmm.h>

#include "core/vec.h"
#include "trace/input.h"

#define TRACE_DEVICES_MAX 256
#define TRACE_NODES_MAX 33554432
#define TRACE_MENTIONS_MAX 134217728

#define ROOT_ID 1
#define ROOT_NAME "[pytorch|profiler|execution_trace|process]"
#define THREAD_NAME "[pytorch|profiler|execution_trace|thread]"
#define PLACEHOLDER_NAME "[gmm|unfinished]"

enum node_kind {
	NODE_OTHER, /* such as an annotation, a thread or a Triton kernel */
	NODE_OPERATOR, /* it has a schema, and may return new storage */
	NODE_ALLOC, /* from here on, only in a trace that gmm has recorded */
	NODE_ADOPT,
	NODE_FREE,
};

struct trace_node {
	uint64_t id, parent_id;
	uint64_t rf_id; /* counts the process's nodes as they start; 0 for a thread or the root */
	uint64_t last_input_id, last_output_id; /* the highest of a tensor or storage, or 0 */
	struct position position;
	const char *name;
	size_t mentions; /* the index of its first; the outputs follow the inputs */
	uint32_t inputs, outputs;
	uint32_t length; /* of its text */
	uint32_t thread;
	enum node_kind kind;
	bool bad_separator; /* what precedes it in the array is not JSON */
	bool foreign; /* a forked process wrote it */
};

struct mention {
	uint64_t id;
	uint64_t bytes; /* how far it reaches into its storage; 0 if it has no elements */
	uint64_t byte; /* where the text has @id */
	uint32_t device; /* in the outline's list */
	uint32_t digits; /* of @id */
};

/* What reading keeps for repair. */
struct outline {
	VEC(struct trace_node) nodes;
	VEC(struct mention) mentions;
	VEC(const char *) devices;
	uint64_t last_id; /* of nodes, tensors and storages, which PyTorch draws from one counter */
};

/* What gmm_trace_fix() writes in the place of some bytes of the text. */
struct edit {
	uint64_t byte, length;
	const char *text; /* as it is; or NULL for @id */
	uint64_t id;
	bool adds_nodes; /* the placeholders come before @text */
};

/* A node without tensors, in the place of a parent that PyTorch never wrote. */
struct placeholder {
	uint64_t id, parent_id;
	uint32_t thread;
};

typedef VEC(struct gmm_traced_storage) storage_list;

struct gmm_trace {
	struct gmm_trace_info info;
	struct gmm_traced_figures all;
	VEC(struct gmm_traced_figures) devices;
	storage_list storages;
	VEC(const char *) warnings;
	json_t *strings; /* its keys are all the strings that the trace points to */

	char *path; /* NULL unless it can be read again */
	uint64_t length;
	uint32_t crc;
	VEC(struct edit) edits; /* one that lies inside another is void */
	VEC(struct placeholder) placeholders;
};

static inline bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* Gives the trace's own copy of @string, or NULL if memory is short. */
const char *trace_keep(struct gmm_trace *trace, const char *string);

int trace_read(struct gmm_trace *trace, const char *path, struct outline *outline);
/* Sets @foreign in those of @nodes, which are in the file's order, that another process wrote. */
int trace_mark_forks(struct trace_node *nodes, size_t count);
/* For qsort() and bsearch(). */
int trace_node_by_id(const void *left, const void *right);
/* @believed gets the storages as they would be if each id were one. */
int trace_repair(struct gmm_trace *trace, struct outline *outline, storage_list *believed);
int trace_add_up(struct gmm_trace *trace, const storage_list *believed);
int trace_plan(struct gmm_trace *trace);

#endif /* TRACE_TRACE_H */
