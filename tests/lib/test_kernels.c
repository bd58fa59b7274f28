// SPDX-License-Identifier: GPL-2.0
#include <libgmm/kernel.h>

#include "test_kernels.h"

GMM_KERNEL(axpy, struct axpy_args, args, i)
{
	args->y[i] += args->a * args->x[i];
}
