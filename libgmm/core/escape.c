// SPDX-License-Identifier: MIT
/* Escapes control characters, so that names from files and processes cannot control a terminal. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <libgmm.h>

static bool is_control(uint32_t c)
{
	return c < 0x20 || (c >= 0x7f && c < 0xa0) ||
	       (c >= 0x2028 && c <= 0x202e) || /* line separators, direction overrides */
	       (c >= 0x2066 && c <= 0x2069); /* direction isolates */
}

/* Returns the length of the printable UTF-8 character at @s, or 0 if there is none. */
static size_t printable_length(const unsigned char *s)
{
	static const uint32_t min_code[] = { 0, 0, 0x80, 0x800, 0x10000 };
	size_t length;
	uint32_t c;

	if (*s < 0x80)
		return !is_control(*s);
	if (*s < 0xc0 || *s >= 0xf8)
		return 0;

	length = 2 + (*s >= 0xe0) + (*s >= 0xf0);
	c = *s & (0x7f >> length);
	for (size_t i = 1; i < length; i++) {
		if ((s[i] & 0xc0) != 0x80)
			return 0;
		c = c << 6 | (s[i] & 0x3f);
	}
	if (c < min_code[length] || c > 0x10ffff || (c >= 0xd800 && c < 0xe000) || is_control(c))
		return 0;
	return length;
}

size_t gmm_escape(char *buf, size_t size, const char *text)
{
	size_t needed = 0, written = 0;

	while (*text) {
		size_t length = printable_length((const unsigned char *)text);
		const char *piece = text;
		char code[sizeof("\\xff")];

		if (length) {
			text += length;
		} else {
			length = snprintf(code, sizeof(code), "\\x%02x", (unsigned char)*text++);
			piece = code;
		}
		needed += length;
		if (needed < size) {
			memcpy(buf + written, piece, length);
			written = needed;
		}
	}
	if (size)
		buf[written] = '\0';
	return needed;
}
