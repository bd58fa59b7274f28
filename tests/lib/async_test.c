// SPDX-License-Identifier: GPL-2.0
/* Saves in the background. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "fixture.h"
#include "saved.h"

SAVE_FIXTURE(async, GMM_OPTS(gmm_opts, .threads = 3))

static _Atomic unsigned int pause_ms;
static pthread_t caller;

/* Holds up every thread but the test's own. */
static void linger(const char *call, size_t size)
{
	while (pause_ms && !pthread_equal(pthread_self(), caller) && !strcmp(call, "create")) {
		unsigned int left = pause_ms;

		usleep(1000);
		if (left)
			atomic_compare_exchange_strong(&pause_ms, &left, left - 1);
	}
}

/* Until resume(), or for @ms at most. */
static void pause_saves(unsigned int ms)
{
	caller = pthread_self();
	pause_ms = ms;
	disk.hook = linger;
}

static void resume(void)
{
	pause_ms = 0;
}

#define UNTIL_RESUMED 20000

TEST_F(async, later_changes_do_not_reach_the_file)
{
	struct gmm_saving *saving;
	uint32_t caveats = ~0U;
	struct model model;

	model_init(RIG, &model, 1);
	pause_saves(UNTIL_RESUMED);
	OK(gmm_save_async(STREAM, scratch("a"), &model.list, SAVE_OPTS(.caveats = &caveats),
			  &saving));
	memset(address(RIG, model.tensors[0].id), 0, 100);
	OK(gmm_fill(STREAM, &model.tensors[1], &(uint32_t){ 0 }));
	OK(gmm_stream_sync(STREAM));
	OK(gmm_free(GMM, model.tensors[2].id));
	memset(&model, 0xff, sizeof(model));
	EXPECT_EQ(-EAGAIN, gmm_saving_poll(saving));
	EXPECT_EQ(0, scratch_files());

	resume();
	while (gmm_saving_poll(saving) == -EAGAIN)
		usleep(1000);
	EXPECT_EQ(1, version_at(RIG, scratch("a")));
	OK(gmm_saving_wait(saving));
	EXPECT_EQ(0, caveats);
}

TEST_F(async, the_files_are_those_of_a_blocking_save)
{
	struct gmm_tensor base = patterned(RIG, 5 * MIB, GMM_DEVICE, 1);
	const struct gmm_list *list =
		LIST(NAMES("a", "b", "c", "tie"), { base.id, 1, GMM_U8, 1, { 3 }, { 2 } },
		     { base.id, 0, GMM_F64, 2, { 90, 700 }, { 1, 90 } }, base, base);
	struct gmm_saving *saving;

	for (uint64_t shard_size = 0; shard_size <= 1; shard_size++) {
		const struct gmm_save_opts *opts =
			SAVE_OPTS(.shard_size = shard_size, .metadata = NAMES("k", "v", NULL));

		OK(gmm_save(GMM, scratch("1"), list, opts));
		OK(gmm_save_async(STREAM, scratch("2"), list, opts, &saving));
		OK(gmm_saving_wait(saving));
		EXPECT_TRUE(same_contents(scratch("1"), scratch("2")));
		remove_tree(scratch("1"));
		remove_tree(scratch("2"));
	}
}

/* gmm does not know that the kernel writes the tensor, which only the stream's order covers. */
TEST_F(async, the_snapshot_follows_the_streams_work)
{
	struct gmm_tensor x = filled_on(RIG, STREAM, 64, 1), seen = words_at(0, 0, 4);
	uint32_t *wrong = verdict(RIG);
	struct gmm_saving *saving;
	struct gmm_list *loaded;

	OK(gmm_lookup(GMM, wrong, &seen.id, &seen.offset));
	gate_close(RIG, 100);
	OK(queue_expect(RIG, STREAM, x, 2, wrong));
	OK(gmm_save_async(STREAM, scratch("a"), LIST(NAMES("t"), seen), NULL, &saving));
	OK(gmm_saving_wait(saving));
	OK(gmm_load(GMM, scratch("a"), NULL, &loaded));
	EXPECT_NE(0, *(uint32_t *)address(RIG, loaded->tensors[0].id));
	gmm_list_release(loaded);
}

TEST_F(async, saves_commit_in_the_order_of_the_calls)
{
	struct gmm_saving *savings[4];
	struct model model;

	pause_saves(UNTIL_RESUMED);
	for (int i = 0; i < 4; i++) {
		model_init(RIG, &model, i + 1);
		/* Only the first makes the folder that the others name. */
		OK(gmm_save_async(STREAM, scratch("m"), &model.list,
				  SAVE_OPTS(.shard_size = i % 2 ? 0 : MODEL_SHARD), &savings[i]));
	}
	resume();
	for (int i = 4; i--;) {
		OK(gmm_saving_wait(savings[i]));
		EXPECT_EQ(4, version_at(RIG, scratch("m")));
	}
	EXPECT_STREQ("model.safetensors ", listing(scratch("m")));
}

TEST_F(async, a_blocking_save_waits_only_for_its_own_path)
{
	struct gmm_saving *saving;
	struct model old, new;

	model_init(RIG, &old, 1);
	model_init(RIG, &new, 2);
	pause_saves(UNTIL_RESUMED);
	OK(gmm_save_async(STREAM, scratch("a"), &old.list, NULL, &saving));
	OK(gmm_save(GMM, scratch("ab"), &new.list, NULL));
	EXPECT_EQ(-EAGAIN, gmm_saving_poll(saving));
	resume();
	OK(gmm_saving_wait(saving));

	ASSERT_EQ(0, symlink(".", scratch("link")));
	for (int writer = 0; writer < 2; writer++) {
		pause_ms = 200;
		OK(gmm_save_async(STREAM, scratch(""), &old.list, NULL, &saving));
		OK(writer ? model_write(RIG, scratch("link"), &new, NULL) :
			    gmm_save(GMM, scratch("link/model.safetensors"), &new.list, NULL));
		OK(gmm_saving_wait(saving));
		EXPECT_EQ(2, version_at(RIG, scratch("")));
	}
}

TEST_F(async, so_does_the_commit_of_a_writer_that_began_earlier)
{
	struct gmm_saving *saving;
	struct gmm_writer *writer;
	struct model old, new;

	model_init(RIG, &old, 1);
	model_init(RIG, &new, 2);
	OK(gmm_writer_create(GMM, scratch("a"), new.entries, MODEL_TENSORS, NULL, &writer));
	for (size_t i = 0; i < MODEL_TENSORS; i++)
		OK(gmm_writer_write_tensor(writer, i, &new.tensors[i]));
	pause_saves(200);
	OK(gmm_save_async(STREAM, scratch("a"), &old.list, NULL, &saving));
	OK(gmm_writer_commit(writer));
	OK(gmm_saving_wait(saving));
	EXPECT_EQ(2, version_at(RIG, scratch("a")));
}

TEST_F(async, over_budget_it_blocks_and_keeps_the_order)
{
	uint32_t caveats = 0;
	const struct gmm_save_opts *opts =
		SAVE_OPTS(.snapshot_bytes = 400 * KIB, .caveats = &caveats);
	struct gmm_saving *first, *second;
	struct model old, new;

	model_init(RIG, &old, 1);
	model_init(RIG, &new, 2);
	pause_saves(UNTIL_RESUMED);
	OK(gmm_save_async(STREAM, scratch("a"), &old.list, opts, &first));
	pause_ms = 300;
	OK(gmm_save_async(STREAM, scratch("a"), &new.list, opts, &second));
	EXPECT_EQ(2, version_at(RIG, scratch("a")));
	OK(gmm_saving_wait(second));
	EXPECT_EQ(GMM_SAVED_BLOCKING, caveats);

	/* The budget is back, although nobody has waited for the first. */
	OK(gmm_save_async(STREAM, scratch("a"), &old.list, opts, &second));
	OK(gmm_saving_wait(second));
	EXPECT_EQ(0, caveats);
	OK(gmm_saving_wait(first));
}

TEST_F(async, so_it_does_when_the_pool_is_full)
{
	struct gmm_tensor one = patterned(RIG, 4, GMM_HOST, 1);
	struct gmm_saving *saving;
	uint32_t caveats = 0;

	one.shape[0] = 2 * MIB;
	one.strides[0] = 0;
	OK(gmm_pool_set_limit(GMM, GMM_HOST, pool_info(RIG, GMM_HOST).reserved));
	OK(gmm_save_async(STREAM, scratch("a"), LIST(NAMES("t"), one),
			  SAVE_OPTS(.caveats = &caveats), &saving));
	EXPECT_EQ(0, gmm_saving_poll(saving));
	OK(gmm_saving_wait(saving));
	EXPECT_EQ(GMM_SAVED_BLOCKING, caveats);
}

TEST_F(async, the_handle_reports_errors)
{
	struct gmm_saving *failing, *next;
	struct model model;
	uint64_t used;

	model_init(RIG, &model, 1);
	used = pool_info(RIG, GMM_HOST).used;
	FAILS(EEXIST, "named \"x\"",
	      gmm_save_async(STREAM, scratch("a"),
			     LIST(NAMES("x", "x"), model.tensors[0], model.tensors[1]), NULL,
			     &next));
	disk.accident = DISK_FULL;
	disk.accident_at = 1;
	pause_saves(UNTIL_RESUMED);
	OK(gmm_save_async(STREAM, scratch("a"), &model.list, NULL, &failing));
	OK(gmm_save_async(STREAM, scratch("b"), &model.list, NULL, &next));
	resume();
	OK(gmm_saving_wait(next));
	FAILS(ENOSPC, "/a: cannot create a file in its directory: No space",
	      gmm_saving_wait(failing));
	EXPECT_STREQ("b ", listing(scratch("")));
	EXPECT_EQ(used, pool_info(RIG, GMM_HOST).used);
}

TEST_F(async, a_failure_that_nobody_waits_for_fails_the_next_save)
{
	struct gmm_saving *failing, *next;
	struct model model;

	model_init(RIG, &model, 1);
	for (int kind = 0; kind < 3; kind++) {
		int ret;

		OK(gmm_save_async(STREAM, scratch("nowhere/a"), &model.list, NULL, &failing));
		while (gmm_saving_poll(failing) == -EAGAIN)
			usleep(1000);
		if (kind == 0)
			ret = gmm_save(GMM, scratch("b"), &model.list, NULL);
		else if (kind == 1)
			ret = gmm_save_async(STREAM, scratch("b"), &model.list, NULL, &next);
		else
			ret = model_write(RIG, scratch("b"), &model, NULL);
		FAILS(ENOENT, "an earlier asynchronous save failed", ret);
		EXPECT_MESSAGE("nowhere/a");
		EXPECT_EQ(0, scratch_files());

		OK(gmm_save(GMM, scratch("b"), &model.list, NULL));
		FAILS(ENOENT, "nowhere/a", gmm_saving_wait(failing));
		remove_tree(scratch("b"));
	}
}

static int cancel(void *arg, uint64_t done, uint64_t total)
{
	return 1;
}

TEST_F(async, but_a_cancellation_does_not)
{
	struct gmm_saving *saving;
	struct model model;

	model_init(RIG, &model, 1);
	OK(gmm_save_async(STREAM, scratch("a"), &model.list, SAVE_OPTS(.progress = cancel),
			  &saving));
	OK(gmm_save(GMM, scratch("a"), &model.list, NULL));
	FAILS(ECANCELED, "cancelled", gmm_saving_wait(saving));
}

TEST_F(async, at_most_one_finished_snapshot_keeps_its_memory)
{
	const size_t size = RIG->gpu ? 170 * MIB : 20 * MIB;
	struct gmm_tensor zeroes = adopted(RIG, map(NULL, size), size, GMM_ADOPT_TRUSTED);
	const uint64_t before = pool_info(RIG, GMM_HOST).reserved;
	struct gmm_saving *savings[3];
	uint32_t caveats = 0;

	disk.sparse = true;
	disk.lacks = NO_FALLOCATE;
	pause_saves(UNTIL_RESUMED);
	for (size_t i = 0; i < ARRAY_SIZE(savings); i++)
		OK(gmm_save_async(STREAM, scratch("a"), LIST(NAMES("t"), zeroes),
				  SAVE_OPTS(.caveats = &caveats), &savings[i]));
	resume();
	for (size_t i = 0; i < ARRAY_SIZE(savings); i++)
		OK(gmm_saving_wait(savings[i]));
	if (caveats)
		SKIP(return, "there is too little memory for three snapshots");
	EXPECT_GT(before + (pool_info(RIG, GMM_HOST).pinned ? 2 : 1) * size,
		  pool_info(RIG, GMM_HOST).reserved);
}

TEST_F(async, closing_waits_and_a_relative_path_stays_put)
{
	struct gmm_saving *saving;
	struct model model;
	int status;

	model_init(RIG, &model, 1);
	ASSERT_EQ(0, mkdir(scratch("elsewhere"), 0777) || chdir(scratch("")));
	pause_saves(UNTIL_RESUMED);
	OK(gmm_save_async(STREAM, "a", &model.list, NULL, &saving));
	OK(gmm_save_async(STREAM, "b", &model.list, NULL, &saving));
	ASSERT_EQ(0, chdir("elsewhere"));
	if (!fork())
		_exit(gmm_saving_poll(saving) != -ECHILD || gmm_saving_wait(saving) != -ECHILD);
	wait(&status);
	EXPECT_EQ(0, status);

	pause_ms = 100;
	rig_close(RIG);
	EXPECT_STREQ("a b elsewhere ", listing(scratch("")));
}

/* The state of a child process that ends without waiting for its saves. */
static struct child {
	struct rig rig;
	struct model model;
	struct gmm_saving *saving;
} child;

static void start_save(struct child *c, const char *name, gmm_progress_fn progress)
{
	if (!c->rig.gmm) {
		rig_open(&c->rig, NULL);
		model_init(&c->rig, &c->model, 1);
	}
	if (gmm_save_async(c->rig.stream, scratch(name), &c->model.list,
			   SAVE_OPTS(.progress = progress), &c->saving))
		_exit(1);
}

/* Runs @body and exit() in a child whose saves are slow to start. Returns its standard error. */
static const char *in_child(void (*body)(void))
{
	static char printed[4096];
	int status, fds[2];
	ssize_t length;

	scratch("");
	if (pipe(fds))
		return "no pipe";
	fflush(NULL);
	if (!fork()) {
		dup2(fds[1], STDERR_FILENO);
		alarm(20);
		pause_saves(500);
		body();
		exit(0);
	}
	close(fds[1]);
	wait(&status);
	length = read(fds[0], printed, sizeof(printed) - 1);
	close(fds[0]);
	printed[length > 0 ? length : 0] = '\0';
	return status ? "the child failed" : printed;
}

static void save_in_two_contexts(void)
{
	static struct child other;

	start_save(&child, "a", cancel);
	start_save(&other, "b", cancel);
}

TEST(exit_waits_and_calls_no_callback)
{
	EXPECT_STREQ("", in_child(save_in_two_contexts));
	EXPECT_STREQ("a b ", listing(scratch("")));
	scratch_remove();
}

static void fail_to_save(void)
{
	start_save(&child, "nowhere/a\x1b", NULL);
}

static void fail_and_close(void)
{
	fail_to_save();
	rig_close(&child.rig);
	_exit(0);
}

static void *exit_soon(void *arg)
{
	usleep(100000);
	exit(0);
}

static void fail_while_waiting(void)
{
	pthread_t thread;

	start_save(&child, "a", NULL);
	fail_to_save();
	pthread_create(&thread, NULL, exit_soon, NULL);
	pthread_detach(thread);
	gmm_saving_wait(child.saving);
	pause();
}

TEST(a_last_failure_that_is_not_returned_is_printed)
{
	const char *wanted = "nowhere/a\\x1b: cannot open its directory: No such file";

	EXPECT_NE(NULL, strstr(in_child(fail_to_save), wanted));
	EXPECT_NE(NULL, strstr(in_child(fail_and_close), wanted));
	EXPECT_NE(NULL, strstr(in_child(fail_while_waiting), wanted));
	scratch_remove();
}

static int exit_now(void *arg, uint64_t done, uint64_t total)
{
	exit(0);
}

static void exit_from_callback(void)
{
	start_save(&child, "a", exit_now);
	pause();
}

TEST(exit_from_a_callback_does_not_hang)
{
	EXPECT_NE(NULL, strstr(in_child(exit_from_callback), "/a: the process is exiting"));
	scratch_remove();
}

static void stall(const char *call, size_t size)
{
	while (!pthread_equal(pthread_self(), caller))
		pause();
}

static void save_and_stall(void)
{
	disk.hook = stall;
	start_save(&child, "a", NULL);
	disk.hurried = true;
}

TEST(exit_gives_up_on_a_save_that_makes_no_progress)
{
	EXPECT_NE(NULL, strstr(in_child(save_and_stall), "/a: the process is exiting"));
	scratch_remove();
}

static void on_signal(int number)
{
	exit(0); /* NOLINT(bugprone-signal-handler): programs do this */
}

static void exit_from_signal_handler(void)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM };
	timer_t timer;

	start_save(&child, "a", NULL);
	start_save(&child, "b", NULL);
	start_save(&child, "c", NULL);
	signal(SIGTERM, on_signal);
	timer_create(CLOCK_MONOTONIC, &event, &timer);
	timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 100000000 }, NULL);
	gmm_saving_wait(child.saving);
	pause();
}

TEST(exit_from_a_signal_handler_during_a_wait_does_not_hang)
{
#ifdef __SANITIZE_THREAD__
	SKIP(return, "ThreadSanitizer reports exit() in a signal handler");
#endif
	EXPECT_STREQ("", in_child(exit_from_signal_handler));
	EXPECT_STREQ("a b c ", listing(scratch("")));
	scratch_remove();
}

static void save_last(void)
{
	pause_saves(200);
	start_save(&child, "b", NULL);
}

static void save_from_exit_handler(void)
{
	rig_open(&child.rig, NULL);
	model_init(&child.rig, &child.model, 1);
	atexit(save_last);
	start_save(&child, "a", NULL);
}

TEST(a_save_from_a_later_exit_handler_is_not_lost)
{
	EXPECT_STREQ("", in_child(save_from_exit_handler));
	EXPECT_STREQ("a b ", listing(scratch("")));
	scratch_remove();
}

TEST_HARNESS_MAIN
