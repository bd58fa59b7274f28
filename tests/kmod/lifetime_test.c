// SPDX-License-Identifier: GPL-2.0
/* An fd serves one address space, and nothing outlives it. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "harness.h"
#include "observer.h"

#define INHERITED "GMM_TEST_INHERITED_FD"

static bool is_useless(int fd)
{
	struct pollfd event = { fd, POLLIN };
	struct client c = { fd };
	uint64_t word = 0;
	struct gmm_ioc_track cmd;

	return client_track(&c, &word, 1, 0, &cmd) == -EPERM &&
	       client_revalidate(&c, &word) == -EPERM && client_untrack(&c, word) == -EPERM &&
	       mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0) == MAP_FAILED && errno == EPERM &&
	       read(fd, &word, sizeof(word)) == -1 && errno == EPERM && poll(&event, 1, 0) == 1 &&
	       event.revents == POLLERR;
}

/* This program is its own image for the exec test. */
static void __attribute__((constructor)) after_exec(void)
{
	const char *fd = getenv(INHERITED);
	struct client c;

	if (!fd)
		return;
	c.fd = (int)strtol(fd, NULL, 10);
	_exit(!is_useless(c.fd) || client_figure(&c, "gmm-pinned-bytes:"));
}

union fd_control {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

/* Returns the fd of a process that has pinned some pages and now waits to be killed. */
static int fd_from_child(pid_t *child)
{
	union fd_control control = { { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr msg = { .msg_control = &control, .msg_controllen = sizeof(control) };
	int pair[2], fd;

	MUST(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
	*child = fork();
	if (!*child) {
		struct client c = client_open();

		client_pin(&c, map_private(NULL, 8 * PAGE), 8 * PAGE);
		memcpy(CMSG_DATA(&control.header), &c.fd, sizeof(c.fd));
		MUST(!sendmsg(pair[1], &msg, 0));
		_exit(pause());
	}
	close(pair[1]);
	MUST(!recvmsg(pair[0], &msg, 0) && msg.msg_controllen);
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	return fd;
}

TEST(a_child_gets_no_table_and_a_useless_fd)
{
	struct client c = client_open();
	char *memory = map_private(NULL, PAGE);
	uint64_t handle = client_pin(&c, memory, PAGE);
	pid_t child;

	EXPECT_EQ(-1, madvise(c.table, c.info.table_size, MADV_DOFORK));
	child = fork();
	if (!child) {
		MUST(msync(c.table, PAGE, MS_ASYNC) && errno == ENOMEM);
		MUST(is_useless(c.fd) && !vm_pin());
		c = client_open();
		client_pin(&c, memory, PAGE);
		_exit(munmap(memory, PAGE));
	}
	EXPECT_EQ(0, wait_for(child));
	EXPECT_EQ(GMM_VERDICT_SAME, client_check(&c, &handle));
	EXPECT_EQ(PAGE, vm_pin());
}

TEST(exec_ends_the_ranges_and_the_fds_use)
{
	pid_t child = fork();

	if (!child) {
		struct client c = client_open();
		char number[16];

		client_pin(&c, map_private(NULL, PAGE), PAGE);
		snprintf(number, sizeof(number), "%d", c.fd);
		setenv(INHERITED, number, 1);
		_exit(execl("/proc/self/exe", "lifetime", NULL));
	}
	EXPECT_EQ(0, wait_for(child));
}

TEST(an_inherited_fd_shows_its_figures_only_to_who_may_see_the_opener)
{
	struct client c = client_open();
	pid_t child;

	NEED_ROOT();
	child = fork();
	if (!child) {
		MUST(client_figure(&c, "gmm-ranges:") == 0);
		become(ALICE);
		_exit(client_figure(&c, "gmm-ranges:") != -1);
	}
	EXPECT_EQ(0, wait_for(child));
}

TEST(a_passed_fd_is_useless)
{
	pid_t child;
	int fd = fd_from_child(&child);

	EXPECT_TRUE(is_useless(fd));
	kill(child, SIGKILL);
	wait_for(child);
	EXPECT_TRUE(is_useless(fd));
}

TEST(kill_returns_the_pins_while_another_process_holds_the_fd)
{
	pid_t child;
	long pins;

	NEED_GUEST();
	pins = system_pins();
	fd_from_child(&child);
	EXPECT_EQ(pins + 8, system_pins());
	kill(child, SIGKILL);
	wait_for(child);
	EXPECT_TRUE(EVENTUALLY(system_pins() == pins));
	EXPECT_EQ(0, observe(observer_open(), GMM_CMD_CONTEXT_GET, child).count);
}

TEST(exit_leaves_nothing)
{
	pid_t child;
	long pins;

	NEED_GUEST();
	pins = system_pins();
	child = fork();
	if (!child) {
		struct client c = client_open();

		client_pin(&c, map_private(NULL, MIB), MIB);
		/* The mapping alone now holds the context. */
		_exit(close(c.fd) || vm_pin() != MIB);
	}
	EXPECT_EQ(0, wait_for(child));
	EXPECT_TRUE(EVENTUALLY(system_pins() == pins));
	EXPECT_TRUE(EVENTUALLY(!read_number("/sys/module/gmm/refcnt", "")));
}

TEST(the_module_unloads_once_unused_even_with_a_listener)
{
	const char *module = getenv("GMM_GUEST_MODULE");
	struct observer listener;
	struct client c;

	if (!module)
		SKIP(return, "the module is unloaded only in scripts/guest");
	listener = observer_open();
	ASSERT_EQ(0, observe(listener, GMM_CMD_SUBSCRIBE, 0).error);
	c = client_open();
	client_pin(&c, map_private(NULL, PAGE), PAGE);
	EXPECT_EQ(-1, syscall(SYS_delete_module, "gmm", O_NONBLOCK));
	client_close(&c);

	ASSERT_TRUE(EVENTUALLY(!syscall(SYS_delete_module, "gmm", O_NONBLOCK)));
	EXPECT_EQ(-1, access(DEVICE, F_OK));
	EXPECT_NE(0, observe(listener, GMM_CMD_TOTALS_GET, 0).error);
	observer_close(listener);

	ASSERT_EQ(0, syscall(SYS_finit_module, open(module, O_RDONLY), "", 0));
	c = client_open();
	client_pin(&c, map_private(NULL, PAGE), PAGE);
}

TEST_HARNESS_MAIN
