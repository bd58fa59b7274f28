// SPDX-License-Identifier: GPL-2.0
/* Building an entry of the shared cache, beside other builders and writers. */
#include <signal.h>
#include <sys/file.h>
#include <time.h>

#include "shared_fixture.h"

/* usleep() replaces libc's, and returns at once while this is set. */
static _Atomic bool hurried;

int usleep(useconds_t us)
{
	return hurried ? 0 :
			 nanosleep(&(struct timespec){ us / 1000000, us % 1000000 * 1000L }, NULL);
}

static int sleep_a_little(void *arg, uint64_t done, uint64_t total)
{
	return usleep(30000);
}

TEST_F(shared, of_those_who_miss_at_once_one_makes_the_entry)
{
	int outcomes[WRONG_DATA + 1] = {};
	pid_t pids[4];

	model(RIG, "a", 1);
	for (size_t i = 0; i < ARRAY_SIZE(pids); i++)
		pids[i] = fork_loader("a", 1, sleep_a_little);
	for (size_t i = 0; i < ARRAY_SIZE(pids); i++) {
		unsigned int outcome = outcome_of(pids[i]);

		ASSERT_LT(outcome, ARRAY_SIZE(outcomes));
		outcomes[outcome]++;
	}
	EXPECT_EQ(1, outcomes[ADDED]);
	EXPECT_EQ(3, outcomes[HIT]);
}

static int stop_when_sized(void *arg, uint64_t done, uint64_t total)
{
	return done ? 0 : raise(SIGSTOP);
}

/* Its unfinished entry has its full length, and no data. */
static pid_t stopped_builder(const char *name)
{
	pid_t pid = fork_loader(name, 1, stop_when_sized);
	int status;

	if (waitpid(pid, &status, WUNTRACED) != pid || !WIFSTOPPED(status))
		abort();
	return pid;
}

static int kill_builder(void *pid, uint64_t done, uint64_t total)
{
	if (*(pid_t *)pid && !kill(*(pid_t *)pid, SIGKILL))
		waitpid(*(pid_t *)pid, NULL, 0);
	*(pid_t *)pid = 0;
	return 0;
}

static int cancel(void *arg, uint64_t done, uint64_t total)
{
	return 1;
}

TEST_F(shared, an_unfinished_entry_is_never_attached_and_counts_against_the_budget)
{
	char draft[PATH_MAX];
	pid_t builder;

	model(RIG, "a", 1);
	model(RIG, "b", 2);
	builder = stopped_builder("a");
	EXPECT_STREQ("", listing());
	EXPECT_EQ(BYPASSED, load_with(RIG, "b", 2, NULL, BUDGET(ROOM_FOR(1))));
	EXPECT_NE(NULL, strstr(reason, "are being made"));
	FAILS(ECANCELED, "cancelled",
	      load_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .progress = cancel), NULL));

	EXPECT_EQ(1, files_like("*", draft));
	EXPECT_EQ(0, utimensat(AT_FDCWD, draft, (struct timespec[]){ { 1 }, { 1 } }, 0));
	EXPECT_EQ(BYPASSED, load(RIG, "a", 1));
	EXPECT_NE(NULL, strstr(reason, "stalled"));

	kill(builder, SIGCONT);
	EXPECT_EQ(ADDED, outcome_of(builder));
	EXPECT_EQ(HIT, load(RIG, "a", 1));
}

TEST_F(shared, a_killed_builder_leaves_nothing_in_the_way)
{
	pid_t builder;

	model(RIG, "a", 1);
	builder = stopped_builder("a");
	kill_builder(&builder, 0, 0);
	EXPECT_EQ(1, files_like("*.draft", NULL));
	OK(gmm_shared_prune(NULL, NULL, NULL));
	EXPECT_EQ(0, files_like("*", NULL));

	/* Whoever is waiting for it takes over. */
	builder = stopped_builder("a");
	EXPECT_EQ(ADDED, load_with(RIG, "a", 1,
				   GMM_OPTS(gmm_load_opts, .progress = kill_builder,
					    .progress_arg = &builder),
				   NULL));
	kill_builder(&builder, 0, 0);
	EXPECT_EQ(1, files_like("*", NULL));
}

static int cancel_soon(void *calls, uint64_t done, uint64_t total)
{
	return ++*(int *)calls > 3;
}

/* These are the locks that a process can hold when it is stopped. */
TEST_F(shared, a_lock_that_is_never_released_hangs_nobody)
{
	int calls = 0, dir, entry;
	char path[PATH_MAX];

	model(RIG, "a", 1);
	model(RIG, "b", 2);
	EXPECT_EQ(ADDED, load(RIG, "a", 1));
	ASSERT_EQ(1, files_like("*", path));
	entry = open(path, O_RDONLY);
	dir = open(cache, O_RDONLY);
	ASSERT_EQ(0, flock(entry, LOCK_EX) || flock(dir, LOCK_EX));

	hurried = true;
	EXPECT_EQ(HIT, load(RIG, "a", 1));
	BYPASSES("locked the directory has stalled", load(RIG, "b", 2));
	FAILS(ECANCELED, "cancelled",
	      load_with(RIG, "b", 2,
			GMM_OPTS(gmm_load_opts, .progress = cancel_soon, .progress_arg = &calls),
			NULL));
	EXPECT_STREQ("a*", listing());
	OK(gmm_shared_remove(NULL, NULL, NULL, NULL));
	EXPECT_EQ(0, files_like("*", NULL));
	close(entry);
	close(dir);
}

static int overwrite_once(void *done_already, uint64_t done, uint64_t total)
{
	if (!done && !(*(int *)done_already)++) {
		overwrite(scratch("a"), 2);
		utimensat(AT_FDCWD, scratch("a"), (struct timespec[]){ { 1 }, { 1 } }, 0);
	}
	return 0;
}

TEST_F(shared, a_file_that_is_written_meanwhile_gives_an_ordinary_load)
{
	model(RIG, "a", 1);
	BYPASSES("written to", load_with(RIG, "a", 2,
					 GMM_OPTS(gmm_load_opts, .progress = overwrite_once,
						  .progress_arg = &(int){ 0 }),
					 NULL));
}

static int follow(void *arg, uint64_t done, uint64_t total)
{
	uint64_t *last = arg;
	bool fell = done < *last || total != BYTES;

	*last = done;
	return fell;
}

TEST_F(shared, progress_rises_to_the_end_and_can_cancel)
{
	model(RIG, "a", 1);
	FAILS(ECANCELED, "cancelled",
	      load_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .progress = cancel), NULL));
	EXPECT_EQ(0, files_like("*", NULL));

	for (int turn = 0; turn < 4; turn++) {
		uint64_t last = 0;

		if (turn == 2)
			OK(gmm_shared_remove(NULL, NULL, NULL, NULL));
		EXPECT_EQ(turn % 2 ? HIT : ADDED,
			  load_with(RIG, "a", 1,
				    GMM_OPTS(gmm_load_opts, .place = turn / 2, .progress = follow,
					     .progress_arg = &last),
				    NULL));
		EXPECT_EQ(BYTES, last);
	}
}

TEST_HARNESS_MAIN
