// SPDX-License-Identifier: GPL-2.0
/*
 * The family that gmm.yaml describes: totals and dumps. A dump holds nothing
 * between two reads but its place, a context's id and a slot, so processes may
 * come and go under it.
 */
#include <linux/cred.h>
#include <linux/module.h>

#include "context.h"
#include "netlink.h"
#include "observer.h"
#include "range.h"

/**
 * struct gmm_dump - a dump's state, kept in its netlink_callback
 * @observer: Who asked
 * @context: The id of the next context
 * @slot: The next slot in that context
 * @pid: Only this process, or 0 for all
 */
struct gmm_dump {
	struct gmm_observer observer;
	unsigned long context;
	unsigned long slot;
	pid_t pid;
};

static_assert(sizeof(struct gmm_dump) <= sizeof_field(struct netlink_callback, ctx));

static struct gmm_dump *gmm_dump_of(struct netlink_callback *cb)
{
	return (struct gmm_dump *)cb->ctx;
}

/* An fd can outlive its process, whose number may then be someone else's. */
static pid_t gmm_listed_pid(const struct gmm_observer *observer, const struct gmm_context *ctx)
{
	return atomic_read(&ctx->mm->mm_users) ? gmm_observer_sees(observer, ctx) : 0;
}

static int gmm_put_stats(struct sk_buff *skb, const struct gmm_stats *stats)
{
	if (gmm_put_u64(skb, GMM_A_RANGES, stats->ranges) ||
	    gmm_put_u64(skb, GMM_A_PINNED_BYTES, stats->pinned_bytes) ||
	    gmm_put_u64(skb, GMM_A_WATCHED_BYTES, stats->watched_bytes) ||
	    gmm_put_u64(skb, GMM_A_REVALIDATIONS, stats->revalidations) ||
	    gmm_put_u64(skb, GMM_A_STALE_UNMAP, stats->stale_unmap) ||
	    gmm_put_u64(skb, GMM_A_STALE_REPLACE, stats->stale_replace))
		return -EMSGSIZE;
	return 0;
}

/* What a range's dump and its stale event have in common. A stale range's fields are fixed. */
int gmm_put_range(struct sk_buff *skb, pid_t pid, const struct gmm_range *range)
{
	if (nla_put_u32(skb, GMM_A_PID, pid) || nla_put_u32(skb, GMM_A_CONTEXT, range->ctx->id) ||
	    nla_put_u32(skb, GMM_A_SLOT, GMM_SLOT_INDEX(range->handle)) ||
	    gmm_put_u64(skb, GMM_A_GENERATION, GMM_SLOT_GENERATION(range->handle)) ||
	    gmm_put_u64(skb, GMM_A_ADDR, range->span.start) ||
	    gmm_put_u64(skb, GMM_A_LENGTH, gmm_range_length(range)) ||
	    nla_put_string(skb, GMM_A_LABEL, range->label))
		return -EMSGSIZE;
	return 0;
}

/* Returns the number of contexts in the sum. */
static u32 gmm_sum_stats(const struct gmm_observer *observer, struct gmm_stats *sum)
{
	struct gmm_context *ctx;
	unsigned long id;
	u32 count = 0;

	down_read(&gmm_contexts_lock);
	xa_for_each(&gmm_contexts, id, ctx) {
		struct gmm_stats stats;

		cond_resched();
		if (!gmm_listed_pid(observer, ctx))
			continue;
		stats = gmm_context_stats(ctx);
		sum->ranges += stats.ranges;
		sum->pinned_bytes += stats.pinned_bytes;
		sum->watched_bytes += stats.watched_bytes;
		sum->revalidations += stats.revalidations;
		sum->stale_unmap += stats.stale_unmap;
		sum->stale_replace += stats.stale_replace;
		count++;
	}
	up_read(&gmm_contexts_lock);
	return count;
}

static int gmm_totals_get(struct sk_buff *request, struct genl_info *info)
{
	struct gmm_observer observer;
	struct gmm_stats sum = {};
	struct sk_buff *skb;
	void *header;
	u32 count;
	int ret;

	ret = gmm_observer_init(&observer, request);
	if (ret)
		return ret;
	count = gmm_sum_stats(&observer, &sum);
	gmm_observer_destroy(&observer);

	skb = genlmsg_new(GMM_MESSAGE_SIZE, GFP_KERNEL);
	if (!skb)
		return -ENOMEM;
	header = genlmsg_put_reply(skb, info, &gmm_family, 0, GMM_CMD_TOTALS_GET);
	if (!header || nla_put_u32(skb, GMM_A_CONTEXTS, count) || gmm_put_stats(skb, &sum)) {
		nlmsg_free(skb);
		return -EMSGSIZE;
	}
	genlmsg_end(skb, header);
	return genlmsg_reply(skb, info);
}

static void *gmm_dump_put(struct sk_buff *skb, struct netlink_callback *cb, u8 cmd)
{
	return genlmsg_put(skb, NETLINK_CB(cb->skb).portid, cb->nlh->nlmsg_seq, &gmm_family,
			   NLM_F_MULTI, cmd);
}

static int gmm_dump_context(struct sk_buff *skb, struct netlink_callback *cb,
			    struct gmm_context *ctx, pid_t pid)
{
	uid_t uid = from_kuid_munged(gmm_dump_of(cb)->observer.cred->user_ns, ctx->cred->uid);
	void *header = gmm_dump_put(skb, cb, GMM_CMD_CONTEXT_GET);
	struct gmm_stats stats = gmm_context_stats(ctx);

	if (!header || nla_put_u32(skb, GMM_A_PID, pid) ||
	    nla_put_u32(skb, GMM_A_CONTEXT, ctx->id) || nla_put_u32(skb, GMM_A_UID, uid) ||
	    nla_put_string(skb, GMM_A_COMM, ctx->comm) || gmm_put_stats(skb, &stats)) {
		genlmsg_cancel(skb, header);
		return -EMSGSIZE;
	}
	genlmsg_end(skb, header);
	return 0;
}

static int gmm_dump_range(struct sk_buff *skb, struct netlink_callback *cb,
			  const struct gmm_range *range, pid_t pid)
{
	void *header = gmm_dump_put(skb, cb, GMM_CMD_RANGE_GET);

	if (!header || gmm_put_range(skb, pid, range) ||
	    nla_put_u32(skb, GMM_A_STATE, range->state) ||
	    nla_put_u32(skb, GMM_A_FLAGS, range->flags)) {
		genlmsg_cancel(skb, header);
		return -EMSGSIZE;
	}
	genlmsg_end(skb, header);
	return 0;
}

/* The lock is dropped after each range, so that an observer does not hold up a munmap(). */
static int gmm_dump_ranges(struct sk_buff *skb, struct netlink_callback *cb,
			   struct gmm_context *ctx, pid_t pid)
{
	struct gmm_dump *dump = gmm_dump_of(cb);

	for (;; dump->slot++) {
		struct gmm_range *range;
		int ret;

		spin_lock(&ctx->lock);
		range = xa_find(&ctx->ranges, &dump->slot, ULONG_MAX, XA_PRESENT);
		ret = range ? gmm_dump_range(skb, cb, range, pid) : 0;
		spin_unlock(&ctx->lock);
		if (!range || ret)
			return ret;
	}
}

static int gmm_dump_contexts(struct sk_buff *skb, struct netlink_callback *cb)
{
	bool ranges = ((struct genlmsghdr *)nlmsg_data(cb->nlh))->cmd == GMM_CMD_RANGE_GET;
	struct gmm_dump *dump = gmm_dump_of(cb);
	struct gmm_context *ctx;
	unsigned long id;
	int ret = 0;

	down_read(&gmm_contexts_lock);
	xa_for_each_start(&gmm_contexts, id, ctx, dump->context) {
		pid_t pid = gmm_listed_pid(&dump->observer, ctx);

		if (id != dump->context)
			dump->slot = 0;
		dump->context = id;
		if (pid && (!dump->pid || dump->pid == pid))
			ret = ranges ? gmm_dump_ranges(skb, cb, ctx, pid) :
				       gmm_dump_context(skb, cb, ctx, pid);
		if (ret)
			break;
		cond_resched();
	}
	up_read(&gmm_contexts_lock);

	/* A full buffer asks for another call; 0 ends the dump. */
	return ret && skb->len ? skb->len : ret;
}

static int gmm_dump_start(struct netlink_callback *cb)
{
	/* The core has checked the attributes against the policy. */
	const struct nlattr *pid = nlmsg_find_attr(cb->nlh, GENL_HDRLEN, GMM_A_PID);
	struct gmm_dump *dump = gmm_dump_of(cb);

	*dump = (struct gmm_dump){ .pid = pid ? nla_get_u32(pid) : 0 };
	return gmm_observer_init(&dump->observer, cb->skb);
}

static int gmm_dump_done(struct netlink_callback *cb)
{
	gmm_observer_destroy(&gmm_dump_of(cb)->observer);
	return 0;
}

/* Without a policy, older kernels would ignore attributes and newer ones refuse them. */
static const struct nla_policy gmm_empty_policy[] = {
	[GMM_A_PAD] = { .type = NLA_REJECT },
};

static const struct nla_policy gmm_dump_policy[] = {
	[GMM_A_PID] = NLA_POLICY_MIN(NLA_U32, 1),
};

static const struct genl_ops gmm_ops[] = {
	{
		.cmd = GMM_CMD_TOTALS_GET,
		.doit = gmm_totals_get,
		.policy = gmm_empty_policy,
		.maxattr = GMM_A_PAD,
	},
	{
		.cmd = GMM_CMD_CONTEXT_GET,
		.start = gmm_dump_start,
		.dumpit = gmm_dump_contexts,
		.done = gmm_dump_done,
		.policy = gmm_dump_policy,
		.maxattr = GMM_A_PID,
	},
	{
		.cmd = GMM_CMD_RANGE_GET,
		.start = gmm_dump_start,
		.dumpit = gmm_dump_contexts,
		.done = gmm_dump_done,
		.policy = gmm_dump_policy,
		.maxattr = GMM_A_PID,
	},
	{
		.cmd = GMM_CMD_SUBSCRIBE,
		.doit = gmm_events_subscribe,
		.policy = gmm_empty_policy,
		.maxattr = GMM_A_PAD,
	},
};

struct genl_family gmm_family __ro_after_init = {
	.name = GMM_FAMILY_NAME,
	.version = GMM_FAMILY_VERSION,
	.module = THIS_MODULE,
	.ops = gmm_ops,
	.n_ops = ARRAY_SIZE(gmm_ops),
	.netnsok = true,
	.parallel_ops = true,
};

int gmm_netlink_init(void)
{
	int ret;

	ret = gmm_events_init();
	if (ret)
		return ret;
	ret = genl_register_family(&gmm_family);
	if (ret)
		gmm_events_exit();
	return ret;
}

void gmm_netlink_exit(void)
{
	genl_unregister_family(&gmm_family);
	gmm_events_exit();
}
