// SPDX-License-Identifier: MIT
/* Checks that gmm.ko is loaded, and that this process can open /dev/gmm. */
#include <errno.h>
#include <fcntl.h>
#include <linux/major.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "doctor.h"

#define NODE "/dev/gmm"

static const char without_module[] =
	"libgmm works, but does not see adopted memory being unmapped or replaced.";

/* Returns -1 if the module is not loaded. A container sees the host's /proc/misc. */
static int module_minor(void)
{
	char line[64];

	if (find_line("/proc/misc", ends_with, " gmm", line, sizeof(line)))
		return strtol(line, NULL, 10);
	if (strchr(read_line("/sys/class/misc/gmm/dev", line, sizeof(line)), ':'))
		return strtol(strchr(line, ':') + 1, NULL, 10);
	return -1;
}

static json_t *pass_device(json_t *f)
{
	add_remedy(f, "Start the container with the device:", "docker run --device " NODE " ...");
	return f;
}

/* A node that is created in a user namespace's own /dev cannot be opened. */
static json_t *provide_node(json_t *f, int minor)
{
	if (in_container() || in_user_namespace())
		return pass_device(f);
	add_remedy(f, "Make it (a service needs PrivateDevices=no instead):",
		   "sudo rm -f " NODE " && sudo mknod -m 666 " NODE " c %d %d", MISC_MAJOR, minor);
	return f;
}

static json_t *explain_denial(const struct stat *st)
{
	struct statvfs fs;
	json_t *f;

	if (!statvfs(NODE, &fs) && (fs.f_flag & ST_NODEV)) {
		f = finding("node", LIMITED, "nodev", NODE " is on a mount with nodev");
		if (in_container())
			return pass_device(f);
		add_remedy(f, "Allow devices there:",
			   "sudo mount -o remount,dev $(findmnt -no TARGET -T " NODE ")");
	} else if (faccessat(AT_FDCWD, NODE, R_OK, AT_EACCESS) && !(st->st_mode & S_IROTH)) {
		f = finding("node", LIMITED, "mode",
			    NODE " has mode %04o and owner %u:%u, which keep user %u out%s",
			    st->st_mode & ALLPERMS, st->st_uid, st->st_gid, geteuid(),
			    in_user_namespace() ? " of it, in this user namespace" : "");
		add_remedy(f, "Unless that is intended, open it to all, on the host:",
			   "sudo chmod 666 " NODE);
	} else if (in_user_namespace()) {
		f = finding("node", LIMITED, "user-namespace",
			    NODE " is refused in this user namespace, where only a bind mount of "
				 "the host's node opens");
		pass_device(f);
	} else {
		f = finding("node", LIMITED, "policy", "an ACL or a security module refuses " NODE);
		add_remedy(f, "See which:",
			   "getfacl " NODE "; sudo journalctl -b -g 'denied.*gmm|DENIED.*gmm'");
	}
	return f;
}

static json_t *try_node(const struct stat *st, int minor, bool *opens)
{
	json_t *f;
	int fd;

	/* Opening an unregistered device number would make the kernel look for a module to load. */
	if (!S_ISCHR(st->st_mode) || st->st_rdev != makedev(MISC_MAJOR, minor))
		return provide_node(finding("node", LIMITED, "wrong-node",
					    NODE " is not the module's device, which is %d:%d now",
					    MISC_MAJOR, minor),
				    minor);
	fd = open(NODE, O_RDONLY | O_CLOEXEC);
	if (fd >= 0) {
		close(fd);
		*opens = true;
		return finding("node", OK, NULL, NODE ", mode %04o", st->st_mode & ALLPERMS);
	}
	if (errno == EACCES)
		return explain_denial(st);
	if (errno != EPERM) {
		f = finding("node", LIMITED, "error", "cannot open " NODE ": %m");
		add_remedy(f, "See what the kernel says:", "sudo dmesg | tail");
		return f;
	}
	f = finding("node", LIMITED, "cgroup", "the device cgroup denies " NODE);
	if (!in_container())
		add_remedy(f, "Allow it to a service:",
			   "sudo systemctl set-property UNIT DeviceAllow='" NODE " r'");
	return pass_device(f);
}

static json_t *check_node(int minor, bool *opens)
{
	struct stat st;
	json_t *f;

	if (stat(NODE, &st)) {
		f = provide_node(finding("node", LIMITED, "no-node", "there is no " NODE " here"),
				 minor);
	} else {
		f = try_node(&st, minor, opens);
		set_fact(f, "mode", json_sprintf("%04o", st.st_mode & ALLPERMS));
		set_fact(f, "uid", json_integer(st.st_uid));
		set_fact(f, "gid", json_integer(st.st_gid));
	}
	if (!*opens)
		set_consequence(f, without_module);
	return f;
}

static json_t *check_abi(void)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm *gmm = NULL;
	json_t *f;

	if (gmm_open(GMM_OPTS(gmm_opts, .device = "host", .flags = GMM_OPEN_REQUIRE_MODULE),
		     &gmm) ||
	    gmm_query(gmm, &info)) {
		f = finding("module", LIMITED, "abi", "%s", gmm_last_error());
		set_consequence(f, without_module);
		add_remedy(f, "Install the gmm.ko of libgmm's release, and load it:",
			   "sudo rmmod gmm && sudo modprobe gmm");
	} else {
		f = finding("module", OK, NULL, "gmm.ko is loaded, with ABI %u", info.module_abi);
		set_fact(f, "abi", json_integer(info.module_abi));
	}
	gmm_close(gmm);
	return f;
}

void check_module(json_t *findings)
{
	int minor = module_minor();
	json_t *module, *node;
	bool opens = false;

	if (minor < 0) {
		module = explain_unloaded();
		set_consequence(module, without_module);
		node = finding("node", ABSENT, "no-module", NODE " comes with the module");
	} else {
		node = check_node(minor, &opens);
		module = opens ? check_abi() :
				 finding("module", OK, NULL,
					 "gmm.ko is loaded; its ABI cannot be queried from here");
	}
	set_fact(module, "loaded", json_boolean(minor >= 0));
	append_json(findings, module);
	append_json(findings, node);
}
