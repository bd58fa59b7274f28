/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_CHECKPOINT_H
#define LIBGMM_CHECKPOINT_H

#include <libgmm/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An open file of safetensors or torch.save, or the shards of an index, with checked headers. */
struct gmm_checkpoint;

/**
 * enum gmm_entry_flags - properties of a checkpoint's tensor
 * @GMM_ENTRY_CHECKSUMS: Its file has checksums.
 * @GMM_ENTRY_REWRITTEN: Another tool has rewritten its file and kept gmm's metadata. It
 *	loads without verification, and its tied tensors stay tied. Together with
 *	@GMM_ENTRY_CHECKSUMS it marks a file from release 1.0 that may be either rewritten
 *	or damaged, which loads only with GMM_LOAD_NO_VERIFY.
 * @GMM_ENTRY_TIED: It is a view that equals its base tensor.
 * @GMM_ENTRY_COPY: It is tied, and is stored under its own name too, for other readers.
 * @GMM_ENTRY_CRC32: Its data is in a zip member that has a CRC-32. Only
 *	gmm_checkpoint_verify() without parts checks that; loads do not.
 */
enum gmm_entry_flags {
	GMM_ENTRY_CHECKSUMS = 1 << 0,
	GMM_ENTRY_REWRITTEN = 1 << 1,
	GMM_ENTRY_TIED = 1 << 2,
	GMM_ENTRY_COPY = 1 << 3,
	GMM_ENTRY_CRC32 = 1 << 4,
};

/**
 * struct gmm_entry - one tensor of a checkpoint
 * @size: sizeof(struct gmm_entry), set by the caller
 * @name: Its name, as UTF-8 that may hold control characters
 * @shape: Its @ndim sizes
 * @bytes: The length of its data
 * @dtype: enum gmm_dtype
 * @ndim: Its rank, which may exceed GMM_MAX_DIMS
 * @file: The path of the file that holds it
 * @view_of: NULL, or the name of the tensor whose data it shares. In a file of torch.save
 *	that may be an unlisted base: a flat range of a storage, which no one tensor covers.
 *	Its name is like "storage of fc.weight". gmm_checkpoint_find() does not find such a name,
 *	but a part of a load may have it.
 * @flags: enum gmm_entry_flags
 * @reserved: Zero
 * @offset: Of a view that is not tied: elements from the start of @view_of
 * @strides: Of such a view, its @ndim strides in elements; else NULL
 * @file_offset: Where its data, or that of @view_of, starts in the file that stores it. It
 *	means nothing in a distributed checkpoint, whose manifest is the @file of every tensor.
 * @data_index: Its own index, or that of @view_of. An unlisted base has one beyond the
 *	first that gives -ENOENT, which every call that takes an index accepts.
 *
 * The pointers are valid until the checkpoint is closed.
 */
struct gmm_entry {
	size_t size;
	const char *name;
	const int64_t *shape;
	uint64_t bytes;
	uint32_t dtype;
	uint32_t ndim;
	const char *file;
	const char *view_of;
	uint32_t flags;
	uint32_t reserved;
	uint64_t offset;
	const int64_t *strides;
	uint64_t file_offset;
	size_t data_index;
};

/**
 * gmm_checkpoint_open() - open a checkpoint, without reading its tensors
 * @path: A file of safetensors or torch.save; an index of shards; a directory with one of
 *	those; a diffusers pipeline; a distributed checkpoint; a model's directory in the
 *	Hugging Face cache; or a URL
 * @out: The checkpoint
 *
 * In a directory, gmm_checkpoint_locate() says which weights have priority.
 *
 * Every shard's header and length are checked. A tensor that the index omits is included, and if
 * two shards hold a name, the index decides. A shard's name may be a symbolic link, but may not be
 * absolute or contain "..". An open that races with a save is retried, so it never mixes two
 * versions.
 *
 * It accepts what safetensors 0.8.0 accepts, except a NUL in a name or a metadata key, and an
 * integer of 2^63 or more. It also accepts a repeated field or ``__metadata__``, and deep nesting
 * in an unknown field.
 *
 * The checkpoint holds a descriptor for each shard, which counts against RLIMIT_NOFILE. The
 * call waits for any file lease to be broken. It reads data only to see whether tied
 * tensors are still equal in a file that another tool has rewritten.
 *
 * A pickle is read as data, and no code runs. If it has tensors that gmm cannot represent,
 * such as quantised ones, the first key of the metadata is "gmm.unsupported", and its value
 * names them, one on each line. The others can be read, and loaded as parts, but a load of
 * every tensor returns -EOPNOTSUPP.
 *
 * Of a file of torch.save, the call reads a small header in front of each storage. For a cold or
 * remote file, up to 32 of those reads are in flight, and storages under 256 KiB share one.
 *
 * Of a distributed checkpoint, the call checks that each tensor's shards cover it exactly, and that
 * every file is present, has those shards and is from this save. It always verifies the manifest
 * and the items that are not tensors. The tensors count as having checksums only if all files have
 * them.
 *
 * Return: 0; -EBADMSG if it is truncated, damaged, not a checkpoint, or a mix of shards
 * from different saves; -ENOENT if it or a shard is missing; -EINTR if a signal ended the
 * wait for a lease; -EOPNOTSUPP for a compressed, big-endian or TorchScript archive; or
 * another negative errno.
 */
int gmm_checkpoint_open(const char *path, struct gmm_checkpoint **out);

/**
 * gmm_checkpoint_locate() - find the file that gmm_checkpoint_open() would open, or a variant's
 * @path: As for that call
 * @variant: Such as "fp16" for model.fp16.safetensors or model.safetensors.index.fp16.json; or NULL
 * @buf: Receives a path or a URL, for any call that takes a checkpoint's
 * @size: The size of @buf
 *
 * A directory opens as the first of these that it has. Two of one kind are an error, and files
 * named like shards open only through an index.
 *
 * 1. An index that names both model.safetensors and other files.
 * 2. model.safetensors, and then model.safetensors.index.json.
 * 3. Any other index of safetensors files.
 * 4. diffusion_pytorch_model.safetensors or adapter_model.safetensors.
 * 5. The manifest of a distributed checkpoint, whose tensors are then whole.
 * 6. Any other safetensors file, or a variant.
 * 7. The same among .bin, .pt, .pth and .ckpt files, with "pytorch_model" for "model". A trainer's
 *    optimiser, scheduler and arguments do not count.
 * 8. A diffusers pipeline, with tensors named like "unet.conv_in.weight". Each model in
 *    model_index.json must be there. The shared cache takes only single components.
 * 9. In the Hugging Face cache, the main branch or else the only snapshot.
 *
 * Return: 0, -ENOENT if there are no such weights, -EINVAL if there are several, -ENOSPC, or
 * another negative errno.
 */
int gmm_checkpoint_locate(const char *path, const char *variant, char *buf, size_t size);

/**
 * gmm_checkpoint_open_memory() - open a checkpoint's only file, which is in memory
 * @bytes: The file, which must not change until the checkpoint is closed
 * @size: Its length
 * @out: The checkpoint
 *
 * Return: As gmm_checkpoint_open().
 */
int gmm_checkpoint_open_memory(const void *bytes, size_t size, struct gmm_checkpoint **out);

/**
 * gmm_checkpoint_close() - close a checkpoint
 * @checkpoint: The checkpoint, or NULL. No other call on it may be in progress.
 */
void gmm_checkpoint_close(struct gmm_checkpoint *checkpoint);

/**
 * gmm_checkpoint_entry() - describe a tensor
 * @checkpoint: The checkpoint
 * @index: From 0: shard by shard in the order of the data, and then the ties and views
 * @entry: Receives the result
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
 * gmm_checkpoint_metadata() - get one pair of the metadata
 * @checkpoint: The checkpoint
 * @index: From 0, in the file's order. The first shard that has a key provides its value.
 * @key: The key
 * @value: The value, with a NUL after it
 * @length: The value's length, since it may hold NULs of its own; may be NULL
 *
 * The strings are valid until the checkpoint is closed. Keys that start with "gmm."
 * describe only these files: leave them out when copying metadata into a save.
 *
 * In a file of torch.save, the metadata has the values that are not tensors, under their dotted
 * names:
 *
 * - A string is itself. Numbers, bools, None and lists of those are JSON.
 * - A dtype or a class is its name, such as "torch.float16".
 * - An object is ``<argparse.Namespace>``, with a key for each attribute. One made from a single
 *   value, such as a torch.Size or an enum, is that value.
 * - Bytes, a NumPy scalar, a string of over 65,536 bytes and a list of over 1,024 items are only
 *   described, as in ``<bytes>``.
 *
 * There "format" and names that start with "gmm." get an underscore in front. Of two values with
 * one name, the first is kept. Metadata never fails such a file by its depth or amount: it ends
 * after about 130,000 values, with the key "gmm.metadata_cut".
 *
 * Return: 0, or -ENOENT past the last.
 */
int gmm_checkpoint_metadata(const struct gmm_checkpoint *checkpoint, size_t index, const char **key,
			    const char **value, size_t *length);

/**
 * gmm_checkpoint_digest() - tell saves apart without reading their data
 * @checkpoint: The checkpoint
 * @out: A hash of the checksums that all its files store for their data; 0 if they store none
 *
 * Processes that each open a path can compare it, to see whether a save came between them. It is
 * equal for copies of a checkpoint in any process of one release. It is not cryptographic.
 *
 * Return: 0 or a negative errno.
 */
int gmm_checkpoint_digest(const struct gmm_checkpoint *checkpoint, uint64_t *out);

/**
 * gmm_checkpoint_read() - read part of a tensor's data into ordinary memory
 * @checkpoint: The checkpoint
 * @index: The tensor
 * @offset: Bytes from the start of its data, which is row-major
 * @buf: Receives them
 * @size: How many; all are read
 * @flags: GMM_LOAD_NO_VERIFY, or zero
 *
 * Checksums cover 256 KiB each, so parts that start at such a multiple are fastest. A @size
 * of 0 checks only that none of the checkpoint's headers is suspected of damage, and that the
 * tensor's file has not been written to since it was opened.
 *
 * A view that is not dense is gathered from a buffer, which may be as large as the view's
 * base. That is kept for the next call until the view's end has been read, so read such
 * views one after another, and each in order.
 *
 * From a URL, it reads ahead by up to 16 MiB.
 *
 * Return: 0 or a negative errno.
 */
int gmm_checkpoint_read(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t offset,
			void *buf, size_t size, uint32_t flags);

/**
 * gmm_checkpoint_read_file() - read bytes of a checkpoint's only file, wherever that is
 * @checkpoint: The checkpoint
 * @offset: Bytes from the start of the file
 * @buf: Receives them
 * @size: How many; all are read
 * @length: Receives the file's length; may be NULL
 *
 * This is for what the entries leave out, such as the pickle of a file of torch.save. No
 * checksum is verified.
 *
 * Return: 0; -EINVAL if there are several files, or the bytes are not all in the file;
 * -EBADMSG if it has changed; or another negative errno.
 */
int gmm_checkpoint_read_file(const struct gmm_checkpoint *checkpoint, uint64_t offset, void *buf,
			     size_t size, uint64_t *length);

/**
 * typedef gmm_progress_fn - receives the progress of a long call
 * @arg: The caller's argument
 * @done: Bytes of the file so far. It never decreases, and ends at @total.
 * @total: The total number of bytes
 *
 * It may be called from any thread, but never concurrently, and must not call libgmm.
 *
 * Return: 0 to continue. Anything else makes the call fail with -ECANCELED.
 */
typedef int (*gmm_progress_fn)(void *arg, uint64_t done, uint64_t total);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_CHECKPOINT_H */
