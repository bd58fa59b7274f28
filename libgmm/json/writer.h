/* SPDX-License-Identifier: MIT */
/*
 * Writes JSON text directly. Building a tree would take longer than saving the data of small
 * tensors, and would be most of the cost of recording a call in a trace.
 */
#ifndef JSON_WRITER_H
#define JSON_WRITER_H

#include <string.h>

#include "core/util.h"

/* All zeroes is an empty writer. The caller frees @text, which ends in a NUL. */
struct json_writer {
	char *text;
	size_t length, capacity;
	bool failed; /* an allocation failed, so the text is incomplete */
};

bool json_writer_grow(struct json_writer *w, size_t more);

/* Appends @size bytes for the caller to fill. Returns them, or NULL if out of memory. */
static inline char *json_write_space(struct json_writer *w, size_t size)
{
	if (unlikely(size >= w->capacity - w->length) && !json_writer_grow(w, size))
		return NULL;
	w->length += size;
	w->text[w->length] = '\0';
	return w->text + w->length - size;
}

static inline void json_write_bytes(struct json_writer *w, const char *bytes, size_t size)
{
	char *at = json_write_space(w, size);

	if (at)
		memcpy(at, bytes, size);
}

/* Always inlined, so that the length of a literal is a constant. */
static inline __attribute__((always_inline)) void json_write(struct json_writer *w, const char *raw)
{
	json_write_bytes(w, raw, strlen(raw));
}

void json_write_number(struct json_writer *w, uint64_t number);
void json_write_dims(struct json_writer *w, uint32_t ndim, const int64_t *dims);
/* Appends @string, which must be UTF-8, with escapes and without quotes. */
void json_write_escaped(struct json_writer *w, const char *string);

#endif /* JSON_WRITER_H */
