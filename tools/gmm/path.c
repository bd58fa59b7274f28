// SPDX-License-Identifier: MIT
#include <dirent.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli.h"

bool ends_with(const char *text, const char *end)
{
	return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

bool is_folder(const char *path)
{
	struct stat st;

	return !stat(path, &st) && S_ISDIR(st.st_mode);
}

bool is_file(const char *path)
{
	struct stat st;

	return !stat(path, &st) && S_ISREG(st.st_mode);
}

const char *last_name(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

bool find_in(const char *folder, const char *pattern, char *name)
{
	DIR *dir = opendir(folder);
	struct dirent *entry;
	bool found = false;

	if (!dir)
		return false;
	while (!found && (entry = readdir(dir)))
		found = !fnmatch(pattern, entry->d_name, FNM_PERIOD);
	if (found && name)
		snprintf(name, NAME_MAX + 1, "%s", entry->d_name);
	closedir(dir);
	return found;
}

int make_path(char path[PATH_MAX], const char *format, ...)
{
	va_list list;
	int length;

	va_start(list, format);
	length = vsnprintf(path, PATH_MAX, format, list);
	va_end(list);
	return length < PATH_MAX ? EXIT_SUCCESS : complain("%.200s...: the path is too long", path);
}

int append_path(json_t *array, const char *path)
{
	return json_array_append_new(array, json_string_nocheck(path)) ? out_of_memory() :
									 EXIT_SUCCESS;
}

bool same_file(const char *a, const char *b)
{
	struct stat x, y;

	return !stat(a, &x) && !stat(b, &y) && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}
