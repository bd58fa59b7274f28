/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_TENSOR_H
#define LIBGMM_TENSOR_H

#include <libgmm/storage.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The highest rank of a struct gmm_tensor. */
#define GMM_MAX_DIMS 8

/**
 * enum gmm_dtype - the element types of safetensors; 0 is not a dtype
 * @GMM_BOOL: One byte, 0 or 1
 * @GMM_F4: A float of 4 bits: E2M1
 * @GMM_F6_E2M3: A float of 6 bits, with 2 of exponent and 3 of mantissa
 * @GMM_F6_E3M2: A float of 6 bits, with 3 of exponent and 2 of mantissa
 * @GMM_U8: An unsigned integer of 8 bits
 * @GMM_I8: A signed integer of 8 bits
 * @GMM_F8_E5M2: A float of 8 bits, with infinities
 * @GMM_F8_E4M3: A float of 8 bits without infinities; PyTorch's float8_e4m3fn
 * @GMM_F8_E8M0: A power of two, in 8 bits
 * @GMM_F8_E4M3FNUZ: A float of 8 bits with neither infinities nor -0
 * @GMM_F8_E5M2FNUZ: A float of 8 bits with neither infinities nor -0
 * @GMM_I16: A signed integer of 16 bits
 * @GMM_U16: An unsigned integer of 16 bits
 * @GMM_F16: IEEE 754's binary16
 * @GMM_BF16: bfloat16
 * @GMM_I32: A signed integer of 32 bits
 * @GMM_U32: An unsigned integer of 32 bits
 * @GMM_F32: IEEE 754's binary32
 * @GMM_C64: A complex number of two F32
 * @GMM_F64: IEEE 754's binary64
 * @GMM_I64: A signed integer of 64 bits
 * @GMM_U64: An unsigned integer of 64 bits
 */
enum gmm_dtype {
	GMM_BOOL = 1,
	GMM_F4,
	GMM_F6_E2M3,
	GMM_F6_E3M2,
	GMM_U8,
	GMM_I8,
	GMM_F8_E5M2,
	GMM_F8_E4M3,
	GMM_F8_E8M0,
	GMM_F8_E4M3FNUZ,
	GMM_F8_E5M2FNUZ,
	GMM_I16,
	GMM_U16,
	GMM_F16,
	GMM_BF16,
	GMM_I32,
	GMM_U32,
	GMM_F32,
	GMM_C64,
	GMM_F64,
	GMM_I64,
	GMM_U64,
};

/**
 * gmm_dtype_name() - a dtype's name in safetensors
 * @dtype: enum gmm_dtype
 *
 * Return: The name, or NULL if there is no such dtype.
 */
const char *gmm_dtype_name(uint32_t dtype);

/**
 * gmm_dtype_bits() - the size of one element
 * @dtype: enum gmm_dtype
 *
 * Return: Bits, or 0 if there is no such dtype.
 */
uint32_t gmm_dtype_bits(uint32_t dtype);

/**
 * struct gmm_tensor - a view of a storage; a plain value that owns nothing
 * @id: The storage
 * @offset: Bytes from its start to the first element
 * @dtype: enum gmm_dtype
 * @ndim: How many entries of @shape and @strides count; 0 for a scalar
 * @shape: Elements along each dimension
 * @strides: Elements between neighbours along each dimension; not negative
 *
 * A tensor is *dense* if it is row-major without gaps: contiguous, in PyTorch's terms.
 */
struct gmm_tensor {
	gmm_id id;
	uint64_t offset;
	uint32_t dtype;
	uint32_t ndim;
	int64_t shape[GMM_MAX_DIMS];
	int64_t strides[GMM_MAX_DIMS];
};

/**
 * gmm_tensor_init() - describe a dense tensor at the start of a storage
 * @tensor: Receives the result
 * @id: The storage, which is not checked
 * @dtype: enum gmm_dtype
 * @ndim: At most GMM_MAX_DIMS
 * @shape: @ndim sizes
 *
 * Return: 0 or -EINVAL.
 */
int gmm_tensor_init(struct gmm_tensor *tensor, gmm_id id, uint32_t dtype, uint32_t ndim,
		    const int64_t *shape);

/**
 * gmm_tensor_alloc() - allocate storage for a dense tensor
 * @gmm: The context
 * @dtype: enum gmm_dtype
 * @ndim: At most GMM_MAX_DIMS
 * @shape: @ndim sizes
 * @opts: As for gmm_alloc()
 * @out: The tensor. Release it with gmm_free() on its id.
 *
 * Return: 0 or a negative errno.
 */
int gmm_tensor_alloc(struct gmm *gmm, uint32_t dtype, uint32_t ndim, const int64_t *shape,
		     const struct gmm_alloc_opts *opts, struct gmm_tensor *out);

/**
 * gmm_tensor_count() - the number of elements
 * @tensor: A well-formed tensor
 *
 * Return: The product of its shape.
 */
uint64_t gmm_tensor_count(const struct gmm_tensor *tensor);

/**
 * struct gmm_list - a list of tensors, optionally named
 * @count: How many
 * @tensors: The tensors
 * @names: One UTF-8 name for each, or NULL where a call needs none
 *
 * A tensor whose id is 0 is *absent*. Casts and promotion skip it, and other calls reject
 * it.
 */
struct gmm_list {
	size_t count;
	struct gmm_tensor *tensors;
	const char *const *names;
};

/**
 * gmm_list_find() - look a tensor up by name, in linear time
 * @list: The list
 * @name: The name
 *
 * Return: The first such tensor in @list, or NULL.
 */
struct gmm_tensor *gmm_list_find(const struct gmm_list *list, const char *name);

/**
 * gmm_list_release() - release a list that the library has returned
 * @list: The pointer that a call returned, or NULL; never a copy, nor a list of your own.
 *	gmm_close() releases any that remain.
 *
 * The call that returned the list documents what happens to its storage. Its names are
 * released with it. In a forked child this does nothing.
 */
void gmm_list_release(struct gmm_list *list);

/**
 * gmm_list_digest() - a version of some tensors, to key a cache on
 * @gmm: The context
 * @list: The tensors, in any place
 * @out: A hash of their order, layouts and bytes, gaps included
 *
 * It waits for the work on them and reads them where they are, so it also sees writes by other
 * code. It is equal on any device and in any process of one release. It is not cryptographic.
 *
 * Return: 0 or a negative errno.
 */
int gmm_list_digest(struct gmm *gmm, const struct gmm_list *list, uint64_t *out);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_TENSOR_H */
