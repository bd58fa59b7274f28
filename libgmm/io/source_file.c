// SPDX-License-Identifier: MIT
/* A source that reads a local file with pread(). */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "core/error.h"
#include "io/io.h"
#include "io/path.h"
#include "io/source.h"

#define REQUEST_SIZE (4 * MIB)
#define QUEUE_DEPTH 128
#define HUGE_FOLIO (2 * MIB)

/* Older kernel headers lack it. */
#ifndef FUSE_SUPER_MAGIC
#define FUSE_SUPER_MAGIC 0x65735546
#endif

static int open_in_set(int dir_fd, const char *path, struct source_set *set, struct source **out);

static int file_readv(struct source *s, struct iovec *iov, int count, uint64_t offset)
{
	return io_rw(source_as_file(s)->fd, false, iov, count, offset);
}

/* Ignores the ctime, which also changes when a save renames another file over this one. */
static int file_check_unchanged(struct source *s)
{
	const struct stat *then = &source_as_file(s)->stat;
	struct stat now;

	if (fstat(source_as_file(s)->fd, &now))
		return fail_errno("stat");
	if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
	    now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
		return fail(-EBADMSG, "the file was written to while it was being read");
	return 0;
}

static int file_open_sibling(struct source *s, const char *name, struct source **out)
{
	char *path = path_beside(s->name, name);
	int ret = path ? open_in_set(AT_FDCWD, path, s->set, out) : no_memory();

	free(path);
	return ret;
}

static int file_map(struct source *s, uint64_t offset, size_t size, void **out)
{
	*out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
		    source_as_file(s)->fd, offset);
	if (*out == MAP_FAILED && errno == ENOMEM)
		return fail(-ENOMEM, "no memory or addresses to map it; check vm.max_map_count");
	return *out == MAP_FAILED ? fail_errno("map it") : 0;
}

/*
 * Reads that come out of order fill the page cache with single pages. A fault in a mapping that
 * wants huge pages reads huge folios where the file system has them, which are cheaper to read, to
 * copy from and to map. Populating reports an error instead of raising SIGBUS.
 */
static void file_prefetch(struct source *s, uint64_t offset, size_t size)
{
	const uint64_t start = align_down(offset, HUGE_FOLIO), length = offset + size - start;
	char *addr = mmap(NULL, length, PROT_READ, MAP_SHARED, source_as_file(s)->fd, start);

	if (addr == MAP_FAILED)
		return;
	if (!madvise(addr, length, MADV_HUGEPAGE))
		for (uint64_t at = 0; at < length; at += HUGE_FOLIO)
			madvise(addr + at, 1, MADV_POPULATE_READ);
	munmap(addr, length);
}

static void set_put(struct source_set *set)
{
	if (!--set->refs)
		free(set);
}

static void file_close(struct source *s)
{
	set_put(s->set);
	close(source_as_file(s)->fd);
	free(source_as_file(s));
}

static const struct source_ops file_ops = {
	.readv = file_readv,
	.check_unchanged = file_check_unchanged,
	.open_sibling = file_open_sibling,
	.close = file_close,
	.probe = source_file_probe,
	.get_direct = source_file_get_direct,
	.put_direct = source_file_put_direct,
	.prefetch = file_prefetch,
	.map = file_map,
};

bool source_is_file(const struct source *s)
{
	return s->ops == &file_ops;
}

struct file_source *source_as_file(struct source *s)
{
	if (!source_is_file(s))
		abort();
	return container_of(s, struct file_source, base);
}

/* Tells the FUSE file systems that pass reads on to a disk from those that may stream objects. */
static bool is_local_fuse(dev_t dev)
{
	FILE *mounts = fopen("/proc/self/mountinfo", "re");
	char line[4096], number[32];
	bool local = false;

	if (!mounts)
		return false;
	snprintf(number, sizeof(number), " %u:%u /", major(dev), minor(dev));
	while (!local && fgets(line, sizeof(line), mounts))
		local = strstr(line, number) &&
			(strstr(line, " - virtiofs ") || strstr(line, " - fuseblk") ||
			 strstr(line, " - fuse.fuse-overlayfs "));
	fclose(mounts);
	return local;
}

void source_file_init(struct file_source *file, const char *name, int fd, const struct stat *st)
{
	struct statfs fs;

	*file = (struct file_source){ { &file_ops, name, st->st_size, REQUEST_SIZE, QUEUE_DEPTH },
				      fd,
				      *st,
				      .direct_lock = PTHREAD_MUTEX_INITIALIZER };
	if (fstatfs(fd, &fs))
		return;
	file->in_memory = fs.f_type == TMPFS_MAGIC;
	file->base.sequential = fs.f_type == FUSE_SUPER_MAGIC && !is_local_fuse(st->st_dev);
}

static int open_in_set(int dir_fd, const char *path, struct source_set *set, struct source **out)
{
	struct file_source *file = NULL;
	int fd = io_open(dir_fd, path), ret;
	struct stat st;

	if (fd < 0 && errno == EMFILE)
		return fail(-EMFILE,
			    "too many open files, and each shard stays open; raise \"ulimit -n\"");
	if (fd < 0 && errno == EINTR)
		return fail(-EINTR, "opening it was interrupted by a signal; try again");
	if (fd < 0)
		return fail_errno("open");

	if (fstat(fd, &st))
		ret = fail_errno("stat");
	else if (!S_ISREG(st.st_mode))
		ret = fail(-EINVAL, "this is not a regular file; save it to one first");
	else
		ret = (file = malloc(sizeof(*file) + strlen(path) + 1)) ? 0 : no_memory();
	if (ret) {
		close(fd);
		return ret;
	}
	source_file_init(file, memcpy(file + 1, path, strlen(path) + 1), fd, &st);
	file->base.set = set;
	set->refs++;
	set->size += st.st_size;
	*out = &file->base;
	return 0;
}

int source_file_open(int dir_fd, const char *path, struct source **out)
{
	struct source_set *set = calloc(1, sizeof(*set));
	int ret = set ? open_in_set(dir_fd, path, set, out) : no_memory();

	if (ret)
		free(set);
	return ret;
}
