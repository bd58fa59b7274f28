// SPDX-License-Identifier: MIT
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <libgmm.h>

#include "core/error.h"

static __thread char message[ERROR_MAX];

const char *gmm_last_error(void)
{
	return message;
}

size_t error_length(void)
{
	return strlen(message);
}

/* Writes @format, then @after, from byte @at of the message on. */
static __printf(2, 0) void compose(size_t at, const char *format, va_list args, const char *after)
{
	char text[ERROR_MAX];
	int length = vsnprintf(text, sizeof(text), format, args);

	if (after && length >= 0 && length < ERROR_MAX)
		snprintf(text + length, sizeof(text) - length, ": %s", after);
	gmm_escape(message + at, sizeof(message) - at, text);
}

void error_set(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	compose(0, format, args, NULL);
	va_end(args);
}

void error_prefix(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	compose(0, format, args, message);
	va_end(args);
}

void error_append(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	compose(error_length(), format, args, NULL);
	va_end(args);
}

void error_keep(struct kept_error *kept, int err)
{
	if (!err || kept->err)
		return;
	kept->err = err;
	memcpy(kept->text, message, error_length() + 1);
}

int error_recall(const struct kept_error *kept)
{
	if (kept->err)
		memcpy(message, kept->text, strlen(kept->text) + 1);
	return kept->err;
}
