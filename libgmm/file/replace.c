// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "file/replace.h"

static int open_folder(struct replacement *r, const char *path)
{
	const char *slash = strrchr(path, '/');
	char *folder = slash ? strndup(path, slash - path + 1) : strdup(".");
	int ret;

	if (!folder)
		return no_memory();
	r->name = slash ? slash + 1 : path;
	r->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	ret = r->folder < 0 ? fail_errno("open its folder") : 0;
	free(folder);
	return ret;
}

static int create_temporary(struct replacement *r)
{
	struct stat old;
	bool exists = !fstatat(r->folder, r->name, &old, 0);
	uint64_t random;

	if (!*r->name || (exists && !S_ISREG(old.st_mode)))
		return fail(-EINVAL, "this is a folder or a special file; name a regular one");
	if (getrandom(&random, sizeof(random), 0) != sizeof(random))
		return fail_errno("name a temporary file");
	snprintf(r->temporary, sizeof(r->temporary), ".gmm-%016" PRIx64 ".tmp", random);

	r->fd = openat(r->folder, r->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
		       exists ? 0600 : 0666);
	if (r->fd < 0)
		return fail_errno("create a file in its folder");
	/* Some file systems have no modes to set. */
	if (exists)
		fchmod(r->fd, old.st_mode & 0777);
	return 0;
}

int replace_begin(struct replacement *r, const char *path)
{
	int ret = open_folder(r, path);

	if (ret)
		return ret;
	ret = create_temporary(r);
	if (ret)
		close(r->folder);
	return ret;
}

int replace_end(struct replacement *r, int err)
{
	if (!err && fsync(r->fd))
		err = fail_errno("write");
	if (close(r->fd) && !err)
		err = fail_errno("write");
	if (!err && renameat(r->folder, r->temporary, r->folder, r->name))
		err = fail_errno("move the new file into place");

	if (err)
		unlinkat(r->folder, r->temporary, 0);
	else if (fsync(r->folder) && errno != EINVAL)
		err = fail_errno("make the new file's name durable");
	close(r->folder);
	return err;
}
