// SPDX-License-Identifier: MIT
#include <stdio.h>

#include "json/writer.h"

bool json_writer_grow(struct json_writer *w, size_t more)
{
	size_t capacity = 2 * (w->length + more + 1);
	char *text = w->failed ? NULL : realloc(w->text, capacity);

	w->failed = !text;
	if (text) {
		w->text = text;
		w->capacity = capacity;
	}
	return text;
}

void json_write_number(struct json_writer *w, uint64_t number)
{
	size_t digits = 1;
	char *at;

	for (uint64_t rest = number; rest >= 10; rest /= 10)
		digits++;
	for (at = json_write_space(w, digits); at && digits--; number /= 10)
		at[digits] = (char)('0' + number % 10);
}

void json_write_dims(struct json_writer *w, uint32_t ndim, const int64_t *dims)
{
	json_write(w, "[");
	for (uint32_t i = 0; i < ndim; i++) {
		if (i)
			json_write(w, ",");
		json_write_number(w, dims[i]);
	}
	json_write(w, "]");
}

void json_write_escaped(struct json_writer *w, const char *string)
{
	for (const char *at = string;; at++) {
		unsigned char c = *at;
		char escape[8];

		if (c >= ' ' && c != '"' && c != '\\')
			continue;
		json_write_bytes(w, string, at - string);
		if (!c)
			return;
		snprintf(escape, sizeof(escape), c < ' ' ? "\\u%04x" : "\\%c", c);
		json_write(w, escape);
		string = at + 1;
	}
}
