/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_CAST_H
#define LIBGMM_CAST_H

#include <libgmm/stream.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Casts convert to F64, F32, F16, BF16, F8_E4M3 and F8_E5M2: from any of those, from the integer
 * types and from BOOL. They round once, to nearest even, and keep subnormals, whatever the
 * floating-point mode. Any dtype of whole bytes can be cast to itself, which copies between views.
 * Other pairs return -EOPNOTSUPP.
 *
 * A value that overflows becomes infinity, or in F8_E4M3, which has none, NaN as in ml_dtypes. A
 * NaN stays a NaN, but its payload may change. Every backend produces the same bits.
 */

/**
 * enum gmm_cast_flags - how to cast
 * @GMM_CAST_SATURATE: A value that overflows F8_E4M3, including infinity, becomes 448 with its sign
 *	as in PyTorch 2.13, instead of NaN. Other dtypes overflow to infinity anyway.
 */
enum gmm_cast_flags {
	GMM_CAST_SATURATE = 1 << 0,
};

/**
 * struct gmm_cast_opts - options of the calls that cast
 * @size: sizeof(struct gmm_cast_opts)
 * @flags: enum gmm_cast_flags
 * @reserved: Zero
 */
struct gmm_cast_opts {
	size_t size;
	uint32_t flags;
	uint32_t reserved;
};

/**
 * gmm_cast() - queue a conversion
 * @stream: The stream
 * @dst: A view whose dimensions do not interleave: each stride is at least the span of the
 *	dimensions with smaller strides
 * @src: A view of the same shape, entirely before or after @dst. On a GPU both are in one
 *	place, and the CPU casts host storage in stream order.
 * @opts: Options, or NULL
 *
 * The host uses its threads, and AVX2 and F16C or NEON. Turing converts F64, F32 and F16 in
 * hardware, and from integers and F8_E5M2. Ampere adds casts to BF16. Hopper adds those to both
 * 8-bit floats and from F8_E4M3, as does Ada in a build with ``CUDA_ARCHS="80 89 90"``. Other casts
 * take a few instructions.
 *
 * The hardware loses a NaN's sign and payload, and saturates 8-bit floats. So NaNs, and overflows
 * of 8-bit floats that are not to saturate, are converted again by slower code.
 *
 * Return: 0 or a negative errno.
 */
int gmm_cast(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src,
	     const struct gmm_cast_opts *opts);

/**
 * gmm_cast_list() - queue a conversion of each tensor of a list, all or nothing
 * @stream: The stream
 * @dst: As many tensors as in @src. Those of absent sources are ignored.
 * @src: The sources, in any mix of dtypes and layouts
 * @opts: Options, or NULL
 *
 * The result is that of gmm_cast() on each pair in turn. On a GPU it takes one
 * launch, unless a destination's bytes, first to last, overlap another tensor's.
 *
 * Return: 0 or a negative errno.
 */
int gmm_cast_list(struct gmm_stream *stream, const struct gmm_list *dst, const struct gmm_list *src,
		  const struct gmm_cast_opts *opts);

/**
 * gmm_promote() - get the common dtype of tensors, by type promotion
 * @list: The tensors, of which only the dtypes count
 * @dtype: PyTorch's promote_types() over them from left to right, or 0 if all
 *	are absent
 *
 * Return: 0, or -EOPNOTSUPP if two of them have no common dtype. As in PyTorch, those are U16, U32
 * or U64 with another integer type, and a floating type of under 16 bits with any other. So are C64
 * and F64, since safetensors has no wider complex type.
 */
int gmm_promote(const struct gmm_list *list, uint32_t *dtype);

/**
 * gmm_autocast_dtype() - get the common dtype of tensors, by the autocast rule
 * @gmm: The context
 * @list: The tensors. Those in @place of any floating dtype but F64 are *eligible*.
 * @place: enum gmm_place
 * @low: GMM_F16 or GMM_BF16
 * @dtype: F32 if an eligible tensor is F32 or the other 16-bit type; else @low
 *
 * PyTorch raises an error for that other type unless an F32 comes before it. It raises for an 8-bit
 * float too, which here does not affect the result.
 *
 * Return: 0 or a negative errno.
 */
int gmm_autocast_dtype(struct gmm *gmm, const struct gmm_list *list, uint32_t place, uint32_t low,
		       uint32_t *dtype);

/**
 * gmm_cast_cached() - cast tensors to a dtype, reusing cached results
 * @stream: The stream whose later work will use the results
 * @src: The tensors
 * @dtype: enum gmm_dtype
 * @opts: Options, or NULL
 * @out: A list like @src. It borrows the names of @src. A tensor that is absent or already
 *	has @dtype is passed through, and is not kept alive. Every other is a dense result
 *	in the same place as its source. Release the list with gmm_list_release(), not its
 *	ids.
 *
 * A result is reused until its source's version changes or the result is written to. Other callers
 * may hold the same result, and would see that write. @stream waits for writes to a source on other
 * streams, or for the cast that produced a result. The caller does not, so synchronise before the
 * CPU reads a result. Each result is declared on @stream, as by gmm_stream_use().
 *
 * The results stay valid until the list is released, even if their sources are freed. So does a
 * result that a graph is bound to, and queued work can still use them. A graph does not launch with
 * a result whose source has been written since the cast; to pick up such writes, cast inside the
 * capture.
 *
 * While the stream is capturing, each cast is recorded and the cache is not used. The results are
 * then scratch, as from gmm_capture_scratch(). Each launch casts the source's current contents.
 *
 * With GMM_DEBUG=verify each call waits for the stream, and each hit hashes the source and the
 * result. If either has changed without a gmm_touch(), the call returns -EUCLEAN, and the next
 * casts again.
 *
 * Return: 0; -EBUSY during the caller's own CUDA capture of @stream, or of a stream that it would
 * wait for; -EUCLEAN only with GMM_DEBUG=verify; or another negative errno.
 */
int gmm_cast_cached(struct gmm_stream *stream, const struct gmm_list *src, uint32_t dtype,
		    const struct gmm_cast_opts *opts, struct gmm_list **out);

/**
 * gmm_autocast() - gmm_cast_cached() for the eligible tensors of a list
 * @stream: The stream
 * @src: The tensors. Those that are not eligible are passed through.
 * @place: As in gmm_autocast_dtype()
 * @dtype: That call's result, for an operation that promotes; or the dtype that the
 *	operation always runs in
 * @opts: Options, or NULL
 * @out: As in gmm_cast_cached()
 *
 * Return: As gmm_cast_cached(). It fails if an eligible tensor's dtype cannot be cast.
 */
int gmm_autocast(struct gmm_stream *stream, const struct gmm_list *src, uint32_t place,
		 uint32_t dtype, const struct gmm_cast_opts *opts, struct gmm_list **out);

/**
 * gmm_cast_cache_set_limit() - set the cast cache's budget in one place
 * @gmm: The context
 * @place: enum gmm_place
 * @bytes: The budget; 1 caches nothing, and 0 is the default: a quarter of the pool's limit
 *
 * The least recently used results are evicted first, and all are evicted before an allocation
 * fails. Results that a list or a graph holds count towards the budget, but are never evicted.
 *
 * Return: 0 or a negative errno.
 */
int gmm_cast_cache_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes);

/**
 * struct gmm_cast_cache_info - the cast cache's statistics in one place
 * @size: sizeof(struct gmm_cast_cache_info), set by the caller
 * @limit: See gmm_cast_cache_set_limit()
 * @results: How many are cached or in use, including by graphs
 * @bytes: Their sizes, each rounded up to 256
 * @hits: Results reused so far
 * @misses: Casts queued so far, not counting those that were captured
 */
struct gmm_cast_cache_info {
	size_t size;
	uint64_t limit;
	uint64_t results;
	uint64_t bytes;
	uint64_t hits;
	uint64_t misses;
};

/**
 * gmm_cast_cache_query() - describe the cast cache
 * @gmm: The context
 * @place: enum gmm_place
 * @info: Receives the result
 *
 * Return: 0 or a negative errno.
 */
int gmm_cast_cache_query(struct gmm *gmm, uint32_t place, struct gmm_cast_cache_info *info);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_CAST_H */
