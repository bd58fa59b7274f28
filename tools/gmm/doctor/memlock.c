// SPDX-License-Identifier: MIT
/* Checks RLIMIT_MEMLOCK, which limits what gmm.ko pins. */
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "doctor.h"

#define ENOUGH_MEMLOCK (1ULL << 30)

static bool has_ipc_lock(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};

	return !syscall(SYS_capget, &header, sets) &&
	       (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

static json_t *low_memlock(const struct rlimit *limit)
{
	json_t *f = finding("memlock", LIMITED, "low", "%s%s", size_of(limit->rlim_cur),
			    has_ipc_lock() ? ", and CAP_IPC_LOCK has no effect in a user "
					     "namespace" :
					     "");

	set_consequence(f, "gmm.ko pins no more than that for all of this user's processes. It "
			   "only watches the rest, where a harmless event renews a registration "
			   "and drops cached casts.");
	if (limit->rlim_max >= ENOUGH_MEMLOCK) {
		add_remedy(f, "Raise it in this shell:", "ulimit -l $(ulimit -Hl)");
	} else if (in_container()) {
		add_remedy(f, "Start the container without the limit:",
			   "docker run --ulimit memlock=-1 ...");
	} else {
		add_remedy(f,
			   "Raise it in this shell:", "sudo prlimit --pid $$ --memlock=unlimited");
		add_remedy(
			f, "For logins from now on (a service needs LimitMEMLOCK=infinity):",
			"echo \"$USER - memlock unlimited\" | sudo tee -a /etc/security/limits.conf");
	}
	return f;
}

json_t *check_memlock(void)
{
	bool exempt = has_ipc_lock() && !in_user_namespace();
	struct rlimit limit = {};
	json_t *f;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY)
		f = finding("memlock", OK, NULL, "unlimited");
	else if (exempt || limit.rlim_cur >= ENOUGH_MEMLOCK)
		f = finding("memlock", OK, NULL, "%s%s", size_of(limit.rlim_cur),
			    exempt ? ", which CAP_IPC_LOCK lifts" : "");
	else
		f = low_memlock(&limit);
	set_fact(f, "soft_bytes", bytes_json(limit.rlim_cur));
	set_fact(f, "hard_bytes", bytes_json(limit.rlim_max));
	set_fact(f, "exempt", json_boolean(exempt));
	return f;
}
