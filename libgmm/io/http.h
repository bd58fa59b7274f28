/* SPDX-License-Identifier: MIT */
/*
 * Reads a range of an object over HTTP. http_exchange.c makes one request; http.c follows redirects
 * and retries. No message has any text of a URL, and of the server's only an error's code word.
 */
#ifndef IO_HTTP_H
#define IO_HTTP_H

#include "core/util.h"
#include "io/endpoint.h"

#define HTTP_UNKNOWN UINT64_MAX
/* The results that are neither success nor a negative errno. */
#define HTTP_NO_RANGES 1
#define HTTP_REDIRECT 2
#define HTTP_TRANSIENT 3 /* with a message */

/* What tells an object from another at its URL. A string is empty if the server gave none. */
struct http_version {
	bool known;
	uint64_t size; /* or HTTP_UNKNOWN */
	char etag[256], modified[64];
};

struct http_read {
	const struct endpoint *endpoint;
	/* Where the endpoint led before, or NULL. It is set to NULL if it has stopped working. */
	const char *location;
	char **found_at; /* NULL, or receives the URL that answered, for free() */
	struct http_version version; /* each reply must match it; if unknown, the first sets it */
	/* @offset advances. With an @end of HTTP_UNKNOWN the server need not support ranges. */
	uint64_t offset, end;
	/* Takes the bytes at @offset. */
	int (*take)(struct http_read *read, const char *bytes, size_t size);
	void *arg;

	bool complete;
	unsigned int retry_after; /* seconds, if the last reply asked for a pause */
	bool unreachable; /* the last request found no such host, or nothing that listens */
};

static inline bool http_has_strong_etag(const struct http_version *version)
{
	return *version->etag && *version->etag != 'W';
}

/*
 * Reads up to @read->end or the end of the object. Returns 0; HTTP_NO_RANGES if the server would
 * send much more than that; -EBADMSG if the object has changed; or another negative errno.
 */
int http_read(struct http_read *read);

/* Makes one request, which may bring only a part. On HTTP_REDIRECT the caller frees *@next. */
int http_exchange(struct http_read *read, const char *url, char **next);
int http_fail_changed(void);

#endif /* IO_HTTP_H */
