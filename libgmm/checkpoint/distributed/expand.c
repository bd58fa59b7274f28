// SPDX-License-Identifier: MIT
/* Opens the files that a manifest names, checks them against it, and makes the shard. */
#include <stdio.h>

#include "checkpoint/distributed/distributed.h"
#include "checkpoint/distributed/internal.h"
#include "checkpoint/file_names.h"
#include "io/threads.h"
#include "json/writer.h"

/* In the metadata of a rank's file: the name that it was saved under. */
#define OWN_NAME_KEY "rank_file"
/* More than a load reads instead of skipping, so that damage fails only its own tensor. */
#define TENSOR_GAP (2 * REMOTE_GAP)

/* PyTorch's writer leaves gmm's files in place, so they may be the older ones. */
static int check_not_pytorchs(struct source *manifest)
{
	static const char *const names[] = { PYTORCH_METADATA_NAME, "__0" PYTORCH_METADATA_NAME };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		struct source *found;
		int ret = manifest->ops->open_sibling(manifest, names[i], &found);

		/* To those who may not list it, a bucket denies access to what it does not have. */
		if (ret == -ENOENT || (ret == -EACCES && !source_is_file(manifest)))
			continue;
		if (ret)
			return fail_in(ret, "%s", names[i]);
		source_close(found);
		return fail(-EBADMSG,
			    "PyTorch's writer has saved here too, and its checkpoint may be the "
			    "later one; use FileSystemReader, or remove %s to load gmm's",
			    names[i]);
	}
	return 0;
}

static int open_rank_file(void *assembly, size_t index)
{
	struct assembly *a = assembly;
	struct rank_file *file = &a->files.at[index];
	struct source *source;
	int ret = a->manifest->ops->open_sibling(a->manifest, file->name, &source);

	if (ret == -ENOENT)
		error_set("it is missing; copy it too, or if a save has just replaced the "
			  "checkpoint, open that again");
	if (!ret)
		ret = shard_open(&file->shard, source);
	if (!ret && file->shard.format && file->shard.format != &safetensors_format)
		ret = fail(-EBADMSG, "it is not a safetensors file");
	return ret ? fail_in(ret, "%s", file->name) : 0;
}

/* Release 1.0 stored a tied chunk as a view, so the views are entered too. */
static int index_chunks(struct shard *shard)
{
	int ret;

	if (!shard->views.count)
		return 0;
	ret = entry_table_reset(&shard->names, shard->entries.count + shard->views.count);
	for (size_t i = 0; i < shard->entries.count && !ret; i++)
		*entry_table_slot(&shard->names, shard->entries.at[i].name) = &shard->entries.at[i];
	for (size_t i = 0; i < shard->views.count && !ret; i++)
		*entry_table_slot(&shard->names, shard->views.at[i].entry.name) =
			&shard->views.at[i].entry;
	return ret;
}

static int read_rank_header(void *assembly, size_t index)
{
	struct rank_file *file = &((struct assembly *)assembly)->files.at[index];
	int ret = shard_read_header(&file->shard) ?: shard_check_version(&file->shard);
	const char *own_name = ret ? NULL : shard_value(&file->shard, OWN_NAME_KEY);

	if (own_name && strcmp(own_name, file->name) != 0)
		ret = fail(-EBADMSG,
			   "it was saved as \"%.200s\", so it is another rank's or another "
			   "save's file",
			   own_name);
	if (!ret && !strncmp(file->name, "tensors", strlen("tensors")))
		ret = index_chunks(&file->shard);
	return ret ? fail_in(ret, "%s", file->name) : 0;
}

/* Remote files are taken together, since each costs a round trip. */
static int for_each_file(struct assembly *a, int (*fn)(void *assembly, size_t index))
{
	const size_t depth = source_is_remote(a->manifest, 0) ? a->manifest->queue_depth : 1;

	return a->files.count ? io_run_requests(depth, a->files.count, fn, a) : 0;
}

static int open_rank_files(struct assembly *a)
{
	int ret = for_each_file(a, open_rank_file);
	uint64_t headers = 0;

	for (size_t i = 0; i < a->files.count && !ret; i++)
		if (a->files.at[i].shard.format)
			headers += safetensors_format.header_size(a->files.at[i].shard.magic);
	if (headers > HEADERS_MAX)
		return fail(-EBADMSG, "its files' headers are too large" LIMIT_IS(HEADERS_MAX));
	return ret ?: for_each_file(a, read_rank_header);
}

static bool matches(const struct whole_tensor *t, const struct tensor_chunk *c,
		    const struct entry *stored)
{
	if (stored->dtype != t->entry.dtype || stored->ndim != t->ndim)
		return false;
	for (uint32_t d = 0; d < t->ndim; d++)
		if (stored->shape[d] != c->sizes[d] * (t->entry.shape[d] / t->shape[d]))
			return false;
	return true;
}

static int find_chunk(struct assembly *a, const struct whole_tensor *t, struct tensor_chunk *c,
		      struct json_writer *name)
{
	const struct rank_file *file = &a->files.at[c->file];
	const struct entry *stored;

	name->length = 0;
	json_write(name, t->entry.name);
	json_write(name, "@");
	for (uint32_t d = 0; d < t->ndim; d++) {
		json_write(name, d ? "," : "");
		json_write_number(name, c->offsets[d]);
	}
	if (name->failed)
		return no_memory();
	stored = *entry_table_slot(&file->shard.names, name->text);
	if (!stored)
		return fail(-EBADMSG,
			    "%s: it lacks the chunk \"%.200s\", so it is another rank's or another "
			    "save's file",
			    file->name, name->text);
	if (!matches(t, c, stored))
		return fail(-EBADMSG,
			    "%s: its chunk \"%.200s\" does not have the dtype and shape that the "
			    "manifest gives",
			    file->name, name->text);
	c->stored = stored->view && stored->view->tied ? stored->view->base : stored;
	return 0;
}

static int find_chunks(struct assembly *a)
{
	struct json_writer name = {};
	int ret = 0;

	for (size_t i = 0; i < a->tensors.count; i++) {
		struct whole_tensor *t = &a->tensors.at[i];

		for (size_t k = 0; k < t->chunks.count && !ret; k++)
			ret = find_chunk(a, t, &t->chunks.at[k], &name);
	}
	free(name.text);
	return ret;
}

static int place_tensors(struct assembly *a)
{
	size_t width = 0;

	for (size_t i = 0; i < a->tensors.count; i++) {
		struct whole_tensor *t = &a->tensors.at[i];
		int ret = distributed_tile(t, &width);

		if (ret)
			return fail_in(ret, "tensor \"%.200s\"", t->entry.name);
		t->entry.offset = align_up(a->base.size, TENSOR_GAP) + TENSOR_GAP;
		if (t->entry.offset > INT64_MAX || t->entry.size > INT64_MAX - t->entry.offset)
			return fail(-EBADMSG, "the size of its tensors overflows");
		a->base.size = t->entry.offset + t->entry.size;
	}
	distributed_cache_init(&a->cache, width);
	return 0;
}

/* The tensors from @nr_items on are inside values, and give way to an item of the same name. */
static int list_tensors(struct assembly *a, size_t nr_items, struct shard *shard)
{
	int ret = vec_reserve(&shard->entries, a->tensors.count);

	if (!ret)
		ret = entry_table_reset(&shard->names, a->tensors.count);
	for (size_t i = 0; i < a->tensors.count && !ret; i++) {
		struct entry *entry = &shard->entries.at[shard->entries.count++];
		char *other;

		*entry = a->tensors.at[i].entry;
		while (*entry_table_slot(&shard->names, entry->name)) {
			if (i < nr_items)
				return fail(-EBADMSG, "it lists \"%.200s\" twice", entry->name);
			if (asprintf(&other, "%s#%zu", entry->name, i) < 0)
				return no_memory();
			if (!(entry->name = distributed_keep(a, other)))
				return -ENOMEM;
		}
		*entry_table_slot(&shard->names, entry->name) = entry;
	}
	return ret;
}

/* A shard has one set of flags, so the tensors have checksums only if all the files do. */
static int merge_flags(struct assembly *a, const char *mismatch, struct shard *shard)
{
	uint32_t all = GMM_ENTRY_CHECKSUMS, any = 0;
	const char *suspect = MANIFEST_NAME;
	char *text;

	for (size_t i = 0; i < a->files.count; i++) {
		const struct rank_file *file = &a->files.at[i];

		all &= file->shard.flags;
		any |= file->shard.flags & GMM_ENTRY_REWRITTEN;
		if (file->shard.mismatch) {
			mismatch = file->shard.mismatch;
			suspect = file->name;
		}
	}
	shard->flags = mismatch ? GMM_ENTRY_CHECKSUMS | GMM_ENTRY_REWRITTEN : all | any;
	if (!mismatch)
		return 0;
	if (asprintf(&text, "%s: %s", suspect, mismatch) < 0)
		return no_memory();
	shard->mismatch = distributed_keep(a, text);
	return shard->mismatch ? 0 : -ENOMEM;
}

static int assemble(struct assembly *a, const struct shard *manifest, char *text,
		    struct shard *shard)
{
	int ret = distributed_parse_manifest(a, text) ?: check_not_pytorchs(a->manifest);
	const size_t nr_items = a->tensors.count;

	if (!ret)
		ret = open_rank_files(a) ?: find_chunks(a);
	if (!ret)
		ret = vec_push(&shard->metadata.pairs, (struct metadata_pair){ "format", "pt", 2 });
	if (!ret)
		ret = distributed_add_values(a, &shard->metadata);
	if (!ret)
		ret = metadata_index(&shard->metadata, true) ?: place_tensors(a);
	if (!ret)
		ret = list_tensors(a, nr_items, shard);
	return ret ?: merge_flags(a, manifest->mismatch, shard);
}

/* Takes ownership of @text. */
static int replace_manifest(struct shard *shard, char *text)
{
	struct assembly *a = distributed_new_assembly(shard->source);
	struct shard whole = { .format = shard->format };
	int ret;

	if (!a) {
		free(text);
		return no_memory();
	}
	whole.source = &a->base;
	ret = distributed_keep(a, text) ? assemble(a, shard, text, &whole) : -ENOMEM;
	if (ret) {
		shard_close(&whole);
		return ret;
	}
	shard_close(shard);
	memcpy(shard, &whole, sizeof(whole));
	for (size_t i = 0; i < shard->entries.count; i++)
		shard->entries.at[i].shard = shard;
	return 0;
}

static const struct entry *structure_of_manifest(const struct shard *shard)
{
	const struct source *source = shard->source;
	const struct entry *entry;

	if (shard->format != &safetensors_format || !source->ops->open_sibling ||
	    strcmp(basename(source->name), MANIFEST_NAME) != 0)
		return NULL;
	entry = *entry_table_slot(&shard->names, STRUCTURE_NAME);
	return entry && entry->dtype == GMM_U8 ? entry : NULL;
}

int distributed_expand(struct shard *shard)
{
	const struct entry *structure = structure_of_manifest(shard);
	char *text = NULL;
	int ret;

	if (!structure)
		return 0;
	ret = shard_check_version(shard) ?: distributed_read_structure(structure, &text);
	/* Damage could make a manifest look like any other training state. */
	if (!ret)
		ret = distributed_verify_structure(structure, text);
	if (!ret) {
		tokenizer_replace_invalid_utf8(text, text + structure->size);
		if (distributed_is_manifest(text))
			return replace_manifest(shard, text);
	}
	free(text);
	return ret;
}
