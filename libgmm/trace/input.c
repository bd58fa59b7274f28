// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "trace/input.h"

#define WINDOW_MAX (32 * MIB)
#define WINDOW_MIN (128 * KIB)
#define RAW_SIZE (64 * KIB)
#define GZIP_MAGIC "\x1f\x8b"
#define GZIP_ONLY 16 /* added to zlib's window bits */

/* Traces compress 20 to 80 times, and deflate can reach 1,032. */
#define EXPANSION_MAX 256
#define EXPANSION_FREE (64 * MIB)
#define RAW_WITHOUT_TEXT_MAX (256 * MIB)

/* Refills @in->raw, which is empty, with at least @least bytes unless the file ends first. */
static int read_raw(struct trace_input *in, size_t least)
{
	z_stream *zs = &in->zs;
	ssize_t got;

	zs->next_in = in->raw;
	do {
		got = TEMP_FAILURE_RETRY(
			read(in->fd, in->raw + zs->avail_in, RAW_SIZE - zs->avail_in));
		if (got < 0)
			return fail_errno("read");
		zs->avail_in += got;
		in->raw_length += got;
		in->raw_without_text += got;
	} while (got && zs->avail_in < least);
	return 0;
}

int trace_input_open(struct trace_input *in, const char *path)
{
	struct stat st;
	int ret;

	*in = (struct trace_input){ open(path, O_RDONLY | O_CLOEXEC), .at = "",
				    .position = { 1, 1 } };
	in->end = in->at;
	if (in->fd < 0)
		return fail_errno("open");
	in->regular = !fstat(in->fd, &st) && S_ISREG(st.st_mode);
	in->raw = malloc(RAW_SIZE);
	ret = in->raw ? read_raw(in, 2) : no_memory();
	if (ret)
		return ret;
	if (in->zs.avail_in >= 2 && !memcmp(in->raw, GZIP_MAGIC, 2)) {
		if (inflateInit2(&in->zs, MAX_WBITS + GZIP_ONLY) != Z_OK)
			return no_memory();
		in->gzip = true;
	}
	return trace_input_fill(in);
}

void trace_input_close(struct trace_input *in)
{
	if (in->gzip)
		inflateEnd(&in->zs);
	if (in->fd >= 0)
		close(in->fd);
	free(in->raw);
	free(in->buffer);
}

/* Makes room to double the window, so that rescanning it after each read takes linear time. */
static int grow_window(struct trace_input *in)
{
	size_t held = in->end - in->at;
	size_t capacity = min_u64(max_u64(2 * held, WINDOW_MIN), WINDOW_MAX);

	if (held == WINDOW_MAX)
		return fail(-EBADMSG,
			    POS_FORMAT ": what starts here is longer than %zu MiB, the limit",
			    POS_ARGS(in->position), WINDOW_MAX / MIB);
	if (held)
		memmove(in->buffer, in->at, held);
	if (capacity > in->capacity) {
		char *buffer = realloc(in->buffer, capacity + 1);

		if (!buffer)
			return no_memory();
		in->buffer = buffer;
		in->capacity = capacity;
	}
	in->at = in->buffer;
	in->end = in->buffer + held;
	return 0;
}

static int copy_raw(struct trace_input *in)
{
	z_stream *zs = &in->zs;
	size_t size = min_u64(zs->avail_in, zs->avail_out);

	zs->next_out = mempcpy(zs->next_out, zs->next_in, size);
	zs->avail_out -= size;
	zs->next_in += size;
	zs->avail_in -= size;
	in->ended = !size;
	return 0;
}

static int fail_gzip(const struct trace_input *in, const char *problem)
{
	struct text_pos reached = trace_input_pos(in, (const char *)in->zs.next_out);

	return fail(-EBADMSG, "%s after " POS_FORMAT, problem, POS_ARGS(reached));
}

/* Only another member or NULs may follow a member. gzread() would silently drop other data. */
static int inflate_raw(struct trace_input *in)
{
	z_stream *zs = &in->zs;
	int err;

	if (!in->in_member) {
		in->ended = !zs->avail_in;
		for (; zs->avail_in && !*zs->next_in; zs->avail_in--)
			zs->next_in++;
		if (!zs->avail_in)
			return 0;
		if (*zs->next_in != GZIP_MAGIC[0])
			return fail_gzip(in, "data that is not gzip follows,");
		inflateReset(zs);
	}
	err = inflate(zs, Z_NO_FLUSH);
	if (err == Z_MEM_ERROR)
		return no_memory();
	if (err == Z_DATA_ERROR)
		return fail_gzip(in, "the gzip data is damaged, as seen");
	in->in_member = err != Z_STREAM_END;
	in->ended = in->gzip_truncated = err == Z_BUF_ERROR;
	return 0;
}

/* Empty members, empty blocks and NULs produce no text, and a pipe can have any number. */
static int check_gzip(const struct trace_input *in)
{
	if (in->raw_without_text > RAW_WITHOUT_TEXT_MAX + 2 * RAW_SIZE)
		return fail(-EBADMSG,
			    "its gzip data goes on without text past the limit of %zu MiB",
			    RAW_WITHOUT_TEXT_MAX / MIB);
	if (in->length > max_u64(EXPANSION_FREE, EXPANSION_MAX * in->raw_length))
		return fail(-EBADMSG,
			    "its gzip data expands past the limit of %d times; "
			    "if it really is a trace, gunzip it first",
			    EXPANSION_MAX);
	return 0;
}

int trace_input_fill(struct trace_input *in)
{
	z_stream *zs = &in->zs;
	int ret = grow_window(in);
	size_t held = in->end - in->at, got;

	if (ret)
		return ret;
	zs->next_out = (Bytef *)in->buffer + held;
	zs->avail_out = in->capacity - held;
	while (!ret && zs->avail_out && !in->ended) {
		const Bytef *before = zs->next_out;

		ret = zs->avail_in ? 0 : read_raw(in, 1);
		if (!ret)
			ret = in->gzip ? check_gzip(in) ?: inflate_raw(in) : copy_raw(in);
		if (zs->next_out != before)
			in->raw_without_text = 0;
	}
	got = in->capacity - held - zs->avail_out;
	in->crc = crc32(in->crc, (const Bytef *)in->end, got);
	in->length += got;
	in->end += got;
	in->buffer[held + got] = '\0';
	return ret;
}

struct text_pos trace_input_pos(const struct trace_input *in, const char *at)
{
	struct text_pos position = in->position;
	const char *line = in->at, *newline;

	for (; (newline = memchr(line, '\n', at - line)); line = newline + 1) {
		position.line++;
		position.column = 1;
	}
	position.column += at - line;
	position.byte += at - in->at;
	return position;
}

void trace_input_advance(struct trace_input *in, const char *to)
{
	in->position = trace_input_pos(in, to);
	in->at = to;
}
