/* SPDX-License-Identifier: MIT */
/*
 * A JSON tokenizer, for safetensors headers and execution traces. jansson would take several times
 * as long and up to 80 times the text's size to build a tree, reports no value's position, and
 * cannot skip an unescaped name.
 *
 * The text must end in a NUL. tokenizer_scan() splits one value into tokens that point into the
 * text. The streaming calls read from @at on and allocate nothing; once one has failed, @problem is
 * set and the others return false.
 *
 * jansson takes as long for a header of 30,000 tensors as 2 GiB take to read. Indexes and graph
 * files do use jansson.
 */
#ifndef JSON_TOKENIZER_H
#define JSON_TOKENIZER_H

#include <string.h>

#include "core/util.h"
#include "core/vec.h"

#define SCAN_DEPTH_MAX 64
#define STRICT_DEPTH_MAX 2048

/* Ends the text of a problem. */
#define LIMIT_IS_(number) "; the limit is " #number
#define LIMIT_IS(number) LIMIT_IS_(number)

enum token_type {
	TOKEN_OBJECT, /* followed by its keys and values, alternating */
	TOKEN_ARRAY,
	TOKEN_STRING,
	TOKEN_RAW, /* a string that was written without escapes */
	TOKEN_INTEGER,
	TOKEN_OTHER,
};

struct token {
	const char *at;
	uint32_t length; /* bytes of a scalar, with its quotes; or tokens in a container */
	enum token_type type;
};

struct tokenizer {
	const char *at; /* after the last value, or at the first byte that cannot belong to it */
	const char *problem; /* what is wrong with that byte, or NULL */
	bool strict; /* for headers: refuses lone surrogates, and allows STRICT_DEPTH_MAX levels */
	int depth;
	VEC(struct token) tokens;
	const char *raw, *raw_end; /* set by the caller: the quotes around a TOKEN_RAW, or NULL */
};

/* Fills @t->tokens. Returns 0, -ENOMEM, or -EBADMSG without setting a message. */
int tokenizer_scan(struct tokenizer *t, const char *text);

/*
 * Moves to element @index of a container that ends in @close, from its opening bracket or from
 * the end of the previous element. Returns false after the closing bracket.
 */
bool tokenizer_next(struct tokenizer *t, char close, size_t index);
#define tokenizer_for_each(i, t, close) for (size_t i = 0; tokenizer_next(t, close, i); (i)++)
/* Checks and skips one value. Describes it in @token, whose length is 0 for a container. */
bool tokenizer_take(struct tokenizer *t, struct token *token);
/* Reads a key and its colon. */
bool tokenizer_key(struct tokenizer *t, struct token *key);
/* Decodes a string inside the text, which must be writable. It may hold NULs, and ends in one. */
char *tokenizer_decode_in_place(const struct token *token, size_t *length);

/* Returns the first byte that is not part of a UTF-8 character, or @end. */
const char *tokenizer_find_invalid_utf8(const char *at, const char *end);
/* Replaces each such byte with a question mark. */
void tokenizer_replace_invalid_utf8(char *at, const char *end);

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

/* Returns the element after @item, or the first if that is NULL; NULL if there is none. */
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

/* Returns the value of @key; NULL if @object is no object or lacks the key. */
const struct token *tokenizer_member(const struct token *object, const char *key);
/* Returns false unless @token is a non-negative integer that fits. */
bool tokenizer_u64(const struct token *token, uint64_t *value);
/* Writes a string's UTF-8 and a NUL, in fewer than @token->length bytes. */
void tokenizer_decode(const struct token *token, char *to);

#endif /* JSON_TOKENIZER_H */
