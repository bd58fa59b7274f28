// SPDX-License-Identifier: GPL-2.0
/*
 * Random netlink requests. Each datagram is one message for gmm's family, however corrupt the rest
 * of it is, so no other part of the kernel receives a request.
 */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include <netlink/genl/genl.h>

#include <linux/gmm_netlink.h>

#include "random.h"

#define NO_ANSWER 1

struct request {
	struct nlmsghdr header;
	struct genlmsghdr genl;
	struct nlattr attr;
	uint32_t value[16];
};

enum form {
	WELL_FORMED,
	MALFORMED,
	GARBLED
};

static void put_attr(struct request *r, uint16_t type, size_t size, uint32_t value)
{
	r->attr = (struct nlattr){ NLA_HDRLEN + size, type };
	r->value[0] = value;
	r->header.nlmsg_len = offsetof(struct request, value) + NLA_ALIGN(size);
}

static void make_request(struct worker *a, struct request *r)
{
	uint8_t cmd = GMM_CMD_TOTALS_GET + random_below(a, 4);
	bool dump = cmd == GMM_CMD_CONTEXT_GET || cmd == GMM_CMD_RANGE_GET;

	*r = (struct request){ { offsetof(struct request, attr), a->round->family,
				 NLM_F_REQUEST | NLM_F_ACK | (dump ? NLM_F_DUMP : 0), 1 },
			       { cmd, GMM_FAMILY_VERSION } };
	if (dump && random_below(a, 2))
		put_attr(r, GMM_A_PID, 4,
			 ONE_OF(a, getpid(), getppid(), 1 + random_below(a, INT32_MAX)));
}

static enum form corrupt(struct worker *a, struct request *r)
{
	unsigned char *body = (unsigned char *)&r->genl;

	switch (random_below(a, 7)) {
	case 0:
		r->genl.cmd = ONE_OF(a, 0, GMM_CMD_STALE, GMM_CMD_DROPPED,
				     GMM_CMD_MAX + 1 + random_below(a, 200));
		return MALFORMED;
	case 1:
		r->header.nlmsg_flags ^= NLM_F_DUMP;
		return MALFORMED;
	case 2:
		put_attr(r, ONE_OF(a, 0, GMM_A_PAD, GMM_A_PID + 1 + random_below(a, 300)),
			 random_below(a, 33), 1);
		return MALFORMED;
	case 3:
		put_attr(r, GMM_A_PID, ONE_OF(a, 0, 1, 3, 5, 8), 1);
		return MALFORMED;
	case 4:
		put_attr(r, GMM_A_PID, 4, 0);
		return MALFORMED;
	case 5:
		r->header.nlmsg_len = NLMSG_HDRLEN + random_below(a, GENL_HDRLEN);
		return MALFORMED;
	default:
		r->header.nlmsg_len = NLMSG_HDRLEN + random_below(a, sizeof(*r) - NLMSG_HDRLEN + 1);
		r->header.nlmsg_flags ^= random_below(a, 2) << (4 + random_below(a, 12));
		for (size_t n = random_below(a, 8); n; n--)
			body[random_below(a, 16)] = random_below(a, ONE_OF(a, 16, 256));
		return GARBLED;
	}
}

static void check_message(struct worker *a, struct nlmsghdr *header)
{
	struct nlattr *attr = nlmsg_attrdata(header, GENL_HDRLEN);
	int left = nlmsg_attrlen(header, GENL_HDRLEN);

	CHECK(header->nlmsg_type == a->round->family, "a message of type %u", header->nlmsg_type);
	for (; nla_ok(attr, left); attr = nla_next(attr, &left)) {
		int type = nla_type(attr);

		CHECK(type && type <= GMM_A_MAX, "attribute %d", type);
		if (type == GMM_A_PID)
			CHECK(nla_get_u32(attr) &&
				      nla_get_u32(attr) != (uint32_t)a->round->hidden_pid,
			      "a reply names process %u", nla_get_u32(attr));
		if (type == GMM_A_LABEL)
			CHECK(nla_len(attr) <= GMM_LABEL_SIZE &&
				      strnlen(nla_data(attr), nla_len(attr)) + 1 ==
					      (size_t)nla_len(attr),
			      "a label of %d bytes does not end at its NUL", nla_len(attr));
		/* A counter that underflowed would be huge. */
		if (type >= GMM_A_RANGES && type <= GMM_A_STALE_REPLACE)
			CHECK(nla_get_u64(attr) < 1ULL << 60, "attribute %d has wrapped", type);
	}
	CHECK(!left, "a message has %d stray bytes", left);
	a->round->stats->replies++;
}

/* The kernel replies during send(). Returns 0, a negative errno or NO_ANSWER. */
static int read_answer(struct worker *a)
{
	uint32_t buffer[8192];
	int answer = NO_ANSWER;

	while (answer == NO_ANSWER) {
		int left = (int)recv(a->socket, buffer, sizeof(buffer), MSG_DONTWAIT);
		struct nlmsghdr *header = (struct nlmsghdr *)buffer;

		if (left < 0)
			return errno == EAGAIN ? NO_ANSWER : -errno;
		for (; nlmsg_ok(header, left); header = nlmsg_next(header, &left)) {
			if (header->nlmsg_type == NLMSG_ERROR || header->nlmsg_type == NLMSG_DONE)
				answer = *(int *)nlmsg_data(header);
			else
				check_message(a, header);
		}
	}
	return answer;
}

static void close_socket(struct worker *a)
{
	MUST(!close(a->socket));
	a->socket = -1;
}

void step_request(struct worker *a)
{
	enum form form = WELL_FORMED;
	struct request r;
	bool refused;
	int answer;

	if (a->socket < 0)
		a->socket = socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC);
	make_request(a, &r);
	if (random_below(a, 2))
		form = corrupt(a, &r);
	MUST(send(a->socket, &r, r.header.nlmsg_len, 0) == r.header.nlmsg_len);
	a->round->stats->requests++;

	/* Perhaps in the middle of a dump, or as a subscriber. */
	if (!random_below(a, 16)) {
		close_socket(a);
		return;
	}
	answer = read_answer(a);
	/* Events have filled the socket. */
	if (answer == -ENOBUFS) {
		close_socket(a);
		return;
	}
	refused = answer == -EINVAL || answer == -ERANGE || answer == -EOPNOTSUPP;
	CHECK(refused ? form != WELL_FORMED : !answer && form != MALFORMED,
	      "command %u of form %d, flags %#x, length %u, attribute %u of length %u returned %d",
	      r.genl.cmd, form, r.header.nlmsg_flags, r.header.nlmsg_len, r.attr.nla_type,
	      r.attr.nla_len, answer);
}
