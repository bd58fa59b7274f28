/* SPDX-License-Identifier: GPL-2.0 */
#ifndef TESTS_CUBLAS_GEMM_H
#define TESTS_CUBLAS_GEMM_H

/* As in cuBLAS, the pointers are inside one struct argument. */
struct gemm {
	int batch, width;
	const float *weight, *x;
	float *y, *workspace;
};

#endif /* TESTS_CUBLAS_GEMM_H */
