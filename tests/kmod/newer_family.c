// SPDX-License-Identifier: GPL-2.0
/*
 * When preloaded, makes the module's messages look like a later release's: two attributes get
 * unknown numbers, and states, causes and flags get new values.
 */
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <netlink/genl/genl.h>

#include <linux/gmm_netlink.h>

static void amend(struct nlmsghdr *header)
{
	struct nlattr *attr = nlmsg_attrdata(header, GENL_HDRLEN);
	int left = nlmsg_attrlen(header, GENL_HDRLEN);

	for (; nla_ok(attr, left); attr = nla_next(attr, &left)) {
		if (attr->nla_type == GMM_A_SLOT || attr->nla_type == GMM_A_REVALIDATIONS)
			attr->nla_type += 1000;
		else if (attr->nla_type == GMM_A_STATE || attr->nla_type == GMM_A_CAUSE ||
			 attr->nla_type == GMM_A_FLAGS)
			*(uint32_t *)nla_data(attr) |= 0x100;
	}
}

ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
	ssize_t got = syscall(SYS_recvmsg, fd, message, flags);
	struct nlmsghdr *header = message->msg_iov->iov_base;
	int left = flags & MSG_PEEK ? 0 : (int)got;

	for (; nlmsg_ok(header, left); header = nlmsg_next(header, &left))
		if (header->nlmsg_type > GENL_ID_CTRL)
			amend(header);
	return got;
}
