/* SPDX-License-Identifier: MIT */
#ifndef FILE_SAVE_H
#define FILE_SAVE_H

#include "file/json.h"
#include "file/transfer.h"

/* A dense tensor to be written. */
struct item {
	const char *name;
	uint32_t dtype, ndim;
	const int64_t *shape;
	struct extent data; /* its offset is not used */
};

/* Writes a safetensors file to @fd. Sorts @items, and adds the format's version to @metadata. */
int write_items(struct gmm *gmm, int fd, struct item *items, size_t count, json_t *metadata);

#endif /* FILE_SAVE_H */
