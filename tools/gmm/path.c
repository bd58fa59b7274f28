// SPDX-License-Identifier: MIT
/* Builds paths, and tests what they name. */
#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdarg.h>
#include <sys/stat.h>

#include "cli.h"

bool ends_with(const char *text, const char *end)
{
	return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

bool is_url(const char *path)
{
	return !fnmatch("http://*", path, 0) || !fnmatch("https://*", path, 0) ||
	       !fnmatch("s3://*", path, 0);
}

bool is_dir(const char *path)
{
	struct stat st;

	return !stat(path, &st) && S_ISDIR(st.st_mode);
}

bool is_file(const char *path)
{
	struct stat st;

	return !stat(path, &st) && S_ISREG(st.st_mode);
}

const char *dir_of(const char *path, char buf[PATH_MAX])
{
	snprintf(buf, PATH_MAX, "%s", path);
	return dirname(buf);
}

bool find_in(const char *dir, const char *pattern, char *name)
{
	DIR *list = opendir(dir);
	struct dirent *entry;
	bool found = false;

	if (!list)
		return false;
	while (!found && (entry = readdir(list)))
		found = !fnmatch(pattern, entry->d_name, FNM_PERIOD);
	if (found && name)
		snprintf(name, NAME_MAX + 1, "%s", entry->d_name);
	closedir(list);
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
