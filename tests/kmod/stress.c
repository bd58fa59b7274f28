// SPDX-License-Identifier: GPL-2.0
/*
 * Each arena has one thread that changes it and one that tracks and checks it. The changes are
 * chosen to widen two race windows:
 *
 *  - the range is the end of a larger discard, so the notifier fires long before its pages are
 *    removed, and a revalidation that does not wait sees the old ones;
 *  - a harmless discard makes the whole range slow to compare, and the hole that follows is in
 *    the page that was compared first.
 */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>

#include "stress.h"
#include "util.h"

#define ARENA_SIZE (256 * PAGE)
#define RANGE_SIZE (32 * PAGE)
#define ENOUGH_CAUGHT 100

/* Shared with the parent, so that it survives the kill. */
struct stats {
	atomic_ulong passes;
	atomic_ulong caught;
	atomic_ulong missed;
};

/**
 * struct arena - memory that one thread changes while another checks it
 * @tracker: Under test
 * @stats: For the results
 * @base: The mapping
 * @range: Its tracked end
 * @fd: Its memfd, or -1 if it is private
 * @begun: Real changes that have begun
 * @ended: Those that have ended
 * @tracked: The value of @begun when the range was last tracked, plus one
 */
struct arena {
	const struct tracker *tracker;
	struct stats *stats;
	char *base;
	char *range;
	int fd;
	atomic_ulong begun;
	atomic_ulong ended;
	atomic_ulong tracked;
};

static void spin_randomly(double most)
{
	double end = seconds() + most * (double)(random() % 1000) / 1000;

	while (seconds() < end)
		;
}

static void change(struct arena *arena)
{
	if (arena->fd >= 0)
		punch(arena->fd, arena->range - arena->base, PAGE);
	else if (random() % 4)
		MUST(!madvise(arena->base, ARENA_SIZE, MADV_DONTNEED));
	else
		map_private(arena->range + random() % 4 * PAGE, PAGE);
}

/* Kernels before 5.14 do not have the advice. */
static void populate(struct arena *arena)
{
	if (!madvise(arena->base, ARENA_SIZE, MADV_POPULATE_WRITE))
		return;
	MUST(errno == EINVAL);
	for (size_t at = 0; at < ARENA_SIZE; at += PAGE)
		__atomic_fetch_add(arena->base + at, 0, __ATOMIC_RELAXED);
}

static void *changer(void *arg)
{
	struct arena *arena = arg;

	for (;;) {
		/* Mostly leave time to track, but sometimes race with that too. */
		if (random() % 8) {
			while (arena->tracked <= arena->begun)
				sched_yield();
		}
		if (arena->fd >= 0) {
			MUST(!madvise(arena->range, RANGE_SIZE, MADV_DONTNEED));
			spin_randomly(1e-3);
		} else {
			populate(arena);
		}
		arena->begun++;
		change(arena);
		arena->ended++;
	}
	return NULL;
}

static void check_until_changed(struct arena *arena, uint64_t ticket)
{
	unsigned long known = arena->begun;
	bool changed;

	arena->tracked = known + 1;
	do {
		int ret;

		changed = arena->ended > known;
		ret = arena->tracker->check(ticket);
		if (ret == -ESTALE) {
			arena->stats->caught++;
			return;
		}
		errno = -ret;
		MUST(!ret);
		if (!(++arena->stats->passes % 256))
			sched_yield();
	} while (!changed);
	arena->stats->missed++;
}

static void *checker(void *arg)
{
	struct arena *arena = arg;
	uint64_t ticket;

	for (;;) {
		errno = -arena->tracker->track(arena->range, RANGE_SIZE, &ticket);
		MUST(!errno);
		check_until_changed(arena, ticket);
		arena->tracker->untrack(ticket);
	}
	return NULL;
}

static void arena_start(struct arena *arena)
{
	pthread_t thread;

	arena->base = arena->fd < 0 ? map_private(NULL, ARENA_SIZE) :
				      map_shared(NULL, ARENA_SIZE, arena->fd);
	arena->range = arena->base + ARENA_SIZE - RANGE_SIZE;
	MUST(!pthread_create(&thread, NULL, changer, arena));
	MUST(!pthread_create(&thread, NULL, checker, arena));
}

/* In @arenas, bit 0 selects a private arena and bit 1 a shared one. One alone races the most. */
static _Noreturn void run_until_killed(const struct tracker *tracker, struct stats *stats,
				       int arenas)
{
	struct arena private = { tracker, stats, .fd = -1 };
	struct arena shared = { tracker, stats, .fd = make_memfd(ARENA_SIZE) };

	MUST(!prctl(PR_SET_PDEATHSIG, SIGKILL));
	tracker->open();
	if (arenas & 1)
		arena_start(&private);
	if (arenas & 2)
		arena_start(&shared);
	for (;;) {
		pid_t child = fork();

		if (!child)
			_exit(0);
		MUST(!wait_for(child));
		usleep(random() % 100000);
	}
}

struct stress_result stress_run(const struct tracker *tracker, double duration)
{
	struct stats *stats = mmap(NULL, PAGE, PROT_RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct stress_result result = {};
	double start = seconds();

	MUST(stats != MAP_FAILED);
	while (!result.crashes &&
	       seconds() - start < (stats->caught < ENOUGH_CAUGHT ? 5 * duration : duration)) {
		unsigned long finished = stats->caught + stats->missed;
		pid_t child = fork();

		MUST(child >= 0);
		if (!child) {
			srandom(getpid());
			run_until_killed(tracker, stats, 1 + result.kills % 3);
		}
		/* On a slow machine every kill would otherwise land in the set-up. */
		if (result.kills % 4 != 3)
			(void)EVENTUALLY(stats->caught + stats->missed > finished);
		usleep(random() % 800000);
		kill(child, SIGKILL);
		if (wait_for(child) == 128 + SIGKILL)
			result.kills++;
		else
			result.crashes++;
	}

	result.passes = stats->passes;
	result.caught = stats->caught;
	result.missed = stats->missed;
	munmap(stats, PAGE);
	return result;
}
