/* SPDX-License-Identifier: MIT */
/* What the file formats need on top of jansson. */
#ifndef JSON_JANSSON_H
#define JSON_JANSSON_H

#include <stdbool.h>
#include <stdint.h>

#include <jansson.h>

/* Parses an object. @what names the text in the error message. */
int json_parse(const char *what, const char *text, size_t size, size_t flags, json_t **out);
/* Returns compact JSON for free(), or NULL. json_dumps() would use the program's allocator. */
char *json_to_text(const json_t *json);

/* Returns an array of integers, or NULL. */
json_t *json_dims(uint32_t ndim, const int64_t *dims);
/* Returns false unless @array is an array of integers. @dims must have room for all of them. */
bool json_read_dims(const json_t *array, int64_t *dims);

/* Returns -EINVAL unless @text is UTF-8, which is the only text that JSON can hold. */
int json_check_utf8(const char *what, const char *text);

#endif /* JSON_JANSSON_H */
