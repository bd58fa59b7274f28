/* SPDX-License-Identifier: MIT */
/*
 * Reads a Python pickle as data. Nothing is imported or called: a call becomes a value that names
 * its callable and its arguments. Values refer to each other by index, so they may be shared and
 * may form cycles. Each opcode takes a constant amount of memory and, amortised, of time.
 */
#ifndef CHECKPOINT_TORCH_PICKLE_H
#define CHECKPOINT_TORCH_PICKLE_H

#include "core/error.h"
#include "core/vec.h"

#define PICKLE_MAX 100000000
#define PICKLE_OPCODES_MAX (1 << 24)
/* What pickle_parse() returns if the bytes end first. */
#define PICKLE_TRUNCATED 1

enum pickle_type {
	PICKLE_NONE,
	PICKLE_BOOL,
	PICKLE_INT,
	PICKLE_BIG_INT, /* of more than 64 bits, which are not kept */
	PICKLE_FLOAT,
	PICKLE_STRING,
	PICKLE_BYTES,
	PICKLE_TUPLE,
	PICKLE_LIST, /* or a set */
	PICKLE_DICT,
	PICKLE_GLOBAL,
	PICKLE_OBJECT,
	PICKLE_PERSISTENT, /* @args is its id */
};

struct pickle_value {
	uint8_t type;
	bool keyed; /* its items are keys and values in turn */
	bool marked, visiting; /* for the caller */
	uint32_t first, last, count; /* its items, as cells */
	uint32_t state; /* of an object */
	union {
		int64_t integer;
		double real;
		struct {
			uint32_t at, length; /* in the pickle's bytes */
		};
		struct {
			uint32_t module, name;
		};
		struct {
			uint32_t callable, args;
		};
	};
};

struct pickle_cell {
	uint32_t value, next;
};

/*
 * Starts as all zeroes but for the bytes, which it owns. Value 0 is None, and cell 0 ends a list.
 */
struct pickle {
	char *bytes;
	size_t size; /* at most PICKLE_MAX */
	size_t opcodes;
	VEC(struct pickle_value) values;
	VEC(struct pickle_cell) cells;
};

/* Parses the pickle that starts at *@at, and moves past it. Keeps the values of earlier ones. */
int pickle_parse(struct pickle *pickle, size_t *at, uint32_t *root);
/* Leaves it as all zeroes. */
void pickle_clear(struct pickle *pickle);
/* Marks each value from which a marked one can be reached. */
int pickle_mark_holders(struct pickle *pickle);

static inline struct pickle_value *pickle_at(const struct pickle *pickle, uint32_t index)
{
	return &pickle->values.at[index];
}

/* Returns the item in *@cell and moves to the next cell. Returns None past the last. */
static inline struct pickle_value *pickle_next(const struct pickle *pickle, uint32_t *cell)
{
	const struct pickle_cell *at = &pickle->cells.at[*cell];

	*cell = at->next;
	return pickle_at(pickle, at->value);
}

/* Gets the first @count items of a tuple or list, or None for each that it lacks. */
void pickle_unpack(const struct pickle *pickle, const struct pickle_value *sequence,
		   struct pickle_value **items, size_t count);
bool pickle_is_string(const struct pickle *pickle, const struct pickle_value *value,
		      const char *text);
/* A NULL @name matches any. */
bool pickle_is_global(const struct pickle *pickle, const struct pickle_value *value,
		      const char *module, const char *name);

#endif /* CHECKPOINT_TORCH_PICKLE_H */
