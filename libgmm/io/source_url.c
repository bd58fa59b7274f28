// SPDX-License-Identifier: MIT
/*
 * A source that reads an object by range requests. Every reply is checked against the version that
 * was opened, so all bytes are of that version. If the server ignores ranges, the object is
 * downloaded once into a file without a name, the *spool*.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/checksum.h"
#include "core/error.h"
#include "io/http.h"
#include "io/io.h"
#include "io/libcurl.h"
#include "io/read_window.h"
#include "io/url.h"

/* One connection to S3 carries under 100 MB/s, so it takes many to fill a fast network. */
#define REQUEST_SIZE (8 * MIB)
#define QUEUE_DEPTH 32
/* The request that finds an object's size also brings this much, which holds most headers. */
#define HEAD_SIZE (128 * KIB)
#define POLL_MICROSECONDS 5000

struct url_source {
	struct source base;
	char *url; /* with its credentials */
	struct endpoint endpoint;
	char *location; /* after any redirects */
	atomic_bool location_expired, changed;
	struct http_version version;
	char *head;
	size_t head_size;

	/* Not a lock, since the wait must be cancellable and a fork must not inherit it. */
	_Atomic pid_t spooler; /* the process in which a thread is downloading, or 0 */
	atomic_bool no_ranges;
	atomic_int spool_fd; /* -1 until it is complete */
	char name[];
};

static struct url_source *as_url(struct source *s)
{
	return container_of(s, struct url_source, base);
}

static int request(struct url_source *s, struct http_read *r)
{
	int ret;

	r->endpoint = &s->endpoint;
	r->version = s->version;
	r->location = s->location_expired ? NULL : s->location;
	ret = http_read(r);
	if (s->location && !r->location)
		s->location_expired = true;
	if (ret == -EBADMSG)
		s->changed = true;
	return ret;
}

static int take_to_file(struct http_read *r, const char *bytes, size_t size)
{
	int ret = io_write(*(int *)r->arg, bytes, size, r->offset);

	return ret ? fail_in(ret, "the server ignores ranges, so it is downloaded to TMPDIR") : 0;
}

static int download(struct url_source *s)
{
	int fd = io_open_spool("the server ignores ranges, so the object goes"), ret;
	struct http_read r = { .end = HTTP_UNKNOWN, .take = take_to_file, .arg = &fd };

	if (fd < 0)
		return fd;
	ret = request(s, &r);
	if (!ret && s->version.size == HTTP_UNKNOWN)
		s->version.size = r.offset;
	if (!ret && s->version.size != r.offset)
		ret = http_fail_changed();
	if (ret)
		close(fd);
	else
		s->spool_fd = fd;
	return ret;
}

static int wait_for_spool(struct url_source *s)
{
	const pid_t self = getpid();
	int ret = 0;

	s->no_ranges = true;
	while (!ret && s->spool_fd < 0) {
		if (atomic_exchange(&s->spooler, self) == self) {
			usleep(POLL_MICROSECONDS);
			ret = source_poll();
			continue;
		}
		ret = s->spool_fd < 0 ? download(s) : 0;
		s->spooler = 0;
	}
	return ret;
}

static int take_to_cursor(struct http_read *r, const char *bytes, size_t size)
{
	read_window_copy(r->arg, bytes, r->offset, size);
	return 0;
}

static int url_fetch(struct source *source, struct read_cursor *c)
{
	struct http_read r = { .offset = c->offset, .end = c->end, take_to_cursor, c };
	struct url_source *s = as_url(source);
	int ret = s->no_ranges ? HTTP_NO_RANGES : request(s, &r);

	if (ret != HTTP_NO_RANGES)
		return ret;
	return wait_for_spool(s) ?: io_rw(s->spool_fd, false, c->iov, c->count, c->offset);
}

static int url_readv(struct source *s, struct iovec *iov, int count, uint64_t offset)
{
	struct read_cursor cursor = read_window_cursor(iov, count, offset);

	read_window_copy(&cursor, as_url(s)->head, 0, as_url(s)->head_size);
	return read_window_read(s, url_fetch, &cursor);
}

static int url_check_unchanged(struct source *s)
{
	return as_url(s)->changed ? http_fail_changed() : 0;
}

/* Last-Modified counts only seconds. An ETag means nothing without its URL, the query included. */
static uint64_t url_version(struct source *source)
{
	const struct url_source *s = as_url(source);
	const uint64_t parts[] = { checksum(s->url, strlen(s->url)),
				   checksum(s->endpoint.url, strlen(s->endpoint.url)),
				   checksum(s->version.etag, strlen(s->version.etag)),
				   checksum(s->head, s->head_size), source->size };

	if (!http_has_strong_etag(&s->version))
		return source_unknown_version();
	return checksum(parts, sizeof(parts));
}

static int url_open_sibling(struct source *s, const char *name, struct source **out)
{
	char *url = url_beside(as_url(s)->url, name);
	int ret = url ? source_url_open(url, out) : no_memory();

	free(url);
	return ret;
}

static void url_close(struct source *source)
{
	struct url_source *s = as_url(source);

	read_window_forget(source);
	if (s->spool_fd >= 0)
		close(s->spool_fd);
	endpoint_release(&s->endpoint);
	free(s->head);
	free(s->location);
	free(s->url);
	free(s);
	libcurl_put();
}

static const struct source_ops url_ops = {
	.readv = url_readv,
	.check_unchanged = url_check_unchanged,
	.open_sibling = url_open_sibling,
	.close = url_close,
	.probe = source_remote_probe,
	.get_direct = source_remote_get_direct,
	.version = url_version,
};

/* A GET and not a HEAD, which a presigned URL does not allow. */
static int read_head(struct url_source *s)
{
	struct read_cursor c = read_window_cursor(&(struct iovec){ s->head, HEAD_SIZE }, 1, 0);
	char *location = NULL;
	struct http_read r = { .found_at = &location, .end = HEAD_SIZE, take_to_cursor, &c };
	int ret = request(s, &r);

	s->location = location;
	s->version = r.version;
	s->head_size = r.offset;
	if (ret == HTTP_NO_RANGES)
		ret = wait_for_spool(s);
	if (!ret && s->version.size > INT64_MAX)
		ret = fail(-EIO, "the server gives an impossible size");
	s->base.size = s->version.size;
	return ret;
}

int source_url_open(const char *url, struct source **out)
{
	const size_t size = strlen(url) + 1;
	struct url_source *s = malloc(sizeof(*s) + size);
	int ret = s ? libcurl_get() : no_memory();

	if (ret) {
		free(s);
		return ret;
	}
	*s = (struct url_source){ { &url_ops, s->name, 0, REQUEST_SIZE, QUEUE_DEPTH },
				  strdup(url),
				  .head = malloc(HEAD_SIZE),
				  .spool_fd = -1 };
	gmm_redact(url, s->name, size);
	ret = s->url && s->head ? endpoint_init(&s->endpoint, url) : no_memory();
	ret = ret ?: read_head(s);
	if (ret)
		url_close(&s->base);
	else
		*out = &s->base;
	return ret;
}
