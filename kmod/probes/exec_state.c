// SPDX-License-Identifier: GPL-2.0
/* Is being dumpable a property of tasks, and not of their address space? */
#include <linux/sched.h>
#include <linux/sched/exec_state.h>

static __maybe_unused bool probe(struct task_struct *task)
{
	return rcu_dereference(task->exec_state)->dumpable == TASK_DUMPABLE_OWNER;
}
