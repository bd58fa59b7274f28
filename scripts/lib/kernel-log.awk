# SPDX-License-Identifier: MIT
# Classifies a guest kernel's log. Prints one of these words and the number of the deciding line:
#
#   clean       nothing is wrong
#   trouble     a warning, a leak, a crash, or a stall with gmm.ko in a backtrace
#   breakpoint  a known fault of QEMU's
#   starved     stalls outside gmm.ko, on CPUs that the host hardly ran meanwhile
#   stalled     stalls outside gmm.ko that may have another cause, or that ended in a panic
#
# A guest's clock advances while the host runs something else, so a busy host looks like a stall.

function conclude(word, line) {
	verdict = word
	place = line
	exit
}

# The kernel patches its code through a breakpoint, which another emulated CPU can go on seeing.
# That one then traps, or stalls the one that patches.
/int3: 0000/ && !ours { conclude("breakpoint", NR) }
stall && /text_poke/ && !/ \? / { patching = 1 }

/detected (expedited )?stall|BUG: (soft|workqueue) lockup/ {
	if (!stall)
		stall = NR
	ticks = 0
	next
}
stall && /Kernel panic - not syncing: (RCU Stall|softlockup)/ { uncertain = 1; next }
/WARNING:|BUG:|Oops|Kernel panic|UBSAN:|unreferenced object|Initramfs unpacking|INFO: task/ ||
!stall && /Call Trace:/ {
	conclude("trouble", stall && ours ? stall : NR)
}
!stall { next }

# "Modules linked in" names gmm.ko in every report. A frame with a "?" may be left from an old call.
/\+0x[0-9a-f]+\/0x[0-9a-f]+ \[gmm[] ]/ {
	if (/ \? /)
		uncertain = 1
	else
		ours = 1
}

# Code that returns with a lock held, or with preemption off, stalls the kernel from outside. Then
# a task is named, or the CPU has taken its timer's ticks for most of the grace period.
/Tasks blocked on level/ { uncertain = 1 }
match($0, /[0-9]+ ticks this GP/) && substr($0, RSTART) + 0 > ticks {
	ticks = substr($0, RSTART) + 0
}
match($0, /t=[0-9]+ jiffies/) && 2 * ticks > substr($0, RSTART + 2) + 0 { uncertain = 1 }

END {
	if (verdict)
		print verdict, place
	else if (stall)
		print (patching ? "breakpoint" : ours ? "trouble" : uncertain ? "stalled" : "starved"), stall
	else
		print "clean", 0
}
