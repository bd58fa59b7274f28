// SPDX-License-Identifier: MIT
/* Reads the module's netlink family. */
#include <unistd.h>

#include <netlink/genl/ctrl.h>
#include <netlink/genl/family.h>
#include <netlink/genl/genl.h>

#include <linux/gmm_netlink.h>

#include "gmmstat.h"

/* Returns NULL where netlink is unavailable, as in some sandboxes. */
struct nl_sock *module_connect(void)
{
	struct nl_sock *sock = nl_socket_alloc();

	if (sock && !genl_connect(sock))
		return sock;
	nl_socket_free(sock);
	return NULL;
}

/* Lists all families, since a lookup by name makes the kernel run modprobe for a missing one. */
int module_family(void)
{
	struct nl_sock *sock = module_connect();
	struct genl_family *family = NULL;
	struct nl_cache *all = NULL;
	int id = 0;

	if (sock && !genl_ctrl_alloc_cache(sock, &all))
		family = genl_ctrl_search_by_name(all, GMM_FAMILY_NAME);
	if (family) {
		id = genl_family_get_id(family);
		genl_family_put(family);
	}
	nl_cache_free(all);
	nl_socket_free(sock);
	return id;
}

const char *module_absence(void)
{
	return access("/sys/module/gmm", F_OK) ? "is not loaded" : "is unreachable by netlink";
}

int module_send(struct nl_sock *sock, int family, uint8_t cmd, int flags, uint32_t pid)
{
	struct nl_msg *msg = nlmsg_alloc();
	int ret = -NLE_NOMEM;

	if (msg &&
	    genlmsg_put(msg, NL_AUTO_PORT, NL_AUTO_SEQ, family, 0, flags, cmd,
			GMM_FAMILY_VERSION) &&
	    (!pid || !nla_put_u32(msg, GMM_A_PID, pid)))
		ret = nl_send_auto(sock, msg);
	nlmsg_free(msg);
	return ret < 0 ? ret : 0;
}

/* An attribute that this module does not send reads as 0 or as empty. */
uint64_t attr_number(const struct nlattr *attr)
{
	if (!attr)
		return 0;
	return nla_len(attr) == sizeof(uint32_t) ? nla_get_u32(attr) : nla_get_u64(attr);
}

static void attr_text(char buf[GMM_LABEL_SIZE], const struct nlattr *attr)
{
	if (attr)
		nla_strlcpy(buf, attr, GMM_LABEL_SIZE);
}

struct range range_of(struct nlattr **attrs)
{
	struct range range = {
		.context = attr_number(attrs[GMM_A_CONTEXT]),
		.slot = attr_number(attrs[GMM_A_SLOT]),
		.state = attr_number(attrs[GMM_A_STATE]),
		.flags = attr_number(attrs[GMM_A_FLAGS]),
		.generation = attr_number(attrs[GMM_A_GENERATION]),
		.addr = attr_number(attrs[GMM_A_ADDR]),
		.length = attr_number(attrs[GMM_A_LENGTH]),
	};

	attr_text(range.label, attrs[GMM_A_LABEL]);
	return range;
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

static void add_context(struct sample *sample, struct nlattr **attrs)
{
	struct process *process = sample_add(sample, attr_number(attrs[GMM_A_PID]));

	process->uid = attr_number(attrs[GMM_A_UID]);
	attr_text(process->name, attrs[GMM_A_COMM]);
	*process_add_source(process) = (struct source){
		.id = attr_number(attrs[GMM_A_CONTEXT]),
		.values[RANGES] = attr_number(attrs[GMM_A_RANGES]),
		.values[PINNED] = attr_number(attrs[GMM_A_PINNED_BYTES]),
		.values[WATCHED] = attr_number(attrs[GMM_A_WATCHED_BYTES]),
		.values[REVALIDATIONS] = attr_number(attrs[GMM_A_REVALIDATIONS]),
		.values[STALE_UNMAP] = attr_number(attrs[GMM_A_STALE_UNMAP]),
		.values[STALE_REPLACE] = attr_number(attrs[GMM_A_STALE_REPLACE]),
	};
}

static int on_message(struct nl_msg *msg, void *arg)
{
	struct nlmsghdr *header = nlmsg_hdr(msg);
	struct nlattr *attrs[GMM_A_MAX + 1];
	struct sample *sample = arg;
	int ret = genlmsg_parse(header, 0, attrs, GMM_A_MAX, NULL);

	if (ret)
		return ret;
	if (genlmsg_hdr(header)->cmd == GMM_CMD_RANGE_GET) {
		sample->ranges = grow(sample->ranges, sample->nr_ranges, sizeof(struct range));
		sample->ranges[sample->nr_ranges++] = range_of(attrs);
	} else {
		add_context(sample, attrs);
	}
	return NL_OK;
}

/* Returns false if the module has just been unloaded. A dump in progress holds it loaded. */
static bool dump(struct nl_sock *sock, int family, uint8_t cmd, uint32_t pid)
{
	int ret = module_send(sock, family, cmd, NLM_F_DUMP, pid) ?: nl_recvmsgs_default(sock);

	/* The kernel refuses a dump from a module that is being unloaded. */
	if (ret && ret != -NLE_OBJ_NOTFOUND && ret != -NLE_PROTO_MISMATCH)
		errx(EXIT_FAILURE, "cannot query the module: %s", nl_geterror(ret));
	return !ret;
}

void module_read(struct sample *sample, bool ranges)
{
	int family = module_family();
	struct nl_sock *sock = family ? module_connect() : NULL;

	if (!sock)
		return;
	nl_socket_modify_cb(sock, NL_CB_VALID, NL_CB_CUSTOM, on_message, sample);
	sample->module = dump(sock, family, GMM_CMD_CONTEXT_GET, sample->pid) &&
			 (!ranges || dump(sock, family, GMM_CMD_RANGE_GET, sample->pid));
	nl_socket_free(sock);
}
