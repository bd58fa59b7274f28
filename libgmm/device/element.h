/* SPDX-License-Identifier: MIT */
/* Loads and stores of elements of 1, 2, 4 or 8 bytes, for both backends. */
#ifndef DEVICE_ELEMENT_H
#define DEVICE_ELEMENT_H

#include <libgmm/kernel.h>
#include <libgmm/tensor.h>

/* These are fast only once a constant dtype or width has been folded into them. */
#define ELEMENT_INLINE GMM_INLINE __attribute__((always_inline))

/* Returns the size of an element in bytes. */
ELEMENT_INLINE uint32_t element_width(uint32_t dtype)
{
	/* The dtypes are in order of size. */
	return 1U << ((dtype >= GMM_I16) + (dtype >= GMM_I32) + (dtype >= GMM_C64));
}

/* Calls @fn with these arguments followed by @width, as a compile-time constant. */
#define with_constant_width(width, fn, ...)  \
	((width) == 4 ? fn(__VA_ARGS__, 4) : \
	 (width) == 2 ? fn(__VA_ARGS__, 2) : \
	 (width) == 1 ? fn(__VA_ARGS__, 1) : \
			fn(__VA_ARGS__, 8))

ELEMENT_INLINE uint64_t load_element(const void *src, uint64_t i, uint32_t width)
{
	switch (width) {
	case 1:
		return ((const uint8_t *)src)[i];
	case 2:
		return ((const uint16_t *)src)[i];
	case 4:
		return ((const uint32_t *)src)[i];
	default:
		return ((const uint64_t *)src)[i];
	}
}

ELEMENT_INLINE void store_element(void *dst, uint64_t i, uint64_t element, uint32_t width)
{
	switch (width) {
	case 1:
		((uint8_t *)dst)[i] = element;
		break;
	case 2:
		((uint16_t *)dst)[i] = element;
		break;
	case 4:
		((uint32_t *)dst)[i] = element;
		break;
	default:
		((uint64_t *)dst)[i] = element;
	}
}

#endif /* DEVICE_ELEMENT_H */
