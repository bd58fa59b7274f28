/* SPDX-License-Identifier: GPL-2.0 */
/* The exact result of a cast, computed without the library, and inputs that are hard to round. */
#ifndef EXACT_H
#define EXACT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <libgmm/tensor.h>

struct pair {
	uint32_t to, from;
	bool saturate;
};

/* Every supported cast: 15 sources, to 6 targets and to a saturating F8_E4M3. */
#define NR_PAIRS 105
struct pair nth_pair(unsigned int n);

uint32_t width_of(uint32_t dtype);
uint64_t element_at(const void *array, size_t i, uint32_t dtype);
void set_element(void *array, size_t i, uint32_t dtype, uint64_t bits);

/* Needs the default floating-point mode. */
uint64_t exact_cast(struct pair pair, uint64_t bits);

uint64_t next_random(uint64_t *state);

/*
 * The first 65,536 are every value of a source of 8 or 16 bits. For a wider one,
 * most are on or next to a tie of the target, at any distance in bits.
 */
void hard_inputs(struct pair pair, void *src, size_t count);

/* The first index at which dense @dst is not the cast of dense @src, or else @count. */
size_t first_wrong(struct pair pair, const void *dst, const void *src, size_t count);

#endif /* EXACT_H */
