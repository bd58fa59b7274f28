// SPDX-License-Identifier: GPL-2.0
/* An image with a variable, for nvcc alone. The kernel keeps the variable from being dropped. */

__device__ unsigned char variable = 42;

extern "C" __global__ void bump(void)
{
	variable++;
}
