// SPDX-License-Identifier: GPL-2.0
#include <libgmm/kernel.h>

#include "plain.h"
#include "strict_kernels.h"

GMM_KERNEL(strict_add, struct add_args, args, i)
{
	args->x[i] += args->by;
}

/* A deliberate race: the result is 0, by, 2 * by and so on only if the indices run in order. */
GMM_KERNEL(strict_scan, struct add_args, args, i)
{
	args->x[i + 1] = args->x[i] + args->by;
}

GMM_KERNEL(strict_large, struct large_args, args, i)
{
	args->out[i] = args->bytes[i];
}

PLAIN_KERNEL(strict_plain, uint8_t by, uint8_t *out, struct view in, uint16_t count)
{
	if (threadIdx.x < count)
		out[threadIdx.x] = in.bytes[in.skip + threadIdx.x] + by;
}

PLAIN_KERNEL(strict_nothing, void)
{
}
