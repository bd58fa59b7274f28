// SPDX-License-Identifier: MIT
/* Reads the module's netlink family. */
#include <stdbool.h>
#include <stdlib.h>

#include <netlink/genl/ctrl.h>
#include <netlink/genl/genl.h>

#include <libgmm.h>
#include <linux/gmm_netlink.h>

#include "gmmstat.h"

/* An attribute that this module does not send reads as 0 or as empty. */
static uint64_t number(const struct nlattr *attr)
{
	if (!attr)
		return 0;
	return nla_len(attr) == sizeof(uint32_t) ? nla_get_u32(attr) : nla_get_u64(attr);
}

static void text(char buf[ESCAPED_SIZE], const struct nlattr *attr)
{
	char raw[GMM_LABEL_SIZE] = "";

	if (attr)
		nla_strlcpy(raw, attr, sizeof(raw));
	gmm_escape(buf, ESCAPED_SIZE, raw);
}

/* Makes room for one more element. An array is full whenever its length is a power of two. */
static void *grow(void *array, size_t length, size_t size)
{
	if (length & (length - 1))
		return array;
	return reallocarray(array, length ? 2 * length : 1, size);
}

static int add_process(struct sample *sample, struct nlattr **attrs)
{
	struct process *process = grow(sample->processes, sample->nr_processes, sizeof(*process));

	if (!process)
		return -NLE_NOMEM;
	sample->processes = process;
	process += sample->nr_processes++;

	process->pid = number(attrs[GMM_A_PID]);
	process->uid = number(attrs[GMM_A_UID]);
	text(process->name, attrs[GMM_A_COMM]);
	process->counters = (struct counters){
		.ranges = number(attrs[GMM_A_RANGES]),
		.pinned_bytes = number(attrs[GMM_A_PINNED_BYTES]),
		.watched_bytes = number(attrs[GMM_A_WATCHED_BYTES]),
		.revalidations = number(attrs[GMM_A_REVALIDATIONS]),
		.stale_unmap = number(attrs[GMM_A_STALE_UNMAP]),
		.stale_replace = number(attrs[GMM_A_STALE_REPLACE]),
	};
	return NL_OK;
}

static int add_range(struct sample *sample, struct nlattr **attrs)
{
	struct range *range = grow(sample->ranges, sample->nr_ranges, sizeof(*range));

	if (!range)
		return -NLE_NOMEM;
	sample->ranges = range;
	range += sample->nr_ranges++;

	*range = (struct range){
		.context = number(attrs[GMM_A_CONTEXT]),
		.slot = number(attrs[GMM_A_SLOT]),
		.state = number(attrs[GMM_A_STATE]),
		.flags = number(attrs[GMM_A_FLAGS]),
		.generation = number(attrs[GMM_A_GENERATION]),
		.addr = number(attrs[GMM_A_ADDR]),
		.length = number(attrs[GMM_A_LENGTH]),
	};
	text(range->label, attrs[GMM_A_LABEL]);
	return NL_OK;
}

static int on_message(struct nl_msg *msg, void *sample)
{
	struct nlmsghdr *header = nlmsg_hdr(msg);
	struct nlattr *attrs[GMM_A_MAX + 1];
	int ret;

	ret = genlmsg_parse(header, 0, attrs, GMM_A_MAX, NULL);
	if (ret)
		return ret;
	if (genlmsg_hdr(header)->cmd == GMM_CMD_RANGE_GET)
		return add_range(sample, attrs);
	return add_process(sample, attrs);
}

static int dump(struct nl_sock *sock, int family, uint8_t cmd, uint32_t pid)
{
	struct nl_msg *msg = nlmsg_alloc();
	int ret = -NLE_NOMEM;

	if (msg &&
	    genlmsg_put(msg, NL_AUTO_PORT, NL_AUTO_SEQ, family, 0, NLM_F_DUMP, cmd,
			GMM_FAMILY_VERSION) &&
	    (!pid || !nla_put_u32(msg, GMM_A_PID, pid)))
		ret = nl_send_auto(sock, msg);
	nlmsg_free(msg);
	return ret < 0 ? ret : nl_recvmsgs_default(sock);
}

static int query(struct nl_sock *sock, struct sample *sample)
{
	int family, ret;

	ret = genl_connect(sock);
	if (ret)
		return ret;
	family = genl_ctrl_resolve(sock, GMM_FAMILY_NAME);
	if (family < 0)
		return family;

	nl_socket_modify_cb(sock, NL_CB_VALID, NL_CB_CUSTOM, on_message, sample);
	ret = dump(sock, family, GMM_CMD_PROCESS_GET, sample->pid);
	if (ret || !sample->pid)
		return ret;
	return dump(sock, family, GMM_CMD_RANGE_GET, sample->pid);
}

static void add_counters(struct counters *sum, const struct counters *more)
{
	sum->ranges += more->ranges;
	sum->pinned_bytes += more->pinned_bytes;
	sum->watched_bytes += more->watched_bytes;
	sum->revalidations += more->revalidations;
	sum->stale_unmap += more->stale_unmap;
	sum->stale_replace += more->stale_replace;
}

static int by_pid(const void *left, const void *right)
{
	const struct process *a = left, *b = right;

	return (a->pid > b->pid) - (a->pid < b->pid);
}

/* The module reports contexts, of which a process may have several. */
static void merge_processes(struct sample *sample)
{
	struct process *all = sample->processes;
	size_t kept = 0;

	if (!all)
		return;
	qsort(all, sample->nr_processes, sizeof(*all), by_pid);
	for (size_t i = 0; i < sample->nr_processes; i++) {
		add_counters(&sample->total, &all[i].counters);
		if (kept && all[kept - 1].pid == all[i].pid)
			add_counters(&all[kept - 1].counters, &all[i].counters);
		else
			all[kept++] = all[i];
	}
	sample->nr_processes = kept;
}

const char *sample_take(struct sample *sample, uint32_t pid)
{
	struct nl_sock *sock = nl_socket_alloc();
	int ret;

	*sample = (struct sample){ .pid = pid };
	ret = sock ? query(sock, sample) : -NLE_NOMEM;
	nl_socket_free(sock);

	if (ret == -NLE_OBJ_NOTFOUND)
		return "gmm.ko is not loaded; build it and run \"sudo insmod gmm.ko\"";
	if (ret)
		return nl_geterror(ret);
	merge_processes(sample);
	return NULL;
}

void sample_free(struct sample *sample)
{
	free(sample->processes);
	free(sample->ranges);
}

const char *range_state(const struct range *range)
{
	switch (range->state) {
	case GMM_SLOT_VALID:
		return "valid";
	case GMM_SLOT_SUSPECT:
		return "suspect";
	case GMM_SLOT_STALE:
		return "stale";
	default:
		return "unknown";
	}
}
