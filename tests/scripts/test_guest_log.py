# SPDX-License-Identifier: GPL-2.0
"""How scripts/guest judges a kernel's log: a busy host's stalls are not taken for gmm.ko's."""

import subprocess

import pytest
from programs import TOP

BOOT = "[    1.0] gmm: loading out-of-tree module taints kernel.\n"
PANIC = "[   90.0] Kernel panic - not syncing: RCU Stall\n[   90.0] Call Trace:\n"
OTHER_CPU = """\
rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:
rcu: \t1-...!: (0 ticks this GP) idle=0ad4/1/0x4000000000000000 softirq=91/91 fqs=0
rcu: \t(detected by 0, t=5252 jiffies, g=-227, q=20 ncpus=2)
"""
EXPEDITED = (
    "rcu: INFO: rcu_sched detected expedited stalls on CPUs/tasks: { 1-.... } 5300 jiffies\n"
)
PREEMPTED = "rcu: \tTasks blocked on level-0 rcu_node (CPUs 0-1): P163/1:b..l\n"
SOFT_LOCKUP = "watchdog: BUG: soft lockup - CPU#0 stuck for 26s! [sh:198]\n"
WARNING = "WARNING: CPU: 0 PID: 7 at mm/gup.c:1 try_grab_page+0x1/0x2\n"
OURS = "gmm_range_check+0x3c/0x70 [gmm]"


def stall(ticks=1):
    return f"""\
[   15.9] rcu: INFO: rcu_preempt self-detected stall on CPU
[   15.9] rcu: \t0-...!: ({ticks} ticks this GP) idle=5a1c/1/0x4000000000000000 softirq=6/6 fqs=0
[   15.9] rcu: \t(t=5256 jiffies g=-323 q=25 ncpus=2)
"""


def backtrace(frame="do_user_addr_fault+0x20c/0x6a0", rip="handle_mm_fault+0x97/0x2f0"):
    return f"""\
[   16.0] Modules linked in: gmm(OE) [last unloaded: gmm(OE)]
[   16.0] CPU: 0 UID: 0 PID: 198 Comm: gmm Tainted: G           OE
[   16.0] RIP: 0010:{rip}
[   16.0] Call Trace:
[   16.0]  {frame}
"""


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ("", "clean 0"),
        (stall() + backtrace(), "starved 2"),
        (OTHER_CPU + backtrace() + stall() + backtrace(), "starved 2"),
        (EXPEDITED + backtrace(), "starved 2"),
        (SOFT_LOCKUP + backtrace(), "starved 2"),
        (stall() + backtrace() + PANIC, "stalled 2"),
        (stall(5250) + backtrace(), "stalled 2"),
        (OTHER_CPU + PREEMPTED + backtrace(), "stalled 2"),
        (stall() + backtrace(f"? {OURS}"), "stalled 2"),
        (stall(5250) + backtrace(rip=OURS) + PANIC, "trouble 2"),
        (OTHER_CPU + backtrace(OURS), "trouble 2"),
        (OTHER_CPU + PREEMPTED + backtrace(OURS), "trouble 2"),
        (SOFT_LOCKUP + backtrace(OURS), "trouble 2"),
        (stall() + backtrace() + stall() + backtrace(OURS), "trouble 2"),
        (stall() + backtrace(OURS) + backtrace("? text_poke_bp+0x1/0x2"), "trouble 2"),
        (stall() + WARNING, "trouble 5"),
        (stall() + "BUG: gmm.ko cannot be unloaded\n", "trouble 5"),
        (stall() + "unreferenced object 0xffff8880 (size 64):\n", "trouble 5"),
        (stall() + "Kernel panic - not syncing: Attempted to kill init!\n", "trouble 5"),
        (WARNING + stall(), "trouble 2"),
        (backtrace(), "trouble 5"),
        ("INFO: task sh:198 blocked for more than 120 seconds.\n", "trouble 2"),
        ("Oops: int3: 0000 [#1] PREEMPT SMP\n" + backtrace(), "breakpoint 2"),
        (stall(5250) + backtrace("text_poke_bp_batch+0x1/0x2") + PANIC, "breakpoint 2"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_verdict(log, verdict):
    command = ["awk", "-f", TOP / "scripts/lib/kernel-log.awk"]
    text = (BOOT + log).replace("\n", "\r\n")
    assert subprocess.check_output(command, input=text.encode()).decode() == verdict + "\n"
