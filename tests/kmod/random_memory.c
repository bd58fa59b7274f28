// SPDX-License-Identifier: GPL-2.0
/* Random steps on the address space. */
#include <errno.h>
#include <fcntl.h>

#include "random.h"

/* Any of these calls may fail because of what the other workers have done. */
void step_change_memory(struct worker *a)
{
	struct round *r = a->round;
	size_t pages = 1 + random_below(a, 8), size = pages * PAGE;
	size_t offset = random_below(a, ARENA_PAGES - pages + 1) * PAGE;
	int prot = random_below(a, 4) ? PROT_RW : (int)ONE_OF(a, PROT_NONE, PROT_READ);
	int flags = MAP_FIXED | (random_below(a, 3) ? MAP_PRIVATE : MAP_SHARED);
	char *at = r->arena + offset;

	switch (random_below(a, 12)) {
	case 0:
		munmap(at, PAGE);
		break;
	case 1:
	case 2:
		(void)mmap(at, size, prot, flags | MAP_ANONYMOUS, -1, 0);
		break;
	case 3:
		(void)mmap(at, size, prot, flags, r->memfd, offset);
		break;
	case 4:
		(void)mremap(at, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED,
			     r->arena + random_below(a, ARENA_PAGES) * PAGE);
		break;
	case 5:
		mprotect(at, size, prot);
		break;
	case 6:
		fallocate(r->memfd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
		break;
	case 7:
		/* The kernel writes, so that a bad address is only an errno. */
		(void)!pread(r->memfd, at, size, 0);
		break;
	default:
		madvise(at, size,
			ONE_OF(a, MADV_DONTNEED, MADV_DONTNEED, MADV_DONTNEED, MADV_FREE,
			       MADV_REMOVE, MADV_PAGEOUT, MADV_DONTFORK, MADV_DOFORK));
	}
	r->stats->others++;
}

/* No other thread changes this page, so the verdict is predictable. */
void step_known_change(struct worker *a)
{
	const struct client *c = &a->round->steady;
	struct gmm_ioc_track cmd;
	int verdict, expected;
	uint64_t handle;
	bool pinned;

	*a->own = 1;
	MUST(!client_track(c, a->own, PAGE, random_below(a, 4) ? 0 : GMM_TRACK_WATCH, &cmd));
	pinned = cmd.range_flags & GMM_RANGE_PINNED;
	handle = cmd.handle;

	switch (random_below(a, 3)) {
	case 0:
		expected = GMM_VERDICT_SAME;
		break;
	case 1:
		MUST(!madvise(a->own, PAGE, MADV_DONTNEED));
		expected = pinned ? GMM_VERDICT_REPLACED : GMM_VERDICT_UNKNOWN;
		break;
	default:
		map_private(a->own, PAGE);
		expected = GMM_VERDICT_UNMAPPED;
	}
	if (random_below(a, 2))
		*a->own = 2;
	verdict = client_check(c, &handle);
	/* A write after another worker's fork renews a watched range. */
	CHECK(verdict == expected ||
		      (!pinned && expected == GMM_VERDICT_SAME && verdict == GMM_VERDICT_UNKNOWN),
	      "a %s page got verdict %d, not %d", pinned ? "pinned" : "watched", verdict, expected);
	MUST(!client_untrack(c, handle));
	a->round->stats->verdicts[verdict]++;
	a->round->stats->ioctls += 2;
}

/* The child is refused the parent's contexts, and exits with a range in one of its own. */
static void run_child(struct worker *a)
{
	struct client c = a->round->contexts[random_below(a, CONTEXTS)];
	struct gmm_ioc_track cmd;

	CHECK(client_track(&c, a->own, 1, 0, &cmd) == -EPERM, "a child could use the context");
	CHECK(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, c.fd, 0) == MAP_FAILED && errno == EPERM,
	      "a child could map the table");
	CHECK(msync(c.table, PAGE, MS_ASYNC), "a child has the table");
	c = client_open();
	MUST(!client_track(&c, a->own, 1, 0, &cmd));
}

void step_fork(struct worker *a)
{
	pid_t child = fork();

	if (!child) {
		run_child(a);
		_exit(0);
	}
	CHECK(!wait_for(child), "a child failed");
	a->round->stats->others++;
}
