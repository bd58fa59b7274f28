/* SPDX-License-Identifier: MIT */
/*
 * A safetensors file: a little-endian 64-bit length, that much JSON, and then
 * the tensors' data with no gap, overlap or tail. Documentation/formats.rst
 * describes what gmm adds.
 */
#ifndef CHECKPOINT_SAFETENSORS_FORMAT_H
#define CHECKPOINT_SAFETENSORS_FORMAT_H

#include "core/util.h"

#define HEADER_MAX 100000000
#define INDEX_MAX 100000000
#define SHARDS_MAX 99999
/* Of all shards together, since an index can name one file in many ways. */
#define HEADERS_MAX 1000000000
#define METADATA_KEY "__metadata__"
#define SINGLE_NAME "model.safetensors"
#define INDEX_SUFFIX ".index.json"

/* What a reader must understand of the other "gmm." keys. */
#define FORMAT_KEY "gmm.format"
#define FORMAT_VERSION "1"
#define LAYOUT_KEY "gmm.layout"
#define CHECKSUMS_KEY "gmm.checksums"
#define VIEWS_KEY "gmm.views"
#define VIEWS_SUM_KEY "gmm.views_checksum"
#define BASE_SHAPES_KEY "gmm.base_shapes"
#define COPIES_KEY "gmm.copies"
#define HEADER_SUM_KEY "gmm.header_checksum"
#define SHARD_COUNT_KEY "gmm.shard_count"
#define SHARD_SUMS_KEY "gmm.shard_checksums"
#define DATA_SUM_KEY "gmm.data_checksum"

/* Each tensor's data is cut into *chunks* of this size, and each has a checksum. */
#define CHUNK_SIZE (256 * KIB)
#define SUM_DIGITS 16

uint64_t checksum(const void *bytes, size_t size);

/* Takes the next tensor with data into a layout's digest, which starts as 0. */
uint64_t layout_add(uint64_t digest, const char *name, uint32_t dtype, uint32_t ndim,
		    const int64_t *shape);

/* Without a NUL. */
void sum_print(char text[SUM_DIGITS], uint64_t sum);

/* A header's own checksum is JSON white space, which no tool that parses the header keeps. */
#define HEADER_SUM_SIZE 64
void header_sum_print(char text[HEADER_SUM_SIZE], uint64_t sum);

#endif /* CHECKPOINT_SAFETENSORS_FORMAT_H */
