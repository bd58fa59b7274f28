// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <string.h>

#include "io/path.h"

char *path_join(const char *dir, const char *name)
{
	bool slash = *dir && dir[strlen(dir) - 1] == '/';
	char *path;

	return asprintf(&path, "%s%s%s", dir, slash ? "" : "/", name) < 0 ? NULL : path;
}

char *path_beside(const char *path, const char *name)
{
	const char *slash = strrchr(path, '/');
	char *beside;

	return asprintf(&beside, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name) < 0 ?
		       NULL :
		       beside;
}

bool path_has_suffix(const char *name, const char *suffix)
{
	return strlen(name) >= strlen(suffix) &&
	       !strcmp(name + strlen(name) - strlen(suffix), suffix);
}
