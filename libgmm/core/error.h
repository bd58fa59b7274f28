/* SPDX-License-Identifier: MIT */
/*
 * Whoever finds a failure words it, with fail(); callers that know more put
 * that in front, with fail_in(). Arguments are escaped on the way, so a name
 * from a file can be passed as it is.
 */
#ifndef CORE_ERROR_H
#define CORE_ERROR_H

#include <errno.h>

#include "core/util.h"

#define ERROR_MAX 2048

void error_set(const char *format, ...) __printf(1, 2);
void error_prefix(const char *format, ...) __printf(1, 2);
void error_append(const char *format, ...) __printf(1, 2);
size_t error_length(void);

#define fail(err, ...) (error_set(__VA_ARGS__), (err))
#define fail_in(err, ...) (error_prefix(__VA_ARGS__), (err))
#define no_memory() fail(-ENOMEM, "out of host memory")
#define fail_null() fail(-EINVAL, "%s: a required argument is NULL", __func__)

/* Words errno after a failed call on a file, and maps it to one that libgmm documents. */
static inline int fail_errno(const char *doing)
{
	int err = errno;

	error_set("cannot %s: %m", doing);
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

/* The first of several failures, kept for another thread or a later call. */
struct kept_error {
	int err;
	char text[ERROR_MAX];
};

/* Keeps @err and this thread's message, unless @err is 0 or a failure is kept already. */
void error_keep(struct kept_error *kept, int err);
/* Returns the kept failure, if any, and makes its message this thread's. */
int error_recall(const struct kept_error *kept);

#endif /* CORE_ERROR_H */
