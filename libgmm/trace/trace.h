/* SPDX-License-Identifier: MIT */
/*
 * Opening a trace has three steps. Reading keeps each node's place in the tree and its tensor_refs,
 * the tensors among its inputs and outputs. The refs are then put in time order and grouped into
 * storages, and each storage's residency is estimated. Last, the refs are freed, and the peaks and
 * the plan are computed from the storages.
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
#define TRACE_REFS_MAX 134217728

#define ROOT_ID 1
#define ROOT_NAME "[pytorch|profiler|execution_trace|process]"
#define THREAD_NAME "[pytorch|profiler|execution_trace|thread]"
#define PLACEHOLDER_NAME "[gmm|unfinished]"

enum trace_node_kind {
	NODE_OTHER, /* such as an annotation, a thread or a Triton kernel */
	NODE_OPERATOR, /* it has a schema, and may return new storage */
	NODE_ALLOC, /* this kind and those below occur only in a trace that gmm has recorded */
	NODE_ADOPT,
	NODE_FREE,
};

struct trace_node {
	uint64_t id, parent_id; /* @id is first, for by_first_u64() */
	uint64_t rf_id; /* counts the process's nodes as they start; 0 for a thread or the root */
	uint64_t last_input_id, last_output_id; /* the highest tensor or storage id, or 0 */
	struct text_pos position;
	const char *name;
	size_t refs; /* the index of its first ref; the outputs follow the inputs */
	uint32_t inputs, outputs;
	uint32_t length; /* of its text */
	uint32_t thread;
	enum trace_node_kind kind;
	bool bad_separator; /* the text before it in the array is not valid JSON */
	bool forked; /* a forked process wrote it */
};

struct tensor_ref {
	uint64_t id;
	uint64_t bytes; /* the tensor's end within its storage; 0 if it has no elements */
	uint64_t byte; /* the offset of @id in the text */
	uint32_t device; /* an index into parsed_trace.devices */
	uint32_t digits; /* of @id */
};

/* What reading keeps for trace_assign_storage_ids(). */
struct parsed_trace {
	VEC(struct trace_node) nodes;
	VEC(struct tensor_ref) refs;
	VEC(const char *) devices;
	uint64_t last_id; /* the highest node, tensor or storage id; PyTorch has one counter */
};

/* What gmm_trace_fix() writes in place of @length bytes at offset @byte of the text. */
struct trace_edit {
	uint64_t byte, length;
	const char *text; /* written verbatim; NULL to write @id */
	uint64_t id;
	bool adds_nodes; /* the placeholders come before @text */
};

/* A node without tensors that stands in for a parent that PyTorch never wrote. */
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

	char *path; /* NULL unless the file can be read again */
	uint64_t length;
	uint32_t crc;
	VEC(struct trace_edit) edits; /* an edit that starts inside another is ignored */
	VEC(struct placeholder) placeholders;
};

static inline bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/* Returns the trace's own copy of @string, or NULL if out of memory. */
const char *trace_intern(struct gmm_trace *trace, const char *string);

int trace_read(struct gmm_trace *trace, const char *path, struct parsed_trace *parsed);
/* Sets @forked in each node that a forked process wrote. @nodes are in the file's order. */
int trace_mark_forks(struct trace_node *nodes, size_t count);
/* Fills @trace->storages. @believed gets the storages as they would be if no id were reused. */
int trace_assign_storage_ids(struct gmm_trace *trace, struct parsed_trace *parsed,
			     storage_list *believed);
int trace_compute_peaks(struct gmm_trace *trace, const storage_list *believed);
int trace_plan(struct gmm_trace *trace);

/* Starts the recording that $GMM_TRACE asks for, once in a process. gmm_open() calls it. */
int trace_record_from_env(void);

#endif /* TRACE_TRACE_H */
