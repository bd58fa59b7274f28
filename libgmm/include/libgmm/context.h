/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_CONTEXT_H
#define LIBGMM_CONTEXT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A context: one device, and every object created on it. */
struct gmm;

/**
 * GMM_OPTS() - in C, a pointer to a temporary struct that starts with its size
 * @type: The struct's tag
 * @...: Designated initialisers
 *
 * Every option and info struct starts with its own size, so that it can grow. A zero field
 * selects its default, and a NULL pointer to options selects all defaults. In C++, write
 * "gmm_opts opts{sizeof opts};" and set the fields.
 */
#define GMM_OPTS(type, ...) (&(struct type){ .size = sizeof(struct type), __VA_ARGS__ })

/**
 * enum gmm_open_flags - how to open a context
 * @GMM_OPEN_REQUIRE_MODULE: Fail with -ENODEV without gmm.ko. By default the module is used
 *	if it is loaded.
 * @GMM_OPEN_NO_MODULE: Do not use gmm.ko.
 * @GMM_OPEN_DONTFORK: Leave owned host memory out of forked children, where an
 *	access then faults. Otherwise fork() copies every pinned page at once.
 * @GMM_OPEN_EXPORTABLE: Device memory can be exported as a file descriptor, with
 *	cuMemRetainAllocationHandle() and cuMemExportToShareableHandle().
 * @GMM_OPEN_RDMA: Device memory can be registered for GPUDirect RDMA.
 *
 * The last two return -EOPNOTSUPP where the device lacks them.
 */
enum gmm_open_flags {
	GMM_OPEN_REQUIRE_MODULE = 1 << 0,
	GMM_OPEN_NO_MODULE = 1 << 1,
	GMM_OPEN_DONTFORK = 1 << 2,
	GMM_OPEN_EXPORTABLE = 1 << 3,
	GMM_OPEN_RDMA = 1 << 4,
};

/**
 * struct gmm_opts - options of gmm_open()
 * @size: sizeof(struct gmm_opts)
 * @device: "host", "cuda" or "cuda:N". Default: $GMM_DEVICE, or else the first GPU, or else the
 *	host. A GPU that cannot be used is an error, even in a build without the CUDA toolkit.
 * @flags: enum gmm_open_flags
 * @threads: How many threads one operation may use. Default: the CPUs that the affinity
 *	mask and the cgroup allow.
 * @cache_bytes: With gmm.ko, the most memory that stays tracked and registered with CUDA after its
 *	adoption is freed. The least recently used is evicted first, also when a new pin needs its
 *	share of RLIMIT_MEMLOCK. A thread polls the module, and releases what has gone stale. Less
 *	than a page caches nothing. Default: on the host backend, an eighth of what the cgroup
 *	allows; with a GPU, nothing. See gmm_flush() before you set it with a GPU.
 */
struct gmm_opts {
	size_t size;
	const char *device;
	uint32_t flags;
	uint32_t threads;
	uint64_t cache_bytes;
};

/**
 * gmm_open() - open a context
 * @opts: Options, or NULL
 * @out: The context
 *
 * A context has one device; for several GPUs, open one for each. With GMM_DEBUG=verify in the
 * environment, the cast cache checks for writes without gmm_touch().
 *
 * With GMM_DEBUG=nocache, each storage that it allocates is at the end of its own mapping, between
 * guard pages, so an overrun or a use after free faults. A free releases the memory, and keeps its
 * addresses reserved for the next 4,096 frees. Sizes are still rounded to 256 bytes, and an
 * underrun faults only at the mapping's start. A device storage takes at least the driver's
 * granularity, typically 2 MiB, and its free may synchronise the GPU. Without the driver's virtual
 * memory calls it has no guards.
 *
 * If other code resets the GPU's primary context, gmm sees that from the CUDA context's id, stops
 * using the old handles, and returns -EIO. A new context works.
 *
 * Return: 0, or -ENODEV with the reason in gmm_last_error().
 */
int gmm_open(const struct gmm_opts *opts, struct gmm **out);

/**
 * gmm_close() - wait for a context's work, then release all of its objects
 * @gmm: The context, or NULL
 *
 * Its storage, streams, kernels, graphs and lists are released with it. No other call on
 * them may be in progress or come later, not even one that releases them. Open checkpoints
 * and traces belong to no context. In a forked child this does nothing.
 *
 * Other contexts' adoptions of its storage become stale, and this waits for the work that
 * is queued on them. Those contexts may be in use meanwhile.
 */
void gmm_close(struct gmm *gmm);

/**
 * struct gmm_info - what a context runs on
 * @size: sizeof(struct gmm_info), set by the caller
 * @device: "host" or "cuda:N"
 * @model: The device's model name
 * @threads: How many threads one operation may use
 * @module_abi: The ABI version of gmm.ko, or 0 if the context does not use it
 *
 * The strings are valid as long as the context.
 */
struct gmm_info {
	size_t size;
	const char *device;
	const char *model;
	uint32_t threads;
	uint32_t module_abi;
};

/**
 * gmm_query() - describe a context's device
 * @gmm: The context
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_query(struct gmm *gmm, struct gmm_info *info);

/**
 * gmm_last_error() - get the message of the last error
 *
 * Return: One line, safe to print, about this thread's latest failed call: what failed, on
 * what, and what to do. It is valid until the thread's next call into the library.
 */
const char *gmm_last_error(void);

/**
 * gmm_escape() - make a name safe to print
 * @buf: Receives @text, with each byte of a control character or of invalid
 *	UTF-8 written as a backslash, "x" and two hex digits
 * @size: The size of @buf, which is always terminated unless this is 0
 * @text: Any string
 *
 * Return: The length of the whole result, as with snprintf().
 */
size_t gmm_escape(char *buf, size_t size, const char *text);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_CONTEXT_H */
