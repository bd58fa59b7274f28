/* SPDX-License-Identifier: MIT */
/*
 * libcurl, which is opened when a URL is first used, and a pool of its handles. A handle keeps its
 * connections, so the pool is what reuses them. A forked child starts with an empty pool.
 */
#ifndef IO_LIBCURL_H
#define IO_LIBCURL_H

#include <curl/curl.h>

#define LIBCURL_CALLS(X) \
	X(easy_cleanup)  \
	X(easy_getinfo)  \
	X(easy_init)     \
	X(easy_perform)  \
	X(easy_reset)    \
	X(easy_setopt)   \
	X(easy_strerror) \
	X(global_init)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares @name */
#define LIBCURL_DECLARE(name) typeof(curl_##name) *name;

struct libcurl {
	LIBCURL_CALLS(LIBCURL_DECLARE)
};

/* Valid once libcurl_get() has succeeded. */
extern struct libcurl libcurl_calls;

/* Opens libcurl, and keeps idle connections open until libcurl_put(). */
int libcurl_get(void);
void libcurl_put(void);

/* Returns a handle with default options, or NULL. */
CURL *libcurl_take_handle(void);
void libcurl_return_handle(CURL *handle);

#endif /* IO_LIBCURL_H */
