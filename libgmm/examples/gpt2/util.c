// SPDX-License-Identifier: MIT
/* Calls that succeed or end the program. */
#include <stdarg.h>

#include "gpt2.h"

void check(int ret)
{
	if (ret)
		die("%s", gmm_last_error());
}

void *must(void *allocated)
{
	if (!allocated)
		die("out of memory");
	return allocated;
}

/* The caller frees the result. */
char *text(const char *format, ...)
{
	va_list args;
	char *result;
	int length;

	va_start(args, format);
	length = vasprintf(&result, format, args);
	va_end(args);
	return must(length < 0 ? NULL : result);
}
