// SPDX-License-Identifier: MIT
/* A source that reads a local file with pread(). */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "io/io.h"
#include "io/path.h"
#include "io/source.h"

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
	int ret = path ? source_file_open(AT_FDCWD, path, out) : no_memory();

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

static void file_close(struct source *s)
{
	close(source_as_file(s)->fd);
	free(source_as_file(s));
}

static const struct source_ops file_ops = {
	.readv = file_readv,
	.check_unchanged = file_check_unchanged,
	.open_sibling = file_open_sibling,
	.close = file_close,
	.probe = source_file_probe,
	.read_direct = source_file_read_direct,
	.map = file_map,
};

struct file_source *source_as_file(struct source *s)
{
	if (s->ops != &file_ops)
		abort();
	return container_of(s, struct file_source, base);
}

void source_file_init(struct file_source *file, const char *name, int fd, const struct stat *st)
{
	*file = (struct file_source){ { &file_ops, name, st->st_size, 4 * MIB, 8 }, fd, *st };
}

int source_file_open(int dir_fd, const char *path, struct source **out)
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
	*out = &file->base;
	return 0;
}
