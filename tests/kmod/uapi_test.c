// SPDX-License-Identifier: GPL-2.0
/* What the ioctls accept, and what they refuse. */
#include <fcntl.h>
#include <signal.h>

#include "harness.h"

TEST(info_describes_the_table)
{
	struct client c = client_open();

	EXPECT_EQ(GMM_ABI_VERSION, c.info.abi);
	EXPECT_GE(c.info.max_ranges, 1000000);
	EXPECT_EQ(1, __builtin_popcount(c.info.ring_entries));
	EXPECT_LE(c.info.ring_offset + c.info.ring_entries * 4ULL, c.info.slots_offset);
	EXPECT_LE(c.info.slots_offset + c.info.max_ranges * 8ULL, c.info.table_size);
	EXPECT_EQ(0, c.table[c.info.table_size - 1]);
}

TEST(unknown_ioctls_are_refused)
{
	struct client c = client_open();

	EXPECT_EQ(-ENOTTY, client_ioctl(&c, GMM_IOC_INFO - 1, &c.info));
	EXPECT_EQ(-ENOTTY, client_ioctl(&c, GMM_IOC_RELABEL + 1, &c.info));
	EXPECT_EQ(-ENOTTY, client_ioctl(&c, GMM_IOC_INFO | IOC_INOUT, &c.info));
}

TEST(structs_may_grow_by_zeros_only)
{
	static const struct {
		unsigned long number;
		uint32_t size;
		int result; /* for a struct of zeros */
	} ioctls[] = {
		{ GMM_IOC_INFO, sizeof(struct gmm_ioc_info), 0 },
		{ GMM_IOC_TRACK, sizeof(struct gmm_ioc_track), -EINVAL },
		{ GMM_IOC_REVALIDATE, sizeof(struct gmm_ioc_revalidate), -ENOENT },
		{ GMM_IOC_UNTRACK, sizeof(struct gmm_ioc_untrack), -ENOENT },
		{ GMM_IOC_RELABEL, sizeof(struct gmm_ioc_relabel), -ENOENT },
	};
	struct client c = client_open();

	for (size_t i = 0; i < ARRAY_SIZE(ioctls); i++) {
		uint32_t cmd[64] = { ioctls[i].size - 1 };

		EXPECT_EQ(-EINVAL, client_ioctl(&c, ioctls[i].number, cmd));
		cmd[0] = UINT32_MAX;
		EXPECT_EQ(-EINVAL, client_ioctl(&c, ioctls[i].number, cmd));
		cmd[0] = 4097;
		EXPECT_EQ(-EINVAL, client_ioctl(&c, ioctls[i].number, cmd));
		cmd[0] = sizeof(cmd);
		EXPECT_EQ(ioctls[i].result, client_ioctl(&c, ioctls[i].number, cmd));
		cmd[63] = 1;
		EXPECT_EQ(-E2BIG, client_ioctl(&c, ioctls[i].number, cmd));
		EXPECT_EQ(-EFAULT, client_ioctl(&c, ioctls[i].number, NULL));
	}
}

/* Makes a system call as a 32-bit program does, if there is a way. */
static int call_32(int number, int fd, unsigned int request, uintptr_t arg)
{
#ifdef __x86_64__
	asm volatile("int $0x80"
		     : "+a"(number)
		     : "b"(fd), "c"(request), "d"(arg)
		     : "memory", "r8", "r9", "r10", "r11");
	return number;
#else
	return -ENOSYS;
#endif
}

TEST(a_32_bit_call_is_served)
{
	const int nr_getpid = 20, nr_ioctl = 54;
	struct client c = client_open();
	struct gmm_ioc_track *cmd;
	pid_t child = fork();

	if (!child)
		_exit(call_32(nr_getpid, 0, 0, 0) != getpid());
	if (wait_for(child))
		SKIP(return, "needs x86's 32-bit system calls");

	cmd = (void *)map_private((void *)((uintptr_t)3 << 30), PAGE);
	*cmd = (struct gmm_ioc_track){ sizeof(*cmd), 0, (uintptr_t)cmd, PAGE };
	ASSERT_EQ(0, call_32(nr_ioctl, c.fd, GMM_IOC_TRACK, (uintptr_t)cmd));
	EXPECT_EQ(GMM_RANGE_PINNED, cmd->range_flags);
	EXPECT_EQ(cmd->handle, client_word(&c, cmd->handle));
}

TEST(bad_fields_are_refused)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	struct gmm_ioc_untrack untrack = { sizeof(untrack), 1, client_pin(&c, memory, 1) };
	struct gmm_ioc_relabel relabel = { sizeof(relabel), 1, untrack.handle };
	struct gmm_ioc_track cmd;

	EXPECT_EQ(-EOPNOTSUPP, client_ioctl(&c, GMM_IOC_UNTRACK, &untrack));
	EXPECT_EQ(-EOPNOTSUPP, client_ioctl(&c, GMM_IOC_RELABEL, &relabel));
	relabel.reserved = 0;
	EXPECT_EQ(0, client_ioctl(&c, GMM_IOC_RELABEL, &relabel));
	memset(relabel.label, 'x', sizeof(relabel.label));
	EXPECT_EQ(-EINVAL, client_ioctl(&c, GMM_IOC_RELABEL, &relabel));
	EXPECT_EQ(-EINVAL, client_track(&c, memory, 0, 0, &cmd));
	EXPECT_EQ(-EINVAL, client_track(&c, memory, SIZE_MAX, 0, &cmd));
	EXPECT_EQ(-EOPNOTSUPP, client_track(&c, memory, 1, GMM_TRACK_WATCH << 1, &cmd));
	cmd.flags = 0;
	cmd.reserved = 1;
	EXPECT_EQ(-EOPNOTSUPP, client_ioctl(&c, GMM_IOC_TRACK, &cmd));
	cmd.reserved = 0;
	memset(cmd.label, 'x', sizeof(cmd.label));
	EXPECT_EQ(-EINVAL, client_ioctl(&c, GMM_IOC_TRACK, &cmd));
	EXPECT_EQ(1, client_figure(&c, "gmm-ranges:"));
}

TEST(a_range_must_be_mapped_throughout)
{
	struct client c = client_open();
	char *memory = map_private(NULL, 3 * PAGE);
	struct gmm_ioc_track cmd;

	ASSERT_EQ(0, munmap(memory + PAGE, PAGE));
	for (uint32_t flags = 0; flags <= GMM_TRACK_WATCH; flags++) {
		EXPECT_EQ(-EFAULT, client_track(&c, memory, 3 * PAGE, flags, &cmd));
		EXPECT_EQ(-EFAULT, client_track(&c, memory, PAGE + 1, flags, &cmd));
		EXPECT_EQ(-EFAULT, client_track(&c, memory + 2 * PAGE - 1, 2, flags, &cmd));
		EXPECT_EQ(-EFAULT, client_track(&c, NULL, 1, flags, &cmd));
		EXPECT_EQ(-EFAULT, client_track(&c, (char *)MAP_FAILED - 9, 1, flags, &cmd));
	}
	EXPECT_EQ(0, vm_pin());
}

TEST(a_track_that_cannot_reply_is_undone)
{
	struct client c = client_open();
	struct gmm_ioc_track *cmd = (void *)map_private(NULL, PAGE);

	*cmd = (struct gmm_ioc_track){ sizeof(*cmd), 0, (uintptr_t)map_private(NULL, PAGE), 1 };
	ASSERT_EQ(0, mprotect(cmd, PAGE, PROT_READ));
	EXPECT_EQ(-EFAULT, client_ioctl(&c, GMM_IOC_TRACK, cmd));
	EXPECT_EQ(0, client_figure(&c, "gmm-ranges:"));
	EXPECT_EQ(0, vm_pin());
}

TEST(a_reused_slot_rejects_its_old_handle)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	uint64_t old = client_pin(&c, memory, PAGE), new, wild = UINT64_MAX;

	EXPECT_EQ(0, client_untrack(&c, old));
	EXPECT_EQ(GMM_SLOT_FREE, client_state(&c, old));
	new = client_pin(&c, memory, PAGE);
	EXPECT_EQ(GMM_SLOT_INDEX(old), GMM_SLOT_INDEX(new));
	EXPECT_GT(GMM_SLOT_GENERATION(new), GMM_SLOT_GENERATION(old));
	EXPECT_EQ(-ENOENT, client_check(&c, &old));
	EXPECT_EQ(-ENOENT, client_untrack(&c, old));
	EXPECT_EQ(-ENOENT, client_revalidate(&c, &wild));
	EXPECT_EQ(GMM_VERDICT_SAME, client_revalidate(&c, &new));
}

TEST(stale_is_final_and_keeps_its_cause)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	uint64_t handle = client_pin(&c, memory, PAGE);

	ASSERT_EQ(0, madvise(memory, PAGE, MADV_DONTNEED));
	EXPECT_EQ(GMM_SLOT_SUSPECT, client_state(&c, handle));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_revalidate(&c, &handle));
	ASSERT_EQ(0, munmap(memory, PAGE));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_revalidate(&c, &handle));
	EXPECT_EQ(0, client_untrack(&c, handle));
}

TEST(a_renewal_retires_the_old_handle)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	uint64_t old = client_watch(&c, memory, PAGE), new = old;

	ASSERT_EQ(0, madvise(memory, PAGE, MADV_DONTNEED));
	EXPECT_EQ(GMM_VERDICT_UNKNOWN, client_revalidate(&c, &new));
	EXPECT_EQ(new, client_word(&c, old));
	EXPECT_EQ(-ENOENT, client_revalidate(&c, &old));
	EXPECT_EQ(GMM_VERDICT_SAME, client_revalidate(&c, &new));
}

TEST(the_table_cannot_be_made_writable)
{
	struct client c = client_open();
	int mem = open("/proc/self/mem", O_RDWR);

	EXPECT_EQ(MAP_FAILED, mmap(NULL, PAGE, PROT_RW, MAP_SHARED, c.fd, 0));
	EXPECT_EQ(MAP_FAILED, mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, c.fd, 0));
	EXPECT_EQ(-1, mprotect(c.table, PAGE, PROT_RW));
	EXPECT_EQ(-1, write(c.fd, "12345678", 8));
	ASSERT_GE(mem, 0);
	EXPECT_EQ(-1, pwrite(mem, "x", 1, (off_t)c.table));
	EXPECT_EQ(0, client_epoch(&c));
}

TEST(the_table_cannot_be_mapped_past_its_end)
{
	struct client c = client_open();
	size_t size = c.info.table_size;

	EXPECT_EQ(MAP_FAILED, mmap(NULL, size + PAGE, PROT_READ, MAP_SHARED, c.fd, 0));
	EXPECT_EQ(MAP_FAILED, mmap(NULL, PAGE, PROT_READ, MAP_SHARED, c.fd, size));
	EXPECT_EQ(MAP_FAILED, mremap(c.table, size, 2 * size, MREMAP_MAYMOVE));
}

TEST_HARNESS_MAIN
