/* SPDX-License-Identifier: MIT */
/* What the readers of both kinds of graph file share. A function that gives false has said why. */
#ifndef GMM_OUTLINE_READER_H
#define GMM_OUTLINE_READER_H

#include <stdlib.h>
#include <string.h>

#include "outline.h"

struct reader {
	const char *path;
	struct gmm_checkpoint *file;
	struct outline *outline;
	/* How far it has come, for messages: */
	struct graph *graph;
	const char *item;
	size_t index;
	/* Of an imported graph: the args of its nodes from here on, in hex. */
	const char *args;
};

void say_why(const struct reader *r, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define refuse(r, ...) (say_why(r, __VA_ARGS__), false)

#define unpack(r, json, ...)                                                                    \
	({                                                                                      \
		json_error_t error_;                                                            \
                                                                                                \
		!json_unpack_ex(json, &error_, 0, __VA_ARGS__) || refuse(r, "%s", error_.text); \
	})

static inline bool is_list(const struct reader *r, json_t *json, const char *key)
{
	return json_is_array(json) || refuse(r, "its \"%s\" is not a list", key);
}

static inline bool is_index(const struct reader *r, json_int_t index, size_t count,
			    const char *what)
{
	return (uint64_t)index < count || refuse(r, "there is no %s %lld", what, (long long)index);
}

static inline bool is_hex(const char *text)
{
	return !(strlen(text) % 2) && !text[strspn(text, "0123456789abcdef")];
}

/* Zeroed room for what each entry of a list becomes. */
static inline void *room_for(const struct reader *r, json_t *list, size_t size, size_t *count)
{
	void *room = calloc(json_array_size(list) + 1, size);

	if (room)
		*count = json_array_size(list);
	else
		say_why(r, "out of memory");
	return room;
}

bool read_after(const struct reader *r, json_t *after);
/* The caller frees *@bytes, after a failure too. */
bool read_bytes(const struct reader *r, const char *name, char **bytes, size_t *size);

/* outline_imported.c */
bool read_imported_args(struct reader *r, size_t graph);
bool read_imported_manifest(struct reader *r);
bool read_imported_node(struct reader *r, json_t *json, struct node *node);

#endif /* GMM_OUTLINE_READER_H */
