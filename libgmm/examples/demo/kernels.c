// SPDX-License-Identifier: MIT
/* Compiled twice: by cc for the host backend, and by nvcc for a GPU. */
#include <string.h>

#include <libgmm/kernel.h>

#include "kernels.h"

GMM_KERNEL(leaky_relu, struct leaky_relu_args, args, i)
{
	uint32_t bits = (uint32_t)args->x[i] << 16;
	float x;

	memcpy(&x, &bits, sizeof(x));
	if (x < 0)
		x *= args->slope;
	memcpy(&bits, &x, sizeof(bits));
	args->x[i] = bits >> 16;
}
