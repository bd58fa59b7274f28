// SPDX-License-Identifier: GPL-2.0
/* One block for each row of WIDTH words. */
#include "../double/plain.h"
#include "import_kernels.h"

PLAIN_KERNEL(import_weigh, uint32_t *work, const uint32_t *x, struct weights w)
{
	unsigned int i = blockIdx.x * blockDim.x + threadIdx.x;

	work[i] += x[i] * w.each[threadIdx.x] << w.shift;
}

PLAIN_KERNEL(import_finish, uint32_t *y, const uint32_t *work, const uint32_t *const *table,
	     const uint32_t *steps)
{
	unsigned int i = blockIdx.x * blockDim.x + threadIdx.x;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
	asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
	y[i] = work[i] + table[0][threadIdx.x] + *steps;
}

PLAIN_KERNEL(import_count, uint32_t *steps, uint64_t unused)
{
	++*steps;
}

#define NAMED_KERNEL(name, ...) PLAIN_KERNEL(name, __VA_ARGS__)

NAMED_KERNEL(LONG_NAME, uint64_t unused)
{
}
