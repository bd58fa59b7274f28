/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A harness runs in a folder of its own, which seeds.c has filled. It aborts if
 * a check fails, and libFuzzer then keeps the input.
 */
#ifndef FUZZ_H
#define FUZZ_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>
#include <libgmm.h>

/* A *bundle* is a graph file as text: its kind, and then this, a name, "\n" and bytes, repeated. */
#define BUNDLE_MARK "\n@@"
/* The most that an input may have allocated for its data. */
#define DATA_MAX (1 << 20)

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

__attribute__((noreturn)) void check_failed(const char *file, int line, const char *what);
#define CHECK(what) ((what) ? (void)0 : check_failed(__FILE__, __LINE__, #what))

/* Whether a call has failed, which it must then have explained. */
bool refused(int ret);

struct bytes {
	char *at; /* with a NUL behind them, and to be freed */
	size_t size;
};

void put_file(const char *path, const void *bytes, size_t size);
/* NULL bytes if it is missing. */
struct bytes get_file(const char *path);
/* Frees both. */
void check_same(struct bytes a, struct bytes b);

/* With one thread, so that a run can be repeated, and with small pools. */
struct gmm *open_context(const char *device);

/* All that a checkpoint says without its data, as text. */
struct bytes list_checkpoint(const struct gmm_checkpoint *checkpoint);
/* Verifies and loads it, whole and in slices, and compares that with plain reads. */
void use_checkpoint(struct gmm *gmm, const struct gmm_checkpoint *checkpoint);

#endif /* FUZZ_H */
