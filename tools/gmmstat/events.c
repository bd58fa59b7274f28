// SPDX-License-Identifier: MIT
/* Follows stale events, also across an unload and reload of the module. */
#include <errno.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <netlink/genl/ctrl.h>
#include <netlink/genl/genl.h>

#include <linux/gmm_netlink.h>

#include "gmmstat.h"

/* The kernel grants no more than net.core.rmem_max. */
#define RECEIVE_BUFFER (4 << 20)

struct follower {
	struct nl_sock *sock;
	int family; /* the family that is subscribed to, or 0 */
	bool families_changed;
	uint32_t pid;
	void (*print)(const struct event *event);
};

static const char *cause_name(uint64_t cause)
{
	switch (cause) {
	case GMM_CAUSE_UNMAP:
		return "unmap";
	case GMM_CAUSE_REPLACE:
		return "replace";
	case GMM_CAUSE_EXIT:
		return "exit";
	default:
		return "unknown";
	}
}

static int on_message(struct nl_msg *msg, void *arg)
{
	struct nlmsghdr *header = nlmsg_hdr(msg);
	uint8_t cmd = genlmsg_hdr(header)->cmd;
	struct nlattr *attrs[GMM_A_MAX + 1];
	struct follower *f = arg;

	if (header->nlmsg_type == GENL_ID_CTRL) {
		f->families_changed = true;
		return NL_OK;
	}
	if ((cmd != GMM_CMD_STALE && cmd != GMM_CMD_DROPPED) ||
	    genlmsg_parse(header, 0, attrs, GMM_A_MAX, NULL) ||
	    (f->pid && f->pid != attr_number(attrs[GMM_A_PID])))
		return NL_OK;
	f->print(&(struct event){ cmd == GMM_CMD_STALE ? EVENT_STALE : EVENT_DROPPED,
				  clock_seconds(CLOCK_REALTIME), attr_number(attrs[GMM_A_PID]),
				  cause_name(attr_number(attrs[GMM_A_CAUSE])),
				  attr_number(attrs[GMM_A_DROPPED]), range_of(attrs) });
	return NL_OK;
}

static int on_ack(struct nl_msg *msg, void *arg)
{
	warnx("following stale events");
	return NL_OK;
}

/* ENOENT means that the module has been unloaded again, which the controller will report. */
static int on_error(struct sockaddr_nl *from, struct nlmsgerr *error, void *arg)
{
	errno = -error->error;
	if (errno == ENOSPC)
		errx(EXIT_FAILURE, "too many of your programs follow events already; end one");
	if (errno != ENOENT)
		err(EXIT_FAILURE, "cannot follow events");
	return NL_SKIP;
}

static void check(int ret)
{
	if (ret < 0)
		errx(EXIT_FAILURE, "cannot follow events: %s", nl_geterror(ret));
}

/* The controller's multicast group reports families that are added and removed. */
static void listen_on(struct follower *f)
{
	int group = genl_ctrl_resolve_grp(f->sock, "nlctrl", "notify");

	check(group);
	check(nl_socket_add_membership(f->sock, group));
	check(nl_socket_set_buffer_size(f->sock, RECEIVE_BUFFER, 0));
	check(nl_socket_set_nonblocking(f->sock));
	nl_socket_disable_seq_check(f->sock);
	nl_socket_modify_cb(f->sock, NL_CB_VALID, NL_CB_CUSTOM, on_message, f);
	nl_socket_modify_cb(f->sock, NL_CB_ACK, NL_CB_CUSTOM, on_ack, NULL);
	nl_socket_modify_err_cb(f->sock, NL_CB_CUSTOM, on_error, NULL);
}

/* Each load of the module gives its family a new id. */
static void subscribe(struct follower *f)
{
	int family = module_family();

	f->families_changed = false;
	if (family == f->family)
		return;
	if (f->family)
		warnx("gmm.ko has been unloaded; waiting for it to return");
	f->family = family;
	if (family)
		check(module_send(f->sock, family, GMM_CMD_SUBSCRIBE, 0, 0));
}

static void receive(struct follower *f)
{
	int ret = nl_recvmsgs_default(f->sock);

	if (ret == -NLE_NOMEM && errno == ENOBUFS) {
		f->print(&(struct event){ EVENT_OVERFLOW, clock_seconds(CLOCK_REALTIME) });
		f->families_changed = true;
	} else if (ret != -NLE_AGAIN) {
		check(ret);
	}
	flush_output();
}

void follow_events(uint32_t pid, void (*print)(const struct event *event))
{
	struct follower f = { module_connect(), .pid = pid, .print = print };
	/* If this fails it is -1, which poll() ignores. */
	int process = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;

	if (f.sock) {
		listen_on(&f);
		subscribe(&f);
	}
	if (!f.family)
		errx(EXIT_FAILURE, "events come from gmm.ko, which %s; see \"gmm doctor\"",
		     module_absence());

	for (;;) {
		/*
		 * Standard output is polled to notice that its reader has gone, since no event may
		 * ever come. The process is polled before the socket, so that its last events are
		 * seen too.
		 */
		struct pollfd fds[] = { { STDOUT_FILENO },
					{ process, POLLIN },
					{ nl_socket_get_fd(f.sock), POLLIN } };

		if (poll(fds, 3, -1) < 0 && errno != EINTR)
			err(EXIT_FAILURE, "cannot follow events");
		if (fds[0].revents)
			exit(EXIT_SUCCESS);
		if (fds[2].revents)
			receive(&f);
		else if (fds[1].revents)
			errx(EXIT_SUCCESS, "process %u has ended", pid);
		if (f.families_changed)
			subscribe(&f);
	}
}
