// SPDX-License-Identifier: MIT
/* gmm cat: writes one tensor's bytes to standard output. */
#include <unistd.h>

#include "cli.h"

#define CHUNK_SIZE ((size_t)1 << 20)
#define SLAB_SIZE ((size_t)8 << 20)

static int write_chunks(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t bytes,
			uint32_t flags)
{
	static char buf[CHUNK_SIZE];
	size_t size;

	for (uint64_t at = 0; at < bytes && !ferror(stdout); at += size) {
		size = bytes - at < sizeof(buf) ? bytes - at : sizeof(buf);
		if (gmm_checkpoint_read(checkpoint, index, at, buf, size, flags))
			return report_failure();
		fwrite(buf, 1, size, stdout);
	}
	return EXIT_SUCCESS;
}

/* Returns the elements that a view spans. Sets *@ordered if its offsets only increase. */
static uint64_t view_span(const struct gmm_entry *view, bool *ordered)
{
	uint64_t span = 1;

	*ordered = true;
	for (uint32_t d = view->ndim; d--;) {
		*ordered &= view->shape[d] == 1 || (uint64_t)view->strides[d] >= span;
		span += (view->shape[d] - 1) * view->strides[d];
	}
	return span;
}

/* Writes @view, a slab of at most SLAB_SIZE at a time, through the storage @buffer. */
static int write_slabs(struct gmm *gmm, struct gmm_stream *stream, const struct gmm_tensor *view,
		       gmm_id buffer)
{
	const uint64_t width = gmm_dtype_bits(view->dtype) / 8;
	const uint64_t total = gmm_tensor_count(view), most = SLAB_SIZE / width;
	uint64_t row = 1; /* the elements of one step along @dim */
	uint32_t dim = view->ndim - 1;
	void *addr;

	for (; dim && row * view->shape[dim] <= most; dim--)
		row *= view->shape[dim];
	if (gmm_address(gmm, buffer, &addr))
		return report_failure();

	for (uint64_t done = 0; done < total && !ferror(stdout);) {
		uint64_t index = done / row, left = view->shape[dim] - index % view->shape[dim];
		struct gmm_tensor slab = *view, dense;

		for (uint32_t d = dim + 1; d--; index /= view->shape[d]) {
			slab.offset += index % view->shape[d] * view->strides[d] * width;
			slab.shape[d] = 1;
		}
		slab.shape[dim] = left < most / row ? left : most / row;
		if (gmm_tensor_init(&dense, buffer, slab.dtype, slab.ndim, slab.shape) ||
		    gmm_cast(stream, &dense, &slab, NULL) || gmm_stream_sync(stream))
			return report_failure();
		fwrite(addr, width, slab.shape[dim] * row, stdout);
		done += slab.shape[dim] * row;
	}
	return EXIT_SUCCESS;
}

/* Any chunk of an unordered view can touch its whole span, so the span is read once and kept. */
static int write_unordered(const struct gmm_checkpoint *checkpoint, const struct gmm_entry *entry,
			   uint64_t span, uint32_t flags)
{
	const uint64_t width = gmm_dtype_bits(entry->dtype) / 8;
	struct gmm_tensor view = { .dtype = entry->dtype, .ndim = entry->ndim };
	struct gmm_stream *stream;
	struct gmm *gmm;
	gmm_id buffer;
	void *addr;
	int status;

	memcpy(view.shape, entry->shape, entry->ndim * sizeof(*view.shape));
	memcpy(view.strides, entry->strides, entry->ndim * sizeof(*view.strides));
	if (gmm_open(HOST_ONLY, &gmm))
		return report_failure();
	if (gmm_stream_create(gmm, NULL, &stream) || gmm_alloc(gmm, SLAB_SIZE, NULL, &buffer) ||
	    gmm_alloc(gmm, span * width, NULL, &view.id) || gmm_address(gmm, view.id, &addr) ||
	    gmm_checkpoint_read(checkpoint, entry->data_index, entry->offset * width, addr,
				span * width, flags))
		status = report_failure();
	else
		status = write_slabs(gmm, stream, &view, buffer);
	gmm_close(gmm);
	return status;
}

static int write_tensor(const struct gmm_checkpoint *checkpoint, const char *name, uint32_t flags)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	bool ordered = true;
	uint64_t span = 0;
	size_t index;

	if (gmm_checkpoint_find(checkpoint, name, &index) ||
	    gmm_checkpoint_entry(checkpoint, index, &entry))
		return report_failure();
	if (isatty(STDOUT_FILENO))
		return usage_error("raw bytes would garble the terminal; redirect or pipe them");

	if (entry.strides && entry.bytes > CHUNK_SIZE)
		span = view_span(&entry, &ordered);
	return ordered ? write_chunks(checkpoint, index, entry.bytes, flags) :
			 write_unordered(checkpoint, &entry, span, flags);
}

int cmd_cat(const struct args *args)
{
	struct gmm_checkpoint *checkpoint;
	int status;

	if (gmm_checkpoint_open(args->operands[0], &checkpoint))
		return report_failure();
	status = write_tensor(checkpoint, args->operands[1], args->load_flags);
	gmm_checkpoint_close(checkpoint);
	return status;
}
