/* SPDX-License-Identifier: GPL-2.0 */
#ifndef GMM_OBSERVER_H
#define GMM_OBSERVER_H

#include <linux/skbuff.h>

struct gmm_context;

/**
 * struct gmm_observer - someone who asks over netlink or reads fdinfo
 * @cred: Of whoever opened the file, so that tricking a setuid program into
 *	writing a request gains nothing
 * @pid_ns: The requester's
 * @may_ptrace: @cred has CAP_SYS_PTRACE in its own user namespace
 */
struct gmm_observer {
	const struct cred *cred;
	struct pid_namespace *pid_ns;
	bool may_ptrace;
};

void gmm_observer_init_file(struct gmm_observer *observer, const struct file *file);
int gmm_observer_init(struct gmm_observer *observer, const struct sk_buff *request);
void gmm_observer_destroy(struct gmm_observer *observer);
pid_t gmm_observer_sees(const struct gmm_observer *observer, const struct gmm_context *ctx);

#endif /* GMM_OBSERVER_H */
