/* SPDX-License-Identifier: MIT */
/*
 * What libgmm_record.so offers. No driver call gives back a module's bytes, so that library,
 * preloaded, keeps them as they are loaded. libgmm finds these with dlsym(RTLD_DEFAULT), and
 * their absence means that nothing has been recorded.
 *
 * A kernel is named as in a kernel node's parameters: by @function, which may be a CUkernel in
 * disguise, or by @kernel if that is NULL. The caller has the kernel's context current.
 */
#ifndef GMM_CUDA_RECORDER_H
#define GMM_CUDA_RECORDER_H

#include <cuda.h>
#include <stddef.h>

/**
 * gmm_recorder_find_v1() - get the image that a kernel was loaded from
 * @function: The kernel, or NULL
 * @kernel: The kernel if @function is NULL
 * @image: Where to put the bytes' address. cuLibraryLoadData() accepts them, without options,
 *	and they last until their module or library is unloaded
 * @size: Where to put their number, which for PTX includes the NUL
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

#endif /* GMM_CUDA_RECORDER_H */
