// SPDX-License-Identifier: GPL-2.0
/* Loading and saving. tests/checkpoints compares both with the reference implementation. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "fixture.h"

RIG_FIXTURE(file, GMM_OPTS(gmm_opts, .threads = 3))

#define ENTRY(name, dtype, shape, offsets) \
	"\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"
#define ONE(dtype, shape, offsets) "{" ENTRY("t", dtype, shape, offsets) "}"

/* These stand in front of libc's, to make the library's I/O as awkward as POSIX allows. */
static _Atomic size_t most_per_call, calls;
static const char *_Atomic disturb;

static ssize_t awkward(long call, int fd, const struct iovec *iov, int count, off_t offset)
{
	struct iovec part = iov[0];

	if (disturb && offset > 4096)
		utimensat(AT_FDCWD, disturb, (struct timespec[]){ { 1 }, { 1 } }, 0);
	if (!most_per_call)
		return syscall(call, fd, iov, count, offset, 0);
	if (calls++ % 3 == 0) {
		errno = EINTR;
		return -1;
	}
	if (part.iov_len > most_per_call)
		part.iov_len = most_per_call;
	return syscall(call, fd, &part, 1, offset, 0);
}

ssize_t preadv(int fd, const struct iovec *iov, int count, off_t offset)
{
	return awkward(SYS_preadv, fd, iov, count, offset);
}

ssize_t pwritev(int fd, const struct iovec *iov, int count, off_t offset)
{
	return awkward(SYS_pwritev, fd, iov, count, offset);
}

/* Tensors that cross chunks, and hundreds inside one, from both places and back into each. */
static void round_trip(struct __test_metadata *_metadata, struct rig *rig)
{
	enum {
		COUNT = 600
	};
	static struct gmm_tensor tensors[COUNT];
	static char text[COUNT][8];
	const char *names[COUNT];
	struct gmm_list *list;

	for (int i = 0; i < COUNT; i++) {
		size_t bytes = i % 300 == 1 ? 9 * MIB + 4 * i : (size_t)i % 7 * 4;

		snprintf(text[i], sizeof(text[i]), "%03d", i);
		names[i] = text[i];
		tensors[i] = patterned(rig, bytes, i % 3 ? GMM_DEVICE : GMM_HOST, i);
	}
	OK(gmm_save(rig->gmm, scratch("a"), &(struct gmm_list){ COUNT, tensors, names }, NULL));

	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		OK(gmm_load(rig->gmm, scratch("a"), GMM_OPTS(gmm_load_opts, .place = place),
			    &list));
		ASSERT_EQ(COUNT, list->count);
		for (int i = 0; i < COUNT; i++) {
			struct gmm_tensor *tensor = gmm_list_find(list, names[i]);

			ASSERT_NE(NULL, tensor);
			ASSERT_EQ(gmm_tensor_count(&tensors[i]), gmm_tensor_count(tensor));
			ASSERT_EQ(place, query(rig, tensor->id).place);
			ASSERT_TRUE(holds_pattern(rig, tensor, i)) TH_LOG("tensor %d", i);
		}
		gmm_list_release(list);
	}
}

TEST_F(file, what_is_saved_loads)
{
	round_trip(_metadata, RIG);
}

TEST_F(file, short_and_interrupted_io_loses_nothing)
{
	most_per_call = 100001;
	round_trip(_metadata, RIG);
	EXPECT_LT(1000, (size_t)calls);
}

TEST_F(file, odd_but_valid_headers_load)
{
	static const struct {
		const char *header;
		size_t size, count;
	} cases[] = {
		{ "{}", 0, 0 },
		{ " \n{\"__metadata__\":null}\t\n", 0, 0 },
		{ ONE("F64", "[]", "[0,8]"), 8, 1 },
		{ ONE("F4", "[2,3]", "[0,3]"), 3, 1 },
		{ ONE("U8", "[0,4611686018427387904,4611686018427387904]", "[0,0]"), 0, 1 },
		{ "{" ENTRY("", "F32", "[1]", "[1,5]") "," ENTRY(
			  "e", "I8", "[0]", "[1,1]") "," ENTRY("b", "U8", "[1]", "[0,1]") "}",
		  5, 3 },
	};
	struct gmm_list *list;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		OK(gmm_load(GMM, write_safetensors(cases[i].header, cases[i].size), NULL, &list));
		EXPECT_EQ(cases[i].count, list->count);
		gmm_list_release(list);
	}

	OK(gmm_load(GMM, write_safetensors(ONE("U8", "[2,3,1,1,1,1,1,1,1,5]", "[0,30]"), 30), NULL,
		    &list));
	EXPECT_EQ(GMM_MAX_DIMS, list->tensors[0].ndim);
	EXPECT_EQ(6, list->tensors[0].shape[0]);
	EXPECT_EQ(29, ((char *)address(RIG, list->tensors[0].id))[29]);
	gmm_list_release(list);
}

TEST_F(file, damaged_headers_name_their_fault)
{
	static const struct {
		const char *header;
		size_t size;
		const char *message;
	} cases[] = {
		{ ONE("U8", "[4]", "[0,4]"), 3, "truncated: it has 64 of its 65 bytes" },
		{ ONE("U8", "[4]", "[0,4]"), 5, "appended" },
		{ ONE("U8", "[4]", "[1,5]"), 5, "gap" },
		{ ONE("U8", "[4]", "[0,5]"), 5, "need 4 bytes" },
		{ ONE("U8", "[4]", "[4,0]"), 4, "data_offsets" },
		{ ONE("U8", "[4]", "[-4,0]"), 4, "data_offsets" },
		{ ONE("U8", "[4]", "[0,4,4]"), 4, "data_offsets" },
		{ ONE("U8", "[4.0]", "[0,4]"), 4, "shape" },
		{ ONE("U8", "[-2,-2]", "[0,4]"), 4, "sizes from 0" },
		{ ONE("U8", "4", "[0,4]"), 4, "shape" },
		{ ONE("U8", "[1099511627776,1099511627776,0]", "[0,0]"), 0, "overflows" },
		{ ONE("F4", "[7]", "[0,4]"), 4, "whole bytes" },
		{ ONE("f32", "[1]", "[0,4]"), 4, "tensor \"t\": its dtype \"f32\" is unknown" },
		{ ONE("U8\\u0000", "[1]", "[0,1]"), 1, "no dtype" },
		{ "{" ENTRY("a", "U8", "[2]", "[0,2]") "," ENTRY("b", "U8", "[2]", "[1,3]") "}", 3,
		  "\"a\" and \"b\" overlap" },
		{ "{\"t\":1}", 0, "no dtype" },
		{ "{\"__metadata__\":{\"k\":1}}", 0, "\"k\" is not a string" },
		{ "{\"__metadata__\":[]}", 0, "not a JSON object" },
		{ "[]", 0, "not a JSON object" },
		{ "{,}", 0, "JSON" },
	};
	struct gmm_list *list;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		FAILS(EBADMSG, cases[i].message,
		      gmm_load(GMM, write_safetensors(cases[i].header, cases[i].size), NULL,
			       &list));
		EXPECT_MESSAGE("made.safetensors: ");
	}
	FAILS(EOPNOTSUPP, "newer libgmm",
	      gmm_load(GMM, write_safetensors("{\"__metadata__\":{\"gmm.format\":\"2\"}}", 0), NULL,
		       &list));
}

TEST_F(file, every_truncation_is_called_one)
{
	struct gmm_list *list;
	size_t size;
	char *bytes;

	/* The length's first byte is '<', as an HTML page's is. */
	bytes = read_file(write_safetensors(ONE("U8", "[4]", "[0,4]") "       ", 4), &size);
	EXPECT_EQ('<', bytes[0]);
	while (--size) {
		write_file(scratch("cut"), bytes, size);
		FAILS(EBADMSG, "truncated", gmm_load(GMM, scratch("cut"), NULL, &list));
	}
	free(bytes);
}

TEST_F(file, a_file_that_changes_under_a_read_is_an_error)
{
	struct gmm_tensor tensor = words(RIG, 5 * MIB, GMM_HOST);
	struct gmm_checkpoint *checkpoint;
	const char *path = scratch("a");
	struct gmm_list *list;
	char buf[8];

	OK(gmm_save(GMM, path, LIST(NAMES("t"), tensor), NULL));
	disturb = path;
	FAILS(EBADMSG, "written to", gmm_load(GMM, path, NULL, &list));
	disturb = NULL;

	OK(gmm_checkpoint_open(path, &checkpoint));
	FAILS(EINVAL, "overrun", gmm_checkpoint_read(checkpoint, 0, 5 * MIB - 4, buf, 8, 0));
	ASSERT_EQ(0, truncate(path, MIB));
	FAILS(EBADMSG, "shrank", gmm_checkpoint_read(checkpoint, 0, 2 * MIB, buf, 8, 0));
	gmm_checkpoint_close(checkpoint);
}

TEST_F(file, a_path_that_ends_in_a_slash_is_made_a_folder)
{
	struct gmm_tensor tensor = words(RIG, 16, GMM_HOST);

	OK(gmm_save(GMM, scratch("new/"), LIST(NAMES("t"), tensor), NULL));
	EXPECT_EQ(0, unlink(scratch("new/model.safetensors")));
	EXPECT_EQ(0, rmdir(scratch("new")));
}

TEST_F(file, offsets_pass_4_gib)
{
	const char *header = "{" ENTRY("big", "U8", "[4294967312]", "[0,4294967312]") "," ENTRY(
		"tail", "U8", "[4]", "[4294967312,4294967316]") "}";
	const char *path = write_safetensors(header, 0);
	struct gmm_checkpoint *checkpoint;
	int fd = open(path, O_WRONLY);
	char buf[4];
	size_t index;

	ASSERT_EQ(4, pwrite(fd, "tail", 4, 8 + strlen(header) + 4294967312));
	close(fd);
	OK(gmm_checkpoint_open(path, &checkpoint));
	OK(gmm_checkpoint_find(checkpoint, "tail", &index));
	OK(gmm_checkpoint_read(checkpoint, index, 0, buf, 4, 0));
	EXPECT_EQ(0, memcmp(buf, "tail", 4));
	gmm_checkpoint_close(checkpoint);
}

TEST_HARNESS_MAIN
