// SPDX-License-Identifier: MIT
/* Error messages, JSON, sizes, and text that is safe to print on a terminal. */
#include <stdarg.h>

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

void *or_exit(void *allocated)
{
	if (!allocated)
		exit(out_of_memory());
	return allocated;
}

void append_json(json_t *array, json_t *item)
{
	if (json_array_append_new(array, item))
		exit(out_of_memory());
}

void set_json(json_t *object, const char *key, json_t *value)
{
	if (json_object_set_new(object, key, value))
		exit(out_of_memory());
}

json_t *escaped_json(const char *text)
{
	size_t size = gmm_escape(NULL, 0, text) + 1;
	char *escaped = malloc(size);
	json_t *json;

	if (!escaped)
		return NULL;
	gmm_escape(escaped, size, text);
	json = json_string(escaped);
	free(escaped);
	return json;
}

json_t *path_json(const char *path)
{
	return json_string(path) ?: escaped_json(path);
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

void print_line(const char *format, ...)
{
	va_list list;
	char *line;
	int length;

	va_start(list, format);
	length = vasprintf(&line, format, list);
	va_end(list);
	print_escaped(stdout, or_exit(length < 0 ? NULL : line));
	putchar('\n');
	free(line);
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
