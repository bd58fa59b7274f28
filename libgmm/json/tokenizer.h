/* SPDX-License-Identifier: MIT */
/*
 * Splits one JSON value into tokens, which point into its text. jansson takes several times
 * as long to build a tree, tells no value's place, and cannot step over an unescaped name.
 */
#ifndef JSON_TOKENIZER_H
#define JSON_TOKENIZER_H

#include <string.h>

#include "core/util.h"
#include "core/vec.h"

#define SCAN_DEPTH_MAX 64

/* The end of a problem's text. */
#define LIMIT_IS_(number) "; the limit is " #number
#define LIMIT_IS(number) LIMIT_IS_(number)

enum token_type {
	TOKEN_OBJECT, /* its keys and values follow in turn */
	TOKEN_ARRAY,
	TOKEN_STRING,
	TOKEN_RAW, /* a string that was written without escapes */
	TOKEN_INTEGER,
	TOKEN_OTHER,
};

struct token {
	const char *at;
	uint32_t length; /* of a scalar's text, with its quotes; of others, the tokens inside */
	enum token_type type;
};

struct scan {
	VEC(struct token) tokens;
	const char *raw, *raw_end; /* the caller's: the quotes around a TOKEN_RAW, or NULL */
	const char *at; /* behind the value, or at the first byte that cannot belong to it */
	const char *problem; /* with that byte */
};

/* A NUL follows the text. Returns 0, -ENOMEM, or -EBADMSG without setting a message. */
int scan_value(struct scan *scan, const char *text);
/* Overwrites each byte up to @end that is no part of a UTF-8 character with '?'. */
void replace_invalid_utf8(char *at, const char *end);

static inline const char *skip_space(const char *at)
{
	while (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')
		at++;
	return at;
}

static inline const struct token *token_next(const struct token *token)
{
	return token + 1 + (token->type <= TOKEN_ARRAY ? token->length : 0);
}

/* The element after @item, or the first if that is NULL. NULL at the end or without @array. */
static inline const struct token *token_item(const struct token *array, const struct token *item)
{
	if (!array || array->type != TOKEN_ARRAY)
		return NULL;
	item = item ? token_next(item) : array + 1;
	return item < token_next(array) ? item : NULL;
}

#define token_for_each(item, array) \
	for (const struct token *item = NULL; (item = token_item(array, item));) /* NOLINT */

static inline bool token_is(const struct token *token, const char *word)
{
	return token && token->type == TOKEN_STRING && token->length == strlen(word) + 2 &&
	       !memcmp(token->at + 1, word, token->length - 2);
}

/* NULL if @object is none or lacks @key. */
const struct token *token_member(const struct token *object, const char *key);
/* False unless it is an integer from 0 that fits. */
bool token_u64(const struct token *token, uint64_t *value);
/* Gives UTF-8 with a NUL after it, in fewer than @token->length bytes. */
void token_decode(const struct token *token, char *to);

#endif /* JSON_TOKENIZER_H */
