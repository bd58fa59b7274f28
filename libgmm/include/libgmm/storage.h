/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_STORAGE_H
#define LIBGMM_STORAGE_H

#include <libgmm/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * typedef gmm_id - identifies one storage until it is freed
 *
 * No id repeats in a process, and 0 is no id. An id is valid only in the context that
 * created it: in any other, every call returns -EXDEV until the id has been freed.
 */
typedef uint64_t gmm_id;

/* See <libgmm/arena.h> and <libgmm/stream.h>. */
struct gmm_arena;
struct gmm_stream;

/**
 * enum gmm_place - where a storage is
 * @GMM_HOST: In host memory, pinned if the context has a GPU that allows it
 * @GMM_DEVICE: On the context's device. The host backend's is host memory too.
 *
 * On a GPU, a fill or a kernel needs GMM_DEVICE storage, or fails with -EXDEV. The host
 * backend can access both places, so it does not catch that mistake.
 */
enum gmm_place {
	GMM_HOST = 0,
	GMM_DEVICE = 1,
};

/**
 * enum gmm_alloc_flags - how to allocate
 * @GMM_ALLOC_SCRATCH: It is a workspace in an arena. A graph file has its address but not
 *	its contents, and it is loaded as zeros.
 */
enum gmm_alloc_flags {
	GMM_ALLOC_SCRATCH = 1 << 0,
};

/**
 * struct gmm_alloc_opts - options of gmm_alloc()
 * @size: sizeof(struct gmm_alloc_opts)
 * @label: A name for the storage in error messages; copied
 * @origin: Where it was created, for error messages; copied
 * @place: enum gmm_place; the default is host memory
 * @flags: enum gmm_alloc_flags
 * @stream: The stream that will use it first, as by gmm_stream_use(); or NULL. Device storage can
 *	then be memory that earlier work on this stream is still using. gmm's operations on other
 *	streams wait for that work, and so does your own after gmm_stream_use(). A much larger block
 *	is split for this only if the pool would otherwise grow.
 * @arena: The arena for device storage; NULL for the pool
 */
struct gmm_alloc_opts {
	size_t size;
	const char *label;
	const char *origin;
	uint32_t place;
	uint32_t flags;
	struct gmm_stream *stream;
	struct gmm_arena *arena;
};

/**
 * gmm_alloc() - allocate storage that gmm owns
 * @gmm: The context
 * @size: Bytes, which may be 0. They are aligned to 256 and not cleared.
 * @opts: Options, or NULL
 * @out: The new id
 *
 * Freed memory that queued work still needs may reach 128 MiB, or @size if that is larger, but at
 * most an eighth of the GPU's or the cgroup's memory. Beyond that the call waits for the stream
 * with the largest backlog, and reuses its memory rather than grow the pool.
 *
 * When memory runs out, it does what gmm_pool_reclaim() does, and tries again. If the GPU is still
 * full, it trims the pools of the process's other contexts on it, and then reclaims those. The same
 * goes for arenas, and for what gmm needs from the driver to run an operation, a kernel or a graph.
 *
 * Return: 0, -ENOMEM with the pool's sizes in the message, or another negative
 * errno.
 */
int gmm_alloc(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts, gmm_id *out);

/**
 * enum gmm_adopt_flags - how to adopt
 * @GMM_ADOPT_READONLY: Operations that would write it fail with -EROFS. Set this for memory
 *	that is mapped read-only: gmm does not check the protection, and a write there would
 *	fault.
 * @GMM_ADOPT_STRICT: If the memory is only watched, an event that may have changed its
 *	pages invalidates the id instead of incrementing its version.
 * @GMM_ADOPT_TRUSTED: If it is device memory, the caller promises to call
 *	gmm_free() before releasing it, which saves a driver call in each check.
 */
enum gmm_adopt_flags {
	GMM_ADOPT_READONLY = 1 << 0,
	GMM_ADOPT_STRICT = 1 << 1,
	GMM_ADOPT_TRUSTED = 1 << 2,
};

/**
 * struct gmm_adopt_opts - options of gmm_adopt()
 * @size: sizeof(struct gmm_adopt_opts)
 * @label: A name for the storage in error messages; copied
 * @origin: Where it was created, for error messages; copied
 * @flags: enum gmm_adopt_flags
 * @reserved: Zero
 */
struct gmm_adopt_opts {
	size_t size;
	const char *label;
	const char *origin;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * gmm_adopt() - give an id to host or device memory that the caller owns
 * @gmm: The context
 * @addr: Its first byte
 * @size: Bytes, at least 1
 * @opts: Options, or NULL
 * @out: The new id
 *
 * Adoptions may overlap. An adoption of owned memory must be inside one live storage, or the call
 * returns -EINVAL. It becomes stale when that storage is freed, whichever context of the process
 * owns it.
 *
 * With a GPU, host memory is registered with CUDA, so that copies need no staging:
 *
 * - Exactly the adopted bytes are registered. The driver rejects copies from partly registered
 *   ranges, so rounding to pages would break the application's own.
 * - No page can be registered twice, so an adoption registers the remaining parts, and copies are
 *   split at the boundaries. Eager copies borrow another adoption's registration that covers them.
 *   Graphs do not, since they would keep it after its owner is freed.
 * - A registration is borrowed or shared only while the module reports its pages as unchanged.
 *   Without the module, a second adoption of the same bytes is staged until the first is freed,
 *   since they may have been remapped in between.
 * - Several GPUs' adoptions of a buffer share one registration until the last ends, if each
 *   contains the first. One of a part is staged. Without the module each renews the registration,
 *   and is staged if a copy is using it just then.
 * - A read-only adoption of a privately mapped file is not registered, since pinning would copy it.
 * - The rest is staged through pinned memory, in stream order: buffers under 64 KiB, memory that
 *   the driver cannot register, and memory that other code has registered, since that may be stale.
 *
 * The registration ends with gmm_free(), unless struct gmm_opts has asked for
 * a cache.
 *
 * The id of device memory becomes stale when the driver frees or remaps that memory. The
 * driver does not see reuse inside a framework's own pool.
 *
 * Return: 0, -EFAULT if part of it is not mapped, -EXDEV if it is on another GPU,
 * or another negative errno.
 */
int gmm_adopt(struct gmm *gmm, void *addr, size_t size, const struct gmm_adopt_opts *opts,
	      gmm_id *out);

/**
 * gmm_free() - free a storage and invalidate its id
 * @gmm: The context
 * @id: The storage. An adoption that has gone stale must still be freed.
 *
 * Owned memory is recycled once queued work has finished with it. For adopted memory this
 * call waits for that work, so the caller may then release the memory.
 *
 * Return: 0, or -ESTALE if @id was freed before. -EBUSY, and the id stays valid, if that
 * wait would invalidate the caller's own capture of a stream declared by gmm_stream_use().
 */
int gmm_free(struct gmm *gmm, gmm_id id);

/**
 * gmm_check() - check that an id is still valid
 * @gmm: The context
 * @id: The storage
 *
 * This takes a few loads, unless the module has reported an event or the
 * storage is GMM_CHECKED.
 *
 * Return: 0 or -ESTALE; or -EIO if the driver or the module cannot be queried.
 */
int gmm_check(struct gmm *gmm, gmm_id id);

/**
 * gmm_address() - get the address of a storage
 * @gmm: The context
 * @id: The storage
 * @out: Its first byte; a device pointer if it is on a GPU
 *
 * Return: 0 or -ESTALE.
 */
int gmm_address(struct gmm *gmm, gmm_id id, void **out);

/**
 * gmm_lookup() - find the live storage that holds an address
 * @gmm: The context
 * @addr: Any byte of it
 * @id: The owned storage that holds @addr, or else one of its adoptions
 * @offset: The byte's offset in that storage
 *
 * Return: 0 or -ENOENT.
 */
int gmm_lookup(struct gmm *gmm, const void *addr, gmm_id *id, uint64_t *offset);

/**
 * gmm_touch() - report a write that gmm did not make, and increment the version
 * @gmm: The context
 * @id: The storage
 *
 * Return: 0, -ESTALE or -EROFS.
 */
int gmm_touch(struct gmm *gmm, gmm_id id);

/**
 * gmm_flush() - release the ranges and registrations cached for freed adoptions
 * @gmm: The context
 *
 * Waits for all queued work. Cached registrations are safe for gmm's own copies. But if you
 * have set cache_bytes, call this before you pass CUDA a buffer that may be at the address
 * of a freed adoption: the driver does not notice a new mapping, and until the registration
 * is released it would copy the old pages.
 *
 * Return: 0 or a negative errno.
 */
int gmm_flush(struct gmm *gmm);

/**
 * enum gmm_guarantee - how gmm knows that an id is still valid
 * @GMM_OWNED: gmm owns the memory, in this context or another. That needs no module.
 * @GMM_PINNED: The module pins its pages, and any change to them invalidates the id. Harmless
 *	events do not, except for two that the module's manual lists. On shared memory each event
 *	increments the version, since part of a huge page may have been zeroed in place.
 * @GMM_WATCHED: The module watches it, since a pin failed or does not suit it. Unmapping
 *	invalidates the id. Other events may have changed its pages, so they increment the version,
 *	and it is registered with CUDA again before its next use. See GMM_ADOPT_STRICT.
 * @GMM_TRUSTED: Nothing watches it: there is no module, or it is device memory with
 *	GMM_ADOPT_TRUSTED. The caller keeps it mapped until gmm_free().
 * @GMM_CHECKED: It is device memory, and each check queries the driver: once for memory from
 *	cuMemAlloc(), and otherwise three times for each mapping.
 * @GMM_MAPPED: gmm has mapped it from a file, and each check compares the file's size and
 *	mtime.
 */
enum gmm_guarantee {
	GMM_OWNED = 0,
	GMM_PINNED = 1,
	GMM_WATCHED = 2,
	GMM_TRUSTED = 3,
	GMM_CHECKED = 4,
	GMM_MAPPED = 5,
};

/**
 * struct gmm_storage_info - the state of one storage
 * @size: sizeof(struct gmm_storage_info), set by the caller
 * @bytes: Its length
 * @version: Incremented when an operation that writes it is queued or replayed, and on
 *	gmm_touch(). The versions of overlapping storages change together, in all contexts.
 * @place: enum gmm_place
 * @guarantee: enum gmm_guarantee
 */
struct gmm_storage_info {
	size_t size;
	uint64_t bytes;
	uint64_t version;
	uint32_t place;
	uint32_t guarantee;
};

/**
 * gmm_storage_query() - describe a storage
 * @gmm: The context
 * @id: The storage
 * @info: Receives the result
 *
 * Return: 0 or -ESTALE.
 */
int gmm_storage_query(struct gmm *gmm, gmm_id id, struct gmm_storage_info *info);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_STORAGE_H */
