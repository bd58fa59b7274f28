// SPDX-License-Identifier: MIT
/* An entry's table holds the tensors as a caller gets them, so that an attach parses nothing. */
#include <string.h>

#include "core/limits.h"
#include "core/memory.h"
#include "io/io.h"
#include "load/request.h"
#include "shared/attach.h"
#include "tensor/tensor.h"

/* As gmm_alloc() gives. */
#define TENSOR_ALIGN 256

static struct stamp *table_stamps(const struct table *table)
{
	return (struct stamp *)(table->tensors + table->nr_tensors);
}

const char *table_source(const struct table *table)
{
	return (const char *)(table_stamps(table) + table->nr_files);
}

static const char *next_string(const char *string)
{
	return string + strlen(string) + 1;
}

void table_names(const struct table *table, const char **names)
{
	const char *at = table_source(table);

	for (size_t i = 0; i < table->nr_files; i++)
		at = next_string(at);
	for (size_t i = 0; i < table->nr_tensors; i++, at = next_string(at))
		names[i] = at;
}

bool table_is_fresh(const struct table *table)
{
	const char *path = table_source(table);

	if (!(table->flags & (TABLE_WRITE_PROTECTED | TABLE_SUMMED)))
		return false;
	for (size_t i = 0; i < table->nr_files; i++, path = next_string(path))
		if (!stamp_holds(&table_stamps(table)[i], path))
			return false;
	return true;
}

static int sum_files(const struct table *table, struct workers *workers, uint64_t *sum)
{
	const char *path = table_source(table);

	*sum = 0;
	for (size_t i = 0; i < table->nr_files; i++, path = next_string(path)) {
		int ret;

		/* A checkpoint of one file lists that twice. */
		if (i && !strcmp(path, table_source(table)))
			continue;
		ret = source_sum(workers, path, table_stamps(table)[i].size, sum);
		if (ret)
			return fail_in(ret, "%s", path);
	}
	return 0;
}

static char *stored_sum(const struct table *table)
{
	return (char *)table + table->size - sizeof(uint64_t);
}

bool table_contents_match(const struct table *table, struct workers *workers)
{
	uint64_t sum;

	return !(table->flags & TABLE_SUMMED) ||
	       (!sum_files(table, workers, &sum) && !memcmp(&sum, stored_sum(table), sizeof(sum)));
}

static uint64_t table_sum(const struct table *table)
{
	return checksum(&table->size, table->size - offsetof(struct table, size));
}

static int table_alloc(struct shared_file *file, size_t size)
{
	file->table = calloc_table(size, &file->allocation);
	return file->table ? 0 : no_memory();
}

/* Only the user can write the folder, so the checksum stands in for checking each field. */
int table_read(struct shared_file *file)
{
	uint64_t size = file->stat.st_size;
	struct table head;
	int ret;

	if (size < sizeof(head) || io_read(file->fd, &head, sizeof(head), 0) ||
	    memcmp(head.magic, TABLE_MAGIC, sizeof(head.magic)) != 0 || head.size < sizeof(head) ||
	    head.size > head.data_start || head.data_start > size ||
	    head.data_size > size - head.data_start)
		return fail(-EBADMSG, "the entry is damaged");
	ret = table_alloc(file, head.size);
	if (!ret)
		ret = io_read(file->fd, file->table, head.size, 0);
	if (!ret && (file->table->size != head.size || table_sum(file->table) != head.sum))
		ret = fail(-EBADMSG, "the entry is damaged");
	return ret;
}

static size_t table_size(const struct gmm_checkpoint *checkpoint)
{
	size_t size = sizeof(struct table) + sizeof(struct stamp) + strlen(checkpoint->path) + 1;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		size += sizeof(struct stamp) + strlen(checkpoint->shards[i].path) + 1;
	for (size_t i = 0; i < checkpoint->entries.count; i++)
		size += sizeof(struct gmm_tensor) + strlen(checkpoint->entries.at[i]->name) + 1;
	return size + sizeof(uint64_t);
}

static void put_files_and_names(struct table *table, const struct gmm_checkpoint *checkpoint,
				const struct stamp *stamp)
{
	struct stamp *stamps = table_stamps(table);
	char *text = stpcpy((char *)(stamps + table->nr_files), checkpoint->path) + 1;

	stamps[0] = *stamp;
	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		stamps[1 + i] = stamp_of(&checkpoint->shards[i].stat);
		text = stpcpy(text, checkpoint->shards[i].path) + 1;
	}
	for (size_t i = 0; i < checkpoint->entries.count; i++)
		text = stpcpy(text, checkpoint->entries.at[i]->name) + 1;
}

/* Views come last in a checkpoint, so what they are views of has its place by then. */
static int put_tensor(struct table *table, const struct wish *wish, struct target *targets)
{
	struct gmm_tensor *tensor = &table->tensors[wish->entry->index];
	uint64_t bytes;
	int ret;

	*tensor = wish->tensor;
	tensor_retype(tensor, wish->dtype);
	if (wish->entry->view) {
		tensor->offset += table->tensors[wish->source->index].offset;
		return 0;
	}

	ret = tensor_extent(tensor, &bytes);
	if (ret)
		return ret;
	targets[wish->entry->index] =
		(struct target){ wish->source, wish->cut, .dtype = tensor->dtype };
	tensor->offset = table->data_size;
	table->data_size += align_up(bytes, TENSOR_ALIGN);
	return 0;
}

static bool has_checksums(const struct gmm_checkpoint *checkpoint)
{
	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		if (checkpoint->shards[i].flags & GMM_ENTRY_CHECKSUMS)
			return true;
	return false;
}

int table_make(struct shared_file *file, const struct gmm_checkpoint *checkpoint,
	       const struct stamp *stamp, const struct gmm_load_opts *opts, struct target *targets)
{
	size_t size = table_size(checkpoint);
	int ret = table_alloc(file, size);
	struct table *table = file->table;

	if (ret)
		return ret;
	*table = (struct table){
		.magic = TABLE_MAGIC,
		.size = size,
		.data_start = align_up(size, page_size()),
		.nr_tensors = checkpoint->entries.count,
		.nr_files = 1 + checkpoint->nr_shards,
		.dtype = opts->dtype,
		.flags = opts->flags & GMM_LOAD_SATURATE,
	};
	if (has_checksums(checkpoint))
		table->flags |= opts->flags & GMM_LOAD_NO_VERIFY;
	put_files_and_names(table, checkpoint, stamp);

	for (size_t i = 0; i < table->nr_tensors && !ret; i++) {
		struct wish wish;

		ret = wish_make(checkpoint, opts, i, NULL, &wish);
		if (!ret)
			ret = put_tensor(table, &wish, targets);
	}
	/* Nothing of 0 bytes can be adopted. */
	table->data_size = max_u64(table->data_size, TENSOR_ALIGN);
	return ret ? fail_in(ret, "%s", checkpoint->path) : 0;
}

int table_seal(struct table *table, const struct gmm_checkpoint *checkpoint,
	       struct workers *workers)
{
	const bool by_stamps = source_write_protect(checkpoint);
	uint64_t sum = 0;
	int ret = by_stamps ? 0 : sum_files(table, workers, &sum);

	table->flags |= by_stamps ? TABLE_WRITE_PROTECTED : TABLE_SUMMED;
	memcpy(stored_sum(table), &sum, sizeof(sum));
	table->sum = table_sum(table);
	return ret;
}
