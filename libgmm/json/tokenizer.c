// SPDX-License-Identifier: MIT
#include <errno.h>

#include "json/tokenizer.h"

#define REPLACEMENT 0xfffd

/* Each step returns what follows the text that it has taken, or NULL. */
static const char *stop(struct scan *scan, const char *at, const char *problem)
{
	scan->at = at;
	scan->problem = problem;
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

static const char *scan_escape(struct scan *scan, const char *at)
{
	if (at[1] != 'u')
		return at[1] && strchr("\"\\/bfnrt", at[1]) ?
			       at + 2 :
			       stop(scan, at + 1, "JSON has no such escape");
	for (int i = 2; i < 6; i++)
		if (hex_digit(at[i]) < 0)
			return stop(scan, at + i, "expected a hexadecimal digit");
	return at + 6;
}

/* One character beyond ASCII, by the table in RFC 3629. */
static const char *scan_utf8(struct scan *scan, const char *at)
{
	static const char problem[] = "this is not UTF-8";
	unsigned char lead = *at;
	unsigned char low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
	unsigned char high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
	int length = 2 + (lead >= 0xe0) + (lead >= 0xf0);

	if (lead < 0xc2 || lead > 0xf4)
		return stop(scan, at, problem);
	for (int i = 1; i < length; i++, low = 0x80, high = 0xbf)
		if ((unsigned char)at[i] < low || (unsigned char)at[i] > high)
			return stop(scan, at + i, problem);
	return at + length;
}

void replace_invalid_utf8(char *at, const char *end)
{
	struct scan unused;

	while (at < end) {
		const char *next = *at & 0x80 ? scan_utf8(&unused, at) : at + 1;

		if (next)
			at += next - at;
		else
			*at++ = '?';
	}
}

static const char *scan_string(struct scan *scan, const char *at)
{
	for (at++; at;) {
		while ((signed char)*at >= ' ' && *at != '"' && *at != '\\')
			at++;
		if (*at == '"')
			return at + 1;
		if (*at == '\\')
			at = scan_escape(scan, at);
		else if (*at & 0x80)
			at = scan_utf8(scan, at);
		else
			at = stop(scan, at, "a string holds a control character");
	}
	return NULL;
}

static const char *scan_raw(struct scan *scan, const char *at)
{
	while (at && at <= scan->raw_end)
		at = *at & 0x80 ? scan_utf8(scan, at) : at + 1;
	return at;
}

static const char *scan_digits(struct scan *scan, const char *at)
{
	if (!is_digit(*at))
		return stop(scan, at, "expected a digit");
	while (is_digit(*at))
		at++;
	return at;
}

static const char *scan_number(struct scan *scan, const char *at, enum token_type *type)
{
	at += *at == '-';
	at = *at == '0' ? at + 1 : scan_digits(scan, at);
	*type = TOKEN_INTEGER;
	if (at && *at == '.') {
		*type = TOKEN_OTHER;
		at = scan_digits(scan, at + 1);
	}
	if (at && (*at == 'e' || *at == 'E')) {
		*type = TOKEN_OTHER;
		at = scan_digits(scan, at + 1 + (at[1] == '+' || at[1] == '-'));
	}
	return at;
}

static const char *scan_word(struct scan *scan, const char *at)
{
	const char *word = *at == 't' ? "true" : *at == 'f' ? "false" : "null";

	for (; *word; word++, at++)
		if (*at != *word)
			return stop(scan, at, "expected a value");
	return at;
}

static const char *scan_any(struct scan *scan, const char *at, int depth);

static const char *scan_key(struct scan *scan, const char *at)
{
	at = *at == '"' ? scan_any(scan, at, 0) : stop(scan, at, "expected a key in quotes");
	if (!at)
		return NULL;
	at = skip_space(at);
	return *at == ':' ? skip_space(at + 1) : stop(scan, at, "expected ':'");
}

static const char *scan_inside(struct scan *scan, const char *at, int depth)
{
	const bool object = *at == '{';
	const char close = object ? '}' : ']';

	if (depth > SCAN_DEPTH_MAX)
		return stop(scan, at,
			    "arrays and objects are nested too deeply" LIMIT_IS(SCAN_DEPTH_MAX));
	at = skip_space(at + 1);
	if (*at == close)
		return at + 1;
	for (;; at = skip_space(at + 1)) {
		if (object)
			at = scan_key(scan, at);
		if (at)
			at = scan_any(scan, at, depth);
		if (!at)
			return NULL;
		at = skip_space(at);
		if (*at == close)
			return at + 1;
		if (*at != ',')
			return stop(scan, at,
				    object ? "expected ',' or '}'" : "expected ',' or ']'");
	}
}

static const char *scan_any(struct scan *scan, const char *at, int depth)
{
	const size_t index = scan->tokens.count;
	enum token_type type = TOKEN_OTHER;
	const char *end;

	if (vec_push(&scan->tokens, (struct token){ at }))
		return stop(scan, at, NULL);
	if (*at == '"') {
		type = at == scan->raw ? TOKEN_RAW : TOKEN_STRING;
		end = at == scan->raw ? scan_raw(scan, at) : scan_string(scan, at);
	} else if (*at == '{' || *at == '[') {
		type = *at == '{' ? TOKEN_OBJECT : TOKEN_ARRAY;
		end = scan_inside(scan, at, depth + 1);
	} else if (*at == '-' || is_digit(*at)) {
		end = scan_number(scan, at, &type);
	} else {
		end = scan_word(scan, at);
	}
	scan->tokens.at[index].type = type;
	if (type <= TOKEN_ARRAY)
		scan->tokens.at[index].length = scan->tokens.count - index - 1;
	else if (end)
		scan->tokens.at[index].length = end - at;
	return end;
}

int scan_value(struct scan *scan, const char *text)
{
	scan->tokens.count = 0;
	text = scan_any(scan, text, 0);
	if (!text)
		return scan->problem ? -EBADMSG : -ENOMEM;
	scan->at = text;
	return 0;
}

const struct token *token_member(const struct token *object, const char *key)
{
	const struct token *found = NULL;

	if (!object || object->type != TOKEN_OBJECT)
		return NULL;
	/* Of equal keys the last counts, as it does for Python's tools. */
	for (const struct token *t = object + 1; t < token_next(object); t = token_next(t + 1))
		if (token_is(t, key))
			found = t + 1;
	return found;
}

bool token_u64(const struct token *token, uint64_t *value)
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

static uint32_t code_unit(const char *escape)
{
	uint32_t unit = 0;

	for (int i = 2; i < 6; i++)
		unit = unit * 16 + hex_digit(escape[i]);
	return unit;
}

static char *put_utf8(char *to, uint32_t code)
{
	int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);

	*to++ = more ? 0xff80 >> more | code >> 6 * more : code;
	while (more--)
		*to++ = 0x80 | (code >> 6 * more & 0x3f);
	return to;
}

/* Moves *@at past the escape. */
static uint32_t unescape(const char **at)
{
	static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
	const char *escape = *at;
	uint32_t code;

	*at += escape[1] == 'u' ? 6 : 2;
	if (escape[1] != 'u')
		return meanings[strchr(letters, escape[1]) - letters];
	code = code_unit(escape);
	if (code >> 10 == 0x36 && !strncmp(*at, "\\u", 2) && code_unit(*at) >> 10 == 0x37) {
		code = 0x10000 + ((code & 0x3ff) << 10 | (code_unit(*at) & 0x3ff));
		*at += 6;
	}
	return !code || code >> 11 == 0x1b ? REPLACEMENT : code;
}

void token_decode(const struct token *token, char *to)
{
	const char *at = token->at + 1, *end = token->at + token->length - 1;

	while (at < end) {
		if (*at == '\\' && token->type == TOKEN_STRING)
			to = put_utf8(to, unescape(&at));
		else
			*to++ = *at++;
	}
	*to = '\0';
}
