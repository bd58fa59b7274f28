// SPDX-License-Identifier: GPL-2.0
/* How a load reads, on file systems that are cold, slow or unwilling. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "fixture.h"

RIG_FIXTURE(reading, GMM_OPTS(gmm_opts, .threads = 2))

#define BLOCK 4096
#define COUNT 40
#define EACH (MIB + 12)

/* The file system that these stand-ins for libc's calls make up. */
static struct {
	int probe_error; /* EAGAIN if it is cold */
	bool refuses_open, refuses_read, stops_short;
	unsigned int delay_us;
	const char *cuts; /* a file that shrinks at every read */
} fs;

static _Atomic bool is_direct[1024];
static _Atomic size_t direct_bytes, reads, small_reads, in_flight, most_in_flight;

int open(const char *path, int flags, ...)
{
	va_list args;
	int fd, mode;

	va_start(args, flags);
	mode = va_arg(args, int);
	va_end(args);
	if ((flags & O_DIRECT) && fs.refuses_open) {
		errno = EINVAL;
		return -1;
	}
	fd = (int)syscall(SYS_openat, AT_FDCWD, path, flags & ~O_DIRECT, mode);
	if (fd >= 0)
		is_direct[fd] = flags & O_DIRECT;
	return fd;
}

ssize_t preadv2(int fd, const struct iovec *iov, int count, off_t offset, int flags)
{
	errno = fs.probe_error;
	return errno ? -1 : 1;
}

ssize_t preadv(int fd, const struct iovec *iov, int count, off_t offset)
{
	size_t now = ++in_flight, most = most_in_flight;
	struct iovec first = *iov;
	ssize_t got;

	while (now > most && !atomic_compare_exchange_weak(&most_in_flight, &most, now))
		;
	usleep(fs.delay_us);
	in_flight--;
	if (fs.cuts && truncate(fs.cuts, 10 * MIB + 1))
		return -1;
	if (!is_direct[fd]) {
		got = syscall(SYS_preadv, fd, iov, count, offset, 0);
		reads++;
		small_reads += got < (ssize_t)MIB / 2;
		return got;
	}

	if (fs.refuses_read || ((uintptr_t)iov->iov_base | iov->iov_len | offset) % BLOCK) {
		errno = EINVAL;
		return -1;
	}
	if (fs.stops_short && first.iov_len > MIB)
		first.iov_len = MIB;
	got = syscall(SYS_preadv, fd, &first, 1, offset, 0);
	direct_bytes += got;
	return got;
}

/* More than the ring holds, in tensors that no block boundary fits. */
static void save(struct rig *rig, size_t count, size_t each)
{
	static struct gmm_tensor tensors[4000];
	static const char *names[4000];
	static char text[4000][8];

	for (size_t i = 0; i < count; i++) {
		snprintf(text[i], sizeof(text[i]), "%04zu", i);
		names[i] = text[i];
		tensors[i] = words(rig, each, GMM_HOST);
		pattern_set(address(rig, tensors[i].id), each, i);
	}
	must(gmm_save(rig->gmm, scratch("a"), &(struct gmm_list){ count, tensors, names },
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC)));
}

/* Every tensor is checked only after the last has been read. */
static bool loads(struct rig *rig, enum gmm_place place, uint32_t flags)
{
	struct gmm_list *list;
	bool right = true;

	direct_bytes = reads = small_reads = most_in_flight = 0;
	must(gmm_load(rig->gmm, scratch("a"),
		      GMM_OPTS(gmm_load_opts, .place = place, .flags = flags), &list));
	for (size_t i = 0; i < list->count; i++)
		right &= holds_pattern(rig, &list->tensors[i], i);
	gmm_list_release(list);
	return right;
}

TEST_F(reading, cold_data_is_read_directly_and_warm_data_is_not)
{
	save(RIG, COUNT, EACH);
	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		fs.probe_error = 0;
		EXPECT_TRUE(loads(RIG, place, 0));
		EXPECT_EQ(0, (size_t)direct_bytes);

		fs.probe_error = EAGAIN;
		EXPECT_TRUE(loads(RIG, place, 0));
		EXPECT_LE(COUNT * EACH, (size_t)direct_bytes);
		EXPECT_TRUE(loads(RIG, place, GMM_LOAD_BUFFERED));
		EXPECT_EQ(0, (size_t)direct_bytes);
	}
}

TEST_F(reading, direct_reads_may_be_short_or_refused)
{
	save(RIG, COUNT, EACH);
	fs.probe_error = EAGAIN;
	fs.stops_short = true;
	EXPECT_TRUE(loads(RIG, GMM_DEVICE, 0));
	EXPECT_LE(COUNT * EACH, (size_t)direct_bytes);

	fs.refuses_read = true;
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	fs.refuses_open = true;
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
}

/* The header takes three small reads, and the tail one. */
TEST_F(reading, a_slow_mount_gets_few_large_reads_at_depth)
{
	save(RIG, 4000, 8192);
	fs.probe_error = EAGAIN;
	fs.refuses_open = true;
	fs.delay_us = 200000;
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	EXPECT_GE(4, (size_t)small_reads);
	EXPECT_GE(12, (size_t)reads);
	EXPECT_LT(2, (size_t)most_in_flight);
}

TEST_F(reading, a_file_that_is_cut_during_a_load_is_an_error)
{
	struct gmm_checkpoint *checkpoint;
	struct gmm_list *list;

	for (int cold = 0; cold < 2; cold++) {
		const struct gmm_load_opts *opts =
			GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE, .flags = GMM_LOAD_NO_VERIFY);

		save(RIG, COUNT, EACH);
		OK(gmm_checkpoint_open(scratch("a"), &checkpoint));
		fs.probe_error = cold ? EAGAIN : 0;
		fs.cuts = scratch("a");
		FAILS(EBADMSG, "shrank", gmm_checkpoint_load(GMM, checkpoint, opts, &list));
		fs.cuts = NULL;
		gmm_checkpoint_close(checkpoint);
	}
}

TEST_F(reading, a_file_that_changed_before_a_swap_overwrites_nothing)
{
	struct gmm_tensor tensor = words(RIG, EACH, GMM_HOST);
	struct gmm_checkpoint *checkpoint;

	save(RIG, 2, EACH);
	pattern_set(address(RIG, tensor.id), EACH, 7);
	OK(gmm_checkpoint_open(scratch("a"), &checkpoint));
	ASSERT_EQ(0, truncate(scratch("a"), 3 * MIB));
	FAILS(EBADMSG, "written to",
	      gmm_checkpoint_load_into(GMM, checkpoint, LIST(NAMES("0000"), tensor), NULL));
	EXPECT_TRUE(holds_pattern(RIG, &tensor, 7));
	gmm_checkpoint_close(checkpoint);
}

static size_t peak_rss(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_maxrss * 1024UL;
}

/* A hole of @bytes, and then the word "tail". */
static const char *write_sparse(uint64_t bytes)
{
	char header[256];
	const char *path;
	FILE *file;

	snprintf(header, sizeof(header),
		 "{\"big\":{\"dtype\":\"U8\",\"shape\":[%1$lu],\"data_offsets\":[0,%1$lu]},"
		 "\"tail\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[%1$lu,%2$lu]}}",
		 bytes, bytes + 4);
	path = write_safetensors(header, 0);
	file = fopen(path, "r+");
	fseek(file, (long)(8 + strlen(header) + bytes - 4), SEEK_SET);
	fputs("lasttail", file);
	fclose(file);
	return path;
}

TEST_F(reading, parts_of_a_terabyte_load_in_little_memory)
{
	const int64_t bytes = (1L << 40) + 16;
	const struct gmm_part parts[] = { { "big", 1, 0, bytes - 4, bytes }, { "tail" } };
	size_t before = peak_rss();
	struct gmm_list *list;

	OK(gmm_load(GMM, write_sparse(bytes),
		    GMM_OPTS(gmm_load_opts, .parts = parts, .nr_parts = 2), &list));
	EXPECT_EQ(0, memcmp(address(RIG, list->tensors[0].id), "last", 4));
	EXPECT_EQ(0, memcmp(address(RIG, list->tensors[1].id), "tail", 4));
	EXPECT_GT(before + 64 * MIB, peak_rss());
	gmm_list_release(list);
}

TEST_F(reading, memory_is_the_payload_and_the_ring)
{
	const size_t payload = 256 * MIB;
	size_t before = peak_rss();
	struct gmm_list *list;

#ifdef __SANITIZE_THREAD__
	SKIP(return, "ThreadSanitizer's shadow is several times the payload");
#endif
	fs.probe_error = EAGAIN;
	OK(gmm_load(GMM, write_sparse(payload), NULL, &list));
	EXPECT_EQ(0, memcmp((char *)address(RIG, list->tensors[0].id) + payload - 4, "last", 4));
	/* An eighth is AddressSanitizer's. */
	EXPECT_GT(before + payload + payload / 8 + 48 * MIB, peak_rss());
	gmm_list_release(list);
}

TEST_HARNESS_MAIN
