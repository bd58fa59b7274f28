// SPDX-License-Identifier: MIT
/*
 * Turns tensors into entries and views. Those of one storage and dtype are a group, which has one
 * entry with data: a dense tensor that covers the others, or else an unlisted base that does.
 */
#include <stdio.h>
#include <string.h>

#include "checkpoint/torch/torch_file.h"
#include "tensor/tensor.h"

#define BASE_PREFIX "storage of "
#define NO_VIEW "a tensor of more than 8 dimensions that is strided or shares its storage"

struct torch_group {
	const struct torch_tensor *first, *end;
	const struct torch_tensor *cover; /* NULL if it needs an unlisted base */
	uint64_t start, stop; /* in the storage */
	uint32_t base_name; /* in the file's text */
};

typedef VEC(struct torch_group) group_vec;

static int by_storage(const void *left, const void *right)
{
	const struct torch_tensor *a = left, *b = right;

	if (a->storage->offset != b->storage->offset)
		return compare(a->storage->offset, b->storage->offset);
	if (!a->size != !b->size)
		return compare(a->size, b->size);
	return compare(a->dtype, b->dtype) ?: compare(a->name, b->name);
}

/* An empty tensor shares nothing. */
static bool are_grouped(const struct torch_tensor *a, const struct torch_tensor *b)
{
	return a->storage == b->storage && a->dtype == b->dtype && a->size && b->size;
}

static struct torch_group group_at(const struct torch_tensor *first, const struct torch_tensor *end)
{
	struct torch_group group = { first, first + 1, .start = first->start, .stop = first->end };

	for (; group.end < end && are_grouped(first, group.end); group.end++) {
		group.start = min_u64(group.start, group.end->start);
		group.stop = max_u64(group.stop, group.end->end);
	}
	for (const struct torch_tensor *t = first; t < group.end && !group.cover; t++)
		if (t->dense && t->start == group.start && t->end == group.stop)
			group.cover = t;
	return group;
}

static int name_base(struct torch_file *file, struct torch_group *group)
{
	const size_t size = sizeof(BASE_PREFIX) + strlen(file->text.at + group->first->name);

	if (vec_reserve(&file->text, file->text.count + size))
		return -ENOMEM;
	group->base_name = file->text.count;
	file->text.count += size;
	memcpy(stpcpy(file->text.at + group->base_name, BASE_PREFIX),
	       file->text.at + group->first->name, size - strlen(BASE_PREFIX));
	return 0;
}

static int list_groups(struct torch_file *file, group_vec *groups)
{
	int ret = 0;

	vec_sort(&file->tensors, by_storage);
	for (size_t i = 0; i < file->tensors.count && !ret;) {
		struct torch_group group =
			group_at(file->tensors.at + i, file->tensors.at + file->tensors.count);

		ret = (group.cover ? 0 : name_base(file, &group)) ?: vec_push(groups, group);
		i += group.end - group.first;
	}
	return ret;
}

static int enter(struct shard *shard, struct entry *entry)
{
	struct entry **slot = entry_table_slot(&shard->names, entry->name);

	if (*slot)
		return fail(-EBADMSG,
			    "two of its tensors would both be named \"%.200s\", since nested keys "
			    "are joined with dots; rename one with PyTorch",
			    entry->name);
	*slot = entry;
	return 0;
}

static struct entry *add_base(const struct torch_file *file, const struct torch_group *group,
			      struct shard *shard)
{
	const struct torch_tensor *tensor = group->cover ?: group->first;
	struct entry *base = &shard->entries.at[shard->entries.count++];
	int64_t *shape = shard->dims.at + shard->dims.count;

	*base = (struct entry){
		.name = file->text.at + (group->cover ? tensor->name : group->base_name),
		.shape = shape,
		.dtype = tensor->dtype,
		.ndim = group->cover ? tensor->ndim : 1,
		.offset = tensor->storage->offset + group->start,
		.size = group->stop - group->start,
		.shard = shard,
		.unlisted = !group->cover,
		.has_crc = tensor->storage->crc || !tensor->size,
	};
	if (group->cover)
		memcpy(shape, file->dims.at + tensor->dims, tensor->ndim * sizeof(*shape));
	else
		*shape = base->size * 8 / gmm_dtype_bits(base->dtype);
	shard->dims.count += base->ndim;
	return base;
}

static int add_view(const struct torch_file *file, const struct torch_group *group,
		    const struct torch_tensor *tensor, const struct entry *base)
{
	const int64_t *shape = file->dims.at + tensor->dims;
	const char *name = file->text.at + tensor->name;
	struct shard *shard = base->shard;
	struct view *view = &shard->views.at[shard->views.count];

	if (tensor->ndim > GMM_MAX_DIMS)
		return vec_push(&shard->unsupported.pairs,
				(struct metadata_pair){ name, NO_VIEW, strlen(NO_VIEW) });
	if (gmm_tensor_init(&view->tensor, 0, tensor->dtype, tensor->ndim, shape))
		return -EBADMSG;
	if (!tensor->dense)
		memcpy(view->tensor.strides, shape + tensor->ndim, tensor->ndim * sizeof(*shape));
	view->tensor.offset = tensor->start - group->start;
	view->base = base;
	view->tied = !base->unlisted && tensor->dense && tensor->ndim == base->ndim &&
		     !memcmp(shape, base->shape, base->ndim * sizeof(*shape));
	view->entry = (struct entry){ .name = name,
				      .shape = view->tensor.shape,
				      .dtype = tensor->dtype,
				      .ndim = tensor->ndim,
				      .size = tensor->size,
				      .shard = shard,
				      .view = view };
	shard->views.count++;
	return enter(shard, &view->entry);
}

static int add_group(const struct torch_file *file, const struct torch_group *group,
		     struct shard *shard)
{
	struct entry *base = add_base(file, group, shard);
	int ret = enter(shard, base);

	for (const struct torch_tensor *tensor = group->first; tensor < group->end && !ret;
	     tensor++)
		if (tensor != group->cover)
			ret = add_view(file, group, tensor, base);
	return ret;
}

/* Entries and views point to each other and to their shapes, so the arrays must not move. */
static int reserve(const struct torch_file *file, const group_vec *groups, struct shard *shard)
{
	size_t views = file->tensors.count;

	for (size_t i = 0; i < groups->count; i++)
		views -= !!groups->at[i].cover;
	if (vec_reserve(&shard->entries, groups->count) || vec_reserve(&shard->views, views) ||
	    vec_reserve(&shard->dims, file->dims.count / 2 + groups->count))
		return -ENOMEM;
	return entry_table_reset(&shard->names, groups->count + views);
}

static int add_crcs(const struct torch_file *file, struct shard *shard)
{
	const struct torch_storage *last = NULL;

	for (size_t i = 0; i < file->tensors.count; i++) {
		const struct torch_tensor *tensor = &file->tensors.at[i];
		const struct torch_storage *storage = tensor->storage;

		if (storage == last || !storage->crc || !tensor->size)
			continue;
		last = storage;
		if (vec_push(&shard->crcs,
			     (struct crc_range){ file->text.at + tensor->name, storage->offset,
						 storage->size, storage->crc }))
			return -ENOMEM;
	}
	return 0;
}

static int add_notes(const struct torch_file *file, struct shard *shard)
{
	for (size_t i = 0; i < file->notes.count; i++) {
		const struct torch_note *note = &file->notes.at[i];
		struct metadata *to = note->unsupported ? &shard->unsupported : &shard->metadata;

		if (vec_push(&to->pairs,
			     (struct metadata_pair){ file->text.at + note->name,
						     file->text.at + note->value, note->length }))
			return -ENOMEM;
	}
	return metadata_index(&shard->metadata, false) ?:
							 metadata_index(&shard->unsupported, false);
}

int torch_make_entries(struct torch_file *file, struct shard *shard)
{
	group_vec groups = {};
	int ret = list_groups(file, &groups) ?: reserve(file, &groups, shard);

	for (size_t i = 0; i < groups.count && !ret; i++)
		ret = add_group(file, &groups.at[i], shard);
	free(groups.at);
	return (ret ?: add_crcs(file, shard)) ?: add_notes(file, shard);
}
