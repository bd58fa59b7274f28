// SPDX-License-Identifier: MIT
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "checkpoint/index.h"
#include "io/path.h"
#include "io/threads.h"

/* Goes by the contents first, since the files in a hub cache have no useful names. */
static bool is_index(const struct shard *file, size_t start)
{
	return !file->format && ((start < MAGIC_SIZE && file->magic[start] == '{') ||
				 (path_has_suffix(file->source->name, INDEX_SUFFIX) &&
				  !checkpoint_detect_other(file->magic)));
}

int index_read(const struct shard *file, json_t **map)
{
	const size_t start = checkpoint_text_start(file->magic);
	const uint64_t size = file->source->size;
	json_t *index = NULL;
	char *text;
	int ret;

	*map = NULL;
	if (!is_index(file, start))
		return 0;
	if (size > INDEX_MAX)
		return fail(-EBADMSG,
			    "it starts like an index and has %" PRIu64 " bytes; the limit is %d",
			    size, INDEX_MAX);

	text = malloc(size);
	ret = text ? source_read(file->source, text, size, 0) : no_memory();
	/* With duplicates allowed, damage that turns one name into another could drop a shard. */
	if (!ret)
		ret = json_parse("text", text + start, size - start, JSON_REJECT_DUPLICATES,
				 &index);
	free(text);
	if (ret == -EBADMSG)
		error_append("; if it is an index, download or save it again");

	*map = json_incref(json_object_get(index, "weight_map"));
	json_decref(index);
	if (!ret && !json_object_size(*map))
		ret = fail(-EBADMSG,
			   "this is JSON text, such as a config, but no index of tensors; "
			   "name a .safetensors file, an index or their directory");
	return ret;
}

int index_read_at(int dir_fd, const char *name, json_t **map)
{
	struct shard file;
	int ret = source_file_open(dir_fd, name, &file.source);

	*map = NULL;
	if (ret)
		return ret == -ENOENT || ret == -EINVAL ? 0 : ret;
	ret = shard_open(&file, file.source) ?: index_read(&file, map);
	shard_close(&file);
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
	return *entry->d_name != '.' && path_has_suffix(entry->d_name, ".safetensors" INDEX_SUFFIX);
}

int index_find_over_single(int dir_fd, char name[NAME_MAX + 1])
{
	struct dirent **indexes;
	int count = scandirat(dir_fd, ".", &indexes, is_index_name, alphasort), ret = 0;

	if (count < 0)
		return fail_errno("list the directory");
	for (int i = 0; i < count; i++) {
		const char *index = indexes[i]->d_name;
		json_t *map = NULL;
		int err = ret < 0 ? 0 : index_read_at(dir_fd, index, &map);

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

static bool leaves_directory(const char *name)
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

/* Lists each file's name once, sorted. */
static int list_files(json_t *map, const char **files, size_t *count)
{
	const char *tensor;
	size_t all = 0;
	json_t *value;

	json_object_foreach(map, tensor, value) {
		const char *file = json_string_value(value);

		if (!file || !*file)
			return fail(-EBADMSG, "it names no file for tensor \"%.200s\"", tensor);
		if (leaves_directory(file))
			return fail(-EBADMSG,
				    "it names the shard \"%.200s\", which is outside its directory",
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

struct shard_files {
	struct shard *shards;
	struct source *index;
	const char **files;
	size_t count;
	bool only_safetensors;
	_Atomic uint64_t headers; /* their bytes */
};

static int open_shard(void *arg, size_t i)
{
	const struct shard_files *all = arg;
	struct shard *shard = &all->shards[i];
	int ret = all->index->ops->open_sibling(all->index, all->files[i], &shard->source);

	if (ret == -ENOENT)
		return fail(ret, "its shard \"%.200s\" is missing; download or copy that too",
			    all->files[i]);
	if (!ret)
		ret = shard_open(shard, shard->source);
	return ret ? fail_in(ret, "shard \"%.200s\"", all->files[i]) : 0;
}

static int check_headers(uint64_t headers)
{
	if (headers > HEADERS_MAX)
		return fail(-EBADMSG, "its shards' headers have %" PRIu64 " bytes; the limit is %d",
			    headers, HEADERS_MAX);
	return 0;
}

static int read_header(void *arg, size_t i)
{
	struct shard_files *all = arg;
	struct shard *shard = &all->shards[i];
	int ret = all->only_safetensors ? shard_check_safetensors(shard) : 0;

	if (!ret)
		ret = shard_read_header(shard);
	if (ret)
		return fail_in(ret, "shard \"%.200s\"", all->files[i]);
	return check_headers(atomic_fetch_add(&all->headers, shard->more_header_size) +
			     shard->more_header_size);
}

static int for_each_shard(struct shard_files *all, bool at_once, int (*fn)(void *arg, size_t i))
{
	int ret = 0;

	if (at_once)
		return io_run_requests(all->index->queue_depth, all->count, fn, all);
	for (size_t i = 0; i < all->count && !ret; i++)
		ret = fn(all, i);
	return ret;
}

/* Remote shards are taken together, since each costs a round trip. */
static int read_shards(struct gmm_checkpoint *checkpoint, struct source *index, const char **files,
		       size_t count)
{
	struct shard_files all = { checkpoint->shards, index, files, count,
				   checkpoint->only_safetensors };
	bool at_once = source_is_remote(index, 0);
	int ret;

	checkpoint->nr_shards = count;
	ret = for_each_shard(&all, at_once, open_shard);
	if (ret)
		return ret;
	for (const struct shard *shard = all.shards; shard < all.shards + count; shard++) {
		all.headers += shard->format ? shard->format->header_size(shard->magic) : 0;
		/* Other headers tell their size only as they are read, so the limit needs turns. */
		at_once &= shard->format == &safetensors_format;
	}
	return check_headers(all.headers) ?: for_each_shard(&all, at_once, read_header);
}

/* An index lists all keys of a state dict, and torch.save takes values of any kind. */
static bool is_no_entry(const struct shard *shard, const char *name)
{
	return metadata_find(&shard->unsupported, name) ||
	       (shard->format == &torch_format && metadata_find(&shard->metadata, name));
}

/* Takes each tensor from the shard that the index names, even if others have a copy. */
static int enter_tensors(struct gmm_checkpoint *checkpoint, json_t *map, const char **files)
{
	const char *tensor;
	size_t count = 0;
	json_t *value;
	int ret;

	for (size_t i = 0; i < checkpoint->nr_shards; i++)
		count += checkpoint->shards[i].entries.count + checkpoint->shards[i].views.count;
	ret = entry_table_reset(&checkpoint->names, count);
	if (ret)
		return ret;

	json_object_foreach(map, tensor, value) {
		const char *file = json_string_value(value);
		const char **at =
			bsearch(&file, files, checkpoint->nr_shards, sizeof(file), by_name);
		const struct shard *shard = &checkpoint->shards[at - files];
		struct entry *entry = *entry_table_slot(&shard->names, tensor);

		if (!entry && is_no_entry(shard, tensor))
			continue;
		if (!entry || entry->unlisted)
			return fail(
				-EBADMSG,
				"it puts tensor \"%.200s\" in shard \"%.200s\", which lacks it; "
				"the index and the shards are of different versions",
				tensor, file);
		*entry_table_slot(&checkpoint->names, tensor) = entry;
	}
	return 0;
}

int index_open_shards(struct gmm_checkpoint *checkpoint, struct source *index, json_t *map)
{
	const char **files = new_array(json_object_size(map), sizeof(*files));
	size_t count = 0;
	int ret = files ? list_files(map, files, &count) : no_memory();

	if (!ret) {
		checkpoint->shards = new_array(count, sizeof(*checkpoint->shards));
		ret = checkpoint->shards ? read_shards(checkpoint, index, files, count) :
					   no_memory();
	}
	if (!ret)
		ret = checkpoint_check_same_save(checkpoint);
	if (!ret)
		ret = enter_tensors(checkpoint, map, files);
	free(files);
	return ret;
}
