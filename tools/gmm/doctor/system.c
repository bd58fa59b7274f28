// SPDX-License-Identifier: MIT
/* Reads the kernel's settings, and detects containers and user namespaces. */
#include <sys/stat.h>
#include <unistd.h>

#include "doctor.h"

/* The inode of the initial user namespace, which is the same on every machine. */
#define INIT_USER_NAMESPACE 0xeffffffdU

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

/* The kernel has no notion of a container, so this looks for the marks that runtimes leave. */
bool in_container(void)
{
	return getenv("container") || getenv("KUBERNETES_SERVICE_HOST") ||
	       !access("/.dockerenv", F_OK) || !access("/run/.containerenv", F_OK) ||
	       !access("/run/systemd/container", F_OK);
}

bool in_user_namespace(void)
{
	struct stat st;

	return !stat("/proc/self/ns/user", &st) && st.st_ino != INIT_USER_NAMESPACE;
}
