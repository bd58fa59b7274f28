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
	int ret = checkpoint ? context_check(gmm) : fail(-EINVAL, "the checkpoint is NULL");

	if (!ret)
		ret = opts_read(opts, theirs);
	if (!ret)
		ret = check_flags(opts->flags, verify | GMM_LOAD_BUFFERED | GMM_LOAD_CONVERT |
						       GMM_LOAD_SATURATE);
	if (!ret)
		ret = check_flags(opts->reserved, 0);
	if (!ret)
		ret = check_place(opts->place) ?: arena_check(opts->arena, gmm, opts->place);
	if (!ret && opts->dtype)
		ret = dtype_check(opts->dtype) ?: cast_check_offered(opts->dtype, GMM_F32);
	if (ret)
		return ret;
	if ((opts->flags & verify) == verify)
		return fail(-EINVAL, "verification is both asked for first and turned off");
	if (opts->nr_parts && !opts->parts)
		return fail(-EINVAL, "there are %zu parts, but they are NULL", opts->nr_parts);
	ret = checkpoint_check_readable(checkpoint, !(opts->flags & GMM_LOAD_NO_VERIFY));
	return ret ? fail_in(ret, "%s", checkpoint->path) : 0;
}

size_t wish_count(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts)
{
	return opts->parts ? opts->nr_parts : checkpoint->entries.count;
}

/* A rank above the limit comes down by merging the leading dimensions. */
static int describe(const struct entry *entry, const struct gmm_part *slice,
		    struct gmm_tensor *tensor)
{
	uint32_t merged = entry->ndim > GMM_MAX_DIMS ? entry->ndim - GMM_MAX_DIMS : 0;
	int64_t shape[GMM_MAX_DIMS] = { 1 };

	for (uint32_t i = 0; i < entry->ndim; i++) {
		uint64_t size =
			slice && slice->dim == i ? slice->stop - slice->start : entry->shape[i];

		if (i > merged)
			shape[i - merged] = size;
		else if (__builtin_mul_overflow(shape[0], size, &shape[0]))
			shape[0] = 0; /* only an empty tensor can have such sizes */
	}
	return gmm_tensor_init(tensor, 0, entry->dtype, entry->ndim - merged, shape);
}

static int check_slice(const struct entry *entry, const struct gmm_part *slice)
{
	if (slice->dim >= entry->ndim)
		return fail(-EINVAL, "it has no dimension %u to slice", slice->dim);
	if (slice->start < 0 || slice->stop < slice->start ||
	    slice->stop > entry->shape[slice->dim])
		return fail(-EINVAL,
			    "the slice %" PRId64 ":%" PRId64
			    " does not fit dimension %u, of size %" PRId64,
			    slice->start, slice->stop, slice->dim, entry->shape[slice->dim]);
	return 0;
}

static int fail_bits(void)
{
	return fail(-EINVAL, "the slice does not start and end on whole bytes");
}

static int cut_slice(const struct entry *entry, const struct gmm_part *slice, struct cut *cut)
{
	uint64_t step = gmm_dtype_bits(entry->dtype), size = entry->shape[slice->dim];

	if (!entry_bytes(entry) || (uint64_t)(slice->stop - slice->start) == size)
		return 0;
	for (uint32_t i = slice->dim + 1; i < entry->ndim; i++)
		step *= entry->shape[i];
	if (size * step % 8 || slice->start * step % 8 || slice->stop * step % 8)
		return fail_bits();
	*cut = (struct cut){ size * step / 8, slice->start * step / 8,
			     (slice->stop - slice->start) * step / 8 };
	return 0;
}

static int slice_view(struct gmm_tensor *view, const struct gmm_part *slice)
{
	uint64_t bits = gmm_dtype_bits(view->dtype), extent;

	view->shape[slice->dim] = slice->stop - slice->start;
	bits *= gmm_tensor_count(view) ? slice->start * view->strides[slice->dim] : 0;
	view->offset += bits / 8;
	return bits % 8 ? fail_bits() : tensor_extent(view, &extent);
}

static int shape_wish(struct wish *wish, const struct gmm_part *slice)
{
	const struct view *view = wish->entry->view;
	int ret = slice ? check_slice(wish->entry, slice) : 0;

	if (ret)
		return ret;
	wish->source = view ? view->base : wish->entry;
	wish->cut = cut_whole(wish->source);
	wish->partial = view && !view->tied;
	if (wish->partial) {
		wish->tensor = view->tensor;
		return slice ? slice_view(&wish->tensor, slice) : 0;
	}
	ret = slice ? cut_slice(wish->source, slice, &wish->cut) : 0;
	return ret ? ret : describe(wish->source, slice, &wish->tensor);
}

int wish_make(const struct gmm_checkpoint *checkpoint, const struct gmm_load_opts *opts,
	      size_t index, const char *name, struct wish *wish)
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
	wish->entry = name ? checkpoint_entry(checkpoint, name) : checkpoint->entries.at[index];
	if (!wish->entry)
		return fail(-ENOENT, "it has no tensor named \"%s\"", name);
	wish->dtype = dtype_loaded_as(checkpoint, wish->entry, opts->dtype);
	ret = shape_wish(wish, part && part->sliced ? part : NULL);
	return ret ? fail_in(ret, "tensor \"%s\"", wish->entry->name) : 0;
}

void tensor_retype(struct gmm_tensor *tensor, uint32_t dtype)
{
	tensor->offset = tensor->offset * gmm_dtype_bits(dtype) / gmm_dtype_bits(tensor->dtype);
	tensor->dtype = dtype;
}

/* The dtype that the values have to fit. */
static uint32_t dtype_to_check(const struct wish *wish, const struct gmm_load_opts *opts)
{
	bool forced = opts->dtype && (opts->flags & GMM_LOAD_CONVERT) &&
		      !cast_check_offered(opts->dtype, wish->source->dtype);

	return forced ? opts->dtype : wish->dtype;
}

int gmm_checkpoint_verify(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			  const struct gmm_load_opts *theirs)
{
	struct gmm_load_opts opts = {};
	struct target *targets;
	size_t count = 0;
	bool wrote;
	int ret = load_begin(gmm, checkpoint, theirs, &opts);

	if (ret)
		return ret;
	targets = new_array(wish_count(checkpoint, &opts), sizeof(*targets));
	if (!targets)
		return no_memory();
	for (size_t i = 0; i < wish_count(checkpoint, &opts) && !ret; i++) {
		struct wish wish;

		ret = wish_make(checkpoint, &opts, i, NULL, &wish);
		if (ret)
			error_prefix("%s", checkpoint->path);
		else if (opts.parts || !wish.entry->view)
			targets[count++] = (struct target){ wish.source, wish.cut,
							    .dtype = dtype_to_check(&wish, &opts) };
		else if (wish.entry->view->copy)
			targets[count++] = (struct target){ wish.entry->view->copy, wish.cut,
							    .dtype = wish.source->dtype };
	}
	if (!ret)
		ret = read_targets(gmm, targets, count, &opts, &wrote);
	free(targets);
	return ret;
}
