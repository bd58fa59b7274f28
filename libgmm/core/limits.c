// SPDX-License-Identifier: MIT
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "core/limits.h"
#include "core/util.h"

#define CGROUP_ROOT "/sys/fs/cgroup"
#define UNLIMITED UINT64_MAX

static FILE *open_in(const char *dir, const char *name)
{
	char path[PATH_MAX];

	if (snprintf(path, sizeof(path), "%s/%s", dir, name) >= (int)sizeof(path))
		return NULL;
	return fopen(path, "re");
}

/* Parses field @index of a file as a number. Returns UNLIMITED for "max", -1 or a missing file. */
static uint64_t read_number(const char *dir, const char *name, int index)
{
	char line[64], *at = line, *end;
	uint64_t value = UNLIMITED;
	FILE *file = open_in(dir, name);

	if (!file)
		return UNLIMITED;
	if (fgets(line, sizeof(line), file)) {
		for (; index >= 0; index--, at = end) {
			value = strtoull(at, &end, 10);
			if (end == at)
				value = UNLIMITED;
		}
	}
	fclose(file);
	return value;
}

static uint64_t read_cpu_limit(const char *dir, bool v2)
{
	uint64_t quota = read_number(dir, v2 ? "cpu.max" : "cpu.cfs_quota_us", 0), period;

	if (quota == UNLIMITED)
		return UNLIMITED;
	period = read_number(dir, v2 ? "cpu.max" : "cpu.cfs_period_us", v2);
	return period && period != UNLIMITED ? div_up(quota, period) : UNLIMITED;
}

static uint64_t read_memory_limit(const char *dir, bool v2)
{
	return read_number(dir, v2 ? "memory.max" : "memory.limit_in_bytes", 0);
}

/* Returns the number after @key in a file of such lines, or @missing. */
static uint64_t read_field(const char *dir, const char *name, const char *key, uint64_t missing)
{
	char line[128];
	uint64_t value = missing;
	FILE *file = open_in(dir, name);

	if (!file)
		return missing;
	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, key, strlen(key)))
			value = strtoull(line + strlen(key), NULL, 10);
	fclose(file);
	return value;
}

/* The page cache counts towards a cgroup's usage, but can be reclaimed. */
static uint64_t read_memory_room(const char *dir, bool v2)
{
	uint64_t limit = read_memory_limit(dir, v2), used, cache;

	if (v2)
		limit = min_u64(limit, read_number(dir, "memory.high", 0));
	if (limit == UNLIMITED)
		return UNLIMITED;
	used = read_number(dir, v2 ? "memory.current" : "memory.usage_in_bytes", 0);
	if (used == UNLIMITED)
		return limit;
	cache = read_field(dir, "memory.stat", v2 ? "active_file " : "total_active_file ", 0) +
		read_field(dir, "memory.stat", v2 ? "inactive_file " : "total_inactive_file ", 0);
	return limit - min_u64(limit, used - min_u64(used, cache));
}

static bool has_controller(char *controllers, const char *wanted)
{
	while (controllers)
		if (!strcmp(strsep(&controllers, ","), wanted))
			return true;
	return false;
}

/* Returns the lowest limit of this process's cgroup and its ancestors, in cgroup v1 or v2. */
static uint64_t cgroup_limit(const char *controller, uint64_t (*read_limit)(const char *, bool))
{
	FILE *file = fopen("/proc/self/cgroup", "re");
	char line[PATH_MAX], dir[PATH_MAX + 64];
	uint64_t limit = UNLIMITED;

	if (!file)
		return limit;
	while (fgets(line, sizeof(line), file)) {
		char *path = line, *controllers, *slash;
		bool v2;

		line[strcspn(line, "\n")] = '\0';
		strsep(&path, ":");
		controllers = strsep(&path, ":");
		if (!path)
			continue;
		v2 = !*controllers;
		if (!v2 && !has_controller(controllers, controller))
			continue;
		do {
			snprintf(dir, sizeof(dir), CGROUP_ROOT "/%s%s", v2 ? "" : controller, path);
			limit = min_u64(limit, read_limit(dir, v2));
			slash = strrchr(path, '/');
			if (slash)
				*slash = '\0';
		} while (slash);
	}
	fclose(file);
	return limit;
}

unsigned int limits_cpus(void)
{
	long cpus = sysconf(_SC_NPROCESSORS_ONLN);
	cpu_set_t set;

	if (!sched_getaffinity(0, sizeof(set), &set))
		cpus = CPU_COUNT(&set);
	return max_u64(1, min_u64(cpus, cgroup_limit("cpu", read_cpu_limit)));
}

uint64_t limits_memory(void)
{
	return min_u64((uint64_t)sysconf(_SC_PHYS_PAGES) * page_size(),
		       cgroup_limit("memory", read_memory_limit));
}

uint64_t limits_available_memory(void)
{
	uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * page_size() / KIB;

	return min_u64(read_field("/proc", "meminfo", "MemAvailable:", free_kib) * KIB,
		       cgroup_limit("memory", read_memory_room));
}

size_t limits_huge_page_size(void)
{
	uint64_t size = read_number("/sys/kernel/mm/transparent_hugepage", "hpage_pmd_size", 0);

	/* With 64 KiB pages it is 512 MiB, which is too much to round an allocation up to. */
	return size && size <= 32 * MIB ? size : 2 * MIB;
}
