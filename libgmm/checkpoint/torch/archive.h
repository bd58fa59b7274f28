/* SPDX-License-Identifier: MIT */
/* A zip archive in a source, read with minizip. */
#ifndef CHECKPOINT_TORCH_ARCHIVE_H
#define CHECKPOINT_TORCH_ARCHIVE_H

#include "checkpoint/torch/torch_file.h"

#define ARCHIVE_MEMBERS_MAX 1000000

struct archive_member {
	const char *name;
	uint64_t size, packed_size;
	uint32_t crc; /* 0 if the writer has computed none */
	bool stored; /* neither compressed nor encrypted */
	uint64_t position, number; /* in the central directory */
	uint64_t far_header; /* its local header's offset, if that needs 64 bits */
	uint64_t offset; /* of its data, after archive_locate() */
};

struct archive;

int archive_open(struct source *source, struct archive **out);
void archive_close(struct archive *archive);
/* Returns the name of the first member, or "". */
const char *archive_first_name(const struct archive *archive);
/* Returns NULL if there is no such member. */
struct archive_member *archive_find(const struct archive *archive, const char *name);
/* Reads a whole member into memory, which the caller frees, and checks its CRC-32. */
int archive_read(struct archive *archive, const struct archive_member *member, char **out);
/* Sets the offsets of stored members. Checks that they are inside the source and disjoint. */
int archive_locate(struct archive *archive, struct archive_member **members, size_t count);

#endif /* CHECKPOINT_TORCH_ARCHIVE_H */
