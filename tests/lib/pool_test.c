// SPDX-License-Identifier: GPL-2.0
#include <stdio.h>

#include "../kmod/util.h"
#include "fixture.h"

int __asan_address_is_poisoned(const volatile void *addr) __attribute__((weak));

RIG_FIXTURE(pool, NULL)

#define for_each_place(place) for (uint32_t place = GMM_HOST; (place) <= GMM_DEVICE; (place)++)

static int try_alloc(struct rig *rig, size_t bytes, enum gmm_place place, gmm_id *id)
{
	return gmm_alloc(rig->gmm, bytes, GMM_OPTS(gmm_alloc_opts, .place = place), id);
}

TEST_F(pool, blocks_split_and_merge)
{
	for_each_place(place) {
		gmm_id whole = words(RIG, 24 * MIB, place).id, parts[3];
		char *start = address(RIG, whole);

		OK(gmm_free(GMM, whole));
		for (size_t i = 0; i < 3; i++) {
			parts[i] = words(RIG, 8 * MIB, place).id;
			EXPECT_EQ(start + i * 8 * MIB, address(RIG, parts[i]));
		}
		OK(gmm_free(GMM, parts[0]));
		OK(gmm_free(GMM, parts[2]));
		EXPECT_EQ(8 * MIB, pool_info(RIG, place).largest_free);
		OK(gmm_free(GMM, parts[1]));
		EXPECT_EQ(start, address(RIG, words(RIG, 24 * MIB, place).id));
		EXPECT_EQ(24 * MIB, pool_info(RIG, place).peak_reserved);
	}
}

/* A size that repeats is stashed, which must show neither as use nor as growth. */
TEST_F(pool, statistics_are_exact)
{
	for_each_place(place) {
		struct gmm_pool_info info;

		for (int round = 0; round < 4; round++)
			OK(gmm_free(GMM, words(RIG, 8 * MIB, place).id));
		words(RIG, 4 * MIB + 4, place);
		info = pool_info(RIG, place);
		EXPECT_EQ(4 * MIB + 256, info.used);
		EXPECT_EQ(8 * MIB, info.peak_used);
		EXPECT_EQ(8 * MIB, info.reserved);
		EXPECT_EQ(4 * MIB - 256, info.largest_free);
		EXPECT_EQ(0, info.pending);
		EXPECT_EQ(place == GMM_HOST && RIG->gpu ? 8 * MIB : 0, info.pinned);
	}
	FAILS(EINVAL, "invalid place", gmm_pool_trim(GMM, 2, 0));
}

TEST_F(pool, small_and_large_sizes_in_turn_reserve_memory_once)
{
	for_each_place(place) {
		for (int round = 0; round < 3; round++) {
			OK(gmm_free(GMM, words(RIG, 2 * MIB, place).id));
			OK(gmm_free(GMM, words(RIG, 8 * MIB, place).id));
			EXPECT_LE(10 * MIB, pool_info(RIG, place).reserved);
		}
		EXPECT_EQ(pool_info(RIG, place).reserved, pool_info(RIG, place).peak_reserved);
	}
}

TEST_F(pool, trimming_releases_only_free_memory)
{
	struct gmm_tensor parts[4];

	for (size_t i = 0; i < 4; i++)
		parts[i] = patterned(RIG, 8 * MIB, GMM_DEVICE, i);
	OK(gmm_free(GMM, parts[0].id));
	OK(gmm_free(GMM, parts[2].id));

	OK(gmm_pool_trim(GMM, GMM_DEVICE, 24 * MIB));
	EXPECT_EQ(24 * MIB, pool_info(RIG, GMM_DEVICE).reserved);
	OK(gmm_pool_trim(GMM, GMM_DEVICE, 0));
	EXPECT_EQ(16 * MIB, pool_info(RIG, GMM_DEVICE).reserved);
	EXPECT_GE(16 * MIB, double_stats().device_bytes);

	parts[0] = patterned(RIG, 8 * MIB, GMM_DEVICE, 0);
	parts[2] = patterned(RIG, 12 * MIB, GMM_DEVICE, 2);
	for (size_t i = 0; i < 4; i++) {
		EXPECT_TRUE(holds_pattern(RIG, &parts[i], i));
		OK(gmm_free(GMM, parts[i].id));
	}
	for_each_place(place) {
		OK(gmm_pool_trim(GMM, place, 0));
		EXPECT_EQ(0, pool_info(RIG, place).reserved);
	}
	EXPECT_EQ(0, double_stats().registrations + double_stats().reservations);
}

TEST_F(pool, at_the_limit_it_trims_and_then_fails_with_the_sizes)
{
	for_each_place(place) {
		gmm_id big, small = words(RIG, 2 * MIB, place).id, id;

		OK(gmm_pool_set_limit(GMM, place, 16 * MIB));
		OK(gmm_free(GMM, small));
		OK(try_alloc(RIG, 16 * MIB, place, &big));

		FAILS(ENOMEM, "cannot allocate 1000 bytes", try_alloc(RIG, 1000, place, &id));
		EXPECT_MESSAGE("16777216 bytes in use, 16777216 reserved and a limit of 16777216");
		EXPECT_EQ(16 * MIB, pool_info(RIG, place).peak_reserved);

		/* All that is free is now among the large blocks. */
		OK(gmm_free(GMM, big));
		OK(try_alloc(RIG, 15 * MIB, place, &big));
		OK(try_alloc(RIG, 1000, place, &id));
		OK(gmm_pool_set_limit(GMM, place, 0));
		OK(try_alloc(RIG, 16 * MIB, place, &id));
	}
}

TEST_F(pool, a_lower_limit_trims_but_frees_no_live_storage)
{
	struct gmm_tensor kept = patterned(RIG, 8 * MIB, GMM_DEVICE, 1);

	OK(gmm_free(GMM, words(RIG, 8 * MIB, GMM_DEVICE).id));
	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, 1));
	EXPECT_EQ(8 * MIB, pool_info(RIG, GMM_DEVICE).reserved);
	EXPECT_TRUE(holds_pattern(RIG, &kept, 1));
}

TEST_F(pool, at_the_limit_it_waits_for_queued_work)
{
	uint32_t *wrong = verdict(RIG);
	struct gmm_tensor first;

	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, pool_info(RIG, GMM_DEVICE).reserved + 8 * MIB));
	gate_close(RIG, 100);
	first = filled_on(RIG, STREAM, 8 * MIB, 1);
	OK(queue_expect(RIG, STREAM, first, 1, wrong));
	OK(gmm_free(GMM, first.id));

	filled_on(RIG, new_stream(RIG), 8 * MIB, 2);
	OK(gmm_flush(GMM));
	EXPECT_FALSE(went_wrong(RIG, wrong));
}

static bool has_vm_flag(const void *addr, const char *flag)
{
	FILE *file = fopen("/proc/self/smaps", "re");
	bool inside = false, found = false;
	char line[512], *dash;

	MUST(file);
	while (fgets(line, sizeof(line), file)) {
		uintptr_t start = strtoul(line, &dash, 16);

		if (*dash == '-')
			inside = start <= (uintptr_t)addr &&
				 (uintptr_t)addr < strtoul(dash + 1, NULL, 16);
		else if (inside && !strncmp(line, "VmFlags:", 8))
			found = strstr(line, flag);
	}
	fclose(file);
	return found;
}

TEST_F(pool, host_memory_asks_for_huge_pages)
{
	void *addr = address(RIG, words(RIG, 4 * MIB, GMM_HOST).id);

	if (access("/sys/kernel/mm/transparent_hugepage", F_OK))
		SKIP(return, "the kernel has no transparent huge pages");
	EXPECT_EQ(0, (uintptr_t)addr % HUGE_PAGE);
	EXPECT_TRUE(has_vm_flag(addr, " hg"));
}

TEST_F(pool, host_memory_can_be_kept_from_children)
{
	void *inherited = address(RIG, words(RIG, 64, GMM_HOST).id), *kept;
	struct rig private;
	pid_t child;

	rig_open(&private, GMM_OPTS(gmm_opts, .flags = GMM_OPEN_DONTFORK));
	kept = address(&private, words(&private, 64, GMM_HOST).id);
	child = fork();
	if (!child)
		_exit(!is_readable(inherited) || is_readable(kept));
	EXPECT_EQ(0, wait_for(child));
	EXPECT_TRUE(is_readable(kept));
	rig_close(&private);
}

TEST_F(pool, the_address_sanitizer_knows_what_is_free)
{
	if (!__asan_address_is_poisoned)
		SKIP(return, "this is not a build with AddressSanitizer");

	/* Later rounds go through the thread cache. */
	for (int round = 0; round < 4; round++) {
		gmm_id id = words(RIG, 1000, GMM_HOST).id;
		char *addr = address(RIG, id);

		EXPECT_FALSE(__asan_address_is_poisoned(addr) ||
			     __asan_address_is_poisoned(addr + 999));
		EXPECT_TRUE(__asan_address_is_poisoned(addr + 1000));
		EXPECT_TRUE(__asan_address_is_poisoned(addr + MIB));
		OK(gmm_free(GMM, id));
		EXPECT_TRUE(__asan_address_is_poisoned(addr));
	}
}

TEST(without_a_cache_overruns_and_late_accesses_fault)
{
	struct gmm_tensor x, device;
	struct rig rig;
	char *addr;

	setenv("GMM_DEBUG", "nocache", 1);
	rig_open(&rig, NULL);
	x = patterned(&rig, PAGE + 256, GMM_HOST, 1);
	addr = address(&rig, x.id);
	EXPECT_TRUE(is_readable(addr + PAGE + 255));
	EXPECT_FALSE(is_readable(addr + PAGE + 256));
	EXPECT_FALSE(is_readable(addr + 255 - PAGE));

	device = words(&rig, PAGE + 256, GMM_DEVICE);
	gate_close(&rig, 50);
	OK(gmm_copy(rig.stream, &device, &x));
	OK(gmm_free(rig.gmm, x.id));
	EXPECT_TRUE(holds_pattern(&rig, &device, 1));
	for (int i = 0; i < 10; i++)
		words(&rig, PAGE + 256, GMM_HOST);
	EXPECT_FALSE(is_readable(addr));

	OK(gmm_free(rig.gmm, device.id));
	EXPECT_EQ(0, pool_info(&rig, GMM_DEVICE).reserved);
	rig_close(&rig);
	EXPECT_FALSE(leaked());
}

TEST(an_unknown_debug_word_is_refused)
{
	struct gmm *gmm;

	setenv("GMM_DEBUG", "nocache, nocach", 1);
	FAILS(EINVAL, "unknown option \"nocach\"", gmm_open(NULL, &gmm));
}

TEST_HARNESS_MAIN
