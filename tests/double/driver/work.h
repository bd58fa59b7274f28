/* SPDX-License-Identifier: GPL-2.0 */
/* Work: operations, and the streams, captures and graphs that hold them. */
#ifndef WORK_H
#define WORK_H

#include "driver.h"
#include "twin.h"

/* image.c and module.c */

struct param {
	size_t offset;
	size_t size;
};

struct function {
	struct function *next;
	CUfunction handle;
	uint64_t module;
	CUcontext context;
	char *name;
	struct param *params;
	size_t param_count;
};

CUresult image_parse(const void *image, struct function **functions);
const struct function *function_get(CUfunction handle);
bool module_is_loaded(uint64_t module);

/* Operations: what a stream queues and a graph node holds. */

/* A place in a stream. Neither kind of number repeats, and zeros are long past. */
struct point {
	uint64_t stream;
	uint64_t op;
};

enum place {
	PLACE_DEVICE,
	PLACE_PINNED,
	PLACE_PAGEABLE,
	PLACE_STAGED, /* a source that has been copied into the operation */
	PLACE_PATTERN, /* a memset's source: the "address" is four bytes to repeat */
};

struct side {
	uintptr_t address;
	enum place place;
	CUmemorytype type; /* as the client named it */
	CUdevice device; /* whose memory it was, for PLACE_DEVICE */
};

struct copy {
	struct side to;
	struct side from;
	size_t size;
	uint64_t made; /* by memory_tick() */
	size_t element; /* the size of a memset's */
};

struct launch {
	const struct twin *twin;
	uint64_t module;
	CUcontext context;
	struct twin_dim grid;
	struct twin_dim block;
	uint64_t count;
	CUfunction function; /* good while its module is loaded */
	unsigned int shared_bytes;
	bool packed; /* its arguments came in "extra" */
};

struct op {
	struct op *next;
	uint64_t number;
	enum {
		OP_WAIT,
		OP_COPY,
		OP_LAUNCH,
		OP_HOST,
	} kind;
	union {
		struct point wait;
		struct copy copy;
		struct launch launch;
		CUDA_HOST_NODE_PARAMS host;
	};
	size_t words;
	uint64_t args[]; /* a launch's struct or a staged source, padded to whole words */
};

/* op.c */

struct op *op_new(const struct op *model, size_t words);
void op_need_module(const struct op *op);
struct op *op_clone(const struct op *op);
CUgraphNodeType op_node_type(const struct op *op);
bool op_uses(const struct op *op, const struct range *range, enum place place);

/* copy.c and launch.c */

CUresult copy_new(struct side to, struct side from, size_t size, CUcontext context,
		  struct op **out);
CUresult fill_new(uintptr_t to, uint32_t value, size_t width, size_t count, CUcontext context,
		  struct op **out);
CUresult copy_check_node(const struct op *op);
struct op *copy_stage(struct op *op);
CUresult copy_run(const struct op *op);
CUresult launch_from_params(const CUDA_KERNEL_NODE_PARAMS *params, struct op **out);
CUresult launch_run(struct op *op);

/* memcpy.c */

CUresult copy_from_params(const CUDA_MEMCPY3D *params, CUcontext context, struct op **out);
CUresult fill_from_params(const CUDA_MEMSET_NODE_PARAMS *params, CUcontext context,
			  struct op **out);

/* graph.c */

struct graph;
struct node;

struct nodes {
	struct node **at;
	size_t count;
};

void nodes_merge(struct nodes *into, const struct nodes *from);
void nodes_clear(struct nodes *nodes);
struct graph *graph_new(void);
void graph_append(struct graph *graph, struct nodes *ends, struct op *op);
bool graph_ends_in(const struct graph *graph, const struct nodes *ends);
CUgraph graph_publish(struct graph *graph);
void graph_release(void *object);

/* queue.c: when work runs. */

/* Whose default stream it is. Each thread has a number above these. */
enum {
	OWNER_CLIENT,
	OWNER_LEGACY,
};

struct stream {
	struct stream *next;
	uint64_t number;
	CUcontext context;
	uint64_t owner;
	struct op *head;
	struct op **tail;
	uint64_t last; /* the number of the last operation queued */
	uint64_t due; /* operations up to this number may run */
	unsigned int polls;
	bool blocking; /* it is ordered against the legacy stream */
	bool abandoned;
	struct capture *capture;
	struct nodes ends; /* what the next captured operation depends on */
};

extern struct stream *streams;

/* NOLINTBEGIN(bugprone-macro-parentheses): @at is a name being declared. */
#define for_each_stream(at) for (struct stream *at = streams; at; at = at->next)
#define for_each_op(at, stream) for (const struct op *at = (stream)->head; at; at = at->next)
/* NOLINTEND(bugprone-macro-parentheses) */

struct stream *queue_create(CUcontext context, uint64_t owner, bool blocking);
void queue_abandon(struct stream *stream);
struct point queue_push(struct stream *stream, struct op *op);
struct point queue_push_wait(struct stream *stream, struct point point);
struct point queue_end(const struct stream *stream);
CUresult queue_poll(struct point point);
CUresult queue_wait(struct point point);
CUresult queue_drain(CUcontext context);
bool queue_uses_range(const struct range *range, enum place place);
bool queue_uses_module(uint64_t module);

/* stream.c */

uint64_t thread_number(void);
CUresult host_from_params(const CUDA_HOST_NODE_PARAMS *params, struct op **out);
CUresult stream_get(CUstream handle, struct stream **out);
CUresult stream_use(CUstream handle, struct stream **out);
CUresult stream_submit(struct stream *stream, struct op *op);
void stream_free_defaults(CUcontext context);

/* capture.c */

CUresult capture_bars_unsafe(void);
CUresult capture_bars_doubtful(void);
CUresult capture_bars_context(CUcontext context);
CUresult capture_bars_use(const struct stream *stream);
CUresult capture_bars_stream(const struct stream *stream, CUresult result);
CUresult capture_bars_event(uint64_t capture);
CUresult capture_add(struct stream *stream, struct op *op);
uint64_t capture_number(const struct stream *stream);
CUresult capture_wait(struct stream *stream, uint64_t capture, const struct nodes *ends);
void capture_leave(struct stream *stream);

/* These two may drop the lock, so they come before any lookup. */

static inline CUresult queue_drain_if(bool wanted)
{
	return wanted ? queue_drain(NULL) : CUDA_SUCCESS;
}

static inline CUresult before_free(void)
{
	return capture_bars_doubtful() ?: queue_drain_if(config.free_waits);
}

#endif /* WORK_H */
