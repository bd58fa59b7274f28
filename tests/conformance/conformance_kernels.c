// SPDX-License-Identifier: GPL-2.0
#include <libgmm/kernel.h>

#include "conformance_kernels.h"

/* The double needs no delay: it runs nothing before it is waited for. */
GMM_KERNEL(conformance_store, struct store_args, args, i)
{
#ifdef __CUDA_ARCH__
	uint64_t start, now;

	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
	do {
		asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
	} while (now - start < args->ns);
#endif
	if (args->to)
		args->to[i] = args->value;
}
