// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "trace/input.h"

#define FIRST_ROOM (128 * KIB)
#define INPUT_ROOM (64 * KIB)
#define GZIP_MAGIC "\x1f\x8b"
#define GZIP_ONLY 16 /* added to zlib's window bits */

/* Traces shrink 20 to 80 times, and deflate can reach 1,032. */
#define EXPANSION_MAX 256
#define EXPANSION_FREE (64 * MIB)
#define BARREN_MAX (256 * MIB)

/* For when the input is used up. Only the end of the file leaves fewer than @least bytes. */
static int read_input(struct text *text, size_t least)
{
	z_stream *flow = &text->flow;
	ssize_t got;

	flow->next_in = text->input;
	do {
		got = TEMP_FAILURE_RETRY(
			read(text->fd, text->input + flow->avail_in, INPUT_ROOM - flow->avail_in));
		if (got < 0)
			return fail_errno("read");
		flow->avail_in += got;
		text->input_length += got;
		text->barren += got;
	} while (got && flow->avail_in < least);
	return 0;
}

int text_open(struct text *text, const char *path)
{
	struct stat st;
	int ret;

	*text = (struct text){ open(path, O_RDONLY | O_CLOEXEC), .at = "", .position = { 1, 1 } };
	text->end = text->at;
	if (text->fd < 0)
		return fail_errno("open");
	text->regular = !fstat(text->fd, &st) && S_ISREG(st.st_mode);
	text->input = malloc(INPUT_ROOM);
	ret = text->input ? read_input(text, 2) : no_memory();
	if (ret)
		return ret;
	if (text->flow.avail_in >= 2 && !memcmp(text->input, GZIP_MAGIC, 2)) {
		if (inflateInit2(&text->flow, MAX_WBITS + GZIP_ONLY) != Z_OK)
			return no_memory();
		text->gzip = true;
	}
	return text_more(text);
}

void text_close(struct text *text)
{
	if (text->gzip)
		inflateEnd(&text->flow);
	if (text->fd >= 0)
		close(text->fd);
	free(text->input);
	free(text->buffer);
}

/* With room for as much again, so that whoever starts over after each read stays linear. */
static int make_room(struct text *text)
{
	size_t held = text->end - text->at;
	size_t room = min_u64(max_u64(2 * held, FIRST_ROOM), TEXT_WINDOW_MAX);

	if (held == TEXT_WINDOW_MAX)
		return fail(-EBADMSG,
			    POSITION ": what starts here is longer than %zu MiB, the limit",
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

static int copy_input(struct text *text)
{
	z_stream *flow = &text->flow;
	size_t size = min_u64(flow->avail_in, flow->avail_out);

	flow->next_out = mempcpy(flow->next_out, flow->next_in, size);
	flow->avail_out -= size;
	flow->next_in += size;
	flow->avail_in -= size;
	text->ended = !size;
	return 0;
}

static int fail_gzip(const struct text *text, const char *problem)
{
	struct position reached = text_position(text, (const char *)text->flow.next_out);

	return fail(-EBADMSG, "%s after " POSITION, problem, POSITION_OF(reached));
}

/* Only another member or NULs may follow a member. gzread() would drop anything else unseen. */
static int inflate_input(struct text *text)
{
	z_stream *flow = &text->flow;
	int err;

	if (!text->in_member) {
		text->ended = !flow->avail_in;
		for (; flow->avail_in && !*flow->next_in; flow->avail_in--)
			flow->next_in++;
		if (!flow->avail_in)
			return 0;
		if (*flow->next_in != GZIP_MAGIC[0])
			return fail_gzip(text, "something that is no gzip data follows,");
		inflateReset(flow);
	}
	err = inflate(flow, Z_NO_FLUSH);
	if (err == Z_MEM_ERROR)
		return no_memory();
	if (err == Z_DATA_ERROR)
		return fail_gzip(text, "the gzip data is damaged, as seen");
	text->in_member = err != Z_STREAM_END;
	text->ended = text->gzip_cut = err == Z_BUF_ERROR;
	return 0;
}

/* Empty members, empty blocks and NULs give no text, and a pipe can have any number. */
static int check_gzip(const struct text *text)
{
	if (text->barren > BARREN_MAX + 2 * INPUT_ROOM)
		return fail(-EBADMSG,
			    "its gzip data goes on without text past the limit of %zu MiB",
			    BARREN_MAX / MIB);
	if (text->length > max_u64(EXPANSION_FREE, EXPANSION_MAX * text->input_length))
		return fail(-EBADMSG,
			    "its gzip data expands past the limit of %d times; "
			    "if it really is a trace, gunzip it first",
			    EXPANSION_MAX);
	return 0;
}

int text_more(struct text *text)
{
	z_stream *flow = &text->flow;
	int ret = make_room(text);
	size_t held = text->end - text->at, got;

	if (ret)
		return ret;
	flow->next_out = (Bytef *)text->buffer + held;
	flow->avail_out = text->room - held;
	while (!ret && flow->avail_out && !text->ended) {
		const Bytef *before = flow->next_out;

		ret = flow->avail_in ? 0 : read_input(text, 1);
		if (!ret)
			ret = text->gzip ? check_gzip(text) ?: inflate_input(text) :
					   copy_input(text);
		if (flow->next_out != before)
			text->barren = 0;
	}
	got = text->room - held - flow->avail_out;
	text->crc = crc32(text->crc, (const Bytef *)text->end, got);
	text->length += got;
	text->end += got;
	text->buffer[held + got] = '\0';
	return ret;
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
