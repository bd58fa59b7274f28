// SPDX-License-Identifier: GPL-2.0
/*
 * Changes to random bytes seldom leave JSON whole, and jansson gives the fuzzer no
 * coverage to learn from. So most changes here are to whole values.
 */
#include <ctype.h>

#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed);

struct value {
	size_t start, end;
};

/* clang-format off */
static const char *const odd_values[] = {
	"0", "1", "2", "3", "7", "8", "9", "255", "256", "4096", "32768", "262144", "-1", "-8",
	"2147483647", "2147483648", "-2147483648", "4294967295", "4294967296", "1099511627776",
	"999999999999999999", "1152921504606846976", "4611686018427387903", "4611686018427387904",
	"9223372036854775807", "-9223372036854775808", "18446744073709551615",
	"1.5", "null", "true", "false", "[]", "{}", "\"\"", "[0]", "[[]]",
};
/* clang-format on */

/* The first value from a random place on that starts with one of @starts. It may be wrong. */
static struct value pick(const char *text, size_t size, const char *starts, unsigned int *seed)
{
	size_t at = 1 + rand_r(seed) % size, end;
	bool quoted = false;
	int depth = 0;

	while (at < size &&
	       !(text[at] && strchr(starts, text[at]) && strchr("[{,: ", text[at - 1])))
		at++;
	for (end = at; end < size; end++) {
		if (quoted && text[end] == '\\' && end + 1 < size)
			end++;
		else if (text[end] == '"')
			quoted = !quoted;
		else if (!quoted && !depth && strchr(",:]}", text[end]))
			break;
		else if (!quoted)
			depth += !!strchr("[{", text[end]) - !!strchr("]}", text[end]);
	}
	return (struct value){ at, end };
}

static size_t replace(char *text, size_t size, size_t room, struct value old, const char *new,
		      size_t length)
{
	if (size - (old.end - old.start) + length > room)
		return size;
	memmove(text + old.start + length, text + old.end, size - old.end);
	memcpy(text + old.start, new, length);
	return size - (old.end - old.start) + length;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed)
{
	static const char *const kinds[] = { "-0123456789", "-0123456789", "\"", "[", "{", "tfn" };
	const char *kind = kinds[rand_r(&seed) % (sizeof(kinds) / sizeof(*kinds))];
	char *text = (char *)data, new[4096];
	struct value old, other;
	size_t length;

	if (!size || rand_r(&seed) % 4 == 0)
		return LLVMFuzzerMutate(data, size, room);
	old = pick(text, size, kind, &seed);
	other = pick(text, size, kind, &seed);
	if (old.start == size || old.end - old.start >= sizeof(new) - 1 ||
	    other.end - other.start >= sizeof(new))
		return LLVMFuzzerMutate(data, size, room);
	length = old.end - old.start;
	memcpy(new, text + old.start, length);
	new[length] = '\0';

	switch (rand_r(&seed) % 8) {
	case 0: /* twice */
		new[length++] = ',';
		old.end = old.start;
		break;
	case 1: /* gone */
		length = 0;
		old.end += old.end < size && text[old.end] == ',';
		old.start -= text[old.end - 1] != ',' && text[old.start - 1] == ',';
		break;
	case 2:
	case 3:
		if (isdigit(*new)) {
			length = sprintf(new, "%llu",
					 strtoull(new, NULL, 10) + rand_r(&seed) % 17 - 8);
			break;
		}
		/* fallthrough */
	case 4:
	case 5:
		length = other.end - other.start;
		memcpy(new, text + other.start, length);
		break;
	default:
		length = sprintf(new, "%s",
				 odd_values[rand_r(&seed) % (sizeof(odd_values) / sizeof(char *))]);
	}
	return replace(text, size, room, old, new, length);
}
