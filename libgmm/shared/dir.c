// SPDX-License-Identifier: MIT
/* Finds the shared cache's directory, checks that it is private, and opens its files. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/opts.h"
#include "shared/shared.h"

static const char *setting(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

static int set_path(struct shared_dir *dir, const char *path)
{
	size_t length = path ? snprintf(dir->path, PATH_MAX, "%s", path) :
			       snprintf(dir->path, PATH_MAX, "/dev/shm/gmm-%u", geteuid());

	if (!length || length >= PATH_MAX)
		return fail(-EINVAL,
			    "the name of the shared cache's directory is empty or too long");
	/* With a trailing slash, O_NOFOLLOW would follow a link. */
	while (length > 1 && dir->path[length - 1] == '/')
		dir->path[--length] = '\0';
	return 0;
}

int shared_configure(struct shared_dir *dir, const struct gmm_shared_opts *theirs)
{
	const char *budget = setting("GMM_SHARED_BUDGET");
	struct gmm_shared_opts opts = {};
	int ret = opts_read(&opts, theirs);

	dir->fd = -1;
	if (!ret)
		ret = check_flags(opts.flags, GMM_SHARED_REQUIRE | GMM_SHARED_DEVICE);
	if (!ret)
		ret = check_flags(opts.reserved, 0);
	if (ret)
		return ret;
	dir->flags = opts.flags;
	dir->budget = opts.budget;
	if (!opts.budget && budget && gmm_parse_size(budget, &dir->budget))
		return fail_in(-EINVAL, "GMM_SHARED_BUDGET");
	return set_path(dir, opts.folder ? opts.folder : setting("GMM_SHARED_DIR"));
}

/* Any user can take a name in /dev/shm first, and would then supply this user's weights. */
static int open_private(struct shared_dir *dir)
{
	const char *advice = "remove it, or set GMM_SHARED_DIR to another directory";
	struct stat st;

	if (lstat(dir->path, &st))
		return fail_errno("open the directory");
	if (!S_ISDIR(st.st_mode))
		return fail(-EACCES, "it is %s; %s",
			    S_ISLNK(st.st_mode) ? "a link" : "not a directory", advice);
	dir->fd = open(dir->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (dir->fd < 0 || fstat(dir->fd, &st))
		return fail_errno("open the directory");
	if (st.st_uid != geteuid())
		return fail(-EACCES, "the directory belongs to user %u; %s", st.st_uid, advice);
	if (st.st_mode & (S_IRWXG | S_IRWXO))
		return fail(-EACCES, "the directory is open to others, with mode %o; %s",
			    st.st_mode & ACCESSPERMS, advice);
	return 0;
}

int shared_open(struct shared_dir *dir, bool create)
{
	int ret = create && mkdir(dir->path, S_IRWXU) && errno != EEXIST ?
			  fail_errno("make the directory") :
			  open_private(dir);

	return ret ? fail_in(ret, "%s", dir->path) : 0;
}

void shared_close(struct shared_dir *dir)
{
	if (dir->fd >= 0)
		close(dir->fd);
	dir->fd = -1;
}

int shared_lock(const struct shared_dir *dir, struct backoff *backoff)
{
	return backoff_flock(backoff, dir->fd, LOCK_EX);
}

void shared_unlock(const struct shared_dir *dir)
{
	flock(dir->fd, LOCK_UN);
}

int shared_file_open(struct shared_file *file, const struct shared_dir *dir, const char *name)
{
	*file = SHARED_FILE_INIT;
	file->fd =
		openat(dir->fd, name, O_RDONLY | O_NOFOLLOW | O_NOATIME | O_NONBLOCK | O_CLOEXEC);
	if (file->fd < 0 || fstat(file->fd, &file->stat))
		return fail_errno("open an entry");
	return 0;
}

void shared_file_detach(struct shared_file *file)
{
	if (file->map)
		munmap(file->map, file->stat.st_size);
	if (file->fd >= 0)
		close(file->fd);
	file->map = NULL;
	file->fd = -1;
}

void shared_file_close(struct shared_file *file)
{
	shared_file_detach(file);
	free(file->allocation);
	*file = SHARED_FILE_INIT;
}
