// SPDX-License-Identifier: MIT
/*
 * Reads a header as writers really make them, many times faster than a general
 * parser: with 30,000 tensors that one takes as long as 2 GiB of data. It judges
 * nothing. Whatever it does not expect, right or wrong, is left to jansson.
 */
#include <string.h>

#include "checkpoint/shard.h"
#include "tensor/tensor.h"

/* The text ends in a NUL, which nothing accepts, so no step runs past it. */
struct scanner {
	struct shard *shard;
	char *at;
};

static char peek(struct scanner *s)
{
	while (*s->at == ' ' || *s->at == '\n' || *s->at == '\t' || *s->at == '\r')
		s->at++;
	return *s->at;
}

static bool eat(struct scanner *s, char c)
{
	if (peek(s) != c)
		return false;
	s->at++;
	return true;
}

/* Printable ASCII without escapes, which it terminates in place; or NULL, having read nothing. */
static char *plain_string(struct scanner *s)
{
	char *start, *end;

	if (peek(s) != '"')
		return NULL;
	start = end = s->at + 1;
	while (*end != '"' && *end != '\\' && *end >= ' ' && *end <= '~')
		end++;
	if (*end != '"')
		return NULL;
	*end = '\0';
	s->at = end + 1;
	return start;
}

static char *key(struct scanner *s)
{
	char *text = plain_string(s);

	return text && eat(s, ':') ? text : NULL;
}

static json_t *any_string(struct scanner *s)
{
	char *start = plain_string(s), *end;

	if (start)
		return json_stringn_nocheck(start, s->at - 1 - start);
	if (*s->at != '"')
		return NULL;
	for (start = s->at, end = start + 1; *end != '"'; end++)
		if (!*end || (*end == '\\' && !*++end))
			return NULL;
	s->at = end + 1;
	return json_read_string(start, s->at - start);
}

/* Of up to 18 digits, which cannot overflow. */
static bool number(struct scanner *s, int64_t *value)
{
	bool zero = peek(s) == '0';
	int digits = 0;

	for (*value = 0; *s->at >= '0' && *s->at <= '9' && digits < 18; digits++)
		*value = *value * 10 + (*s->at++ - '0');
	return zero ? digits == 1 : digits > 0;
}

static bool shape(struct scanner *s, struct entry *entry)
{
	int64_t size;

	if (!eat(s, '['))
		return false;
	if (eat(s, ']'))
		return true;
	do {
		if (!number(s, &size) || vec_push(&s->shard->dims, size))
			return false;
		entry->ndim++;
	} while (eat(s, ','));
	return eat(s, ']');
}

static bool offsets(struct scanner *s, struct entry *entry)
{
	int64_t begin, end;

	if (!eat(s, '[') || !number(s, &begin) || !eat(s, ',') || !number(s, &end) || end < begin)
		return false;
	entry->begin = begin;
	entry->end = end;
	return eat(s, ']');
}

static bool dtype(struct scanner *s, struct entry *entry)
{
	const char *name = plain_string(s);

	entry->dtype = name ? dtype_from_name(name) : 0;
	return entry->dtype;
}

static bool tensor(struct scanner *s, const char *name)
{
	static const struct {
		const char *key;
		bool (*read)(struct scanner *s, struct entry *entry);
	} fields[] = { { "dtype", dtype }, { "shape", shape }, { "data_offsets", offsets } };
	bool seen[ARRAY_SIZE(fields)] = {};
	struct entry entry = { name };

	for (size_t n = 0; n < ARRAY_SIZE(fields); n++) {
		const char *field = eat(s, n ? ',' : '{') ? key(s) : NULL;
		size_t i = 0;

		while (field && i < ARRAY_SIZE(fields) && strcmp(field, fields[i].key) != 0)
			i++;
		if (!field || i == ARRAY_SIZE(fields) || seen[i] || !fields[i].read(s, &entry))
			return false;
		seen[i] = true;
	}
	return eat(s, '}') && !vec_push(&s->shard->entries, entry);
}

static bool metadata(struct scanner *s)
{
	if (s->shard->metadata || !eat(s, '{'))
		return false;
	s->shard->metadata = json_object();
	if (eat(s, '}'))
		return true;
	do {
		const char *name = key(s);

		if (!name || json_object_set_new(s->shard->metadata, name, any_string(s)))
			return false;
	} while (eat(s, ','));
	return eat(s, '}');
}

bool header_scan(struct shard *shard, char *text, size_t length)
{
	struct scanner s = { shard, text };

	if (!eat(&s, '{'))
		return false;
	do {
		const char *name = key(&s);

		if (!name || !(strcmp(name, METADATA_KEY) ? tensor(&s, name) : metadata(&s)))
			return false;
	} while (eat(&s, ','));
	return eat(&s, '}') && !peek(&s) && s.at == text + length;
}
