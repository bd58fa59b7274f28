/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Behaviours in which a real driver may go either way, as far as is known. Naming a switch in
 * CUDA_DOUBLE selects the behaviour described here; without it, the double does the opposite. A
 * client should be correct under both. The default is the choice that breaks more clients, except
 * for no_fixed_address, nodes_one_mapping, no_reexport and update_refused: unless those are named,
 * a free address can be reserved, work of every kind may span mappings, an import can be exported,
 * and a valid update succeeds.
 *
 * A row is X(name, section of the driver's fact sheet, what the switch changes).
 */
#ifndef CUDA_DOUBLE_SWITCHES_H
#define CUDA_DOUBLE_SWITCHES_H

/* clang-format off */
#define CUDA_DOUBLE_SWITCHES(X) \
	X(early_queries, "1", "the driver's version and error names are available before cuInit") \
	X(reset_moves_context, "2", "a primary context has a new handle after a reset") \
	X(shared_pages, "3", "registrations may share a page if they share no byte") \
	X(hole_os_error, "3", "registering a hole returns OPERATING_SYSTEM, not INVALID_VALUE") \
	X(pin_files, "3", "a writable shared mapping of a disk file can be registered") \
	X(copy_spans_registrations, "3", "a copy may cross from one registration into the next") \
	X(register_waits, "3", "registering and unregistering wait for all queued work") \
	X(registration_follows, "3", "a registration follows its address to new pages") \
	X(host_pointer, "3", "a kernel reaches registered memory at its host address") \
	X(host_alloc_zeroed, "4", "memory from cuMemHostAlloc starts as zeros") \
	X(pageable_waits, "5", "an asynchronous copy of pageable memory waits for its stream") \
	X(free_waits, "6", "freeing, unmapping and setting access wait for all queued work") \
	X(remap_new_id, "6", "a new mapping at an old address has a new buffer id") \
	X(host_buffer_id, "6", "registered host memory has a buffer id") \
	X(plural_attributes, "6", "cuPointerGetAttributes takes attributes that its manual omits") \
	X(wide_booleans, "6", "a pointer's boolean attributes fill four bytes, not one") \
	X(no_fixed_address, "7", "a reservation is never at the address asked for, even if free") \
	X(nodes_follow_remap, "7", "a copy or memset node still works after a remap") \
	X(nodes_one_mapping, "7", "a copy or memset node that spans mappings is refused") \
	X(export_outlives, "7", "an export can be imported after its exporter has died") \
	X(no_reexport, "7", "imported memory cannot be exported again") \
	X(few_unsafe_calls, "9", "only the calls known to be unsafe disturb a capture") \
	X(nodes_resolve_kernels, "10", "a node that was given a CUkernel returns its function") \
	X(edge_data_each, "10", "each edge of a cuGraphAddDependencies has its data, not the first's") \
	X(update_refused, "11", "every cuGraphExecUpdate returns GRAPH_EXEC_UPDATE_FAILURE") \
	X(host_alloc_inherited, "13", "a forked child shares memory from cuMemHostAlloc")
/* clang-format on */

#endif /* CUDA_DOUBLE_SWITCHES_H */
