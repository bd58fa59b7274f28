/* SPDX-License-Identifier: MIT */
/*
 * The interface of a backend. It works on addresses; only the layers above know about ids.
 *
 * Work is a *batch* of *commands*, which is prepared once and then submitted to a *queue*. Each
 * submission gets the queue's next sequence number, its *ticket*, and they finish in that order.
 * Every call is thread-safe. The threads that run commands take no lock of the layers above, so
 * those layers may wait for the device while they hold any lock.
 *
 * There are tables of operations for each backend's queues and memory, and for a GPU's modules and
 * graphs.
 */
#ifndef DEVICE_DEVICE_H
#define DEVICE_DEVICE_H

#include "core/workers.h"
#include "device/command.h"

struct foreign_function;
struct foreign_image;

struct queue {
	struct device *device;
};

struct device_queue_ops {
	int (*create)(struct device *device, struct queue **out);
	/* The queue must be idle. */
	void (*destroy)(struct queue *queue);
	/*
	 * Sets *@ticket even on failure, since part of the batch may be running. The batch and its
	 * memory must stay valid until that ticket has finished.
	 */
	int (*submit)(struct queue *queue, struct batch *batch, uint64_t *ticket);
	/* Returns a ticket that covers all work now on the queue, the application's included. */
	uint64_t (*record)(struct queue *queue);
	/* Makes later submissions wait until @other's @ticket has finished. */
	int (*add_dependency)(struct queue *queue, struct queue *other, uint64_t ticket);
	/* Returns 1 if @ticket has finished, 0 if not, or an errno, after which nothing runs. */
	int (*poll)(struct queue *queue, uint64_t ticket);
	/* After -EBUSY, unlike other errors, the work may still be running: see queue_ready(). */
	int (*wait)(struct queue *queue, uint64_t ticket);

	/* The rest is NULL on the host backend. */

	/*
	 * A queue is *shared* while the application can use its native stream too. adopt() makes an
	 * idle queue share the application's stream @native.
	 */
	int (*adopt)(struct queue *queue, void *native);
	/* Shares the queue's current stream, and returns it. */
	void *(*share)(struct queue *queue);
	/* Switches an idle queue back to its own stream, and stops sharing it. */
	void (*unshare)(struct queue *queue);
	/* Returns -EBUSY while the application captures a shared queue, which must not be used. */
	int (*ready)(struct queue *queue);
	/* Makes a shared queue count as captured, so the application's work on it does not run. */
	int (*guard_capture)(struct queue *queue);
	/* Ends the guard. If the application queued work meanwhile, fails and names that work. */
	int (*unguard_capture)(struct queue *queue);

	/* Prepares @batch for @queue or, if that is NULL, for replay on any queue. */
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
	/* Describes the driver's @graph in @foreign. May set foreign->graph even on failure. */
	int (*read_graph)(struct device *device, void *graph, struct foreign *foreign);
	/* Builds foreign->graph from the description. May set it even on failure. */
	int (*build_graph)(struct device *device, struct foreign *foreign);
	void (*drop_graph)(struct device *device, void *graph);
	/* Sets each node's @original to its handle in @graph, which @foreign was read from. */
	int (*find_originals)(struct device *device, void *graph, struct foreign *foreign);
	/* Gets the nodes that a capturing stream's next node will depend on, or returns -ENOENT. */
	int (*capture_position)(struct device *device, void *native, void *const **nodes,
				size_t *count);
	/* Finds a function's image, whose bytes are valid as long as the function's module. */
	int (*find_image)(struct device *device, const struct foreign_function *function,
			  struct foreign_image *image);
	/* Finds @function in @module by name, checks its parameters and sets its attributes. */
	int (*restore_function)(struct device *device, void *module,
				struct foreign_function *function);
};

struct device_ops {
	void (*close)(struct device *device);

	/* Returns the first sticky error, after which the device is unusable, or 0. */
	int (*fault)(struct device *device);
	/* Waits for all work on the device, other libraries' included. */
	int (*synchronize)(struct device *device);
};

struct device {
	const struct device_ops *ops;
	const struct device_queue_ops *queues;
	bool is_gpu; /* has memory of its own, and runs images rather than host functions */
	atomic_uint extra_refs;
	struct workers *workers; /* valid until its context is closed */
	char name[24];
	char model[96];
	char arch[28]; /* devices with equal ones run the same code: "host", "sm_90" */

	const struct device_memory_ops *memory;
	size_t granule; /* the unit of virtual memory mappings, or 0 if the driver has none */

	/* The rest is set only for a GPU. */
	char uuid[48];
	uint32_t physical_flags; /* the enum physical_flags that it supports */
	const struct device_module_ops *modules;
	const struct device_graph_ops *graphs;
	void *put; /* the kernel that takes a struct put_args */
	void *scan; /* the one that takes a struct scan_args */
	uint64_t capacity;
	int processors, driver_version;
	int numa_node; /* the nearest, or -1 */
};

/* @name is as gmm_opts.device. */
int device_open(const char *name, struct workers *workers, struct device **out);

/*
 * Loads and initialises CUDA's driver. Returns -ENOENT if this machine has no GPU. Sets *@error to
 * the result of cuInit(), if that was called.
 */
int cuda_probe(void **driver, uint32_t *error);
int cuda_open(void *driver, int ordinal, struct workers *workers, struct device **out);
/* The host backend has a thread for each queue, and uses the workers for large commands. */
int host_open(struct workers *workers, struct device **out);
/* Runs a command, and returns when it has finished. */
void host_execute(struct workers *workers, const struct command *command);

/* Runs commands on a queue of their own, and returns when none is running any more. */
int device_run(struct device *device, struct command *commands, size_t count);

/* Keeps @device open until one more device_put(). */
static inline void device_get(struct device *device)
{
	device->extra_refs++;
}

static inline void device_put(struct device *device)
{
	if (device && !device->extra_refs--)
		device->ops->close(device);
}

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

#endif /* DEVICE_DEVICE_H */
