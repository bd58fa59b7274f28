/* SPDX-License-Identifier: MIT */
/*
 * The interface of a backend. It deals in addresses; ids end in the layer above.
 *
 * Work is a *batch* of *commands*, which is prepared once and then submitted to
 * a *queue*. Each submission gets the queue's next *ticket*, and finishes in
 * that order. Every call is thread-safe, and the threads that run commands take
 * no lock of the layers above, so those may wait for the device under any lock.
 */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "core/util.h"
#include "core/workers.h"
#include "device/cast.h"
#include "device/memory.h"

enum command_kind {
	COMMAND_COPY,
	COMMAND_FILL,
	COMMAND_CAST,
	COMMAND_KERNEL,
	COMMAND_FOREIGN, /* all of the replay's foreign graph */
};

struct command {
	enum command_kind kind;
	uint64_t
		count; /* bytes of a copy, else elements or indices in all; 0 only in a host call */
	char *dst;
	const char *src;
	union {
		struct {
			enum memory_kind dst, src;
		} copy;
		struct {
			uint64_t element;
			uint32_t width;
		} fill;
		struct {
			/* In any order: none writes what another reads or writes. */
			struct cast *each;
			size_t nr;
			bool on_cpu; /* all of them are in host memory, or else none is */
		} cast;
		struct {
			void (*host)(const void *args, uint64_t begin, uint64_t end);
			void *function; /* from find_kernel() */
			void *args;
			uint32_t grain; /* as in struct gmm_kernel_def */
			bool on_cpu; /* a host call: @host runs once, on a GPU too */
		} kernel;
	};
};

/* Consecutive commands, which run in their order. */
struct replay_node {
	size_t end; /* the index behind its last; it starts at the end of the node before */
	const size_t *after; /* the earlier nodes that it waits for, each once */
	size_t nr_after;
};

struct foreign;
struct foreign_function;
struct foreign_image;

/*
 * What the batches of one graph have in common, whatever it is bound to. Preparing
 * one, even in vain, leaves the earlier ones fit to finish but not to be submitted.
 */
struct replay {
	struct replay_node *nodes; /* a backend may also run them one by one, in this order */
	size_t nr_nodes;
	struct foreign *foreign; /* instead of those; the commands then run in their order */
	void *executable; /* the backend's */
	uint64_t instantiations, updates;
};

struct batch {
	struct command *commands;
	size_t count;
	/*
	 * If set, asked just before the CPU touches the commands' memory, which it
	 * leaves alone on false. It must not block.
	 */
	bool (*admit)(const struct batch *batch);
	struct replay *replay; /* if it is to be replayed; of use only while it is prepared */
	void *prepared; /* the backend's */
};

struct queue {
	struct device *device;
};

struct device_queue_ops {
	int (*create)(struct device *device, struct queue **out);
	/* The queue is idle. */
	void (*destroy)(struct queue *queue);
	/*
	 * *@ticket is set even on failure, since part of the batch may be running.
	 * The batch and its memory must stay until that ticket has finished.
	 */
	int (*submit)(struct queue *queue, struct batch *batch, uint64_t *ticket);
	/* A ticket for all that is on the queue now, whoever put it there. */
	uint64_t (*mark)(struct queue *queue);
	/* Holds back what is submitted next until @leader's @ticket has finished. */
	int (*follow)(struct queue *queue, struct queue *leader, uint64_t ticket);
	/* 1 if @ticket has finished, 0 if not, or an error, after which nothing runs. */
	int (*poll)(struct queue *queue, uint64_t ticket);
	/* -EBUSY, unlike other errors, leaves open whether it has finished: see queue_ready(). */
	int (*wait)(struct queue *queue, uint64_t ticket);

	/* The rest is NULL on the host backend. */

	/*
	 * A queue is *shared* while the application has its native stream too: either
	 * one that it brought, or the queue's own. Only an idle queue changes streams.
	 */
	int (*adopt)(struct queue *queue, void *native);
	void *(*share)(struct queue *queue);
	void (*unshare)(struct queue *queue);
	/* -EBUSY while the application captures a shared queue, which must then be left alone. */
	int (*ready)(struct queue *queue);
	/*
	 * In between these, a shared queue counts as captured, and what the application
	 * puts on it does not run. If there was any such work, the second fails and names it.
	 */
	int (*guard_capture)(struct queue *queue);
	int (*unguard_capture)(struct queue *queue);

	/* For @queue alone, or, if that is NULL, to be replayed on any. */
	int (*prepare)(struct device *device, struct batch *batch, struct queue *queue);
	void (*unprepare)(struct device *device, struct batch *batch);
	void (*drop_executable)(struct device *device, void *executable);
};

struct device_module_ops {
	int (*load_image)(struct device *device, const void *image, void **module);
	void (*unload_image)(struct device *device, void *module);
	int (*find_kernel)(struct device *device, void *module, const char *name, size_t args_size,
			   void **function);
};

struct device_graph_ops {
	/* The first two give a struct foreign its @graph, also when they fail. */
	int (*read_graph)(struct device *device, void *graph, struct foreign *foreign);
	int (*build_graph)(struct device *device, struct foreign *foreign);
	void (*drop_graph)(struct device *device, void *graph);
	/* Gives each node its handle in @graph, which the struct foreign was read from. */
	int (*find_originals)(struct device *device, void *graph, struct foreign *foreign);
	/* The nodes of a native stream's capture that its next one will follow; or -ENOENT. */
	int (*capture_position)(struct device *device, void *native, void *const **nodes,
				size_t *count);
	/* The bytes last as long as the function's module. */
	int (*find_image)(struct device *device, const struct foreign_function *function,
			  struct foreign_image *image);
	/* Finds it in @module by its name, checks its params and sets its attributes. */
	int (*restore_function)(struct device *device, void *module,
				struct foreign_function *function);
};

struct device_ops {
	void (*close)(struct device *device);

	/* The first error that ruined the device, or 0. */
	int (*fault)(struct device *device);
	/* Waits for everybody's work on it. */
	int (*synchronize)(struct device *device);
};

struct device {
	const struct device_ops *ops;
	const struct device_queue_ops *queues;
	bool is_gpu; /* has memory of its own, and runs images rather than host functions */
	struct workers *workers;
	char name[24];
	char model[96];
	char arch[28]; /* what runs the same code: "host", or such as "sm_90" */

	/* Of a GPU. */
	const struct device_memory_ops *memory;
	const struct device_module_ops *modules;
	const struct device_graph_ops *graphs;
	void *put; /* the kernel that takes a struct put_args */
	uint64_t capacity;
	int processors, driver_version;
	size_t granule; /* what map() takes multiples of, or 0 if the driver does not offer it */
	int numa_node; /* the nearest, or -1 */
};

/* @name is as in struct gmm_opts. */
int device_open(const char *name, struct workers *workers, struct device **out);

static inline int device_fault(struct device *device)
{
	return device->ops->fault ? device->ops->fault(device) : 0;
}

static inline int queue_ready(struct queue *queue)
{
	const struct device_queue_ops *ops = queue->device->queues;

	return ops->ready ? ops->ready(queue) : 0;
}

static inline int device_prepare(struct device *device, struct batch *batch, struct queue *queue)
{
	return device->queues->prepare ? device->queues->prepare(device, batch, queue) : 0;
}

static inline void device_unprepare(struct device *device, struct batch *batch)
{
	if (batch->prepared)
		device->queues->unprepare(device, batch);
	batch->prepared = NULL;
}

static inline bool batch_admitted(const struct batch *batch)
{
	return !batch->admit || batch->admit(batch);
}

#endif /* DEVICE_DEVICE_H */
