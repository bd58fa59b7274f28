/* SPDX-License-Identifier: MIT */
#ifndef FILE_CHECKPOINT_H
#define FILE_CHECKPOINT_H

#include <sys/stat.h>

#include <libgmm.h>

#include "core/error.h"
#include "file/format.h"
#include "file/json.h"

struct entry {
	const char *name; /* in the checkpoint's @header */
	int64_t *shape;
	uint32_t dtype, ndim;
	uint64_t begin, end; /* from the start of the data */
};

struct checkpoint_pair {
	const char *key;
	const json_t *value;
};

struct gmm_checkpoint {
	char *path;
	int fd;
	struct stat stat; /* when it was opened */
	uint64_t data_start;
	json_t *header;
	struct entry *entries; /* in the order of the data */
	size_t count;
	struct checkpoint_pair *metadata;
	size_t nr_metadata;
};

/* These leave it to the caller to name the file. */
int checkpoint_open(const char *path, struct gmm_checkpoint **out);
int checkpoint_read(const struct gmm_checkpoint *checkpoint, const struct entry *entry,
		    uint64_t offset, void *buf, size_t size);
int checkpoint_check_format(const struct gmm_checkpoint *checkpoint);
int checkpoint_check_unchanged(const struct gmm_checkpoint *checkpoint);

/* NULL if there is none. */
const struct entry *checkpoint_entry(const struct gmm_checkpoint *checkpoint, const char *name);
const char *checkpoint_value(const struct gmm_checkpoint *checkpoint, const char *key);

/* Reads and checks the header of a file that is open. */
int header_read(struct gmm_checkpoint *checkpoint);

/* If a file that starts with these bytes is some other well-known thing, says what to do. */
const char *sniff(const char *bytes, size_t size);

#endif /* FILE_CHECKPOINT_H */
