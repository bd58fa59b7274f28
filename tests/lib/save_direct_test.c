// SPDX-License-Identifier: GPL-2.0
/* Large durable saves, which use direct I/O. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include "fixture.h"

RIG_FIXTURE(direct_save, GMM_OPTS(gmm_opts, .threads = 2))

/* No block boundary fits it. */
#define EACH (43 * MIB + 12)

static _Atomic size_t direct_bytes;
static size_t direct_limit = SIZE_MAX;

ssize_t pwritev(int fd, const struct iovec *iov, int count, off_t offset)
{
	if ((fcntl(fd, F_GETFL) & O_DIRECT) &&
	    atomic_fetch_add(&direct_bytes, iov->iov_len) > direct_limit) {
		errno = EINVAL;
		return -1;
	}
	return syscall(SYS_pwritev, fd, iov, count, offset, 0);
}

static bool has_parallel_direct_writes(void)
{
	struct statfs fs;

	write_file(scratch("a"), "", 0);
	return !statfs(scratch("a"), &fs) &&
	       (fs.f_type == EXT4_SUPER_MAGIC || fs.f_type == XFS_SUPER_MAGIC);
}

/* The load verifies the checksums too. */
static bool round_trips(struct rig *rig, enum gmm_place place, uint32_t flags)
{
	struct gmm_list *saved =
		LIST(NAMES("a", "b", "c"), patterned(rig, EACH, place, 0),
		     patterned(rig, EACH, GMM_HOST, 1), patterned(rig, EACH, place, 2));
	struct gmm_list *loaded;
	bool right = true;

	direct_bytes = 0;
	must(gmm_save(rig->gmm, scratch("a"), saved, GMM_OPTS(gmm_save_opts, .flags = flags)));
	must(gmm_load(rig->gmm, scratch("a"), NULL, &loaded));
	for (size_t i = 0; i < loaded->count; i++) {
		right &= pattern_is(address(rig, loaded->tensors[i].id), EACH, i);
		must(gmm_free(rig->gmm, saved->tensors[i].id));
	}
	gmm_list_release(loaded);
	return right;
}

TEST_F_TIMEOUT(direct_save, only_the_ends_of_each_write_are_buffered, 120)
{
	if (!has_parallel_direct_writes())
		SKIP(return, "TMPDIR is on neither ext4 nor XFS");
	EXPECT_TRUE(round_trips(RIG, GMM_DEVICE, 0));
	EXPECT_LT(3 * EACH - 4 * MIB, (size_t)direct_bytes);
	EXPECT_TRUE(round_trips(RIG, GMM_HOST, GMM_SAVE_NO_SYNC));
	EXPECT_EQ(0, (size_t)direct_bytes);
}

TEST_F_TIMEOUT(direct_save, a_refused_write_is_buffered, 120)
{
	if (!has_parallel_direct_writes())
		SKIP(return, "TMPDIR is on neither ext4 nor XFS");
	direct_limit = 20 * MIB;
	EXPECT_TRUE(round_trips(RIG, GMM_HOST, 0));
	EXPECT_LT(20 * MIB, (size_t)direct_bytes);
	EXPECT_GT(2 * EACH, (size_t)direct_bytes);
}

TEST_HARNESS_MAIN
