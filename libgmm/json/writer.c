// SPDX-License-Identifier: MIT
/*
 * jansson overlooks two failed allocations. When its lexer's buffer cannot grow it drops bytes, and
 * overruns the buffer if one was a closing quote. When its output cannot grow it drops part of a key.
 * Its allocator belongs to the program, so we neither replace it nor free() what comes from it.
 */
#include <errno.h>
#include <string.h>

#include "core/util.h"
#include "json/jansson.h"

#define PADDING 1

/* Text in pieces. Its first string is padding, so that the buffer grows while that is watched. */
struct feed {
	struct piece {
		const char *at; /* NULL for spaces */
		size_t size;
	} pieces[5];
	size_t next;
};

static size_t feed_more(void *buffer, size_t room, void *arg)
{
	struct feed *feed = arg;
	struct piece *piece;

	while (feed->next < ARRAY_SIZE(feed->pieces) && !feed->pieces[feed->next].size)
		if (feed->next++ == PADDING && errno == ENOMEM)
			feed->next = ARRAY_SIZE(feed->pieces);
	if (feed->next == ARRAY_SIZE(feed->pieces))
		return 0;

	piece = &feed->pieces[feed->next];
	room = min_u64(room, piece->size);
	piece->size -= room;
	if (piece->at) {
		memcpy(buffer, piece->at, room);
		piece->at += room;
	} else {
		memset(buffer, ' ', room);
	}
	return room;
}

static size_t longest_token(const char *text, size_t size)
{
	size_t start = 0, longest = 0;
	bool quoted = false;

	for (size_t i = 0; i < size; i++) {
		if (text[i] == '"') {
			quoted = !quoted;
		} else if (quoted) {
			i += text[i] == '\\';
		} else if (text[i] <= ' ' || text[i] == ',' || text[i] == ':') {
			longest = max_u64(longest, i - start);
			start = i + 1;
		}
	}
	return max_u64(longest, size - start);
}

/* The buffer's sizes are even, so an odd length keeps it from growing at the closing quote. */
static struct piece padding_for(const char *text, size_t size)
{
	return (struct piece){ NULL, longest_token(text, size) | 1 };
}

static json_t *load(const struct feed *whole, size_t flags, json_error_t *error)
{
	json_t *json;
	int tries = 2; /* malloc() may also set errno on its way to success */

	do {
		struct feed feed = *whole;

		errno = 0;
		json = json_load_callback(feed_more, &feed, flags, error);
	} while (!json && errno == ENOMEM && --tries);
	return json;
}

json_t *json_read_string(const char *text, size_t size)
{
	const struct feed feed = {
		{ { "[\"", 2 }, padding_for(text, size), { "\",", 2 }, { text, size }, { "]", 1 } }
	};
	json_t *pair = load(&feed, JSON_ALLOW_NUL, NULL);
	json_t *string = json_incref(json_array_get(pair, 1));

	json_decref(pair);
	return string;
}

static size_t skip_spaces(const char *text, size_t size, size_t at)
{
	while (at < size && text[at] && strchr(" \t\n\r", text[at]))
		at++;
	return at;
}

bool json_starts_object(const char *text, size_t size)
{
	size_t at = skip_spaces(text, size, 0);

	return at < size && text[at] == '{';
}

/* The padding is a first key, which is longer than any other. So faults keep jansson's words. */
json_t *json_read_object(const char *text, size_t size, size_t flags, json_error_t *error)
{
	const size_t inside = skip_spaces(text, size, 0) + 1,
		     next = skip_spaces(text, size, inside);
	const char *joint = next < size && text[next] == '}' ? "\":0 " : "\":0,";
	const struct feed feed = { { { "{\"", 2 },
				     padding_for(text, size),
				     { joint, 4 },
				     { text + inside, size - inside } } };
	json_t *object = load(&feed, flags, error);

	if (object)
		json_object_del(object, json_object_iter_key(json_object_iter(object)));
	else
		error->position += (int)inside - (int)(2 + feed.pieces[PADDING].size + 4);
	return object;
}

char *json_to_text(const json_t *json)
{
	const size_t flags = JSON_COMPACT | JSON_ENCODE_ANY;
	size_t size = json_dumpb(json, NULL, 0, flags);
	char *text = size ? calloc(1, size + 1) : NULL;

	if (text && json_dumpb(json, text, size, flags) == size)
		return text;
	free(text);
	return NULL;
}
