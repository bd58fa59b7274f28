/* SPDX-License-Identifier: GPL-2.0 */
/* What client.c needs of CUDA. driver_api.c and runtime_api.c each provide it. */
#ifndef TESTS_WATCH_API_H
#define TESTS_WATCH_API_H

#include <stddef.h>

/* The client's exit statuses, besides 0, and 1 for a failure of its own. */
enum {
	CLIENT_SKIPPED = 4,
	CLIENT_WRONG_BYTES = 5,
	CLIENT_CALL_FAILED = 6,
};

/* Each returns CUDA's error code, after waiting for the device. */
int api_open(void **device, size_t size);
int api_register(void *host, size_t size);
int api_unregister(void *host);
int api_alloc_host(void **host, size_t size);
int api_free_host(void *host);
int api_upload(void *device, const void *host, size_t size);
int api_download(void *host, void *device, size_t size);
/* Captures an upload, for api_launch(). */
int api_capture(void *device, const void *host, size_t size);
int api_launch(void);

#endif /* TESTS_WATCH_API_H */
