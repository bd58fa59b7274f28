/* SPDX-License-Identifier: GPL-2.0 */
/* A call of an operator, apart from the memory of its tensors. */
#ifndef CALL_H
#define CALL_H

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/PhiloxCudaState.h>

#include "torch_kernels.h"

using Tensors = std::vector<at::Tensor>;

/* If set, the kernel does nothing, like PyTorch's own under CUDA_DOUBLE=empty_kernels. */
extern bool empty_kernels;

struct Call {
	c10::OperatorHandle op;
	std::string arguments; /* pickled, with indices for the tensors */

	/* Runs the CPU's code with @tensors in the place of the original ones. */
	torch::jit::Stack run(const Tensors &tensors, uint64_t seed) const;
};

/* Appends the tensors of a value, which may be a list, to @tensors. */
void collect(const c10::IValue &value, Tensors &tensors);
/* Returns a CPU tensor with @model's layout over @data, which @release frees. */
at::Tensor tensor_like(const at::Tensor &model, void *data, void (*release)(void *));
/* Returns the bytes from the tensor's first element to the end of its last. */
size_t extent(const at::Tensor &tensor);

/*
 * Fills in the kernel's arguments, or returns false if they have no room. @results has an element
 * for each tensor that the operator returns: where to copy it, or an undefined one.
 */
bool pack(const Call &call, const Tensors &tensors, const Tensors &results,
	  const at::PhiloxCudaState &random, torch_args &args);

#endif /* CALL_H */
