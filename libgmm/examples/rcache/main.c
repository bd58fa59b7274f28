// SPDX-License-Identifier: MIT
/*
 * Maps a buffer, fills it, sends it and unmaps it, again and again at one address, as malloc() does
 * with a large block. With --by-address it uses a cache that is keyed on the address instead of
 * gmm's, and so keeps sending the first buffer's pages.
 */
#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "transport.h"

#define BUFFERS 100
#define SENDS_PER_BUFFER 4

static struct gmm_rcache_opts opts = { .size = sizeof(opts), .label = "messages" };

static const char *send_with_gmm(struct gmm_rcache *cache, char *message)
{
	const struct gmm_registration *registration;
	const char *received;

	if (gmm_rcache_get(cache, message, MESSAGE_SIZE, 0, &registration))
		errx(EXIT_FAILURE, "%s", gmm_last_error());
	received = transport_send(message, registration);
	gmm_rcache_put(cache, registration);
	return received;
}

static const char *send_by_address(char *message)
{
	static struct gmm_registration cached;

	if (cached.addr != message) {
		cached = (struct gmm_registration){ message, MESSAGE_SIZE };
		if (!opts.reg || opts.reg(opts.arg, &cached))
			errx(EXIT_FAILURE, "cannot register a buffer");
	}
	return transport_send(message, &cached);
}

static char *map(char *at, int protection)
{
	char *buffer = mmap(at, MESSAGE_SIZE, protection,
			    MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	if (buffer == MAP_FAILED)
		err(EXIT_FAILURE, "cannot map a buffer");
	return buffer;
}

int main(int argc, char **argv)
{
	const bool by_address = argc > 1 && !strcmp(argv[1], "--by-address");
	struct gmm_rcache_info info = { .size = sizeof(info) };
	char *buffer = map(NULL, PROT_NONE);
	struct gmm_rcache *cache;
	int sent = 0, wrong = 0;

	if (argc > 2 + by_address || (argc > 1 + by_address && *argv[argc - 1] == '-'))
		errx(2, "usage: %s [--by-address] [RDMA_DEVICE]", argv[0]);
	transport_open(argv[1 + by_address], &opts);
	if (gmm_rcache_create(&opts, &cache))
		errx(EXIT_FAILURE, "%s", gmm_last_error());

	for (int i = 0; i < BUFFERS; i++) {
		map(buffer, PROT_READ | PROT_WRITE);
		for (int j = 0; j < SENDS_PER_BUFFER; j++) {
			memset(buffer, ++sent % 251, MESSAGE_SIZE);
			wrong += !!memcmp(by_address ? send_by_address(buffer) :
						       send_with_gmm(cache, buffer),
					  buffer, MESSAGE_SIZE);
		}
		/* Unmaps the pages, and keeps other threads from taking the address. */
		map(buffer, PROT_NONE);
	}

	gmm_rcache_query(cache, &info);
	printf("%d messages, %d wrong, %d registrations%s\n", sent, wrong,
	       by_address ? 1 : (int)info.misses,
	       by_address || info.module_abi ? "" : "; without gmm.ko nothing is cached");
	gmm_rcache_destroy(cache);
	return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
