// SPDX-License-Identifier: GPL-2.0
/* gmmstat with the module. tests/commands/test_gmmstat.py has what needs none. */
#include <fcntl.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <libgmm.h>

#include "gmmstat.h"
#include "harness.h"

#define CAROL (BOB + 1) /* no other test leaves her a process */
#define OWN_PID pid_option(getpid())
#define EXPECT_IN(text, part)                                             \
	do {                                                              \
		const char *text_ = (text);                               \
                                                                          \
		EXPECT_NE(NULL, strstr(text_, part)) TH_LOG("%s", text_); \
	} while (0)

#define NEED_SPEED()                                                      \
	do {                                                              \
		if (!access("/sys/kernel/debug/kmemleak", F_OK))          \
			SKIP(return, "it takes too long under kmemleak"); \
	} while (0)

static void pin_labelled(const struct client *c, char *memory, const char *label)
{
	struct gmm_ioc_track cmd = { sizeof(cmd), 0, (uintptr_t)memory, PAGE };

	snprintf(cmd.label, sizeof(cmd.label), "%s", label);
	MUST(!client_ioctl(c, GMM_IOC_TRACK, &cmd));
}

static struct gmm *open_library(uint32_t flags)
{
	struct gmm *gmm;

	MUST(!gmm_open(GMM_OPTS(gmm_opts, .device = "host", .threads = 1, .flags = flags), &gmm));
	return gmm;
}

static gmm_id adopt(struct gmm *gmm, void *addr, size_t size, const char *label)
{
	gmm_id id;

	MUST(!gmm_adopt(gmm, addr, size, GMM_OPTS(gmm_adopt_opts, .label = label), &id));
	return id;
}

/* Starts a process that has adopted @pages through libgmm, and stays until this one ends. */
static pid_t start_holder(uid_t uid, size_t pages, uint32_t flags)
{
	int ready[2];
	pid_t child;

	MUST(!pipe(ready));
	child = fork();
	if (!child) {
		if (uid)
			become(uid);
		MUST(!prctl(PR_SET_PDEATHSIG, SIGKILL));
		adopt(open_library(flags), map_private(NULL, pages * PAGE), pages * PAGE, "held");
		MUST(write(ready[1], "", 1) == 1);
		for (;;)
			pause();
	}
	close(ready[1]);
	MUST(read(ready[0], &(char){ 0 }, 1) == 1);
	close(ready[0]);
	return child;
}

static void kill_holder(pid_t holder)
{
	MUST(!kill(holder, SIGKILL) && wait_for(holder) == 128 + SIGKILL);
}

static long vm_pin_of(pid_t pid)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/status", pid);
	return read_number(path, "VmPin:") * 1024;
}

/* Checks that the module's and the library's counters both show what start_holder() did. */
static bool is_holder(json_t *process, size_t pages)
{
	return process && number(process, "pinned_bytes") == pages * PAGE &&
	       number(process, "vm_pin_bytes") == pages * PAGE &&
	       number(process, "registration_cache_misses") == 1;
}

TEST(a_process_is_listed_once_with_all_its_contexts)
{
	struct client first = client_open(), second = client_open();
	json_t *sample;

	client_pin(&first, map_private(NULL, PAGE), PAGE);
	client_pin(&second, map_private(NULL, 2 * PAGE), 2 * PAGE);
	sample = gmmstat_json(0, ARGS("--json", OWN_PID));
	EXPECT_EQ(1, processes_in(sample));
	EXPECT_EQ(3 * PAGE, number(process_in(sample, getpid()), "pinned_bytes"));
}

SLOW_TEST(a_hundred_thousand_ranges_add_up)
{
	const size_t count = 100000, pages = 1000;
	char *memory = map_private(NULL, pages * PAGE);
	struct client c = client_open();
	struct gmmstat run;
	json_t *process;
	size_t listed = 0;

	NEED_ROOT();
	NEED_SPEED();
	for (size_t i = 0; i < count; i++) {
		char label[GMM_LABEL_SIZE];

		snprintf(label, sizeof(label), "#%zu", i);
		pin_labelled(&c, memory + i % pages * PAGE, label);
	}
	process = process_in(gmmstat_json(0, ARGS("--json")), getpid());
	EXPECT_EQ(count, number(process, "ranges"));
	EXPECT_EQ(count * PAGE, number(process, "pinned_bytes"));
	EXPECT_EQ(count * PAGE, number(process, "vm_pin_bytes"));
	EXPECT_EQ(count * PAGE, vm_pin());

	for (const char *at = gmmstat_text(ARGS(OWN_PID)); (at = strchrnul(at, '#')) && *at++;)
		ASSERT_EQ(listed++, strtoul(at, NULL, 10));
	EXPECT_EQ(count, listed);

	/* A reader that leaves early is no failure. */
	run = gmmstat_start(0, ARGS(OWN_PID));
	gmmstat_line(run);
	fclose(run.out);
	EXPECT_EQ(0, wait_for(run.pid));
}

SLOW_TEST(two_hundred_processes_add_up_while_they_come_and_go)
{
	pid_t holders[200];
	struct gmmstat run;
	size_t total = 0;
	json_t *sample;

	NEED_GUEST();
	NEED_SPEED();
	run = gmmstat_start(0, ARGS("2"));
	for (size_t i = 0; i < ARRAY_SIZE(holders); i++)
		holders[i] = start_holder(0, 1 + i % 7, 0);

	sample = gmmstat_json(0, ARGS("--json"));
	EXPECT_EQ(ARRAY_SIZE(holders), processes_in(sample));
	for (size_t i = 0; i < ARRAY_SIZE(holders); i++) {
		EXPECT_TRUE(is_holder(process_in(sample, holders[i]), 1 + i % 7));
		total += vm_pin_of(holders[i]);
	}
	EXPECT_EQ(total, number(json_object_get(sample, "total"), "pinned_bytes"));
	EXPECT_LE(widest_line(gmmstat_text(ARGS(NULL))), 80);

	for (size_t i = 0; i < ARRAY_SIZE(holders); i++)
		kill_holder(holders[i]);
	EXPECT_EQ(0, processes_in(gmmstat_json(0, ARGS("--json"))));
	ASSERT_EQ(0, kill(run.pid, SIGTERM));
	EXPECT_EQ(NULL, strstr(gmmstat_finish(run, 128 + SIGTERM), "gmmstat:"));
}

TEST(pins_made_outside_gmm_are_the_difference)
{
	struct iovec buffer;
	struct client c = client_open();
	json_t *sample, *owner;
	long ring;

	NEED_GUEST();
	/* io_uring keeps one pin for a whole huge page. */
	ASSERT_EQ(0, prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	buffer = (struct iovec){ map_private(NULL, MIB), MIB };
	client_pin(&c, map_private(NULL, 3 * PAGE), 3 * PAGE);
	ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){});
	ASSERT_EQ(0, syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1));
	ASSERT_TRUE(EVENTUALLY(system_pins() == MIB / PAGE + 3));

	sample = gmmstat_json(0, ARGS("--json"));
	EXPECT_EQ(MIB + 3 * PAGE, number(sample, "kernel_pinned_bytes"));
	EXPECT_EQ(MIB, number(sample, "other_pinned_bytes"));
	EXPECT_EQ(1, json_array_size(json_object_get(sample, "other_pins")));
	owner = json_array_get(json_object_get(sample, "other_pins"), 0);
	EXPECT_EQ(getpid(), number(owner, "pid"));
	EXPECT_EQ(MIB, number(owner, "other_vm_pin_bytes"));
	EXPECT_IN(gmmstat_text(ARGS(NULL)), "The other 1.0M");

	client_close(&c);
	EXPECT_IN(gmmstat_text(ARGS(pid_option(getpid()))), "Other pins");
	ASSERT_EQ(0, syscall(SYS_io_uring_register, ring, IORING_UNREGISTER_BUFFERS, NULL, 0));
}

TEST(a_user_sees_only_its_own)
{
	pid_t alice, bob, root;
	json_t *sample;

	NEED_ROOT();
	alice = start_holder(ALICE, 1, 0);
	bob = start_holder(BOB, 2, 0);
	root = start_holder(0, 3, 0);
	start_holder(BOB, 1, GMM_OPEN_NO_MODULE);

	sample = gmmstat_json(ALICE, ARGS("--json"));
	EXPECT_EQ(1, processes_in(sample));
	EXPECT_TRUE(is_holder(process_in(sample, alice), 1));
	EXPECT_EQ(PAGE, number(json_object_get(sample, "total"), "pinned_bytes"));
	EXPECT_EQ(2, processes_in(gmmstat_json(BOB, ARGS("--json"))));
	EXPECT_IN(gmmstat_finish(gmmstat_start(ALICE, ARGS(pid_option(bob))), 1),
		  "may not inspect");

	sample = gmmstat_json(0, ARGS("--json"));
	EXPECT_TRUE(is_holder(process_in(sample, root), 3));
	EXPECT_EQ(BOB, number(process_in(sample, bob), "uid"));
}

TEST(a_sum_that_nothing_reports_is_a_dash)
{
	NEED_ROOT();
	setenv("GMM_NO_COUNTERS", "1", 1);
	start_holder(CAROL, 1, 0);
	start_holder(CAROL, 1, 0);
	EXPECT_IN(gmmstat_finish(gmmstat_start(CAROL, ARGS(NULL)), 0), " -         -  (total)");
	EXPECT_IN(gmmstat_finish(gmmstat_start(CAROL, ARGS("0.01", "1")), 0),
		  " -      -     0     0     -      -    -    -      -      -\n");
}

/* Runs as pid 1 of a container, until @outside is closed. */
static int check_in_container(int outside)
{
	const char *text;
	json_t *sample;

	adopt(open_library(0), map_private(NULL, 5 * PAGE), 5 * PAGE, "inside");
	text = gmmstat_text(ARGS(NULL));
	MUST(strstr(text, "/proc is not this PID namespace's") && strstr(text, " 20K "));

	MUST(!unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	MUST(!mount("proc", "/proc", "proc", 0, NULL));
	sample = gmmstat_json(0, ARGS("--json"));
	MUST(processes_in(sample) == 1 && is_holder(process_in(sample, 1), 5));
	return write(outside, "", 1) != 1 || read(outside, &(char){ 0 }, 1);
}

TEST(namespaces_are_seen_from_inside_and_outside)
{
	int pid_ns = open("/proc/self/ns/pid", O_RDONLY),
	    net_ns = open("/proc/self/ns/net", O_RDONLY);
	pid_t outsider, insider;
	json_t *sample;
	int pair[2];

	NEED_ROOT();
	outsider = start_holder(0, 2, 0);
	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair));
	ASSERT_EQ(0, unshare(CLONE_NEWPID | CLONE_NEWNET));
	insider = fork();
	if (!insider)
		_exit(close(pair[0]) || check_in_container(pair[1]));
	ASSERT_EQ(0, setns(pid_ns, CLONE_NEWPID) || setns(net_ns, CLONE_NEWNET));
	close(pair[1]);
	ASSERT_EQ(1, read(pair[0], &(char){ 0 }, 1));

	sample = gmmstat_json(0, ARGS("--json"));
	EXPECT_TRUE(is_holder(process_in(sample, insider), 5));
	EXPECT_TRUE(is_holder(process_in(sample, outsider), 2));
	close(pair[0]);
	EXPECT_EQ(0, wait_for(insider));
}

#define LONG_NAME "kubepods-burstable-pod0123456789abcdef0123456789abcdef-0123456789abcdef.scope"

TEST(a_process_is_listed_under_its_cgroup)
{
	const char *text;

	NEED_GUEST();
	ASSERT_EQ(0, mkdir("/sys/fs/cgroup/" LONG_NAME, 0755));
	ASSERT_TRUE(write_text("/sys/fs/cgroup/" LONG_NAME "/cgroup.procs", "0"));
	client_open();
	EXPECT_STREQ("/" LONG_NAME,
		     string(process_in(gmmstat_json(0, ARGS("--json")), getpid()), "cgroup"));
	text = gmmstat_text(ARGS(NULL));
	EXPECT_IN(text, "\ncgroup +");
	EXPECT_IN(text, "-0123456789abcdef.scope\n");
	EXPECT_LE(widest_line(text), 80);
	ASSERT_TRUE(write_text("/sys/fs/cgroup/cgroup.procs", "0"));
	EXPECT_EQ(0, rmdir("/sys/fs/cgroup/" LONG_NAME));
}

TEST(the_tables_show_each_range_within_80_columns)
{
	char *memory = map_private(NULL, 2 * PAGE);
	struct client c = client_open();
	const char *text;

	pin_labelled(&c, memory, "a-label-of-the-greatest-length.");
	pin_labelled(&c, memory, "\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1\1");
	pin_labelled(&c, memory + PAGE, "gone");
	ASSERT_EQ(0, munmap(memory + PAGE, PAGE));
	text = gmmstat_text(ARGS(OWN_PID));
	EXPECT_IN(text, "pinned  valid        1  a-label-of-the-greatest-length.\n");
	EXPECT_IN(text, "\\x01+\n");
	EXPECT_IN(text, "pinned  stale        1  gone\n");
	EXPECT_IN(text, "1 unmapped, 0 replaced");
	EXPECT_LE(widest_line(text), 80);
}

/* Returns the label of this process's only range. */
static const char *own_label(void)
{
	json_t *ranges = json_object_get(gmmstat_json(0, ARGS(OWN_PID, "--json")), "ranges");

	MUST(json_array_size(ranges) == 1);
	return string(json_array_get(ranges, 0), "label");
}

TEST(labels_stay_text)
{
	struct client c = client_open();

	pin_labelled(&c, map_private(NULL, PAGE), "\"\n\xc3(\033");
	EXPECT_EQ(NULL, strpbrk(gmmstat_text(ARGS(OWN_PID)), "\033\xc3"));
	EXPECT_STREQ("\"\\x0a\\xc3(\\x1b", own_label());
}

TEST(a_cached_range_has_its_latest_label)
{
	static const char *const labels[] = { "first", "second", NULL, "third" };
	char *memory = map_private(NULL, PAGE);
	struct gmm *gmm = open_library(0);
	gmm_id id, other;

	for (size_t i = 0; i < ARRAY_SIZE(labels); i++) {
		id = adopt(gmm, memory, PAGE, labels[i]);
		EXPECT_STREQ(labels[i] ?: "", own_label());
		ASSERT_EQ(0, gmm_free(gmm, id));
	}

	/* The slot that stays in the cache is not the one that brought the label. */
	id = adopt(gmm, memory, PAGE, NULL);
	other = adopt(gmm, memory, PAGE, "other");
	EXPECT_STREQ("other", own_label());
	ASSERT_EQ(0, gmm_free(gmm, id) || gmm_free(gmm, other));
	adopt(gmm, memory, PAGE, NULL);
	EXPECT_STREQ("", own_label());
	EXPECT_EQ(1, number(process_in(gmmstat_json(0, ARGS("--json")), getpid()),
			    "registration_cache_misses"));
	gmm_close(gmm);
}

static struct gmmstat follow(const char *const *args)
{
	struct gmmstat run = gmmstat_start(0, args);

	MUST(strstr(gmmstat_line(run), "following"));
	return run;
}

/* gmmstat notices that its reader has gone, even with nothing to write. */
static int stop_following(struct gmmstat run)
{
	fclose(run.out);
	return wait_for(run.pid);
}

/* Makes @count ranges stale, in a context that is then closed. */
static void lose_ranges(size_t count)
{
	char *memory = map_private(NULL, PAGE);
	struct client c = client_open();

	while (count--)
		pin_labelled(&c, memory, "lost\n");
	MUST(!munmap(memory, PAGE));
	client_close(&c);
}

TEST(every_event_is_shown_or_counted_as_dropped)
{
	struct gmmstat run = follow(ARGS("--events", "--json", OWN_PID));
	json_int_t shown = 0, dropped = 0;

	kill_holder(start_holder(0, 1, 0));
	lose_ranges(1000);
	while (shown + dropped < 1000) {
		json_t *event = json_loads(gmmstat_line(run), 0, NULL);

		ASSERT_EQ(getpid(), number(event, "pid"));
		if (!strcmp(string(event, "event"), "dropped")) {
			dropped += number(event, "count");
		} else {
			EXPECT_STREQ("unmap", string(event, "cause"));
			EXPECT_STREQ("lost\\x0a", string(event, "label"));
			shown++;
		}
		json_decref(event);
	}
	EXPECT_EQ(1000, shown + dropped);
	EXPECT_GE(shown, 100);
	EXPECT_GT(dropped, 0);
	EXPECT_EQ(0, stop_following(run));
}

TEST(a_follower_of_one_process_ends_after_its_last_event)
{
	pid_t holder = start_holder(0, 1, 0);
	struct gmmstat run = follow(ARGS("--events", pid_option(holder)));
	const char *rest;

	ASSERT_EQ(0, kill(run.pid, SIGSTOP));
	kill_holder(holder);
	ASSERT_EQ(0, kill(run.pid, SIGCONT));
	rest = gmmstat_finish(run, 0);
	EXPECT_IN(rest, " exit ");
	EXPECT_IN(rest, "has ended");
}

SLOW_TEST(a_follower_reports_dropped_events)
{
	struct gmmstat run;

	NEED_GUEST();
	guest_setting("/proc/sys/net/core/rmem_max", "212992");
	run = follow(ARGS("--events"));
	ASSERT_EQ(0, kill(run.pid, SIGSTOP));
	for (int i = 0; i < 30; i++)
		lose_ranges(100);
	ASSERT_EQ(0, kill(run.pid, SIGCONT));
	EXPECT_IN(gmmstat_line(run), "CAUSE");
	while (!strstr(gmmstat_line(run), "not read in time"))
		;
	EXPECT_EQ(0, stop_following(run));
}

static void await_module(struct gmmstat run, bool loaded)
{
	while (!strstr(gmmstat_line(run), loaded ? "\"module\": true" : "\"module\": false"))
		;
}

SLOW_TEST(the_module_may_be_unloaded_and_loaded_again)
{
	const char *path = getenv("GMM_GUEST_MODULE");
	struct gmmstat rates, events;
	const char *line;
	json_t *sample;
	pid_t holder;
	int module;

	NEED_GUEST();
	MUST(path);
	module = open(path, O_RDONLY | O_CLOEXEC);
	rates = gmmstat_start(0, ARGS("--json", "0.01"));
	events = follow(ARGS("--events"));
	await_module(rates, true);
	ASSERT_TRUE(EVENTUALLY(!syscall(SYS_delete_module, "gmm", O_NONBLOCK)));
	await_module(rates, false);
	EXPECT_IN(gmmstat_line(events), "unloaded");

	holder = start_holder(0, 1, 0);
	sample = gmmstat_json(0, ARGS("--json"));
	EXPECT_EQ(1, number(process_in(sample, holder), "registration_cache_misses"));
	EXPECT_IN(gmmstat_finish(gmmstat_start(0, ARGS("--events")), 1), "not loaded");
	kill_holder(holder);

	ASSERT_EQ(0, syscall(SYS_finit_module, module, "", 0));
	await_module(rates, true);
	EXPECT_IN(gmmstat_line(events), "following");
	lose_ranges(1);
	EXPECT_IN(gmmstat_line(events), "CAUSE");
	line = gmmstat_line(events);
	EXPECT_IN(line, "4.0K  lost\\x0a\n");
	EXPECT_LE(widest_line(line), 80);
	EXPECT_EQ(0, stop_following(events));
	EXPECT_EQ(0, stop_following(rates));
}

TEST_HARNESS_MAIN
