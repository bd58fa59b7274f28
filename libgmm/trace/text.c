// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "trace/text.h"

#define FIRST_ROOM (128 * KIB)

int text_open(struct text *text, const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	struct stat st;

	*text = (struct text){ .at = "", .position = { 1, 1 } };
	text->end = text->at;
	if (fd < 0)
		return fail_errno("open");
	text->regular = !fstat(fd, &st) && S_ISREG(st.st_mode);
	text->file = gzdopen(fd, "r");
	if (!text->file) {
		close(fd);
		return no_memory();
	}
	return text_more(text);
}

void text_close(struct text *text)
{
	if (text->file)
		gzclose(text->file);
	free(text->buffer);
}

/* With room for as much again, so that whoever starts over after each read stays linear. */
static int make_room(struct text *text)
{
	size_t held = text->end - text->at;
	size_t room = min_u64(max_u64(2 * held, FIRST_ROOM), TEXT_WINDOW_MAX);

	if (held == TEXT_WINDOW_MAX)
		return fail(-EBADMSG, POSITION ": what starts here is longer than %zu MiB",
			    POSITION_OF(text->position), TEXT_WINDOW_MAX / MIB);
	if (held)
		memmove(text->buffer, text->at, held);
	if (room > text->room) {
		char *buffer = realloc(text->buffer, room + 1);

		if (!buffer)
			return no_memory();
		text->buffer = buffer;
		text->room = room;
	}
	text->at = text->buffer;
	text->end = text->buffer + held;
	return 0;
}

int text_more(struct text *text)
{
	int ret = make_room(text), got, err;
	size_t held = text->end - text->at;

	if (ret)
		return ret;
	got = gzread(text->file, text->buffer + held, text->room - held);
	gzerror(text->file, &err);
	if (err == Z_ERRNO)
		return fail_errno("read");
	if (err == Z_MEM_ERROR)
		return no_memory();
	if (got < 0 || err == Z_DATA_ERROR) {
		struct position reached = text_position(text, text->end);

		return fail(-EBADMSG, "the gzip data is damaged, as seen after " POSITION,
			    POSITION_OF(reached));
	}
	text->crc = crc32(text->crc, (const Bytef *)text->end, got);
	text->length += got;
	text->end += got;
	text->buffer[held + got] = '\0';
	text->ended = held + got < text->room;
	text->gzip_cut = err == Z_BUF_ERROR;
	return 0;
}

struct position text_position(const struct text *text, const char *at)
{
	struct position position = text->position;
	const char *line = text->at, *newline;

	for (; (newline = memchr(line, '\n', at - line)); line = newline + 1) {
		position.line++;
		position.column = 1;
	}
	position.column += at - line;
	position.byte += at - text->at;
	return position;
}

void text_advance(struct text *text, const char *to)
{
	text->position = text_position(text, to);
	text->at = to;
}
