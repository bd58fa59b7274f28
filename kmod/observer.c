// SPDX-License-Identifier: GPL-2.0
/*
 * A range's address gives away a process's layout, so the rule is that of
 * /proc/PID/maps. ptrace_may_access() is not exported, and could not be asked
 * from the reaper, where neither party is current; its test of credentials is
 * made here, against those that opened the context.
 */
#include <linux/cred.h>
#include <linux/netlink.h>
#include <linux/pid_namespace.h>
#include <linux/user_namespace.h>
#include <net/sock.h>

#include "context.h"
#include "observer.h"

/* The observer is whoever opened @file. */
void gmm_observer_init_file(struct gmm_observer *observer, const struct file *file)
{
	observer->cred = get_cred(file->f_cred);
	observer->pid_ns = get_pid_ns(task_active_pid_ns(current));
	observer->may_ptrace = file_ns_capable(file, file->f_cred->user_ns, CAP_SYS_PTRACE);
}

/* Called while @request is being sent, which keeps its socket open. */
int gmm_observer_init(struct gmm_observer *observer, const struct sk_buff *request)
{
	const struct file *file = NETLINK_CB(request).sk->sk_socket->file;

	if (!file)
		return -EPERM;
	gmm_observer_init_file(observer, file);
	return 0;
}

void gmm_observer_destroy(struct gmm_observer *observer)
{
	put_pid_ns(observer->pid_ns);
	put_cred(observer->cred);
}

/* A capability reaches down the namespaces, and a namespace's owner has them all in it. */
static bool gmm_observer_rules(const struct gmm_observer *observer, const struct user_namespace *ns)
{
	const struct cred *cred = observer->cred;

	for (; ns; ns = ns->parent) {
		if (ns == cred->user_ns)
			return observer->may_ptrace;
		if (ns->parent == cred->user_ns && uid_eq(ns->owner, cred->euid))
			return true;
	}
	return false;
}

static bool gmm_observer_is_peer(const struct gmm_observer *observer, const struct cred *target)
{
	const struct cred *cred = observer->cred;

	return uid_eq(cred->fsuid, target->uid) && uid_eq(cred->fsuid, target->euid) &&
	       uid_eq(cred->fsuid, target->suid) && gid_eq(cred->fsgid, target->gid) &&
	       gid_eq(cred->fsgid, target->egid) && gid_eq(cred->fsgid, target->sgid) &&
	       cred->user_ns == target->user_ns &&
	       cap_issubset(target->cap_permitted, cred->cap_effective);
}

/**
 * gmm_observer_sees() - decide whether an observer may know of a context
 * @observer: The observer
 * @ctx: The context
 *
 * Return: The context's pid as the observer numbers it, or 0 if it is hidden.
 */
pid_t gmm_observer_sees(const struct gmm_observer *observer, const struct gmm_context *ctx)
{
	const struct user_namespace *guard;
	bool hidden;

	if (!gmm_observer_is_peer(observer, ctx->cred) &&
	    !gmm_observer_rules(observer, ctx->cred->user_ns))
		return 0;

	rcu_read_lock();
	guard = gmm_image_guard(&ctx->image);
	hidden = guard && !gmm_observer_rules(observer, guard);
	rcu_read_unlock();
	return hidden ? 0 : pid_nr_ns(ctx->pid, observer->pid_ns);
}
