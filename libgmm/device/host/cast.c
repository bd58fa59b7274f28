// SPDX-License-Identifier: MIT
/*
 * Brings strided tensors to a unit. A *row* runs along a cast's last dimension.
 * Long dense rows are converted where they lie. Anything else goes by *tiles*,
 * which are gathered, converted as one dense row, and scattered.
 */
#include <string.h>

#include "device/convert.h"
#include "device/host/cast.h"

/* Setting a cast up takes about as long as this many elements do. */
#define SETUP_COST 256
/* The elements between decoding and encoding at one time. */
#define CHUNK 512
#define LEAST_DENSE_ROW 64
#define TILE_SIDE 64
#define ROWS_AHEAD 6
#define TILE (TILE_SIDE * TILE_SIDE)

/* Output of this size would only push itself out of the cache. */
#define LEAST_STREAMED_OUTPUT (16 * MIB)
/* The ends of a row are not streamed, and must be a small part of it. */
#define LEAST_STREAMED_ROW (4 * KIB)

struct walk {
	const struct cast *cast;
	const struct unit *unit;
	uint32_t dst_width, src_width;
	uint32_t flags; /* enum unit_flags */
};

static void convert_blocks(const struct walk *w, const struct unit *unit, char *dst,
			   const char *src, uint64_t count, uint32_t flags)
{
	const uint32_t to = w->cast->to, from = w->cast->from;
	_Alignas(CACHE_LINE) uint32_t f32[CHUNK];

	if (from == GMM_F32)
		return unit->encode(dst, src, count, to, flags);
	if (to == GMM_F32)
		return unit->decode(dst, src, count, from, flags);

	for (uint64_t at = 0; at < count; at += CHUNK) {
		size_t part = min_u64(CHUNK, count - at);

		unit->decode(f32, src + at * w->src_width, part, from, flags & ~UNIT_STREAM);
		unit->encode(dst + at * w->dst_width, f32, part, to, flags);
	}
}

/* A last block that would be partial overlaps the one before it instead. */
static void convert_cached(const struct walk *w, char *dst, const char *src, uint64_t count)
{
	const uint32_t flags = w->flags & ~UNIT_STREAM;

	if (count < UNIT_BLOCK)
		return convert_blocks(w, &portable_unit, dst, src, count, flags);
	convert_blocks(w, w->unit, dst, src, align_down(count, UNIT_BLOCK), flags);
	if (count % UNIT_BLOCK)
		convert_blocks(w, w->unit, dst + (count - UNIT_BLOCK) * w->dst_width,
			       src + (count - UNIT_BLOCK) * w->src_width, UNIT_BLOCK, flags);
}

static void convert_streamed(const struct walk *w, char *dst, const char *src, uint64_t count)
{
	uint64_t head = -(uintptr_t)dst % CACHE_LINE / w->dst_width;
	uint64_t tail = head + align_down(count - head, CACHE_LINE);

	convert_cached(w, dst, src, head);
	convert_blocks(w, w->unit, dst + head * w->dst_width, src + head * w->src_width,
		       tail - head, w->flags);
	convert_cached(w, dst + tail * w->dst_width, src + tail * w->src_width, count - tail);
}

static void convert_row(const struct walk *w, char *dst, const char *src, uint64_t count)
{
	const struct cast *cast = w->cast;

	if (cast->to == cast->from)
		memcpy(dst, src, count * w->dst_width);
	else if (cast->to == GMM_F64 && is_large_integer(cast->from))
		integers_to_f64(dst, src, count, cast->from);
	else if (w->flags & UNIT_STREAM && count * w->dst_width >= LEAST_STREAMED_ROW)
		convert_streamed(w, dst, src, count);
	else
		convert_cached(w, dst, src, count);
}

/* Where a piece of work starts. */
struct place {
	uint64_t index[GMM_MAX_DIMS];
	char *dst;
	const char *src;
};

/* Finds the @nth piece, where each is @piece[d] long in dimension d, which has @pieces[d]. */
static struct place locate(const struct walk *w, const uint64_t *piece, const uint64_t *pieces,
			   uint64_t nth)
{
	const struct cast *cast = w->cast;
	struct place place = { .dst = cast->dst, .src = cast->src };

	for (unsigned int d = cast->ndim; nth && d--; nth /= pieces[d]) {
		place.index[d] = nth % pieces[d] * piece[d];
		place.dst += place.index[d] * cast->dst_strides[d] * w->dst_width;
		place.src += place.index[d] * cast->src_strides[d] * w->src_width;
	}
	return place;
}

static void walk_rows(const struct walk *w, uint64_t begin, uint64_t end)
{
	static const uint64_t element[GMM_MAX_DIMS] = { 1, 1, 1, 1, 1, 1, 1, 1 };
	const unsigned int last = w->cast->ndim - 1;

	while (begin < end) {
		const struct place place = locate(w, element, w->cast->shape, begin);
		uint64_t count = min_u64(w->cast->shape[last] - place.index[last], end - begin);

		convert_row(w, place.dst, place.src, count);
		begin += count;
	}
}

/* A tile in memory, with its strides in elements. */
struct plane {
	char *at;
	uint64_t row, column;
};

/* The hardware does not follow short rows that lie far apart. */
ELEMENT_INLINE void prefetch_row(struct plane plane, uint64_t columns, uint32_t width)
{
	if (plane.column != 1 || plane.row <= columns || columns > TILE_SIDE)
		return;
	for (uint64_t at = 0; at < columns * width; at += CACHE_LINE)
		__builtin_prefetch(plane.at + ROWS_AHEAD * plane.row * width + at);
}

ELEMENT_INLINE void move_plane(struct plane dst, struct plane src, uint64_t rows, uint64_t columns,
			       uint32_t width)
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

static struct plane transposed(struct plane plane)
{
	return (struct plane){ plane.at, plane.column, plane.row };
}

static void move(struct plane dst, struct plane src, uint64_t rows, uint64_t columns,
		 uint32_t width, bool by_columns)
{
	if (by_columns)
		with_constant_width(width, move_plane, transposed(dst), transposed(src), columns,
				    rows);
	else
		with_constant_width(width, move_plane, dst, src, rows, columns);
}

/* A loop over a few elements costs more than it moves. */
static bool is_thin(uint64_t length, uint64_t other)
{
	return length < 8 && length < other;
}

static void convert_tile(const struct walk *w, struct plane dst, struct plane src, uint64_t rows,
			 uint64_t columns)
{
	_Alignas(CACHE_LINE) char in[TILE * sizeof(uint64_t)], out[TILE * sizeof(uint64_t)];
	bool thin = is_thin(columns, rows);
	bool turned = src.row && src.row < src.column && !is_thin(rows, columns);

	move((struct plane){ in, columns, 1 }, src, rows, columns, w->src_width, thin || turned);
	if (dst.column == 1 && (rows == 1 || dst.row == columns))
		return convert_row(w, dst.at, in, rows * columns);
	convert_row(w, out, in, rows * columns);
	move(dst, (struct plane){ out, columns, 1 }, rows, columns, w->dst_width, thin);
}

/* Takes the share of the tiles that [@begin, @end) is of the elements. */
static void walk_tiles(const struct walk *w, uint64_t begin, uint64_t end)
{
	const struct cast *cast = w->cast;
	const unsigned int last = cast->ndim - 1;
	uint64_t piece[GMM_MAX_DIMS], pieces[GMM_MAX_DIMS], tiles = 1, widest = TILE, each;
	unsigned int down = cast_source_dim(cast);

	/* A square uses whole cache lines on both sides of a transposition. */
	if (down != last)
		widest = TILE / min_u64(cast->shape[down], TILE_SIDE);
	else if (last)
		down--;

	for (unsigned int d = 0; d <= last; d++) {
		uint64_t columns = min_u64(cast->shape[last], widest);

		piece[d] = d == last ? columns : d == down ? TILE / columns : 1;
		pieces[d] = div_up(cast->shape[d], piece[d]);
		tiles *= pieces[d];
	}
	each = cast->count / tiles;

	for (uint64_t t = div_up(begin, each); t < min_u64(div_up(end, each), tiles); t++) {
		const struct place p = locate(w, piece, pieces, t);

		convert_tile(
			w,
			(struct plane){ p.dst, cast->dst_strides[down], cast->dst_strides[last] },
			(struct plane){ (char *)p.src, cast->src_strides[down],
					cast->src_strides[last] },
			last ? min_u64(piece[down], cast->shape[down] - p.index[down]) : 1,
			min_u64(piece[last], cast->shape[last] - p.index[last]));
	}
}

static void walk(const struct unit *unit, const struct command *command, const struct cast *cast,
		 uint64_t begin, uint64_t end)
{
	struct walk w = { cast, unit, element_width(cast->to), element_width(cast->from) };
	const unsigned int last = cast->ndim - 1;

	w.flags = (w.dst_width < 4 ? UNIT_ODD : 0) | (cast->saturate ? UNIT_SATURATE : 0);
	if (cast->dst_strides[last] != 1 || cast->src_strides[last] != 1 ||
	    (last && cast->shape[last] < LEAST_DENSE_ROW))
		return walk_tiles(&w, begin, end);

	if (command->count >= LEAST_STREAMED_OUTPUT / w.dst_width)
		w.flags |= UNIT_STREAM;
	walk_rows(&w, begin, end);
}

uint64_t host_cast_cost(const struct command *command)
{
	return command->count + command->cast.nr * SETUP_COST;
}

void host_cast(const struct unit *unit, const struct command *command, uint64_t begin, uint64_t end)
{
	uint64_t mode = unit->enter(), at = 0;

	for (size_t i = 0; i < command->cast.nr && at < end; i++) {
		const struct cast *cast = &command->cast.each[i];

		if (begin < at + cast->count)
			walk(unit, command, cast, max_u64(begin, at) - at,
			     min_u64(end - at, cast->count));
		at += cast->count + SETUP_COST;
	}
	unit->leave(mode);
}
