/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_COUNTERS_H
#define LIBGMM_COUNTERS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A process publishes a *counter page* for each device on which it has a context
 * open: a memfd with this name, which monitors find in /proc/PID/fd. With
 * GMM_NO_COUNTERS=1 in its environment it publishes none.
 */
#define GMM_COUNTERS_NAME "gmm-counters"
/* The device of a page from "gmm watch", whose GMM_COUNTER_REGISTERED is all that CUDA pins. */
#define GMM_COUNTERS_WATCH "watch"
#define GMM_COUNTERS_MAX_SIZE (1 << 20)

/**
 * enum gmm_counter - what a page counts, over all the contexts on its device
 * @GMM_COUNTER_HOST_RESERVED: Bytes currently reserved by the host pools
 * @GMM_COUNTER_HOST_USED: Of those, the bytes in use; see struct gmm_pool_info
 * @GMM_COUNTER_DEVICE_RESERVED: Bytes currently reserved by the device pools
 * @GMM_COUNTER_DEVICE_USED: Of those, the bytes in use
 * @GMM_COUNTER_REGISTERED: Bytes of adopted pages that are registered with CUDA now
 * @GMM_COUNTER_REGISTRATION_HITS: Adoptions of host memory already cached or adopted
 * @GMM_COUNTER_REGISTRATION_MISSES: Other adoptions of host memory
 * @GMM_COUNTER_CAST_HITS: Casts that were found in the cast cache
 * @GMM_COUNTER_CAST_MISSES: Casts that were computed and cached
 * @GMM_COUNTER_GRAPH_HITS: Graphs that were found in a graph cache
 * @GMM_COUNTER_GRAPH_MISSES: Graphs that a graph cache captured
 * @GMM_COUNTER_SHARED_HITS: Loads that found their entry in the shared cache
 * @GMM_COUNTER_SHARED_MISSES: Loads that added it, or bypassed the cache
 * @GMM_COUNTER_LOADED: Bytes of tensor data that loads have read
 * @GMM_COUNTER_SAVED: Bytes of tensor data that saves have written
 * @GMM_COUNTER_LAUNCHES: Graph launches
 * @GMM_COUNTER_REFUSALS: Graph launches that failed with -ESTALE
 * @GMM_NR_COUNTERS: How many counters this header defines
 */
enum gmm_counter {
	GMM_COUNTER_HOST_RESERVED,
	GMM_COUNTER_HOST_USED,
	GMM_COUNTER_DEVICE_RESERVED,
	GMM_COUNTER_DEVICE_USED,
	GMM_COUNTER_REGISTERED,
	GMM_COUNTER_REGISTRATION_HITS,
	GMM_COUNTER_REGISTRATION_MISSES,
	GMM_COUNTER_CAST_HITS,
	GMM_COUNTER_CAST_MISSES,
	GMM_COUNTER_GRAPH_HITS,
	GMM_COUNTER_GRAPH_MISSES,
	GMM_COUNTER_SHARED_HITS,
	GMM_COUNTER_SHARED_MISSES,
	GMM_COUNTER_LOADED,
	GMM_COUNTER_SAVED,
	GMM_COUNTER_LAUNCHES,
	GMM_COUNTER_REFUSALS,
	GMM_NR_COUNTERS,
};

/**
 * struct gmm_counters - the contents of a counter page
 * @size: sizeof(struct gmm_counters), set by the caller
 * @pid: The process that created it, in that process's PID namespace
 * @pid_ns: The inode of its /proc/self/ns/pid, or 0 if it had none
 * @device: "host", "cuda:N" or GMM_COUNTERS_WATCH. It is NUL-terminated, and has only a-z, 0-9
 *	and ":".
 * @values: By enum gmm_counter. None is above INT64_MAX, and no pool uses more
 *	than it has reserved. Those that the page lacks are 0.
 */
struct gmm_counters {
	size_t size;
	uint64_t pid;
	uint64_t pid_ns;
	char device[24];
	uint64_t values[GMM_NR_COUNTERS];
};

/**
 * gmm_counters_parse() - read a counter page
 * @bytes: A mapping or a copy of it, aligned to 8 bytes. It need not be trusted,
 *	and may change during the call.
 * @size: Its size
 * @counters: Receives the result
 *
 * A page cannot be read atomically, so each value is the median of three reads. A negative sum
 * counts as 0.
 *
 * Return: 0, -EBADMSG, or -EOPNOTSUPP if its version is not this library's.
 */
int gmm_counters_parse(const void *bytes, size_t size, struct gmm_counters *counters);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_COUNTERS_H */
