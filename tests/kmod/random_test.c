// SPDX-License-Identifier: GPL-2.0
/*
 * Random ioctls, mappings and netlink requests; see random.h. By default this runs a few rounds
 * from a fixed seed. With GMM_TEST_SECONDS it runs for that long from a new seed, and GMM_TEST_SEED
 * sets the seed in either case. A seed reproduces each thread's choices, but not their
 * interleaving.
 */
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <time.h>

#include "harness.h"
#include "observer.h"
#include "random.h"

#define WORKERS 3
#define STEPS 300
#define MIN_ROUNDS 4 /* one of each kind */
#define LIMIT (12 * PAGE)
#define HUNG_SECONDS 240
#define WEEK (7 * 24 * 3600)

static const struct {
	void (*take)(struct worker *a);
	size_t per_mille;
} steps[] = {
	{ step_ioctl, 400 },	   { step_bad_ioctl, 150 }, { step_change_memory, 200 },
	{ step_known_change, 80 }, { step_request, 90 },    { step_map_table, 35 },
	{ step_read, 35 },	   { step_reopen, 7 },	    { step_fork, 3 },
};

static void *run_worker(void *worker)
{
	for (int n = 0; n < STEPS; n++) {
		size_t roll = random_below(worker, 1000), i = 0;

		while (roll >= steps[i].per_mille)
			roll -= steps[i++].per_mille;
		steps[i].take(worker);
	}
	return NULL;
}

static long pinned_bytes(const struct round *r)
{
	long sum = 0;

	for (size_t i = 0; i < CONTEXTS; i++)
		sum += client_figure(&r->contexts[i], "gmm-pinned-bytes:");
	return sum;
}

/* The table alone says which ranges there are. Slots are taken from the lowest up. */
static void untrack_all(const struct client *c)
{
	const uint64_t generation = 1ULL << (GMM_SLOT_STATE_BITS + GMM_SLOT_INDEX_BITS);
	uint64_t word;

	for (uint64_t slot = 0; (word = client_word(c, slot << GMM_SLOT_STATE_BITS)); slot++) {
		int state = GMM_SLOT_STATE(word);
		uint64_t handle = word - state - (state == GMM_SLOT_STALE ? generation : 0);

		CHECK(client_untrack(c, handle) == (state == GMM_SLOT_FREE ? -ENOENT : 0),
		      "the word %#" PRIx64 " does not identify its range", word);
	}
	CHECK(!client_figure(c, "gmm-ranges:") && !client_figure(c, "gmm-pinned-bytes:") &&
		      !client_figure(c, "gmm-watched-bytes:"),
	      "an empty context's counters are not zero");
}

static void check_accounting(const struct round *r)
{
	/* Workers that raced may have left one context's table paired with another's fd. */
	for (size_t i = 0; i < CONTEXTS; i++)
		map_table_again(&r->contexts[i]);
	CHECK(EVENTUALLY(vm_pin() == pinned_bytes(r)), "VmPin is %ld, and the contexts pin %ld",
	      vm_pin(), pinned_bytes(r));
	for (size_t i = 0; i < CONTEXTS; i++)
		untrack_all(&r->contexts[i]);
	CHECK(!vm_pin(), "VmPin is %ld without a range", vm_pin());
}

static void on_signal(int number)
{
}

/* No call may return EINTR for a non-fatal signal. */
static void start_signals(void)
{
	const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESTART };
	const struct itimerval often = { { 0, 100000 }, { 0, 1000 } };

	MUST(!sigaction(SIGPROF, &action, NULL) && !setitimer(ITIMER_PROF, &often, NULL));
	MUST(signal(SIGALRM, SIG_DFL) != SIG_ERR);
	alarm(HUNG_SECONDS);
}

static void become_alice(void)
{
	MUST(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ LIMIT, LIMIT }));
	become(ALICE);
}

/* The seed's lowest bit drops privileges, and the next has the process exit in mid-run. */
static _Noreturn void run_round(struct round *r, uint64_t seed)
{
	const size_t size = ARENA_PAGES * PAGE;
	struct worker workers[WORKERS], seeder = { .state = seed };
	pthread_t threads[WORKERS];

	if ((seed & 1) && !geteuid()) {
		r->hidden_pid = getppid();
		become_alice();
	}
	r->arena = map_private(address_aside(size), size);
	r->memfd = make_memfd(size);
	r->steady = client_open();
	for (size_t i = 0; i < CONTEXTS; i++)
		r->contexts[i] = client_open();
	start_signals();

	for (size_t i = 0; i < WORKERS; i++) {
		workers[i] =
			(struct worker){ r, random_u64(&seeder), map_private(NULL, 2 * PAGE), -1 };
		MUST(!mprotect(workers[i].own + PAGE, PAGE, PROT_NONE));
		MUST(!pthread_create(&threads[i], NULL, run_worker, &workers[i]));
	}
	for (size_t i = 0; i < WORKERS; i++) {
		MUST(!pthread_join(threads[i], NULL));
		if (seed & 2)
			_exit(0);
	}
	check_accounting(r);
	_exit(0);
}

/* The kernel drops a user's accounting with the last credentials. This file holds a reference. */
static void hold_alices_accounting(void)
{
	MUST(!setresuid(ALICE, 0, 0));
	make_memfd(PAGE);
	MUST(!setresuid(0, 0, 0) && !prctl(PR_SET_DUMPABLE, 1));
}

/* The whole limit can be pinned only if every charge was refunded. */
static bool alice_has_no_charges(void)
{
	pid_t child = fork();

	if (!child) {
		struct client c = client_open();
		struct gmm_ioc_track cmd;

		become_alice();
		MUST(!client_track(&c, map_private(NULL, LIMIT), LIMIT, 0, &cmd));
		_exit(cmd.range_flags != GMM_RANGE_PINNED);
	}
	return !wait_for(child);
}

static long open_contexts(void)
{
	return read_number("/sys/module/gmm/refcnt", "");
}

static uint64_t setting(const char *name, uint64_t otherwise)
{
	const char *text = getenv(name);
	uint64_t value;
	char *end;

	if (!text)
		return otherwise;
	value = strtoull(text, &end, 0);
	CHECK(end != text && !*end, "%s is not a number: %s", name, text);
	return value;
}

TEST_F_TIMEOUT(slow, random_calls_keep_the_rules_and_leave_nothing, WEEK)
{
	uint64_t duration = setting("GMM_TEST_SECONDS", 0);
	uint64_t first = setting("GMM_TEST_SEED", duration ? time(NULL) * 1000ULL : 1);
	uint64_t seed = first;
	double end = seconds() + (double)duration;
	struct stats *stats = (void *)map_shared(NULL, PAGE, make_memfd(PAGE));
	struct round round = { .family = observer_open().family, .stats = stats };
	struct client bystander = client_open();
	uint64_t handle = client_pin(&bystander, stats, PAGE);
	long pins = in_guest() ? system_pins() : 0, contexts = open_contexts();

	memset(stats, 0, sizeof(*stats));
	if (!geteuid())
		hold_alices_accounting();
	TH_LOG("GMM_TEST_SEED=%" PRIu64, seed);
	for (; seed - first < MIN_ROUNDS || seconds() < end; seed++) {
		pid_t child = fork();

		if (!child)
			run_round(&round, seed);
		CHECK(!wait_for(child), "the round with GMM_TEST_SEED=%" PRIu64 " failed", seed);
		CHECK(!in_guest() ||
			      EVENTUALLY(system_pins() == pins && open_contexts() <= contexts),
		      "the round with GMM_TEST_SEED=%" PRIu64 " left pins or contexts", seed);
	}
	EXPECT_TRUE(geteuid() || EVENTUALLY(alice_has_no_charges()));
	EXPECT_EQ(GMM_VERDICT_SAME, client_check(&bystander, &handle));

	TH_LOG("%" PRIu64 " rounds: %lu ioctls, %lu mappings, %lu requests, %lu other steps",
	       seed - first, stats->ioctls, stats->maps, stats->requests, stats->others);
	/* The run must have covered every outcome. */
	for (size_t i = 0; i < ARRAY_SIZE(stats->verdicts); i++)
		EXPECT_NE(0, (unsigned long)stats->verdicts[i]);
	EXPECT_TRUE(stats->pinned && stats->refused && stats->replies);
	EXPECT_TRUE(geteuid() || stats->over_limit);
}

TEST_HARNESS_MAIN
