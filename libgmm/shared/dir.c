// SPDX-License-Identifier: MIT
/* Finds the shared cache's folder, makes sure that it is private, and opens what is in it. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/opts.h"
#include "shared/attach.h"

static const char *setting(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

static int set_path(struct shared_folder *folder, const char *path)
{
	size_t length = path ? snprintf(folder->path, PATH_MAX, "%s", path) :
			       snprintf(folder->path, PATH_MAX, "/dev/shm/gmm-%u", geteuid());

	if (!length || length >= PATH_MAX)
		return fail(-EINVAL, "the name of the shared cache's folder is empty or too long");
	/* Behind a slash, O_NOFOLLOW would follow. */
	while (length > 1 && folder->path[length - 1] == '/')
		folder->path[--length] = '\0';
	return 0;
}

int shared_configure(struct shared_folder *folder, const struct gmm_shared_opts *theirs)
{
	const char *budget = setting("GMM_SHARED_BUDGET");
	struct gmm_shared_opts opts = {};
	int ret = opts_read(&opts, theirs);

	folder->fd = -1;
	if (!ret)
		ret = check_flags(opts.flags, GMM_SHARED_REQUIRE);
	if (!ret)
		ret = check_flags(opts.reserved, 0);
	if (ret)
		return ret;
	folder->flags = opts.flags;
	folder->budget = opts.budget;
	if (!opts.budget && budget && gmm_parse_size(budget, &folder->budget))
		return fail_in(-EINVAL, "GMM_SHARED_BUDGET");
	return set_path(folder, opts.folder ? opts.folder : setting("GMM_SHARED_DIR"));
}

/* Anybody can take a name in /dev/shm first, and would then supply this user's weights. */
static int open_private(struct shared_folder *folder)
{
	const char *advice = "remove it, or set GMM_SHARED_DIR to another folder";
	struct stat st;

	if (lstat(folder->path, &st))
		return fail_errno("open the folder");
	if (!S_ISDIR(st.st_mode))
		return fail(-EACCES, "it is %s; %s", S_ISLNK(st.st_mode) ? "a link" : "no folder",
			    advice);
	folder->fd = open(folder->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (folder->fd < 0 || fstat(folder->fd, &st))
		return fail_errno("open the folder");
	if (st.st_uid != geteuid())
		return fail(-EACCES, "the folder belongs to user %u; %s", st.st_uid, advice);
	if (st.st_mode & (S_IRWXG | S_IRWXO))
		return fail(-EACCES, "the folder is open to others, with mode %o; %s",
			    st.st_mode & ACCESSPERMS, advice);
	return 0;
}

int shared_open(struct shared_folder *folder, bool create)
{
	int ret = create && mkdir(folder->path, S_IRWXU) && errno != EEXIST ?
			  fail_errno("make the folder") :
			  open_private(folder);

	return ret ? fail_in(ret, "%s", folder->path) : 0;
}

void shared_close(struct shared_folder *folder)
{
	if (folder->fd >= 0)
		close(folder->fd);
	folder->fd = -1;
}

int shared_lock(const struct shared_folder *folder, struct backoff *backoff)
{
	return backoff_flock(backoff, folder->fd, LOCK_EX);
}

void shared_unlock(const struct shared_folder *folder)
{
	flock(folder->fd, LOCK_UN);
}

int shared_file_open(struct shared_file *file, const struct shared_folder *folder, const char *name)
{
	*file = SHARED_FILE_INIT;
	file->fd = openat(folder->fd, name,
			  O_RDONLY | O_NOFOLLOW | O_NOATIME | O_NONBLOCK | O_CLOEXEC);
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
