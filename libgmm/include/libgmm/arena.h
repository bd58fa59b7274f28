/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_ARENA_H
#define LIBGMM_ARENA_H

#include <libgmm/storage.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * An *arena* is device memory at addresses that another process can have again. A
 * graph whose kernels gmm cannot read is saved with the arena that it points into.
 * Name one in struct gmm_alloc_opts or struct gmm_load_opts to put storage there.
 */

/**
 * struct gmm_arena_opts - options of gmm_arena_create()
 * @size: sizeof(struct gmm_arena_opts)
 * @base: Its first address, a multiple of the GPU's granule. Default: one that is
 *	free and out of the way of programs, heaps and mmap(). Files that are to
 *	be loaded into one process need arenas that do not overlap.
 * @capacity: Its address space, in bytes. Default: twice the GPU's memory.
 */
struct gmm_arena_opts {
	size_t size;
	uint64_t base;
	uint64_t capacity;
};

/**
 * gmm_arena_create() - reserve addresses on the context's GPU
 * @gmm: The context
 * @opts: Options, or NULL
 * @out: The arena
 *
 * It gets memory as its storage needs it, which counts as the device pool's, and
 * keeps that until it goes.
 *
 * Return: 0, -EADDRNOTAVAIL if the driver refuses the base that was asked for,
 * -EOPNOTSUPP without a GPU that has virtual memory, or another negative errno.
 */
int gmm_arena_create(struct gmm *gmm, const struct gmm_arena_opts *opts, struct gmm_arena **out);

/**
 * gmm_arena_destroy() - release an arena, once its storage and graphs have gone too
 * @arena: The arena, or NULL. gmm_close() releases those that are left.
 */
void gmm_arena_destroy(struct gmm_arena *arena);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_ARENA_H */
