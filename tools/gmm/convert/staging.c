// SPDX-License-Identifier: MIT
/*
 * Keeps new files in a temporary directory until all can be renamed into place. The directory has a
 * fixed name and is locked while in use, so the next conversion removes what a killed one left.
 */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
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

static void clear_dir(const char *path)
{
	nftw(path, remove_entry, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

static int make_dir(struct stage *stage, const char *path)
{
	if (is_dir(path))
		return EXIT_SUCCESS;
	if (mkdir(path, 0777))
		return complain("%s: cannot create this directory: %m", path);
	return append_path(stage->new_dirs, path);
}

/* Continues without the lock on a mount that has none. */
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
	clear_dir(stage->path);
	return EXIT_SUCCESS;
}

int stage_begin(struct stage *stage, const char *dst, const json_t *dirs)
{
	char path[PATH_MAX];
	json_t *dir;
	size_t i;

	*stage = (struct stage){ dst, .lock = -1, .new_dirs = json_array(),
				 .renames = json_array() };
	if (!stage->new_dirs || !stage->renames)
		return out_of_memory();
	if (!dst)
		return EXIT_SUCCESS;
	if (make_path(stage->path, "%s/" STAGE_NAME, dst) || make_dir(stage, dst) ||
	    (is_dir(stage->path) && lock_stage(stage)))
		return EXIT_FAILURE;
	json_array_foreach(dirs, i, dir)
		if (make_path(path, "%s/%s", dst, json_string_value(dir)) || make_dir(stage, path))
			return EXIT_FAILURE;
	return EXIT_SUCCESS;
}

int stage_path(struct stage *stage, char path[PATH_MAX])
{
	if (stage->lock < 0) {
		if (mkdir(stage->path, 0777) && errno != EEXIST)
			return complain("%s: cannot create this directory: %m", stage->path);
		if (lock_stage(stage))
			return EXIT_FAILURE;
	}
	return make_path(path, "%s/%zu", stage->path, stage->names++);
}

int stage_add(struct stage *stage, const char *from, const char *to)
{
	if (is_dir(to))
		return complain("%s: this is a directory, and the model has a file of that name",
				to);
	return append_path(stage->renames, from) || append_path(stage->renames, to);
}

/* Each rename is durable before the next starts. */
int stage_commit(struct stage *stage)
{
	for (size_t i = 0; i < json_array_size(stage->renames); i += 2) {
		const char *from = json_string_value(json_array_get(stage->renames, i));
		const char *to = json_string_value(json_array_get(stage->renames, i + 1));

		if (rename_synced(from, to))
			return EXIT_FAILURE;
	}
	return EXIT_SUCCESS;
}

void stage_end(struct stage *stage, bool failed)
{
	if (stage->lock >= 0) {
		clear_dir(stage->path);
		rmdir(stage->path);
		close(stage->lock);
	}
	for (size_t i = json_array_size(stage->new_dirs); failed && i--;)
		rmdir(json_string_value(json_array_get(stage->new_dirs, i)));
	json_decref(stage->new_dirs);
	json_decref(stage->renames);
}
