// SPDX-License-Identifier: MIT
/*
 * jansson overlooks two failed allocations. When its lexer's buffer cannot grow it drops bytes, and
 * overruns the buffer if one was a closing quote. When its output cannot grow it drops part of a key.
 * Its allocator belongs to the program, so we neither replace it nor free() what comes from it.
 */
#include <errno.h>
#include <string.h>

#include "core/util.h"
#include "file/json.h"

#define PADDING 1

/* ["PADDING",TEXT], in pieces. The padding makes the buffer grow while that can be watched. */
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

static json_t *load_padded(const char *text, size_t size, size_t flags)
{
	/* The buffer's sizes are even, so an odd length keeps it from growing at this closing quote. */
	struct feed feed = { { { "[\"", 2 },
			       [PADDING] = { NULL, longest_token(text, size) | 1 },
			       { "\",", 2 },
			       { text, size },
			       { "]", 1 } } };
	json_t *pair, *json;

	errno = 0;
	pair = json_load_callback(feed_more, &feed, flags, NULL);
	json = json_array_size(pair) == 2 ? json_incref(json_array_get(pair, 1)) : NULL;
	json_decref(pair);
	return json;
}

json_t *json_from_text(const char *text, size_t size, size_t flags)
{
	json_t *json = load_padded(text, size, flags);

	/* malloc() may also set errno on its way to success. */
	return !json && errno == ENOMEM ? load_padded(text, size, flags) : json;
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
