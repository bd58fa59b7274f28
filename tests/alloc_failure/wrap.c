// SPDX-License-Identifier: GPL-2.0
/*
 * build.mk has the linker send each call that a WRAP() names here. If the library comes to use
 * another function that allocates, its free() takes the count of blocks below zero.
 */
#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <jansson.h>

#include "wrap.h"

#define WRAP(type, name, ...)            \
	type __wrap_##name(__VA_ARGS__); \
	type __wrap_##name(__VA_ARGS__)

struct shortage *shortage;
struct holdings held;

static bool refused(void)
{
	unsigned long number;

	if (!shortage->armed)
		return false;
	number = ++shortage->count;
	if (number == shortage->nth)
		shortage->depth = backtrace(shortage->frames, MAX_FRAMES);
	else if (number < shortage->nth || !shortage->lasting)
		return false;
	errno = ENOMEM;
	return true;
}

static void *hold(void *block)
{
	held.blocks += !!block;
	return block;
}

#define HOLD(call) (refused() ? NULL : hold(call))
/* A call that is given a buffer may need memory all the same. */
#define HOLD_UNLESS(buffer, call) (refused() ? NULL : (buffer) ? (call) : hold(call))

WRAP(void *, malloc, size_t size)
{
	return HOLD(malloc(size));
}

WRAP(void *, calloc, size_t count, size_t size)
{
	return HOLD(calloc(count, size));
}

WRAP(void *, aligned_alloc, size_t align, size_t size)
{
	return HOLD(aligned_alloc(align, size));
}

WRAP(void *, realloc, void *old, size_t size)
{
	return HOLD_UNLESS(old, realloc(old, size));
}

WRAP(void *, reallocarray, void *old, size_t count, size_t size)
{
	return HOLD_UNLESS(old, reallocarray(old, count, size));
}

WRAP(char *, strdup, const char *text)
{
	return HOLD(strdup(text));
}

WRAP(char *, strndup, const char *text, size_t size)
{
	return HOLD(strndup(text, size));
}

WRAP(char *, realpath, const char *path, char *buffer)
{
	return HOLD_UNLESS(buffer, realpath(path, buffer));
}

WRAP(char *, getcwd, char *buffer, size_t size)
{
	return HOLD_UNLESS(buffer, getcwd(buffer, size));
}

#define PRINTS_2 __attribute__((format(printf, 2, 3)))
#define PRINTS_3 __attribute__((format(printf, 3, 4)))

static __attribute__((format(printf, 2, 0))) int print(char **out, const char *format, va_list args)
{
	int length = refused() ? -1 : vasprintf(out, format, args);

	held.blocks += length >= 0;
	return length;
}

WRAP(PRINTS_2 int, asprintf, char **out, const char *format, ...)
{
	va_list args;
	int length;

	va_start(args, format);
	length = print(out, format, args);
	va_end(args);
	return length;
}

/* What _FORTIFY_SOURCE makes of asprintf(). */
WRAP(PRINTS_3 int, __asprintf_chk, char **out, int flag, const char *format, ...)
{
	va_list args;
	int length;

	va_start(args, format);
	length = print(out, format, args);
	va_end(args);
	return length;
}

WRAP(int, scandirat64, int fd, const char *path, struct dirent ***out,
     int (*filter)(const struct dirent *), typeof(alphasort) *order)
{
	int count = refused() ? -1 : scandirat(fd, path, out, filter, order);

	if (count >= 0)
		held.blocks += count + !!*out;
	return count;
}

WRAP(void, free, void *block)
{
	held.blocks -= !!block;
	free(block);
}

static void *counted_malloc(size_t size)
{
	return hold(malloc(size));
}

/* jansson's allocations never fail here. They are counted, so that a leaked value shows. */
__attribute__((constructor)) static void count_jansson(void)
{
	json_set_alloc_funcs(counted_malloc, __wrap_free);
}

/* What these two hold shows as a descriptor. */
WRAP(FILE *, fopen64, const char *path, const char *mode)
{
	return refused() ? NULL : fopen(path, mode);
}

WRAP(DIR *, opendir, const char *path)
{
	return refused() ? NULL : opendir(path);
}

static long in_pages(size_t size)
{
	return (size + getpagesize() - 1) / getpagesize() * getpagesize();
}

WRAP(void *, mmap64, void *at, size_t size, int access, int flags, int fd, off_t offset)
{
	void *addr = refused() ? MAP_FAILED : mmap(at, size, access, flags, fd, offset);

	if (addr != MAP_FAILED && !(flags & MAP_FIXED))
		held.mapped_bytes += in_pages(size);
	return addr;
}

WRAP(int, mprotect, void *addr, size_t size, int access)
{
	return refused() ? -1 : mprotect(addr, size, access);
}

WRAP(int, munmap, void *addr, size_t size)
{
	int ret = munmap(addr, size);

	held.mapped_bytes -= ret ? 0 : in_pages(size);
	return ret;
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attr, void *(*fn)(void *),
     void *arg)
{
	int err = refused() ? EAGAIN : pthread_create(thread, attr, fn, arg);

	held.threads += !err;
	return err;
}

WRAP(int, pthread_join, pthread_t thread, void **result)
{
	int err = pthread_join(thread, result);

	held.threads -= !err;
	return err;
}
