// SPDX-License-Identifier: GPL-2.0
/* Deterministic races: userfaultfd stops an ioctl at a chosen page while the test acts. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include <linux/userfaultfd.h>

#include "harness.h"

#define LENGTH (2 * PAGE)

/* An ioctl on two shared pages, which waits at the second until race_finish(). */
struct race {
	struct client client;
	char *memory;
	int memfd;
	int uffd;
	pthread_t thread;
	uint64_t handle;
	int result;
};

static bool race_init(struct race *r)
{
	struct uffdio_api api = { UFFD_API, UFFD_FEATURE_MINOR_SHMEM };

	r->client = client_open();
	r->memfd = make_memfd(LENGTH);
	r->memory = map_shared(NULL, LENGTH, r->memfd);
	r->uffd = (int)syscall(SYS_userfaultfd, O_NONBLOCK);
	return r->uffd >= 0 && !ioctl(r->uffd, UFFDIO_API, &api);
}

#define RACE_INIT(r)                                                           \
	do {                                                                   \
		if (!race_init(r))                                             \
			SKIP(return, "needs root, and userfaultfd for shmem"); \
	} while (0)

/* Returns false if the call ended without waiting. */
static bool race_start(struct race *r, void *(*call)(void *))
{
	struct uffdio_register trap = { { (uintptr_t)r->memory + PAGE, PAGE },
					UFFDIO_REGISTER_MODE_MINOR };
	struct uffd_msg fault;

	MUST(!ioctl(r->uffd, UFFDIO_REGISTER, &trap));
	MUST(!madvise(r->memory, LENGTH, MADV_DONTNEED));
	MUST(!pthread_create(&r->thread, NULL, call, r));
	while (read(r->uffd, &fault, sizeof(fault)) != sizeof(fault)) {
		if (!pthread_tryjoin_np(r->thread, NULL))
			return false;
		usleep(1000);
	}
	return true;
}

static int race_finish(struct race *r)
{
	MUST(!close(r->uffd) && !pthread_join(r->thread, NULL));
	return r->result;
}

static void *call_revalidate(void *arg)
{
	struct race *r = arg;

	r->result = client_revalidate(&r->client, &r->handle);
	return NULL;
}

static void *call_track(void *arg)
{
	struct gmm_ioc_track cmd;
	struct race *r = arg;

	r->result = client_track(&r->client, r->memory, LENGTH, 0, &cmd);
	r->handle = cmd.handle;
	return NULL;
}

static void start_revalidation(struct race *r)
{
	r->handle = client_pin(&r->client, r->memory, LENGTH);
	MUST(race_start(r, call_revalidate));
}

#define START_TRACK(r)                                                                            \
	do {                                                                                      \
		if (!race_start(r, call_track))                                                   \
			SKIP(return, "this kernel's long-term pins do not wait for userfaultfd"); \
	} while (0)

TEST(a_change_to_a_compared_page_leaves_the_slot_suspect)
{
	uint64_t epoch;
	struct race r;

	RACE_INIT(&r);
	start_revalidation(&r);
	punch(r.memfd, 0, PAGE);
	epoch = client_epoch(&r.client);
	EXPECT_EQ(GMM_VERDICT_SAME, race_finish(&r));
	EXPECT_EQ(GMM_SLOT_SUSPECT, client_state(&r.client, r.handle));
	EXPECT_EQ(epoch + 1, client_epoch(&r.client));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&r.client, &r.handle));
}

TEST(an_unmap_of_a_compared_page_is_the_verdict)
{
	struct race r;

	RACE_INIT(&r);
	start_revalidation(&r);
	map_shared(r.memory, PAGE, r.memfd);
	EXPECT_EQ(GMM_VERDICT_UNMAPPED, race_finish(&r));
	EXPECT_TRUE(EVENTUALLY(!vm_pin()));
}

TEST(untrack_does_not_wait_for_a_comparison)
{
	uint64_t next;
	struct race r;

	RACE_INIT(&r);
	start_revalidation(&r);
	EXPECT_EQ(0, client_untrack(&r.client, r.handle));
	next = client_watch(&r.client, r.memory, PAGE);
	EXPECT_EQ(-ENOENT, race_finish(&r));
	EXPECT_EQ(next, client_word(&r.client, r.handle));
	EXPECT_EQ(0, vm_pin());
}

TEST(a_change_during_the_pin_starts_the_range_suspect)
{
	struct race r;

	RACE_INIT(&r);
	START_TRACK(&r);
	punch(r.memfd, 0, PAGE);
	ASSERT_EQ(0, race_finish(&r));
	EXPECT_EQ(1, client_epoch(&r.client));
	EXPECT_EQ(GMM_VERDICT_REPLACED, client_check(&r.client, &r.handle));
}

TEST(an_unmap_during_the_pin_starts_the_range_stale)
{
	struct race r;

	RACE_INIT(&r);
	START_TRACK(&r);
	map_shared(r.memory, PAGE, r.memfd);
	ASSERT_EQ(0, race_finish(&r));
	EXPECT_EQ(GMM_SLOT_STALE, client_state(&r.client, r.handle));
	EXPECT_TRUE(EVENTUALLY(!vm_pin()));
}

/* The parent shares the userfaultfd and keeps it open, so only the signal can end the wait. */
static void expect_killable(struct __test_metadata *_metadata, bool revalidate)
{
	long pins = in_guest() ? system_pins() : 0;
	pid_t child = (pid_t)syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
	struct race r;
	int status;

	if (!child) {
		if (!race_init(&r))
			_exit(KSFT_SKIP);
		if (revalidate)
			start_revalidation(&r);
		else if (!race_start(&r, call_track))
			_exit(KSFT_SKIP);
		kill(getpid(), SIGKILL);
	}
	status = wait_for(child);
	if (status == KSFT_SKIP)
		SKIP(return, "userfaultfd cannot stall the call here");
	EXPECT_EQ(128 + SIGKILL, status);
	EXPECT_TRUE(!in_guest() || EVENTUALLY(system_pins() == pins));
}

TEST(a_stalled_track_can_be_killed)
{
	expect_killable(_metadata, false);
}

TEST(a_stalled_revalidation_can_be_killed)
{
	expect_killable(_metadata, true);
}

static void ignore(int number)
{
}

/* An address space's first notifier locks every mapping, and gives up on any signal. */
TEST(a_handled_signal_does_not_fail_a_track)
{
	const struct sigaction action = { .sa_handler = ignore };
	char *memory = map_private(NULL, PAGE);

	for (int i = 0; i < 100; i++)
		MUST(mmap(NULL, PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
	for (int i = 0; i < 30; i++) {
		pid_t child = fork();

		if (!child) {
			const struct itimerval soon = { .it_value.tv_usec = 1 + 2 * i * i };
			struct client c = client_open();
			struct gmm_ioc_track cmd;

			MUST(!sigaction(SIGALRM, &action, NULL));
			MUST(!setitimer(ITIMER_REAL, &soon, NULL));
			_exit(-client_track(&c, memory, 1, 0, &cmd));
		}
		ASSERT_EQ(0, wait_for(child));
	}
}

TEST_HARNESS_MAIN
