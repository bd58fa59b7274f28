/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An image is the program that a process runs, from one exec to the next. What
 * matters of it here is whether it is dumpable, which kernels keep in one of two
 * places.
 *
 * gmm_image_init() takes the caller's. gmm_image_guard() gives NULL if the image
 * is dumpable, and otherwise the user namespace in which looking at it takes
 * CAP_SYS_PTRACE. It needs rcu_read_lock(), and its result lasts as long.
 */
#ifndef GMM_IMAGE_H
#define GMM_IMAGE_H

#include <linux/sched/coredump.h>
#include <linux/sched/task.h>
#include <linux/user_namespace.h>

#include "compat.h"

#ifdef GMM_HAVE_EXEC_STATE
#include <linux/sched/exec_state.h>

/* A module cannot release a reference to @state, so it holds @task, which does until it execs. */
struct gmm_image {
	struct task_struct *task;
	const struct task_exec_state *state;
	u64 exec_id;
};

static inline void gmm_image_init(struct gmm_image *image)
{
	image->task = get_task_struct(current);
	image->state = rcu_access_pointer(current->exec_state);
	image->exec_id = current->self_exec_id;
}

static inline void gmm_image_destroy(struct gmm_image *image)
{
	put_task_struct(image->task);
}

static inline const struct user_namespace *gmm_image_guard(const struct gmm_image *image)
{
	const struct task_exec_state *state = rcu_dereference(image->task->exec_state);

	/* A second exec may reuse the state's address, but by then the first has moved the id. */
	smp_rmb();
	if (state != image->state || READ_ONCE(image->task->self_exec_id) != image->exec_id)
		return &init_user_ns;
	return READ_ONCE(state->dumpable) == TASK_DUMPABLE_OWNER ? NULL : state->user_ns;
}
#else
/* The image's context holds @mm. */
struct gmm_image {
	struct mm_struct *mm;
};

static inline void gmm_image_init(struct gmm_image *image)
{
	image->mm = current->mm;
}

static inline void gmm_image_destroy(struct gmm_image *image)
{
}

static inline const struct user_namespace *gmm_image_guard(const struct gmm_image *image)
{
	return get_dumpable(image->mm) == SUID_DUMP_USER ? NULL : image->mm->user_ns;
}
#endif

#endif /* GMM_IMAGE_H */
