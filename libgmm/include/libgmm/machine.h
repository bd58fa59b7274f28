/* SPDX-License-Identifier: MIT */
/* What a machine has, asked without a context. */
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
 * @gpus: How many GPUs it shows this process
 * @error: The CUresult that kept it from starting, or 0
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
 * gmm_driver_query() - start NVIDIA's driver, and describe it
 * @info: Filled in as far as is known, after a failure too
 *
 * Return: 0; -ENOENT if there is no GPU, so that a context defaults to the host;
 * -ENODEV if there may be one, but the driver cannot be used; or -EINVAL.
 */
int gmm_driver_query(struct gmm_driver_info *info);

/**
 * struct gmm_shared_room - the shared cache's room
 * @size: sizeof(struct gmm_shared_room), set by the caller
 * @budget: The most bytes that the entries may take
 * @used: What they take, with those that are being made
 * @available: What the file system has free; UINT64_MAX if it has no limit
 */
struct gmm_shared_room {
	size_t size;
	uint64_t budget;
	uint64_t used;
	uint64_t available;
};

/**
 * gmm_shared_measure() - find the shared cache's room, without a lock or a change
 * @opts: Options, or NULL
 * @room: Filled in; only its budget, if the folder cannot be used
 * @path: Receives the folder's name, unless an option or setting is bad
 * @path_size: The size of @path, which may be 0. PATH_MAX is enough.
 *
 * Return: 0, -EINVAL for a bad option or setting, or another negative errno if
 * the folder cannot be used or made.
 */
int gmm_shared_measure(const struct gmm_shared_opts *opts, struct gmm_shared_room *room, char *path,
		       size_t path_size);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_MACHINE_H */
