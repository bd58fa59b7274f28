/* SPDX-License-Identifier: MIT */
/*
 * Copies part of a view that is not dense into row-major order. @offset and @size count bytes in
 * that order, and need not be whole elements. @size is not 0.
 */
#ifndef CHECKPOINT_STRIDED_H
#define CHECKPOINT_STRIDED_H

#include <libgmm.h>

/* Gets a range of the base that has those bytes. For the whole view it is exact. */
void strided_span(const struct gmm_tensor *view, uint64_t offset, uint64_t size, uint64_t *start,
		  uint64_t *end);
/* @span has the base's bytes from @span_start on, and at least the range from strided_span(). */
void strided_gather(const struct gmm_tensor *view, uint64_t offset, uint64_t size, const char *span,
		    uint64_t span_start, char *buf);

#endif /* CHECKPOINT_STRIDED_H */
