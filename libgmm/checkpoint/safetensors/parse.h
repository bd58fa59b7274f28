/* SPDX-License-Identifier: MIT */
/*
 * Parses the JSON of a header, and the JSON inside gmm's metadata values. Strings are decoded in
 * place and unknown values are skipped, so memory stays within a small multiple of the text.
 */
#ifndef CHECKPOINT_SAFETENSORS_PARSE_H
#define CHECKPOINT_SAFETENSORS_PARSE_H

#include "checkpoint/shard.h"
#include "json/tokenizer.h"

/* The format_data of a shard: the text that its names and values point into. */
struct header_text {
	char *header;
	char *views, *copies; /* copies of those metadata values, or NULL */
};

/* Fills in the shard's entries, dims and metadata. Offsets count from the start of the data. */
int safetensors_parse_header(struct shard *shard, char *text, size_t length);

/*
 * Parses the metadata value of @key, if there is one, as an object. *@text is the copy that @map
 * points into, which the caller frees. Unless @strings, a value in @map is unparsed JSON.
 */
int safetensors_parse_value(const struct shard *shard, const char *key, bool strings, char **text,
			    struct metadata *map);

/* Reads a string in place. Returns NULL for another value, or for a string with a NUL in it. */
const char *safetensors_parse_name(struct tokenizer *t);
/* Reads a key in place. Returns its index in @names, or that of the NULL which ends them. */
size_t safetensors_parse_field(struct tokenizer *t, const char *const *names);
/* Reads an array of sizes, and stores the first @capacity. Returns how many it has, or -1. */
ssize_t safetensors_parse_sizes(struct tokenizer *t, int64_t *sizes, size_t capacity);

/* Reads gmm's own keys from the metadata. */
int safetensors_read_gmm_keys(struct shard *shard);
/* Reads the views. If another tool has @rewritten the file, drops those that no longer hold. */
int safetensors_read_views(struct shard *shard, bool rewritten);

#endif /* CHECKPOINT_SAFETENSORS_PARSE_H */
