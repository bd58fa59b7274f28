/* SPDX-License-Identifier: MIT */
/* A layout is a tensor's dtype, shape and strides. These take one that the library has checked. */
#ifndef GMM_LAYOUT_H
#define GMM_LAYOUT_H

#include "cli.h"

/* Returns the number of bytes from its first element to the end of its last. */
int64_t layout_span(const struct gmm_tensor *layout);
bool layout_is_dense(const struct gmm_tensor *layout);

/* Formats it as in "F32 [2, 3]", with the strides unless it is dense. */
#define LAYOUT_TEXT_MAX (32 + 2 * GMM_MAX_DIMS * sizeof("9223372036854775807, "))
const char *layout_text(const struct gmm_tensor *layout, char buf[LAYOUT_TEXT_MAX]);
#define text_of(layout) layout_text(layout, (char[LAYOUT_TEXT_MAX]){})
/* Reads the keys "dtype", "shape" and "strides" of a description into @out, and returns that. */
struct gmm_tensor *layout_from_json(const json_t *json, struct gmm_tensor *out);
#define text_of_json(json) text_of(layout_from_json(json, &(struct gmm_tensor){}))

/*
 * Scatters row-major elements of whole bytes over layout_span() bytes at @dst. Returns false if
 * elements that differ have the same address.
 */
bool layout_scatter(const struct gmm_tensor *layout, char *dst, const char *src);

#endif /* GMM_LAYOUT_H */
