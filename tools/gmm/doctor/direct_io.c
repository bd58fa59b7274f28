// SPDX-License-Identifier: MIT
/* Checks where models are read from, and where they are cached. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "doctor.h"

/* As libgmm aligns its direct reads. */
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

/* Returns the errno, or 0. */
static int read_sample(int open_flags, int read_flags)
{
	static char block[BLOCK] __attribute__((aligned(BLOCK)));
	int fd = open_sample(open_flags), err = 0;

	if (fd < 0)
		return errno;
	if (preadv2(fd, &(struct iovec){ block, BLOCK }, 1, 0, read_flags) < 0)
		err = errno;
	close(fd);
	return err;
}

static json_t *buffered(json_t *f, const char *path)
{
	set_consequence(f, "Cold loads from there go through the page cache, and push other data "
			   "out of it.");
	add_remedy(f, "Keep models on a local ext4 or XFS. This shows what that mount is:",
		   "findmnt -T %s", quoted(path));
	return f;
}

static json_t *no_file(const char *path)
{
	json_t *f = finding("direct-io", ABSENT, "no-file", "%s has no file to try it on", path);

	set_consequence(f, "Nothing is known of cold loads from there.");
	add_remedy(f, "Name a model's folder:", "gmm doctor DIR");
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
	err = read_sample(O_DIRECT, 0);
	if (err)
		return buffered(finding("direct-io", LIMITED, "refused", "refused in %s: %s", path,
					strerror(err)),
				sample.path);
	/* libgmm reads directly only what it knows to be cold. */
	err = read_sample(0, RWF_NOWAIT);
	if (err && err != EAGAIN)
		return buffered(finding("direct-io", LIMITED, "no-nowait",
					"not used in %s, whose file system cannot say what is "
					"cached",
					path),
				sample.path);
	return finding("direct-io", OK, NULL, "works in %s", path);
}

json_t *check_direct_io(const char *name)
{
	char path[PATH_MAX];
	json_t *f;

	if (!realpath(name ? name : ".", path) || access(path, R_OK)) {
		if (!name)
			return no_file("the current folder");
		f = finding("direct-io", FAILED, "bad-path", "%s: %m", name);
		set_consequence(f, "Nothing can be loaded from there.");
		add_remedy(f, "See where the path goes wrong:", "namei -l -- %s", quoted(name));
		return f;
	}
	nftw(path, visit, 16, FTW_PHYS | FTW_MOUNT);
	f = try_direct_io(path);
	set_fact(f, "path", path_json(path));
	set_fact(f, "file", sample.size ? path_json(sample.path) : json_null());
	return f;
}

static void advise_moving(json_t *f)
{
	add_remedy(f, "Put the cache in another folder, best on a tmpfs:",
		   "export GMM_SHARED_DIR=DIR/gmm-$UID");
}

static unsigned long long taken_mib(const char *mount)
{
	struct statfs fs;

	return statfs(mount, &fs) ? 0 : (fs.f_blocks - fs.f_bfree) * fs.f_bsize >> 20;
}

static json_t *cramped(const char *folder, uint64_t budget, uint64_t fits)
{
	json_t *f =
		finding("shared-cache", LIMITED, "small", "%s has room for %s, of a budget of %s",
			folder, size_of(fits), size_of(budget));
	unsigned long long mib = (budget - 1) / (1 << 20) + 1;

	set_consequence(f, "A larger model bypasses the cache, and each process loads its own "
			   "copy.");
	if (strncmp(folder, "/dev/shm/", strlen("/dev/shm/")) != 0)
		advise_moving(f);
	else if (in_container())
		add_remedy(f, "Start the container with more:", "docker run --shm-size %llum ...",
			   mib);
	else
		add_remedy(f, "Remove what fills /dev/shm, or enlarge it:",
			   "sudo mount -o remount,size=%llum /dev/shm",
			   mib + taken_mib("/dev/shm"));
	return f;
}

json_t *check_shared_cache(const struct gmm_shared_opts *opts)
{
	struct gmm_shared_room room = { .size = sizeof(room) };
	char folder[PATH_MAX];
	int ret = gmm_shared_measure(opts, &room, folder, sizeof(folder));
	uint64_t fits = room.budget;
	json_t *f;

	if (ret == -EINVAL) {
		f = finding("shared-cache", FAILED, "setting", "%s", gmm_last_error());
		set_consequence(f, "A load through the cache fails.");
		add_remedy(f, "Go back to the defaults:", "unset GMM_SHARED_BUDGET GMM_SHARED_DIR");
		return f;
	}
	/* A new entry can evict the others. */
	if (room.available < fits && room.available + room.used < fits)
		fits = room.available + room.used;
	if (ret) {
		f = finding("shared-cache", LIMITED, "folder", "%s", gmm_last_error());
		set_consequence(f, "Loads bypass the cache, and each process has its own copy.");
		advise_moving(f);
	} else {
		/* By default the two sizes are about equal, and others use /dev/shm too. */
		f = fits < room.budget / 2 ?
			    cramped(folder, room.budget, fits) :
			    finding("shared-cache", OK, NULL, "%s has room for %s, and holds %s",
				    folder, size_of(fits), size_of(room.used));
		set_fact(f, "room_bytes", bytes_json(fits));
		set_fact(f, "used_bytes", bytes_json(room.used));
	}
	set_fact(f, "folder", path_json(folder));
	set_fact(f, "budget_bytes", bytes_json(room.budget));
	return f;
}
