// SPDX-License-Identifier: GPL-2.0
#include <errno.h>

#include "harness.h"
#include "stress.h"

static struct client client;
static uint32_t track_flags;

static void raw_open(void)
{
	client = client_open();
}

static int raw_track(void *addr, size_t length, uint64_t *ticket)
{
	struct gmm_ioc_track cmd;
	int ret = client_track(&client, addr, length, track_flags, &cmd);

	*ticket = cmd.handle;
	return ret;
}

static int raw_check(uint64_t ticket)
{
	int verdict = client_check(&client, &ticket);

	return verdict > GMM_VERDICT_SAME ? -ESTALE : verdict;
}

static void raw_untrack(uint64_t ticket)
{
	uint64_t word = client_word(&client, ticket);

	/* A renewal has replaced the handle by the one in the slot. */
	if (client_untrack(&client, ticket))
		MUST(!client_untrack(&client, word - GMM_SLOT_STATE(word)));
}

/* Detects only unmapping, like a cache that hooks munmap(). */
static int unmap_only_check(uint64_t ticket)
{
	return client_state(&client, ticket) == GMM_SLOT_STALE ? -ESTALE : 0;
}

static void expect_sound(struct __test_metadata *_metadata, double duration)
{
	static const struct tracker raw = { raw_open, raw_track, raw_check, raw_untrack };
	long pins = in_guest() ? system_pins() : 0;
	struct stress_result result = stress_run(&raw, duration);

	TH_LOG("%lu passes, %lu changes caught, %lu missed, %lu kills", result.passes,
	       result.caught, result.missed, result.kills);
	EXPECT_EQ(0, result.missed);
	EXPECT_EQ(0, result.crashes);
	EXPECT_GT(result.passes, 0);
	EXPECT_GT(result.caught, 0);
	EXPECT_TRUE(!in_guest() || EVENTUALLY(system_pins() == pins));
}

SLOW_TEST(no_pinned_check_passes_after_a_change)
{
	expect_sound(_metadata, 10);
}

SLOW_TEST(no_watched_check_passes_after_a_change)
{
	track_flags = GMM_TRACK_WATCH;
	expect_sound(_metadata, 3);
}

SLOW_TEST(an_unmap_only_tracker_misses_changes)
{
	static const struct tracker unmap_only = { raw_open, raw_track, unmap_only_check,
						   raw_untrack };
	unsigned long missed = 0;

	EXPECT_TRUE(EVENTUALLY(missed += stress_run(&unmap_only, 0.2).missed));
}

TEST_HARNESS_MAIN
