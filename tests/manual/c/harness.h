/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the manual's fragments of C leave out. The fragment with ":name: NAME" is written to
 * NAME.inc, and EXAMPLE(NAME) sets it up, includes it and checks the result. Each
 * runs in a process of its own, in the order of its page, and in a directory with the sample files.
 */
#ifndef HARNESS_H
#define HARNESS_H

#include <assert.h>
#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <libgmm.h>

#define EXAMPLE(name)              \
	void example_##name(void); \
	void example_##name(void)

#define X_COUNT 1024

extern struct gmm *gmm;
extern struct gmm_stream *stream;
/* Both have X_COUNT floats on the device. @x is all ones, and @y all zeros. */
extern struct gmm_tensor x, y;

void check(int ret);
void skip(const char *why) __attribute__((noreturn));
struct gmm_info context_info(void);

/* Another tensor like @x. */
struct gmm_tensor filled(float value);
/* An element of a dense F32 or BF16 tensor, once the stream has finished. */
float element(const struct gmm_tensor *tensor, size_t index);
struct gmm_list *loaded(const char *path);

#endif /* HARNESS_H */
