/* SPDX-License-Identifier: MIT */
/* One safetensors file, on disk or in memory. These calls leave it to the caller to name it. */
#ifndef CHECKPOINT_SHARD_H
#define CHECKPOINT_SHARD_H

#include <sys/stat.h>
#include <sys/uio.h>

#include <libgmm.h>

#include "core/error.h"
#include "core/vec.h"
#include "checkpoint/safetensors/format.h"
#include "json/jansson.h"

struct entry {
	const char *name;
	const int64_t *shape;
	uint32_t dtype, ndim;
	uint64_t begin, end; /* from the start of the data; in a view, 0 and its dense size */
	struct shard *shard;
	const char *sums; /* of its chunks, or NULL */
	const struct view *view; /* NULL if it has data */
	size_t index; /* in the checkpoint */
	uint32_t view_roles; /* what the names of its views say of it; see exempt.c */
};

struct view {
	struct entry entry;
	const struct entry *base;
	struct gmm_tensor tensor; /* with its offset in @base */
	bool tied;
	struct entry *copy; /* of a tie that has data of its own too, or NULL */
};

/* Entries by name. All zeroes is an empty table without room. */
struct names {
	struct entry **slots;
	size_t mask;
};

int names_reserve(struct names *names, size_t count);
/* The slot that has the name, or else where it would go. */
struct entry **names_slot(const struct names *names, const char *name);

struct shard {
	char *path;
	int fd; /* -1 if it is in @memory */
	const char *memory;
	uint64_t size, data_start;
	struct stat stat; /* when it was opened */
	atomic_bool no_direct; /* its file system has refused direct I/O */

	/* The names point into one of these two. */
	char *text;
	json_t *header;
	json_t *metadata; /* an object of strings, or NULL */
	VEC(struct entry) entries; /* in the order of the data */
	VEC(int64_t) dims; /* their shapes, in the order of the header */
	struct names names;

	uint32_t flags; /* enum gmm_entry_flags */
	bool has_header_sum; /* which matches, so the header is as gmm wrote it */
	bool in_set; /* it is known to be of one save with the other shards */
	uint64_t header_sum;
	/* If set, how its header contradicts itself: that is either damage or a rewrite. */
	const char *mismatch;
	json_t *copies; /* the original of each, or NULL */
	json_t *view_names;
	VEC(struct view) views;
};

/* As openat(). It waits for the holder of a lease to give way, but not for a FIFO's writer. */
int open_to_read(int folder, const char *path);
/* Reports errno after that. */
int fail_open(void);

/* @path is taken over. Close the shard on failure too. */
int shard_open_file(struct shard *shard, char *path);
void shard_close(struct shard *shard);

/* Uses @iov up. */
int shard_readv(const struct shard *shard, struct iovec *iov, int count, uint64_t offset);
int shard_read(const struct shard *shard, void *buf, size_t size, uint64_t offset);
int shard_check_format(const struct shard *shard);
int shard_check_unchanged(const struct shard *shard);
const char *shard_value(const struct shard *shard, const char *key);

/* Reads and checks the header, and what gmm has added to it. */
int header_read(struct shard *shard);
/* Parses @text in place. False, leaving the shard in any state, unless it is plain and well formed. */
bool header_scan(struct shard *shard, char *text, size_t length);
int extras_read(struct shard *shard);
/* Refuses a view that does not fit. */
int views_read(struct shard *shard);
/* For a file that another tool has rewritten: keeps those that still mean what they did. */
int views_recover(struct shard *shard);
/* Makes @view a tie of @base, whose rank is at most GMM_MAX_DIMS. Leaves its name and shard. */
int view_tie(struct view *view, const struct entry *base);
/* Parses the value of @key. *@out is NULL if the key is absent. */
int shard_parse_value(const struct shard *shard, const char *key, json_t **out);

/* Checks the chunk at @offset of an entry's data, if it has a checksum. */
int entry_verify(const struct entry *entry, uint64_t offset, const void *chunk, size_t size);

static inline uint64_t entry_bytes(const struct entry *entry)
{
	return entry->end - entry->begin;
}

/* If a file that starts with these bytes is some other well-known thing, says what to do. */
const char *sniff(const char *bytes, size_t size);
/* How many of them are a byte order mark and white space. */
size_t text_lead(const char *bytes, size_t size);

#endif /* CHECKPOINT_SHARD_H */
