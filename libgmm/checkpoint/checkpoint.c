// SPDX-License-Identifier: MIT
/* Lists the tensors and the metadata of an open checkpoint. */
#include <string.h>

#include "core/opts.h"
#include "checkpoint/checkpoint.h"

const struct entry *checkpoint_entry(const struct gmm_checkpoint *checkpoint, const char *name)
{
	return *entry_table_slot(&checkpoint->names, name);
}

/* Opening does not check this, so that a caller who knows of a rewrite can load the file. */
int checkpoint_check_header(const struct gmm_checkpoint *checkpoint, bool verify)
{
	const struct shard *shard = checkpoint->suspect;
	int ret;

	if (!verify || !shard)
		return 0;
	ret = fail(-EBADMSG,
		   "%s: either its header is damaged, or another tool has rewritten the file and "
		   "kept gmm's metadata. Download or save it again; or, if it was rewritten, turn "
		   "verification off, as with \"gmm convert --no-verify\"",
		   shard->mismatch);
	return checkpoint->nr_shards > 1 ?
		       fail_in(ret, "shard \"%.200s\"", basename(shard->source->name)) :
		       ret;
}

int checkpoint_check_readable(const struct gmm_checkpoint *checkpoint, bool verify)
{
	int ret = checkpoint_check_header(checkpoint, verify);

	for (size_t i = 0; i < checkpoint->nr_shards && !ret; i++)
		ret = shard_check_version(&checkpoint->shards[i]);
	return ret;
}

int checkpoint_entry_at(const struct gmm_checkpoint *checkpoint, size_t index,
			const struct entry **out)
{
	if (!checkpoint)
		return fail(-EINVAL, "the checkpoint is NULL");
	*out = checkpoint_at(checkpoint, index);
	return *out ? 0 : fail(-ENOENT, "%s: it has no tensor %zu", checkpoint->path, index);
}

int gmm_checkpoint_entry(const struct gmm_checkpoint *checkpoint, size_t index,
			 struct gmm_entry *theirs)
{
	struct gmm_entry info = {};
	const struct entry *entry, *stored;
	int ret = checkpoint_entry_at(checkpoint, index, &entry);

	if (ret)
		return ret;
	stored = entry->view ? entry->view->base : entry;
	info.name = entry->name;
	info.shape = entry->shape;
	info.bytes = entry->size;
	info.file = entry->shard->source->name;
	info.view_of = entry->view ? stored->name : NULL;
	info.file_offset = stored->offset;
	info.data_index = stored->index;
	info.flags = entry->shard->flags | (entry->view && entry->view->tied ? GMM_ENTRY_TIED : 0);
	if (entry->view && entry->view->copy)
		info.flags |= GMM_ENTRY_COPY;
	if (stored->has_crc)
		info.flags |= GMM_ENTRY_CRC32;
	info.dtype = entry->dtype;
	info.ndim = entry->ndim;
	if (entry->view && !entry->view->tied) {
		info.offset = entry->view->tensor.offset * 8 / gmm_dtype_bits(entry->dtype);
		info.strides = entry->view->tensor.strides;
	}
	return info_write(theirs, &info);
}

int gmm_checkpoint_find(const struct gmm_checkpoint *checkpoint, const char *name, size_t *index)
{
	const struct entry *entry;

	if (!checkpoint || !name || !index)
		return fail_null();
	entry = checkpoint_entry(checkpoint, name);
	if (!entry || entry->unlisted) {
		int ret = checkpoint_fail_missing(checkpoint, name);

		return fail_in(ret, "%s", checkpoint->path);
	}
	*index = entry->index;
	return 0;
}

int gmm_checkpoint_metadata(const struct gmm_checkpoint *checkpoint, size_t index, const char **key,
			    const char **value, size_t *length)
{
	const struct metadata_pair *pair;

	if (!checkpoint || !key || !value)
		return fail_null();
	if (index >= checkpoint->metadata->pairs.count)
		return fail(-ENOENT, "%s: it has no metadata %zu", checkpoint->path, index);
	pair = &checkpoint->metadata->pairs.at[index];
	*key = pair->key;
	*value = pair->value;
	if (length)
		*length = pair->length;
	return 0;
}
