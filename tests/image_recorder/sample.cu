// SPDX-License-Identifier: GPL-2.0
// Its arrays are far larger than its cubin, which holds their sizes but not their bytes.
__device__ float table[1 << 20];
__constant__ float factors[4] = { 1, 2, 3, 4 };

extern "C" __global__ void sample(float *out)
{
	__shared__ float staged[8192];

	staged[threadIdx.x] = table[threadIdx.x] * factors[threadIdx.x % 4];
	__syncthreads();
	out[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}
