// SPDX-License-Identifier: MIT
/*
 * The temporary folder has a fixed name and is locked while in use, so the next
 * conversion removes what a killed one has left.
 */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert.h"

#define STAGE_NAME ".gmm-convert"
#define WALK_DESCRIPTORS 4

static int remove_entry(const char *path, const struct stat *st, int kind, struct FTW *at)
{
	if (at->level)
		remove(path);
	return 0;
}

static void empty_folder(const char *path)
{
	nftw(path, remove_entry, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

static int make_folder(struct stage *stage, const char *path)
{
	if (is_folder(path))
		return EXIT_SUCCESS;
	if (mkdir(path, 0777))
		return complain("%s: cannot make this folder: %m", path);
	return append_path(stage->made, path);
}

/* Some mounts have no locks. */
static int lock_stage(struct stage *stage)
{
	int fd = open(stage->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

	if (fd < 0)
		return complain("%s: cannot open it: %m", stage->path);
	if (flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) {
		close(fd);
		return complain("%s: another conversion is writing there", stage->dst);
	}
	stage->lock = fd;
	empty_folder(stage->path);
	return EXIT_SUCCESS;
}

int stage_begin(struct stage *stage, const char *dst, const json_t *folders)
{
	char path[PATH_MAX];
	json_t *folder;
	size_t i;

	*stage = (struct stage){ dst, .lock = -1, .made = json_array(), .moves = json_array() };
	if (!stage->made || !stage->moves)
		return out_of_memory();
	if (!dst)
		return EXIT_SUCCESS;
	if (make_path(stage->path, "%s/" STAGE_NAME, dst) || make_folder(stage, dst) ||
	    (is_folder(stage->path) && lock_stage(stage)))
		return EXIT_FAILURE;
	json_array_foreach(folders, i, folder)
		if (make_path(path, "%s/%s", dst, json_string_value(folder)) ||
		    make_folder(stage, path))
			return EXIT_FAILURE;
	return EXIT_SUCCESS;
}

int stage_path(struct stage *stage, char path[PATH_MAX])
{
	if (stage->lock < 0) {
		if (mkdir(stage->path, 0777) && errno != EEXIST)
			return complain("%s: cannot make this folder: %m", stage->path);
		if (lock_stage(stage))
			return EXIT_FAILURE;
	}
	return make_path(path, "%s/%zu", stage->path, stage->names++);
}

int stage_add(struct stage *stage, const char *from, const char *to)
{
	if (is_folder(to))
		return complain("%s: this is a folder, and the model has a file of that name", to);
	return append_path(stage->moves, from) || append_path(stage->moves, to);
}

static int sync_folder_of(const char *path)
{
	char folder[PATH_MAX];
	int fd, status = EXIT_SUCCESS;

	snprintf(folder, sizeof(folder), "%s", path);
	fd = open(dirname(folder), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	/* Some mounts cannot sync a folder. */
	if (fd < 0 || (fsync(fd) && errno == EIO))
		status = complain("%s: cannot sync its folder: %m", path);
	if (fd >= 0)
		close(fd);
	return status;
}

/* A rename replaces a link, and does not write through it. Each is durable before the next. */
int stage_commit(struct stage *stage)
{
	for (size_t i = 0; i < json_array_size(stage->moves); i += 2) {
		const char *from = json_string_value(json_array_get(stage->moves, i));
		const char *to = json_string_value(json_array_get(stage->moves, i + 1));

		if (rename(from, to))
			return complain("%s: cannot put it in place: %m", to);
		if (sync_folder_of(to))
			return EXIT_FAILURE;
	}
	return EXIT_SUCCESS;
}

void stage_end(struct stage *stage, bool failed)
{
	if (stage->lock >= 0) {
		empty_folder(stage->path);
		rmdir(stage->path);
		close(stage->lock);
	}
	for (size_t i = json_array_size(stage->made); failed && i--;)
		rmdir(json_string_value(json_array_get(stage->made, i)));
	json_decref(stage->made);
	json_decref(stage->moves);
}
