// SPDX-License-Identifier: GPL-2.0
/* Pinned memory: where it comes from, and what it must not duplicate. */
#include <fcntl.h>
#include <stdio.h>

#include "driver.h"
#include "fixture.h"

NEEDS_DRIVER

#define SIZE (32 * MIB)

FIXTURE(pinning)
{
	struct rig rig;
};

FIXTURE_VARIANT(pinning)
{
	const char *setting;
};

FIXTURE_VARIANT_ADD(pinning, registered){ "" };
FIXTURE_VARIANT_ADD(pinning, allocated){ "no_register" };

FIXTURE_SETUP(pinning)
{
	double_setting(variant->setting);
	rig_open(RIG, ON_CUDA);
}

FIXTURE_TEARDOWN(pinning)
{
	EXPECT_TRUE(rig_finish(RIG));
}

/* A line of /proc/self/status, in bytes. */
static size_t status_bytes(const char *name)
{
	FILE *file = fopen("/proc/self/status", "re");
	size_t kib = 0;
	char line[256];

	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, name, strlen(name)))
			kib = strtoull(line + strlen(name), NULL, 10);
	fclose(file);
	return kib << 10;
}

/* The anonymous memory that a forked child gets. */
static size_t inherited(void)
{
	size_t *childs = mmap(NULL, sizeof(*childs), PROT_READ | PROT_WRITE,
			      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	size_t bytes;

	if (!fork()) {
		*childs = status_bytes("RssAnon:");
		_exit(0);
	}
	wait(NULL);
	bytes = *childs;
	munmap(childs, sizeof(*childs));
	return bytes;
}

TEST_F(pinning, loads_saves_and_staged_copies_work_and_the_host_pool_is_pinned)
{
	struct gmm_tensor device = patterned(RIG, SIZE, GMM_DEVICE, 1);
	struct gmm_tensor pageable = adopted(RIG, map(NULL, SIZE), SIZE, 0);
	struct gmm_list *loaded;

	OK(gmm_save(GMM, scratch("f"), LIST(NAMES("x"), device), NULL));
	OK(gmm_load(GMM, scratch("f"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &loaded));
	OK(gmm_copy(STREAM, &pageable, &loaded->tensors[0]));
	EXPECT_TRUE(holds_pattern(RIG, &pageable, 1));
	words(RIG, SIZE, GMM_HOST);
	EXPECT_EQ(pool_info(RIG, GMM_HOST).reserved, pool_info(RIG, GMM_HOST).pinned);
	EXPECT_EQ(0, double_stats().pageable_copies);
}

TEST_F(pinning, a_child_gets_no_snapshot)
{
	struct gmm_tensor device = filled_on(RIG, STREAM, SIZE, 1);
	struct gmm_saving *saving;
	size_t before;

	if (*variant->setting)
		SKIP(return, "the driver's memory is not anonymous");
	OK(gmm_stream_sync(STREAM));
	before = inherited();
	OK(gmm_save_async(STREAM, scratch("f"), LIST(NAMES("x"), device), NULL, &saving));
	EXPECT_LT(inherited(), before + SIZE / 2);
	OK(gmm_saving_wait(saving));
	EXPECT_LT(inherited(), before + SIZE / 2);
}

TEST_F(pinning, a_child_gets_storage_that_was_allocated_after_a_snapshot)
{
	struct gmm_tensor device = filled_on(RIG, STREAM, SIZE, 1);
	struct gmm_saving *saving;
	void *host;
	int status;

	if (*variant->setting)
		SKIP(return, "the driver decides whether a child gets its memory");
	OK(gmm_save_async(STREAM, scratch("f"), LIST(NAMES("x"), device), NULL, &saving));
	OK(gmm_saving_wait(saving));
	host = address(RIG, words(RIG, SIZE, GMM_HOST).id);
	pattern_set(host, SIZE, 2);
	if (!fork())
		_exit(!pattern_is(host, SIZE, 2));
	wait(&status);
	EXPECT_EQ(0, status);
}

TEST_F(pinning, a_read_only_adoption_does_not_copy_a_privately_mapped_file)
{
	struct gmm_tensor device = words(RIG, SIZE, GMM_DEVICE), file;
	char *bytes = map(NULL, SIZE);
	size_t before;
	int fd;

	pattern_set(bytes, SIZE, 1);
	write_file(scratch("f"), bytes, SIZE);
	fd = open(scratch("f"), O_RDONLY | O_CLOEXEC);
	/* Behind a page of another mapping, which must not hide it. */
	ASSERT_NE(MAP_FAILED, mmap(bytes + 4096, SIZE - 4096, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_FIXED, fd, 4096));
	close(fd);

	before = status_bytes("RssAnon:");
	file = adopted(RIG, bytes, SIZE, GMM_ADOPT_READONLY);
	EXPECT_LT(status_bytes("RssAnon:"), before + SIZE / 2);
	OK(gmm_copy(STREAM, &device, &file));
	OK(gmm_stream_sync(STREAM));
	EXPECT_LT(double_stats().registered_bytes, SIZE);
	EXPECT_TRUE(holds_pattern(RIG, &device, 1));
}

TEST_F(pinning, a_read_only_adoption_of_anonymous_memory_is_registered)
{
	if (!on_double() || *variant->setting)
		SKIP(return, "it takes the double's count of registrations");
	adopted(RIG, map(NULL, SIZE), SIZE, GMM_ADOPT_READONLY);
	EXPECT_EQ(SIZE, double_stats().registered_bytes);
}

TEST_HARNESS_MAIN
