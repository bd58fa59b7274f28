// SPDX-License-Identifier: MIT
/* Which casts are supported, and gmm_cast() and gmm_cast_list(), which queue them. */
#include "core/opts.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

int tensor_read_cast_opts(const struct gmm_cast_opts *theirs, uint32_t *flags)
{
	struct gmm_cast_opts opts = {};
	int ret = opts_read(&opts, theirs);

	if (!ret)
		ret = check_flags(opts.flags, GMM_CAST_SATURATE) ?: check_flags(opts.reserved, 0);
	*flags = opts.flags;
	return ret;
}

int tensor_check_cast_dtypes(uint32_t to, uint32_t from)
{
	if (to == from ? gmm_dtype_bits(to) % 8 == 0 :
			 dtype_is_cast_target(to) &&
				 (dtype_is_cast_target(from) || dtype_kind(from) <= KIND_SIGNED))
		return 0;
	return fail(
		-EOPNOTSUPP,
		"%s to %s is not offered; casts go to F64, F32, F16, BF16, F8_E4M3 and F8_E5M2, "
		"from those, the integers and BOOL",
		gmm_dtype_name(from), gmm_dtype_name(to));
}

int tensor_check_cast(const struct gmm_tensor *dst, const struct gmm_tensor *src)
{
	uint64_t extent;
	int ret = tensor_extent(dst, &extent);

	if (ret)
		return fail_in(ret, "the destination");
	ret = tensor_extent(src, &extent);
	if (ret)
		return fail_in(ret, "the source");
	if (!tensor_same_shape(dst, src))
		return fail(-EINVAL, "the source is %s and the destination %s", layout_of(src),
			    layout_of(dst));
	if (tensor_overlaps_itself(dst))
		return fail(-EINVAL, "elements of the destination, %s, may share an address",
			    layout_of(dst));
	return tensor_check_cast_dtypes(dst->dtype, src->dtype);
}

int gmm_cast(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src,
	     const struct gmm_cast_opts *opts)
{
	uint32_t flags;
	int err = tensor_read_cast_opts(opts, &flags);

	return tensor_op_queue_pair(stream, OP_CAST, dst, src, &flags, err);
}

static int pair_lists(const struct gmm_list *dst, const struct gmm_list *src,
		      struct gmm_tensor **pairs, size_t *count)
{
	int ret = tensor_list_check(dst, false) ?: tensor_list_check(src, false);

	if (ret)
		return ret;
	if (dst->count != src->count)
		return fail(-EINVAL, "there are %zu sources and %zu destinations", src->count,
			    dst->count);
	*pairs = new_array(src->count, 2 * sizeof(**pairs));
	if (!*pairs)
		return no_memory();

	for (size_t i = 0; i < src->count; i++) {
		if (!src->tensors[i].id)
			continue;
		ret = dst->tensors[i].id ? tensor_check_cast(&dst->tensors[i], &src->tensors[i]) :
					   fail(-EINVAL, "its destination is absent");
		if (ret) {
			tensor_list_prefix_error(src, i);
			return ret;
		}
		(*pairs)[(*count)++] = dst->tensors[i];
		(*pairs)[(*count)++] = src->tensors[i];
	}
	return 0;
}

int gmm_cast_list(struct gmm_stream *stream, const struct gmm_list *dst, const struct gmm_list *src,
		  const struct gmm_cast_opts *opts)
{
	struct gmm_tensor *pairs = NULL;
	size_t count = 0;
	uint32_t flags;
	int ret = tensor_read_cast_opts(opts, &flags) ?: pair_lists(dst, src, &pairs, &count);

	ret = tensor_op_queue(stream, &(struct op_request){ OP_CAST, pairs, count, &flags }, ret);
	free(pairs);
	return ret;
}
