/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_LOADER_H
#define LIBGMM_LOADER_H

#include <libgmm/load.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A streaming load: a thread loads tensors in batches, ahead of the caller who takes them. */
struct gmm_loader;

/**
 * struct gmm_loader_opts - options of gmm_loader_open()
 * @size: sizeof(struct gmm_loader_opts)
 * @budget: The most bytes of tensors that are loaded and not yet taken; 0 for 256 MiB. A
 *	larger tensor is loaded alone, once the caller is waiting for it.
 */
struct gmm_loader_opts {
	size_t size;
	uint64_t budget;
};

/**
 * gmm_loader_open() - start a streaming load
 * @gmm: The context
 * @checkpoint: The checkpoint, which must stay open until the loader is closed
 * @load: As for gmm_checkpoint_load(), without a progress callback; or NULL. It is copied,
 *	with its parts and dtypes.
 * @opts: Options, or NULL
 * @out: The loader
 *
 * Parts are loaded in the order given. Without parts, all tensors are loaded in the order of
 * their data, each followed by its ties and views. Consecutive parts with the same data are
 * in the same batch, so they share a storage.
 *
 * A host context with fewer than four threads has no core to spare for reading ahead. There, data
 * that is in the page cache is loaded by gmm_loader_next() itself, whatever its timeout.
 *
 * Return: 0 or a negative errno. A wrong name, slice or dtype is reported here.
 */
int gmm_loader_open(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
		    const struct gmm_load_opts *load, const struct gmm_loader_opts *opts,
		    struct gmm_loader **out);

/**
 * gmm_loader_next() - take the next batch of tensors
 * @loader: The loader, which one thread at a time may use
 * @timeout_ms: How long to wait for the batch; negative for no limit
 * @out: The batch, as from gmm_checkpoint_load(); NULL after the last. It is verified and
 *	belongs to the caller: the loader never reuses its storage, and it outlives the loader.
 *
 * Return: 0; -EAGAIN if the batch is not ready in time; or the negative errno of loading it,
 * which every later call returns too.
 */
int gmm_loader_next(struct gmm_loader *loader, int timeout_ms, struct gmm_list **out);

/**
 * gmm_loader_close() - stop a streaming load, and free the batches that were not taken
 * @loader: The loader, or NULL. gmm_close() closes those that are still open.
 */
void gmm_loader_close(struct gmm_loader *loader);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_LOADER_H */
