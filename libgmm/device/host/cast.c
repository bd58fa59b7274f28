// SPDX-License-Identifier: MIT
/*
 * Feeds strided tensors to a struct cast_isa. A *row* runs along a cast's last dimension. Long
 * dense rows are converted directly. Anything else is cut into *tiles*, each of which is gathered,
 * converted as one dense row, and scattered.
 */
#include <string.h>

#include "device/convert.h"
#include "device/host/cast.h"

/* Setting up a cast takes about as long as converting this many elements. */
#define SETUP_COST 256
/* The number of elements in the F32 buffer between decoding and encoding. */
#define CHUNK 512
#define MIN_DENSE_ROW 64
#define TILE_SIDE 64
#define ROWS_AHEAD 6
#define TILE (TILE_SIDE * TILE_SIDE)

/* Output of this size would evict itself from the cache, so it is written with streaming stores. */
#define MIN_STREAMED_OUTPUT (16 * MIB)
/* The ends of a row are not streamed, and must be a small part of it. */
#define MIN_STREAMED_ROW (4 * KIB)

struct cast_walk {
	const struct cast *cast;
	const struct cast_isa *isa;
	uint32_t dst_width, src_width;
	uint32_t flags; /* enum cast_isa_flags */
};

static void convert_blocks(const struct cast_walk *w, const struct cast_isa *isa, char *dst,
			   const char *src, uint64_t count, uint32_t flags)
{
	const uint32_t to = w->cast->to, from = w->cast->from;
	_Alignas(CACHE_LINE) uint32_t f32[CHUNK];

	if (from == GMM_F32)
		return isa->encode(dst, src, count, to, flags);
	if (to == GMM_F32)
		return isa->decode(dst, src, count, from, flags);

	for (uint64_t at = 0; at < count; at += CHUNK) {
		size_t part = min_u64(CHUNK, count - at);

		isa->decode(f32, src + at * w->src_width, part, from, flags & ~ISA_STREAM);
		isa->encode(dst + at * w->dst_width, f32, part, to, flags);
	}
}

/* Converts with ordinary stores. A partial last block is moved back to overlap the previous one. */
static void convert_cached(const struct cast_walk *w, char *dst, const char *src, uint64_t count)
{
	const uint32_t flags = w->flags & ~ISA_STREAM;

	if (count < ISA_BLOCK)
		return convert_blocks(w, &host_portable_isa, dst, src, count, flags);
	convert_blocks(w, w->isa, dst, src, align_down(count, ISA_BLOCK), flags);
	if (count % ISA_BLOCK)
		convert_blocks(w, w->isa, dst + (count - ISA_BLOCK) * w->dst_width,
			       src + (count - ISA_BLOCK) * w->src_width, ISA_BLOCK, flags);
}

static void convert_streamed(const struct cast_walk *w, char *dst, const char *src, uint64_t count)
{
	uint64_t head = -(uintptr_t)dst % CACHE_LINE / w->dst_width;
	uint64_t tail = head + align_down(count - head, CACHE_LINE);

	convert_cached(w, dst, src, head);
	convert_blocks(w, w->isa, dst + head * w->dst_width, src + head * w->src_width, tail - head,
		       w->flags);
	convert_cached(w, dst + tail * w->dst_width, src + tail * w->src_width, count - tail);
}

static void convert_row(const struct cast_walk *w, char *dst, const char *src, uint64_t count)
{
	const struct cast *cast = w->cast;

	if (cast->to == cast->from)
		memcpy(dst, src, count * w->dst_width);
	else if (cast->to == GMM_F64 && is_large_integer(cast->from))
		host_integers_to_f64(dst, src, count, cast->from);
	else if (w->flags & ISA_STREAM && count * w->dst_width >= MIN_STREAMED_ROW)
		convert_streamed(w, dst, src, count);
	else
		convert_cached(w, dst, src, count);
}

/* The start of a row or a tile. */
struct cast_position {
	uint64_t index[GMM_MAX_DIMS];
	char *dst;
	const char *src;
};

/* Returns the start of the @nth piece. Dimension d has @pieces[d] pieces of length @piece[d]. */
static struct cast_position locate(const struct cast_walk *w, const uint64_t *piece,
				   const uint64_t *pieces, uint64_t nth)
{
	const struct cast *cast = w->cast;
	struct cast_position pos = { .dst = cast->dst, .src = cast->src };

	for (unsigned int d = cast->ndim; nth && d--; nth /= pieces[d]) {
		pos.index[d] = nth % pieces[d] * piece[d];
		pos.dst += pos.index[d] * cast->dst_strides[d] * w->dst_width;
		pos.src += pos.index[d] * cast->src_strides[d] * w->src_width;
	}
	return pos;
}

static void convert_rows(const struct cast_walk *w, uint64_t begin, uint64_t end)
{
	static const uint64_t element[GMM_MAX_DIMS] = { 1, 1, 1, 1, 1, 1, 1, 1 };
	const unsigned int last = w->cast->ndim - 1;

	while (begin < end) {
		const struct cast_position pos = locate(w, element, w->cast->shape, begin);
		uint64_t count = min_u64(w->cast->shape[last] - pos.index[last], end - begin);

		convert_row(w, pos.dst, pos.src, count);
		begin += count;
	}
}

/* A tile in memory, with its strides in elements. */
struct cast_tile {
	char *at;
	uint64_t row, column;
};

/* The hardware prefetcher does not follow short rows that are far apart. */
ELEMENT_INLINE void prefetch_row(struct cast_tile tile, uint64_t columns, uint32_t width)
{
	if (tile.column != 1 || tile.row <= columns || columns > TILE_SIDE)
		return;
	for (uint64_t at = 0; at < columns * width; at += CACHE_LINE)
		__builtin_prefetch(tile.at + ROWS_AHEAD * tile.row * width + at);
}

ELEMENT_INLINE void copy_rows(struct cast_tile dst, struct cast_tile src, uint64_t rows,
			      uint64_t columns, uint32_t width)
{
	for (uint64_t r = 0; r < rows; r++, dst.at += dst.row * width, src.at += src.row * width) {
		if (r + ROWS_AHEAD < rows) {
			prefetch_row(src, columns, width);
			prefetch_row(dst, columns, width);
		}
		if (dst.column == 1 && src.column == 1 && columns >= 16) {
			memcpy(dst.at, src.at, columns * width);
			continue;
		}
#pragma GCC unroll 4
		for (uint64_t c = 0; c < columns; c++)
			store_element(dst.at, c * dst.column,
				      load_element(src.at, c * src.column, width), width);
	}
}

static struct cast_tile transposed(struct cast_tile tile)
{
	return (struct cast_tile){ tile.at, tile.column, tile.row };
}

static void copy_tile(struct cast_tile dst, struct cast_tile src, uint64_t rows, uint64_t columns,
		      uint32_t width, bool by_columns)
{
	if (by_columns)
		with_constant_width(width, copy_rows, transposed(dst), transposed(src), columns,
				    rows);
	else
		with_constant_width(width, copy_rows, dst, src, rows, columns);
}

/* Whether an inner loop of @length would be mostly overhead, so that @other makes a better one. */
static bool is_thin(uint64_t length, uint64_t other)
{
	return length < 8 && length < other;
}

static void convert_tile(const struct cast_walk *w, struct cast_tile dst, struct cast_tile src,
			 uint64_t rows, uint64_t columns)
{
	_Alignas(CACHE_LINE) char in[TILE * sizeof(uint64_t)], out[TILE * sizeof(uint64_t)];
	bool thin = is_thin(columns, rows);
	bool transposes = src.row && src.row < src.column && !is_thin(rows, columns);

	copy_tile((struct cast_tile){ in, columns, 1 }, src, rows, columns, w->src_width,
		  thin || transposes);
	if (dst.column == 1 && (rows == 1 || dst.row == columns))
		return convert_row(w, dst.at, in, rows * columns);
	convert_row(w, out, in, rows * columns);
	copy_tile(dst, (struct cast_tile){ out, columns, 1 }, rows, columns, w->dst_width, thin);
}

/* Converts the same fraction of the tiles as [@begin, @end) is of the elements. */
static void convert_tiles(const struct cast_walk *w, uint64_t begin, uint64_t end)
{
	const struct cast *cast = w->cast;
	const unsigned int last = cast->ndim - 1;
	uint64_t piece[GMM_MAX_DIMS], pieces[GMM_MAX_DIMS], tiles = 1, max_columns = TILE, each;
	unsigned int outer = cast_source_dim(cast);

	/* A square uses whole cache lines on both sides of a transposition. */
	if (outer != last)
		max_columns = TILE / min_u64(cast->shape[outer], TILE_SIDE);
	else if (last)
		outer--;

	for (unsigned int d = 0; d <= last; d++) {
		uint64_t columns = min_u64(cast->shape[last], max_columns);

		piece[d] = d == last ? columns : d == outer ? TILE / columns : 1;
		pieces[d] = div_up(cast->shape[d], piece[d]);
		tiles *= pieces[d];
	}
	each = cast->count / tiles;

	for (uint64_t t = div_up(begin, each); t < min_u64(div_up(end, each), tiles); t++) {
		const struct cast_position p = locate(w, piece, pieces, t);
		struct cast_tile dst = { p.dst, cast->dst_strides[outer], cast->dst_strides[last] };
		struct cast_tile src = { (char *)p.src, cast->src_strides[outer],
					 cast->src_strides[last] };
		uint64_t rows = min_u64(piece[outer], cast->shape[outer] - p.index[outer]);

		convert_tile(w, dst, src, last ? rows : 1,
			     min_u64(piece[last], cast->shape[last] - p.index[last]));
	}
}

static void convert_range(const struct cast_isa *isa, const struct command *command,
			  const struct cast *cast, uint64_t begin, uint64_t end)
{
	struct cast_walk w = { cast, isa, element_width(cast->to), element_width(cast->from) };
	const unsigned int last = cast->ndim - 1;

	w.flags = (w.dst_width < 4 ? ISA_ODD : 0) | (cast->saturate ? ISA_SATURATE : 0);
	if (cast->dst_strides[last] != 1 || cast->src_strides[last] != 1 ||
	    (last && cast->shape[last] < MIN_DENSE_ROW))
		return convert_tiles(&w, begin, end);

	if (command->count >= MIN_STREAMED_OUTPUT / w.dst_width)
		w.flags |= ISA_STREAM;
	convert_rows(&w, begin, end);
}

uint64_t host_cast_cost(const struct command *command)
{
	return command->count + command->cast.nr * SETUP_COST;
}

void host_cast(const struct cast_isa *isa, const struct command *command, uint64_t begin,
	       uint64_t end)
{
	uint64_t mode = isa->enter ? isa->enter() : 0, at = 0;

	for (size_t i = 0; i < command->cast.nr && at < end; i++) {
		const struct cast *cast = &command->cast.each[i];

		if (begin < at + cast->count)
			convert_range(isa, command, cast, max_u64(begin, at) - at,
				      min_u64(end - at, cast->count));
		at += cast->count + SETUP_COST;
	}
	if (isa->leave)
		isa->leave(mode);
}
