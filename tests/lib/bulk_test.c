// SPDX-License-Identifier: GPL-2.0
/* Saves of gigabytes. Nearly all is zeroes, which take neither memory nor disk. */
#include <sys/resource.h>

#include "fixture.h"
#include "saved.h"

SAVE_FIXTURE(bulk, GMM_OPTS(gmm_opts, .device = "host", .threads = 4))

#define SIZE ((1LL << 32) + 16)
#define QUICK SAVE_OPTS(.flags = GMM_SAVE_NO_SYNC)

/* Around where a write stops short and where 32 bits wrap. */
static const int64_t marks[] = { 0, 0x7ffff000, 1LL << 31, (1LL << 32) - 8, SIZE - 8 };

static char *marked(void)
{
	char *bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	must(bytes == MAP_FAILED);
	for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
		memcpy(bytes + marks[i], &(int64_t){ ~marks[i] }, sizeof(int64_t));
	/* That only makes reading the rest faster. */
	madvise(bytes, SIZE, MADV_HUGEPAGE);
	disk.sparse = true;
	disk.lacks = NO_FALLOCATE;
	return bytes;
}

static long peak_mib(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_maxrss / 1024;
}

/* Every read is verified, so the checksums lie where they should too. */
static void check_file(struct __test_metadata *_metadata, const char *path)
{
	struct gmm_checkpoint *checkpoint;
	int64_t word;

	OK(gmm_checkpoint_open(path, &checkpoint));
	for (size_t i = 0; i < ARRAY_SIZE(marks); i++) {
		OK(gmm_checkpoint_read(checkpoint, 0, marks[i], &word, sizeof(word), 0));
		EXPECT_EQ(~marks[i], word);
	}
	OK(gmm_checkpoint_read(checkpoint, 1, 0, &word, sizeof(word), 0));
	EXPECT_EQ(~0LL, word);
	gmm_checkpoint_close(checkpoint);
}

TEST_F_TIMEOUT(bulk, a_tensor_over_4_gib_is_saved_in_bounded_memory, 120)
{
	gmm_id id = adopted(RIG, marked(), SIZE, 0).id;
	long before = peak_mib();

	OK(gmm_save(GMM, scratch("a"),
		    LIST(NAMES("big", "tail"), { id, 0, GMM_U8, 1, { SIZE }, { 1 } },
			 { id, 0, GMM_U8, 1, { 8 }, { 1 } }),
		    QUICK));
	EXPECT_GT(16, peak_mib() - before);
	check_file(_metadata, scratch("a"));
}

TEST_F_TIMEOUT(bulk, so_it_is_by_a_writer, 120)
{
	const struct gmm_writer_entry entries[] = { { "big", GMM_U8, 1, &(int64_t){ SIZE } },
						    { "tail", GMM_U8, 1, &(int64_t){ 8 } } };
	char *bytes = marked();
	long before = peak_mib();
	struct gmm_writer *writer;

	OK(gmm_writer_create(GMM, scratch("a"), entries, 2, QUICK, &writer));
	OK(gmm_writer_write(writer, 1, bytes, 8));
	OK(gmm_writer_write(writer, 0, bytes, 3));
	OK(gmm_writer_write(writer, 0, bytes + 3, SIZE - 3));
	OK(gmm_writer_commit(writer));
	EXPECT_GT(16, peak_mib() - before);
	check_file(_metadata, scratch("a"));
}

/* Its second row overlaps the first, and ends where the memory does. */
TEST_F_TIMEOUT(bulk, so_is_one_with_strides, 120)
{
	const int64_t row = (1LL << 31) + MIB;
	const struct gmm_tensor rows = {
		adopted(RIG, marked(), SIZE, 0).id, 0, GMM_U8, 2, { 2, row }, { SIZE - row, 1 }
	};
	struct gmm_checkpoint *checkpoint;
	long before = peak_mib();
	int64_t word;

	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("rows"), rows), QUICK));
	EXPECT_GT(16, peak_mib() - before);
	OK(gmm_checkpoint_open(scratch("a"), &checkpoint));
	OK(gmm_checkpoint_read(checkpoint, 0, 2 * row - 8, &word, sizeof(word), 0));
	EXPECT_EQ(~(SIZE - 8), word);
	gmm_checkpoint_close(checkpoint);
}

TEST_HARNESS_MAIN
