/* SPDX-License-Identifier: MIT */
/* Where an object is requested and with which credentials, from its URL and the environment. */
#ifndef IO_ENDPOINT_H
#define IO_ENDPOINT_H

#include <stdbool.h>

struct endpoint {
	char *url; /* http or https, without a user */
	bool is_s3;
	char *ca_file; /* or NULL */
	long timeout; /* seconds without a connection, or without a byte */
	long retries; /* in a row that bring no byte */

	/* Each may be NULL. They are sent only to the host of @url. */
	char *user, *password;
	char *sigv4; /* for CURLOPT_AWS_SIGV4, if those two are S3's keys */
	char *token_header;
};

/* Contacts nothing. endpoint_release() must follow, also on failure. */
int endpoint_init(struct endpoint *endpoint, const char *url);
void endpoint_release(struct endpoint *endpoint);

#endif /* IO_ENDPOINT_H */
