/* SPDX-License-Identifier: MIT */
/*
 * A distributed checkpoint opens as one shard, whose source assembles each tensor from its
 * *chunks*: the boxes of it that the ranks have saved. A *block* is the part of a chunk that one
 * checksum covers. Documentation/formats.rst describes the files.
 *
 * A chunk and its tensor are both row-major, so the bytes of a chunk that fall into any range of
 * the tensor are one range of the chunk.
 */
#ifndef CHECKPOINT_DISTRIBUTED_INTERNAL_H
#define CHECKPOINT_DISTRIBUTED_INTERNAL_H

#include "checkpoint/shard.h"
#include "core/list.h"
#include "json/jansson.h"
#include "json/tokenizer.h"

/* The tensor that describes a training state, and the latest version of its text. */
#define STRUCTURE_NAME "libgmm.state"
#define STRUCTURE_VERSION 2

struct rank_file {
	const char *name;
	struct shard shard;
	/* It has been read since it was last found unchanged, unless these are equal. */
	_Atomic uint64_t reads, checked;
};

struct tensor_chunk {
	int64_t *offsets; /* in one allocation with @sizes */
	const int64_t *sizes;
	size_t file;
	const struct entry *stored;
	uint64_t first; /* its first byte in the tensor */
	uint64_t reach; /* the furthest end of it and of the chunks before it */
	struct list blocks; /* those in the cache */
};

struct whole_tensor {
	struct entry entry;
	/* As the manifest counts them, so that an element is whole bytes. */
	uint32_t ndim;
	int64_t *shape;
	VEC(struct tensor_chunk) chunks; /* those that are not empty, sorted by @first */
};

/* An item that is not a tensor. */
struct value_item {
	const char *name;
	size_t file;
};

struct block_cache {
	struct list lru; /* the oldest first */
	size_t bytes, limit;
};

struct assembly {
	struct source base;
	struct source *manifest;
	VEC(char *) strings; /* that the names and the metadata point into */
	VEC(struct whole_tensor) tensors; /* sorted by their offsets in @base */
	VEC(struct value_item) values;
	VEC(struct rank_file) files;
	struct block_cache cache;
};

/* state.c: parses the structure of a training state. A surprise sets the tokenizer's problem. */

static inline bool distributed_expect(struct tokenizer *t, bool condition)
{
	if (!condition && !t->problem)
		t->problem = "a value is missing or has the wrong type";
	return condition && !t->problem;
}

/* Reads the text, which the caller frees, without verifying it. */
int distributed_read_structure(const struct entry *entry, char **text);
/* Verifies the text. Call it before the text is parsed in place. */
int distributed_verify_structure(const struct entry *entry, const char *text);
/* Returns a tokenizer at the state, and sets *@version to that of the structure. */
struct tokenizer distributed_find_state(const char *text, uint64_t *version);
int distributed_check_version(uint64_t version, uint64_t latest);
/* Moves to the value of ["TAG", VALUE, ...]. distributed_leave() skips what follows that value. */
bool distributed_enter(struct tokenizer *t, const char *tag);
void distributed_leave(struct tokenizer *t);
/* Move to item @index of a list, or to that value of a dict. Return false after the end. */
bool distributed_next_item(struct tokenizer *t, size_t index);
bool distributed_next_pair(struct tokenizer *t, size_t index, struct token *key);
/* Skips a dict. Sets @values to where those of @keys start, or to NULL. @keys ends with NULL. */
void distributed_find_keys(struct tokenizer *t, const char *const *keys, const char **values);

/* manifest.c */

/* Returns whether @text is the structure of a manifest, of any version. */
bool distributed_is_manifest(const char *text);
/* Fills in the tensors, the values and the files' names, which point into @text. */
int distributed_parse_manifest(struct assembly *a, char *text);

/* values.c */

/* Adds the values to @metadata, and the tensors inside them to those of @a. */
int distributed_add_values(struct assembly *a, struct metadata *metadata);

/* tiling.c */

/*
 * Sorts the chunks, and checks that they tile the tensor. Raises *@width to the most side by side.
 */
int distributed_tile(struct whole_tensor *t, size_t *width);
/* Returns how many bytes of the chunk are before @offset in the tensor. */
uint64_t distributed_bytes_before(const struct whole_tensor *t, const struct tensor_chunk *c,
				  uint64_t offset);
/* Returns the offset in the tensor of byte @at of the chunk. */
uint64_t distributed_offset_of(const struct whole_tensor *t, const struct tensor_chunk *c,
			       uint64_t at);
/* Copies @size bytes of the chunk, from @at on, to their places. @to is that of the first. */
void distributed_scatter(const struct whole_tensor *t, const struct tensor_chunk *c, uint64_t at,
			 char *to, const char *data, size_t size);

/* block_cache.c */

struct cached_block;

void distributed_cache_init(struct block_cache *cache, size_t width);
void distributed_cache_clear(struct block_cache *cache);
/* Reads and verifies whole blocks, past the cache. */
int distributed_read_blocks(const struct entry *stored, uint64_t at, char *buf, size_t size);
/* Returns the verified block at @at. It stays in *@data until distributed_put_block(). */
int distributed_get_block(struct block_cache *cache, struct tensor_chunk *c, uint64_t at,
			  struct cached_block **out, const char **data);
/* @used is how many of its bytes the caller has taken. */
void distributed_put_block(struct block_cache *cache, struct cached_block *block, size_t used);

/* source.c */

/* Returns an empty assembly, for source_close(); or NULL. */
struct assembly *distributed_new_assembly(struct source *manifest);
/* Gives @string to the assembly. Returns it; or NULL, with a message, if memory has run out. */
char *distributed_keep(struct assembly *a, char *string);

#endif /* CHECKPOINT_DISTRIBUTED_INTERNAL_H */
