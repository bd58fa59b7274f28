/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_LOAD_H
#define LIBGMM_LOAD_H

#include <libgmm/checkpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * enum gmm_load_flags - how to load
 * @GMM_LOAD_NO_VERIFY: Ignore the checksums.
 * @GMM_LOAD_VERIFY_FIRST: Read and verify all requested data, and check that it fits its
 *	dtype, before anything is written, at the cost of reading it twice. That is the
 *	default when loading into tensors.
 * @GMM_LOAD_BUFFERED: Always read cold data through the page cache, so that it is warm next
 *	time. By default that is done if the checkpoint fits in the available memory.
 * @GMM_LOAD_CONVERT: When loading into tensors, cast to each one's dtype.
 * @GMM_LOAD_SATURATE: A value that is too large for the dtype that it is cast to is clamped
 *	to that dtype's largest finite value, with its sign, instead of failing with
 *	-ERANGE. An infinity counts as too large only for F8_E4M3, which has none.
 * @GMM_LOAD_DIRECT: Read cold data with direct I/O, and leave the page cache as it is.
 * @GMM_LOAD_MAP: Map the file instead of copying it; see gmm_checkpoint_load().
 * @GMM_LOAD_ONE_PASS: When loading into tensors, verify while writing instead of first.
 *
 * The available memory is the lower of MemAvailable and what the process's cgroups can still take
 * or reclaim. All shards must fit, and so must their copy in host memory that is not yet resident.
 * The first cold load from an open checkpoint decides for the later ones. Without GMM_LOAD_DIRECT,
 * a load of less than 1 MiB is always buffered.
 *
 * Direct reads use io_uring, or a thread each where the kernel refuses that. They go straight to a
 * host tensor whose address and file offset are equal modulo 4 KiB. They are buffered if the file
 * system refuses direct I/O.
 *
 * Four cold reads of 4 MiB are in flight for each thread, but from 16 to 128 in all. A FUSE mount
 * is read in order, one buffered read at a time and across gaps of up to 8 MiB, since an object
 * store's mount starts a request at every seek. This excludes virtiofs, fuse-overlayfs and mounts
 * of block devices.
 *
 * From a URL, a load keeps up to 32 range requests of 2 to 8 MiB in flight, on reused connections,
 * and neighbouring small tensors share one.
 */
enum gmm_load_flags {
	GMM_LOAD_NO_VERIFY = 1 << 0,
	GMM_LOAD_VERIFY_FIRST = 1 << 1,
	GMM_LOAD_BUFFERED = 1 << 2,
	GMM_LOAD_CONVERT = 1 << 3,
	GMM_LOAD_SATURATE = 1 << 4,
	GMM_LOAD_DIRECT = 1 << 5,
	GMM_LOAD_MAP = 1 << 6,
	GMM_LOAD_ONE_PASS = 1 << 7,
};

/**
 * enum gmm_exemption - why the dtype of struct gmm_load_opts does not apply to a tensor
 * @GMM_EXEMPT_NONE: It does apply.
 * @GMM_EXEMPT_DTYPE: The tensor is not floating, or has a dtype without casts.
 * @GMM_EXEMPT_QUANTIZED: It is a quantised weight, or a scale, zero point or table
 *	that decodes one.
 * @GMM_EXEMPT_STATE: It is an optimiser's state, or a part of a training state other
 *	than the model's weights.
 */
enum gmm_exemption {
	GMM_EXEMPT_NONE,
	GMM_EXEMPT_DTYPE,
	GMM_EXEMPT_QUANTIZED,
	GMM_EXEMPT_STATE,
};

/**
 * struct gmm_part - a tensor of a checkpoint, or a slice of one
 * @name: The tensor
 * @sliced: 1 if the following fields apply, else 0
 * @dim: The dimension to slice, from 0
 * @start: The first index along it
 * @stop: One past the last index
 *
 * A slice that is verified reads each chunk of 256 KiB that it touches, which for an inner
 * dimension is usually all of them. Any other reads its own bytes, and gaps of up to 16 KiB, or
 * 64 KiB if the data is cold.
 */
struct gmm_part {
	const char *name;
	uint32_t sliced;
	uint32_t dim;
	int64_t start;
	int64_t stop;
};

/**
 * struct gmm_load_opts - options of the calls that load
 * @size: sizeof(struct gmm_load_opts)
 * @place: enum gmm_place, for new storage; the default is host memory
 * @flags: enum gmm_load_flags
 * @dtype: For new storage, what to cast the floating tensors to, or 0 for no cast. Those
 *	that enum gmm_exemption describes are not cast.
 * @reserved: Zero
 * @parts: What to load, in this order; NULL for everything
 * @nr_parts: How many
 * @progress: May be NULL
 * @progress_arg: Passed to it
 * @arena: The arena for new device storage; NULL for the pool
 * @dtypes: For new storage, NULL or one dtype for each of @parts. One that is not 0 replaces
 *	@dtype for its part, which is then cast even if it is exempt.
 */
struct gmm_load_opts {
	size_t size;
	uint32_t place;
	uint32_t flags;
	uint32_t dtype;
	uint32_t reserved;
	const struct gmm_part *parts;
	size_t nr_parts;
	gmm_progress_fn progress;
	void *progress_arg;
	struct gmm_arena *arena;
	const uint32_t *dtypes;
};

/**
 * gmm_checkpoint_load() - load tensors into new storage
 * @gmm: The context
 * @checkpoint: The checkpoint
 * @opts: Options, or NULL
 * @out: The tensors and their names. gmm_list_release() frees each id that is still in the
 *	list, unless it is stale already. To keep a storage, set its ids there to 0.
 *
 * Each tensor is dense and has a storage of its own, whose label is its name and whose
 * origin is its file; but those that gmm saved as tied or as views share a storage again.
 * The data is in place when the call returns. A rank above GMM_MAX_DIMS is reduced by
 * merging the leading dimensions.
 *
 * With GMM_LOAD_MAP, host storage is a copy-on-write mapping of the file, whose pages all
 * processes share. It is verified like a copy, and outlives the checkpoint. A slice is then
 * a strided view, and the slices of one tensor share a storage. A tensor is still copied if
 * it is cast, empty or not aligned to its elements in the file, or if the file is in memory.
 * Each check of a mapped id compares the file's size and mtime, and the id is stale once
 * they have changed. Until then a write to the file shows in the tensors, and touching one
 * past the end of a truncated file raises SIGBUS. So can the load itself, if the file is
 * truncated while it is being verified. Replacing the file by a rename, as gmm's saves do,
 * changes nothing.
 *
 * A load to the host stages up to 0.5 MiB for each thread, or when cold 4 MiB for each read in
 * flight. A load to a GPU takes 4 MiB of the host pool for each thread and each read: twice that
 * with a cast or a slice, and less if the pool is short. If 16 or more of its tensors are under
 * 256 KiB, neighbours share one copy that a kernel scatters, if the device pool can lend 4 or
 * 8 MiB.
 *
 * Return: 0 or a negative errno, and then nothing stays allocated. A checksum that does not
 * match returns -EBADMSG, and a value that overflows its cast -ERANGE.
 */
int gmm_checkpoint_load(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			const struct gmm_load_opts *opts, struct gmm_list **out);

/**
 * gmm_load() - gmm_checkpoint_open(), gmm_checkpoint_load() and gmm_checkpoint_close()
 * @gmm: The context
 * @path: As for gmm_checkpoint_open()
 * @opts: Options, or NULL
 * @out: As for gmm_checkpoint_load()
 *
 * Return: 0 or a negative errno.
 */
int gmm_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *opts,
	     struct gmm_list **out);

/**
 * gmm_checkpoint_load_into() - load into existing tensors
 * @gmm: The context
 * @checkpoint: The checkpoint, which may hold other tensors too
 * @tensors: Named dense tensors, in any place. Those that share memory must be
 *	tied or views in the checkpoint in the same way, and may then be strided.
 * @opts: Options, or NULL. Its parts, if any, are one for each tensor.
 *
 * Ids and addresses do not change, so graphs need no rebinding; versions are incremented.
 * The call waits for the work that is queued on the tensors, and no more may be queued
 * until it returns.
 *
 * For a view in a file of torch.save, the destination needs the file's strides, without gaps.
 * Python's load_into() takes any.
 *
 * Return: 0 or a negative errno. A wrong name, shape or dtype, or a file that has changed since it
 * was opened, is found before the first write, and without GMM_LOAD_ONE_PASS so are damage and
 * overflow. The message of a later failure or cancellation says that the tensors are partly
 * overwritten.
 */
int gmm_checkpoint_load_into(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			     const struct gmm_list *tensors, const struct gmm_load_opts *opts);

/**
 * gmm_checkpoint_verify() - read a checkpoint's data, and verify any checksums
 * @gmm: The context, for its threads
 * @checkpoint: The checkpoint
 * @opts: Options, or NULL. With a dtype, the values that a load would cast must fit
 *	it; with GMM_LOAD_CONVERT too, so must those of exempt tensors.
 *
 * Without parts it also checks the CRC-32s in a zip archive of torch.save.
 *
 * Return: 0, -EBADMSG or -ERANGE with the tensor's name in the message, or another
 * negative errno.
 */
int gmm_checkpoint_verify(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			  const struct gmm_load_opts *opts);

/**
 * gmm_checkpoint_exemption() - tell whether a load with a dtype casts a tensor
 * @checkpoint: The checkpoint
 * @index: The tensor. A tie or a view gets the result of the tensor that holds its data.
 * @exemption: Receives enum gmm_exemption
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_checkpoint_exemption(const struct gmm_checkpoint *checkpoint, size_t index,
			     uint32_t *exemption);

/**
 * gmm_checkpoint_read_cast() - read elements of a tensor into ordinary memory, in a dtype
 * @checkpoint: The checkpoint
 * @index: The tensor, which is cast even if it is exempt
 * @first: The first element, counted row-major
 * @buf: Receives them, and is aligned to an element of @dtype
 * @count: How many
 * @dtype: enum gmm_dtype
 * @flags: GMM_LOAD_NO_VERIFY and GMM_LOAD_SATURATE, or zero
 *
 * Return: 0, -ERANGE if a value overflows @dtype, or another negative errno.
 */
int gmm_checkpoint_read_cast(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t first,
			     void *buf, size_t count, uint32_t dtype, uint32_t flags);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_LOAD_H */
