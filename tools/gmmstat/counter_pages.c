// SPDX-License-Identifier: MIT
/*
 * Finds a process's counter pages among its file descriptors. A descriptor may refer to anything
 * and be replaced at any moment, so a file is opened for reading only once it is known to be a
 * memfd, and mapped only once it is known that it cannot shrink.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "gmmstat.h"

#define LINK "/memfd:" GMM_COUNTERS_NAME " (deleted)"

/* Above this many, reading the mappings is the quicker way to rule a process out. */
#define MANY_DESCRIPTORS 256

/* Every memfd is on one file system, which only the kernel can mount. */
static bool is_memfd(const struct statx *file)
{
	static struct stat own;
	static bool probed;

	if (!probed) {
		int fd = memfd_create("gmmstat", MFD_CLOEXEC);

		if (fd < 0 || fstat(fd, &own))
			warn("libgmm's counters are left out, since memfd_create() failed");
		if (fd >= 0)
			close(fd);
		probed = true;
	}
	return own.st_mode && S_ISREG(file->stx_mode) &&
	       makedev(file->stx_dev_major, file->stx_dev_minor) == own.st_dev;
}

/* This cannot block on a FIFO, a lease or an unresponsive file system. */
static int open_memfd(int dir, const char *name)
{
	int fd = -1, path_fd = openat(dir, name, O_PATH | O_CLOEXEC);
	struct statx file;
	char path[32];

	if (path_fd < 0)
		return -1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", path_fd);
	if (!statx(path_fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &file) &&
	    is_memfd(&file))
		fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	close(path_fd);
	return fd;
}

/* A page that is not sealed does not count as bad: it may still be being created. */
static bool read_page(int fd, struct page *page, uint64_t *bad)
{
	int seals = fcntl(fd, F_GET_SEALS);
	void *map = MAP_FAILED;
	struct stat file;
	bool good = false;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file))
		return false;
	*page = (struct page){ file.st_ino, { .size = sizeof(page->counters) } };
	if (file.st_size <= GMM_COUNTERS_MAX_SIZE)
		map = mmap(NULL, file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
	if (map != MAP_FAILED) {
		good = !gmm_counters_parse(map, file.st_size, &page->counters);
		munmap(map, file.st_size);
	}
	*bad += !good;
	return good;
}

static bool has_page_name(int dir, const char *name)
{
	char link[sizeof(LINK)];

	return readlinkat(dir, name, link, sizeof(link)) == sizeof(LINK) - 1 &&
	       !memcmp(link, LINK, sizeof(LINK) - 1);
}

static bool maps_a_page(int dir)
{
	FILE *maps = proc_open(dir, "maps");
	bool found = false;
	char *line = NULL;
	size_t size;

	if (!maps)
		return false;
	while (!found && getline(&line, &size, maps) > 0)
		found = strstr(line, LINK);
	free(line);
	fclose(maps);
	return found;
}

static bool is_duplicate(const struct page *pages, size_t count)
{
	for_each_item(page, pages, count)
		if (page->inode == pages[count].inode)
			return true;
	return false;
}

size_t pages_read(int dir, struct page pages[MAX_PAGES], uint64_t *bad)
{
	DIR *list = proc_list(dir, "fd");
	size_t seen = 0, tried = 0, count = 0;
	const struct dirent *entry;

	if (!list)
		return 0;
	while (tried < MAX_PAGES && (entry = readdir(list))) {
		int fd;

		if (++seen == MANY_DESCRIPTORS && !maps_a_page(dir))
			break;
		if (!has_page_name(dirfd(list), entry->d_name))
			continue;
		tried++;
		fd = open_memfd(dirfd(list), entry->d_name);
		if (fd < 0)
			continue;
		if (read_page(fd, &pages[count], bad) && !is_duplicate(pages, count))
			count++;
		close(fd);
	}
	closedir(list);
	return count;
}
