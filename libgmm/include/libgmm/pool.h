/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_POOL_H
#define LIBGMM_POOL_H

#include <libgmm/storage.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A context has a pool for each enum gmm_place. It reserves memory from the system or the
 * driver as it is needed, and caches freed memory for reuse.
 */

/**
 * gmm_pool_set_limit() - cap the memory that a pool reserves
 * @gmm: The context
 * @place: enum gmm_place
 * @bytes: The cap, or 0 for the default: the GPU's memory, or what the cgroup
 *	allows of the host's
 *
 * The pool is trimmed towards it. Live storage is kept, even above the cap.
 *
 * Return: 0 or a negative errno.
 */
int gmm_pool_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes);

/**
 * gmm_pool_trim() - release free memory to the system or the driver
 * @gmm: The context
 * @place: enum gmm_place
 * @keep: Stop once no more than this many bytes are reserved
 *
 * Memory that queued work still needs is kept, and so is a segment or mapped chunk that is
 * partly in use. The driver may synchronise the GPU to release memory.
 *
 * Return: 0 or a negative errno.
 */
int gmm_pool_trim(struct gmm *gmm, uint32_t place, uint64_t keep);

/**
 * gmm_pool_purge() - return the host pool's free pages to the system
 * @gmm: The context
 * @keep: A pool that reserves no more than this many bytes keeps its pages
 *
 * Trims the pool to @keep. If it is still larger, this discards the free pages of the segments that
 * are partly in use, unless they are registered with CUDA. They still count as reserved, and gmm.ko
 * only watches them from then on, since its pin would keep the pages. Live storage keeps its id and
 * its contents.
 *
 * It does nothing until 16 MiB of free memory have accumulated, so it is cheap enough to
 * follow every gmm_free().
 *
 * Return: 0 or a negative errno.
 */
int gmm_pool_purge(struct gmm *gmm, uint64_t keep);

/**
 * gmm_pool_reclaim() - release as much of a pool's memory as possible
 * @gmm: The context
 * @place: enum gmm_place
 *
 * Does what an allocation does before it fails: waits for queued work, trims the pool, evicts the
 * cached casts that are not in use, and trims it again. Call it when another allocator is out of
 * memory. It does not wait for a stream that is being captured.
 *
 * Return: 0 or a negative errno.
 */
int gmm_pool_reclaim(struct gmm *gmm, uint32_t place);

/**
 * struct gmm_pool_info - a pool's statistics, in bytes
 * @size: sizeof(struct gmm_pool_info), set by the caller
 * @limit: See gmm_pool_set_limit()
 * @reserved: Memory obtained from the system or the driver
 * @peak_reserved: The peak of @reserved
 * @used: Of @reserved, the storages, each rounded up to 256 bytes. A freed one
 *	counts while queued work needs it, unless it is @pending.
 * @peak_used: The peak of @used
 * @pending: Of @reserved, what is freed but still needed by one stream, and so
 *	can be allocated on that stream alone
 * @largest_free: Of @reserved, the largest free block
 * @pinned: Of @reserved, the host memory that a GPU can access without staging
 */
struct gmm_pool_info {
	size_t size;
	uint64_t limit;
	uint64_t reserved;
	uint64_t peak_reserved;
	uint64_t used;
	uint64_t peak_used;
	uint64_t pending;
	uint64_t largest_free;
	uint64_t pinned;
};

/**
 * gmm_pool_query() - describe a pool
 * @gmm: The context
 * @place: enum gmm_place
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_pool_query(struct gmm *gmm, uint32_t place, struct gmm_pool_info *info);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_POOL_H */
