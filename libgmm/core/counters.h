/* SPDX-License-Identifier: MIT */
/*
 * The counter page; Documentation/monitoring.rst describes its format. A counter is the sum, modulo
 * 2^64, of its word in every *lane*. Each thread has a private lane, so counting needs no atomic
 * instruction and shares no cache line.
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
/* Lanes up to this one are private. Once they are all in use, further threads share the rest. */
#define PRIVATE_LANES 223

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

/* Lanes are numbered from 1, and the header takes the place of lane 0. */
union counter_page {
	struct counters_header header;
	_Atomic uint64_t lanes[1 + LANES][LANE_WORDS];
};

_Static_assert(GMM_NR_COUNTERS <= LANE_WORDS, "a lane holds every counter");

/* Returns the page that @device's contexts share, or a private one if none can be published. */
union counter_page *counters_open(const char *device);
void counters_close(union counter_page *page);

/*
 * In a shared library, reading a thread-local variable costs a call, which is a tenth of a cache
 * hit. So a thread first looks in a hash table for a *hint*: its thread_key() ORed with its lane.
 */
#define LANE_BITS 8
#define LANE_HINT_BITS 10

extern _Atomic uint64_t counters_hints[1 << LANE_HINT_BITS] __attribute__((visibility("hidden")));
unsigned int counters_find_lane(void);

/* Returns a value that is unique among running threads, and whose low LANE_BITS are 0. */
static inline uint64_t thread_key(void)
{
#if defined(__x86_64__) && __GNUC__ < 11
	return (uint64_t)pthread_self() << LANE_BITS;
#else
	return (uint64_t)__builtin_thread_pointer() << LANE_BITS;
#endif
}

static inline _Atomic uint64_t *thread_hint(void)
{
	return &counters_hints[thread_key() * 0x9e3779b97f4a7c15 >> (64 - LANE_HINT_BITS)];
}

/* Returns the calling thread's lane, which is private unless all private lanes were in use. */
static inline unsigned int counter_lane(void)
{
	uint64_t lane = load_relaxed(thread_hint()) ^ thread_key();

	return likely(lane <= LANES) ? lane : counters_find_lane();
}

/* Like counter_add(), for a caller that already knows its counter_lane(). */
static inline void counter_add_in_lane(union counter_page *page, unsigned int lane,
				       enum gmm_counter counter, uint64_t change)
{
	_Atomic uint64_t *word = &page->lanes[lane][counter];

	if (likely(lane <= PRIVATE_LANES))
		store_relaxed(word, load_relaxed(word) + change);
	else
		atomic_fetch_add_explicit(word, change, memory_order_relaxed);
}

/* Adds @change to a counter. To subtract, pass the negated amount. */
static inline void counter_add(union counter_page *page, enum gmm_counter counter, uint64_t change)
{
	counter_add_in_lane(page, counter_lane(), counter, change);
}

#endif /* CORE_COUNTERS_H */
