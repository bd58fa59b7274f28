// SPDX-License-Identifier: MIT
/* Explains why gmm.ko is not loaded, without trying to load it. */
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "doctor.h"

#define MODULES "/lib/modules/"
#define SECURE_BOOT "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
#define FIELD_MAX 256

/* The variable's value follows four bytes of attributes. */
static bool secure_boot(void)
{
	int fd = open(SECURE_BOOT, O_RDONLY | O_CLOEXEC);
	char variable[5];
	bool on;

	if (fd < 0)
		return false;
	on = read(fd, variable, sizeof(variable)) == sizeof(variable) && variable[4];
	close(fd);
	return on;
}

/*
 * Returns what makes the kernel require a signature, or NULL. module_sig_check() looks only at
 * sig_enforce and lockdown. Distributions turn one of them on under Secure Boot.
 */
static const char *signature_required_by(void)
{
	const char *lockdown = line_of("/sys/kernel/security/lockdown");
	bool enforced = !strcmp(line_of("/sys/module/module/parameters/sig_enforce"), "Y");
	bool locked = *lockdown && !strstr(lockdown, "[none]");

	if (secure_boot() && (enforced || locked || !*lockdown))
		return "Secure Boot";
	if (enforced)
		return "sig_enforce";
	return locked ? "lockdown" : NULL;
}

/* A line of modules.dep is "PATH: DEPENDENCIES". */
static bool is_our_module(const char *line, const char *unused)
{
	size_t length = strcspn(line, ":");
	const char *slash = memrchr(line, '/', length), *name = slash ? slash + 1 : line;

	return !strncmp(name, "gmm.ko:", 7) || !strncmp(name, "gmm.ko.", 7);
}

/* Finds the file that modprobe would load into kernel @release. */
static bool find_module(const char *release, char file[PATH_MAX])
{
	char line[PATH_MAX / 2];

	snprintf(file, PATH_MAX, MODULES "%s/modules.dep", release);
	if (!find_line(file, is_our_module, NULL, line, sizeof(line)))
		return false;
	line[strcspn(line, ":")] = '\0';
	snprintf(file, PATH_MAX, MODULES "%s/%s", release, line);
	return !access(file, F_OK);
}

static bool find_other_kernel(char release[FIELD_MAX])
{
	char file[PATH_MAX];
	bool found = false;
	glob_t kernels;

	if (glob(MODULES "*", 0, NULL, &kernels))
		return false;
	for (size_t i = kernels.gl_pathc; i-- && !found;) {
		snprintf(release, FIELD_MAX, "%s", kernels.gl_pathv[i] + strlen(MODULES));
		found = find_module(release, file);
	}
	globfree(&kernels);
	return found;
}

/* Runs modinfo, which handles compressed modules and PKCS#7. Returns false if that fails. */
static bool modinfo(const char *file, const char *field, char value[FIELD_MAX])
{
	char *argv[] = { "modinfo", "-F", (char *)field, (char *)file, NULL };
	posix_spawn_file_actions_t actions;
	int channel[2], status = -1;
	ssize_t got = 0;
	pid_t child;

	*value = '\0';
	if (pipe2(channel, O_CLOEXEC))
		return false;
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, channel[1], STDOUT_FILENO);
	posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
	/* One field fits in the pipe. */
	if (!posix_spawn(&child, "/sbin/modinfo", &actions, NULL, argv, environ))
		waitpid(child, &status, 0);
	posix_spawn_file_actions_destroy(&actions);
	close(channel[1]);
	if (!status)
		got = read(channel[0], value, FIELD_MAX - 1);
	close(channel[0]);
	value[got > 0 ? got : 0] = '\0';
	value[strcspn(value, "\n")] = '\0';
	return !status;
}

static bool is_certificate(const char *line, const char *name)
{
	return strstr(line, " asymmetri ") && strstr(line, name);
}

/* Only root sees the kernel's certificates in /proc/keys. */
static bool lacks_certificate(const char *signer)
{
	char line[FIELD_MAX];

	return find_line("/proc/keys", is_certificate, "", line, sizeof(line)) && !geteuid() &&
	       !in_user_namespace() &&
	       !find_line("/proc/keys", is_certificate, signer, line, sizeof(line));
}

static void advise_enrolling(json_t *f, const char *advice)
{
	add_remedy(f, advice, "sudo mokutil --import /var/lib/dkms/mok.pub");
}

static void advise_signing(json_t *f)
{
	add_remedy(f,
		   "Sign it, uncompressed. This takes DKMS's key; hosts.rst in gmm's manual "
		   "tells how to make one:",
		   "sudo /lib/modules/$(uname -r)/build/scripts/sign-file sha256 "
		   "/var/lib/dkms/mok.{key,pub} $(/sbin/modinfo -n gmm)");
	advise_enrolling(f, "Unless the key is enrolled, do that and reboot:");
}

static json_t *advise_installing(json_t *f, const char *required_by)
{
	add_remedy(f, "Build and install it, in gmm's source:",
		   "sudo make -C /lib/modules/$(uname -r)/build M=$PWD modules modules_install");
	add_remedy(f,
		   required_by ?
			   "This kernel loads only signed modules. Run depmod, and check again:" :
			   "Then load it:",
		   "sudo depmod && %s", required_by ? "gmm doctor" : "sudo modprobe gmm");
	return f;
}

static json_t *other_kernel(const char *theirs, const char *ours, const char *required_by)
{
	return advise_installing(finding("module", LIMITED, "other-kernel",
					 "gmm.ko was built for Linux %s, and this is %s", theirs,
					 ours),
				 required_by);
}

static json_t *explain_installed(const char *file, const char *release, const char *required_by)
{
	char built[FIELD_MAX], signature[FIELD_MAX], signer[FIELD_MAX];
	bool known = modinfo(file, "sig_id", signature), key_unverified = false;
	json_t *f;

	/* A kmod that was built without OpenSSL sees a signature, but no signer. */
	modinfo(file, "signer", signer);
	modinfo(file, "vermagic", built);
	built[strcspn(built, " ")] = '\0';
	/* Red Hat links a module there after checking that its symbols are compatible. */
	if (*built && strcmp(built, release) != 0 && !strstr(file, "/weak-updates/"))
		return other_kernel(built, release, required_by);

	if (required_by && known && !*signature) {
		f = finding("module", LIMITED, "unsigned", "gmm.ko is unsigned, which %s rejects",
			    required_by);
		advise_signing(f);
	} else if (required_by && lacks_certificate(signer)) {
		f = finding("module", LIMITED, "unknown-key",
			    "%s rejects gmm.ko: the kernel has no key of its signer, \"%s\"",
			    required_by, signer);
		advise_enrolling(f, "Enrol that key (this is DKMS's), and reboot:");
	} else {
		f = finding("module", LIMITED, "not-loaded", "gmm.ko is installed, but not loaded");
		key_unverified = required_by;
	}
	add_remedy(f, "Load it:", "sudo modprobe gmm");
	add_remedy(f, "To have that done at each boot:",
		   "echo gmm | sudo tee /etc/modules-load.d/gmm.conf");
	if (key_unverified)
		advise_enrolling(f, "This kernel checks signatures. If it rejects the key, enrol "
				    "that and reboot:");
	if (known)
		set_fact(f, "signer", *signer ? path_json(signer) : json_null());
	return f;
}

json_t *explain_unloaded(void)
{
	const char *required_by = signature_required_by();
	char file[PATH_MAX], other[FIELD_MAX];
	struct utsname kernel = {};
	json_t *f;

	uname(&kernel);
	if (find_module(kernel.release, file)) {
		f = explain_installed(file, kernel.release, required_by);
		set_fact(f, "file", path_json(file));
	} else if (in_container()) {
		f = finding("module", ABSENT, "host", "the container's host has not loaded gmm.ko");
		add_remedy(f, "Find the cause on the host:", "gmm doctor");
	} else if (find_other_kernel(other)) {
		f = other_kernel(other, kernel.release, required_by);
	} else {
		f = advise_installing(finding("module", ABSENT, "not-installed",
					      "gmm.ko is not installed for Linux %s",
					      kernel.release),
				      required_by);
	}
	if (!strcmp(line_of("/proc/sys/kernel/modules_disabled"), "1"))
		add_remedy(f, "kernel.modules_disabled is set, so it loads only at a boot.", NULL);
	set_fact(f, "kernel", path_json(kernel.release));
	set_fact(f, "signature_demanded_by", required_by ? json_string(required_by) : json_null());
	return f;
}
