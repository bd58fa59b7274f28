// SPDX-License-Identifier: GPL-2.0
/*
 * Two saves to one folder, which are stopped and killed at their system calls. The first meets each
 * fate at each of its calls. The second stops at one call for each of those, or with
 * GMM_TEST_PAIRS=N at every Nth.
 */
#include <signal.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

#include "fixture.h"
#include "saved.h"

/* The children open contexts too, which CUDA does not allow. */
SAVE_FIXTURE(concurrent, GMM_OPTS(gmm_opts, .device = "host", .threads = 1))

#define SAVE_AS(sharded) SAVE_OPTS(.shard_size = (sharded) ? MODEL_SHARD : 0)
#define NO_PTRACE 77
#define OLD 1

struct saver {
	struct model model;
	bool sharded;
	pid_t pid; /* 0 once it has ended */
	int status;
};

static void await(struct saver *s)
{
	must(waitpid(s->pid, &s->status, 0) != s->pid);
	if (!WIFSTOPPED(s->status))
		s->pid = 0;
}

static void run_child(struct saver *s, void *const addrs[MODEL_TENSORS], unsigned int lacks)
{
	struct rig own = {};

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	must(gmm_open(GMM_OPTS(gmm_opts, .device = "host", .threads = 1), &own.gmm));
	for (size_t i = 0; i < MODEL_TENSORS; i++)
		s->model.tensors[i] = adopted(&own, addrs[i], s->model.tensors[i].shape[0] * 4, 0);
	disk = (struct disk){ .lacks = lacks, .hurried = true };
	if (ptrace(PTRACE_TRACEME, 0, NULL, NULL))
		_exit(NO_PTRACE);
	raise(SIGSTOP);
	_exit(-gmm_save(own.gmm, scratch("m"), &s->model.list, SAVE_AS(s->sharded)));
}

/* Leaves it stopped after that many calls. Returns how many it made, which is fewer if it ended. */
static unsigned int start(struct rig *rig, struct saver *s, unsigned int lacks, unsigned int calls)
{
	void *addrs[MODEL_TENSORS];
	unsigned int stops = 0;

	for (size_t i = 0; i < MODEL_TENSORS; i++)
		addrs[i] = address(rig, s->model.tensors[i].id);
	s->pid = fork();
	must(s->pid < 0);
	if (!s->pid)
		run_child(s, addrs, lacks);
	/* A call stops it on entry and on exit. */
	for (await(s); s->pid && stops / 2 < calls; await(s), stops++)
		must(ptrace(PTRACE_SYSCALL, s->pid, NULL, NULL));
	return stops / 2;
}

static void finish(struct saver *s, bool killed)
{
	if (!s->pid)
		return;
	must(killed ? kill(s->pid, SIGKILL) : ptrace(PTRACE_DETACH, s->pid, NULL, NULL));
	await(s);
}

static size_t count_files(void)
{
	size_t count = 0;

	for (const char *at = listing(scratch("m")); *at; at++)
		count += *at == ' ';
	return count;
}

/* Which of the two goes on first, and whether each is killed instead. */
static const struct fate {
	int first;
	bool killed[2];
} fates[] = {
	{ 1, { false, false } }, { 0, { false, false } }, { 1, { false, true } },
	{ 0, { true, false } },	 { 1, { true, true } },
};

struct scene {
	struct model old;
	bool sharded;
	struct saver savers[2];
	unsigned int refusals;
};

/* Returns false if the first save has fewer than @at[0] calls. */
static bool play(struct __test_metadata *_metadata, struct rig *rig, struct scene *scene,
		 const struct fate *fate, const unsigned int at[2], unsigned int lacks)
{
	struct saver *savers = scene->savers;
	bool reached, replaced = false;

	/* Whatever the last round left, one save leaves only its own files. */
	disk_reset();
	OK(gmm_save(rig->gmm, scratch("m"), &scene->old.list, SAVE_AS(scene->sharded)));
	ASSERT_EQ(scene->sharded ? MODEL_TENSORS + 1 : 1, count_files())
	TH_LOG("%s", listing(scratch("m")));

	reached = start(rig, &savers[0], lacks, at[0]) == at[0];
	start(rig, &savers[1], lacks, at[1]);
	for (int turn = 0; turn < 2; turn++) {
		const int who = fate->first ^ turn;
		struct saver *s = &savers[who];
		int version;

		finish(s, fate->killed[who]);
		/* Only a rival that is still there may make a save fail. */
		if (WIFEXITED(s->status) && WEXITSTATUS(s->status)) {
			ASSERT_EQ(EEXIST, WEXITSTATUS(s->status));
			ASSERT_TRUE(!turn || who);
			scene->refusals++;
		}
		ASSERT_TRUE(WIFEXITED(s->status) || WTERMSIG(s->status) == SIGKILL);
		replaced |= !s->status;
		version = version_at(rig, scratch("m"));
		ASSERT_LE(replaced ? OLD + 1 : OLD, version)
		TH_LOG("fate %td, calls %u and %u: %s", fate - fates, at[0], at[1],
		       listing(scratch("m")));
	}
	return reached;
}

static void play_all(struct __test_metadata *_metadata, struct rig *rig, struct scene *scene,
		     unsigned int lacks)
{
	const char *pairs = getenv("GMM_TEST_PAIRS");
	unsigned int calls, stride, at[2] = {};
	bool reached = true;

	model_init(rig, &scene->old, OLD);
	for (int i = 0; i < 2; i++)
		model_init(rig, &scene->savers[i].model, OLD + 1 + i);
	OK(gmm_save(rig->gmm, scratch("m/"), &scene->old.list, SAVE_AS(scene->sharded)));
	calls = start(rig, &scene->savers[1], lacks, ~0U);
	if (WEXITSTATUS(scene->savers[1].status) == NO_PTRACE)
		SKIP(return, "needs ptrace()");
	ASSERT_LT(30, calls);
	stride = pairs ? strtoul(pairs, NULL, 10) : calls;
	ASSERT_LT(0, stride);

	for (; reached; at[0]++) {
		for (size_t f = 0; f < ARRAY_SIZE(fates); f++) {
			at[1] = pattern_word(f + 1, at[0]) / 7 % stride;
			for (; at[1] < calls; at[1] += stride)
				reached = play(_metadata, rig, scene, &fates[f], at, lacks);
		}
	}
	EXPECT_LT(0, scene->refusals);
}

#define ONE false
#define SHARDS true
#define TWO_AT_A_TIME(old, a, b, lacks)                                                           \
	TEST_F_TIMEOUT(concurrent, old##_replaced_by_##a##_and_##b, 1800)                         \
	{                                                                                         \
		play_all(_metadata, RIG,                                                          \
			 &(struct scene){ .sharded = (old),                                       \
					  .savers = { { .sharded = (a) }, { .sharded = (b) } } }, \
			 lacks);                                                                  \
	}

TWO_AT_A_TIME(ONE, SHARDS, ONE, 0)
TWO_AT_A_TIME(ONE, ONE, SHARDS, NO_TMPFILE)
TWO_AT_A_TIME(ONE, SHARDS, SHARDS, NO_TMPFILE)
TWO_AT_A_TIME(SHARDS, ONE, SHARDS, 0)
TWO_AT_A_TIME(SHARDS, SHARDS, ONE, NO_TMPFILE)
TWO_AT_A_TIME(SHARDS, SHARDS, SHARDS, 0)

TEST_HARNESS_MAIN
