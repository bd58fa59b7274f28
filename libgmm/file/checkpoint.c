// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "core/opts.h"
#include "file/checkpoint.h"
#include "file/io.h"

static int open_file(struct gmm_checkpoint *checkpoint)
{
	/* Without O_NONBLOCK a FIFO would hang here. */
	checkpoint->fd = open(checkpoint->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	if (checkpoint->fd < 0 || fstat(checkpoint->fd, &checkpoint->stat))
		return fail_errno("open");
	if (S_ISDIR(checkpoint->stat.st_mode))
		return fail(-EINVAL, "this is a folder; name a .safetensors file");
	if (!S_ISREG(checkpoint->stat.st_mode))
		return fail(-EINVAL, "this is not a regular file; save it to one first");
	return 0;
}

int checkpoint_open(const char *path, struct gmm_checkpoint **out)
{
	struct gmm_checkpoint *checkpoint = calloc(1, sizeof(*checkpoint));
	int ret;

	if (!checkpoint)
		return no_memory();
	checkpoint->fd = -1;
	checkpoint->path = strdup(path);
	ret = checkpoint->path ? open_file(checkpoint) : no_memory();
	if (!ret)
		ret = header_read(checkpoint);
	if (ret)
		gmm_checkpoint_close(checkpoint);
	else
		*out = checkpoint;
	return ret;
}

int gmm_checkpoint_open(const char *path, struct gmm_checkpoint **out)
{
	int ret;

	if (!path || !out)
		return fail_null();
	ret = checkpoint_open(path, out);
	return ret ? fail_in(ret, "%s", path) : 0;
}

void gmm_checkpoint_close(struct gmm_checkpoint *checkpoint)
{
	if (!checkpoint)
		return;
	if (checkpoint->fd >= 0)
		close(checkpoint->fd);
	for (size_t i = 0; i < checkpoint->count; i++)
		free(checkpoint->entries[i].shape);
	free(checkpoint->entries);
	free(checkpoint->metadata);
	json_decref(checkpoint->header);
	free(checkpoint->path);
	free(checkpoint);
}

const struct entry *checkpoint_entry(const struct gmm_checkpoint *checkpoint, const char *name)
{
	for (size_t i = 0; i < checkpoint->count; i++)
		if (!strcmp(checkpoint->entries[i].name, name))
			return &checkpoint->entries[i];
	return NULL;
}

const char *checkpoint_value(const struct gmm_checkpoint *checkpoint, const char *key)
{
	return json_string_value(
		json_object_get(json_object_get(checkpoint->header, METADATA_KEY), key));
}

int checkpoint_check_format(const struct gmm_checkpoint *checkpoint)
{
	const char *version = checkpoint_value(checkpoint, FORMAT_KEY);

	if (version && strcmp(version, FORMAT_VERSION) != 0)
		return fail(-EOPNOTSUPP,
			    "its " FORMAT_KEY " is \"%.20s\", which needs a newer libgmm", version);
	return 0;
}

/* Not the ctime: that also moves when a save renames another file over this one. */
int checkpoint_check_unchanged(const struct gmm_checkpoint *checkpoint)
{
	const struct stat *then = &checkpoint->stat;
	struct stat now;

	if (fstat(checkpoint->fd, &now))
		return fail_errno("stat");
	if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
	    now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
		return fail(-EBADMSG, "the file was written to while it was being read");
	return 0;
}

int checkpoint_read(const struct gmm_checkpoint *checkpoint, const struct entry *entry,
		    uint64_t offset, void *buf, size_t size)
{
	uint64_t bytes = entry->end - entry->begin;
	int ret;

	if (offset > bytes || size > bytes - offset)
		return fail(-EINVAL, "%zu bytes at offset %" PRIu64 " overrun tensor \"%s\"", size,
			    offset, entry->name);
	ret = io_read(checkpoint->fd, buf, size, checkpoint->data_start + entry->begin + offset);
	return ret ? ret : checkpoint_check_unchanged(checkpoint);
}

static int entry_at(const struct gmm_checkpoint *checkpoint, size_t index, const struct entry **out)
{
	if (!checkpoint)
		return fail(-EINVAL, "the checkpoint is NULL");
	if (index >= checkpoint->count)
		return fail(-ENOENT, "%s: it has no tensor %zu", checkpoint->path, index);
	*out = &checkpoint->entries[index];
	return 0;
}

int gmm_checkpoint_read(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t offset,
			void *buf, size_t size, uint32_t flags)
{
	const struct entry *entry;
	int ret = entry_at(checkpoint, index, &entry);

	if (ret)
		return ret;
	ret = checkpoint_read(checkpoint, entry, offset, buf, size);
	return ret ? fail_in(ret, "%s", checkpoint->path) : 0;
}

int gmm_checkpoint_entry(const struct gmm_checkpoint *checkpoint, size_t index,
			 struct gmm_entry *theirs)
{
	struct gmm_entry info = {};
	const struct entry *entry;
	int ret = entry_at(checkpoint, index, &entry);

	if (ret)
		return ret;
	info.name = entry->name;
	info.shape = entry->shape;
	info.bytes = entry->end - entry->begin;
	info.dtype = entry->dtype;
	info.ndim = entry->ndim;
	return info_write(theirs, &info);
}

int gmm_checkpoint_find(const struct gmm_checkpoint *checkpoint, const char *name, size_t *index)
{
	const struct entry *entry;

	if (!checkpoint || !name || !index)
		return fail_null();
	entry = checkpoint_entry(checkpoint, name);
	if (!entry)
		return fail(-ENOENT, "%s: it has no tensor named \"%s\"", checkpoint->path, name);
	*index = entry - checkpoint->entries;
	return 0;
}

int gmm_checkpoint_metadata(const struct gmm_checkpoint *checkpoint, size_t index, const char **key,
			    const char **value, size_t *length)
{
	if (!checkpoint || !key || !value)
		return fail_null();
	if (index >= checkpoint->nr_metadata)
		return fail(-ENOENT, "%s: it has no metadata %zu", checkpoint->path, index);
	*key = checkpoint->metadata[index].key;
	*value = json_string_value(checkpoint->metadata[index].value);
	if (length)
		*length = json_string_length(checkpoint->metadata[index].value);
	return 0;
}
