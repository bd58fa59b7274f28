// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <string.h>

#include "core/opts.h"
#include "checkpoint/cast_exempt.h"
#include "load/request.h"
#include "pool/arena.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

int load_begin(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
	       const struct gmm_load_opts *theirs, struct gmm_load_opts *opts)
{
	const uint32_t verify = GMM_LOAD_NO_VERIFY | GMM_LOAD_VERIFY_FIRST;
	const uint32_t cached = GMM_LOAD_BUFFERED | GMM_LOAD_MAP;
	int ret = checkpoint ? context_check(gmm) : fail(-EINVAL, "the checkpoint is NULL");

	if (!ret)
		ret = opts_read(opts, theirs);
	if (!ret)
		ret = check_flags(opts->flags, verify | cached | GMM_LOAD_DIRECT |
						       GMM_LOAD_ONE_PASS | GMM_LOAD_CONVERT |
						       GMM_LOAD_SATURATE);
	if (!ret)
		ret = check_flags(opts->reserved, 0);
	if (!ret)
		ret = check_place(opts->place) ?: arena_check(opts->arena, gmm, opts->place);
	if (!ret && opts->dtype)
		ret = dtype_check(opts->dtype) ?: tensor_check_cast_dtypes(opts->dtype, GMM_F32);
	if (ret)
		return ret;
	if ((opts->flags & verify) == verify)
		return fail(-EINVAL, "verification is both asked for first and turned off");
	if ((opts->flags & GMM_LOAD_VERIFY_FIRST) && (opts->flags & GMM_LOAD_ONE_PASS))
		return fail(-EINVAL, "one pass cannot verify first");
	if ((opts->flags & GMM_LOAD_DIRECT) && (opts->flags & cached))
		return fail(-EINVAL, "a buffered or mapped load cannot use direct I/O");
	if ((opts->flags & GMM_LOAD_MAP) && opts->place != GMM_HOST)
		return fail(-EINVAL, "only host storage can map a file");
	if (opts->dtypes && !opts->parts)
		return fail(-EINVAL, "there are dtypes for parts, but no parts");
	if (opts->nr_parts && !opts->parts)
		return fail(-EINVAL, "there are %zu parts, but they are NULL", opts->nr_parts);
	ret = checkpoint_check_readable(checkpoint, !(opts->flags & GMM_LOAD_NO_VERIFY));
	return ret ? fail_in(ret, "%s", checkpoint->path) : 0;
}

int load_check_complete(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts)
{
	int ret = opts->parts ? 0 : checkpoint_check_complete(checkpoint);

	return ret ? fail_in(ret, "%s", checkpoint->path) : 0;
}

size_t load_request_count(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts)
{
	return opts->parts ? opts->nr_parts : checkpoint->entries.count;
}

/* Reduces a rank above the limit by merging the leading dimensions. */
static int describe(const struct entry *entry, const struct gmm_part *part,
		    struct gmm_tensor *tensor)
{
	uint32_t merged = entry->ndim > GMM_MAX_DIMS ? entry->ndim - GMM_MAX_DIMS : 0;
	int64_t shape[GMM_MAX_DIMS] = { 1 };

	for (uint32_t i = 0; i < entry->ndim; i++) {
		uint64_t size = part && part->dim == i ? part->stop - part->start : entry->shape[i];

		if (i > merged)
			shape[i - merged] = size;
		else if (__builtin_mul_overflow(shape[0], size, &shape[0]))
			shape[0] = 0; /* only an empty tensor can have such sizes */
	}
	return gmm_tensor_init(tensor, 0, entry->dtype, entry->ndim - merged, shape);
}

static int check_slice(const struct entry *entry, const struct gmm_part *part)
{
	if (part->dim >= entry->ndim)
		return fail(-EINVAL, "it has no dimension %u to slice", part->dim);
	if (part->start < 0 || part->stop < part->start || part->stop > entry->shape[part->dim])
		return fail(-EINVAL,
			    "the slice %" PRId64 ":%" PRId64
			    " does not fit dimension %u, of size %" PRId64,
			    part->start, part->stop, part->dim, entry->shape[part->dim]);
	return 0;
}

static int fail_bits(void)
{
	return fail(-EINVAL, "the slice does not start and end on whole bytes");
}

static int slice_from_part(const struct entry *entry, const struct gmm_part *part,
			   struct byte_slice *slice)
{
	uint64_t step = gmm_dtype_bits(entry->dtype), size = entry->shape[part->dim];

	if (!entry->size || (uint64_t)(part->stop - part->start) == size)
		return 0;
	for (uint32_t i = part->dim + 1; i < entry->ndim; i++)
		step *= entry->shape[i];
	if (size * step % 8 || part->start * step % 8 || part->stop * step % 8)
		return fail_bits();
	*slice = (struct byte_slice){ size * step / 8, part->start * step / 8,
				      (part->stop - part->start) * step / 8 };
	return 0;
}

static int slice_view(struct gmm_tensor *view, const struct gmm_part *part)
{
	uint64_t bits = gmm_dtype_bits(view->dtype), extent;

	view->shape[part->dim] = part->stop - part->start;
	bits *= gmm_tensor_count(view) ? part->start * view->strides[part->dim] : 0;
	view->offset += bits / 8;
	return bits % 8 ? fail_bits() : tensor_extent(view, &extent);
}

static int apply_part(struct load_request *request, const struct gmm_part *part)
{
	const struct view *view = request->entry->view;
	int ret = part ? check_slice(request->entry, part) : 0;

	if (ret)
		return ret;
	request->source = view ? view->base : request->entry;
	request->slice = slice_whole(request->source);
	request->partial = view && !view->tied;
	if (request->partial) {
		request->tensor = view->tensor;
		return part ? slice_view(&request->tensor, part) : 0;
	}
	ret = part ? slice_from_part(request->source, part, &request->slice) : 0;
	return ret ? ret : describe(request->source, part, &request->tensor);
}

int load_request_init(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts,
		      size_t index, const char *name, struct load_request *request)
{
	const struct gmm_part *part = opts->parts ? &opts->parts[index] : NULL;
	int ret;

	if (part && !part->name)
		return fail(-EINVAL, "part %zu has no name", index);
	if (part && part->sliced > 1)
		return fail(-EINVAL, "part %zu: sliced is %u, and must be 0 or 1", index,
			    part->sliced);
	if (part)
		name = part->name;
	request->entry = name ? checkpoint_entry(checkpoint, name) : checkpoint->entries.at[index];
	if (!request->entry)
		return checkpoint_fail_missing(checkpoint, name);
	request->dtype = cast_exempt_dtype(checkpoint, request->entry, opts->dtype);
	ret = apply_part(request, part && part->sliced ? part : NULL);
	if (!ret && opts->dtypes && opts->dtypes[index]) {
		request->dtype = opts->dtypes[index];
		ret = dtype_check(request->dtype);
		if (!ret && request->dtype != request->source->dtype)
			ret = tensor_check_cast_dtypes(request->dtype, request->source->dtype);
	}
	return ret ? fail_in(ret, "tensor \"%s\"", request->entry->name) : 0;
}
