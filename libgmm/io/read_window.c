// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/error.h"
#include "core/fork.h"
#include "io/read_window.h"
#include "io/threads.h"

#define NR_WINDOWS 8
#define MIN_WINDOW (256 * KIB)
#define MAX_WINDOW (16 * MIB)
#define GROWTH 4
/* A read this soon after a window is still sequential. */
#define MAX_SKIP (64 * KIB)
/* A window is fetched by several requests at once, each of at least this size. */
#define MIN_PIECE (2 * MIB)

struct read_window {
	const struct source *source; /* NULL if it is unused */
	char *bytes;
	uint64_t offset;
	size_t size;
	uint64_t used; /* when */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* never held during a request */
static struct read_window windows[NR_WINDOWS];
static uint64_t uses;

DEFINE_FORK_LOCK(lock)

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(fork_prepare, fork_parent, fork_parent);
}

struct read_cursor read_window_cursor(struct iovec *iov, int count, uint64_t offset)
{
	struct read_cursor cursor = { iov, count, offset, offset };

	for (int i = 0; i < count; i++)
		cursor.end += iov[i].iov_len;
	return cursor;
}

void read_window_copy(struct read_cursor *c, const char *bytes, uint64_t offset, size_t size)
{
	while (c->offset < c->end && c->offset >= offset && c->offset - offset < size) {
		const size_t part = min_u64(c->iov->iov_len, size - (c->offset - offset));

		if (part)
			memcpy(c->iov->iov_base, bytes + (c->offset - offset), part);
		c->offset += part;
		c->iov->iov_base = (char *)c->iov->iov_base + part;
		c->iov->iov_len -= part;
		if (!c->iov->iov_len) {
			c->iov++;
			c->count--;
		}
	}
}

static void drop(struct read_window *w)
{
	free(w->bytes);
	*w = (struct read_window){};
}

/* Copies what the windows have. Returns the size of the window to fetch for the rest. */
static size_t use_windows(const struct source *s, struct read_cursor *c, bool replace)
{
	size_t next = MIN_WINDOW;
	uint64_t before;

	pthread_mutex_lock(&lock);
	do {
		before = c->offset;
		for (struct read_window *w = windows; w < windows + NR_WINDOWS; w++) {
			if (w->source != s || c->offset - w->offset >= w->size)
				continue;
			read_window_copy(c, w->bytes, w->offset, w->size);
			w->used = ++uses;
		}
	} while (c->offset > before);
	for (struct read_window *w = windows; w < windows + NR_WINDOWS; w++) {
		if (!replace || c->offset == c->end || w->source != s ||
		    c->offset - (w->offset + w->size) > MAX_SKIP)
			continue;
		next = min_u64(GROWTH * w->size, MAX_WINDOW);
		/* Small ones stay, for a reader that is only roughly in order. */
		if (w->size > MIN_PIECE)
			drop(w);
	}
	pthread_mutex_unlock(&lock);
	return next;
}

static void keep(struct read_window window)
{
	struct read_window *oldest = windows;

	pthread_mutex_lock(&lock);
	for (struct read_window *w = windows; w < windows + NR_WINDOWS; w++)
		if (w->used < oldest->used)
			oldest = w;
	drop(oldest);
	*oldest = window;
	oldest->used = ++uses;
	pthread_mutex_unlock(&lock);
}

struct window_fetch {
	struct source *source;
	read_window_fetch_fn fetch;
	const struct read_window *window;
	size_t piece;
};

static int fetch_piece(void *arg, size_t index)
{
	const struct window_fetch *f = arg;
	const size_t at = index * f->piece;
	struct iovec iov = { f->window->bytes + at, min_u64(f->piece, f->window->size - at) };
	struct read_cursor cursor = read_window_cursor(&iov, 1, f->window->offset + at);

	return f->fetch(f->source, &cursor);
}

static int fill(struct source *s, read_window_fetch_fn fetch, const struct read_window *w)
{
	struct window_fetch f = { s, fetch, w,
				  max_u64(MIN_PIECE, div_up(w->size, s->queue_depth)) };

	return io_run_requests(s->queue_depth, div_up(w->size, f.piece), fetch_piece, &f);
}

int read_window_read(struct source *s, read_window_fetch_fn fetch, struct read_cursor *c)
{
	const bool ahead = !source_is_loading() && c->count == 1;
	const size_t next = use_windows(s, c, ahead), needed = c->end - c->offset;
	struct read_window w = { s, .offset = c->offset, .size = needed };
	int ret;

	if (!needed)
		return 0;
	if (c->end > s->size)
		return fail(-EBADMSG, "the file ends before the bytes that are needed");
	if (!ahead)
		return fetch(s, c);
	if (needed >= MAX_WINDOW) {
		w.bytes = c->iov->iov_base;
		return fill(s, fetch, &w);
	}

	w.size = min_u64(max_u64(next, needed), s->size - w.offset);
	w.bytes = malloc(w.size);
	ret = w.bytes ? fill(s, fetch, &w) : no_memory();
	if (ret) {
		free(w.bytes);
		return ret;
	}
	read_window_copy(c, w.bytes, w.offset, w.size);
	keep(w);
	return 0;
}

void read_window_forget(const struct source *s)
{
	pthread_mutex_lock(&lock);
	for (struct read_window *w = windows; w < windows + NR_WINDOWS; w++)
		if (w->source == s)
			drop(w);
	pthread_mutex_unlock(&lock);
}
