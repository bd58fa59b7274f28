/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A strict stand-in for libcuda.so.1: driver 13.0, with one sm_90 device of 16 GiB. A test
 * selects it with LD_LIBRARY_PATH and finds the calls below with dlsym(). Setting
 * CUDA_DOUBLE_INIT to a CUresult makes cuInit() return that.
 *
 * Where a driver has a choice, the double makes the one that breaks a careless client:
 *
 * - Work runs at a wait or on the fourth poll, and only that far. Host memory, pinned or
 *   pageable, is read and written then. A host function that nobody waits for runs after a
 *   second or two. A kernel's threads and a graph's unordered nodes run backwards.
 * - Device memory starts as junk, faults on the host, and comes back at the same address.
 * - A registration stays with its pages when its address is remapped. The pin is an
 *   io_uring's, so it shows in VmPin and counts against RLIMIT_MEMLOCK. Where that is refused,
 *   as it is for unwritable memory, @unbound_registrations says so.
 * - A kernel that strays from device memory or misaligns an access, and a graph whose memory
 *   has gone, raise a sticky error at a later call.
 * - Freeing, unregistering or unloading what queued work needs aborts with a message, as do
 *   overlapping copies and arguments that the double does not model.
 *
 * It cannot show speed, races between streams, or the GPU's own code: an image gives only a
 * kernel's name and parameters, and what runs is the same source compiled for the host. It
 * misses a kernel's overrun within 256 bytes, and a host access during a copy or a kernel that
 * uses the same memory. Its lock hides from ThreadSanitizer some races between callers.
 * Its rules come from NVIDIA's headers, documents and users' reports, not from a GPU.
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
 * @leaked: Registrations, allocations and objects so far that were still live at the
 *	context's last release. That destroys them, so the live counts cannot show a leak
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
	uint64_t leaked;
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
