/* SPDX-License-Identifier: MIT */
/*
 * A safetensors file: a little-endian 64-bit length, that much JSON, and then
 * the tensors' data with no gap, overlap or tail. Documentation/formats.rst
 * describes what gmm adds.
 */
#ifndef CHECKPOINT_SAFETENSORS_FORMAT_H
#define CHECKPOINT_SAFETENSORS_FORMAT_H

#include "core/checksum.h"
#include "core/util.h"

#define HEADER_MAX 100000000
#define INDEX_MAX 100000000
#define SHARDS_MAX 99999
/* The limit for all shards together, since an index can name one file in many ways. */
#define HEADERS_MAX 1000000000
#define METADATA_KEY "__metadata__"
#define SAFETENSORS_SUFFIX ".safetensors"
#define SINGLE_NAME "model" SAFETENSORS_SUFFIX
#define INDEX_SUFFIX ".index.json"

/* The version of the other "gmm." keys, which a reader must understand. */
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

/* Each tensor's data is divided into chunks of this size, and each has a checksum. */
#define CHUNK_SIZE (256 * KIB)

/* Adds the next non-empty tensor to a layout's digest, which starts as 0. */
uint64_t safetensors_layout_add(uint64_t digest, const char *name, uint32_t dtype, uint32_t ndim,
				const int64_t *shape);

/* A header's own checksum is JSON white space, which no tool that parses the header keeps. */
#define HEADER_SUM_SIZE 64
void safetensors_print_header_sum(char text[HEADER_SUM_SIZE], uint64_t sum);

#endif /* CHECKPOINT_SAFETENSORS_FORMAT_H */
