/* SPDX-License-Identifier: MIT */
/*
 * URLs as text. An s3:// URL has its key as it is, as in AWS's tools; any other is percent-encoded.
 * Each function that returns a new string returns it for free(), or returns NULL.
 */
#ifndef IO_URL_H
#define IO_URL_H

#include <limits.h>
#include <stdbool.h>

#include <libgmm/store.h>

/* Where each part starts. Each ends where the next starts, and may be empty. */
struct url_parts {
	const char *user; /* with the password and the "@" */
	const char *host; /* with the port */
	const char *path;
	const char *query; /* with the "?" */
	const char *fragment;
};

/* Returns whether @path starts with any scheme and "://". */
bool url_is_url(const char *path);
bool url_has_scheme(const char *url, const char *scheme);
struct url_parts url_split(const char *url);

/* How messages name a path or a URL. The result lasts until the end of the block. */
#define url_shown(path) (url_is_url(path) ? gmm_redact(path, (char[PATH_MAX]){}, PATH_MAX) : (path))

/* Percent-encodes all but the unreserved characters and those in @keep. */
char *url_encode(const char *text, const char *keep);
/* Decodes the first @length bytes. */
char *url_decode(const char *text, size_t length);
/* Returns what to request: no user, password or fragment, and no character that a URL forbids. */
char *url_for_request(const char *url);
/* Returns the URL of the file @name in the directory @url, with the same credentials. */
char *url_join(const char *url, const char *name);
/* The same in the directory of the file @url. */
char *url_beside(const char *url, const char *name);

/* Compares hosts and ports. */
bool url_same_host(const char *a, const char *b);
/* Returns whether @other has a parameter of @url's query that is named like a credential. */
bool url_shares_secret(const char *url, const char *other);

#endif /* IO_URL_H */
