// SPDX-License-Identifier: GPL-2.0
/* A test's temporary directory, and reading and writing whole files. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>

#include "support.h"

static char directory[256];

const char *scratch(const char *name)
{
	static char paths[4][PATH_MAX];
	static unsigned int next;
	char *path = paths[next++ % 4];
	const char *base = getenv("TMPDIR");

	if (!*directory) {
		snprintf(directory, sizeof(directory), "%s/gmm-test.XXXXXX", base ? base : "/tmp");
		must_syscall(mkdtemp(directory), directory);
	}
	snprintf(path, PATH_MAX, "%s/%s", directory, name);
	return path;
}

static size_t walk_scratch(bool remove)
{
	DIR *dir = opendir(scratch(""));
	struct dirent *entry;
	size_t count = 0;

	must_syscall(dir, directory);
	while ((entry = readdir(dir))) {
		if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
			continue;
		count++;
		if (remove)
			unlinkat(dirfd(dir), entry->d_name, 0);
	}
	closedir(dir);
	return count;
}

size_t scratch_files(void)
{
	return walk_scratch(false);
}

void scratch_remove(void)
{
	if (!*directory)
		return;
	walk_scratch(true);
	rmdir(directory);
	*directory = '\0';
}

void write_file(const char *path, const void *bytes, size_t size)
{
	FILE *file = fopen(path, "w");

	must_syscall(file && fwrite(bytes, 1, size, file) == size && !fclose(file), path);
}

const char *write_safetensors(const char *header, size_t size)
{
	const char *path = scratch("made.safetensors");
	uint64_t length = strlen(header);
	FILE *file = fopen(path, "w");

	must_syscall(file, path);
	fwrite(&length, sizeof(length), 1, file);
	fputs(header, file);
	for (size_t i = 0; i < size; i++)
		fputc(i, file);
	must_syscall(!fclose(file), path);
	return path;
}

char *read_file(const char *path, size_t *size)
{
	FILE *file = fopen(path, "r");
	char *bytes;

	must_syscall(file && !fseek(file, 0, SEEK_END), path);
	*size = ftell(file);
	bytes = calloc(1, *size + 1);
	must_syscall(bytes && !fseek(file, 0, SEEK_SET) && fread(bytes, 1, *size, file) == *size,
		     path);
	fclose(file);
	return bytes;
}
