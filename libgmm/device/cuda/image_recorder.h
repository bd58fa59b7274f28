/* SPDX-License-Identifier: MIT */
/*
 * The interface of libgmm_record.so. No driver call returns a module's image, so that library is
 * preloaded and keeps each image as it is loaded. libgmm finds these functions with
 * dlsym(RTLD_DEFAULT); if they are absent, nothing has been recorded.
 *
 * A kernel is identified as in a kernel node's parameters: by @function, which may really be a
 * CUkernel, or by @kernel if @function is NULL. The kernel's context must be current.
 */
#ifndef DEVICE_CUDA_IMAGE_RECORDER_H
#define DEVICE_CUDA_IMAGE_RECORDER_H

#include <cuda.h>
#include <stddef.h>

/**
 * gmm_recorder_find_v1() - get the image that a kernel was loaded from
 * @function: The kernel, or NULL
 * @kernel: The kernel if @function is NULL
 * @image: Where to put the bytes' address. cuLibraryLoadData() accepts them, without options,
 *	and they are valid until their module or library is unloaded
 * @size: Where to put the size in bytes, which for PTX includes the NUL
 *
 * Return: 0, or -ENOENT if the load was not seen or cannot be repeated from the bytes alone.
 */
int gmm_recorder_find_v1(CUfunction function, CUkernel kernel, const void **image, size_t *size);

/**
 * gmm_recorder_globals_v1() - tell whether the host may have written to an image's variables
 * @function: The kernel, or NULL
 * @kernel: The kernel if @function is NULL
 *
 * A reloaded image's variables have their initial values and new addresses. What kernels have
 * written to them cannot be seen.
 *
 * Return: 1 if the process has asked the driver for the address of a variable in the kernel's
 * image, 0 if it has not, or -ENOENT as gmm_recorder_find_v1().
 */
int gmm_recorder_globals_v1(CUfunction function, CUkernel kernel);

#endif /* DEVICE_CUDA_IMAGE_RECORDER_H */
