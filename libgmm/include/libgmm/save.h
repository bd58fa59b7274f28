/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_SAVE_H
#define LIBGMM_SAVE_H

#include <libgmm/checkpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct gmm_stream;

/* A checkpoint that is being written tensor by tensor. One thread at a time may use it. */
struct gmm_writer;

/* A save that runs in the background. */
struct gmm_saving;

/**
 * enum gmm_save_flags - how to save
 * @GMM_SAVE_NO_CHECKSUMS: Write no checksums.
 * @GMM_SAVE_NO_SYNC: Do not call fsync(). The save is still atomic if the process is
 *	killed, but not if the machine fails.
 * @GMM_SAVE_KEEP_VIEWS: Store a tensor that is inside a dense one of its dtype as a view of that.
 *	Only gmm reads such views. Implies @GMM_SAVE_TIES_ONCE.
 * @GMM_SAVE_TIES_ONCE: Store tied tensors only under the name that comes first in the list.
 *	Other readers see only that name.
 */
enum gmm_save_flags {
	GMM_SAVE_NO_CHECKSUMS = 1 << 0,
	GMM_SAVE_NO_SYNC = 1 << 1,
	GMM_SAVE_KEEP_VIEWS = 1 << 2,
	GMM_SAVE_TIES_ONCE = 1 << 3,
};

/**
 * enum gmm_save_caveats - guarantees that a successful save could not give
 * @GMM_SAVED_NOT_ATOMIC: The mount does not support rename, so the files were written under
 *	their final names, and killing the process would have left one incomplete. On such a
 *	mount no checkpoint is replaced: that fails with -EEXIST.
 * @GMM_SAVED_BLOCKING: gmm_save_async() had no room for a snapshot, and so it
 *	saved before it returned.
 */
enum gmm_save_caveats {
	GMM_SAVED_NOT_ATOMIC = 1 << 0,
	GMM_SAVED_BLOCKING = 1 << 1,
};

/**
 * struct gmm_save_opts - options of the calls that save
 * @size: sizeof(struct gmm_save_opts)
 * @metadata: Key, value, key, value and so on, then NULL. Keys that start with "gmm." are
 *	reserved.
 * @flags: enum gmm_save_flags
 * @reserved: Zero
 * @shard_size: The most bytes of tensors in one file, though no tensor is split; 0 for no limit.
 *	Shards are filled in the order of the names. With it the path is a directory, which is
 *	created if needed.
 * @snapshot_bytes: The limit on memory for the snapshots of all the context's asynchronous
 *	saves; 0 for a quarter of the process's limit
 * @progress: May be NULL. It counts bytes of tensors.
 * @progress_arg: Passed to it
 * @caveats: If set, receives enum gmm_save_caveats from the call that reports
 *	success: gmm_save(), gmm_writer_commit() or gmm_saving_wait()
 * @index_extras: NULL, or a JSON object whose members the index of shards gets too. Those
 *	of its "metadata" are merged with the library's, which take precedence.
 */
struct gmm_save_opts {
	size_t size;
	const char *const *metadata;
	uint32_t flags;
	uint32_t reserved;
	uint64_t shard_size;
	uint64_t snapshot_bytes;
	gmm_progress_fn progress;
	void *progress_arg;
	uint32_t *caveats;
	const char *index_extras;
};

/**
 * gmm_save() - write tensors to a checkpoint
 * @gmm: The context
 * @path: A file; or a directory, which gets model.safetensors or else shards and their index. It is
 *	replaced atomically and durably. A path that ends in a slash is a directory, which is
 *	created if needed, but not its parents.
 * @tensors: Tensors with distinct names, in any place and with any strides. On a GPU, one that is
 *	not dense must be aligned to its elements.
 * @opts: Options, or NULL
 *
 * Tensors of one dtype and layout at the same address are *tied*, even under different ids. They
 * are stored under each name, for other readers, and gmm loads them into one storage. Any other
 * view is written dense.
 *
 * A new file follows the umask. A replacement keeps the old mode, and the owner and group if the
 * process may set those. A symbolic link is replaced, not followed, so a Hugging Face snapshot's
 * blobs are not modified.
 *
 * Waits first for the queued work that uses the tensors, and for asynchronous saves to
 * @path. It fails while any stream has an error that gmm_stream_sync() has not reported.
 * The same input produces the same bytes.
 *
 * Besides the header, a save needs 2 MiB for each of at most 8 threads. From a GPU it needs 8 MiB
 * of the host pool for each instead, and as much on the GPU if a tensor is not dense.
 *
 * A durable save writes to the disk while it hashes. On ext4 and XFS, a blocking one writes shards
 * of 128 MiB or more with direct I/O, so they are not cached afterwards. From the host it then
 * needs 4 MiB for each of 12 threads.
 *
 * Before it writes, a save removes dead saves' ``.gmm-*.tmp`` files. A save to a model's directory
 * also removes the shards in their journals, ``.gmm-*.commit``, unless the index names them or they
 * have changed. In a directory of many hundreds of files, a process looks on its first save and
 * then only occasionally.
 *
 * Return: 0; -EEXIST if another save keeps the directory locked for 30 seconds, or if its index
 * names both model.safetensors and other files, which cannot be replaced atomically; the error of
 * an asynchronous save that nobody has waited for; or another negative errno.
 */
int gmm_save(struct gmm *gmm, const char *path, const struct gmm_list *tensors,
	     const struct gmm_save_opts *opts);

/**
 * gmm_save_memory() - write tensors to a safetensors file in memory
 * @gmm: The context
 * @tensors: As for gmm_save()
 * @opts: Options without a shard size, or NULL
 * @buf: Receives the file; NULL to get only its length
 * @size: The size of @buf. Receives the file's length, also with -ENOSPC.
 *
 * Return: 0, -ENOSPC if @buf is too small, or another negative errno.
 */
int gmm_save_memory(struct gmm *gmm, const struct gmm_list *tensors,
		    const struct gmm_save_opts *opts, void *buf, size_t *size);

/**
 * gmm_save_async() - take a snapshot of tensors, and save that in the background
 * @stream: The snapshot is taken after the work queued on this stream so far
 * @path: As for gmm_save()
 * @tensors: As for gmm_save()
 * @opts: Options, or NULL. Its @progress_arg and @caveats must stay valid until gmm_saving_wait().
 * @out: The handle, to be passed to gmm_saving_wait() once
 *
 * When it returns the snapshot is complete, and the tensors may be changed or freed. Errors in the
 * tensors are returned here, and those in writing by the handle. A context's asynchronous saves run
 * one at a time, in the order of the calls.
 *
 * gmm_close() waits for them, and releases the remaining handles. exit() waits too, and no longer
 * calls their progress callbacks. It gives up after a minute without progress, after a second if a
 * callback does not return, and at another thread's save without a snapshot. Both print to standard
 * error each failure that has not been returned. A save from a later exit handler blocks.
 *
 * The snapshot is in the host pool. If that has no room, or snapshot_bytes would be exceeded, the
 * call saves before it returns, and reports GMM_SAVED_BLOCKING. A finished snapshot's memory goes
 * back to the system. But pinning is slow, so with a GPU the latest one's is kept for the next,
 * until the pool is trimmed.
 *
 * If a save has failed, other than by being cancelled, and no thread is in gmm_saving_wait() for
 * it, the context's next save to a path or writer fails with its error, once, and writes nothing.
 *
 * Return: 0 or a negative errno.
 */
int gmm_save_async(struct gmm_stream *stream, const char *path, const struct gmm_list *tensors,
		   const struct gmm_save_opts *opts, struct gmm_saving **out);

/**
 * gmm_saving_poll() - ask whether gmm_saving_wait() would return at once
 * @saving: The handle
 *
 * Return: 0 if so, -EAGAIN if not yet, or -ECHILD in a forked child.
 */
int gmm_saving_poll(struct gmm_saving *saving);

/**
 * gmm_saving_wait() - wait for an asynchronous save, and release its handle
 * @saving: The handle
 *
 * Return: The save's result and message, as from gmm_save(); or -ECHILD in a forked child.
 */
int gmm_saving_wait(struct gmm_saving *saving);

/**
 * struct gmm_writer_entry - a tensor that a writer is to store
 * @name: Its name
 * @dtype: enum gmm_dtype
 * @ndim: Its rank, which may exceed GMM_MAX_DIMS unless it is a view
 * @shape: Its @ndim sizes
 * @view_of: NULL, or the name of an entry with data and the same dtype. This one is
 *	then a view of that, and takes no data. A tie is stored as the flags say.
 * @offset: Of a view: elements from the start of that entry
 * @strides: Of a view: @ndim strides, or NULL if it is dense, as a tie is
 */
struct gmm_writer_entry {
	const char *name;
	uint32_t dtype;
	uint32_t ndim;
	const int64_t *shape;
	const char *view_of;
	uint64_t offset;
	const int64_t *strides;
};

/**
 * gmm_writer_create() - begin a checkpoint whose data is written later
 * @gmm: The context
 * @path: As for gmm_save(). Nothing there changes before gmm_writer_commit().
 * @entries: Every tensor; all that they point to is copied
 * @count: How many
 * @opts: Options, or NULL
 * @out: The writer
 *
 * The entries can be written in any order, each in one piece or in consecutive pieces, with no
 * other entry's in between. Each shard that is partly written holds a descriptor. The files are
 * those that gmm_save() would write.
 *
 * Return: 0 or a negative errno.
 */
int gmm_writer_create(struct gmm *gmm, const char *path, const struct gmm_writer_entry *entries,
		      size_t count, const struct gmm_save_opts *opts, struct gmm_writer **out);

/**
 * gmm_writer_write() - write an entry's next bytes
 * @writer: The writer
 * @index: The entry
 * @bytes: Row-major data in ordinary memory, free for reuse when the call returns
 * @size: Any length, though multiples of 256 KiB are fastest
 *
 * Return: 0 or a negative errno. After a failure the writer can only be aborted, and its commit
 * fails too.
 */
int gmm_writer_write(struct gmm_writer *writer, size_t index, const void *bytes, size_t size);

/**
 * gmm_writer_write_tensor() - write an entry's next elements
 * @writer: The writer
 * @index: The entry
 * @tensor: Of the entry's dtype, in any place and with any shape and strides. Its
 *	elements are taken in row-major order, once the work queued on it is done.
 *
 * Return: As gmm_writer_write().
 */
int gmm_writer_write_tensor(struct gmm_writer *writer, size_t index,
			    const struct gmm_tensor *tensor);

/**
 * gmm_writer_commit() - put the checkpoint in place, and release the writer
 * @writer: The writer, which is released on failure too
 *
 * Return: 0, -EINVAL if an entry lacks data, or another negative errno.
 */
int gmm_writer_commit(struct gmm_writer *writer);

/**
 * gmm_writer_abort() - remove what a writer has written, and release it
 * @writer: The writer, or NULL. gmm_close() aborts any that remain.
 */
void gmm_writer_abort(struct gmm_writer *writer);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_SAVE_H */
