/* SPDX-License-Identifier: MIT */
/*
 * One file of a checkpoint. Error messages do not name it: the caller adds that.
 *
 * struct format_ops is implemented for safetensors and for torch.save's files.
 */
#ifndef CHECKPOINT_SHARD_H
#define CHECKPOINT_SHARD_H

#include "checkpoint/entry.h"
#include "checkpoint/metadata.h"
#include "io/source.h"

/* How many bytes at the start of a file tell its format. */
#define MAGIC_SIZE 64

/* Bytes of the source that have a CRC-32. Loads ignore it, since it would double their time. */
struct crc_range {
	const char *name; /* of a tensor in it */
	uint64_t offset, size;
	uint32_t crc;
};

struct shard {
	struct source *source;
	char magic[MAGIC_SIZE]; /* padded with zeroes */
	const struct format_ops *format; /* NULL if none matches */
	void *format_data;

	VEC(struct entry) entries; /* those with data, in the order of the data */
	VEC(int64_t) dims; /* their shapes */
	struct entry_table names; /* of @entries, and of the views that an index may name */
	VEC(struct view) views;
	struct metadata metadata;
	struct metadata copies; /* for each stored copy of a tied tensor, the original's name */
	struct metadata unsupported; /* for each tensor that can be no entry, what it is */
	VEC(struct crc_range) crcs;
	uint64_t more_header_size; /* what read_header() has cost beyond header_size() */
	struct base_span *_Atomic span; /* what the last strided read has left for the next */

	uint32_t flags; /* enum gmm_entry_flags */
	bool has_header_sum; /* and it matches, so the header is as gmm wrote it */
	bool in_set; /* it is known to be from the same save as the other shards */
	uint64_t header_sum;
	/* How the header contradicts itself, by damage or a rewrite; or NULL. */
	const char *mismatch;
};

/* A checkpoint format. detect.c lists them. */
struct format_ops {
	bool (*match)(const char magic[MAGIC_SIZE]);
	/* Returns how many bytes read_header() will read, as far as a file's start tells. */
	uint64_t (*header_size)(const char magic[MAGIC_SIZE]);
	/* Fills in the shard from @entries on. release() follows, also on failure. */
	int (*read_header)(struct shard *shard);
	void (*release)(void *format_data);
};

extern const struct format_ops safetensors_format, torch_format;
/* Ends with NULL. The first is the default, whose error describes a file of no known format. */
extern const struct format_ops *const checkpoint_formats[];

/* Takes ownership of @source, and finds its format. Close the shard on failure too. */
int shard_open(struct shard *shard, struct source *source);
int shard_read_header(struct shard *shard);
/* Refuses a file of another format, before anything parses it. */
int shard_check_safetensors(const struct shard *shard);
void shard_close(struct shard *shard);

/* Returns the value of a key of the metadata, or NULL. */
const char *shard_value(const struct shard *shard, const char *key);
/* Returns -EOPNOTSUPP if a newer libgmm wrote keys that this one does not understand. */
int shard_check_version(const struct shard *shard);

/* Returns what to tell the user if @magic starts a well-known other kind of file; else NULL. */
const char *checkpoint_detect_other(const char magic[MAGIC_SIZE]);
/* Returns how many bytes at the start of @magic are a byte order mark and white space. */
size_t checkpoint_text_start(const char magic[MAGIC_SIZE]);

#endif /* CHECKPOINT_SHARD_H */
