/* SPDX-License-Identifier: MIT */
/* Ordinary CUDA kernels. The tests define KERNEL() otherwise, to run them without a GPU. */
#ifndef CUBLAS_KERNELS_CUH
#define CUBLAS_KERNELS_CUH

#ifndef KERNEL
#define KERNEL(name, ...) __global__ void name(__VA_ARGS__)
#endif

/* A thread for each element. */
KERNEL(add_activation, float *hidden, const float *product, const float *bias, int batch, int width)
{
	int i = blockIdx.x * blockDim.x + threadIdx.x;

	if (i < batch * width) {
		float v = product[i] + bias[i % width];

		hidden[i] += v / (1 + v * v);
	}
}

/* A thread for each column. The first row of each step carries over into the next. */
KERNEL(mix_state, float *y, float *state, const float *hidden, int batch, int width)
{
	int column = blockIdx.x * blockDim.x + threadIdx.x;

	if (column >= width)
		return;
	for (int i = column; i < batch * width; i += width)
		y[i] = hidden[i] + state[column];
	state[column] = y[column] / 2;
}

#endif /* CUBLAS_KERNELS_CUH */
