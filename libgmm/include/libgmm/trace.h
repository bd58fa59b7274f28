/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_TRACE_H
#define LIBGMM_TRACE_H

#include <libgmm/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * An execution trace in PyTorch's schema, with its storages separated and planned.
 *
 * A trace has no clock. Its *moments* count, from 0, the sides of nodes (inputs or outputs)
 * that reference a storage, in the order in which they happened. A storage is live from its
 * first moment to its last, both included. In a trace that gmm has recorded, one that is
 * never freed lives to the end.
 *
 * PyTorch records no frees, and a program holds a storage for longer than it uses it. A
 * storage is *resident* while the program is assumed to hold it: weights and optimiser
 * state throughout, gradients until they are cleared, inputs until their operator returns.
 *
 * An open trace never changes, and the strings that it returns are valid until it is
 * closed. They are UTF-8, but come from the file, and may hold control characters.
 */
struct gmm_trace;

/**
 * enum gmm_trace_flags - how to open a trace
 * @GMM_TRACE_NO_PLAN: Leave every offset and planned size 0. Planning takes most
 *	of the time once thousands of storages are live together.
 */
enum gmm_trace_flags {
	GMM_TRACE_NO_PLAN = 1 << 0,
};

/**
 * struct gmm_trace_opts - options of gmm_trace_open()
 * @size: sizeof(struct gmm_trace_opts)
 * @flags: enum gmm_trace_flags
 * @reserved: Zero
 */
struct gmm_trace_opts {
	size_t size;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * gmm_trace_open() - read a trace, separate its storages and plan them
 * @path: The file, plain or gzip
 * @opts: Options, or NULL
 * @out: The trace
 *
 * A byte order mark, white space and the order of keys or nodes do not matter. Integers are exact
 * to 64 bits. The damage that PyTorch itself causes is a warning:
 *
 * - The complete nodes of a truncated file are read, from a truncated gzip stream too. Spaces or
 *   NULs may follow them.
 * - A quote, backslash or control character in the name of a record_function() is read literally,
 *   and a byte that is not UTF-8 as "?". The first ten such names are reported, and the rest
 *   counted. One that is a valid JSON string, such as ``C:\temp``, is read as JSON.
 * - Missing or repeated commas are accepted between nodes.
 * - A forked process, such as a DataLoader's worker, repeats the header and its parent's last nodes
 *   in the same file, and then writes colliding ids. Its nodes are left out, since its storages are
 *   in another address space and its last nodes are never written. gmm infers a node's process from
 *   the ids and ``rf_id``, which increase separately in each, and from the order in which nodes
 *   must end, using the DataLoader's and the profiler's annotations. If two processes' counters are
 *   equal just where their writes meet, a few of a worker's nodes can be kept.
 *
 * Anything else is an error with its line, its column in bytes from 1, and its byte from 0 in the
 * decompressed text.
 *
 * The parser holds one node's text at a time. Until the storages are known it keeps each name once,
 * about 200 bytes for each node and tensor, and 750 more for each node to separate processes. The
 * time to plan grows with the number of storages times the number live at once: linearly in a run's
 * steps, but to seconds once tens of thousands are live.
 *
 * Return: 0, -EBADMSG if anything else is wrong with it, or another negative errno.
 */
int gmm_trace_open(const char *path, const struct gmm_trace_opts *opts, struct gmm_trace **out);

/**
 * gmm_trace_close() - release a trace
 * @trace: The trace, or NULL. No other call on it may be in progress.
 */
void gmm_trace_close(struct gmm_trace *trace);

/**
 * gmm_trace_warning() - get a warning about the file or its plan
 * @trace: The trace
 * @index: From 0
 *
 * Return: One line, or NULL past the last.
 */
const char *gmm_trace_warning(const struct gmm_trace *trace, size_t index);

/**
 * struct gmm_traced_figures - totals for one device, or for all
 * @size: sizeof(struct gmm_traced_figures), set by the caller
 * @device: As the file spells it, such as "cuda:0"; NULL for all
 * @ids_in_file: The distinct storage ids
 * @storages: The distinct storages
 * @peak_bytes: The most bytes live at one moment
 * @peak_moment: The first such moment
 * @peak_storages: How many are live then
 * @believed_peak_bytes: The peak if each id is assumed to be one storage
 * @planned_bytes: The size of the device's arena, or the sum of all arenas
 * @resident_peak_bytes: The most bytes resident at one moment
 * @resident_peak_moment: The first such moment
 * @resident_peak_phase: The phase of the storage that completes that peak, or NULL
 * @resident_peak_operator: The operator that allocated that storage, or NULL
 */
struct gmm_traced_figures {
	size_t size;
	const char *device;
	uint64_t ids_in_file;
	uint64_t storages;
	uint64_t peak_bytes;
	uint64_t peak_moment;
	uint64_t peak_storages;
	uint64_t believed_peak_bytes;
	uint64_t planned_bytes;
	uint64_t resident_peak_bytes;
	uint64_t resident_peak_moment;
	const char *resident_peak_phase;
	const char *resident_peak_operator;
};

/* For gmm_trace_figures(): all devices together. */
#define GMM_TRACE_ALL_DEVICES SIZE_MAX

/**
 * gmm_trace_figures() - get the figures of a device
 * @trace: The trace
 * @device: From 0, in the order of first use; or GMM_TRACE_ALL_DEVICES
 * @figures: Receives the result
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_trace_figures(const struct gmm_trace *trace, size_t device,
		      struct gmm_traced_figures *figures);

/**
 * struct gmm_trace_info - a trace as a whole
 * @size: sizeof(struct gmm_trace_info), set by the caller
 * @schema: The version that the file states
 * @nodes: Its complete nodes, without those of forked processes
 * @moments: One more than the last moment
 * @devices: How many devices have storages
 * @unborn: The storages that no operator in the trace allocated: they are older than the
 *	trace, or were allocated outside operators. Their reuse of an id is not detected.
 * @unstrided: The tensors that come without strides, and so are assumed to be dense
 * @recorded: 1 if gmm recorded it, so that ids, sizes and lifetimes are exact; else 0
 * @added_nodes: The missing parents, including the root, that gmm_trace_fix() adds
 */
struct gmm_trace_info {
	size_t size;
	const char *schema;
	uint64_t nodes;
	uint64_t moments;
	uint64_t devices;
	uint64_t unborn;
	uint64_t unstrided;
	uint64_t recorded;
	uint64_t added_nodes;
};

/**
 * gmm_trace_query() - describe a trace
 * @trace: The trace
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_trace_query(const struct gmm_trace *trace, struct gmm_trace_info *info);

/**
 * struct gmm_traced_storage - one storage of a trace
 * @size: sizeof(struct gmm_traced_storage), set by the caller
 * @device: An index for gmm_trace_figures()
 * @id_in_file: Its id there, which others may have too
 * @id: Its own id, which gmm_trace_fix() writes
 * @bytes: The furthest byte that any of its tensors covers; never 0
 * @first: The moment of its first reference
 * @last: The moment of its last reference
 * @offset: Its offset in its device's arena, a multiple of 256
 * @made_by: The name of the outermost operator that allocated it; NULL if none did
 * @first_used_by: The name of the node at @first, or of the next if that is gmm::alloc
 * @last_used_by: The name of the node at @last, or of the one before if that is gmm::free
 * @resident_first: The first moment at which it is resident; at most @first
 * @resident_last: The last; at least @last
 * @phase: The part of a training step that allocated it: "forward", "backward" or
 *	"optimizer". NULL if it is older than the trace, or if gmm recorded the trace.
 */
struct gmm_traced_storage {
	size_t size;
	size_t device;
	uint64_t id_in_file;
	uint64_t id;
	uint64_t bytes;
	uint64_t first;
	uint64_t last;
	uint64_t offset;
	const char *made_by;
	const char *first_used_by;
	const char *last_used_by;
	uint64_t resident_first;
	uint64_t resident_last;
	const char *phase;
};

/**
 * gmm_trace_storage() - describe a storage
 * @trace: The trace
 * @index: From 0, in the order of their first moments
 * @storage: Receives the result
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_trace_storage(const struct gmm_trace *trace, size_t index,
		      struct gmm_traced_storage *storage);

/**
 * gmm_trace_fix() - rewrite a trace's file, with a unique id for each storage
 * @trace: The trace. Its file is read a second time, so it cannot be a pipe.
 * @path: The new file, which is gzipped if this ends in ".gz". It atomically replaces an
 *	existing file, which may be the trace's own.
 *
 * The first storage with an id keeps it, and the others get numbers above every node, tensor and
 * storage id in the file. No other byte changes, except where there is damage: unescaped names are
 * escaped, what forked processes wrote is removed, and a truncated file is closed after its last
 * complete node, without ``finish_ts``.
 *
 * A missing root is added, and for each missing parent a node ``[gmm|unfinished]``, without
 * tensors, below its thread. A node whose parent is 0, as for a CSR or nested tensor, goes below
 * the root.
 *
 * A trace that is still being recorded can be fixed as far as it goes, but not in place. A
 * read-only file is never replaced.
 *
 * Return: 0, -EBADMSG if the trace's file has changed, -EEXIST if a process is
 * recording to @path, or another negative errno.
 */
int gmm_trace_fix(const struct gmm_trace *trace, const char *path);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_TRACE_H */
