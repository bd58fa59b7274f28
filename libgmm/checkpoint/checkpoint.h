/* SPDX-License-Identifier: MIT */
/* An open checkpoint: its shards, and one list of all their tensors. */
#ifndef CHECKPOINT_CHECKPOINT_H
#define CHECKPOINT_CHECKPOINT_H

#include "checkpoint/shard.h"

struct gmm_checkpoint {
	char *path; /* of its file or its index */
	struct shard *shards;
	size_t nr_shards;
	const struct shard *suspect; /* a shard with a mismatch, or NULL */
	VEC(struct entry *) entries;
	/* The unlisted bases. Their indices follow those of @entries, after a gap of one. */
	VEC(struct entry *) bases;
	struct entry_table names; /* of both */
	VEC(struct view) copies; /* the ties that replace entries which are stored copies */
	const struct metadata *metadata; /* the only shard's, or @merged_metadata */
	struct metadata merged_metadata;
	char *unsupported; /* names the tensors that can be no entries; or NULL */
	struct component *components; /* of a pipeline */
	bool only_safetensors;
};

/* The first key of the metadata, if there are such tensors. */
#define UNSUPPORTED_KEY "gmm.unsupported"

/* Returns NULL if neither an entry nor an unlisted base has @index. */
static inline struct entry *checkpoint_at(const struct gmm_checkpoint *checkpoint, size_t index)
{
	const size_t count = checkpoint->entries.count;

	if (index < count)
		return checkpoint->entries.at[index];
	return index - count - 1 < checkpoint->bases.count ?
		       checkpoint->bases.at[index - count - 1] :
		       NULL;
}

/* Reads bytes of a tensor or view. The error message does not name the file. */
int checkpoint_read(const struct entry *entry, uint64_t offset, void *buf, size_t size,
		    bool verify);
/* If @verify, returns -EBADMSG for a header that may be damaged. Does not name the file. */
int checkpoint_check_header(const struct gmm_checkpoint *checkpoint, bool verify);
/* As checkpoint_check_header(), and also checks each shard's version. */
int checkpoint_check_readable(const struct gmm_checkpoint *checkpoint, bool verify);

/* Sets @unsupported. */
int checkpoint_list_unsupported(struct gmm_checkpoint *checkpoint);
/* Refuses a load of every tensor if some are unsupported. Does not name the file. */
int checkpoint_check_complete(const struct gmm_checkpoint *checkpoint);
/* Returns -ENOENT, and says why no entry has @name. Does not name the file. */
int checkpoint_fail_missing(const struct gmm_checkpoint *checkpoint, const char *name);

/* Checks the arguments of a public call that takes an index. */
int checkpoint_entry_at(const struct gmm_checkpoint *checkpoint, size_t index,
			const struct entry **out);
/* Returns NULL if there is no such tensor or unlisted base. */
const struct entry *checkpoint_entry(const struct gmm_checkpoint *checkpoint, const char *name);

/* Finds the file or index that @path stands for. @variant may be NULL. The caller frees *@out. */
int checkpoint_locate(const char *path, const char *variant, char **out);
/* As gmm_checkpoint_open(), for a file that only gmm writes. */
int checkpoint_open_safetensors(const char *path, struct gmm_checkpoint **out);
/* Opens a file or an index. Takes ownership of @source, also on failure. */
int checkpoint_open_source(struct source *source, struct gmm_checkpoint **out);
/* Refuses shards that are from different saves. */
int checkpoint_check_same_save(struct gmm_checkpoint *checkpoint);
/* Points the name of each stored copy to a tie. All entries with data must be in @names. */
int checkpoint_tie_copies(struct gmm_checkpoint *checkpoint);

#endif /* CHECKPOINT_CHECKPOINT_H */
