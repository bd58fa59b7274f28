// SPDX-License-Identifier: GPL-2.0
/* How changes are announced: the epoch, the ring, poll() and the tracepoints. */
#include <fcntl.h>
#include <poll.h>

#include "harness.h"

#define TRACING "/sys/kernel/tracing/"

static bool is_readable(const struct client *c, int timeout_ms)
{
	struct pollfd event = { c->fd, POLLIN };

	return poll(&event, 1, timeout_ms) == 1 && event.revents == POLLIN;
}

TEST(the_epoch_counts_turns_to_suspect_and_stale)
{
	struct client c = client_open();
	char *memory = map_shared(NULL, PAGE, make_memfd(PAGE));
	uint64_t handle = client_pin(&c, memory, PAGE);

	EXPECT_EQ(0, client_epoch(&c));
	ASSERT_EQ(0, madvise(memory, PAGE, MADV_DONTNEED));
	ASSERT_EQ(0, madvise(memory, PAGE, MADV_DONTNEED));
	EXPECT_EQ(1, client_epoch(&c));
	EXPECT_EQ(GMM_VERDICT_SAME, client_revalidate(&c, &handle));
	EXPECT_EQ(handle, client_word(&c, handle));
	ASSERT_EQ(0, munmap(memory, PAGE));
	EXPECT_EQ(0, client_untrack(&c, handle));
	EXPECT_EQ(2, client_epoch(&c));
}

TEST(the_ring_names_the_latest_changes)
{
	struct client c = client_open();
	size_t entries = c.info.ring_entries, count = entries + 10;
	char *memory = mmap(NULL, count * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (size_t i = 0; i < count; i++)
		ASSERT_EQ(i, GMM_SLOT_INDEX(client_watch(&c, memory + i * PAGE, 1)));
	for (size_t i = count; i--;)
		ASSERT_EQ(0, madvise(memory + i * PAGE, PAGE, MADV_DONTNEED));

	ASSERT_EQ(count, client_epoch(&c));
	for (size_t n = count - entries; n < count; n++)
		ASSERT_EQ(count - 1 - n, client_ring(&c, n));
}

TEST(poll_is_ready_until_the_epoch_is_read)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	uint64_t epoch = 1;

	client_pin(&c, memory, PAGE);
	EXPECT_FALSE(is_readable(&c, 0));
	EXPECT_EQ(sizeof(epoch), read(c.fd, &epoch, sizeof(epoch)));
	EXPECT_EQ(0, epoch);

	ASSERT_EQ(0, munmap(memory, PAGE));
	EXPECT_EQ(-1, read(c.fd, &epoch, sizeof(epoch) - 1));
	EXPECT_TRUE(is_readable(&c, 0));
	EXPECT_EQ(sizeof(epoch), read(c.fd, &epoch, sizeof(epoch)));
	EXPECT_EQ(1, epoch);
	EXPECT_FALSE(is_readable(&c, 0));
}

TEST(another_process_wakes_a_poller)
{
	struct client c = client_open();
	int fd = make_memfd(PAGE);
	double start = seconds();
	pid_t child;

	client_pin(&c, map_shared(NULL, PAGE, fd), PAGE);
	child = fork();
	if (!child)
		_exit(usleep(200000) || ftruncate(fd, 0));
	EXPECT_TRUE(is_readable(&c, 20000));
	/* poll() looks once more when its time is up, so that would pass without a wake-up. */
	EXPECT_TRUE(seconds() - start < 20);
	EXPECT_EQ(0, wait_for(child));
}

TEST(tracepoints_cover_a_ranges_lifetime)
{
	static const char *const expected_events[] = {
		"gmm_track:", "event=clear", "cause=replace", "verdict=replaced", "gmm_untrack:",
	};
	char *memory = map_private(NULL, PAGE);
	struct client c = client_open();
	char text[4096] = "";
	const char *at = text;
	uint64_t handle;

	NEED_GUEST();
	ASSERT_TRUE(write_text(TRACING "events/gmm/enable", "1"));
	handle = client_pin(&c, memory, PAGE);
	EXPECT_EQ(0, madvise(memory, PAGE, MADV_DONTNEED));
	client_revalidate(&c, &handle);
	client_untrack(&c, handle);
	ASSERT_TRUE(write_text(TRACING "events/gmm/enable", "0"));

	ASSERT_GT(read(open(TRACING "trace_pipe", O_RDONLY), text, sizeof(text) - 1), 0);
	for (size_t i = 0; at && i < ARRAY_SIZE(expected_events); i++)
		at = strstr(at, expected_events[i]);
	if (!at)
		TH_LOG("%s", text);
	EXPECT_NE(NULL, at);
}

TEST_HARNESS_MAIN
