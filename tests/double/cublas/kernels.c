// SPDX-License-Identifier: GPL-2.0
/* The example's own kernels, and one in the place of cuBLAS's. */
#include "../plain.h"
#include "gemm.h"

#define KERNEL PLAIN_KERNEL
#include "examples/cublas/kernels.cuh"

PLAIN_KERNEL(plain_gemm, struct gemm g)
{
	int i = blockIdx.x * blockDim.x + threadIdx.x;

	if (i >= g.batch * g.width)
		return;
	g.workspace[i] = 0;
	for (int k = 0; k < g.width; k++)
		g.workspace[i] += g.x[i - i % g.width + k] * g.weight[i % g.width * g.width + k];
	g.y[i] = g.workspace[i];
}
