/* SPDX-License-Identifier: MIT */
/*
 * What libgmm_watch.so tells "gmm watch". A process connects to its abstract SOCK_SEQPACKET socket
 * with its first message, and its pins end when the connection does.
 */
#ifndef WATCH_PROTOCOL_H
#define WATCH_PROTOCOL_H

#include <stdint.h>

/* The token, followed by the socket's name. Any user can connect, but cannot know the token. */
#define WATCH_ADDRESS_ENV "GMM_WATCH"
#define WATCH_REPAIR_ENV "GMM_WATCH_REPAIR"
#define WATCH_TOKEN_SIZE 32

enum watch_event {
	WATCH_PINNED,
	WATCH_UNPINNED,
	WATCH_DROPPED, /* it is no longer pinned, though the program has not released it */
	WATCH_USED, /* a call uses a pin whose pages have changed. Answered with a byte */
	WATCH_BLOCKED, /* such a pin has made a registration fail. Answered too */
	WATCH_WARNING, /* @text says what cannot be seen */
};

enum watch_cause {
	WATCH_VALID,
	WATCH_UNKNOWN, /* gmm.ko has seen an event, and has no pin to judge it by */
	WATCH_UNMAPPED,
	WATCH_REPLACED,
};

/* It is sent without the unused end of @text. */
struct watch_message {
	char token[WATCH_TOKEN_SIZE];
	uint32_t event;
	uint16_t cause;
	uint16_t repaired;
	uint64_t pin; /* a number that is unique in the process */
	uint64_t addr, size; /* of the call's own range */
	char call[32];
	/* The call's stack, innermost first. A frame is "ADDRESS PATH" and a NUL; see stack.c. */
	char text[16384];
};

#endif /* WATCH_PROTOCOL_H */
