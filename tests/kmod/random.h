/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The random test runs in rounds. A round is a process whose worker threads take random steps on
 * the same contexts and the same memory. A step that finds an error ends the round.
 */
#ifndef TESTS_KMOD_RANDOM_H
#define TESTS_KMOD_RANDOM_H

#include <stdatomic.h>

#include "client.h"

#define CONTEXTS 3
#define HANDLES 32
#define ARENA_PAGES 64

#define CHECK(condition, ...) ((condition) ? (void)0 : errx(1, __VA_ARGS__))

/* Counts of what was done, in memory that outlives the rounds. */
struct stats {
	atomic_ulong ioctls, maps, requests, others;
	atomic_ulong verdicts[GMM_VERDICT_REPLACED + 1];
	atomic_ulong pinned, over_limit, refused, replies;
};

/**
 * struct round - what the workers share
 * @contexts: Replaced at any time, under the same fds and addresses
 * @handles: Recent handles of each context, live or not
 * @steady: A context in which no worker touches another's ranges
 * @arena: Unmapped, remapped and protected at any time, so never accessed directly
 * @memfd: As large as the arena
 * @family: The id of the netlink family
 * @hidden_pid: A process that this round must not be able to see, or 0
 * @stats: For all rounds
 */
struct round {
	struct client contexts[CONTEXTS];
	_Atomic uint64_t handles[CONTEXTS][HANDLES];
	struct client steady;
	char *arena;
	int memfd;
	int family;
	pid_t hidden_pid;
	struct stats *stats;
};

/**
 * struct worker - one thread
 * @round: Its round
 * @state: The state of its random number generator
 * @own: A page of its own, followed by one that cannot be accessed
 * @socket: Its netlink socket, or -1
 */
struct worker {
	struct round *round;
	uint64_t state;
	char *own;
	int socket;
};

/* SplitMix64 */
static inline uint64_t random_u64(struct worker *a)
{
	uint64_t x = a->state += 0x9e3779b97f4a7c15;

	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

static inline size_t random_below(struct worker *a, size_t limit)
{
	return random_u64(a) % limit;
}

#define ONE_OF(a, ...)                                                          \
	({                                                                      \
		const uint64_t choices_[] = { __VA_ARGS__ };                    \
		choices_[random_below(a, sizeof(choices_) / sizeof(uint64_t))]; \
	})

/* random_device.c */
void step_ioctl(struct worker *a);
void step_bad_ioctl(struct worker *a);
void step_map_table(struct worker *a);
void step_read(struct worker *a);
void step_reopen(struct worker *a);
void map_table_again(const struct client *c);

/* random_memory.c */
void step_change_memory(struct worker *a);
void step_known_change(struct worker *a);
void step_fork(struct worker *a);

/* random_netlink.c */
void step_request(struct worker *a);

#endif /* TESTS_KMOD_RANDOM_H */
