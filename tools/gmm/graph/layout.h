/* SPDX-License-Identifier: MIT */
/* A *layout* is a tensor's dtype, shape and strides, of which none is negative. */
#ifndef GMM_LAYOUT_H
#define GMM_LAYOUT_H

#include <stdbool.h>

#include <libgmm.h>

/* The bytes from its first element through its last, or -1 if those are too many to count. */
int64_t layout_span(const struct gmm_tensor *layout);
bool layout_is_dense(const struct gmm_tensor *layout);

/* As in "F32 [2, 3]", with the strides unless it is dense. */
#define LAYOUT_TEXT_MAX (32 + 2 * GMM_MAX_DIMS * sizeof("9223372036854775807, "))
const char *layout_text(const struct gmm_tensor *layout, char buf[LAYOUT_TEXT_MAX]);
#define text_of(layout) layout_text(layout, (char[LAYOUT_TEXT_MAX]){})

/*
 * Spreads row-major elements of whole bytes over layout_span() bytes at @dst. False if
 * the strides give one place to elements that differ.
 */
bool layout_scatter(const struct gmm_tensor *layout, char *dst, const char *src);

#endif /* GMM_LAYOUT_H */
