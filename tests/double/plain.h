/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Test kernels with parameters of their own, as third-party code has. Write them in a file
 * whose name ends in kernels.c, in a directory of tests/, and link its .image.o. The double finds
 * the file by that name and compiles it again for the host.
 *
 *	PLAIN_KERNEL(scale, float *out, struct view in, int count)
 *	{
 *		int i = blockIdx.x * blockDim.x + threadIdx.x;
 *
 *		if (i < count)
 *			out[i] = 2 * in.data[i];
 *	}
 *
 * Threads run one after another, so a kernel cannot use barriers or share memory.
 */
#ifndef PLAIN_H
#define PLAIN_H

#ifndef PLAIN_KERNEL
#define PLAIN_KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)
#endif

#endif /* PLAIN_H */
