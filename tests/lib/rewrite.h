/* SPDX-License-Identifier: GPL-2.0 */
#ifndef TESTS_REWRITE_H
#define TESTS_REWRITE_H

#include <endian.h>
#include <stdint.h>
#include <string.h>

/* Makes a file that gmm has saved look as if another tool had rewritten it. */
static inline void drop_header_checksum(char *file)
{
	const size_t digits = 64;
	uint64_t length;
	char *brace;

	memcpy(&length, file, sizeof(length));
	brace = memrchr(file + sizeof(length), '}', le64toh(length));
	memset(brace - digits, ' ', digits + 1);
	*(brace - digits) = '}';
}

#endif /* TESTS_REWRITE_H */
