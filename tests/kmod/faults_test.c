// SPDX-License-Identifier: GPL-2.0
/* Fails the first allocation of a scenario, then the second, and so on until none is left. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "harness.h"
#include "observer.h"

#define FAIL_NTH "/proc/self/fail-nth"
#define DEBUGFS "/sys/kernel/debug/"
#define LENGTH (4 * PAGE)

enum outcome {
	NOT_REACHED = 10,
	ABSORBED,
	REPORTED
};

/* Returns 0, or a negative errno after releasing everything. */
typedef int scenario_fn(int fail_nth, const char *nth);

static void arm(int fail_nth, const char *nth)
{
	MUST(pwrite(fail_nth, nth, strlen(nth), 0) > 0);
}

static int open_and_track(int fail_nth, const char *nth)
{
	char *memory = mmap(NULL, LENGTH, PROT_RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct gmm_ioc_track cmd;
	struct client c;
	int ret;

	/* The memory is untouched, so the pin has to allocate it. */
	arm(fail_nth, nth);
	ret = client_try_open(&c);
	if (ret)
		return ret;
	ret = client_track(&c, memory, LENGTH, 0, &cmd);
	/* The second slot makes the xarray grow. */
	if (!ret)
		ret = client_track(&c, memory, PAGE, GMM_TRACK_WATCH, &cmd);
	/*
	 * The kernel reads an unused page of the table: a failed fault is then
	 * an errno, not a kill.
	 */
	if (!ret &&
	    syscall(SYS_rt_sigprocmask, SIG_BLOCK, c.table + c.info.table_size - PAGE, NULL, 8))
		ret = -ENOMEM;
	client_close(&c);
	return ret;
}

static int revalidate(int fail_nth, const char *nth)
{
	char *memory = map_shared(NULL, 4 * MIB, make_memfd(4 * MIB));
	struct client c = client_open();
	uint64_t handle = client_pin(&c, memory, 4 * MIB);
	int ret;

	MUST(!madvise(memory, 4 * MIB, MADV_DONTNEED));
	arm(fail_nth, nth);
	ret = client_revalidate(&c, &handle);
	/* Running out of memory must not make the range stale. */
	MUST(ret <= GMM_VERDICT_SAME && client_state(&c, handle) != GMM_SLOT_STALE);
	client_close(&c);
	return ret;
}

static int send_requests(int fail_nth, const char *nth)
{
	static const int requests[] = { GMM_CMD_TOTALS_GET, GMM_CMD_RANGE_GET, GMM_CMD_SUBSCRIBE };
	struct observer o = observer_open();
	struct client c = client_open();
	int error = 0;

	client_pin(&c, map_private(NULL, PAGE), PAGE);
	arm(fail_nth, nth);
	for (size_t i = 0; !error && i < ARRAY_SIZE(requests); i++)
		error = observe(o, requests[i], 0).error;
	client_close(&c);
	return error ? -ENOMEM : 0;
}

static enum outcome attempt(scenario_fn *scenario, int n)
{
	const struct rlimit exact = { 4 * MIB, 4 * MIB };
	int fail_nth = open(FAIL_NTH, O_RDWR);
	char text[16];
	struct client c;
	int ret;

	MUST(!setrlimit(RLIMIT_MEMLOCK, &exact));
	become(ALICE);
	snprintf(text, sizeof(text), "%d", n);
	ret = scenario(fail_nth, text);
	MUST(pread(fail_nth, text, sizeof(text), 0) > 0);
	arm(fail_nth, "0");
	errno = -ret;
	MUST(!ret || ret == -ENOMEM);

	/* The whole limit can be pinned only if every charge was refunded. */
	MUST(!vm_pin());
	c = client_open();
	client_pin(&c, map_private(NULL, exact.rlim_cur), exact.rlim_cur);
	client_close(&c);
	if (text[0] != '0')
		return NOT_REACHED;
	return ret ? REPORTED : ABSORBED;
}

static void let_any_allocation_fail(void)
{
	guest_setting(DEBUGFS "failslab/ignore-gfp-wait", "0");
	guest_setting(DEBUGFS "failslab/verbose", "0");
	guest_setting(DEBUGFS "fail_page_alloc/ignore-gfp-wait", "0");
	guest_setting(DEBUGFS "fail_page_alloc/ignore-gfp-highmem", "0");
	guest_setting(DEBUGFS "fail_page_alloc/min-order", "0");
	guest_setting(DEBUGFS "fail_page_alloc/verbose", "0");
}

/* Returns how many of the failures reached the caller. */
static int fail_each(struct __test_metadata *_metadata, scenario_fn *scenario)
{
	long pins = system_pins();
	int outcome = 0, reported = 0, n;

	let_any_allocation_fail();
	for (n = 1; outcome != NOT_REACHED; n++) {
		pid_t child = fork();

		if (!child)
			_exit(attempt(scenario, n));
		outcome = wait_for(child);
		if (outcome < NOT_REACHED || outcome > REPORTED)
			errx(1, "with allocation %d failed, the status was %d", n, outcome);
		ASSERT_TRUE(EVENTUALLY(system_pins() == pins));
		reported += outcome == REPORTED;
	}
	TH_LOG("%d allocations failed, %d of them reported", n - 2, reported);
	return reported;
}

#define NEED_FAULTS()                                                                 \
	do {                                                                          \
		if (!in_guest() || access(FAIL_NTH, W_OK))                            \
			SKIP(return, "needs fault injection, as in the debug guest"); \
	} while (0)

SLOW_TEST(in_open_and_track)
{
	NEED_FAULTS();
	/* A context, three pages of table, two ranges, a pin and its first page, at the least. */
	EXPECT_GE(fail_each(_metadata, open_and_track), 8);
}

SLOW_TEST(in_revalidate)
{
	NEED_FAULTS();
	fail_each(_metadata, revalidate);
}

SLOW_TEST(in_netlink)
{
	NEED_FAULTS();
	EXPECT_GE(fail_each(_metadata, send_requests), 2);
}

/* The worker is not this task, so here every task's allocations fail for a while. */
SLOW_TEST(in_the_worker)
{
	struct observer listener;
	struct client c;

	NEED_FAULTS();
	let_any_allocation_fail();
	listener = observer_open();
	ASSERT_EQ(0, observe(listener, GMM_CMD_SUBSCRIBE, 0).error);
	c = client_open();

	for (int failing = 1; failing >= 0; failing--) {
		char *memory = map_private(NULL, PAGE);
		uint64_t handle = client_pin(&c, memory, PAGE);
		int probability = open(DEBUGFS "failslab/probability", O_WRONLY), verdict;

		MUST(!madvise(memory, PAGE, MADV_DONTNEED));
		*memory = 1;
		guest_setting(DEBUGFS "failslab/times", "1000");
		MUST(write(probability, failing ? "100" : "000", 3) == 3);
		verdict = client_revalidate(&c, &handle);
		usleep(500000);
		MUST(write(probability, "0", 1) == 1);

		EXPECT_EQ(GMM_VERDICT_REPLACED, verdict);
		EXPECT_TRUE(EVENTUALLY(!vm_pin()));
		EXPECT_EQ(!failing, observe_events(listener, getpid(), 500).count);
	}
}

/* Loads with the nth allocation failing, and unloads. Returns the count left in fail-nth. */
static long load_failing(int module, long nth, int *refused)
{
	int fail_nth = open(FAIL_NTH, O_RDWR);
	char text[24];
	long ret;

	snprintf(text, sizeof(text), "%ld", nth);
	arm(fail_nth, text);
	ret = syscall(SYS_finit_module, module, "", 0);
	MUST(pread(fail_nth, text, sizeof(text), 0) > 0);
	arm(fail_nth, "0");
	close(fail_nth);

	*refused += !!ret;
	MUST(ret || !syscall(SYS_delete_module, "gmm", O_NONBLOCK));
	MUST(access(DEVICE, F_OK));
	return strtol(text, NULL, 10);
}

/* The module's own allocations come last. The loader's first ones warn when they fail. */
SLOW_TEST(in_loading)
{
	const long plenty = 1000000, last = 100;
	const char *path = getenv("GMM_GUEST_MODULE");
	int module, refused = 0;
	long total;

	NEED_FAULTS();
	let_any_allocation_fail();
	module = path ? open(path, O_RDONLY) : -1;
	ASSERT_TRUE(EVENTUALLY(!syscall(SYS_delete_module, "gmm", O_NONBLOCK)));

	total = plenty - load_failing(module, plenty, &refused);
	for (long n = total - last; n <= total; n++)
		load_failing(module, n, &refused);
	TH_LOG("of %ld allocations the last %ld failed, %d of them reported", total, last, refused);
	EXPECT_GT(refused, 0);
	ASSERT_EQ(0, syscall(SYS_finit_module, module, "", 0));
}

TEST_HARNESS_MAIN
