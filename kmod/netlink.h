/* SPDX-License-Identifier: GPL-2.0 */
#ifndef GMM_NETLINK_H
#define GMM_NETLINK_H

#include <net/genetlink.h>

#include <linux/gmm_netlink.h>

/* Room for the attributes of the totals, or of one event. */
#define GMM_MESSAGE_SIZE 256

struct gmm_context;
struct gmm_range;

static inline int gmm_put_u64(struct sk_buff *skb, int type, u64 value)
{
	return nla_put_u64_64bit(skb, type, value, GMM_A_PAD);
}

/* netlink.c */
extern struct genl_family gmm_family;

int gmm_netlink_init(void);
void gmm_netlink_exit(void);
int gmm_put_range(struct sk_buff *skb, pid_t pid, const struct gmm_range *range);

/* events.c */
int gmm_events_init(void);
void gmm_events_exit(void);
int gmm_events_subscribe(struct sk_buff *request, struct genl_info *info);
bool gmm_events_send_stale(const struct gmm_range *range);
void gmm_events_send_dropped(const struct gmm_context *ctx, u64 dropped);

#endif /* GMM_NETLINK_H */
