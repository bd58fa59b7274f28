// SPDX-License-Identifier: GPL-2.0
/* How much more than it hands out a pool reserves. Gigabytes are reserved, but hardly touched. */
#include <sys/prctl.h>

#include "../../tools/bench/mix.h"
#include "fixture.h"

#define NO_MODULE GMM_OPTS(gmm_opts, .flags = GMM_OPEN_NO_MODULE)

RIG_FIXTURE(waste, NO_MODULE)

/* The default limit, which is there for memory that is touched. */
static void lift_limit(struct rig *rig)
{
	if (!rig->gpu)
		must(gmm_pool_set_limit(rig->gmm, GMM_DEVICE, UINT64_MAX));
}

TEST_F(waste, pinned_memory_is_not_rounded_to_a_power_of_two)
{
	for (size_t count = 1; count <= 3; count++) {
		words(RIG, 129 * MIB + MIB / 2, GMM_HOST);
		EXPECT_EQ(count * 130 * MIB, pool_info(RIG, GMM_HOST).reserved);
		EXPECT_EQ(RIG->gpu ? count * 130 * MIB : 0, pool_info(RIG, GMM_HOST).pinned);
		EXPECT_GE(count * 130 * MIB, double_stats().registered_bytes);
	}
}

TEST_F(waste, a_large_pool_grows_no_more_generously)
{
	uint64_t before;

	lift_limit(RIG);
	words(RIG, 2048 * MIB, GMM_DEVICE);
	before = pool_info(RIG, GMM_DEVICE).reserved;
	words(RIG, 129 * MIB + MIB / 2, GMM_DEVICE);
	EXPECT_EQ(130 * MIB, pool_info(RIG, GMM_DEVICE).reserved - before);
}

TEST_F(waste, many_of_one_awkward_size_fit_snugly)
{
	struct gmm_pool_info info;

	lift_limit(RIG);
	for (int i = 0; i < 50; i++)
		words(RIG, 65 * MIB, GMM_DEVICE);
	info = pool_info(RIG, GMM_DEVICE);
	EXPECT_GE(info.used + info.used / 20, info.reserved);
}

static void run_mixes(struct __test_metadata *_metadata, struct rig *rig, int runs, bool on_stream,
		      double most)
{
	for (int run = 1; run <= runs; run++) {
		double ratio;

		rig_close(rig);
		rig_open(rig, NO_MODULE);
		lift_limit(rig);
		if (pool_info(rig, GMM_DEVICE).limit < 12 * 1024 * MIB)
			SKIP(return, "the device has less than 12 GiB");
		OK(mix_run(rig->gmm, on_stream ? rig->stream : NULL, run, &ratio));
		EXPECT_TRUE(ratio >= 1 && ratio <= most) TH_LOG("run %d: %.3f", run, ratio);
	}
}

TEST_F_TIMEOUT(waste, a_random_mix_reserves_at_most_a_fifth_more, 300)
{
	run_mixes(_metadata, RIG, MIX_RUNS, false, 1.2);
}

/* Up to a tenth as much as is live has been freed, but is still waiting for its work. */
TEST_F_TIMEOUT(waste, in_stream_order_it_is_a_tenth_more_again, 300)
{
	/* Or each word that is written would take a huge page. */
	prctl(PR_SET_THP_DISABLE, 1L, 0L, 0L, 0L);
	run_mixes(_metadata, RIG, 3, true, 1.3);
}

TEST_HARNESS_MAIN
