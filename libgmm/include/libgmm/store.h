/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_STORE_H
#define LIBGMM_STORE_H

#include <libgmm/checkpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * enum gmm_store_flags - how a store is called
 * @GMM_STORE_OWN_THREAD: Never call it on a thread of the application's. That keeps the signal
 *	handlers of an interpreter from running inside a callback.
 */
enum gmm_store_flags {
	GMM_STORE_OWN_THREAD = 1 << 0,
};

/**
 * struct gmm_store - callbacks that read a checkpoint's files from anywhere
 * @size: sizeof(struct gmm_store)
 * @arg: Passed to each callback. It must be valid until the checkpoint is closed.
 * @open: Opens the file @path. Sets *@file to a handle of the store's choice, and *@bytes to the
 *	file's length. Returns -ENOENT if there is no such file.
 * @read: Reads exactly @size bytes, which are never past that length. It should return -EBADMSG
 *	if the file has changed since it was opened.
 * @close: Releases a handle; may be NULL
 * @describe: Returns the message of the callback that has just failed on this thread; may be NULL
 * @stop: NULL, or a flag that an interpreter sets as it exits. From then on no callback starts,
 *	and reads fail with -ECANCELED.
 * @depth: How many reads or opens one call may have in flight, up to 256; 0 means 1
 * @flags: enum gmm_store_flags
 *
 * @open and @read return 0 or a negative errno, which the call that needed them then returns.
 * Callbacks run on any thread, and concurrently if several calls use the checkpoint. They must
 * not call libgmm.
 */
struct gmm_store {
	size_t size;
	void *arg;
	int (*open)(void *arg, const char *path, void **file, uint64_t *bytes);
	int (*read)(void *arg, void *file, void *buf, size_t size, uint64_t offset);
	void (*close)(void *arg, void *file);
	const char *(*describe)(void *arg);
	const int *stop;
	uint32_t depth;
	uint32_t flags;
};

/**
 * gmm_checkpoint_open_store() - open a checkpoint through callbacks
 * @store: The callbacks, which are copied
 * @path: A file or an index, as the store names it. A shard's path is the index's up to its
 *	last slash, and then the name that the index gives.
 * @out: The checkpoint
 *
 * Small reads are merged and read ahead, so the store sees few and large ones.
 *
 * Return: As gmm_checkpoint_open(), or the error of a callback.
 */
int gmm_checkpoint_open_store(const struct gmm_store *store, const char *path,
			      struct gmm_checkpoint **out);

/**
 * gmm_redact() - make a path or a URL safe to show
 * @path: The path or URL
 * @buf: Receives a URL without its user, password, query and fragment; or any other path as it is
 * @size: The size of @buf, at least 1. A longer result is cut.
 *
 * Return: @buf.
 */
char *gmm_redact(const char *path, char *buf, size_t size);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_STORE_H */
