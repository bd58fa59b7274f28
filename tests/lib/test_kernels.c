// SPDX-License-Identifier: GPL-2.0
#include <libgmm/kernel.h>

#include "test_kernels.h"

GMM_KERNEL(axpy, struct axpy_args, args, i)
{
	args->y[i] += args->a * args->x[i];
}

GMM_KERNEL(expect, struct expect_args, args, i)
{
	if (args->x[i] != args->value)
		*args->wrong = 1;
}

/* Registered without its pointers, to stand in for work that gmm does not track. */
GMM_KERNEL(expect_unseen, struct expect_args, args, i)
{
	expect_body(args, i);
}

/* Takes time only on a real GPU. */
GMM_KERNEL(linger, struct linger_args, args, i)
{
#ifdef __CUDA_ARCH__
	for (unsigned int ms = args->ms; ms; ms--)
		__nanosleep(1000000);
#endif
}
