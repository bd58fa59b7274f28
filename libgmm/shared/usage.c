// SPDX-License-Identifier: MIT
/* Inspects the shared cache. Unlike a listing, this takes no lock and removes nothing. */
#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <libgmm/machine.h>

#include "core/opts.h"
#include "shared/shared.h"

static int measure_file_system(const char *path, struct gmm_shared_room *room)
{
	struct statfs fs;

	if (faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) || statfs(path, &fs)) {
		int ret = fail_errno("write in the directory");

		return fail_in(ret, "%s", path);
	}
	/*
	 * Zero blocks means no limit on these file systems, and no storage on the likes of /proc.
	 */
	if (!fs.f_blocks && fs.f_type != TMPFS_MAGIC && fs.f_type != RAMFS_MAGIC &&
	    fs.f_type != FUSE_SUPER_MAGIC)
		return fail(-EACCES, "%s: its file system holds no data", path);
	room->available = fs.f_blocks ? (uint64_t)fs.f_bavail * fs.f_frsize : UINT64_MAX;
	return 0;
}

static int measure_entries(const struct shared_dir *dir, struct gmm_shared_room *room)
{
	struct dirent **files;
	int count = scandirat(dir->fd, ".", &files, shared_is_ours, NULL);
	struct stat st;

	if (count < 0)
		return fail_errno("list the directory");
	for (int i = 0; i < count; i++) {
		if (!fstatat(dir->fd, files[i]->d_name, &st, AT_SYMLINK_NOFOLLOW))
			room->used += st.st_size;
		free(files[i]);
	}
	free(files);
	return 0;
}

static int measure(struct shared_dir *dir, struct gmm_shared_room *room)
{
	int ret = shared_open(dir, false);

	if (ret == -ENOENT && access(dir->path, F_OK) && errno == ENOENT)
		return measure_file_system(dirname(dir->path), room);
	if (!ret)
		ret = measure_file_system(dir->path, room);
	if (!ret)
		ret = measure_entries(dir, room);
	shared_close(dir);
	return ret;
}

int gmm_shared_measure(const struct gmm_shared_opts *opts, struct gmm_shared_room *theirs,
		       char *path, size_t path_size)
{
	struct gmm_shared_room room = {};
	struct shared_dir dir;
	int ret = shared_configure(&dir, opts), written;

	if (ret)
		return ret;
	if (path)
		snprintf(path, path_size, "%s", dir.path);
	room.budget = shared_budget(&dir);
	ret = measure(&dir, &room);
	written = info_write(theirs, &room);
	return written ? written : ret;
}

int gmm_shared_describe(int fd, gmm_shared_fn fn, void *arg)
{
	struct shared_file file = { fd };
	struct shared_table head;
	char source[PATH_MAX], device[DEVICE_NAME_SIZE] = "";
	int ret;

	if (!fn)
		return fail_null();
	if (fstat(fd, &file.stat))
		return fail_errno("inspect the entry");
	ret = shared_table_peek(&file, &head, source);
	if (!ret && (head.flags & TABLE_ON_DEVICE))
		ret = shared_device_name(&file, &head, device);
	if (!ret)
		fn(arg, &(struct gmm_shared_entry){ .size = sizeof(struct gmm_shared_entry),
						    .source = source,
						    .bytes = *device ? head.data_size :
								       (uint64_t)file.stat.st_size,
						    .device = *device ? device : NULL,
						    .tensors = head.nr_tensors,
						    .last_used = file.stat.st_atim.tv_sec,
						    .dtype = head.dtype });
	return ret;
}
