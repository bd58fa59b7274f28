/* SPDX-License-Identifier: MIT */
/* The file that a process records to. It is locked for as long as it is open. */
#ifndef TRACE_RECORD_FILE_H
#define TRACE_RECORD_FILE_H

#include <limits.h>

#include "core/util.h"

struct record_file {
	int fd;
	uint64_t size, limit;
	char path[PATH_MAX];
};

/* Returns -EEXIST if another process is recording to @path. */
int record_file_open(struct record_file *file, const char *path);
/*
 * Opens a name from the environment, which other processes may have too. "%p" in it becomes the
 * pid. If the file is in use, or @add_pid is set, the pid is inserted before the extension.
 */
int record_file_open_shared(struct record_file *file, const char *name, bool add_pid);
/* Returns 0 or a positive errno, and does not set gmm_last_error(). */
int record_file_append(struct record_file *file, const char *bytes, size_t size);
/* Returns 0 or a positive errno, and does not set gmm_last_error(). */
int record_file_close(struct record_file *file);

#endif /* TRACE_RECORD_FILE_H */
