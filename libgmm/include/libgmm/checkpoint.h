/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_CHECKPOINT_H
#define LIBGMM_CHECKPOINT_H

#include <libgmm/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An open safetensors file, whose header has been read and checked. */
struct gmm_checkpoint;

/**
 * struct gmm_entry - one tensor of a checkpoint
 * @size: sizeof(struct gmm_entry), set by the caller
 * @name: Its name, as UTF-8 that may hold control characters
 * @shape: Its @ndim sizes
 * @bytes: The length of its data
 * @dtype: enum gmm_dtype
 * @ndim: Its rank, which may exceed GMM_MAX_DIMS
 *
 * The pointers last until the checkpoint is closed.
 */
struct gmm_entry {
	size_t size;
	const char *name;
	const int64_t *shape;
	uint64_t bytes;
	uint32_t dtype;
	uint32_t ndim;
};

/**
 * gmm_checkpoint_open() - open a safetensors file, without reading its tensors
 * @path: The file
 * @out: The checkpoint
 *
 * Return: 0, -EBADMSG if it is truncated, damaged or something else, or another
 * negative errno.
 */
int gmm_checkpoint_open(const char *path, struct gmm_checkpoint **out);

/**
 * gmm_checkpoint_close() - close a checkpoint
 * @checkpoint: The checkpoint, or NULL. No other call on it may be in progress.
 */
void gmm_checkpoint_close(struct gmm_checkpoint *checkpoint);

/**
 * gmm_checkpoint_entry() - describe a tensor
 * @checkpoint: The checkpoint
 * @index: From 0, in the order of the data
 * @entry: Filled in
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_checkpoint_entry(const struct gmm_checkpoint *checkpoint, size_t index,
			 struct gmm_entry *entry);

/**
 * gmm_checkpoint_find() - look a tensor up by name
 * @checkpoint: The checkpoint
 * @name: The name
 * @index: Its index
 *
 * Return: 0 or -ENOENT.
 */
int gmm_checkpoint_find(const struct gmm_checkpoint *checkpoint, const char *name, size_t *index);

/**
 * gmm_checkpoint_metadata() - get one pair of the file's metadata
 * @checkpoint: The checkpoint
 * @index: From 0, in the file's order
 * @key: The key
 * @value: The value, with a NUL after it
 * @length: The value's length, since it may hold NULs of its own; may be NULL
 *
 * The strings last until the checkpoint is closed.
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_checkpoint_metadata(const struct gmm_checkpoint *checkpoint, size_t index, const char **key,
			    const char **value, size_t *length);

/**
 * gmm_checkpoint_read() - read part of a tensor's data into ordinary memory
 * @checkpoint: The checkpoint
 * @index: The tensor
 * @offset: Bytes from the start of its data
 * @buf: Receives them
 * @size: How many; all are read
 *
 * Return: 0 or a negative errno.
 */
int gmm_checkpoint_read(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t offset,
			void *buf, size_t size);

/**
 * struct gmm_load_opts - options of gmm_load()
 * @size: sizeof(struct gmm_load_opts)
 * @place: enum gmm_place; the default is host memory
 * @flags: Zero
 */
struct gmm_load_opts {
	size_t size;
	uint32_t place;
	uint32_t flags;
};

/**
 * gmm_load() - load every tensor of a safetensors file into new storage
 * @gmm: The context
 * @path: The file
 * @opts: Options, or NULL
 * @out: The tensors and their names, in the order of the data
 *
 * Each tensor is dense and has a storage of its own, whose label is its name
 * and whose origin is @path. The data is in place when the call returns. A rank
 * above GMM_MAX_DIMS is brought down by merging the leading dimensions.
 *
 * Return: 0 or a negative errno, and then nothing stays allocated.
 */
int gmm_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *opts,
	     struct gmm_list **out);

/**
 * gmm_unload() - release a list that gmm_load() made
 * @gmm: The context, to free each id that is now in the list, unless it has been
 *	freed already. NULL leaves the storage alone.
 * @list: The list, or NULL
 */
void gmm_unload(struct gmm *gmm, struct gmm_list *list);

/**
 * struct gmm_save_opts - options of gmm_save()
 * @size: sizeof(struct gmm_save_opts)
 * @metadata: Key, value, key, value and so on, then NULL. Keys that start with
 *	"gmm." are the library's.
 */
struct gmm_save_opts {
	size_t size;
	const char *const *metadata;
};

/**
 * gmm_save() - write tensors to a safetensors file
 * @gmm: The context
 * @path: The file. It is replaced whole and durably, or not at all. An existing
 *	file keeps its mode; a symbolic link is replaced, not followed.
 * @tensors: Dense tensors with distinct names, in any place
 * @opts: Options, or NULL
 *
 * Waits first for the queued work that uses the tensors, and refuses while any
 * stream has an error that gmm_stream_sync() has not reported. The same input
 * gives the same bytes.
 *
 * Return: 0 or a negative errno.
 */
int gmm_save(struct gmm *gmm, const char *path, const struct gmm_list *tensors,
	     const struct gmm_save_opts *opts);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_CHECKPOINT_H */
