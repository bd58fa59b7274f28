// SPDX-License-Identifier: MIT
/* An entry's table holds the tensors as a caller receives them, so an attach parses nothing. */
#include <string.h>

#include "core/limits.h"
#include "core/table_alloc.h"
#include "io/io.h"
#include "load/request.h"
#include "shared/shared.h"

/* The same as gmm_alloc() guarantees. */
#define TENSOR_ALIGN 256

static struct file_identity *table_identities(const struct shared_table *table)
{
	return (struct file_identity *)(table->tensors + table->nr_tensors);
}

const char *shared_table_source(const struct shared_table *table)
{
	return (const char *)(table_identities(table) + table->nr_files);
}

static const char *next_string(const char *string)
{
	return string + strlen(string) + 1;
}

void shared_table_names(const struct shared_table *table, const char **names)
{
	const char *at = shared_table_source(table);

	for (size_t i = 0; i < table->nr_files; i++)
		at = next_string(at);
	for (size_t i = 0; i < table->nr_tensors; i++, at = next_string(at))
		names[i] = at;
}

bool shared_table_is_fresh(const struct shared_table *table)
{
	const char *path = shared_table_source(table);

	if (!(table->flags & (TABLE_WRITE_PROTECTED | TABLE_SUMMED | TABLE_VERSIONED)))
		return false;
	for (size_t i = 0; i < table->nr_files; i++, path = next_string(path))
		if (!shared_identity_matches(&table_identities(table)[i], path))
			return false;
	return true;
}

static int sum_files(const struct shared_table *table, struct workers *workers, uint64_t *sum)
{
	const char *path = shared_table_source(table);

	*sum = 0;
	for (size_t i = 0; i < table->nr_files; i++, path = next_string(path)) {
		int ret;

		/* A checkpoint of one file lists that twice. */
		if (i && !strcmp(path, shared_table_source(table)))
			continue;
		ret = shared_sum_file(workers, path, table_identities(table)[i].size, sum);
		if (ret)
			return fail_in(ret, "%s", path);
	}
	return 0;
}

static char *stored_sum(const struct shared_table *table)
{
	return (char *)table + table->size - sizeof(uint64_t);
}

bool shared_table_contents_match(const struct shared_table *table, struct workers *workers)
{
	uint64_t sum;

	return !(table->flags & TABLE_SUMMED) ||
	       (!sum_files(table, workers, &sum) && !memcmp(&sum, stored_sum(table), sizeof(sum)));
}

bool shared_table_version_matches(const struct shared_table *table,
				  const struct gmm_checkpoint *checkpoint)
{
	uint64_t version;

	return !shared_version(checkpoint, &version) &&
	       !memcmp(&version, stored_sum(table), sizeof(version));
}

static uint64_t table_sum(const struct shared_table *table)
{
	return checksum(&table->size, table->size - offsetof(struct shared_table, size));
}

static int table_alloc(struct shared_file *file, size_t size)
{
	file->table = table_alloc_zeroed(size, &file->allocation);
	return file->table ? 0 : no_memory();
}

static int read_head(const struct shared_file *file, struct shared_table *head)
{
	uint64_t size = file->stat.st_size;

	if (size < sizeof(*head) || io_read(file->fd, head, sizeof(*head), 0) ||
	    memcmp(head->magic, TABLE_MAGIC, sizeof(head->magic)) != 0 ||
	    head->size < sizeof(*head) || head->size > head->data_start ||
	    head->data_start > size ||
	    (head->flags & TABLE_ON_DEVICE ? DEVICE_NAME_SIZE : head->data_size) >
		    size - head->data_start)
		return fail(-EBADMSG, "the entry is damaged");
	return 0;
}

int shared_table_peek(const struct shared_file *file, struct shared_table *head,
		      char source[PATH_MAX])
{
	int ret = read_head(file, head);
	unsigned __int128 start;
	size_t length;

	if (ret)
		return ret;
	start = sizeof(*head) + (unsigned __int128)head->nr_tensors * sizeof(struct gmm_tensor) +
		(unsigned __int128)head->nr_files * sizeof(struct file_identity);
	length = start < head->size ? min_u64(head->size - start, PATH_MAX) : 0;
	if (!length || io_read(file->fd, source, length, start) || !memchr(source, 0, length))
		return fail(-EBADMSG, "the entry is damaged");
	return 0;
}

/* Only this user can write the directory, so the checksum replaces a check of each field. */
int shared_table_read(struct shared_file *file)
{
	struct shared_table head;
	int ret = read_head(file, &head);

	if (ret)
		return ret;
	ret = table_alloc(file, head.size);
	if (!ret)
		ret = io_read(file->fd, file->table, head.size, 0);
	if (!ret && (file->table->size != head.size || table_sum(file->table) != head.sum))
		ret = fail(-EBADMSG, "the entry is damaged");
	return ret;
}

static size_t table_size(const struct gmm_checkpoint *checkpoint)
{
	size_t size = sizeof(struct shared_table) + sizeof(struct file_identity) +
		      strlen(checkpoint->path) + 1;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		size += sizeof(struct file_identity) + strlen(checkpoint->shards[i].source->name) +
			1;
	for (size_t i = 0; i < checkpoint->entries.count; i++)
		size += sizeof(struct gmm_tensor) + strlen(checkpoint->entries.at[i]->name) + 1;
	return size + sizeof(uint64_t);
}

static void put_files_and_names(struct shared_table *table, const struct gmm_checkpoint *checkpoint,
				const struct file_identity *identity)
{
	struct file_identity *identities = table_identities(table);
	char *text = stpcpy((char *)(identities + table->nr_files), checkpoint->path) + 1;

	identities[0] = *identity;
	for (size_t i = 0; i < checkpoint->nr_shards; i++) {
		identities[1 + i] = shared_source_identity(checkpoint->shards[i].source);
		text = stpcpy(text, checkpoint->shards[i].source->name) + 1;
	}
	for (size_t i = 0; i < checkpoint->entries.count; i++)
		text = stpcpy(text, checkpoint->entries.at[i]->name) + 1;
}

/* The entries with data come first in a checkpoint. The unlisted bases get the targets after. */
static size_t target_of(const struct gmm_checkpoint *checkpoint, const struct entry *source)
{
	const size_t count = checkpoint->entries.count;

	if (!source->unlisted)
		return source->index;
	return first_index(i, count, checkpoint->entries.at[i]->view) + (source->index - count - 1);
}

/* A target's @dst is its offset in the entry's data, until that has an address. */
static void put_tensor(struct shared_table *table, const struct load_request *request,
		       struct read_target *target)
{
	struct gmm_tensor *tensor = &table->tensors[request->entry->index];

	if (!target->entry) {
		*target =
			(struct read_target){ request->source, request->slice,
					      (char *)(uintptr_t)table->data_size, request->dtype };
		table->data_size += align_up(load_request_bytes(request), TENSOR_ALIGN);
	}
	*tensor = load_request_layout(request, request->dtype);
	tensor->offset += (uintptr_t)target->dst;
}

static bool has_checksums(const struct gmm_checkpoint *checkpoint)
{
	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		if (checkpoint->shards[i].flags & GMM_ENTRY_CHECKSUMS)
			return true;
	return false;
}

int shared_table_create(struct shared_file *file, const struct gmm_checkpoint *checkpoint,
			const struct file_identity *identity, const struct gmm_load_opts *opts,
			struct read_target *targets)
{
	size_t size = table_size(checkpoint);
	int ret = table_alloc(file, size);
	struct shared_table *table = file->table;

	if (ret)
		return ret;
	*table = (struct shared_table){
		.size = size,
		.data_start = align_up(size, page_size()),
		.nr_tensors = checkpoint->entries.count,
		.nr_files = 1 + checkpoint->nr_shards,
		.dtype = opts->dtype,
		.flags = opts->flags & GMM_LOAD_SATURATE,
	};
	memcpy(table->magic, TABLE_MAGIC, sizeof(table->magic));
	if (has_checksums(checkpoint))
		table->flags |= opts->flags & GMM_LOAD_NO_VERIFY;
	put_files_and_names(table, checkpoint, identity);

	ret = checkpoint_check_complete(checkpoint);
	for (size_t i = 0; i < table->nr_tensors && !ret; i++) {
		struct load_request request;

		ret = load_request_init(checkpoint, opts, i, NULL, &request);
		if (!ret)
			put_tensor(table, &request,
				   &targets[target_of(checkpoint, request.source)]);
	}
	/* An empty range cannot be adopted. */
	table->data_size = max_u64(table->data_size, TENSOR_ALIGN);
	return ret ? fail_in(ret, "%s", checkpoint->path) : 0;
}

int shared_table_seal(struct shared_table *table, const struct gmm_checkpoint *checkpoint,
		      struct workers *workers)
{
	uint64_t sum = 0;
	int ret = 0;

	if (shared_is_versioned(checkpoint)) {
		table->flags |= TABLE_VERSIONED;
		ret = shared_version(checkpoint, &sum);
	} else if (shared_write_protect(checkpoint)) {
		table->flags |= TABLE_WRITE_PROTECTED;
	} else {
		table->flags |= TABLE_SUMMED;
		ret = sum_files(table, workers, &sum);
	}
	memcpy(stored_sum(table), &sum, sizeof(sum));
	table->sum = table_sum(table);
	return ret;
}
