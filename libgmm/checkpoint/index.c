// SPDX-License-Identifier: MIT
/* Reads the index of a sharded checkpoint. */
#include <dirent.h>
#include <endian.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"

#define PEEK 64

/* By its contents first, since a cache's files have no useful names. */
static bool is_index(const char *path, const char *start, size_t size)
{
	size_t lead = text_lead(start, size);
	uint64_t length;

	memcpy(&length, start, sizeof(length));
	if (le64toh(length) <= HEADER_MAX)
		return false;
	return (lead < size && start[lead] == '{') ||
	       (ends_in(path, INDEX_SUFFIX) && !sniff(start, size));
}

int index_read(const struct shard *file, json_t **map)
{
	size_t peek = min_u64(file->size, PEEK), lead;
	char start[PEEK] = {}, *text;
	json_t *index = NULL;
	int ret = shard_read(file, start, peek, 0);

	*map = NULL;
	if (ret || !is_index(file->path, start, peek))
		return ret;
	if (file->size > INDEX_MAX)
		return fail(-EBADMSG,
			    "it starts like an index and has %" PRIu64 " bytes; the limit is %d",
			    file->size, INDEX_MAX);

	lead = text_lead(start, peek);
	text = malloc(file->size);
	ret = text ? shard_read(file, text, file->size, 0) : no_memory();
	/* Damage that turns one name into another could otherwise drop a whole shard. */
	if (!ret)
		ret = json_parse("text", text + lead, file->size - lead, JSON_REJECT_DUPLICATES,
				 &index);
	free(text);
	if (ret == -EBADMSG)
		error_append("; if it is an index, download or save it again");

	*map = json_incref(json_object_get(index, "weight_map"));
	json_decref(index);
	if (!ret && !json_object_size(*map))
		ret = fail(-EBADMSG,
			   "this is JSON text, such as a config, but no index of tensors; "
			   "name a .safetensors file, an index or their folder");
	return ret;
}

int index_read_at(int folder, const char *name, json_t **map)
{
	int fd = open_to_read(folder, name), ret;
	struct stat st;

	*map = NULL;
	if (fd < 0)
		return errno == ENOENT ? 0 : fail_open();
	ret = fstat(fd, &st) ? fail_errno("stat") : 0;
	if (!ret && S_ISREG(st.st_mode))
		ret = index_read(
			&(struct shard){ .path = (char *)name, .fd = fd, .size = st.st_size }, map);
	close(fd);
	return ret == -EBADMSG ? 0 : ret;
}

static bool names_single_and_more(json_t *map)
{
	bool single = false, more = false;
	const char *tensor;
	json_t *value;

	json_object_foreach(map, tensor, value) {
		const char *file = json_string_value(value) ?: "";

		while (!strncmp(file, "./", 2))
			file += 1 + strspn(file + 1, "/");
		if (!strcmp(file, SINGLE_NAME))
			single = true;
		else
			more = true;
	}
	return single && more;
}

static int is_index_name(const struct dirent *entry)
{
	return *entry->d_name != '.' && ends_in(entry->d_name, ".safetensors" INDEX_SUFFIX);
}

int index_find_over_single(int folder, char name[NAME_MAX + 1])
{
	struct dirent **indexes;
	int count = scandirat(folder, ".", &indexes, is_index_name, alphasort), ret = 0;

	if (count < 0)
		return fail_errno("list the folder");
	for (int i = 0; i < count; i++) {
		const char *index = indexes[i]->d_name;
		json_t *map = NULL;
		int err = ret < 0 ? 0 : index_read_at(folder, index, &map);

		if (err) {
			ret = fail_in(err, "%s", index);
		} else if (names_single_and_more(map) &&
			   (!ret || !strcmp(index, SINGLE_NAME INDEX_SUFFIX))) {
			snprintf(name, NAME_MAX + 1, "%s", index);
			ret = 1;
		}
		json_decref(map);
		free(indexes[i]);
	}
	free(indexes);
	return ret;
}

static bool leaves_folder(const char *name)
{
	if (*name == '/')
		return true;
	for (const char *at = name; (at = strstr(at, "..")); at++)
		if ((at == name || at[-1] == '/') && (!at[2] || at[2] == '/'))
			return true;
	return false;
}

static int by_name(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Gives each file's name once, in order. */
static int list_files(json_t *map, const char **files, size_t *count)
{
	const char *tensor;
	size_t all = 0;
	json_t *value;

	json_object_foreach(map, tensor, value) {
		const char *file = json_string_value(value);

		if (!file || !*file)
			return fail(-EBADMSG, "it names no file for tensor \"%.200s\"", tensor);
		if (leaves_folder(file))
			return fail(-EBADMSG,
				    "it names the shard \"%.200s\", which lies outside its folder",
				    file);
		if (!all || strcmp(files[all - 1], file) != 0)
			files[all++] = file;
	}
	qsort(files, all, sizeof(*files), by_name);
	for (size_t i = 0; i < all; i++)
		if (!i || strcmp(files[i], files[*count - 1]) != 0)
			files[(*count)++] = files[i];
	if (*count > SHARDS_MAX)
		return fail(-EBADMSG, "it names %zu shards; the limit is %d", *count, SHARDS_MAX);
	return 0;
}

/* Adds its header's length to @headers. One that makes no sense is left to header_read(). */
static int open_shard(struct gmm_checkpoint *checkpoint, const char *file, uint64_t *headers)
{
	uint64_t length = 0;
	struct shard *shard = &checkpoint->shards[checkpoint->nr_shards++];
	int ret = shard_open_file(shard, path_beside(checkpoint->path, file));

	if (ret == -ENOENT)
		return fail(ret, "its shard \"%.200s\" is missing; download or copy that too",
			    file);
	if (!ret && shard->size >= sizeof(length))
		ret = shard_read(shard, &length, sizeof(length), 0);
	if (le64toh(length) <= HEADER_MAX)
		*headers += le64toh(length);
	return ret ? fail_in(ret, "shard \"%.200s\"", file) : 0;
}

static int read_shards(struct gmm_checkpoint *checkpoint, const char **files, size_t count)
{
	uint64_t headers = 0;
	int ret = 0;

	for (size_t i = 0; i < count && !ret; i++)
		ret = open_shard(checkpoint, files[i], &headers);
	if (!ret && headers > HEADERS_MAX)
		return fail(-EBADMSG, "its shards' headers have %" PRIu64 " bytes; the limit is %d",
			    headers, HEADERS_MAX);
	for (size_t i = 0; i < count && !ret; i++) {
		ret = header_read(&checkpoint->shards[i]);
		if (ret)
			error_prefix("shard \"%.200s\"", files[i]);
	}
	return ret;
}

/* Enters each tensor from the shard that the index names, whichever others have a copy. */
static int enter_tensors(struct gmm_checkpoint *checkpoint, json_t *map, const char **files)
{
	const char *tensor;
	size_t count = 0;
	json_t *value;
	int ret;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		count += checkpoint->shards[i].entries.count + checkpoint->shards[i].views.count;
	ret = names_reserve(&checkpoint->names, count);
	if (ret)
		return ret;

	json_object_foreach(map, tensor, value) {
		const char *file = json_string_value(value);
		const char **at =
			bsearch(&file, files, checkpoint->nr_shards, sizeof(file), by_name);
		struct entry *entry = *names_slot(&checkpoint->shards[at - files].names, tensor);

		if (!entry)
			return fail(
				-EBADMSG,
				"it puts tensor \"%.200s\" in shard \"%.200s\", which lacks it; "
				"the index and the shards are of different versions",
				tensor, file);
		*names_slot(&checkpoint->names, tensor) = entry;
	}
	return 0;
}

int index_open_shards(struct gmm_checkpoint *checkpoint, json_t *map)
{
	const char **files = new_array(json_object_size(map), sizeof(*files));
	size_t count = 0;
	int ret = files ? list_files(map, files, &count) : no_memory();

	if (!ret) {
		checkpoint->shards = new_array(count, sizeof(*checkpoint->shards));
		ret = checkpoint->shards ? read_shards(checkpoint, files, count) : no_memory();
	}
	if (!ret)
		ret = shard_set_check(checkpoint);
	if (!ret)
		ret = enter_tensors(checkpoint, map, files);
	free(files);
	return ret;
}
