/* SPDX-License-Identifier: MIT */
/*
 * The recorder's internals. An image's owner is the module or library that was loaded from it.
 *
 * Whatever goes wrong here, the caller's call is made as it was asked for and gives what the
 * driver gave. The only loss is that an image is unknown, and a wrong one is never given.
 */
#ifndef GMM_RECORD_H
#define GMM_RECORD_H

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

#define EXPORT __attribute__((visibility("default")))

/* image.c */

/* It is unknown if @bytes is NULL. */
struct image {
	const void *bytes;
	size_t size;
	bool copied;
};

struct image image_from_memory(const void *code, bool preserved);
struct image image_from_file(const char *path, const struct stat *before);
bool image_ignores_options(struct image image, unsigned int count, const CUjit_option *options);
void image_free(struct image image);

/* table.c */

enum owner {
	OWNER_MODULE,
	OWNER_LIBRARY,
	OWNER_LENT, /* a library's module, noted only for its variables */
};

struct record {
	enum owner owner;
	const void *handle;
	struct image image;
	/* A module dies unannounced with its context. For a library, that of @module. */
	unsigned long long context;
	CUmodule module; /* a library's, once it has been found */
	bool globals;
};

void table_put(struct record record);
bool table_get(enum owner owner, const void *handle, struct record *out);
bool table_take(enum owner owner, const void *handle, struct record *out);
void table_note_globals(enum owner owner, const void *handle, unsigned long long context);
bool table_find_lender(CUmodule module, unsigned long long context,
		       bool (*lends)(CUlibrary, void *), void *data, struct record *out);
void table_distrust(void);

/* calls.c */

void *calls_export(const char *symbol);
void *calls_wrap(const char *symbol, void *function);

/* dlsym.c */

void *driver_symbol(const char *symbol);
void *next_symbol(const char *symbol);

/* find.c */

unsigned long long context_id(void);

#endif /* GMM_RECORD_H */
