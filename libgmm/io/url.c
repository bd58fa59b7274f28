// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <string.h>

#include "core/util.h"
#include "io/url.h"

#define DIGITS "0123456789"
#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS

bool url_is_url(const char *path)
{
	const size_t length = strspn(path, ALPHANUMERIC "+-");

	return length && !strncmp(path + length, "://", 3);
}

bool url_has_scheme(const char *url, const char *scheme)
{
	return !strncasecmp(url, scheme, strlen(scheme)) && url[strlen(scheme)] == ':';
}

/* A password with a slash that is not encoded looks like a port that is no number. */
static const char *skip_user(const char *user)
{
	const char *end = user + strcspn(user, "/?#"), *colon = memchr(user, ':', end - user);
	const char *at = strchr(user, '@');

	if (at && at > end && colon && *user != '[' &&
	    (colon + 1 == end || colon + 1 + strspn(colon + 1, DIGITS) != end))
		end = at + strcspn(at, "/?#");
	at = memrchr(user, '@', end - user);
	return at ? at + 1 : user;
}

struct url_parts url_split(const char *url)
{
	const bool literal = url_has_scheme(url, "s3");
	struct url_parts parts = { strstr(url, "://") + 3 };

	parts.host = skip_user(parts.user);
	parts.path = parts.host + strcspn(parts.host, "/?#");
	parts.query = parts.path + strcspn(parts.path, literal ? "" : "?#");
	parts.fragment = parts.query + strcspn(parts.query, "#");
	return parts;
}

char *gmm_redact(const char *path, char *buf, size_t size)
{
	struct url_parts parts;

	if (!url_is_url(path)) {
		snprintf(buf, size, "%s", path);
		return buf;
	}
	parts = url_split(path);
	/* Even in an S3 key, what follows a question mark may be meant as a signature. */
	snprintf(buf, size, "%.*s%.*s", (int)(parts.user - path), path,
		 (int)min_u64(parts.query - parts.host, strcspn(parts.host, "?")), parts.host);
	return buf;
}

char *url_encode(const char *text, const char *keep)
{
	char *encoded = malloc(3 * strlen(text) + 1), *to = encoded;

	if (!encoded)
		return NULL;
	for (; *text; text++) {
		if (strchr(ALPHANUMERIC "-._~", *text) || strchr(keep, *text))
			*to++ = *text;
		else
			to += sprintf(to, "%%%02X", (unsigned char)*text);
	}
	*to = '\0';
	return encoded;
}

char *url_decode(const char *text, size_t length)
{
	char *decoded = strndup(text, length), *to = decoded;

	if (!decoded)
		return NULL;
	for (const char *at = decoded; *at; at++) {
		if (*at != '%' || strspn(at + 1, DIGITS "abcdefABCDEF") < 2) {
			*to++ = *at;
			continue;
		}
		*to++ = (char)strtoul((char[]){ at[1], at[2], '\0' }, NULL, 16);
		at += 2;
	}
	*to = '\0';
	return decoded;
}

char *url_for_request(const char *url)
{
	const struct url_parts parts = url_split(url);
	char *rest = strndup(parts.path, parts.fragment - parts.path), *result = NULL;
	char *encoded = rest ? url_encode(rest, "%/?:@!$&'()*+,;=[]") : NULL;

	if (encoded && asprintf(&result, "%.*s%.*s%s", (int)(parts.user - url), url,
				(int)(parts.path - parts.host), parts.host, encoded) < 0)
		result = NULL;
	free(encoded);
	free(rest);
	return result;
}

/* Puts @name in place of the path from @end on. */
static char *with_name(const char *url, const char *end, const char *name)
{
	char *encoded, *result;

	/* An object store takes "./" for a part of the key. */
	while (!strncmp(name, "./", 2))
		name += 1 + strspn(name + 1, "/");
	encoded = url_has_scheme(url, "s3") ? strdup(name) : url_encode(name, "/");
	if (!encoded || asprintf(&result, "%.*s/%s%s", (int)(end - url), url, encoded,
				 url_split(url).query) < 0)
		result = NULL;
	free(encoded);
	return result;
}

char *url_join(const char *url, const char *name)
{
	const struct url_parts parts = url_split(url);

	return with_name(url, parts.query - (parts.query > parts.path && parts.query[-1] == '/'),
			 name);
}

char *url_beside(const char *url, const char *name)
{
	const struct url_parts parts = url_split(url);

	return with_name(url, memrchr(parts.path, '/', parts.query - parts.path) ?: parts.path,
			 name);
}

bool url_same_host(const char *a, const char *b)
{
	const struct url_parts x = url_split(a), y = url_split(b);

	return x.path - x.host == y.path - y.host && !strncasecmp(x.host, y.host, x.path - x.host);
}

static bool names_secret(const char *parameter)
{
	static const char *const words[] = { "auth", "credential", "jwt", "key",
					     "pass", "secret",	   "sig", "token" };
	const char *end = parameter + strcspn(parameter, "=&");

	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		const char *found = strcasestr(parameter, words[i]);

		if (found && found < end)
			return true;
	}
	return false;
}

bool url_shares_secret(const char *url, const char *other)
{
	for (const char *at = strchr(url, '?'); at; at = strchr(at, '&')) {
		const size_t length = strcspn(++at, "&");

		if (names_secret(at) && memmem(other, strlen(other), at, length))
			return true;
	}
	return false;
}
