/* SPDX-License-Identifier: MIT */
/*
 * A registration cache for a resource of the caller's: RDMA memory regions, io_uring's fixed
 * buffers, CUDA's host registrations. It keeps a registration for as long as gmm.ko reports that
 * its pages are unchanged, and needs no context. Without the module it keeps nothing.
 */
#ifndef LIBGMM_RCACHE_H
#define LIBGMM_RCACHE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A registration cache. */
struct gmm_rcache;

/**
 * struct gmm_registration - a registered range
 * @addr: Its first byte
 * @bytes: Its size
 * @cookie: Set by the register callback, such as to a struct ibv_mr
 * @access: The access that it was registered for
 */
struct gmm_registration {
	void *addr;
	size_t bytes;
	void *cookie;
	uint64_t access;
};

/**
 * typedef gmm_register_fn - registers a range
 * @arg: The caller's argument
 * @registration: The range and the access. The callback sets only its cookie.
 *
 * Return: 0 or a negative errno. After -ENOMEM or -ENOSPC the cache evicts idle registrations and
 * calls it again.
 */
typedef int (*gmm_register_fn)(void *arg, struct gmm_registration *registration);

/**
 * typedef gmm_deregister_fn - undoes a registration that nobody holds
 * @arg: The caller's argument
 * @registration: As the register callback left it. Its range may have been unmapped.
 */
typedef void (*gmm_deregister_fn)(void *arg, const struct gmm_registration *registration);

/**
 * enum gmm_rcache_flags - the rules of a cache's resource
 * @GMM_RCACHE_EXCLUSIVE: No page may be registered twice, as with cuMemHostRegister(). Ranges
 *	are not rounded to pages.
 * @GMM_RCACHE_REQUIRE_MODULE: Fail with -ENODEV without gmm.ko.
 */
enum gmm_rcache_flags {
	GMM_RCACHE_EXCLUSIVE = 1 << 0,
	GMM_RCACHE_REQUIRE_MODULE = 1 << 1,
};

/**
 * struct gmm_rcache_opts - options of gmm_rcache_create()
 * @size: sizeof(struct gmm_rcache_opts)
 * @reg: Required
 * @dereg: Required
 * @arg: Passed to both
 * @label: What gmmstat calls the ranges
 * @max_bytes: The budget for the registrations' total size. Default: an eighth of the memory
 *	that the cgroup allows.
 * @max_count: The budget for their number. Default: no limit.
 * @max_merged: Ranges are not merged into one that is larger. Default: 1 GiB.
 * @flags: enum gmm_rcache_flags
 * @reserved: Zero
 *
 * The callbacks run under none of the library's locks, and may call it. They run concurrently: in
 * any call on the cache, and @dereg also on the cache's own thread. So do not hold a lock that they
 * take while you call the cache.
 *
 * Idle registrations are evicted to stay within the budgets. Held ones never are.
 */
struct gmm_rcache_opts {
	size_t size;
	gmm_register_fn reg;
	gmm_deregister_fn dereg;
	void *arg;
	const char *label;
	uint64_t max_bytes;
	uint64_t max_count;
	uint64_t max_merged;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * gmm_rcache_create() - create a registration cache
 * @opts: Options
 * @out: The cache. In a forked child its calls return -ECHILD, or do nothing.
 *
 * Return: 0 or a negative errno.
 */
int gmm_rcache_create(const struct gmm_rcache_opts *opts, struct gmm_rcache **out);

/**
 * gmm_rcache_destroy() - deregister everything, held or not, and free a cache
 * @cache: The cache, or NULL. No other call on it may be in progress.
 */
void gmm_rcache_destroy(struct gmm_rcache *cache);

/**
 * gmm_rcache_get() - hold a registration of the pages that are now at a range
 * @cache: The cache
 * @addr: The range's first byte
 * @size: Its size
 * @access: Bits of the caller's own, such as IBV_ACCESS_LOCAL_WRITE. A registration serves any
 *	request for some of its bits.
 * @out: A registration that contains the range, until gmm_rcache_put()
 *
 * A hit takes no lock and makes no system call. A miss registers the range's pages, merged with the
 * cached ranges of the same access that it overlaps. The budget never makes it fail: what does not
 * fit is deregistered by its last gmm_rcache_put().
 *
 * It never returns a registration whose pages changed before the call. The cache's thread
 * deregisters such a one at once, or its last put does.
 *
 * Return: 0; -EFAULT if the range is not mapped; -EBUSY if the cache is exclusive, and another
 * registration of some of the pages is held; or the register callback's errno.
 */
int gmm_rcache_get(struct gmm_rcache *cache, void *addr, size_t size, uint64_t access,
		   const struct gmm_registration **out);

/**
 * gmm_rcache_put() - drop the hold from one gmm_rcache_get()
 * @cache: The cache
 * @registration: The registration, or NULL. The device must have finished with it.
 */
void gmm_rcache_put(struct gmm_rcache *cache, const struct gmm_registration *registration);

/**
 * gmm_rcache_flush() - evict every registration
 * @cache: The cache
 *
 * Those that are held are deregistered by their last gmm_rcache_put(). The others are deregistered
 * on return, unless a callback makes this call.
 *
 * Return: 0 or a negative errno.
 */
int gmm_rcache_flush(struct gmm_rcache *cache);

/**
 * struct gmm_rcache_info - the state of a cache
 * @size: sizeof(struct gmm_rcache_info), set by the caller
 * @count: The registrations that exist, cached or only held
 * @bytes: Their total size
 * @misses: Calls of gmm_rcache_get() so far that had to register
 * @merges: Registrations so far that an overlapping one has replaced
 * @evictions: Registrations so far that were evicted for lack of room, or flushed
 * @invalidations: Registrations so far that were dropped since their pages had changed, or may have
 * @module_abi: The ABI version of gmm.ko; or 0 without it, and then nothing is cached
 * @pins: Nonzero if gmm.ko pins the ranges, so that harmless events do not invalidate them. Under
 *	RLIMIT_MEMLOCK it does not, and leaves all of the limit to the caller's resource. A fork()
 *	can then cost a new registration.
 */
struct gmm_rcache_info {
	size_t size;
	uint64_t count;
	uint64_t bytes;
	uint64_t misses;
	uint64_t merges;
	uint64_t evictions;
	uint64_t invalidations;
	uint32_t module_abi;
	uint32_t pins;
};

/**
 * gmm_rcache_query() - describe a cache
 * @cache: The cache
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_rcache_query(struct gmm_rcache *cache, struct gmm_rcache_info *info);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_RCACHE_H */
