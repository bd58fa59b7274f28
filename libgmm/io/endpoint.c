// SPDX-License-Identifier: MIT
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "io/endpoint.h"
#include "io/path.h"
#include "io/url.h"

#define DEFAULT_TIMEOUT 30
#define DEFAULT_RETRIES 8
#define MAX_SETTING 100000

#define HOST_LABEL "abcdefghijklmnopqrstuvwxyz0123456789-"
#define BUCKET_NAME HOST_LABEL "._ABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* An empty variable counts as unset. */
static const char *variable(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

static int read_number(const char *name, long least, long *value)
{
	const char *text = variable(name);
	char *end;

	if (!text)
		return 0;
	*value = strtol(text, &end, 10);
	if (*end || *value < least || *value > MAX_SETTING)
		return fail(-EINVAL, "%s must be a whole number from %ld to %d", name, least,
			    MAX_SETTING);
	return 0;
}

static __printf(2, 3) int print(char **out, const char *format, ...)
{
	va_list args;
	int length;

	va_start(args, format);
	length = vasprintf(out, format, args);
	va_end(args);
	if (length >= 0)
		return 0;
	*out = NULL;
	return no_memory();
}

static bool is_http(const char *url)
{
	return url_is_url(url) && (url_has_scheme(url, "http") || url_has_scheme(url, "https"));
}

static int init_http(struct endpoint *e, const char *url)
{
	const struct url_parts parts = url_split(url);
	const char *end = parts.host - 1, *colon;

	e->url = url_for_request(url);
	if (parts.host == parts.user)
		return e->url ? 0 : no_memory();
	colon = memchr(parts.user, ':', end - parts.user);
	e->user = url_decode(parts.user, (colon ?: end) - parts.user);
	e->password = colon ? url_decode(colon + 1, end - colon - 1) : strdup("");
	return e->url && e->user && e->password ? 0 : no_memory();
}

/* @key starts with a slash, or is empty. */
static int set_s3_url(struct endpoint *e, const char *bucket, int length, const char *key,
		      const char *region)
{
	const char *custom = variable("AWS_ENDPOINT_URL_S3") ?: variable("AWS_ENDPOINT_URL");
	const char *domain = strncmp(region, "cn-", 3) ? "amazonaws.com" : "amazonaws.com.cn";

	/* AWS's certificate does not cover a bucket with a dot as a part of the host's name. */
	if (!custom && strspn(bucket, HOST_LABEL) == (size_t)length)
		return print(&e->url, "https://%.*s.s3.%s.%s%s", length, bucket, region, domain,
			     key);
	if (!custom)
		return print(&e->url, "https://s3.%s.%s/%.*s%s", region, domain, length, bucket,
			     key);
	if (!is_http(custom) || strpbrk(custom, "@?#"))
		return fail(-EINVAL, "AWS_ENDPOINT_URL must be like https://HOST[:PORT][/PATH]");
	return print(&e->url, "%s%s%.*s%s", custom, path_has_suffix(custom, "/") ? "" : "/", length,
		     bucket, key);
}

static int set_s3_keys(struct endpoint *e, const char *region)
{
	const char *id = variable("AWS_ACCESS_KEY_ID"), *secret = variable("AWS_SECRET_ACCESS_KEY");
	const char *token = variable("AWS_SESSION_TOKEN");
	int ret;

	if (!id && !secret)
		return 0;
	if (!id || !secret)
		return fail(-EINVAL,
			    "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
	if (strpbrk(id, "\r\n") || (token && strpbrk(token, "\r\n")))
		return fail(-EINVAL, "AWS_ACCESS_KEY_ID or AWS_SESSION_TOKEN has a line break");
	ret = print(&e->user, "%s", id) ?: print(&e->password, "%s", secret);
	if (!ret && token)
		ret = print(&e->token_header, "x-amz-security-token: %s", token);
	return ret ?: print(&e->sigv4, "aws:amz:%s:s3", region);
}

static int init_s3(struct endpoint *e, const char *url)
{
	const char *region = variable("AWS_REGION") ?: variable("AWS_DEFAULT_REGION");
	const struct url_parts parts = url_split(url);
	const size_t length = strspn(parts.host, BUCKET_NAME);
	char *key;
	int ret;

	region = region ?: "us-east-1";
	if (parts.host != parts.user)
		return fail(-EINVAL, "S3's keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
				     "and not in the URL");
	if (!length || (parts.host[length] && parts.host[length] != '/'))
		return fail(-EINVAL, "that is no bucket's name; the form is s3://BUCKET/KEY");
	if (region[strspn(region, BUCKET_NAME)])
		return fail(-EINVAL, "AWS_REGION must be a name such as us-east-1");
	/* libcurl 7 signs the path as it is, so it must be in SigV4's canonical form already. */
	key = url_encode(parts.path, "/");
	ret = key ? set_s3_url(e, parts.host, length, key, region) : no_memory();
	free(key);
	return ret ?: set_s3_keys(e, region);
}

int endpoint_init(struct endpoint *e, const char *url)
{
	const char *ca_file = variable("CURL_CA_BUNDLE") ?: variable("SSL_CERT_FILE");
	int ret;

	*e = (struct endpoint){ .is_s3 = url_has_scheme(url, "s3"),
				.timeout = DEFAULT_TIMEOUT,
				.retries = DEFAULT_RETRIES };
	if (!e->is_s3 && !is_http(url))
		return fail(-EOPNOTSUPP,
			    "only https://, http:// and s3:// URLs can be opened here; "
			    "download it, or load it with the Python package");
	if (e->is_s3)
		ca_file = variable("AWS_CA_BUNDLE") ?: ca_file;
	ret = read_number("GMM_REMOTE_TIMEOUT", 1, &e->timeout) ?:
		      read_number("GMM_REMOTE_RETRIES", 0, &e->retries);
	if (!ret && ca_file)
		ret = print(&e->ca_file, "%s", ca_file);
	if (ret)
		return ret;
	return e->is_s3 ? init_s3(e, url) : init_http(e, url);
}

void endpoint_release(struct endpoint *e)
{
	free(e->url);
	free(e->ca_file);
	free(e->user);
	free(e->password);
	free(e->sigv4);
	free(e->token_header);
}
