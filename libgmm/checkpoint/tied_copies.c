// SPDX-License-Identifier: MIT
/* Restores ties whose data was stored under each name, for the sake of other readers. */
#include <string.h>

#include "checkpoint/checkpoint.h"

/* Returns 1 if they are equal. */
static int same_bytes(const struct entry *a, const struct entry *b)
{
	const uint64_t bytes = a->size, room = min_u64(bytes, CHUNK_SIZE);
	char *buf = new_array(room, 2);
	int ret = buf ? 1 : no_memory();

	for (uint64_t at = 0; ret == 1 && at < bytes; at += room) {
		size_t size = min_u64(room, bytes - at);

		ret = checkpoint_read(a, at, buf, size, false)		      ?:
			      checkpoint_read(b, at, buf + room, size, false) ?:
			      !memcmp(buf, buf + room, size);
	}
	free(buf);
	return ret;
}

/* Returns 1 if they are equal. Reads the data only if another tool may have changed it. */
static int still_equal(const struct entry *copy, const struct entry *original)
{
	const struct shard *ours = copy->shard, *theirs = original->shard;

	if (copy->dtype != original->dtype || copy->ndim != original->ndim ||
	    copy->ndim > GMM_MAX_DIMS ||
	    memcmp(copy->shape, original->shape, copy->ndim * sizeof(*copy->shape)) != 0)
		return 0;
	if (copy->sums && original->sums)
		return !memcmp(copy->sums, original->sums,
			       div_up(copy->size, CHUNK_SIZE) * SUM_DIGITS);
	if (ours == theirs ? ours->has_header_sum : ours->in_set && theirs->in_set)
		return 1;
	return same_bytes(copy, original);
}

static int tie_copy(struct gmm_checkpoint *checkpoint, struct shard *shard, const char *name,
		    const char *original_name)
{
	const struct entry *original = checkpoint_entry(checkpoint, original_name);
	struct entry **slot = entry_table_slot(&checkpoint->names, name);
	struct view *view = &checkpoint->copies.at[checkpoint->copies.count];
	int ret;

	if (!*slot || (*slot)->shard != shard || (*slot)->view || !original || original->view ||
	    metadata_find(&original->shard->copies, original_name))
		return 0;
	ret = still_equal(*slot, original);
	if (ret <= 0)
		return ret;

	*view = (struct view){ { (*slot)->name, .shard = shard }, .copy = *slot };
	if (!entry_tie(view, original)) {
		*slot = &view->entry;
		checkpoint->copies.count++;
	}
	return 0;
}

int checkpoint_tie_copies(struct gmm_checkpoint *checkpoint)
{
	size_t count = 0;
	int ret;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		count += checkpoint->shards[i].copies.pairs.count;
	/* Names point into the array, so it must not move. Only an entry with data can be a copy. */
	ret = vec_reserve(&checkpoint->copies, min_u64(count, checkpoint->names.mask));
	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		struct shard *shard = &checkpoint->shards[i];

		for (size_t k = 0; k < shard->copies.pairs.count && !ret; k++)
			ret = tie_copy(checkpoint, shard, shard->copies.pairs.at[k].key,
				       shard->copies.pairs.at[k].value);
	}
	return ret;
}
