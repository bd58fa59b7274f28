/* SPDX-License-Identifier: MIT */
/*
 * The recorder's internals. An image's *owner* is the module or library that was loaded from it.
 *
 * Whatever fails here, the application's call is forwarded unchanged and returns the driver's
 * result. At worst an image is unknown; a wrong one is never returned.
 */
#ifndef GMM_RECORD_H
#define GMM_RECORD_H

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

#include "intercept.h"

/* image.c */
/* The image is unknown if @bytes is NULL. */
struct image {
	const void *bytes;
	size_t size;
	bool copied;
};

struct image image_from_memory(const void *code, bool preserved);
struct image image_from_file(const char *path, const struct stat *before);
bool image_ignores_options(struct image image, unsigned int count, const CUjit_option *options);
void image_free(struct image image);

/* image_table.c */
enum owner {
	OWNER_MODULE,
	OWNER_LIBRARY,
	OWNER_LIBRARY_MODULE, /* a library's module, recorded only for its variables */
};

struct record {
	enum owner owner;
	const void *handle;
	struct image image;
	/*
	 * The context's id, since a module is destroyed silently with it. For a library, @module's.
	 */
	unsigned long long context;
	CUmodule module; /* a library's, once it has been found */
	bool globals; /* the address of a variable has been requested */
};

void table_put(struct record record);
bool table_get(enum owner owner, const void *handle, struct record *out);
struct record table_remove(enum owner owner, const void *handle);
void table_note_globals(enum owner owner, const void *handle, unsigned long long context);
bool table_find_library(CUmodule module, unsigned long long context,
			bool (*owns)(CUlibrary, void *), void *data, struct record *out);
void table_disable(void);

/* kernel_lookup.c */
unsigned long long context_id(void);

#endif /* GMM_RECORD_H */
