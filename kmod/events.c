// SPDX-License-Identifier: GPL-2.0
/*
 * Stale events. Each listener may see different processes, under different
 * numbers and from any network namespace, which one multicast message cannot
 * serve. So sockets subscribe, and each gets a message made for it.
 */
#include <linux/cred.h>
#include <linux/netlink.h>
#include <linux/notifier.h>
#include <linux/slab.h>
#include <net/sock.h>

#include "netlink.h"
#include "observer.h"
#include "range.h"

/* Every listener costs every process's reaper some time. */
#define GMM_LISTENERS_PER_USER 64

/**
 * struct gmm_listener - a subscribed socket
 * @node: In gmm_listeners
 * @observer: Who opened it
 * @sk: Held, to tell when it has been closed and its port may be another's
 * @portid: Its port
 */
struct gmm_listener {
	struct list_head node;
	struct gmm_observer observer;
	struct sock *sk;
	u32 portid;
};

static LIST_HEAD(gmm_listeners);
static DECLARE_RWSEM(gmm_listeners_lock);

static void gmm_listener_free(struct gmm_listener *listener)
{
	list_del(&listener->node);
	gmm_observer_destroy(&listener->observer);
	sock_put(listener->sk);
	kfree(listener);
}

static int gmm_listener_add(struct gmm_listener *new)
{
	struct gmm_listener *listener;
	unsigned int count = 0;

	list_for_each_entry(listener, &gmm_listeners, node) {
		if (listener->sk == new->sk)
			return -EEXIST;
		count += listener->observer.cred->user == new->observer.cred->user;
	}
	if (count >= GMM_LISTENERS_PER_USER)
		return -ENOSPC;
	list_add_tail(&new->node, &gmm_listeners);
	return 0;
}

int gmm_events_subscribe(struct sk_buff *request, struct genl_info *info)
{
	struct gmm_listener *listener;
	int ret;

	listener = kzalloc(sizeof(*listener), GFP_KERNEL_ACCOUNT);
	if (!listener)
		return -ENOMEM;
	ret = gmm_observer_init(&listener->observer, request);
	if (ret) {
		kfree(listener);
		return ret;
	}
	INIT_LIST_HEAD(&listener->node);
	listener->sk = NETLINK_CB(request).sk;
	sock_hold(listener->sk);
	listener->portid = info->snd_portid;

	down_write(&gmm_listeners_lock);
	ret = gmm_listener_add(listener);
	up_write(&gmm_listeners_lock);
	if (ret)
		gmm_listener_free(listener);
	return ret == -EEXIST ? 0 : ret;
}

/**
 * struct gmm_event - something to tell the listeners
 * @ctx: Where it happened
 * @range: The range that went stale, or NULL
 * @dropped: Without a range, the number of events that were not sent
 */
struct gmm_event {
	const struct gmm_context *ctx;
	const struct gmm_range *range;
	u64 dropped;
};

static bool gmm_put_event(struct sk_buff *skb, const struct gmm_event *event, pid_t pid)
{
	const struct gmm_range *range = event->range;

	if (range)
		return !gmm_put_range(skb, pid, range) &&
		       !nla_put_u32(skb, GMM_A_CAUSE, range->cause);
	return !nla_put_u32(skb, GMM_A_PID, pid) &&
	       !nla_put_u32(skb, GMM_A_CONTEXT, event->ctx->id) &&
	       !gmm_put_u64(skb, GMM_A_DROPPED, event->dropped);
}

static int gmm_listener_send(struct gmm_listener *listener, const struct gmm_event *event,
			     pid_t pid)
{
	struct sk_buff *skb = genlmsg_new(GMM_MESSAGE_SIZE, GFP_KERNEL);
	void *header;

	if (!skb)
		return -ENOMEM;
	header = genlmsg_put(skb, listener->portid, 0, &gmm_family, 0,
			     event->range ? GMM_CMD_STALE : GMM_CMD_DROPPED);
	if (!header || !gmm_put_event(skb, event, pid)) {
		nlmsg_free(skb);
		return -EMSGSIZE;
	}
	genlmsg_end(skb, header);

	/* Asked last, because a closed socket's port may be given to somebody else. */
	if (sock_flag(listener->sk, SOCK_DEAD)) {
		nlmsg_free(skb);
		return -ECONNREFUSED;
	}
	return genlmsg_unicast(sock_net(listener->sk), skb, listener->portid);
}

/* To those who may know. It never waits for a listener. */
static void gmm_events_send(const struct gmm_event *event)
{
	struct gmm_listener *listener;

	down_read(&gmm_listeners_lock);
	list_for_each_entry(listener, &gmm_listeners, node) {
		pid_t pid = gmm_observer_sees(&listener->observer, event->ctx);

		if (pid)
			gmm_listener_send(listener, event, pid);
	}
	up_read(&gmm_listeners_lock);
}

/**
 * gmm_events_send_stale() - say that a range went stale
 * @range: The range
 *
 * Context: The reaper of the range's context.
 * Return: false if the rate limit dropped the event.
 */
bool gmm_events_send_stale(const struct gmm_range *range)
{
	if (list_empty(&gmm_listeners))
		return true;
	if (!__ratelimit(&range->ctx->event_limit))
		return false;
	gmm_events_send(&(struct gmm_event){ .ctx = range->ctx, .range = range });
	return true;
}

void gmm_events_send_dropped(const struct gmm_context *ctx, u64 dropped)
{
	gmm_events_send(&(struct gmm_event){ .ctx = ctx, .dropped = dropped });
}

static int gmm_socket_closed(struct notifier_block *block, unsigned long event, void *data)
{
	const struct netlink_notify *notify = data;
	struct gmm_listener *listener, *next;

	if (event != NETLINK_URELEASE || notify->protocol != NETLINK_GENERIC)
		return NOTIFY_DONE;

	down_write(&gmm_listeners_lock);
	list_for_each_entry_safe(listener, next, &gmm_listeners, node) {
		if (sock_flag(listener->sk, SOCK_DEAD))
			gmm_listener_free(listener);
	}
	up_write(&gmm_listeners_lock);
	return NOTIFY_DONE;
}

static struct notifier_block gmm_socket_notifier = {
	.notifier_call = gmm_socket_closed,
};

int gmm_events_init(void)
{
	return netlink_register_notifier(&gmm_socket_notifier);
}

/* The family and every context are gone, so nothing else uses the list. */
void gmm_events_exit(void)
{
	struct gmm_listener *listener, *next;

	netlink_unregister_notifier(&gmm_socket_notifier);
	list_for_each_entry_safe(listener, next, &gmm_listeners, node)
		gmm_listener_free(listener);
}
