/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Included ahead of a file of GMM_KERNEL()s, this makes a C++ compiler take the GPU's
 * side of <libgmm/kernel.h> and emit a twin for each kernel. Twins are found by name,
 * so two kernels with one name fail to link.
 */
#ifndef SHIM_H
#define SHIM_H

#include <string.h>
#include <utility>

#include "emulated_kernel.h"

#define __CUDACC__
#define __host__
#define __device__
#define __global__ inline __attribute__((always_inline))

#include <libgmm/kernel.h>

/* Twins run one at a time, under the driver's lock. */
static twin_dim gridDim, blockDim, blockIdx, threadIdx;

/* Backwards, because a GPU promises no order. */
#define twin_for_each(index, dim)                       \
	for ((index).z = (dim).z; (index).z--;)         \
		for ((index).y = (dim).y; (index).y--;) \
			for ((index).x = (dim).x; (index).x--;)

template <typename Type> static Type twin_argument(const void *args, const param &where)
{
	Type value;

	memcpy(&value, static_cast<const char *>(args) + where.offset, sizeof(value));
	return value;
}

template <auto entry, typename... Types> static void twin_threads(Types... values)
{
	twin_for_each(blockIdx, gridDim) {
		twin_for_each(threadIdx, blockDim) {
			entry(values...);
		}
	}
}

template <auto entry, typename... Types, size_t... index>
static void twin_unpack([[maybe_unused]] const void *args, [[maybe_unused]] const param *params,
			std::index_sequence<index...>)
{
	twin_threads<entry>(twin_argument<Types>(args, params[index])...);
}

template <auto entry, typename... Types>
static void twin_run(twin_dim grid, twin_dim block, const void *args, const param *params)
{
	gridDim = grid;
	blockDim = block;
	twin_unpack<entry, Types...>(args, params, std::index_sequence_for<Types...>());
}

template <typename... Types> static const size_t twin_sizes[] = { sizeof(Types)..., 0 };

template <auto entry, typename... Types>
static constexpr twin twin_make(const char *name, void (*)(Types...))
{
	return { name, sizeof...(Types), twin_sizes<Types...>, twin_run<entry, Types...> };
}

#define TWIN(name)                                                    \
	extern const twin name##_twin = twin_make<name>(#name, name); \
	static const twin *name##_listed __attribute__((used, section("twins"))) = &name##_twin

#undef GMM_KERNEL
#define GMM_KERNEL(name, type, args, index)                            \
	GMM_INLINE void name##_body(const type *args, uint64_t index); \
	GMM_KERNEL_ENTRY(name, type)                                   \
	TWIN(name);                                                    \
	GMM_INLINE void name##_body(const type *args, uint64_t index)

#define PLAIN_KERNEL(name, ...)        \
	static void name(__VA_ARGS__); \
	TWIN(name);                    \
	static void name(__VA_ARGS__)

#endif /* SHIM_H */
