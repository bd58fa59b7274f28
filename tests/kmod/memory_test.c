// SPDX-License-Identifier: GPL-2.0
/* Which memory is pinned and which is watched, and exactly what a range covers. */
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/vfs.h>

#include <linux/magic.h>

#include "harness.h"

static int flags_of(const struct client *c, const void *addr, size_t length)
{
	struct gmm_ioc_track cmd;

	MUST(addr != MAP_FAILED && !client_track(c, addr, length, 0, &cmd));
	return cmd.range_flags;
}

static int flags_of_mapping(const struct client *c, int prot, int flags, int fd)
{
	return flags_of(c, mmap(NULL, PAGE, prot, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0), 1);
}

/* A guest has no disk, but ramfs is page cache like any other and is not shmem. */
static int open_disk_file(void)
{
	char name[32];
	struct statfs fs;
	int fd;

	if (in_guest())
		MUST(!unshare(CLONE_NEWNS) && !mount("ramfs", "/tmp", "ramfs", 0, NULL));
	/* Not every kernel's ramfs has O_TMPFILE. */
	snprintf(name, sizeof(name), "%s/gmm-test-XXXXXX", in_guest() ? "/tmp" : "/var/tmp");
	fd = mkstemp(name);
	if (fd < 0 || unlink(name) || fstatfs(fd, &fs) || fs.f_type == TMPFS_MAGIC ||
	    ftruncate(fd, PAGE))
		return -1;
	return fd;
}

TEST(memory_is_pinned_only_where_that_changes_nothing)
{
	const int pinned_shared = GMM_RANGE_PINNED | GMM_RANGE_SHARED;
	struct client c = client_open();
	int fd = make_memfd(PAGE);

	EXPECT_EQ(GMM_RANGE_PINNED, flags_of_mapping(&c, PROT_RW, MAP_PRIVATE, -1));
	EXPECT_EQ(pinned_shared, flags_of_mapping(&c, PROT_RW, MAP_SHARED, -1));
	EXPECT_EQ(pinned_shared, flags_of_mapping(&c, PROT_RW, MAP_SHARED, fd));
	EXPECT_EQ(pinned_shared, flags_of_mapping(&c, PROT_READ, MAP_SHARED, fd));
	EXPECT_EQ(0, flags_of_mapping(&c, PROT_READ, MAP_PRIVATE, -1));
	EXPECT_EQ(0, flags_of_mapping(&c, PROT_NONE, MAP_PRIVATE, -1));
	EXPECT_EQ(0, flags_of_mapping(&c, PROT_RW, MAP_PRIVATE, fd));
	EXPECT_EQ(GMM_RANGE_SHARED, flags_of_mapping(&c, PROT_NONE, MAP_SHARED, fd));
	EXPECT_EQ(GMM_RANGE_SHARED, flags_of_mapping(&c, PROT_RW, MAP_SHARED, make_memfd(0)));
	EXPECT_EQ(GMM_RANGE_SHARED, flags_of(&c, c.table, 1));
	EXPECT_EQ(4 * PAGE, vm_pin());
}

TEST(a_disk_file_is_watched)
{
	struct client c = client_open();
	int fd = open_disk_file();
	struct gmm_ioc_track cmd;
	uint64_t handle;

	if (fd < 0)
		SKIP(return, "/var/tmp is not on a disk");
	ASSERT_EQ(0, client_track(&c, map_shared(NULL, PAGE, fd), PAGE, 0, &cmd));
	EXPECT_EQ(GMM_RANGE_SHARED, cmd.range_flags);
	handle = cmd.handle;
	ASSERT_EQ(0, ftruncate(fd, 0));
	EXPECT_EQ(GMM_VERDICT_UNKNOWN, client_check(&c, &handle));
}

TEST(a_private_file_mapping_still_follows_its_file)
{
	struct client c = client_open();
	int fd = make_memfd(PAGE);
	char *memory = mmap(NULL, PAGE, PROT_RW, MAP_PRIVATE, fd, 0);

	EXPECT_EQ(0, flags_of(&c, memory, PAGE));
	ASSERT_EQ(1, pwrite(fd, "x", 1, 0));
	EXPECT_EQ('x', *memory);
}

TEST(untouched_memory_survives_its_first_write)
{
	struct client c = client_open();
	volatile char *memory = mmap(NULL, 2 * PAGE, PROT_RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint64_t handle;

	/* One page is absent and the other is the zero page. */
	ASSERT_EQ(0, memory[0]);
	handle = client_pin(&c, (char *)memory, 2 * PAGE);
	memory[0] = memory[PAGE] = 1;
	EXPECT_EQ(handle, client_word(&c, handle));
}

TEST(unaligned_and_overlapping_ranges_cover_their_own_pages)
{
	struct client c = client_open();
	char *memory = map_private(NULL, 4 * PAGE);
	uint64_t before = client_pin(&c, memory + 1, 2 * PAGE - 1);
	uint64_t straddling = client_pin(&c, memory + 2 * PAGE - 1, 2);
	uint64_t inside = client_pin(&c, memory + 3 * PAGE - 1, 1);
	uint64_t after = client_pin(&c, memory + 3 * PAGE, 1);

	EXPECT_EQ(6 * PAGE, vm_pin());
	ASSERT_EQ(0, madvise(memory + 2 * PAGE, PAGE, MADV_DONTNEED));
	EXPECT_EQ(before, client_word(&c, before));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&c, &straddling));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&c, &inside));
	EXPECT_EQ(after, client_word(&c, after));
}

TEST(a_later_harmless_event_does_not_hide_a_real_one)
{
	struct client c = client_open();

	for (size_t hole = 0; hole < 3; hole += 2) {
		int fd = make_memfd(3 * PAGE);
		char *memory = map_shared(NULL, 3 * PAGE, fd);
		uint64_t handle = client_pin(&c, memory, 3 * PAGE);

		punch(fd, hole * PAGE, PAGE);
		ASSERT_EQ(0, madvise(memory + PAGE, PAGE, MADV_DONTNEED));
		EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&c, &handle));
	}
}

TEST(revalidation_does_not_refill_a_hole)
{
	struct client c = client_open();
	int fd = make_memfd(PAGE);
	uint64_t handle = client_pin(&c, map_shared(NULL, PAGE, fd), PAGE);

	punch(fd, 0, PAGE);
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&c, &handle));
	EXPECT_EQ(-1, lseek(fd, 0, SEEK_DATA));
}

TEST(protection_changes_do_not_touch_the_slot)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	uint64_t handle = client_watch(&c, memory, PAGE);

	ASSERT_EQ(0, mprotect(memory, PAGE, PROT_NONE));
	EXPECT_EQ(handle, client_word(&c, handle));
}

TEST_HARNESS_MAIN
