/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_ARENA_H
#define LIBGMM_ARENA_H

#include <libgmm/storage.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * An *arena* is a range of device addresses that another process can reserve again. An
 * imported graph is saved with the arena that it points into. To allocate in an arena, set
 * it in struct gmm_alloc_opts or struct gmm_load_opts. An arena can also give its memory
 * back for a while; see <libgmm/sleep.h>.
 */

/**
 * struct gmm_arena_opts - options of gmm_arena_create()
 * @size: sizeof(struct gmm_arena_opts)
 * @base: Its first address, a multiple of the GPU's allocation granularity. Default: a free
 *	one, away from programs, heaps and mmap(). Files that are to be loaded into one
 *	process need arenas that do not overlap.
 * @capacity: Its address space, in bytes. Default: twice the device's memory.
 * @flags: GMM_OPEN_EXPORTABLE and GMM_OPEN_RDMA, in addition to the context's
 * @reserved: Zero
 */
struct gmm_arena_opts {
	size_t size;
	uint64_t base;
	uint64_t capacity;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * gmm_arena_create() - reserve addresses on the context's device
 * @gmm: The context
 * @opts: Options, or NULL
 * @out: The arena
 *
 * Physical memory is mapped as the arena's storages need it, counts towards the device
 * pool, and stays mapped until the arena sleeps or is released.
 *
 * Return: 0, -EADDRNOTAVAIL if the driver cannot reserve the requested base, -EOPNOTSUPP
 * if a GPU lacks virtual memory management, or another negative errno.
 */
int gmm_arena_create(struct gmm *gmm, const struct gmm_arena_opts *opts, struct gmm_arena **out);

/**
 * gmm_arena_destroy() - release an arena, once its storages and graphs are released too
 * @arena: The arena, or NULL. gmm_close() releases any that remain.
 */
void gmm_arena_destroy(struct gmm_arena *arena);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_ARENA_H */
