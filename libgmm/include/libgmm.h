/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_H
#define LIBGMM_H

#include <stddef.h>

size_t gmm_escape(char *buf, size_t size, const char *text);

#endif /* LIBGMM_H */
