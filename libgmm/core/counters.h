/* SPDX-License-Identifier: MIT */
/*
 * The counter page, whose format Documentation/monitoring.rst gives. A counter is
 * the sum, modulo 2^64, of its word in every *lane*. A thread has a lane to
 * itself, so counting takes no atomic instruction and shares no cache line.
 */
#ifndef CORE_COUNTERS_H
#define CORE_COUNTERS_H

#include <pthread.h>

#include <libgmm/counters.h>

#include "core/util.h"

#define COUNTERS_MAGIC "gmmcount"
#define COUNTERS_VERSION 1

#define LANES 255
#define LANE_WORDS 32
/* Threads that find those up to here taken share the rest. */
#define OWN_LANES 223

struct counters_header {
	char magic[8];
	uint32_t version;
	uint32_t header_size;
	uint32_t nr_lanes;
	uint32_t lane_size;
	uint64_t pid;
	uint64_t pid_ns;
	char device[24];
};

/* Lanes are numbered from 1, and the header lies where lane 0 would. */
union counter_page {
	struct counters_header header;
	_Atomic uint64_t lanes[1 + LANES][LANE_WORDS];
};

_Static_assert(GMM_NR_COUNTERS <= LANE_WORDS, "a lane holds every counter");

/* Contexts on one device share a page. One that cannot be published is counted in all the same. */
union counter_page *counters_open(const char *device);
void counters_close(union counter_page *page);

/*
 * In a shared library a thread-local variable costs a call, which is a tenth of a
 * cache hit. So a thread first looks for a *hint*, its own name above its lane.
 */
#define LANE_BITS 8
#define LANE_HINT_BITS 10

extern _Atomic uint64_t lane_hints[1 << LANE_HINT_BITS] __attribute__((visibility("hidden")));
unsigned int find_lane(void);

/* No two living threads have the same. Its low LANE_BITS are 0. */
static inline uint64_t thread_name(void)
{
#if defined(__x86_64__) && __GNUC__ < 11
	return (uint64_t)pthread_self() << LANE_BITS;
#else
	return (uint64_t)__builtin_thread_pointer() << LANE_BITS;
#endif
}

static inline _Atomic uint64_t *own_hint(void)
{
	return &lane_hints[thread_name() * 0x9e3779b97f4a7c15 >> (64 - LANE_HINT_BITS)];
}

/* The calling thread's. Threads that are alive together get different ones while those last. */
static inline unsigned int own_lane(void)
{
	uint64_t lane = load_relaxed(own_hint()) ^ thread_name();

	return likely(lane <= LANES) ? lane : find_lane();
}

/* For a caller that has its own_lane() already. */
static inline void count_in_lane(union counter_page *page, unsigned int lane,
				 enum gmm_counter counter, uint64_t change)
{
	_Atomic uint64_t *word = &page->lanes[lane][counter];

	if (likely(lane <= OWN_LANES))
		store_relaxed(word, load_relaxed(word) + change);
	else
		atomic_fetch_add_explicit(word, change, memory_order_relaxed);
}

/* @change may be a negated amount. */
static inline void counter_add(union counter_page *page, enum gmm_counter counter, uint64_t change)
{
	count_in_lane(page, own_lane(), counter, change);
}

#endif /* CORE_COUNTERS_H */
