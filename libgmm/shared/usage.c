// SPDX-License-Identifier: MIT
/* Measures the shared cache. Unlike a listing, this waits for nobody and removes nothing. */
#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <libgmm/machine.h>

#include "core/opts.h"
#include "shared/attach.h"

static int measure_file_system(const char *path, struct gmm_shared_room *room)
{
	struct statfs fs;

	if (faccessat(AT_FDCWD, path, W_OK | X_OK, AT_EACCESS) || statfs(path, &fs)) {
		int ret = fail_errno("write in the folder");

		return fail_in(ret, "%s", path);
	}
	/* No blocks means no limit on these, and no files on the likes of /proc. */
	if (!fs.f_blocks && fs.f_type != TMPFS_MAGIC && fs.f_type != RAMFS_MAGIC &&
	    fs.f_type != FUSE_SUPER_MAGIC)
		return fail(-EACCES, "%s: its file system holds no data", path);
	room->available = fs.f_blocks ? (uint64_t)fs.f_bavail * fs.f_frsize : UINT64_MAX;
	return 0;
}

static int measure_entries(const struct shared_folder *folder, struct gmm_shared_room *room)
{
	struct dirent **files;
	int count = scandirat(folder->fd, ".", &files, shared_is_ours, NULL);
	struct stat st;

	if (count < 0)
		return fail_errno("list the folder");
	for (int i = 0; i < count; i++) {
		if (!fstatat(folder->fd, files[i]->d_name, &st, AT_SYMLINK_NOFOLLOW))
			room->used += st.st_size;
		free(files[i]);
	}
	free(files);
	return 0;
}

static int measure(struct shared_folder *folder, struct gmm_shared_room *room)
{
	int ret = shared_open(folder, false);

	if (ret == -ENOENT && access(folder->path, F_OK) && errno == ENOENT)
		return measure_file_system(dirname(folder->path), room);
	if (!ret)
		ret = measure_file_system(folder->path, room);
	if (!ret)
		ret = measure_entries(folder, room);
	shared_close(folder);
	return ret;
}

int gmm_shared_measure(const struct gmm_shared_opts *opts, struct gmm_shared_room *theirs,
		       char *path, size_t path_size)
{
	struct gmm_shared_room room = {};
	struct shared_folder folder;
	int ret = shared_configure(&folder, opts), written;

	if (ret)
		return ret;
	if (path)
		snprintf(path, path_size, "%s", folder.path);
	room.budget = shared_budget(&folder);
	ret = measure(&folder, &room);
	written = info_write(theirs, &room);
	return written ? written : ret;
}
