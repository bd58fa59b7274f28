/* SPDX-License-Identifier: GPL-2.0 */
/* Work: operations, and the streams, captures and graphs that hold them. */
#ifndef WORK_H
#define WORK_H

#include "driver.h"
#include "emulated_kernel.h"

struct stream;

/* image.c, module.c, library.c and function.c */

/* The attributes that a client has set. */
struct settings {
	int values[CU_FUNC_ATTRIBUTE_MAX];
	bool set[CU_FUNC_ATTRIBUTE_MAX];
};

/* A kernel as its image describes it. Only a library's have handles and settings. */
struct kernel {
	struct kernel *next;
	char *name;
	struct param *params;
	size_t param_count;
	CUkernel handle;
	CUlibrary library;
	struct settings settings[MAX_DEVICES];
};

/* A kernel in one context. */
struct function {
	const struct kernel *kernel;
	const struct module *module;
	CUfunction handle;
	struct settings settings;
};

struct module {
	struct module *next;
	uint64_t number;
	CUmodule handle;
	CUcontext context;
	CUlibrary library; /* whose @kernels they are, or NULL if they are its own */
	struct kernel *kernels;
	size_t count;
	struct function functions[];
};

CUresult image_parse(const void *image, struct kernel **kernels);
CUresult image_parse_file(const char *path, struct kernel **kernels);
CUresult image_check_options(unsigned int count, const CUjit_option *options, void **values);
void kernels_free(struct kernel *kernels);
struct module *module_of_library(CUlibrary library, struct kernel *kernels, CUcontext context);
void module_free_all(CUlibrary library);
bool module_is_loaded(uint64_t module);
struct function *function_get(CUfunction handle);
struct kernel *kernel_get(CUkernel handle);
struct function *kernel_function(const struct kernel *kernel, CUcontext context);
int function_attribute(const struct function *function, CUfunction_attribute attribute);

static inline size_t kernel_args_size(const struct kernel *kernel)
{
	size_t last = kernel->param_count - 1;

	return kernel->param_count ? kernel->params[last].offset + kernel->params[last].size : 0;
}

/* Operations: what a stream queues and a graph node holds. */

/* A position in a stream. Neither number is ever reused, and the zero point is always complete. */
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

/* An operand as the client described it. @pitch and @rows matter only past the first row. */
struct layout {
	uintptr_t base;
	size_t x, y, z;
	size_t pitch;
	size_t rows; /* in a slice */
};

struct operand {
	uintptr_t address;
	enum place place;
	CUmemorytype type; /* as the client named it */
	CUdevice device; /* whose memory it was, for PLACE_DEVICE */
	struct layout layout;
};

struct shape {
	size_t width; /* in bytes */
	size_t height;
	size_t depth;
};

struct copy {
	struct operand to;
	struct operand from;
	struct shape shape;
	uint64_t created_at; /* by memory_tick() */
	size_t element; /* a memset's element size */
};

struct attributes {
	CUaccessPolicyWindow window;
	int cooperative;
	struct launch_dim cluster;
	struct launch_dim preferred_cluster;
	unsigned int cluster_policy;
	int priority;
	CUlaunchMemSyncDomainMap domain_map;
	unsigned int domain;
	unsigned int device_updatable;
	unsigned int carveout;
	unsigned int nvlink;
};

struct launch {
	const struct emulated_kernel *emulated; /* NULL if it does nothing */
	uint64_t module;
	CUcontext context;
	struct launch_dim grid;
	struct launch_dim block;
	const struct function *function; /* valid while its module is loaded */
	CUfunction func; /* as the client passed it, so perhaps a CUkernel or NULL */
	unsigned int shared_bytes;
	bool packed; /* its arguments came in "extra" */
	bool programmatic; /* it may start before the kernel ahead of it has ended */
	struct attributes attributes;
};

/* A graph node that is not itself queued: an event, child graph, allocation or free node. */
struct marker {
	CUgraphNodeType type;
	CUevent event;
};

struct op {
	struct op *next;
	uint64_t number;
	enum {
		OP_WAIT,
		OP_COPY,
		OP_LAUNCH,
		OP_HOST,
		OP_MARKER,
	} kind;
	union {
		struct point wait;
		struct copy copy;
		struct launch launch;
		CUDA_HOST_NODE_PARAMS host;
		struct marker marker;
	};
	size_t words;
	uint64_t args[]; /* a launch's arguments or a staged source, padded to whole words */
};

/* op.c */

struct op *op_new(const struct op *model, size_t words);
struct op *op_marker(CUgraphNodeType type, CUevent event);
void op_need_module(const struct op *op);
struct op *op_clone(const struct op *op);
CUgraphNodeType op_node_type(const struct op *op);
bool op_uses(const struct op *op, const struct range *range, enum place place);

/* copy_op.c, emulate.c and launch.c */

size_t operand_extent(const struct operand *operand, struct shape shape);
CUresult copy_new(struct operand to, struct operand from, struct shape shape, CUcontext context,
		  struct op **out);
CUresult fill_from_params(const CUDA_MEMSET_NODE_PARAMS *params, CUcontext context,
			  struct op **out);
CUresult copy_check_node(const struct op *op);
struct op *copy_stage(struct op *op);
CUresult copy_run(const struct op *op);
CUresult launch_from_params(const CUDA_KERNEL_NODE_PARAMS *params,
			    const struct attributes *attributes, struct op **out);
CUresult launch_run(struct op *op);

/* launch_attribute.c */

extern const struct attributes default_attributes;

CUresult attribute_set(struct launch *launch, CUlaunchAttributeID id,
		       const CUlaunchAttributeValue *value);
CUresult attribute_get(const struct launch *launch, CUlaunchAttributeID id,
		       CUlaunchAttributeValue *value);
CUresult attributes_check(const struct launch *launch);

/* event.c */

bool event_exists(CUevent handle);
void event_run_node(const struct marker *marker, struct stream *stream);

/* memcpy.c */

CUresult copy_on_device(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream);
CUresult copy_from_params(const CUDA_MEMCPY3D *params, CUcontext context, struct op **out);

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
void graph_append(struct graph *graph, struct nodes *deps, struct op *op);
bool graph_is_joined(const struct graph *graph, const struct nodes *deps);
CUgraph graph_publish(struct graph *graph);
CUresult graph_destroy(CUgraph handle);
void graph_release(void *object);

/* queue.c: scheduling. */

/* A stream's owner. A per-thread default stream has its thread's number, which is above these. */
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
	bool destroyed;
	struct capture *capture;
	struct nodes deps; /* what the next captured operation depends on */
};

extern struct stream *streams;

/* NOLINTBEGIN(bugprone-macro-parentheses): @at is a name being declared. */
#define for_each_stream(at) for (struct stream *at = streams; at; at = at->next)
#define for_each_op(at, stream) for (const struct op *at = (stream)->head; at; at = at->next)
/* NOLINTEND(bugprone-macro-parentheses) */

struct stream *queue_create(CUcontext context, uint64_t owner, bool blocking);
void queue_destroy(struct stream *stream);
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

CUresult capture_check_unsafe(void);
CUresult capture_check_maybe_unsafe(void);
CUresult capture_check_context(CUcontext context);
CUresult capture_check_use(const struct stream *stream);
CUresult capture_check_stream(const struct stream *stream, CUresult result);
CUresult capture_check_event(uint64_t capture);
CUresult capture_add(struct stream *stream, struct op *op);
uint64_t capture_number(const struct stream *stream);
CUresult capture_wait(struct stream *stream, uint64_t capture, const struct nodes *deps);
void capture_leave(struct stream *stream);

/* May drop the lock, so call it before any lookup. */
static inline CUresult queue_drain_if(bool wanted)
{
	return wanted ? queue_drain(NULL) : CUDA_SUCCESS;
}

/* May drop the lock, so call it before any lookup. */
static inline CUresult before_free(void)
{
	return capture_check_maybe_unsafe() ?: queue_drain_if(config.free_waits);
}

#endif /* WORK_H */
