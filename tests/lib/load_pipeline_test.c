// SPDX-License-Identifier: GPL-2.0
/* How a load reads, on file systems that are cold, slow or unwilling. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>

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
	bool has_io_uring, refuses_submit, refuses_mincore;
	long type; /* if set, for fstatfs() */
	const char *meminfo, *cgroup_max, *cgroup_current, *cgroup_stat; /* the files' contents */
} fs;

/* A direct read is *in place* if it goes here. */
static struct {
	const char *start, *end;
} watched;

static _Atomic size_t buffered_bytes, in_place_bytes, seeks, submits, first_submits;
static _Atomic off_t position;
static _Thread_local bool has_waited;

#define next(function) ((typeof(&(function)))dlsym(RTLD_NEXT, #function))

int io_uring_queue_init(unsigned int entries, void *ring, unsigned int flags)
{
	has_waited = false;
	return fs.has_io_uring ? next(io_uring_queue_init)(entries, ring, flags) : -EPERM;
}

/* Counts in @first_submits those that a thread makes before it has finished any batch. */
int io_uring_submit(void *ring)
{
	first_submits += !has_waited;
	return ++submits > 3 && fs.refuses_submit ? -EAGAIN : next(io_uring_submit)(ring);
}

static int note_batch(void *arg, uint64_t done, uint64_t total)
{
	has_waited = true;
	return arg && done > total / 4;
}

int fstatfs(int fd, struct statfs *buf)
{
	int ret = (int)syscall(SYS_fstatfs, fd, buf);

	buf->f_type = fs.type ?: EXT4_SUPER_MAGIC;
	return ret;
}

int mincore(void *addr, size_t size, unsigned char *resident)
{
	return fs.refuses_mincore ? -1 : (int)syscall(SYS_mincore, addr, size, resident);
}

static FILE *open_text(const char *text)
{
	return text ? fmemopen((void *)text, strlen(text), "r") : NULL;
}

FILE *fopen(const char *path, const char *mode)
{
	FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen64");

	if (!strcmp(path, "/proc/meminfo"))
		return open_text(fs.meminfo ?: "MemFree: 1 kB\nMemAvailable: 16000000 kB\n");
	if (!strcmp(path, "/proc/self/cgroup"))
		return open_text("0::/job\n");
	if (!strcmp(path, "/sys/fs/cgroup//job/memory.max"))
		return open_text(fs.cgroup_max);
	if (!strcmp(path, "/sys/fs/cgroup//job/memory.current"))
		return open_text(fs.cgroup_current);
	if (!strcmp(path, "/sys/fs/cgroup//job/memory.stat"))
		return open_text(fs.cgroup_stat);
	return strstr(path, "/sys/fs/cgroup/") ? NULL : real(path, mode);
}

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

/* What _FORTIFY_SOURCE makes of open() if the flags are not constant. */
int fortified_open(const char *path, int flags) __asm__("__open64_2");
int fortified_open(const char *path, int flags)
{
	return open(path, flags, 0);
}

int close(int fd)
{
	if (fd >= 0 && fd < 1024)
		is_direct[fd] = false;
	return next(close)(fd);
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
		buffered_bytes += got;
		seeks += atomic_exchange(&position, offset + got) != offset;
		small_reads += got < (ssize_t)MIB / 2;
		return got;
	}

	for (int i = 0; i < count; i++) {
		if (fs.refuses_read ||
		    ((uintptr_t)iov[i].iov_base | iov[i].iov_len | offset) % BLOCK) {
			errno = EINVAL;
			return -1;
		}
	}
	if (fs.stops_short && first.iov_len > MIB)
		first.iov_len = MIB;
	got = syscall(SYS_preadv, fd, &first, 1, offset, 0);
	direct_bytes += got;
	if ((char *)first.iov_base >= watched.start && (char *)first.iov_base < watched.end)
		in_place_bytes += got;
	return got;
}

static const char *names[4096];
static const void *originals[4096];

static void save(struct rig *rig, size_t count, size_t each)
{
	static struct gmm_tensor tensors[4096];
	static char text[4096][8];

	for (size_t i = 0; i < count; i++) {
		snprintf(text[i], sizeof(text[i]), "%04zu", i);
		names[i] = text[i];
		tensors[i] = words(rig, each, GMM_HOST);
		originals[i] = address(rig, tensors[i].id);
		pattern_set(address(rig, tensors[i].id), each, i);
	}
	must(gmm_save(rig->gmm, scratch("a"), &(struct gmm_list){ count, tensors, names },
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC)));
}

static void reset_counts(void)
{
	direct_bytes = buffered_bytes = in_place_bytes = reads = small_reads = most_in_flight = 0;
	seeks = submits = first_submits = 0;
}

/* Under a sanitizer this is much faster than holds_pattern(). */
static bool equals_original(struct rig *rig, const struct gmm_tensor *tensor, size_t index)
{
	static char copy[EACH];
	const size_t size = gmm_tensor_count(tensor) * sizeof(uint32_t);

	if (!rig->gpu || query(rig, tensor->id).place == GMM_HOST)
		return !memcmp(address(rig, tensor->id), originals[index], size);
	download(rig, tensor, copy);
	return !memcmp(copy, originals[index], size);
}

/* Every tensor is checked only after the last has been read. */
static bool loads(struct rig *rig, enum gmm_place place, uint32_t flags)
{
	struct gmm_list *list;
	bool right = true;

	reset_counts();
	must(gmm_load(
		rig->gmm, scratch("a"),
		GMM_OPTS(gmm_load_opts, .place = place, .flags = flags, .progress = note_batch),
		&list));
	for (size_t i = 0; i < list->count; i++)
		right &= equals_original(rig, &list->tensors[i], i);
	gmm_list_release(list);
	return right;
}

TEST_F_TIMEOUT(reading, direct_io_reads_cold_data_and_not_warm_data, 180)
{
	save(RIG, COUNT, EACH);
	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		fs.probe_error = 0;
		EXPECT_TRUE(loads(RIG, place, GMM_LOAD_DIRECT));
		EXPECT_EQ(0, (size_t)direct_bytes);

		fs.probe_error = EAGAIN;
		EXPECT_TRUE(loads(RIG, place, GMM_LOAD_DIRECT));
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
	EXPECT_TRUE(loads(RIG, GMM_DEVICE, GMM_LOAD_DIRECT));
	EXPECT_LE(COUNT * EACH, (size_t)direct_bytes);

	fs.refuses_read = true;
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_DIRECT));
	fs.refuses_open = true;
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_DIRECT));
}

TEST_F(reading, cold_data_goes_through_the_page_cache_if_it_fits)
{
	save(RIG, COUNT, EACH);
	fs.probe_error = EAGAIN;
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	EXPECT_EQ(0, (size_t)direct_bytes);

	fs.meminfo = "MemAvailable: 30000 kB\n";
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	EXPECT_LE(COUNT * EACH, (size_t)direct_bytes);
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_BUFFERED));
	EXPECT_EQ(0, (size_t)direct_bytes);
}

TEST_F(reading, a_cgroup_has_room_for_its_limit_less_what_it_cannot_reclaim)
{
	save(RIG, COUNT, EACH);
	fs.probe_error = EAGAIN;
	fs.cgroup_max = "1000000000\n";
	fs.cgroup_current = "990000000\n";
	fs.cgroup_stat = "anon 980000000\ninactive_file 5000000\nactive_file 5000000\n";
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	EXPECT_LE(COUNT * EACH, (size_t)direct_bytes);

	fs.cgroup_stat = "anon 790000000\ninactive_file 100000000\nactive_file 100000000\n";
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	EXPECT_EQ(0, (size_t)direct_bytes);
}

/* Loads the first tensor of a checkpoint that has just been opened. */
static void load_first_into(struct rig *rig, const char *path, struct gmm_tensor to, uint32_t flags)
{
	struct gmm_checkpoint *checkpoint;

	must(gmm_checkpoint_open(path, &checkpoint));
	reset_counts();
	must(gmm_checkpoint_load_into(rig->gmm, checkpoint, LIST(NAMES("0000"), to),
				      GMM_OPTS(gmm_load_opts, .flags = flags)));
	gmm_checkpoint_close(checkpoint);
}

TEST_F(reading, all_shards_and_their_copies_must_fit_even_if_one_tensor_is_loaded)
{
	const size_t each = 8 * MIB;
	struct gmm_tensor to = words(RIG, each, GMM_HOST);
	char *pages = address(RIG, to.id);

	OK(gmm_save(GMM, scratch("model/"),
		    LIST(NAMES("0000", "0001", "0002"), patterned(RIG, each, GMM_HOST, 0),
			 patterned(RIG, each, GMM_HOST, 1), patterned(RIG, each, GMM_HOST, 2)),
		    GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC, .shard_size = each)));
	fs.probe_error = EAGAIN;
	fs.meminfo = "MemAvailable: 36000 kB\n";
	/* Memory that is pinned for a GPU is never new. */
	if (!RIG->gpu) {
		ASSERT_EQ(0, madvise(pages + BLOCK - (uintptr_t)pages % BLOCK, each - BLOCK,
				     MADV_DONTNEED));
		load_first_into(RIG, scratch("model"), to, 0);
		EXPECT_LE(each, (size_t)direct_bytes);
	}
	memset(pages, 1, each);
	load_first_into(RIG, scratch("model"), to, 0);
	EXPECT_EQ(0, (size_t)direct_bytes);

	fs.meminfo = "MemAvailable: 20000 kB\n";
	load_first_into(RIG, scratch("model"), to, 0);
	EXPECT_LE(each, (size_t)direct_bytes);
	EXPECT_TRUE(holds_pattern(RIG, &to, 0));
}

/* As on overlayfs and NFS. */
TEST_F(reading, direct_io_works_without_non_blocking_reads)
{
	unsigned char resident;
	int fd;

	save(RIG, COUNT, EACH);
	fs.probe_error = EOPNOTSUPP;
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_DIRECT));
	EXPECT_EQ(0, (size_t)direct_bytes);

	fd = open(scratch("a"), O_RDONLY);
	ASSERT_EQ(0, fsync(fd) || posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
	ASSERT_EQ(0, mincore(mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0), 1, &resident));
	close(fd);
	if (resident & 1)
		SKIP(return, "TMPDIR's files cannot be evicted from memory");
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_DIRECT));
	EXPECT_LT(0, (size_t)direct_bytes);
}

TEST_F(reading, direct_io_reads_aligned_data_in_place)
{
	const size_t size = 9 * MIB + 12;
	gmm_id id = words(RIG, size + 4 * BLOCK, GMM_HOST).id;
	char *base = address(RIG, id);
	size_t aligned = BLOCK + -(uintptr_t)base % BLOCK;

	save(RIG, 2, size);
	fs.probe_error = EAGAIN;
	watched.start = base;
	watched.end = base + size + 4 * BLOCK;
	for (size_t at = aligned; at <= aligned + 64; at += 64) {
		memset(base, 7, size + 4 * BLOCK);
		load_first_into(RIG, scratch("a"), words_at(id, at, size), GMM_LOAD_DIRECT);
		EXPECT_TRUE(pattern_is(base + at, size, 0));
		EXPECT_TRUE(base[at - 1] == 7 && base[at + size] == 7);
		EXPECT_EQ(at == aligned, in_place_bytes > 8 * MIB);
	}
}

static bool kernel_allows_io_uring(void)
{
	char params[120] = {};
	int fd = (int)syscall(SYS_io_uring_setup, 1, params);

	return fd >= 0 && !close(fd);
}

TEST_F_TIMEOUT(reading, each_thread_keeps_many_direct_reads_in_a_ring, 180)
{
	struct gmm_list *list;

	if (!kernel_allows_io_uring())
		SKIP(return, "the kernel refuses io_uring");
	save(RIG, 80, EACH);
	fs.probe_error = EAGAIN;
	fs.has_io_uring = true;
	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		EXPECT_TRUE(loads(RIG, place, GMM_LOAD_DIRECT));
		EXPECT_LE(20, (size_t)submits);
		EXPECT_LE(8, (size_t)first_submits);
		EXPECT_GT(MIB, direct_bytes + buffered_bytes);
	}
	FAILS(ECANCELED, "cancelled",
	      gmm_load(GMM, scratch("a"),
		       GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_DIRECT, .progress = note_batch,
				.progress_arg = &list),
		       &list));

	fs.refuses_submit = true;
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_DIRECT));
	EXPECT_LT(40 * MIB, (size_t)direct_bytes);
}

TEST_F_TIMEOUT(reading, without_a_ring_threads_give_the_depth, 180)
{
	save(RIG, 80, EACH);
	fs.probe_error = EAGAIN;
	fs.delay_us = 100000;
	EXPECT_TRUE(loads(RIG, GMM_DEVICE, GMM_LOAD_DIRECT));
	EXPECT_LT(8, (size_t)most_in_flight);
	EXPECT_TRUE(loads(RIG, GMM_DEVICE, GMM_LOAD_BUFFERED));
	EXPECT_LT(8, (size_t)most_in_flight);
}

TEST_F_TIMEOUT(reading, a_warm_load_to_a_device_uses_all_threads, 180)
{
	struct rig wide;

	save(RIG, 80, EACH);
	rig_open(&wide, GMM_OPTS(gmm_opts, .threads = 16));
	fs.delay_us = 100000;
	EXPECT_TRUE(loads(&wide, GMM_DEVICE, 0));
	EXPECT_LT(8, (size_t)most_in_flight);
	rig_close(&wide);
}

TEST_F(reading, a_load_of_a_few_mib_uses_both_threads)
{
	save(RIG, 3, EACH);
	fs.delay_us = 100000;
	EXPECT_TRUE(loads(RIG, GMM_HOST, 0));
	EXPECT_EQ(2, (size_t)most_in_flight);
}

TEST_F(reading, a_fuse_mount_is_read_in_order)
{
	const struct gmm_part parts[] = { { "0000" }, { "0003" }, { "0005" } };
	struct gmm_list *list;
	size_t header_seeks;

	save(RIG, COUNT, EACH);
	fs.type = 0x65735546;
	fs.delay_us = 2000;
	fs.refuses_mincore = true;
	OK(gmm_load(GMM, scratch("a"), GMM_OPTS(gmm_load_opts, .parts = parts, .nr_parts = 1),
		    &list));
	gmm_list_release(list);
	header_seeks = seeks;

	EXPECT_TRUE(loads(RIG, GMM_DEVICE, 0));
	EXPECT_EQ(1, (size_t)most_in_flight);
	EXPECT_GE(header_seeks + 1, (size_t)seeks);

	reset_counts();
	OK(gmm_load(GMM, scratch("a"), GMM_OPTS(gmm_load_opts, .parts = parts, .nr_parts = 3),
		    &list));
	EXPECT_GE(header_seeks + 1, (size_t)seeks);
	EXPECT_TRUE(holds_pattern(RIG, &list->tensors[2], 5));
	gmm_list_release(list);
}

/* Loads columns or rows of the matrix that the file has, and compares them with its pattern. */
static bool slice_loads(struct rig *rig, const int64_t shape[2], struct gmm_part part,
			enum gmm_place place, uint32_t flags)
{
	const size_t first[] = { part.dim ? 0 : part.start, part.dim ? part.start : 0 };
	struct gmm_checkpoint *checkpoint;
	struct gmm_tensor *slice;
	struct gmm_list *list;
	bool right = true;
	uint32_t *got;

	must(gmm_checkpoint_open(scratch("a"), &checkpoint));
	reset_counts();
	must(gmm_checkpoint_load(rig->gmm, checkpoint,
				 GMM_OPTS(gmm_load_opts, .place = place, .flags = flags,
					  .parts = &part, .nr_parts = 1),
				 &list));
	slice = list->tensors;
	got = calloc(gmm_tensor_count(slice), sizeof(*got));
	download(rig, slice, got);
	for (size_t i = 0; i < gmm_tensor_count(slice); i++)
		right &= got[i] == pattern_word(1, (first[0] + i / slice->shape[1]) * shape[1] +
							   first[1] + i % slice->shape[1]);
	free(got);
	gmm_list_release(list);
	gmm_checkpoint_close(checkpoint);
	return right;
}

static void save_matrix(struct rig *rig, const int64_t shape[2])
{
	struct gmm_tensor matrix = patterned(rig, shape[0] * shape[1] * 4, GMM_HOST, 1);

	must(gmm_tensor_init(&matrix, matrix.id, GMM_U32, 2, shape));
	must(gmm_save(rig->gmm, scratch("a"), LIST(NAMES("m"), matrix),
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC)));
}

TEST_F(reading, an_unverified_slice_reads_only_its_bytes)
{
	const int64_t shape[] = { 100, 8001 };
	const struct gmm_part rows = { "m", 1, 0, 7, 9 }, columns = { "m", 1, 1, 1000, 2001 };

	save_matrix(RIG, shape);
	EXPECT_TRUE(slice_loads(RIG, shape, rows, GMM_HOST, GMM_LOAD_NO_VERIFY));
	EXPECT_EQ(2 * 8001 * 4, (size_t)buffered_bytes);
	EXPECT_TRUE(slice_loads(RIG, shape, columns, GMM_DEVICE, GMM_LOAD_NO_VERIFY));
	EXPECT_EQ(100 * 1001 * 4, (size_t)buffered_bytes);

	/* Reading a short gap is cheaper than another call. */
	EXPECT_TRUE(slice_loads(RIG, shape, (struct gmm_part){ "m", 1, 1, 5, 7900 }, GMM_HOST,
				GMM_LOAD_NO_VERIFY));
	EXPECT_GT(20, (size_t)reads);
}

TEST_F_TIMEOUT(reading, slices_are_right_in_every_mode, 180)
{
	static const int64_t shapes[][2] = { { 3001, 301 }, { 150, 6001 }, { 5, 200003 } };
	static const uint32_t modes[] = { 0, GMM_LOAD_BUFFERED, GMM_LOAD_DIRECT };

	fs.has_io_uring = true;
	for (size_t s = 0; s < 3; s++) {
		save_matrix(RIG, shapes[s]);
		for (uint32_t i = 0; i < 48; i++) {
			const uint32_t dim = i & 1, flags = i & 2 ? GMM_LOAD_NO_VERIFY : 0;
			const int64_t size = shapes[s][dim];
			struct gmm_part part = { "m", 1, dim, size / 5, i & 4 ? size : size / 2 };

			fs.probe_error = i / 16 ? EAGAIN : 0;
			EXPECT_TRUE(slice_loads(RIG, shapes[s], part, i & 8 ? GMM_DEVICE : GMM_HOST,
						flags | modes[i / 16]));
		}
	}
}

TEST_F_TIMEOUT(reading, small_tensors_share_copies_to_a_gpu, 180)
{
	uint64_t before;
	struct gmm_list *list;

	if (!RIG->gpu || !on_double())
		SKIP(return, "only the CUDA double counts copies");
	save(RIG, 4096, 16384);
	before = double_stats().pinned_copies;
	OK(gmm_load(GMM, scratch("a"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &list));
	EXPECT_GE(before + 64, double_stats().pinned_copies);
	for (size_t i = 0; i < list->count; i += 13)
		EXPECT_TRUE(holds_pattern(RIG, &list->tensors[i], i));
	gmm_list_release(list);
}

TEST_F(reading, shared_copies_leave_the_bytes_between_tensors_alone)
{
	enum {
		TENSORS = 200,
		SIZE = 1004,
		STRIDE = SIZE + 8,
		BYTES = TENSORS * STRIDE
	};
	struct gmm_tensor all = patterned(RIG, BYTES, GMM_DEVICE, 999), tensors[TENSORS];
	static uint32_t got[BYTES / 4];
	const bool counts = RIG->gpu && on_double();
	struct gmm_checkpoint *checkpoint;
	uint64_t before;

	save(RIG, TENSORS, SIZE);
	for (size_t i = 0; i < TENSORS; i++)
		tensors[i] = words_at(all.id, (TENSORS - 1 - i) * STRIDE, SIZE);
	OK(gmm_checkpoint_open(scratch("a"), &checkpoint));
	before = counts ? double_stats().pinned_copies : 0;
	OK(gmm_checkpoint_load_into(GMM, checkpoint, &(struct gmm_list){ TENSORS, tensors, names },
				    NULL));
	if (counts)
		EXPECT_GE(before + 2, double_stats().pinned_copies);
	download(RIG, &all, got);
	for (size_t i = 0; i < TENSORS; i++) {
		size_t at = tensors[i].offset / 4, gap = at + SIZE / 4;

		EXPECT_TRUE(pattern_is(got + at, SIZE, i));
		EXPECT_EQ(pattern_word(999, gap), got[gap]);
		EXPECT_EQ(pattern_word(999, gap + 1), got[gap + 1]);
	}
	gmm_checkpoint_close(checkpoint);
}

/* The header takes three small reads, and the tail one. */
TEST_F(reading, a_slow_mount_gets_few_large_reads_at_depth)
{
	save(RIG, 4000, 8192);
	fs.probe_error = EAGAIN;
	fs.refuses_open = true;
	fs.has_io_uring = true;
	fs.delay_us = 200000;
	EXPECT_TRUE(loads(RIG, GMM_HOST, GMM_LOAD_DIRECT));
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
			GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE,
				 .flags = GMM_LOAD_NO_VERIFY | GMM_LOAD_DIRECT);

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
	OK(gmm_load(GMM, write_sparse(payload), GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_DIRECT),
		    &list));
	EXPECT_EQ(0, memcmp((char *)address(RIG, list->tensors[0].id) + payload - 4, "last", 4));
	/* An eighth is AddressSanitizer's. */
	EXPECT_GT(before + payload + payload / 8 + 80 * MIB, peak_rss());
	gmm_list_release(list);
}

TEST_HARNESS_MAIN
