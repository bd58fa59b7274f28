/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The generic netlink family that serves observers. kmod/gmm.yaml describes
 * each operation and attribute, and a test holds this file to it.
 *
 * The family is in every network namespace. The observer is whoever opened the
 * socket. It sees a context whose opener is in its PID namespace and passes the
 * credential test of /proc/PID/maps. The opener's credentials are those of the
 * time of the open, and security modules are not consulted. No message holds a
 * page frame.
 */
#ifndef _UAPI_LINUX_GMM_NETLINK_H
#define _UAPI_LINUX_GMM_NETLINK_H

/* The name to resolve the family by. */
#define GMM_FAMILY_NAME "gmm"
/* Never changes: a family that broke its clients would take another name. */
#define GMM_FAMILY_VERSION 1

/**
 * enum gmm_cause - why a range went stale
 * @GMM_CAUSE_UNMAP: Part of it was unmapped or moved.
 * @GMM_CAUSE_REPLACE: A page was discarded or replaced.
 * @GMM_CAUSE_EXIT: Its address space ended, by exit or exec.
 */
enum gmm_cause {
	GMM_CAUSE_UNMAP,
	GMM_CAUSE_REPLACE,
	GMM_CAUSE_EXIT,
};

/* The attributes. */
enum {
	GMM_A_PAD = 1,
	GMM_A_PID,
	GMM_A_UID,
	GMM_A_COMM,
	GMM_A_CONTEXT,
	GMM_A_CONTEXTS,
	GMM_A_RANGES,
	GMM_A_PINNED_BYTES,
	GMM_A_WATCHED_BYTES,
	GMM_A_REVALIDATIONS,
	GMM_A_STALE_UNMAP,
	GMM_A_STALE_REPLACE,
	GMM_A_SLOT,
	GMM_A_GENERATION,
	GMM_A_STATE,
	GMM_A_FLAGS,
	GMM_A_ADDR,
	GMM_A_LENGTH,
	GMM_A_LABEL,
	GMM_A_CAUSE,
	GMM_A_DROPPED,

	__GMM_A_MAX,
	GMM_A_MAX = (__GMM_A_MAX - 1)
};

/*
 * The operations and the events:
 *
 *  - TOTALS_GET:  sums over the contexts that the observer may see
 *  - CONTEXT_GET: dumps those contexts, with their counters
 *  - RANGE_GET:   dumps their ranges: address, length, state, generation, label
 *  - SUBSCRIBE:   sends this socket the events. There is no multicast group,
 *    since each observer has its own view. A user may have 64 such sockets.
 *  - STALE:       a range went stale, and why; at most 100 a second per context
 *  - DROPPED:     how many more there were, a second after the first of them or
 *    when the context is closed
 */
enum {
	GMM_CMD_TOTALS_GET = 1,
	GMM_CMD_CONTEXT_GET,
	GMM_CMD_RANGE_GET,
	GMM_CMD_SUBSCRIBE,
	GMM_CMD_STALE,
	GMM_CMD_DROPPED,

	__GMM_CMD_MAX,
	GMM_CMD_MAX = (__GMM_CMD_MAX - 1)
};

#endif /* _UAPI_LINUX_GMM_NETLINK_H */
