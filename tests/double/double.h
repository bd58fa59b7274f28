/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A strict stand-in for libcuda.so.1. A test selects it with LD_LIBRARY_PATH and
 * finds the calls below with dlsym().
 */
#ifndef CUDA_DOUBLE_H
#define CUDA_DOUBLE_H

#include <stdint.h>

/**
 * struct cuda_double_stats - what the double holds, and what it has been asked to do
 * @registrations: Live host registrations
 * @registered_bytes: The sum of their sizes, as the client gave them
 * @register_calls: Successful registrations so far
 * @allocations: Live device allocations
 * @objects: Live streams, events, modules, graphs and executable graphs
 * @context_refs: References to the primary context
 * @pinned_copies: Copies queued so far whose host side was registered
 * @pageable_copies: Copies queued so far whose host side was not
 * @graph_launches: Graphs launched so far
 * @unbound_registrations: Registrations so far that could not be bound to their
 *	pages, and follow their address instead
 */
struct cuda_double_stats {
	uint64_t registrations;
	uint64_t registered_bytes;
	uint64_t register_calls;
	uint64_t allocations;
	uint64_t objects;
	uint64_t context_refs;
	uint64_t pinned_copies;
	uint64_t pageable_copies;
	uint64_t graph_launches;
	uint64_t unbound_registrations;
};

/**
 * cuda_double_stats() - read the counters
 * @stats: Where to put them
 */
void cuda_double_stats(struct cuda_double_stats *stats);

/**
 * cuda_double_fail() - make one later call fail, with no other effect
 * @name: The entry point's base name, such as "cuMemAlloc"
 * @skip: How many of its calls succeed first
 * @result: The CUresult to return; 0 withdraws an earlier request
 */
void cuda_double_fail(const char *name, unsigned int skip, int result);

#endif /* CUDA_DOUBLE_H */
