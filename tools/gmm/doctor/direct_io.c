// SPDX-License-Identifier: MIT
/* Checks whether loads from a directory can use direct I/O. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "doctor.h"

/* The alignment of libgmm's direct reads. */
#define BLOCK 4096
#define MAX_VISITS 1000

/* The largest file so far, which is likeliest to be weights. nftw() passes no argument. */
static struct {
	char path[PATH_MAX];
	off_t size;
	unsigned int visits;
} sample;

static int visit(const char *path, const struct stat *unused, int type, struct FTW *where)
{
	struct stat st;

	/* In the Hugging Face cache a model's files are links. */
	if (!stat(path, &st) && S_ISREG(st.st_mode) && st.st_size > sample.size &&
	    !access(path, R_OK)) {
		snprintf(sample.path, sizeof(sample.path), "%s", path);
		sample.size = st.st_size;
	}
	return ++sample.visits == MAX_VISITS;
}

/* Leaves the file's atime alone where that is allowed. */
static int open_sample(int flags)
{
	int fd = open(sample.path, O_RDONLY | O_CLOEXEC | O_NOATIME | flags);

	return fd < 0 && errno == EPERM ? open(sample.path, O_RDONLY | O_CLOEXEC | flags) : fd;
}

/* Reads the sample's first block. Returns 0 or a positive errno. */
static int read_sample(void)
{
	static char block[BLOCK] __attribute__((aligned(BLOCK)));
	int fd = open_sample(O_DIRECT), err = 0;

	if (fd < 0)
		return errno;
	if (pread(fd, block, BLOCK, 0) < 0)
		err = errno;
	close(fd);
	return err;
}

static json_t *explain_buffered(json_t *f, const char *path)
{
	set_consequence(f, "Cold loads from there go through the page cache even if they do not "
			   "fit, and push other data out of it.");
	add_remedy(f, "Keep models on a local ext4 or XFS. This shows the mount's type:",
		   "findmnt -T %s", shell_quote(path));
	return f;
}

static json_t *no_file(const char *path)
{
	json_t *f = finding("direct-io", ABSENT, "no-file", "%s has no file to try it on", path);

	set_consequence(f, "Cold loads from there have not been checked.");
	add_remedy(f, "Name a model's directory:", "gmm doctor DIR");
	return f;
}

static json_t *try_direct_io(const char *path)
{
	struct statfs fs;
	int err;

	if (!statfs(sample.size ? sample.path : path, &fs) && fs.f_type == TMPFS_MAGIC)
		return finding("direct-io", OK, NULL, "not needed: %s is in memory", path);
	if (!sample.size)
		return no_file(path);
	err = read_sample();
	if (err)
		return explain_buffered(finding("direct-io", LIMITED, "refused",
						"refused in %s: %s", path, strerror(err)),
					sample.path);
	return finding("direct-io", OK, NULL, "works in %s", path);
}

json_t *check_direct_io(const char *name)
{
	char path[PATH_MAX];
	json_t *f;

	if (!realpath(name ? name : ".", path) || access(path, R_OK)) {
		if (!name)
			return no_file("the current directory");
		f = finding("direct-io", FAILED, "bad-path", "%s: %m", name);
		set_consequence(f, "Nothing can be loaded from there.");
		add_remedy(f, "See where the path goes wrong:", "namei -l -- %s",
			   shell_quote(name));
		return f;
	}
	nftw(path, visit, 16, FTW_PHYS | FTW_MOUNT);
	f = try_direct_io(path);
	set_fact(f, "path", path_json(path));
	set_fact(f, "file", sample.size ? path_json(sample.path) : json_null());
	return f;
}
