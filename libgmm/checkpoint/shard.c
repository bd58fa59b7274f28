// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "io/io.h"
#include "checkpoint/shard.h"

int names_reserve(struct names *names, size_t count)
{
	size_t room = 4;

	while (room < 2 * count)
		room *= 2;
	free(names->slots);
	*names = (struct names){ new_array(room, sizeof(struct entry *)), room - 1 };
	return names->slots ? 0 : no_memory();
}

struct entry **names_slot(const struct names *names, const char *name)
{
	size_t at = checksum(name, strlen(name)) & names->mask;

	while (names->slots[at] && strcmp(names->slots[at]->name, name) != 0)
		at = (at + 1) & names->mask;
	return &names->slots[at];
}

int open_to_read(int folder, const char *path)
{
	struct stat st;
	const bool regular = !fstatat(folder, path, &st, 0) && S_ISREG(st.st_mode);

	/* Without O_NONBLOCK a FIFO would hang here, and with it a leased file is refused. */
	return openat(folder, path, O_RDONLY | O_CLOEXEC | (regular ? 0 : O_NONBLOCK));
}

int fail_open(void)
{
	if (errno == EINTR)
		return fail(-EINTR, "a signal came while it was being opened; try again");
	return fail_errno("open");
}

int shard_open_file(struct shard *shard, char *path)
{
	*shard = (struct shard){ path, -1 };
	if (!path)
		return no_memory();
	shard->fd = open_to_read(AT_FDCWD, path);
	if (shard->fd < 0 && errno == EMFILE)
		return fail(-EMFILE,
			    "too many open files, and each shard stays open; raise \"ulimit -n\"");
	if (shard->fd < 0 || fstat(shard->fd, &shard->stat))
		return fail_open();
	if (!S_ISREG(shard->stat.st_mode))
		return fail(-EINVAL, "this is not a regular file; save it to one first");
	shard->size = shard->stat.st_size;
	return 0;
}

void shard_close(struct shard *shard)
{
	if (shard->fd >= 0)
		close(shard->fd);
	free(shard->path);
	free(shard->text);
	json_decref(shard->header);
	json_decref(shard->metadata);
	json_decref(shard->copies);
	json_decref(shard->view_names);
	free(shard->entries.at);
	free(shard->dims.at);
	free(shard->names.slots);
	free(shard->views.at);
}

int shard_readv(const struct shard *shard, struct iovec *iov, int count, uint64_t offset)
{
	if (shard->fd >= 0)
		return io_move(shard->fd, false, iov, count, offset);
	for (; count--; offset += iov++->iov_len)
		if (iov->iov_len)
			memcpy(iov->iov_base, shard->memory + offset, iov->iov_len);
	return 0;
}

int shard_read(const struct shard *shard, void *buf, size_t size, uint64_t offset)
{
	return shard_readv(shard, &(struct iovec){ buf, size }, 1, offset);
}

const char *shard_value(const struct shard *shard, const char *key)
{
	return json_string_value(json_object_get(shard->metadata, key));
}

int shard_parse_value(const struct shard *shard, const char *key, json_t **out)
{
	const json_t *text = json_object_get(shard->metadata, key);

	*out = NULL;
	if (!text)
		return 0;
	return json_parse(key, json_string_value(text), json_string_length(text),
			  JSON_REJECT_DUPLICATES, out);
}

int shard_check_format(const struct shard *shard)
{
	const char *version = shard_value(shard, FORMAT_KEY);

	if (version && strcmp(version, FORMAT_VERSION) != 0)
		return fail(-EOPNOTSUPP,
			    "its " FORMAT_KEY " is \"%.20s\", which needs a newer libgmm", version);
	return 0;
}

/* Not the ctime: that also moves when a save renames another file over this one. */
int shard_check_unchanged(const struct shard *shard)
{
	const struct stat *then = &shard->stat;
	struct stat now;

	if (shard->fd < 0)
		return 0;
	if (fstat(shard->fd, &now))
		return fail_errno("stat");
	if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
	    now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
		return fail(-EBADMSG, "the file was written to while it was being read");
	return 0;
}
