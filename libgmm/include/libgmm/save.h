/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_SAVE_H
#define LIBGMM_SAVE_H

#include <libgmm/checkpoint.h>

#ifdef __cplusplus
extern "C" {
#endif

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

#endif /* LIBGMM_SAVE_H */
