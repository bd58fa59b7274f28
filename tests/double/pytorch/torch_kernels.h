/* SPDX-License-Identifier: GPL-2.0 */
/*
 * One kernel stands in for all of PyTorch's operators. Its emulation runs the operator's CPU code
 * on the device's memory, so the work is queued, deferred and capturable, and the importer finds
 * the tensors' addresses among its arguments. Everything else is passed by value, so a saved graph
 * runs anywhere.
 */
#ifndef TORCH_KERNELS_H
#define TORCH_KERNELS_H

#define TORCH_POINTERS 96
#define TORCH_CALL_SIZE 7168

struct torch_args {
	void *pointers[TORCH_POINTERS];
	/* In hexadecimal and padded with spaces, so that no word of it looks like a pointer. */
	char call[TORCH_CALL_SIZE];
};

/* In the library that scripts/on-double loads. Returns 0 unless the operator has thrown. */
extern "C" int torch_operator_run(const struct torch_args *args);

#endif /* TORCH_KERNELS_H */
