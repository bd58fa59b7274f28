// SPDX-License-Identifier: MIT
#include <string.h>

#include "checkpoint/strided.h"
#include "core/util.h"

/* Rows are copied together in squares of this many elements, so a transpose stays in the cache. */
#define TILE 32

/* A position in a view. */
struct strided_cursor {
	const struct gmm_tensor *view;
	uint64_t width;
	int64_t index[GMM_MAX_DIMS];
	uint64_t at; /* in the base */
};

static struct strided_cursor cursor_at(const struct gmm_tensor *view, uint64_t offset)
{
	struct strided_cursor c = { view, gmm_dtype_bits(view->dtype) / 8, .at = view->offset };
	uint64_t element = offset / c.width;

	for (uint32_t i = view->ndim; i--; element /= view->shape[i]) {
		c.index[i] = element % view->shape[i];
		c.at += c.index[i] * view->strides[i] * c.width;
	}
	return c;
}

/* Moves from the start of a row to that of the next. */
static void next_row(struct strided_cursor *c)
{
	for (uint32_t i = c->view->ndim - 1; i--; c->index[i] = 0) {
		const uint64_t step = c->view->strides[i] * c->width;

		c->at += step;
		if (++c->index[i] < c->view->shape[i])
			return;
		c->at -= c->index[i] * step;
	}
}

void strided_span(const struct gmm_tensor *view, uint64_t offset, uint64_t size, uint64_t *start,
		  uint64_t *end)
{
	const struct strided_cursor first = cursor_at(view, offset);
	const struct strided_cursor last = cursor_at(view, offset + size - 1);
	bool wraps = false;

	*start = view->offset;
	*end = view->offset + first.width;
	for (uint32_t i = 0; i < view->ndim; i++) {
		const uint64_t step = view->strides[i] * first.width;

		*start += (wraps ? 0 : first.index[i]) * step;
		*end += (wraps ? view->shape[i] - 1 : last.index[i]) * step;
		wraps |= first.index[i] != last.index[i];
	}
}

/* Inlined with a constant @width. */
static inline void copy_elements(char *to, const char *from, size_t count, size_t step,
				 size_t width)
{
	for (size_t i = 0; i < count; i++)
		memcpy(to + i * width, from + i * step, width);
}

static void copy_run(char *to, const char *from, size_t count, size_t step, size_t width)
{
	if (step == width)
		memcpy(to, from, count * width);
	else if (width == 1)
		copy_elements(to, from, count, step, 1);
	else if (width == 2)
		copy_elements(to, from, count, step, 2);
	else if (width == 4)
		copy_elements(to, from, count, step, 4);
	else
		copy_elements(to, from, count, step, 8);
}

static void copy_rows(struct strided_cursor *c, size_t rows, const char *span, uint64_t span_start,
		      char *buf)
{
	const size_t width = c->width, columns = c->view->shape[c->view->ndim - 1];
	const size_t step = c->view->strides[c->view->ndim - 1] * width;
	const size_t tile = step == width ? columns : TILE;
	const char *starts[TILE];

	for (size_t count; rows; rows -= count, buf += count * columns * width) {
		count = min_u64(rows, TILE);
		for (size_t row = 0; row < count; row++, next_row(c))
			starts[row] = span + (c->at - span_start);
		for (size_t column = 0; column < columns; column += tile)
			for (size_t row = 0; row < count; row++)
				copy_run(buf + (row * columns + column) * width,
					 starts[row] + column * step,
					 min_u64(tile, columns - column), step, width);
	}
}

void strided_gather(const struct gmm_tensor *view, uint64_t offset, uint64_t size, const char *span,
		    uint64_t span_start, char *buf)
{
	const uint64_t width = gmm_dtype_bits(view->dtype) / 8, last = view->ndim - 1;
	const uint64_t row = view->shape[last] * width;

	for (uint64_t done; size; offset += done, buf += done, size -= done) {
		struct strided_cursor c = cursor_at(view, offset);
		const char *from = span + (c.at - span_start);

		if (offset % width || size < width) {
			done = min_u64(size, width - offset % width);
			memcpy(buf, from + offset % width, done);
		} else if (offset % row || size < row) {
			done = min_u64(size, row - offset % row) / width * width;
			copy_run(buf, from, done / width, view->strides[last] * width, width);
		} else {
			done = size / row * row;
			copy_rows(&c, size / row, span, span_start, buf);
		}
	}
}
