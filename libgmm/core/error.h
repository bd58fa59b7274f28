/* SPDX-License-Identifier: MIT */
/*
 * The thread's error message. The code that detects a failure sets it with fail(); callers add
 * context in front with fail_in(). Arguments are escaped, so a name from a file is safe to pass.
 */
#ifndef CORE_ERROR_H
#define CORE_ERROR_H

#include <errno.h>

#include "core/util.h"

#define ERROR_MAX 2048

enum error_edit {
	ERROR_REPLACE,
	ERROR_PREFIX, /* followed by ": " and the old message */
	ERROR_APPEND,
};

void error_format(enum error_edit edit, const char *format, ...) __printf(2, 3);
size_t error_length(void);

#define error_set(...) error_format(ERROR_REPLACE, __VA_ARGS__)
#define error_prefix(...) error_format(ERROR_PREFIX, __VA_ARGS__)
#define error_append(...) error_format(ERROR_APPEND, __VA_ARGS__)
#define fail(err, ...) (error_set(__VA_ARGS__), (err))
#define fail_in(err, ...) (error_prefix(__VA_ARGS__), (err))
#define no_memory() fail(-ENOMEM, "out of host memory")
#define fail_null() fail(-EINVAL, "%s: a required argument is NULL", __func__)

/* Sets the message from errno after a failed file operation. Returns an errno of the API. */
static inline int fail_errno(const char *action)
{
	int err = errno;

	error_set("cannot %s: %m", action);
	switch (err) {
	case ENOENT:
	case ENOTDIR:
		return -ENOENT;
	case EACCES:
	case EPERM:
	case EROFS:
		return -EACCES;
	case ENOSPC:
	case EDQUOT:
		return -ENOSPC;
	case ENOMEM:
		return -ENOMEM;
	default:
		return -EIO;
	}
}

/* The first of several failures, saved for another thread or a later call. */
struct saved_error {
	int err;
	char text[ERROR_MAX];
};

/* Saves @err and this thread's message, unless @err is 0 or @saved already has a failure. */
void error_save(struct saved_error *saved, int err);
/* Returns the saved errno, or 0. If there is one, its message becomes this thread's. */
int error_restore(const struct saved_error *saved);

#endif /* CORE_ERROR_H */
