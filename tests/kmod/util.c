// SPDX-License-Identifier: GPL-2.0
#include <fcntl.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "util.h"

double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

bool in_guest(void)
{
	return getenv("GMM_GUEST");
}

bool write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);
	bool written;

	if (fd < 0)
		return false;
	written = write(fd, text, strlen(text)) == (ssize_t)strlen(text);
	close(fd);
	return written;
}

void guest_setting(const char *path, const char *text)
{
	if (in_guest())
		write_text(path, text);
}

long read_number(const char *path, const char *key)
{
	FILE *file = fopen(path, "re");
	long number = -1;
	char line[256];

	if (!file)
		return -1;
	while (number < 0 && fgets(line, sizeof(line), file)) {
		if (!strncmp(line, key, strlen(key)))
			number = strtol(line + strlen(key), NULL, 10);
	}
	fclose(file);
	return number;
}

long vm_pin(void)
{
	return read_number("/proc/self/status", "VmPin:") * 1024;
}

long system_pins(void)
{
	/* The counters are per CPU until this write folds them in. */
	MUST(write_text("/proc/sys/vm/stat_refresh", "1"));
	return read_number("/proc/vmstat", "nr_foll_pin_acquired") -
	       read_number("/proc/vmstat", "nr_foll_pin_released");
}

#define ASIDE ((void *)((uintptr_t)1 << 45))

void *address_aside(size_t size)
{
	void *addr = mmap(ASIDE, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	MUST(addr != MAP_FAILED && !munmap(addr, size));
	return addr;
}

static char *map_written(void *addr, size_t size, int flags, int fd)
{
	char *memory = mmap(addr, size, PROT_RW, flags | (addr ? MAP_FIXED : 0), fd, 0);

	MUST(memory != MAP_FAILED);
	for (size_t at = 0; at < size; at += PAGE)
		memory[at] = 1;
	return memory;
}

char *map_private(void *addr, size_t size)
{
	return map_written(addr, size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

char *map_shared(void *addr, size_t size, int fd)
{
	return map_written(addr, size, MAP_SHARED, fd);
}

int make_memfd(size_t size)
{
	int fd = memfd_create("gmm-test", MFD_CLOEXEC);

	MUST(fd >= 0 && !ftruncate(fd, size));
	return fd;
}

void punch(int fd, size_t offset, size_t size)
{
	MUST(!fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size));
}

char *map_hugetlb(int flags, int fd)
{
	char *memory;

	guest_setting("/proc/sys/vm/nr_overcommit_hugepages", "8");
	if (read_number("/proc/meminfo", "Hugepagesize:") != HUGE_PAGE / 1024)
		return NULL;
	flags |= fd < 0 ? MAP_ANONYMOUS | MAP_HUGETLB : 0;
	memory = mmap(ASIDE, HUGE_PAGE, PROT_RW, flags, fd, 0);
	if (memory == MAP_FAILED)
		return NULL;
	*memory = 1;
	return memory;
}

void become(uid_t uid)
{
	MUST(!setgroups(0, NULL) && !setresgid(uid, uid, uid) && !setresuid(uid, uid, uid));
	/* As if it had been started by that user. */
	MUST(!prctl(PR_SET_DUMPABLE, 1));
}

int wait_for(pid_t child)
{
	int status;

	MUST(child > 0 && waitpid(child, &status, 0) == child);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
