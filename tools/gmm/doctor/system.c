// SPDX-License-Identifier: MIT
/* Reads the kernel's settings, and checks those for memory. */
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "doctor.h"

#define THP "/sys/kernel/mm/transparent_hugepage"
/* The inode of the first user namespace, which is the same on every machine. */
#define FIRST_USER_NAMESPACE 0xeffffffdU
#define AMPLE_MEMLOCK (1ULL << 30)

bool find_line(const char *path, bool (*wanted)(const char *line, const char *arg), const char *arg,
	       char *buf, size_t size)
{
	FILE *file = fopen(path, "re");
	bool found = false;
	char *line = NULL;
	size_t room = 0;

	*buf = '\0';
	if (!file)
		return false;
	while (!found && getline(&line, &room, file) > 0) {
		line[strcspn(line, "\n")] = '\0';
		found = !wanted || wanted(line, arg);
	}
	if (found)
		snprintf(buf, size, "%s", line);
	free(line);
	fclose(file);
	return found;
}

const char *read_line(const char *path, char *buf, size_t size)
{
	find_line(path, NULL, NULL, buf, size);
	return buf;
}

/* The kernel has no such notion. These are the marks that the runtimes leave. */
bool in_container(void)
{
	return getenv("container") || getenv("KUBERNETES_SERVICE_HOST") ||
	       !access("/.dockerenv", F_OK) || !access("/run/.containerenv", F_OK) ||
	       !access("/run/systemd/container", F_OK);
}

bool in_user_namespace(void)
{
	struct stat st;

	return !stat("/proc/self/ns/user", &st) && st.st_ino != FIRST_USER_NAMESPACE;
}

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
			    has_ipc_lock() ? ", and CAP_IPC_LOCK counts for nothing in a user "
					     "namespace" :
					     "");

	set_consequence(f, "gmm.ko pins no more than that for all of this user's processes. It "
			   "only watches the rest, where a harmless event renews a registration "
			   "and drops cached casts.");
	if (limit->rlim_max >= AMPLE_MEMLOCK) {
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
	else if (exempt || limit.rlim_cur >= AMPLE_MEMLOCK)
		f = finding("memlock", OK, NULL, "%s%s", size_of(limit.rlim_cur),
			    exempt ? ", which CAP_IPC_LOCK lifts" : "");
	else
		f = low_memlock(&limit);
	set_fact(f, "soft_bytes", bytes_json(limit.rlim_cur));
	set_fact(f, "hard_bytes", bytes_json(limit.rlim_max));
	set_fact(f, "exempt", json_boolean(exempt));
	return f;
}

/* The choice in a file such as "always [madvise] never", or "". */
static const char *read_choice(const char *path, char *buf, size_t size)
{
	char *choice = strchr(read_line(path, buf, size), '[');

	if (!choice)
		return "";
	choice[strcspn(choice, "]")] = '\0';
	return choice + 1;
}

json_t *check_huge_pages(void)
{
	uint64_t size = strtoull(line_of(THP "/hpage_pmd_size"), NULL, 10);
	char path[128], buf[128];
	const char *mode;
	json_t *f;

	/* From Linux 6.8 each size has a setting of its own. */
	snprintf(path, sizeof(path), THP "/hugepages-%llukB/enabled", size / 1024ULL);
	mode = read_choice(path, buf, sizeof(buf));
	if (!*mode || !strcmp(mode, "inherit"))
		mode = read_choice(strcpy(path, THP "/enabled"), buf, sizeof(buf));

	if (!*mode) {
		f = finding("huge-pages", ABSENT, "unsupported", "the kernel shows none in /sys");
		add_remedy(f, "Mount /sys, or boot a kernel with CONFIG_TRANSPARENT_HUGEPAGE.",
			   NULL);
	} else if (!strcmp(mode, "never")) {
		f = finding("huge-pages", LIMITED, "never", "transparent huge pages are off");
		add_remedy(f, "Allow them to the programs that ask, on the host:",
			   "echo madvise | sudo tee %s", path);
	} else if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) {
		f = finding("huge-pages", LIMITED, "prctl",
			    "a parent process has turned them off, with PR_SET_THP_DISABLE");
		add_remedy(f, "Start from another parent:", "sudo systemd-run --uid $UID --shell");
	} else {
		f = finding("huge-pages", OK, NULL, "%s, transparent (%s)", size_of(size), mode);
	}
	if (json_array_size(json_object_get(f, "remedy")))
		set_consequence(f, "New host memory faults in one small page at a time, which "
				   "slows loads.");
	set_fact(f, "mode", *mode ? path_json(mode) : json_null());
	set_fact(f, "bytes", json_integer(size));
	return f;
}
