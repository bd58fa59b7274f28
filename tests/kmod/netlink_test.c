// SPDX-License-Identifier: GPL-2.0
/* What netlink clients receive, and what is hidden from them. */
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

#include <netlink/errno.h>

#include "harness.h"
#include "observer.h"
#include "spec.h"

#define QUIET_MS 700

static struct observer subscribe(void)
{
	struct observer o = observer_open();

	MUST(!observe(o, GMM_CMD_SUBSCRIBE, 0).error);
	return o;
}

static size_t count_of(int cmd, pid_t pid)
{
	struct observer o = observer_open();
	struct messages replies = observe(o, cmd, pid);

	MUST(!replies.error);
	observer_close(o);
	return replies.count;
}

static void make_stale(const struct client *c)
{
	char *memory = map_private(NULL, PAGE);

	client_watch(c, memory, PAGE);
	MUST(!munmap(memory, PAGE));
}

/* Starts a process of @uid's with one pinned page. It stops itself, and exits when continued. */
static pid_t start_holder(uid_t uid, bool dumpable)
{
	pid_t child = fork();
	int status;

	if (!child) {
		struct client c;

		if (uid)
			become(uid);
		MUST(!prctl(PR_SET_DUMPABLE, dumpable) && !prctl(PR_SET_PDEATHSIG, SIGKILL));
		c = client_open();
		client_pin(&c, map_private(NULL, PAGE), PAGE);
		_exit(raise(SIGSTOP));
	}
	MUST(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	return child;
}

static void end_holder(pid_t holder)
{
	MUST(!kill(holder, SIGCONT) && !wait_for(holder));
}

static void expect_as_specified(struct __test_metadata *_metadata, struct messages got, int cmd)
{
	ASSERT_EQ(0, got.error);
	ASSERT_EQ(1, got.count);
	EXPECT_EQ(cmd, got.at->cmd);
	EXPECT_EQ(spec.sends[cmd], got.at->present);
	for (int type = 0; type <= GMM_A_MAX; type++) {
		if (!spec.size[type] || !(got.at->present >> type & 1))
			continue;
		EXPECT_EQ(spec.size[type], got.at->size[type]);
	}
}

TEST(messages_are_as_the_spec_says)
{
	struct observer o = observer_open(), listener = subscribe();
	struct client c = client_open();

	if (!&spec)
		SKIP(return, "the tests were built without PyYAML");
	make_stale(&c);
	expect_as_specified(_metadata, observe(o, GMM_CMD_TOTALS_GET, 0), GMM_CMD_TOTALS_GET);
	expect_as_specified(_metadata, observe(o, GMM_CMD_CONTEXT_GET, getpid()),
			    GMM_CMD_CONTEXT_GET);
	expect_as_specified(_metadata, observe(o, GMM_CMD_RANGE_GET, getpid()), GMM_CMD_RANGE_GET);
	expect_as_specified(_metadata, observe_events(listener, getpid(), QUIET_MS), GMM_CMD_STALE);
	EXPECT_EQ(-NLE_OPNOTSUPP, observe(o, GMM_CMD_STALE, 0).error);
	EXPECT_NE(0, observe(o, GMM_CMD_TOTALS_GET, getpid()).error);
	EXPECT_NE(0, observe(o, GMM_CMD_SUBSCRIBE, getpid()).error);
}

TEST(dumps_agree_with_the_process)
{
	char *memory = map_private(NULL, 4 * PAGE);
	struct observer o = observer_open();
	struct client c = client_open();
	uint64_t handle = client_pin(&c, memory + 1, 2 * PAGE);
	struct messages got;

	client_watch(&c, memory, 4 * PAGE);
	got = observe(o, GMM_CMD_CONTEXT_GET, getpid());
	ASSERT_EQ(1, got.count);
	EXPECT_STREQ("netlink", got.at->text);
	EXPECT_EQ(getuid(), got.at->value[GMM_A_UID]);
	EXPECT_EQ(2, got.at->value[GMM_A_RANGES]);
	EXPECT_EQ(vm_pin(), got.at->value[GMM_A_PINNED_BYTES]);
	EXPECT_EQ(4 * PAGE, got.at->value[GMM_A_WATCHED_BYTES]);

	got = observe(o, GMM_CMD_RANGE_GET, getpid());
	ASSERT_EQ(2, got.count);
	EXPECT_STREQ("test", got.at->text);
	EXPECT_EQ((uintptr_t)memory, got.at->value[GMM_A_ADDR]);
	EXPECT_EQ(3 * PAGE, got.at->value[GMM_A_LENGTH]);
	EXPECT_EQ(GMM_RANGE_PINNED, got.at->value[GMM_A_FLAGS]);
	EXPECT_EQ(GMM_SLOT_GENERATION(handle), got.at->value[GMM_A_GENERATION]);
}

TEST(a_long_dump_lists_each_range_once)
{
	struct client clients[] = { client_open(), client_open() };
	char *memory = map_private(NULL, PAGE);
	const size_t each = 1000;
	struct messages got;

	for (size_t i = 0; i < 2 * each; i++)
		client_watch(&clients[i % 2], memory, 1);
	got = observe(observer_open(), GMM_CMD_RANGE_GET, getpid());
	ASSERT_EQ(2 * each, got.count);
	for (size_t i = 0; i < got.count; i++)
		ASSERT_EQ(i % each, got.at[i].value[GMM_A_SLOT]);
}

TEST(a_user_sees_only_what_it_could_inspect)
{
	pid_t own, undumpable, other, root;
	struct observer listener;
	struct messages got;

	NEED_ROOT();
	own = start_holder(ALICE, true);
	undumpable = start_holder(ALICE, false);
	other = start_holder(BOB, true);
	root = start_holder(0, true);
	EXPECT_EQ(1, count_of(GMM_CMD_RANGE_GET, undumpable));
	EXPECT_EQ(1, count_of(GMM_CMD_RANGE_GET, other));

	/* The saved uid allows a return to root, which end_holder() needs. */
	ASSERT_EQ(0, setresgid(ALICE, ALICE, 0) || setresuid(ALICE, ALICE, 0));
	EXPECT_EQ(1, count_of(GMM_CMD_RANGE_GET, own));
	EXPECT_EQ(1, count_of(GMM_CMD_RANGE_GET, 0));
	EXPECT_EQ(1, count_of(GMM_CMD_CONTEXT_GET, 0));
	got = observe(observer_open(), GMM_CMD_TOTALS_GET, 0);
	EXPECT_EQ(1, got.at->value[GMM_A_CONTEXTS]);
	EXPECT_EQ(PAGE, got.at->value[GMM_A_PINNED_BYTES]);
	listener = subscribe();

	ASSERT_EQ(0, setresuid(0, 0, 0));
	/* It is the socket's opener that counts, not its user. */
	EXPECT_EQ(1, observe(listener, GMM_CMD_CONTEXT_GET, 0).count);
	end_holder(undumpable);
	end_holder(other);
	end_holder(root);
	end_holder(own);
	got = observe_events(listener, 0, QUIET_MS);
	ASSERT_EQ(1, got.count);
	EXPECT_EQ(own, got.at->value[GMM_A_PID]);
	EXPECT_EQ(GMM_CAUSE_EXIT, got.at->value[GMM_A_CAUSE]);
}

/* The next program is dumpable, which must not show what the one before it hid. */
TEST(an_exec_does_not_reveal_an_undumpable_process)
{
	struct observer listener, root;
	pid_t child;

	NEED_ROOT();
	root = subscribe();
	become(ALICE);
	listener = subscribe();
	child = fork();
	if (!child) {
		struct client c = client_open();

		MUST(!prctl(PR_SET_DUMPABLE, 0));
		client_pin(&c, map_private(NULL, PAGE), PAGE);
		execlp("true", "true", NULL);
		_exit(127);
	}
	ASSERT_EQ(0, wait_for(child));
	EXPECT_EQ(1, observe_events(root, child, QUIET_MS).count);
	EXPECT_EQ(0, observe_events(listener, child, 0).count);
}

TEST(a_user_namespace_of_its_own_shows_a_user_nothing_more)
{
	pid_t root, child;
	int seen;

	NEED_ROOT();
	root = start_holder(0, true);
	child = fork();
	if (!child) {
		become(ALICE);
		_exit(unshare(CLONE_NEWUSER) ? KSFT_SKIP : (int)count_of(GMM_CMD_RANGE_GET, root));
	}
	seen = wait_for(child);
	if (seen == KSFT_SKIP)
		SKIP(return, "users may not make user namespaces here");
	EXPECT_EQ(0, seen);
}

/* Runs as pid 1 of a container, in which it must see itself and no one else. */
static int check_in_container(void)
{
	struct observer listener = subscribe();
	struct client c = client_open();
	struct messages got;

	MUST(count_of(GMM_CMD_CONTEXT_GET, 0) == 1 && count_of(GMM_CMD_CONTEXT_GET, 1) == 1);
	make_stale(&c);
	got = observe_events(listener, 0, QUIET_MS);
	return got.count != 1 || got.at->value[GMM_A_PID] != 1;
}

TEST(namespaces_hide_the_outside_and_renumber_the_inside)
{
	struct observer listener = subscribe();
	struct client outside = client_open();
	pid_t child;

	NEED_ROOT();
	ASSERT_EQ(0, unshare(CLONE_NEWPID | CLONE_NEWNET));
	child = fork();
	if (!child)
		_exit(check_in_container());
	EXPECT_EQ(0, wait_for(child));
	EXPECT_EQ(1, observe_events(listener, child, 0).count);
	client_close(&outside);
}

TEST(an_event_names_its_range_and_cause)
{
	struct observer listener = subscribe();
	char *memory = map_private(NULL, PAGE);
	struct client c = client_open();
	uint64_t handle = client_pin(&c, memory, PAGE);
	struct messages got;

	/* Subscribing twice is subscribing once. */
	EXPECT_EQ(0, observe(listener, GMM_CMD_SUBSCRIBE, 0).error);
	ASSERT_EQ(0, madvise(memory, PAGE, MADV_DONTNEED));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&c, &handle));
	make_stale(&c);

	got = observe_events(listener, getpid(), QUIET_MS);
	ASSERT_EQ(2, got.count);
	EXPECT_STREQ("test", got.at[0].text);
	EXPECT_EQ(GMM_SLOT_GENERATION(handle), got.at[0].value[GMM_A_GENERATION]);
	EXPECT_EQ(GMM_CAUSE_REPLACE, got.at[0].value[GMM_A_CAUSE]);
	EXPECT_EQ(GMM_CAUSE_UNMAP, got.at[1].value[GMM_A_CAUSE]);

	/* A dump reports the same generation. */
	got = observe(listener, GMM_CMD_RANGE_GET, getpid());
	ASSERT_EQ(2, got.count);
	EXPECT_EQ(GMM_SLOT_GENERATION(handle), got.at[0].value[GMM_A_GENERATION]);
}

TEST(a_flood_of_events_is_limited_and_counted)
{
	struct observer listener = subscribe();
	char *memory = map_private(NULL, PAGE);
	struct client c = client_open();
	const size_t flood = 1000;
	struct messages got;
	size_t reported = 0;

	for (size_t i = 0; i < flood; i++)
		client_watch(&c, memory, 1);
	ASSERT_EQ(0, munmap(memory, PAGE));
	/* The count of dropped events must arrive without a later event. */
	got = observe_events(listener, getpid(), 2500);
	ASSERT_GT(got.count, 0);
	EXPECT_LT(got.count, flood / 2);
	for (size_t i = 0; i < got.count; i++)
		reported += got.at[i].cmd == GMM_CMD_STALE ? 1 : got.at[i].value[GMM_A_DROPPED];
	EXPECT_EQ(flood, reported);
	if (&spec)
		expect_as_specified(_metadata, (struct messages){ &got.at[got.count - 1], 1 },
				    GMM_CMD_DROPPED);
}

TEST(a_user_has_a_limited_number_of_listeners)
{
	struct observer first, extra;

	NEED_ROOT();
	become(ALICE);
	first = subscribe();
	for (int i = 1; i < 64; i++)
		subscribe();
	extra = observer_open();
	EXPECT_NE(0, observe(extra, GMM_CMD_SUBSCRIBE, 0).error);
	observer_close(first);
	EXPECT_EQ(0, observe(extra, GMM_CMD_SUBSCRIBE, 0).error);
}

TEST_HARNESS_MAIN
