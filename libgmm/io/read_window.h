/* SPDX-License-Identifier: MIT */
/*
 * Read-ahead for sources whose every request costs a round trip. A small read fetches a *window*,
 * which grows while the reads are sequential. The process has a few windows for all its sources.
 */
#ifndef IO_READ_WINDOW_H
#define IO_READ_WINDOW_H

#include "io/source.h"

/* What is still to be read. */
struct read_cursor {
	struct iovec *iov;
	int count;
	uint64_t offset, end;
};

/* Makes one request for all that @cursor lacks. May modify it. */
typedef int (*read_window_fetch_fn)(struct source *s, struct read_cursor *cursor);

struct read_cursor read_window_cursor(struct iovec *iov, int count, uint64_t offset);
/* Advances @cursor through the @size bytes that the source has at @offset, if it is among them. */
void read_window_copy(struct read_cursor *cursor, const char *bytes, uint64_t offset, size_t size);

/* A load plans its own requests, so its reads use windows but make none. */
int read_window_read(struct source *s, read_window_fetch_fn fetch, struct read_cursor *cursor);
/* Frees the windows of a source that is being closed. */
void read_window_forget(const struct source *s);

#endif /* IO_READ_WINDOW_H */
