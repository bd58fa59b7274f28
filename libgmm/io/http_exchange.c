// SPDX-License-Identifier: MIT
/*
 * One request through libcurl. No byte is taken from a reply before its version has been checked.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "io/http.h"
#include "io/libcurl.h"
#include "io/source.h"
#include "io/url.h"

#define RECEIVE_BUFFER (512 * KIB)
/* Of a reply that ignores the range, this much may be skipped. */
#define MAX_SKIP MIB
/* An error's body is read up to this length, so that the connection can be reused. */
#define MAX_ERROR_BODY (64 * KIB)
/* S3 wants the body's SHA-256 in a header, which libcurl 7 does not add. */
#define EMPTY_BODY_HEADER \
	"x-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

struct http_reply {
	long status;
	struct http_version version;
	uint64_t length; /* of the body, or HTTP_UNKNOWN */
	bool has_range;
	uint64_t position; /* of its next byte, in the object */
	unsigned int retry_after;
	char region[32];
	char text[512]; /* the start of an error's body */
};

struct http_exchange {
	struct http_read *read;
	CURL *curl;
	struct http_reply reply;
	bool accepted;
	int result; /* why a callback has stopped the transfer */

	char range[48], if_match[sizeof((struct http_version){}.etag) + 16];
	struct curl_slist headers[3];
};

int http_fail_changed(void)
{
	return fail(-EBADMSG, "the object changed while it was being read; open it again");
}

/* Returns the value if @line is the header @name, or else NULL. */
static const char *value_of(const char *line, const char *name)
{
	const size_t length = strlen(name);

	if (strncasecmp(line, name, length) != 0 || line[length] != ':')
		return NULL;
	return line + length + 1 + strspn(line + length + 1, " \t");
}

static void parse_range(struct http_reply *reply, const char *value)
{
	const char *slash = strchr(value, '/');

	reply->has_range = !strncasecmp(value, "bytes ", 6) && slash;
	if (!reply->has_range)
		return;
	reply->position = strtoull(value + 6, NULL, 10);
	if (slash[1] != '*')
		reply->version.size = strtoull(slash + 1, NULL, 10);
}

static size_t on_header(char *bytes, size_t one, size_t size, void *arg)
{
	struct http_exchange *x = arg;
	struct http_reply *reply = &x->reply;
	struct http_version *version = &reply->version;
	const char *value;
	char line[512];

	if (x->accepted) /* a trailer */
		return size;
	snprintf(line, sizeof(line), "%.*s", (int)size, bytes);
	line[strcspn(line, "\r\n")] = '\0';
	if (!strncmp(line, "HTTP/", 5))
		*reply = (struct http_reply){ strtol(line + strcspn(line, " "), NULL, 10),
					      { true, HTTP_UNKNOWN },
					      HTTP_UNKNOWN };
	else if ((value = value_of(line, "ETag")) && strlen(value) < sizeof(version->etag))
		snprintf(version->etag, sizeof(version->etag), "%s", value);
	else if ((value = value_of(line, "Last-Modified")))
		snprintf(version->modified, sizeof(version->modified), "%.63s", value);
	else if ((value = value_of(line, "Content-Length")))
		reply->length = strtoull(value, NULL, 10);
	else if ((value = value_of(line, "Content-Range")))
		parse_range(reply, value);
	else if ((value = value_of(line, "Retry-After")))
		reply->retry_after = strtoul(value, NULL, 10);
	else if ((value = value_of(line, "x-amz-bucket-region")))
		sscanf(value, "%31[a-z0-9-]", reply->region);
	return size;
}

static bool has_data(const struct http_reply *reply)
{
	return reply->status == 200 || reply->status == 206;
}

static bool same_version(const struct http_version *a, const struct http_version *b)
{
	if (a->size != b->size && a->size != HTTP_UNKNOWN && b->size != HTTP_UNKNOWN)
		return false;
	if (*a->etag && *b->etag)
		return !strcmp(a->etag, b->etag);
	return !*a->modified || !*b->modified || !strcmp(a->modified, b->modified);
}

static int accept_reply(struct http_exchange *x)
{
	struct http_reply *reply = &x->reply;
	struct http_read *r = x->read;

	x->accepted = true;
	if (reply->status == 200 && !reply->has_range)
		reply->version.size = reply->length;
	else if (!reply->has_range || reply->position > r->offset)
		return fail(-EIO, "the server sent another range than the one asked for");
	if (!r->version.known)
		r->version = reply->version;
	if (!same_version(&r->version, &reply->version))
		return http_fail_changed();
	if (r->end != HTTP_UNKNOWN &&
	    (r->version.size == HTTP_UNKNOWN || r->offset - reply->position > MAX_SKIP))
		return HTTP_NO_RANGES;
	return 0;
}

static size_t on_error_body(struct http_reply *reply, const char *bytes, size_t size)
{
	const size_t used = strlen(reply->text);

	snprintf(reply->text + used, sizeof(reply->text) - used, "%.*s", (int)size, bytes);
	reply->length = size + (used ? reply->length : 0);
	return *reply->text && reply->length <= MAX_ERROR_BODY ? size : 0;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *arg)
{
	struct http_exchange *x = arg;
	struct http_read *r = x->read;
	size_t skip, wanted;

	if (!has_data(&x->reply))
		return on_error_body(&x->reply, bytes, size);
	if (!x->accepted)
		x->result = accept_reply(x);
	if (x->result)
		return 0;

	skip = min_u64(r->offset - x->reply.position, size);
	wanted = min_u64(size - skip, r->end - r->offset);
	x->reply.position += size;
	x->result = wanted ? r->take(r, bytes + skip, wanted) : 0;
	if (x->result)
		return 0;
	r->offset += wanted;
	return skip + wanted;
}

static int on_progress(void *arg, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
	struct http_exchange *x = arg;

	x->result = x->result ?: source_poll();
	return !!x->result;
}

static int on_socket(void *arg, curl_socket_t fd, curlsocktype purpose)
{
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	return CURL_SOCKOPT_OK;
}

/* Keeps the first failure in @code. */
#define SET(option, value) (code = code ?: libcurl_calls.easy_setopt(x->curl, option, value))

/* libcurl only reads the list, so its nodes need no allocation. */
static struct curl_slist *list_headers(struct http_exchange *x, const char *url, bool trusted)
{
	const struct http_read *r = x->read;
	char *lines[ARRAY_SIZE(x->headers)] = {};
	struct curl_slist *list = NULL;

	/* A server that redirects may have ETags of its own. */
	if (r->location && !strcmp(url, r->location) && *r->version.etag == '"') {
		snprintf(x->if_match, sizeof(x->if_match), "If-Match: %s", r->version.etag);
		lines[0] = x->if_match;
	}
	if (trusted && r->endpoint->sigv4) {
		lines[1] = (char *)EMPTY_BODY_HEADER;
		lines[2] = r->endpoint->token_header;
	}
	for (size_t i = 0; i < ARRAY_SIZE(lines); i++) {
		x->headers[i] = (struct curl_slist){ lines[i], list };
		list = lines[i] ? &x->headers[i] : list;
	}
	return list;
}

static CURLcode set_request(struct http_exchange *x, const char *url)
{
	const struct http_read *r = x->read;
	const struct endpoint *e = r->endpoint;
	const bool trusted = url_same_host(e->url, url);
	CURLcode code = CURLE_OK;
	const int length = snprintf(x->range, sizeof(x->range), "%" PRIu64 "-", r->offset);

	if (r->end != HTTP_UNKNOWN)
		snprintf(x->range + length, sizeof(x->range) - length, "%" PRIu64, r->end - 1);
	if (r->end != HTTP_UNKNOWN || r->offset)
		SET(CURLOPT_RANGE, x->range);
	SET(CURLOPT_URL, url);
	SET(CURLOPT_PATH_AS_IS, (long)e->is_s3);
	SET(CURLOPT_HTTPHEADER, list_headers(x, url, trusted));
	SET(CURLOPT_USERAGENT, "libgmm");
	if (trusted && e->user) {
		SET(CURLOPT_USERNAME, e->user);
		SET(CURLOPT_PASSWORD, e->password);
	}
	if (trusted && e->sigv4)
		SET(CURLOPT_AWS_SIGV4, e->sigv4);
	return code;
}

static CURLcode set_transfer(struct http_exchange *x)
{
	const struct endpoint *e = x->read->endpoint;
	CURLcode code = CURLE_OK;

	/* Each request has a connection to itself, so HTTP/2 would add only its flow control. */
	SET(CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
	SET(CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER);
	SET(CURLOPT_NOSIGNAL, 1L);
	SET(CURLOPT_CONNECTTIMEOUT, e->timeout);
	SET(CURLOPT_LOW_SPEED_LIMIT, 1L);
	SET(CURLOPT_LOW_SPEED_TIME, e->timeout);
	if (e->ca_file)
		SET(CURLOPT_CAINFO, e->ca_file);
	SET(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
	SET(CURLOPT_SOCKOPTFUNCTION, on_socket);
	SET(CURLOPT_HEADERFUNCTION, on_header);
	SET(CURLOPT_HEADERDATA, x);
	SET(CURLOPT_WRITEFUNCTION, on_body);
	SET(CURLOPT_WRITEDATA, x);
	SET(CURLOPT_XFERINFOFUNCTION, on_progress);
	SET(CURLOPT_XFERINFODATA, x);
	SET(CURLOPT_NOPROGRESS, 0L);
	return code;
}

/* libcurl's own detailed messages are left out, since they can quote a proxy's password. */
static int fail_transfer(struct http_exchange *x, CURLcode code)
{
	const char *text = libcurl_calls.easy_strerror(code);

	switch (code) {
	case CURLE_OUT_OF_MEMORY:
		return no_memory();
	case CURLE_URL_MALFORMAT:
		return fail(-EINVAL, "this is not a valid URL");
	case CURLE_UNKNOWN_OPTION:
	case CURLE_NOT_BUILT_IN:
		return fail(-EOPNOTSUPP, "this libcurl lacks a feature; install 7.88 or later");
	case CURLE_PEER_FAILED_VERIFICATION:
	case CURLE_SSL_CACERT_BADFILE:
		return fail(-EACCES,
			    "the server's certificate cannot be verified (%s); "
			    "for a private authority, set CURL_CA_BUNDLE",
			    text);
	case CURLE_OPERATION_TIMEDOUT:
		return fail(HTTP_TRANSIENT, "the server sent nothing for %ld s",
			    x->read->endpoint->timeout);
	default:
		x->read->unreachable = code == CURLE_COULDNT_CONNECT ||
				       code == CURLE_COULDNT_RESOLVE_HOST ||
				       code == CURLE_COULDNT_RESOLVE_PROXY;
		return fail(HTTP_TRANSIENT, "the request failed: %s", text);
	}
}

static int fail_status(const struct http_exchange *x)
{
	const struct endpoint *e = x->read->endpoint;
	const char *tag = strstr(x->reply.text, "<Code>");
	const long status = x->reply.status;
	char word[48];

	if (x->read->version.known && (status == 404 || status == 412 || status == 416))
		return http_fail_changed();
	error_set("the server answered %ld", status);
	if (tag && sscanf(tag, "<Code>%47[A-Za-z]", word) == 1)
		error_append(" (%s)", word);
	else
		*word = '\0';

	if (status == 404 || status == 410)
		return fail_in(-ENOENT, "there is no such object");
	if (status == 408 || status == 429 || (status >= 500 && status != 501) ||
	    !strcmp(word, "RequestTimeout"))
		return HTTP_TRANSIENT;
	if (status == 401 || status == 403) {
		if (e->is_s3)
			error_append("; %s AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
				     e->sigv4 ? "check the name," : "set");
		return fail_in(-EACCES, "access is denied");
	}
	if (e->is_s3 && *x->reply.region)
		error_append("; the bucket's region is %s, so set AWS_REGION to that",
			     x->reply.region);
	return -EIO;
}

/* libcurl puts the request's user and password into a relative target; they are removed here. */
static int get_redirect(const struct http_exchange *x, char **next)
{
	char *target = NULL;

	if (x->reply.status / 100 != 3 ||
	    libcurl_calls.easy_getinfo(x->curl, CURLINFO_REDIRECT_URL, &target) || !target ||
	    !url_is_url(target))
		return 0;
	*next = url_for_request(target);
	return *next ? HTTP_REDIRECT : no_memory();
}

static int finish(struct http_exchange *x, CURLcode code, char **next)
{
	struct http_read *r = x->read;

	if (!x->result && has_data(&x->reply) && !x->accepted && !code)
		x->result = accept_reply(x);
	if (x->result)
		return x->result;
	if (has_data(&x->reply) || !x->reply.status) {
		/* A body without a length has ended only if the transfer says so. */
		r->complete =
			x->accepted &&
			(r->offset >= min_u64(r->end, r->version.size) ||
			 (!code && r->end == HTTP_UNKNOWN && r->version.size == HTTP_UNKNOWN));
		return r->complete || !code ? 0 : fail_transfer(x, code);
	}
	/* An empty object has no range at all. */
	if (x->reply.status == 416 && !r->version.known) {
		r->version = (struct http_version){ true };
		r->complete = true;
		return 0;
	}
	r->retry_after = x->reply.retry_after;
	return get_redirect(x, next) ?: fail_status(x);
}

int http_exchange(struct http_read *read, const char *url, char **next)
{
	struct http_exchange x = { read, libcurl_take_handle() };
	CURLcode code;
	int ret;

	if (!x.curl)
		return no_memory();
	read->retry_after = 0;
	read->unreachable = false;
	code = set_request(&x, url) ?: set_transfer(&x);
	ret = finish(&x, code ?: libcurl_calls.easy_perform(x.curl), next);
	libcurl_return_handle(x.curl);
	return ret;
}
