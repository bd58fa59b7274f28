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

/* -EEXIST if another process is recording to it. */
int record_file_open(struct record_file *file, const char *path);
/*
 * For a name from the environment, which other processes have too. "%p" in it is the
 * pid. If it is taken, or @yield is set, the pid goes in before the extension.
 */
int record_file_open_shared(struct record_file *file, const char *name, bool yield);
/* These two return 0 or the system's errno, and leave gmm_last_error() alone. */
int record_file_append(struct record_file *file, const char *bytes, size_t size);
int record_file_close(struct record_file *file);

#endif /* TRACE_RECORD_FILE_H */
