// SPDX-License-Identifier: GPL-2.0
#include "harness.h"

#define GIB (1024 * MIB)

static bool has_memory(size_t bytes)
{
	return read_number("/proc/meminfo", "MemAvailable:") >= (long)(bytes / 1024);
}

SLOW_TEST(every_slot_can_be_used)
{
	struct client c = client_open();
	size_t count = c.info.max_ranges, victim = count - 2;
	char *memory = mmap(NULL, count * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct gmm_ioc_track cmd;
	uint64_t handle = 0;

	if (!access("/sys/kernel/debug/kmemleak", F_OK))
		SKIP(return, "a million objects take too long under kmemleak");
	if (!has_memory(512 * MIB))
		SKIP(return, "needs 512 MiB of free memory");

	for (size_t i = 0; i < count; i++) {
		ASSERT_EQ(0, client_track(&c, memory + i * PAGE, 1, GMM_TRACK_WATCH, &cmd));
		if (i == victim)
			handle = cmd.handle;
	}
	EXPECT_EQ(-ENOSPC, client_track(&c, memory, 1, GMM_TRACK_WATCH, &cmd));

	ASSERT_EQ(0, madvise(memory + victim * PAGE, PAGE, MADV_DONTNEED));
	EXPECT_EQ(1, client_epoch(&c));
	EXPECT_EQ(victim, client_ring(&c, 0));
	EXPECT_EQ(GMM_VERDICT_UNKNOWN, client_check(&c, &handle));
	EXPECT_EQ(0, client_untrack(&c, handle));
	EXPECT_EQ(victim, GMM_SLOT_INDEX(client_watch(&c, memory, 1)));
	client_close(&c);
}

/* One file is mapped again and again, so the range is large and the memory is not. */
SLOW_TEST(a_range_may_exceed_4_gib)
{
	const size_t piece = 16 * MIB, length = 4 * GIB + piece;
	char *memory = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int repeated = make_memfd(piece), last = make_memfd(piece);
	struct client c = client_open();
	uint64_t handle;

	NEED_ROOT();
	munmap(map_shared(NULL, piece, repeated), piece);
	for (size_t at = 0; at < 4 * GIB; at += piece)
		ASSERT_EQ(memory + at,
			  mmap(memory + at, piece, PROT_READ, MAP_SHARED | MAP_FIXED, repeated, 0));
	map_shared(memory + 4 * GIB, piece, last);

	handle = client_pin(&c, memory, length);
	EXPECT_EQ(length, vm_pin());
	ASSERT_EQ(0, madvise(memory + 4 * GIB - PAGE, 2 * PAGE, MADV_DONTNEED));
	EXPECT_EQ(GMM_VERDICT_SAME, client_check(&c, &handle));
	punch(last, piece - PAGE, PAGE);
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&c, &handle));
	EXPECT_EQ(0, client_untrack(&c, handle));
	EXPECT_EQ(0, vm_pin());
}

TEST_HARNESS_MAIN
