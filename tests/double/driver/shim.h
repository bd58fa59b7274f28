/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Included before a file of GMM_KERNEL()s, this makes a C++ compiler use the GPU branch of
 * <libgmm/kernel.h> and emit an emulated kernel for each. They are looked up by name, so two
 * kernels with the same name fail to link.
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

/* Emulated kernels run one at a time, under the driver's lock. */
static launch_dim gridDim, blockDim, blockIdx, threadIdx;

/* In reverse, because a GPU guarantees no order. */
#define for_each_index(index, dim)                      \
	for ((index).z = (dim).z; (index).z--;)         \
		for ((index).y = (dim).y; (index).y--;) \
			for ((index).x = (dim).x; (index).x--;)

template <typename Type> static Type read_argument(const void *args, const param &where)
{
	Type value;

	memcpy(&value, static_cast<const char *>(args) + where.offset, sizeof(value));
	return value;
}

template <auto entry, typename... Types> static void run_threads(Types... values)
{
	for_each_index(blockIdx, gridDim) {
		for_each_index(threadIdx, blockDim) {
			entry(values...);
		}
	}
}

template <auto entry, typename... Types, size_t... index>
static void unpack_arguments([[maybe_unused]] const void *args,
			     [[maybe_unused]] const param *params, std::index_sequence<index...>)
{
	run_threads<entry>(read_argument<Types>(args, params[index])...);
}

template <auto entry, typename... Types>
static void run_grid(launch_dim grid, launch_dim block, const void *args, const param *params)
{
	gridDim = grid;
	blockDim = block;
	unpack_arguments<entry, Types...>(args, params, std::index_sequence_for<Types...>());
}

template <typename... Types> static const size_t param_sizes[] = { sizeof(Types)..., 0 };

template <auto entry, typename... Types>
static constexpr emulated_kernel make_emulated(const char *name, void (*)(Types...))
{
	return { name, sizeof...(Types), param_sizes<Types...>, run_grid<entry, Types...> };
}

#define EMULATE(name)                                                                    \
	extern const emulated_kernel name##_emulated = make_emulated<name>(#name, name); \
	static const emulated_kernel *name##_listed                                      \
		__attribute__((used, section("emulated_kernels"))) = &name##_emulated

#undef GMM_KERNEL
#define GMM_KERNEL(name, type, args, index)                            \
	GMM_INLINE void name##_body(const type *args, uint64_t index); \
	GMM_KERNEL_ENTRY(name, type)                                   \
	EMULATE(name);                                                 \
	GMM_INLINE void name##_body(const type *args, uint64_t index)

#define PLAIN_KERNEL(name, ...)        \
	static void name(__VA_ARGS__); \
	EMULATE(name);                 \
	static void name(__VA_ARGS__)

#endif /* SHIM_H */
