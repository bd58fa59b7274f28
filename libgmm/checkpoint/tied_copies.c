// SPDX-License-Identifier: MIT
/* Finds the tensors that were tied, and are stored under each name for other readers' sake. */
#include <string.h>

#include "checkpoint/checkpoint.h"

/* Returns 1 if so. */
static int same_bytes(const struct entry *a, const struct entry *b)
{
	const uint64_t bytes = entry_bytes(a), room = min_u64(bytes, CHUNK_SIZE);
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

/* Returns 1 if so. The data is read only if another tool may have changed it. */
static int still_equal(const struct entry *copy, const struct entry *original)
{
	const struct shard *ours = copy->shard, *theirs = original->shard;

	if (copy->dtype != original->dtype || copy->ndim != original->ndim ||
	    copy->ndim > GMM_MAX_DIMS ||
	    memcmp(copy->shape, original->shape, copy->ndim * sizeof(*copy->shape)) != 0)
		return 0;
	if (copy->sums && original->sums)
		return !memcmp(copy->sums, original->sums,
			       div_up(entry_bytes(copy), CHUNK_SIZE) * SUM_DIGITS);
	if (ours == theirs ? ours->has_header_sum : ours->in_set && theirs->in_set)
		return 1;
	return same_bytes(copy, original);
}

static int tie_copy(struct gmm_checkpoint *checkpoint, struct shard *shard, const char *name,
		    const char *original_name)
{
	const struct entry *original = checkpoint_entry(checkpoint, original_name);
	struct entry **slot = names_slot(&checkpoint->names, name);
	struct view *view = &checkpoint->copies.at[checkpoint->copies.count];
	int ret;

	if (!*slot || (*slot)->shard != shard || (*slot)->view || !original || original->view ||
	    json_object_get(original->shard->copies, original_name))
		return 0;
	ret = still_equal(*slot, original);
	if (ret <= 0)
		return ret;

	*view = (struct view){ { (*slot)->name, .shard = shard }, .copy = *slot };
	if (!view_tie(view, original)) {
		*slot = &view->entry;
		checkpoint->copies.count++;
	}
	return 0;
}

int copies_tie(struct gmm_checkpoint *checkpoint)
{
	size_t count = 0;
	const char *name;
	json_t *original;
	int ret;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		count += json_object_size(checkpoint->shards[i].copies);
	ret = count ? vec_reserve(&checkpoint->copies, count) : 0;
	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		json_object_foreach(checkpoint->shards[i].copies, name, original)
			if (!ret && json_is_string(original))
				ret = tie_copy(checkpoint, &checkpoint->shards[i], name,
					       json_string_value(original));
	return ret;
}
