/* SPDX-License-Identifier: MIT */
/* The cast of a checkpoint's data, which never turns a finite value into infinity or NaN. */
#ifndef LOAD_CHECKED_CAST_H
#define LOAD_CHECKED_CAST_H

#include "checkpoint/entry.h"

/*
 * Casts @count dense, aligned elements of @entry from @src to @dst, or only checks them if @dst
 * is NULL. Returns -ERANGE for one that is too large, unless @saturate.
 */
int checked_cast(void *dst, uint32_t to, const void *src, const struct entry *entry, size_t count,
		 bool saturate);

bool checked_cast_may_overflow(uint32_t to, uint32_t from);

#endif /* LOAD_CHECKED_CAST_H */
