/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Included ahead of a file of GMM_KERNEL()s, this makes a C++ compiler take the GPU's
 * side of <libgmm/kernel.h> and emit a twin for each kernel. Twins are found by name,
 * so two kernels with one name fail to link.
 */
#ifndef SHIM_H
#define SHIM_H

#include <string.h>

#include "twin.h"

#define __CUDACC__
#define __host__
#define __device__
#define __global__ inline __attribute__((always_inline))

#include <libgmm/kernel.h>

/* Twins run one at a time, under the driver's lock. */
static twin_dim gridDim, blockDim, blockIdx, threadIdx;

/* Backwards, because a GPU promises no order. */
#define twin_for_each(index, dim)                       \
	for ((index).z = (dim).z; (index).z--;)         \
		for ((index).y = (dim).y; (index).y--;) \
			for ((index).x = (dim).x; (index).x--;)

template <typename Args, void (*entry)(uint64_t, Args)>
static void twin_run(twin_dim grid, twin_dim block, uint64_t count, const void *packed)
{
	Args args;

	memcpy(&args, packed, sizeof(args));
	gridDim = grid;
	blockDim = block;
	twin_for_each(blockIdx, grid) {
		twin_for_each(threadIdx, block) {
			entry(count, args);
		}
	}
}

#undef GMM_KERNEL
#define GMM_KERNEL(name, type, args, index)                                                      \
	GMM_INLINE void name##_body(const type *args, uint64_t index);                           \
	GMM_KERNEL_ENTRY(name, type)                                                             \
	extern const twin name##_twin = { #name, sizeof(type), twin_run<type, name> };           \
	static const twin *name##_listed __attribute__((used, section("twins"))) = &name##_twin; \
	GMM_INLINE void name##_body(const type *args, uint64_t index)

#endif /* SHIM_H */
