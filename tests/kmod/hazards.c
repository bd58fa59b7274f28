// SPDX-License-Identifier: GPL-2.0
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "hazards.h"
#include "util.h"

#define LENGTH (16 * PAGE)
#define KSM "/sys/kernel/mm/ksm/"
#define COMPACT "/proc/sys/vm/compact_memory"

/* Setup */

static const char *whole(struct scene *s, char *memory, size_t size)
{
	s->addr = s->base = memory;
	s->length = s->size = size;
	return NULL;
}

static const char *anonymous(struct scene *s)
{
	return whole(s, map_private(address_aside(LENGTH), LENGTH), LENGTH);
}

/* A pipe holds the page as a pin would, and so shows whether a write has gone to a copy. */
static const char *reprotectable(struct scene *s)
{
	struct iovec page = { map_private(NULL, PAGE), 1 };
	int ends[2];
	char held;

	MUST(!pipe(ends) && vmsplice(ends[1], &page, 1, 0) == 1);
	MUST(!mprotect(page.iov_base, PAGE, PROT_READ) && !mprotect(page.iov_base, PAGE, PROT_RW));
	*(volatile char *)page.iov_base = 2;
	MUST(read(ends[0], &held, 1) == 1 && !close(ends[0]) && !close(ends[1]));
	return held == 2 ? anonymous(s) : "this kernel really does replace the page";
}

static const char *memfd(struct scene *s)
{
	s->fd = make_memfd(LENGTH);
	return whole(s, map_shared(address_aside(LENGTH), LENGTH, s->fd), LENGTH);
}

static char *attach_segment(void *addr, int flags)
{
	int id = shmget(IPC_PRIVATE, LENGTH, 0600);
	char *memory = shmat(id, addr, flags);

	MUST(memory != MAP_FAILED && !shmctl(id, IPC_RMID, NULL));
	return memset(memory, 1, LENGTH);
}

static const char *segment(struct scene *s)
{
	return whole(s, attach_segment(address_aside(LENGTH), 0), LENGTH);
}

/* Grows malloc()'s heap first: the event would cut off anything that it put above the range. */
static const char *heap_top(struct scene *s)
{
	void *volatile room;
	char *start;

	mallopt(M_MMAP_THRESHOLD, 8 * MIB);
	mallopt(M_TRIM_THRESHOLD, 16 * MIB);
	room = malloc(4 * MIB);
	free(room);

	start = sbrk((intptr_t)(LENGTH + PAGE));
	MUST(start != MAP_FAILED);
	s->addr = memset(start + -(uintptr_t)start % PAGE, 1, LENGTH);
	s->length = LENGTH;
	return NULL;
}

/* The range is the start of a transparent huge page. */
static const char *huge_page(struct scene *s)
{
	long before = read_number("/proc/self/smaps_rollup", "AnonHugePages:");

	s->size = 2 * HUGE_PAGE;
	s->base = mmap(NULL, s->size, PROT_RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(s->base != MAP_FAILED);
	s->addr = s->base + -(uintptr_t)s->base % HUGE_PAGE;
	s->length = LENGTH;
	madvise(s->addr, HUGE_PAGE, MADV_HUGEPAGE);
	memset(s->addr, 1, HUGE_PAGE);
	if (read_number("/proc/self/smaps_rollup", "AnonHugePages:") <= before)
		return "no transparent huge page was given";
	return NULL;
}

static const char *hugetlb(struct scene *s, char *memory)
{
	return memory ? whole(s, memory, HUGE_PAGE) : "no 2 MiB hugetlb page is free";
}

static const char *hugetlb_anonymous(struct scene *s)
{
	return hugetlb(s, map_hugetlb(MAP_PRIVATE, -1));
}

static const char *hugetlb_memfd(struct scene *s)
{
	s->fd = memfd_create("gmm-test", MFD_CLOEXEC | MFD_HUGETLB);
	return hugetlb(s, s->fd < 0 ? NULL : map_hugetlb(MAP_SHARED, s->fd));
}

/* Compaction passes over pinned anonymous pages early, so half of this is shared memory. */
static const char *compactable(struct scene *s)
{
	if (access(COMPACT, W_OK))
		return "compacting memory needs root";
	s->fd = make_memfd(LENGTH);
	whole(s, map_private(NULL, 2 * LENGTH), 2 * LENGTH);
	map_shared(s->addr, LENGTH, s->fd);
	return NULL;
}

/* The pages are all alike, so KSM tries to merge them on every scan. */
static const char *mergeable(struct scene *s)
{
	guest_setting(KSM "smart_scan", "0");
	guest_setting(KSM "sleep_millisecs", "1");
	guest_setting(KSM "run", "1");
	if (read_number(KSM "run", "") != 1)
		return "KSM is not running";
	return anonymous(s);
}

void scene_tear_down(struct scene *s)
{
	if (s->base)
		MUST(!munmap(s->base, s->size));
	if (s->fd > 0)
		close(s->fd);
}

/* Real changes */

static void remap(struct scene *s)
{
	MUST(!munmap(s->addr, s->length));
	map_private(s->addr, s->length);
}

static void remap_raw(struct scene *s)
{
	MUST(!syscall(SYS_munmap, s->addr, s->length));
	MUST(syscall(SYS_mmap, s->addr, s->length, PROT_RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
		     -1, 0) == (long)s->addr);
}

static void remap_same_file(struct scene *s)
{
	MUST(!munmap(s->addr, s->length));
	map_shared(s->addr, s->length, s->fd);
}

static void map_over_one_page(struct scene *s)
{
	map_private(s->addr + 5 * PAGE, PAGE);
}

static void discard(struct scene *s)
{
	MUST(!madvise(s->addr, s->length, MADV_DONTNEED));
}

static void discard_and_write(struct scene *s)
{
	MUST(!madvise(s->addr + s->length - PAGE, PAGE, MADV_DONTNEED));
	s->addr[s->length - 1] = 1;
}

static void move(struct scene *s, int flags)
{
	char *to = map_private(NULL, s->length);

	MUST(mremap(s->addr, s->length, s->length, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to) ==
	     to);
	MUST(!munmap(to, s->length));
}

static void move_away(struct scene *s)
{
	move(s, 0);
	map_private(s->addr, s->length);
}

static void move_pages_only(struct scene *s)
{
	move(s, MREMAP_DONTUNMAP);
}

static void shrink_and_grow(struct scene *s)
{
	char *end = sbrk(0);

	MUST(!brk(s->addr) && !brk(end));
}

static void punch_one_page(struct scene *s)
{
	punch(s->fd, 3 * PAGE, PAGE);
}

static void punch_all(struct scene *s)
{
	punch(s->fd, 0, s->length);
}

static void remove_pages(struct scene *s)
{
	MUST(!madvise(s->addr, s->length, MADV_REMOVE));
}

static void truncate_elsewhere(struct scene *s)
{
	pid_t child = fork();

	if (!child)
		_exit(ftruncate(s->fd, 0) || ftruncate(s->fd, s->length));
	MUST(!wait_for(child));
}

static void punch_elsewhere(struct scene *s)
{
	pid_t child = fork();

	if (!child) {
		punch_one_page(s);
		_exit(0);
	}
	MUST(!wait_for(child));
}

static void detach(struct scene *s)
{
	MUST(!shmdt(s->addr));
	attach_segment(s->addr, 0);
}

static void attach_over(struct scene *s)
{
	attach_segment(s->addr, SHM_REMAP);
}

/* Harmless events */

static void write_pages(struct scene *s)
{
	for (size_t at = 0; at < s->length; at += PAGE)
		s->addr[at]++;
}

static void protect(struct scene *s)
{
	MUST(!mprotect(s->addr, s->length, PROT_READ) && !mprotect(s->addr, s->length, PROT_RW));
	write_pages(s);
}

static void fork_and_write(struct scene *s)
{
	int alive[2];
	pid_t child;
	char byte;

	MUST(!pipe(alive));
	child = fork();
	if (!child) {
		close(alive[1]);
		_exit(read(alive[0], &byte, 1) != 0);
	}
	write_pages(s);
	close(alive[0]);
	close(alive[1]);
	MUST(!wait_for(child));
}

static void clear_soft_dirty(struct scene *s)
{
	MUST(write_text("/proc/self/clear_refs", "4"));
	write_pages(s);
}

static void compact(struct scene *s)
{
	MUST(write_text(COMPACT, "1"));
}

/* A page is a candidate once two scans have found it unchanged. */
static void ksm_scan(struct scene *s)
{
	long scans = read_number(KSM "full_scans", "");

	MUST(!madvise(s->addr, s->length, MADV_MERGEABLE));
	(void)EVENTUALLY(read_number(KSM "full_scans", "") >= scans + 3);
}

static void ksm_wait(struct scene *s)
{
	MUST(!madvise(s->addr, s->length, MADV_MERGEABLE));
	usleep(10000);
}

static void page_out(struct scene *s)
{
	MUST(!madvise(s->addr, s->length, MADV_PAGEOUT));
	write_pages(s);
}

/*
 * MAP_FIXED refills the hole in the same call, or another thread's mapping could land in it. The
 * new page then merges with the rest, so that the next step has a mapping to split again.
 */
static void unmap_neighbour(struct scene *s)
{
	char *next = s->addr + s->length;

	MUST(mmap(next, PAGE, PROT_RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == next);
	MUST(!madvise(next, PAGE, MADV_HUGEPAGE));
}

static void discard_neighbour(struct scene *s)
{
	MUST(!madvise(s->addr + s->length, PAGE, MADV_DONTNEED));
	s->addr[s->length] = 1;
}

static void free_lazily(struct scene *s)
{
	MUST(!madvise(s->addr, s->length, MADV_FREE));
	write_pages(s);
}

static void discard_and_hide(struct scene *s)
{
	discard(s);
	MUST(!mprotect(s->addr, s->length, PROT_NONE));
}

#define REAL(name, set_up, event)                 \
	{                                         \
		name, set_up, event, .real = true \
	}

const struct hazard hazards[] = {
	REAL("C1 munmap, then mmap", anonymous, remap),
	REAL("C2 the same through raw syscalls", anonymous, remap_raw),
	REAL("C3 MAP_FIXED over one page", anonymous, map_over_one_page),
	REAL("C4 MADV_DONTNEED on private memory", anonymous, discard),
	REAL("C5 mremap away", anonymous, move_away),
	REAL("C6 MREMAP_DONTUNMAP", anonymous, move_pages_only),
	REAL("C7 brk shrinks and grows", heap_top, shrink_and_grow),
	REAL("C8 hole punched in a memfd", memfd, punch_one_page),
	REAL("C9 MADV_REMOVE", memfd, remove_pages),
	REAL("C10 another process truncates the memfd", memfd, truncate_elsewhere),
	REAL("C11 shmdt", segment, detach),
	REAL("C12 shmat with SHM_REMAP", segment, attach_over),
	REAL("C13 the same memfd is mapped again", memfd, remap_same_file),
	REAL("C14 one page is discarded and written", anonymous, discard_and_write),
	REAL("C15 part of a huge page is discarded", huge_page, discard_and_write),
	REAL("C16 hugetlb memory is unmapped", hugetlb_anonymous, remap),
	REAL("C17 hole punched in a hugetlb memfd", hugetlb_memfd, punch_all),
	REAL("C18 MADV_REMOVE on a SysV segment", segment, remove_pages),
	REAL("C19 another process punches a hole", memfd, punch_elsewhere),

	{ "H1 mprotect and back, then a write", reprotectable, protect, protect },
	{ "H2 fork, then the parent writes", anonymous, fork_and_write, fork_and_write },
	{ "H3 soft-dirty bits cleared", anonymous, clear_soft_dirty, clear_soft_dirty },
	{ "H4 compaction", compactable, compact, compact },
	{ "H5 KSM scans the range", mergeable, ksm_scan, ksm_wait },
	{ "H6 MADV_PAGEOUT", memfd, page_out, page_out },
	{ "H7 a neighbour in the huge page is unmapped", huge_page, unmap_neighbour,
	  unmap_neighbour, .invalidates = true },
	{ "H8 a neighbour in the huge page is discarded", huge_page, discard_neighbour,
	  discard_neighbour, .invalidates = true },
	{ "H9 MADV_DONTNEED on shared memory", memfd, discard, discard, .invalidates = true },
	{ "H10 MADV_FREE, then a write", anonymous, free_lazily, free_lazily, .invalidates = true },
	{ "H11 H9 under PROT_NONE", memfd, discard_and_hide, discard_and_hide,
	  .invalidates = true },
	{ "H12 fork over hugetlb memory", hugetlb_anonymous, fork_and_write, fork_and_write },
};

const size_t nr_hazards = sizeof(hazards) / sizeof(hazards[0]);

struct storm {
	const struct hazard *hazard;
	struct scene *scene;
	atomic_uint steps;
	atomic_bool over;
};

static void *storm_thread(void *arg)
{
	struct storm *storm = arg;

	for (; !storm->over; storm->steps++)
		storm->hazard->storm(storm->scene);
	return NULL;
}

int hazard_storm(const struct hazard *hazard, struct scene *scene, int (*check)(void *arg),
		 void *arg)
{
	struct storm storm = { hazard, scene };
	double end = seconds() + 0.25;
	pthread_t thread;
	int ret = 0;

	MUST(!pthread_create(&thread, NULL, storm_thread, &storm));
	while (!ret && (storm.steps < 5 || seconds() < end))
		ret = check(arg);
	storm.over = true;
	MUST(!pthread_join(thread, NULL));
	return ret ? ret : check(arg);
}
