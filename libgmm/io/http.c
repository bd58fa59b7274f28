// SPDX-License-Identifier: MIT
#include <string.h>
#include <unistd.h>

#include "core/error.h"
#include "io/http.h"
#include "io/source.h"
#include "io/url.h"

#define MAX_REDIRECTS 10
#define FIRST_PAUSE_MS 50
#define LONGEST_PAUSE_MS 10000
#define LONGEST_RETRY_AFTER 60
#define POLL_MS 20
/* A host that has never answered is more likely misspelt than restarting. */
#define FIRST_CONTACT_RETRIES 2

static int check_redirect(const struct endpoint *endpoint, const char *from, const char *to)
{
	if (!url_has_scheme(to, "https") && !url_has_scheme(to, "http"))
		return fail(-EIO, "the server redirects to a URL that is not HTTP's");
	if (url_has_scheme(from, "https") && !url_has_scheme(to, "https"))
		return fail(-EACCES, "the server redirects from https:// to http://");
	if (!url_same_host(endpoint->url, to) && url_shares_secret(endpoint->url, to))
		return fail(-EACCES, "the server redirects to another host with the query's "
				     "credentials; if you trust that host, name it yourself");
	return 0;
}

/* libcurl does not follow them itself, since it would pass on the session token's header. */
static int follow_redirects(struct http_read *r)
{
	char *url = strdup(r->location ?: r->endpoint->url), *next;
	int ret = url ? HTTP_REDIRECT : no_memory();

	for (int hops = 0; ret == HTTP_REDIRECT; hops++) {
		ret = http_exchange(r, url, &next);
		if (ret != HTTP_REDIRECT)
			break;
		ret = check_redirect(r->endpoint, url, next) ?: HTTP_REDIRECT;
		if (hops == MAX_REDIRECTS)
			ret = fail(-EIO, "the server redirects more than %d times", MAX_REDIRECTS);
		free(url);
		url = next;
	}
	if (!ret && r->found_at && !*r->found_at)
		*r->found_at = url;
	else
		free(url);
	return ret;
}

/* Jitter keeps the requests that failed together from coming back together. */
static int back_off(const struct http_read *r, long failures)
{
	uint64_t ms = min_u64((uint64_t)FIRST_PAUSE_MS << min_u64(failures, 16), LONGEST_PAUSE_MS);
	int ret = 0;

	ms = ms / 2 + hash_u64(gettid() + r->offset + failures) % ms;
	ms = max_u64(ms, 1000 * min_u64(r->retry_after, LONGEST_RETRY_AFTER));
	for (uint64_t slept = 0; slept < ms && !ret; slept += POLL_MS) {
		usleep(POLL_MS * 1000);
		ret = source_poll();
	}
	return ret;
}

static bool may_retry(const struct http_read *r, long failures)
{
	return failures < r->endpoint->retries &&
	       (r->version.known || !r->unreachable || failures < FIRST_CONTACT_RETRIES);
}

int http_read(struct http_read *r)
{
	long failures = 0;

	for (;;) {
		const uint64_t before = r->offset;
		int ret = follow_redirects(r);

		if (r->offset > before)
			failures = 0;
		else if (!ret && !r->complete)
			ret = fail(HTTP_TRANSIENT, "the server sent none of the bytes asked for");

		/* A redirect's target is often signed for a short time. */
		if (ret < 0 && ret != -ECANCELED && r->location &&
		    strcmp(r->location, r->endpoint->url) != 0) {
			r->location = NULL;
			continue;
		}
		if (ret != HTTP_TRANSIENT && (ret || r->complete))
			return ret;
		if (r->offset > before)
			continue;
		if (!may_retry(r, failures)) {
			if (failures)
				error_append(", in %ld tries", failures + 1);
			return -EIO;
		}
		ret = back_off(r, failures++);
		if (ret)
			return ret;
	}
}
