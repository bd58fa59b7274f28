/* SPDX-License-Identifier: MIT */
/* Reads a trace file, plain or gzip, through a sliding window over its uncompressed text. */
#ifndef TRACE_INPUT_H
#define TRACE_INPUT_H

#include <inttypes.h>

#include <zlib.h>

#include "core/util.h"

/* Lines and columns count from 1, and bytes from 0. A column is one byte wide. */
struct text_pos {
	uint64_t line, column, byte;
};

#define POS_FORMAT "line %" PRIu64 ", column %" PRIu64 " (byte %" PRIu64 ")"
#define POS_ARGS(p) (p).line, (p).column, (p).byte

struct trace_input {
	int fd;
	Bytef *raw; /* bytes of the file, before decompression */
	z_stream zs; /* from @raw to the window; a plain file uses its pointers too */
	bool gzip, in_member;

	char *buffer;
	size_t capacity;
	const char *at, *end; /* the window; *@end is NUL */
	struct text_pos position; /* of @at */
	uint64_t length; /* of the text read so far */
	uint32_t crc; /* of the text read so far */
	uint64_t raw_length; /* bytes read from the file so far */
	uint64_t raw_without_text; /* bytes read from the file since it last produced text */
	bool regular; /* a regular file, which can be read again */
	bool ended; /* no text follows the window */
	bool gzip_truncated; /* the file ended inside a gzip member */
};

/* The caller must call trace_input_close() even if this fails. */
int trace_input_open(struct trace_input *in, const char *path);
void trace_input_close(struct trace_input *in);

/* Extends the window, or sets @in->ended. Invalidates pointers into the window. */
int trace_input_fill(struct trace_input *in);
struct text_pos trace_input_pos(const struct trace_input *in, const char *at);
/* Drops the text before @to from the window. */
void trace_input_advance(struct trace_input *in, const char *to);

#endif /* TRACE_INPUT_H */
