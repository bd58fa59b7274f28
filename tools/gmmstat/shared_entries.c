// SPDX-License-Identifier: MIT
/*
 * Finds the shared cache's entries: those that processes have mapped, wherever they are, and those
 * in the usual directories. No lock is taken, and an entry's atime, which orders eviction, is left
 * alone.
 */
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "gmmstat.h"

#define HEX4 "[0-9a-f][0-9a-f][0-9a-f][0-9a-f]"
#define ENTRY_NAME HEX4 HEX4 HEX4 HEX4 ".entry"
#define DELETED " (deleted)"

static char *copy_of(const char *text)
{
	char *copy = strdup(text);

	if (!copy)
		errx(EXIT_FAILURE, "out of memory");
	return copy;
}

static void described(void *arg, const struct gmm_shared_entry *info)
{
	struct shared_entry *entry = arg;

	entry->source = copy_of(info->source);
	entry->gpu = info->device ? copy_of(info->device) : NULL;
	entry->bytes = info->bytes < INT64_MAX ? info->bytes : INT64_MAX;
	entry->dtype = info->dtype ? gmm_dtype_name(info->dtype) : NULL;
}

static struct shared_entry *find_or_add(struct sample *sample, uint64_t device, uint64_t inode,
					const char *path)
{
	for_each_item(entry, sample->entries, sample->nr_entries)
		if (entry->device == device && entry->inode == inode)
			return entry;
	sample->entries = grow(sample->entries, sample->nr_entries, sizeof(*sample->entries));
	sample->entries[sample->nr_entries] =
		(struct shared_entry){ device, inode, .uid = -1, .path = copy_of(path) };
	return &sample->entries[sample->nr_entries++];
}

/*
 * Only a regular file is opened for reading. Returns NULL unless it is one, with @inode if given.
 */
static struct shared_entry *add_file(struct sample *sample, int dir, const char *name,
				     uint64_t inode, const char *path)
{
	int fd, path_fd = openat(dir, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	struct shared_entry *entry = NULL;
	struct stat file;
	char link[32];

	if (path_fd < 0)
		return NULL;
	if (!fstat(path_fd, &file) && S_ISREG(file.st_mode) && (!inode || file.st_ino == inode))
		entry = find_or_add(sample, file.st_dev, file.st_ino, path);
	if (entry && entry->uid < 0) {
		entry->uid = file.st_uid;
		entry->bytes = file.st_size;
		snprintf(link, sizeof(link), "/proc/self/fd/%d", path_fd);
		fd = open(link, O_RDONLY | O_NOATIME | O_NONBLOCK | O_CLOEXEC);
		if (fd >= 0) {
			gmm_shared_describe(fd, described, entry);
			close(fd);
		}
	}
	close(path_fd);
	return entry;
}

struct mapper {
	struct sample *sample;
	int dir, leader;
	uint32_t pid;
};

static void attach(struct shared_entry *entry, const struct mapper *mapper)
{
	struct attachment attachment = { mapper->pid };

	if (entry->nr_attached && entry->attached[entry->nr_attached - 1].pid == mapper->pid)
		return;
	proc_read_name(mapper->leader, attachment.name);
	entry->attached = grow(entry->attached, entry->nr_attached, sizeof(attachment));
	entry->attached[entry->nr_attached++] = attachment;
}

/*
 * A line is "START-END MODE OFFSET MAJOR:MINOR INODE PATH". The path is under the process's root.
 */
static void parse_mapping(char *line, void *arg)
{
	const struct mapper *mapper = arg;
	char *path = strchr(line, '/'), *name, *at, in_root[PATH_MAX + sizeof("root")];
	uint64_t start, end, major, minor, inode;
	struct shared_entry *entry = NULL;
	bool evicted;

	if (!path || !strstr(path, ".entry"))
		return;
	name = strrchr(path, '/') + 1;
	evicted = !fnmatch(ENTRY_NAME DELETED, name, 0);
	if (evicted)
		name[strlen(name) - strlen(DELETED)] = '\0';
	if (fnmatch(ENTRY_NAME, name, 0))
		return;
	start = strtoull(line, &at, 16);
	end = strtoull(at + 1, &at, 16);
	end += strtoull(at + strlen(" rwxp"), &at, 16);
	major = strtoull(at, &at, 16);
	minor = strtoull(at + 1, &at, 16);
	inode = strtoull(at, NULL, 10);

	snprintf(in_root, sizeof(in_root), "root%s", path);
	if (!evicted)
		entry = add_file(mapper->sample, mapper->dir, in_root, inode, path);
	if (!entry)
		entry = find_or_add(mapper->sample, makedev(major, minor), inode, path);
	if (entry->uid < 0 && entry->bytes < end - start)
		entry->bytes = end - start;
	entry->evicted |= evicted;
	attach(entry, mapper);
}

void entries_add_mapped(struct sample *sample, int dir, int leader, uint32_t pid)
{
	proc_read_lines(dir, "maps", parse_mapping, &(struct mapper){ sample, dir, leader, pid });
}

static void add_directory(struct sample *sample, const char *path)
{
	DIR *list = opendir(path);
	const struct dirent *file;
	char whole[PATH_MAX + sizeof(file->d_name)];

	if (!list)
		return;
	while ((file = readdir(list))) {
		snprintf(whole, sizeof(whole), "%s/%s", path, file->d_name);
		if (!fnmatch(ENTRY_NAME, file->d_name, 0))
			add_file(sample, dirfd(list), file->d_name, 0, whole);
	}
	closedir(list);
}

/* A device entry's file can outlive its last holder, but its memory cannot. */
static void drop_dead(struct sample *sample)
{
	size_t kept = 0;

	for_each_item(entry, sample->entries, sample->nr_entries) {
		if (entry->gpu && !entry->nr_attached)
			entry_free(entry);
		else
			sample->entries[kept++] = *entry;
	}
	sample->nr_entries = kept;
}

void entry_free(struct shared_entry *entry)
{
	free(entry->path);
	free(entry->source);
	free(entry->gpu);
	free(entry->attached);
}

static int by_path(const void *left, const void *right)
{
	const struct shared_entry *a = left, *b = right;

	return strcmp(a->path, b->path) ?: (a->inode > b->inode) - (a->inode < b->inode);
}

void entries_finish(struct sample *sample)
{
	const char *chosen = getenv("GMM_SHARED_DIR");
	glob_t defaults;

	if (!sample->pid && chosen)
		add_directory(sample, chosen);
	if (!sample->pid && !glob("/dev/shm/gmm-[0-9]*", 0, NULL, &defaults)) {
		for (size_t i = 0; i < defaults.gl_pathc; i++)
			add_directory(sample, defaults.gl_pathv[i]);
		globfree(&defaults);
	}
	drop_dead(sample);
	if (sample->entries)
		qsort(sample->entries, sample->nr_entries, sizeof(*sample->entries), by_path);
}
