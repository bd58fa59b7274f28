/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A strict stand-in for libcuda.so.1. A test selects it with LD_LIBRARY_PATH and finds the calls
 * below with dlsym(). Setting CUDA_DOUBLE_INIT to a CUresult makes cuInit() return that.
 *
 * CUDA_DOUBLE, which is read at the first driver call, is a comma-separated list of the names
 * in switches.h and of these settings. Anything else aborts.
 *
 *   devices=N     how many sm_90 devices there are (1)
 *   driver=N      the driver's version, from 12000 (13000)
 *   memory=MiB    each device's memory (16384)
 *   granule=MiB   the granularity of virtual memory (2)
 *   numa=N        the host NUMA node of every device (-1)
 *   model=NAME    the devices' name ("CUDA test double")
 *   peer_access   each device can access the memory of the others
 *   interleave    the branches of a graph run alternately, node by node
 *   empty_kernels a kernel that has no emulation does nothing, instead of aborting
 *   no_vmm, no_register, no_read_only
 *                 the devices lack virtual memory, registration, or read-only registration
 *
 * Where a driver has a choice, the double makes the one that breaks a careless client:
 *
 * - Work runs only at a wait or on the fourth poll, and only up to the point waited for. Host
 *   memory, pinned or pageable, is read and written then. A host function that is never waited for
 *   runs after a second or two. A kernel's threads and a graph's unordered nodes run in reverse.
 * - New device memory is filled with junk and faults on the host. A freed address is reused at
 *   once.
 * - A reservation whose address is taken, or within a page of something else, is made elsewhere. A
 *   remap keeps the old buffer id, though not the block id, and breaks the copy and memset nodes
 *   that were made before it.
 * - A reset leaves the context destroyed until it is retained again; it then has its old handle and
 *   a new id. Virtual memory belongs to no context, and survives.
 * - A kernel or a memset cannot access another device's memory, and a launch or an event record
 *   rejects that device's streams. Copies and waits for events do cross devices.
 * - Before cuInit(), only cuGetProcAddress() works. cuPointerGetAttributes() refuses
 *   MEMORY_BLOCK_ID and MAPPING_*, which its manual omits.
 * - After the exit handler that cuInit() installs, calls return DEINITIALIZED.
 * - A registration keeps its old pages when its address is remapped. They are pinned through
 *   io_uring, so they show in VmPin and count against RLIMIT_MEMLOCK. If the pin is refused, as it
 *   is for unwritable memory, @unbound_registrations is incremented.
 * - A kernel that accesses other than device memory or misaligns an access, and a graph whose
 *   memory has been freed, raise a sticky error at a later call.
 * - cuGraphGetNodes() shuffles. cuGraphExecUpdate() pairs nodes, and each node's dependencies, in
 *   the order they were added in. It refuses a change of a node's type, a kernel's context, a
 *   memset's width or element size, or an operand's device, memory type or pinned state.
 * - cuGraphAddDependencies() gives every edge of a call the first one's data, as drivers 580 to 610
 *   are reported to.
 * - A kernel node returns its parameters as they were set: "kernelParams" or "extra", and a
 *   function, a CUkernel in "func", or only "kern". A cuFunc*() call refuses a CUkernel, and the
 *   reverse. Padding between arguments is junk, and an unset cluster's zeros cannot be set.
 * - Function attributes are reset by each load, and limit shared memory and clusters.
 * - Freeing, unmapping, unregistering or unloading what queued work needs aborts with a message, as
 *   do overlapping copies and arguments that the double does not model.
 *
 * It cannot show speed, races between streams, or the GPU's own code: an image supplies only a
 * kernel's name and parameters, and the kernel is emulated by its source compiled for the host. So
 * it rejects PTX and LZ4-compressed images; plain.h says how to write a kernel for a test. A
 * programmatic edge runs as a plain one, and allocation nodes can be made but not run. It misses a
 * kernel's overrun within 256 bytes, and a host access during a copy or a kernel that uses the same
 * memory. Its lock hides from ThreadSanitizer some races between callers. Its rules come from
 * NVIDIA's headers, documents and users' reports, not from a GPU.
 */
#ifndef CUDA_DOUBLE_H
#define CUDA_DOUBLE_H

#include <stdint.h>

/**
 * struct cuda_double_stats - the double's live objects and call counts
 * @registrations: Live host registrations
 * @registered_bytes: The sum of their sizes, as the client passed them
 * @register_calls: Successful registrations so far
 * @allocations: Live allocations from cuMemAlloc()
 * @objects: Live streams, events, modules, graphs and executable graphs
 * @context_refs: References to the primary contexts
 * @pinned_copies: Copies queued so far whose host side was registered
 * @pageable_copies: Copies queued so far whose host side was not
 * @graph_launches: Graphs launched so far
 * @unbound_registrations: Registrations so far that could not be bound to their
 *	pages, and follow their address instead
 * @leaked: Objects so far that were still live at their context's last release: registrations,
 *	allocations and objects, and mappings, reservations and handles when no context is left.
 *	The release destroys them, so the live counts cannot show a leak
 * @mappings: Live mappings from cuMemMap()
 * @reservations: Live address reservations
 * @handles: Unreleased references to memory from cuMemCreate()
 * @device_bytes: Memory in use on all devices, by cuMemAlloc() and by cuMemCreate()
 * @host_allocations: Live allocations from cuMemHostAlloc()
 * @calls: Driver calls so far, of any name and with any result
 * @kernel_launches: Kernels that have run so far, from a stream or as a graph's nodes
 * @instantiations: Executable graphs made so far
 * @exec_updates: Successful calls of cuGraphExecUpdate() so far
 * @peer_copies: Calls of cuMemcpyPeerAsync() so far that could use peer access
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
	uint64_t mappings;
	uint64_t reservations;
	uint64_t handles;
	uint64_t device_bytes;
	uint64_t host_allocations;
	uint64_t calls;
	uint64_t kernel_launches;
	uint64_t instantiations;
	uint64_t exec_updates;
	uint64_t peer_copies;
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
 * @result: The CUresult to return; 0 cancels an earlier request
 */
void cuda_double_fail(const char *name, unsigned int skip, int result);

/**
 * cuda_double_fail_nth() - make a later call of any name fail once, with no other effect
 * @n: Which call from now, on any thread; 1 is the next, and 0 cancels an earlier request
 * @result: The CUresult to return. It is returned once, even if it is a sticky error
 *
 * Every entry point counts, cuGetProcAddress() and cuGetErrorName() included.
 */
void cuda_double_fail_nth(unsigned int n, int result);

/**
 * cuda_double_failed() - name the call that the last cuda_double_fail_nth() made fail
 *
 * Return: The entry point's base name, or NULL if no call has failed yet.
 */
const char *cuda_double_failed(void);

#endif /* CUDA_DOUBLE_H */
