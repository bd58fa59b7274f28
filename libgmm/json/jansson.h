/* SPDX-License-Identifier: MIT */
/* What the file formats need on top of jansson. */
#ifndef JSON_JANSSON_H
#define JSON_JANSSON_H

#include <stdbool.h>
#include <stdint.h>

#include <jansson.h>

bool json_starts_object(const char *text, size_t size);

/*
 * Unlike jansson's own, these are safe without memory. They give NULL then, with errno ENOMEM.
 * An object's text must start as one, and a string's must be that alone, with its quotes.
 */
json_t *json_read_object(const char *text, size_t size, size_t flags, json_error_t *error);
json_t *json_read_string(const char *text, size_t size);
/* For free(). */
char *json_to_text(const json_t *json);

/* Parses an object. @what names it in the message. */
int json_parse(const char *what, const char *text, size_t size, size_t flags, json_t **out);

/* An array of integers, or NULL. */
json_t *json_dims(uint32_t ndim, const int64_t *dims);
/* @dims has room for the whole array. False unless that is an array of integers. */
bool json_read_dims(const json_t *array, int64_t *dims);

/* JSON can hold no other text. */
int check_utf8(const char *what, const char *text);

#endif /* JSON_JANSSON_H */
