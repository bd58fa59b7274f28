// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

int complain(const char *format, ...)
{
	char text[4096];
	va_list list;

	va_start(list, format);
	vsnprintf(text, sizeof(text), format, list);
	va_end(list);

	progress_end();
	fputs("gmm: ", stderr);
	print_escaped(stderr, text);
	fputc('\n', stderr);
	return EXIT_FAILURE;
}

int report_failure(void)
{
	return complain("%s", gmm_last_error());
}

int out_of_memory(void)
{
	return complain("out of memory");
}

json_t *path_json(const char *path)
{
	json_t *json = json_string(path);
	char escaped[4 * PATH_MAX];

	if (json)
		return json;
	gmm_escape(escaped, sizeof(escaped), path);
	return json_string(escaped);
}

int print_json(json_t *json)
{
	char *text = json_dumps(json, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));

	json_decref(json);
	if (!text)
		return out_of_memory();
	puts(text);
	free(text);
	return EXIT_SUCCESS;
}

void print_escaped(FILE *to, const char *text)
{
	char small[256], *large;
	size_t length = gmm_escape(small, sizeof(small), text);

	large = length < sizeof(small) ? NULL : malloc(length + 1);
	if (large)
		gmm_escape(large, length + 1, text);
	fputs(large ? large : small, to);
	free(large);
}

const char *size_text(uint64_t bytes, char buf[SIZE_TEXT_MAX])
{
	const char *unit = "KMGTPE";
	double size = bytes / 1024.0;

	for (; size >= 1023.95; unit++)
		size /= 1024;
	if (bytes < 1024)
		snprintf(buf, SIZE_TEXT_MAX, "%" PRIu64 " B", bytes);
	else
		snprintf(buf, SIZE_TEXT_MAX, "%.1f %ciB", size, *unit);
	return buf;
}
