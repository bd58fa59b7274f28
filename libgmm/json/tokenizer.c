// SPDX-License-Identifier: MIT
#include <errno.h>

#include "json/tokenizer.h"

#define REPLACEMENT 0xfffd
#define TOO_DEEP "arrays and objects are nested too deeply"

static const char out_of_memory[] = "out of memory";

/* The functions that scan a scalar return the text after it, or the result of this one. */
static const char *stop(struct tokenizer *t, const char *at, const char *problem)
{
	t->at = at;
	t->problem = problem;
	return NULL;
}

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

static int hex_digit(char c)
{
	if (is_digit(c))
		return c - '0';
	c |= 0x20;
	return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

static uint32_t code_unit(const char *escape)
{
	uint32_t unit = 0;

	for (int i = 2; i < 6; i++)
		unit = unit * 16 + hex_digit(escape[i]);
	return unit;
}

static bool is_unicode_escape(const char *at)
{
	return at[0] == '\\' && at[1] == 'u' && hex_digit(at[2]) >= 0 && hex_digit(at[3]) >= 0 &&
	       hex_digit(at[4]) >= 0 && hex_digit(at[5]) >= 0;
}

/* Returns the code point, and moves *@at past its escape. */
static uint32_t unescape(const char **at)
{
	static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
	const char *escape = *at;
	uint32_t code;

	*at += escape[1] == 'u' ? 6 : 2;
	if (escape[1] != 'u')
		return meanings[strchr(letters, escape[1]) - letters];
	code = code_unit(escape);
	if (code >> 10 == 0x36 && is_unicode_escape(*at) && code_unit(*at) >> 10 == 0x37) {
		code = 0x10000 + ((code & 0x3ff) << 10 | (code_unit(*at) & 0x3ff));
		*at += 6;
	}
	return code;
}

static bool is_surrogate(uint32_t code)
{
	return code >> 11 == 0x1b;
}

static const char *scan_escape(struct tokenizer *t, const char *at)
{
	const char *end = at;

	if (!at[1] || !strchr("\"\\/bfnrtu", at[1]))
		return stop(t, at + 1, "JSON has no such escape");
	for (int i = 2; at[1] == 'u' && i < 6; i++)
		if (hex_digit(at[i]) < 0)
			return stop(t, at + i, "expected a hexadecimal digit");
	if (is_surrogate(unescape(&end)) && t->strict)
		return stop(t, at, "this is half of a surrogate pair");
	return end;
}

/* Scans one non-ASCII character, by the table in RFC 3629. */
static const char *scan_utf8(struct tokenizer *t, const char *at)
{
	static const char problem[] = "this is not UTF-8";
	unsigned char lead = *at;
	unsigned char low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
	unsigned char high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
	int length = 2 + (lead >= 0xe0) + (lead >= 0xf0);

	if (lead < 0xc2 || lead > 0xf4)
		return stop(t, at, problem);
	for (int i = 1; i < length; i++, low = 0x80, high = 0xbf)
		if ((unsigned char)at[i] < low || (unsigned char)at[i] > high)
			return stop(t, at + i, problem);
	return at + length;
}

const char *tokenizer_find_invalid_utf8(const char *at, const char *end)
{
	struct tokenizer unused;

	for (const char *next; at < end; at = next) {
		next = *at & 0x80 ? scan_utf8(&unused, at) : at + 1;
		if (!next)
			return at;
	}
	return end;
}

void tokenizer_replace_invalid_utf8(char *at, const char *end)
{
	while ((at = (char *)tokenizer_find_invalid_utf8(at, end)) < end)
		*at++ = '?';
}

static const char *scan_string(struct tokenizer *t, const char *at)
{
	for (at++; at;) {
		while ((signed char)*at >= ' ' && *at != '"' && *at != '\\')
			at++;
		if (*at == '"')
			return at + 1;
		if (*at == '\\')
			at = scan_escape(t, at);
		else if (*at & 0x80)
			at = scan_utf8(t, at);
		else
			at = stop(t, at, "a string holds a control character");
	}
	return NULL;
}

static const char *scan_raw(struct tokenizer *t, const char *at)
{
	while (at && at <= t->raw_end)
		at = *at & 0x80 ? scan_utf8(t, at) : at + 1;
	return at;
}

static const char *scan_digits(struct tokenizer *t, const char *at)
{
	if (!is_digit(*at))
		return stop(t, at, "expected a digit");
	while (is_digit(*at))
		at++;
	return at;
}

static const char *scan_number(struct tokenizer *t, const char *at, enum token_type *type)
{
	at += *at == '-';
	at = *at == '0' ? at + 1 : scan_digits(t, at);
	*type = TOKEN_INTEGER;
	if (at && *at == '.') {
		*type = TOKEN_OTHER;
		at = scan_digits(t, at + 1);
	}
	if (at && (*at == 'e' || *at == 'E')) {
		*type = TOKEN_OTHER;
		at = scan_digits(t, at + 1 + (at[1] == '+' || at[1] == '-'));
	}
	return at;
}

static const char *scan_word(struct tokenizer *t, const char *at)
{
	const char *word = *at == 't' ? "true" : *at == 'f' ? "false" : "null";

	for (; *word; word++, at++)
		if (*at != *word)
			return stop(t, at, "expected a value");
	return at;
}

bool tokenizer_next(struct tokenizer *t, char close, size_t index)
{
	const char *at;

	if (t->problem)
		return false;
	if (!index && ++t->depth > (t->strict ? STRICT_DEPTH_MAX : SCAN_DEPTH_MAX))
		return stop(t, t->at,
			    t->strict ? TOO_DEEP LIMIT_IS(STRICT_DEPTH_MAX) :
					TOO_DEEP LIMIT_IS(SCAN_DEPTH_MAX));
	at = skip_space(t->at + !index);
	if (*at == close) {
		t->at = at + 1;
		t->depth--;
		return false;
	}
	if (index && *at != ',')
		return stop(t, at, close == '}' ? "expected ',' or '}'" : "expected ',' or ']'");
	t->at = index ? skip_space(at + 1) : at;
	return true;
}

bool tokenizer_key(struct tokenizer *t, struct token *key)
{
	const char *at;

	if (*t->at != '"')
		return stop(t, t->at, "expected a key in quotes");
	if (!tokenizer_take(t, key))
		return false;
	at = skip_space(t->at);
	if (*at != ':')
		return stop(t, at, "expected ':'");
	t->at = skip_space(at + 1);
	return true;
}

/* If @out is NULL, appends the value and all that it contains to @t->tokens. */
bool tokenizer_take(struct tokenizer *t, struct token *out)
{
	const size_t index = t->tokens.count;
	const char *at = t->at, *end;
	enum token_type type = TOKEN_OTHER;
	size_t length;

	if (t->problem)
		return false;
	if (!out && vec_push(&t->tokens, (struct token){ at }))
		return stop(t, at, out_of_memory);
	if (*at == '"') {
		type = at == t->raw ? TOKEN_RAW : TOKEN_STRING;
		end = at == t->raw ? scan_raw(t, at) : scan_string(t, at);
	} else if (*at == '{' || *at == '[') {
		type = *at == '{' ? TOKEN_OBJECT : TOKEN_ARRAY;
		tokenizer_for_each(i, t, *at == '{' ? '}' : ']')
			if (*at == '[' || tokenizer_key(t, out))
				tokenizer_take(t, out);
		end = t->problem ? NULL : t->at;
	} else if (*at == '-' || is_digit(*at)) {
		end = scan_number(t, at, &type);
	} else {
		end = scan_word(t, at);
	}

	if (end)
		t->at = end;
	length = type > TOKEN_ARRAY ? (size_t)(t->at - at) : out ? 0 : t->tokens.count - index - 1;
	*(out ?: &t->tokens.at[index]) = (struct token){ at, length, type };
	return end;
}

int tokenizer_scan(struct tokenizer *t, const char *text)
{
	t->tokens.count = t->depth = 0;
	t->problem = NULL;
	t->at = text;
	if (tokenizer_take(t, NULL))
		return 0;
	return t->problem == out_of_memory ? -ENOMEM : -EBADMSG;
}

const struct token *tokenizer_member(const struct token *object, const char *key)
{
	const struct token *found = NULL;

	if (!object || object->type != TOKEN_OBJECT)
		return NULL;
	/* The last of equal keys wins, as in Python. */
	for (const struct token *k = object + 1; k < token_next(object); k = token_next(k + 1))
		if (token_is(k, key))
			found = k + 1;
	return found;
}

bool tokenizer_u64(const struct token *token, uint64_t *value)
{
	if (!token || token->type != TOKEN_INTEGER || *token->at == '-')
		return false;
	*value = 0;
	for (uint32_t i = 0; i < token->length; i++)
		if (__builtin_mul_overflow(*value, 10, value) ||
		    __builtin_add_overflow(*value, token->at[i] - '0', value))
			return false;
	return true;
}

static char *put_utf8(char *to, uint32_t code)
{
	int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);

	*to++ = more ? 0xff80 >> more | code >> 6 * more : code;
	while (more--)
		*to++ = 0x80 | (code >> 6 * more & 0x3f);
	return to;
}

/* Returns the end of the text. A lone surrogate becomes U+FFFD, and a NUL becomes @nul. */
static char *decode(const struct token *token, char *to, uint32_t nul)
{
	const char *at = token->at + 1, *end = token->at + token->length - 1;

	while (at < end) {
		if (*at == '\\' && token->type == TOKEN_STRING) {
			uint32_t code = unescape(&at);

			to = put_utf8(to, is_surrogate(code) ? REPLACEMENT : code ?: nul);
		} else {
			*to++ = *at++;
		}
	}
	return to;
}

void tokenizer_decode(const struct token *token, char *to)
{
	*decode(token, to, REPLACEMENT) = '\0';
}

char *tokenizer_decode_in_place(const struct token *token, size_t *length)
{
	char *text = (char *)token->at + 1;

	*length = token->length - 2;
	if (memchr(text, '\\', *length))
		*length = decode(token, text, 0) - text;
	text[*length] = '\0';
	return text;
}
