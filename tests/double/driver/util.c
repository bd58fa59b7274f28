// SPDX-License-Identifier: GPL-2.0
/* Fatal errors, and allocations that cannot fail. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

void die(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	fputs("CUDA double: ", stderr);
	vfprintf(stderr, format, args);
	fputc('\n', stderr);
	va_end(args);
	abort();
}

void *xcalloc(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		die("out of memory");
	return memory;
}

char *xstrdup(const char *string)
{
	size_t size = strlen(string) + 1;

	return memcpy(xcalloc(size), string, size);
}

/* Grows an array of @count elements, if necessary, to hold one more. */
void *xgrow(void *array, size_t count, size_t size)
{
	if (count & (count - 1))
		return array;
	array = reallocarray(array, count ? 2 * count : 1, size);
	if (!array)
		die("out of memory");
	return array;
}
