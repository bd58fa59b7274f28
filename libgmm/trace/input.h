/* SPDX-License-Identifier: MIT */
/* A *text* is a file's bytes, gunzipped if need be, seen through a window that moves forward. */
#ifndef TRACE_INPUT_H
#define TRACE_INPUT_H

#include <inttypes.h>

#include <zlib.h>

#include "core/util.h"

#define TEXT_WINDOW_MAX (32 * MIB)

/* Lines and columns count from 1, and bytes from 0. A column is a byte. */
struct position {
	uint64_t line, column, byte;
};

#define POSITION "line %" PRIu64 ", column %" PRIu64 " (byte %" PRIu64 ")"
#define POSITION_OF(p) (p).line, (p).column, (p).byte

struct text {
	int fd;
	Bytef *input;
	z_stream flow; /* from @input to the window; for a plain file too */
	bool gzip, in_member;

	char *buffer;
	size_t room;
	const char *at, *end; /* the window; *@end is NUL */
	struct position position; /* of @at */
	uint64_t length; /* of all that has been read */
	uint32_t crc; /* likewise */
	uint64_t input_length; /* likewise, before it is gunzipped */
	uint64_t barren; /* the input since the last byte of text */
	bool regular; /* it can be read again */
	bool ended; /* nothing follows the window */
	bool gzip_cut; /* and that is too early */
};

/* text_close() follows, also on failure. */
int text_open(struct text *text, const char *path);
void text_close(struct text *text);

/* Widens the window, which may move it in memory, or finds that the text has ended. */
int text_more(struct text *text);
struct position text_position(const struct text *text, const char *at);
/* Lets go of what lies before @to. */
void text_advance(struct text *text, const char *to);

#endif /* TRACE_INPUT_H */
