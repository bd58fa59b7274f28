/* SPDX-License-Identifier: MIT */
/* XXH3, the checksum of every file format. */
#ifndef CORE_CHECKSUM_H
#define CORE_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

#define SUM_DIGITS 16

uint64_t checksum(const void *bytes, size_t size);
uint64_t checksum_avx2(const void *bytes, size_t size);
/* Writes @sum in hexadecimal, without a NUL. */
void checksum_print(char text[SUM_DIGITS], uint64_t sum);

#endif /* CORE_CHECKSUM_H */
