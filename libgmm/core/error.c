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

void error_format(enum error_edit edit, const char *format, ...)
{
	size_t at = edit == ERROR_APPEND ? error_length() : 0;
	char text[ERROR_MAX];
	va_list args;
	int length;

	va_start(args, format);
	length = vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	if (edit == ERROR_PREFIX && length >= 0 && length < ERROR_MAX)
		snprintf(text + length, sizeof(text) - length, ": %.*s", ERROR_MAX - 3, message);
	gmm_escape(message + at, sizeof(message) - at, text);
}

void error_save(struct saved_error *saved, int err)
{
	if (!err || saved->err)
		return;
	saved->err = err;
	memcpy(saved->text, message, error_length() + 1);
}

int error_restore(const struct saved_error *saved)
{
	if (saved->err)
		memcpy(message, saved->text, strlen(saved->text) + 1);
	return saved->err;
}
