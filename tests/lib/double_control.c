// SPDX-License-Identifier: GPL-2.0
/* Configuring the CUDA double, reading its counters, and checking for leaks. */
#include <dlfcn.h>
#include <stdio.h>

#include "support.h"

int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

void *driver_symbol(const char *name)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW);

	return library ? dlsym(library, name) : NULL;
}

bool on_double(void)
{
	return driver_symbol("cuda_double_stats");
}

struct cuda_double_stats double_stats(void)
{
	typeof(cuda_double_stats) *read_stats = driver_symbol("cuda_double_stats");
	struct cuda_double_stats stats = {};

	if (read_stats)
		read_stats(&stats);
	return stats;
}

void double_setting(const char *setting)
{
	const char *old = getenv("CUDA_DOUBLE");
	char both[1024];

	snprintf(both, sizeof(both), "%s%s%s", old ? old : "", old && *old ? "," : "", setting);
	must_syscall(!setenv("CUDA_DOUBLE", both, 1), "setenv");
}

void double_fail(const char *call, unsigned int skip, int result)
{
	typeof(cuda_double_fail) *arm = driver_symbol("cuda_double_fail");

	must_syscall(arm, "the CUDA double");
	arm(call, skip, result);
}

bool driver_leaked(void)
{
	struct cuda_double_stats stats = double_stats();

	return stats.leaked || stats.context_refs;
}

bool leaked(void)
{
	return driver_leaked() ||
	       (__lsan_do_recoverable_leak_check && __lsan_do_recoverable_leak_check());
}
