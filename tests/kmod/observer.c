// SPDX-License-Identifier: GPL-2.0
#include <poll.h>

#include <netlink/genl/ctrl.h>
#include <netlink/genl/genl.h>

#include "observer.h"

#define MAX_MESSAGES 4096

static struct message inbox[MAX_MESSAGES];
static size_t received;

static int keep(struct nl_msg *msg, void *arg)
{
	struct genlmsghdr *header = genlmsg_hdr(nlmsg_hdr(msg));
	struct message *m = &inbox[received];
	struct nlattr *attr;
	int left;

	MUST(received++ < MAX_MESSAGES);
	*m = (struct message){ header->cmd };
	left = genlmsg_attrlen(header, 0);
	for (attr = genlmsg_attrdata(header, 0); nla_ok(attr, left); attr = nla_next(attr, &left)) {
		int type = nla_type(attr);

		MUST(type <= GMM_A_MAX);
		if (type == GMM_A_PAD)
			continue;
		m->present |= 1ULL << type;
		m->size[type] = nla_len(attr);
		if (type == GMM_A_COMM || type == GMM_A_LABEL)
			nla_strlcpy(m->text, attr, sizeof(m->text));
		else
			m->value[type] = nla_len(attr) == 4 ? nla_get_u32(attr) : nla_get_u64(attr);
	}
	return NL_OK;
}

struct observer observer_open(void)
{
	struct observer o = { nl_socket_alloc() };

	MUST(o.sock && !genl_connect(o.sock));
	o.family = genl_ctrl_resolve(o.sock, GMM_FAMILY_NAME);
	MUST(o.family > 0 && !nl_socket_set_buffer_size(o.sock, MIB, 0));
	nl_socket_disable_seq_check(o.sock);
	nl_socket_modify_cb(o.sock, NL_CB_VALID, NL_CB_CUSTOM, keep, NULL);
	return o;
}

void observer_close(struct observer o)
{
	nl_socket_free(o.sock);
}

struct messages observe(struct observer o, int cmd, pid_t pid)
{
	bool dump = cmd == GMM_CMD_CONTEXT_GET || cmd == GMM_CMD_RANGE_GET;
	struct nl_msg *msg = nlmsg_alloc();
	int ret;

	MUST(msg && genlmsg_put(msg, NL_AUTO_PORT, NL_AUTO_SEQ, o.family, 0, dump ? NLM_F_DUMP : 0,
				cmd, GMM_FAMILY_VERSION));
	MUST(!pid || !nla_put_u32(msg, GMM_A_PID, pid));
	received = 0;
	ret = nl_send_auto(o.sock, msg);
	nlmsg_free(msg);
	if (ret >= 0)
		ret = nl_recvmsgs_default(o.sock);
	/* A single reply is followed by its acknowledgement. */
	if (!ret && !dump && received)
		ret = nl_recvmsgs_default(o.sock);
	return (struct messages){ inbox, received, ret };
}

struct messages observe_events(struct observer o, pid_t pid, int quiet_ms)
{
	struct pollfd event = { nl_socket_get_fd(o.sock), POLLIN };
	int ret = 0;

	received = 0;
	while (!ret && poll(&event, 1, quiet_ms) == 1) {
		ret = nl_recvmsgs_default(o.sock);
		if (pid && received && inbox[received - 1].value[GMM_A_PID] != (uint64_t)pid)
			received--;
	}
	return (struct messages){ inbox, received, ret };
}
