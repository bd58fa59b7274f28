/* SPDX-License-Identifier: MIT */
/* Queries about the machine that need no context. */
#ifndef LIBGMM_MACHINE_H
#define LIBGMM_MACHINE_H

#include <libgmm/shared.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * struct gmm_driver_info - NVIDIA's driver
 * @size: sizeof(struct gmm_driver_info), set by the caller
 * @version: The newest CUDA that it supports, as 1000 * major + 10 * minor; 0 if unknown
 * @gpus: How many GPUs are visible to this process
 * @error: The CUresult of a failed initialisation, or 0
 * @reserved: Zero
 */
struct gmm_driver_info {
	size_t size;
	uint32_t version;
	uint32_t gpus;
	uint32_t error;
	uint32_t reserved;
};

/**
 * gmm_driver_query() - initialise NVIDIA's driver, and describe it
 * @info: Filled in as far as is known, after a failure too
 *
 * Return: 0; -ENOENT if there is no GPU, so that a context defaults to the host;
 * -ENODEV if there may be one, but the driver cannot be used; or -EINVAL.
 */
int gmm_driver_query(struct gmm_driver_info *info);

/**
 * struct gmm_shared_room - the shared cache's space
 * @size: sizeof(struct gmm_shared_room), set by the caller
 * @budget: The limit on the entries' total size
 * @used: Their total size, including entries that are being built
 * @available: The file system's free space; UINT64_MAX if it has no limit
 */
struct gmm_shared_room {
	size_t size;
	uint64_t budget;
	uint64_t used;
	uint64_t available;
};

/**
 * gmm_shared_measure() - get the shared cache's space, without locking or changing it
 * @opts: Options, or NULL
 * @room: Filled in; only its budget, if the directory cannot be used
 * @path: Receives the directory's name, unless an option or setting is bad
 * @path_size: The size of @path, which may be 0. PATH_MAX is enough.
 *
 * Return: 0, -EINVAL for a bad option or setting, or another negative errno if the
 * directory cannot be used or created.
 */
int gmm_shared_measure(const struct gmm_shared_opts *opts, struct gmm_shared_room *room, char *path,
		       size_t path_size);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_MACHINE_H */
