/* SPDX-License-Identifier: MIT */
/* What a cast command asks of a backend. */
#ifndef DEVICE_CAST_H
#define DEVICE_CAST_H

#include <stdbool.h>

#include <libgmm/tensor.h>

/*
 * One tensor's cast. Its dtypes are a pair that is offered, or are equal, and
 * then whole bytes are moved unchanged. Both sides are aligned to their elements.
 *
 * Dimensions are merged as far as both sides allow, none has size 1 unless it is
 * the only one, and they are in falling order of the destination's strides.
 */
struct cast {
	char *dst;
	const char *src;
	uint64_t count; /* elements; never 0 */
	uint8_t to, from; /* enum gmm_dtype */
	bool saturate; /* F8_E4M3 overflows to its largest value, and not to NaN */
	uint8_t ndim; /* at least 1 */
	uint64_t shape[GMM_MAX_DIMS];
	uint64_t dst_strides[GMM_MAX_DIMS], src_strides[GMM_MAX_DIMS]; /* in elements */
};

/* A backend needs no memory of its own for a command of up to so many casts. */
#define CASTS_INLINE 5

/* The dimension along which the source is densest. It is the last unless the cast transposes. */
static inline unsigned int cast_source_dim(const struct cast *cast)
{
	unsigned int best = cast->ndim - 1;

	for (unsigned int d = best; d--;)
		if (cast->src_strides[d] && cast->src_strides[d] < cast->src_strides[best])
			best = d;
	return best;
}

#endif /* DEVICE_CAST_H */
