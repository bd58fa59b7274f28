/* SPDX-License-Identifier: MIT */
/*
 * What a scan computes, for both backends. Its terms are summed, so threads take them in any order.
 */
#ifndef DEVICE_SCAN_TILE_H
#define DEVICE_SCAN_TILE_H

#include "device/element.h"

/* Fills discarded memory. Each of its elements is a NaN in F16, BF16, F32 and F64. */
#define SCAN_MARK 0xfff77fa5ffc37f99ULL
/* The GPU's threads for one tile. */
#define SCAN_LANES 256

enum scan_kind {
	SCAN_DIGEST, /* hashes the bytes */
	SCAN_MARKS, /* counts the words that are SCAN_MARK */
	SCAN_TOTAL, /* adds up each tile's lanes */
};

struct scan_tile {
	const char *addr;
	uint64_t size;
	uint64_t first; /* the index of its first word in the whole range */
};

struct scan_args {
	const struct scan_tile *tiles;
	uint64_t *lanes, *totals;
	uint32_t kind;
};

/* MurmurHash3's finaliser. It is a bijection, so a change of one word always changes a digest. */
ELEMENT_INLINE uint64_t scan_hash(uint64_t word, uint64_t index)
{
	uint64_t x = word ^ ((index + 1) * 0x9e3779b97f4a7c15ULL);

	x = (x ^ (x >> 33)) * 0xff51afd7ed558ccdULL;
	x = (x ^ (x >> 33)) * 0xc4ceb9fe1a85ec53ULL;
	return x ^ (x >> 33);
}

ELEMENT_INLINE uint64_t scan_load_bytes(const char *addr, uint64_t size)
{
	uint64_t word = 0;

	while (size--)
		word = word << 8 | (uint8_t)addr[size];
	return word;
}

/* For SCAN_MARKS, a tile is either whole aligned words or a part of one word. */
ELEMENT_INLINE uint64_t scan_lane(uint32_t kind, struct scan_tile tile, uint32_t lane,
				  uint32_t lanes)
{
	const uint64_t words = tile.size / 8, rest = tile.size % 8,
		       phase = (uintptr_t)tile.addr % 8;
	uint64_t sum = 0, tail;

	if (kind == SCAN_MARKS)
		for (uint64_t i = lane; i < words; i += lanes)
			sum += load_element(tile.addr, i, 8) == SCAN_MARK;
	else if (!phase)
		for (uint64_t i = lane; i < words; i += lanes)
			sum += scan_hash(load_element(tile.addr, i, 8), tile.first + i);
	else
		for (uint64_t i = lane; i < words; i += lanes)
			sum += scan_hash(scan_load_bytes(tile.addr + 8 * i, 8), tile.first + i);
	if (lane || !rest)
		return sum;
	tail = scan_load_bytes(tile.addr + 8 * words, rest);
	if (kind == SCAN_MARKS)
		return !((tail ^ SCAN_MARK >> 8 * phase) << (64 - 8 * rest));
	return sum + scan_hash(tail, tile.first + words);
}

#endif /* DEVICE_SCAN_TILE_H */
