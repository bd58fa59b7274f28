/* SPDX-License-Identifier: MIT */
/* Paths as text. No function here resolves links. */
#ifndef IO_PATH_H
#define IO_PATH_H

#include <stdbool.h>

/* Returns the path of @name in @dir, for free(); or NULL. */
char *path_join(const char *dir, const char *name);
/* Returns the path of @name in the directory of the file @path, for free(); or NULL. */
char *path_beside(const char *path, const char *name);
bool path_has_suffix(const char *name, const char *suffix);

#endif /* IO_PATH_H */
