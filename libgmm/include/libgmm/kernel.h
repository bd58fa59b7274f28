/* SPDX-License-Identifier: MIT */
/*
 * Write a kernel once. A C or C++ compiler compiles it to a host function, and "nvcc -x cu
 * -fatbin" compiles the same file to a GPU image:
 *
 *	struct scale_args {
 *		float *x;
 *		float by;
 *	};
 *
 *	GMM_KERNEL(scale, struct scale_args, args, i)
 *	{
 *		args->x[i] *= args->by;
 *	}
 *
 * gmm_kernel_register() takes both: read the image from its file, or embed it
 * with .incbin. With -fmad=false for nvcc and -ffp-contract=off for the host,
 * multiplications and additions round alike on both.
 */
#ifndef LIBGMM_KERNEL_H
#define LIBGMM_KERNEL_H

#include <stdint.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): these macros declare their arguments */

#if defined(__cplusplus) && !defined(__CUDACC__)
/* A host function has C's linkage; but for nvcc, that name is the GPU's entry point. */
#define GMM_KERNEL_LINKAGE extern "C"
#else
#define GMM_KERNEL_LINKAGE
#endif

/**
 * GMM_KERNEL_DECLARE() - declare the host function that GMM_KERNEL() defines
 * @name: The kernel's name
 *
 * Register the kernel from C or C++, and not from a file that nvcc compiles.
 */
#define GMM_KERNEL_DECLARE(name) \
	GMM_KERNEL_LINKAGE void name(const void *packed, uint64_t begin, uint64_t end)

#ifdef __CUDACC__

#define GMM_INLINE static __device__ inline

#define GMM_KERNEL_ENTRY(name, type)                                           \
	extern "C" __global__ void name(uint64_t count, const type packed)     \
	{                                                                      \
		uint64_t at = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x; \
                                                                               \
		for (; at < count; at += (uint64_t)gridDim.x * blockDim.x)     \
			name##_body(&packed, at);                              \
	}

#else

/* Marks a helper that kernels call. */
#define GMM_INLINE static inline

/* The loop around a kernel's body. Only GMM_KERNEL() uses it. */
#define GMM_KERNEL_ENTRY(name, type)                      \
	GMM_KERNEL_DECLARE(name);                         \
	GMM_KERNEL_DECLARE(name)                          \
	{                                                 \
		const type copy = *(const type *)packed;  \
                                                          \
		for (uint64_t at = begin; at < end; at++) \
			name##_body(&copy, at);           \
	}

#endif

/**
 * GMM_KERNEL() - define a kernel; its body follows
 * @name: The host function's name, and the entry point's in the GPU image
 * @type: The struct that holds its arguments
 * @args: The body's name for a pointer to that struct
 * @index: The body's name for its uint64_t index
 *
 * The body runs once for each index below the launch's count, in any order and
 * on any number of threads. It must not call libgmm.
 */
#define GMM_KERNEL(name, type, args, index)                            \
	GMM_INLINE void name##_body(const type *args, uint64_t index); \
	GMM_KERNEL_ENTRY(name, type)                                   \
	GMM_INLINE void name##_body(const type *args, uint64_t index)

/* NOLINTEND(bugprone-macro-parentheses) */

#endif /* LIBGMM_KERNEL_H */
