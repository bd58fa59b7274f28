// SPDX-License-Identifier: GPL-2.0
#include <sys/resource.h>
#include <sys/stat.h>

#include "harness.h"

#define LIMIT (16 * PAGE)
#define CGROUP "/sys/fs/cgroup/gmm-test"

static void limit_memlock(void)
{
	struct rlimit limit = { LIMIT, LIMIT };

	MUST(!setrlimit(RLIMIT_MEMLOCK, &limit));
}

static int try_pin(const struct client *c, size_t length)
{
	struct gmm_ioc_track cmd;

	MUST(!client_track(c, map_private(NULL, length), length, 0, &cmd));
	return cmd.range_flags;
}

TEST(pins_show_in_vmpin_and_fdinfo)
{
	struct client c = client_open();
	char *memory = map_private(NULL, 8 * PAGE);
	uint64_t pinned = client_pin(&c, memory, 3 * PAGE);

	client_watch(&c, memory, 8 * PAGE);
	EXPECT_EQ(3 * PAGE, vm_pin());
	EXPECT_EQ(2, client_figure(&c, "gmm-ranges:"));
	EXPECT_EQ(3 * PAGE, client_figure(&c, "gmm-pinned-bytes:"));
	EXPECT_EQ(8 * PAGE, client_figure(&c, "gmm-watched-bytes:"));

	EXPECT_EQ(0, client_untrack(&c, pinned));
	EXPECT_EQ(0, vm_pin());
	EXPECT_EQ(0, client_figure(&c, "gmm-pinned-bytes:"));

	client_pin(&c, memory, PAGE);
	client_close(&c);
	EXPECT_EQ(0, vm_pin());
}

TEST(an_unmapped_range_is_refunded_without_a_call)
{
	struct client c = client_open();
	char *memory = map_private(NULL, 4 * PAGE);

	client_pin(&c, memory, 4 * PAGE);
	ASSERT_EQ(0, munmap(memory, PAGE));
	EXPECT_TRUE(EVENTUALLY(!vm_pin()));
	EXPECT_EQ(1, client_figure(&c, "gmm-ranges:"));
	EXPECT_EQ(1, client_figure(&c, "gmm-stale-unmap:"));
}

TEST(over_the_limit_a_range_is_watched)
{
	struct client c = client_open();

	NEED_ROOT();
	limit_memlock();
	become(ALICE);
	EXPECT_EQ(GMM_RANGE_OVER_LIMIT, try_pin(&c, LIMIT + 1));
	EXPECT_EQ(GMM_RANGE_PINNED, try_pin(&c, LIMIT));
	EXPECT_EQ(GMM_RANGE_OVER_LIMIT, try_pin(&c, 1));
	EXPECT_EQ(LIMIT, vm_pin());
}

TEST(a_pin_that_fails_half_way_is_returned)
{
	/* The file ends half way through the mapping. */
	char *memory = mmap(NULL, LIMIT, PROT_RW, MAP_SHARED, make_memfd(LIMIT / 2), 0);
	long pins = in_guest() ? system_pins() : 0;
	struct client c = client_open();
	struct gmm_ioc_track cmd;

	NEED_ROOT();
	limit_memlock();
	ASSERT_EQ(0, setresuid(ALICE, ALICE, 0));
	ASSERT_EQ(0, client_track(&c, memory, LIMIT, 0, &cmd));
	EXPECT_EQ(GMM_RANGE_SHARED, cmd.range_flags);
	EXPECT_EQ(0, client_untrack(&c, client_pin(&c, map_private(NULL, LIMIT), LIMIT)));
	ASSERT_EQ(0, setresuid(0, 0, 0));
	EXPECT_TRUE(!in_guest() || EVENTUALLY(system_pins() == pins));
}

TEST(cap_ipc_lock_lifts_the_limit)
{
	struct client c = client_open();

	NEED_ROOT();
	limit_memlock();
	EXPECT_EQ(GMM_RANGE_PINNED, try_pin(&c, 2 * LIMIT));
}

TEST(the_limit_is_shared_by_a_users_processes)
{
	struct client c = client_open();
	pid_t child;

	NEED_ROOT();
	limit_memlock();
	become(ALICE);
	EXPECT_EQ(GMM_RANGE_PINNED, try_pin(&c, LIMIT));
	child = fork();
	if (!child) {
		c = client_open();
		_exit(try_pin(&c, 1));
	}
	EXPECT_EQ(GMM_RANGE_OVER_LIMIT, wait_for(child));
}

TEST(the_charge_for_unmapped_memory_never_blocks_a_pin)
{
	struct client c = client_open();
	char *memory = map_private(NULL, LIMIT);

	NEED_ROOT();
	limit_memlock();
	become(ALICE);
	for (int i = 0; i < 200; i++) {
		struct gmm_ioc_track cmd;

		ASSERT_EQ(0, client_track(&c, memory, LIMIT, 0, &cmd));
		ASSERT_EQ(GMM_RANGE_PINNED, cmd.range_flags);
		ASSERT_EQ(memory, mmap(memory, LIMIT, PROT_RW,
				       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
	}
}

TEST(the_user_who_was_charged_is_refunded)
{
	struct client c = client_open();
	uint64_t handle;

	NEED_ROOT();
	limit_memlock();
	ASSERT_EQ(0, setresuid(ALICE, ALICE, BOB));
	handle = client_pin(&c, map_private(NULL, LIMIT), LIMIT);
	ASSERT_EQ(0, setresuid(BOB, BOB, ALICE));
	EXPECT_EQ(GMM_RANGE_PINNED, try_pin(&c, LIMIT));
	EXPECT_EQ(0, client_untrack(&c, handle));
	EXPECT_EQ(GMM_RANGE_OVER_LIMIT, try_pin(&c, 1));
	ASSERT_EQ(0, setresuid(ALICE, ALICE, BOB));
	EXPECT_EQ(GMM_RANGE_PINNED, try_pin(&c, LIMIT));
}

TEST(metadata_is_charged_to_the_cgroup_as_it_is_used)
{
	const long ranges = 10000;
	char *memory = map_private(NULL, PAGE);
	long empty, opened, used;
	struct client c;

	NEED_GUEST();
	ASSERT_TRUE(write_text("/sys/fs/cgroup/cgroup.subtree_control", "+memory"));
	ASSERT_TRUE(!mkdir(CGROUP, 0755) || errno == EEXIST);
	ASSERT_TRUE(write_text(CGROUP "/cgroup.procs", "0"));

	empty = read_number(CGROUP "/memory.current", "");
	c = client_open();
	client_watch(&c, memory, 1);
	opened = read_number(CGROUP "/memory.current", "");
	for (long i = 0; i < ranges; i++)
		client_watch(&c, memory, 1);
	used = read_number(CGROUP "/memory.current", "");

	TH_LOG("%ld bytes a range", (used - opened) / ranges);
	EXPECT_LT(opened - empty, (long)c.info.table_size / 8);
	EXPECT_GT(used - opened, ranges * 128);
}

TEST_HARNESS_MAIN
