// SPDX-License-Identifier: MIT
/* The rules of a cast, and the calls that queue one into the caller's tensors. */
#include "core/opts.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

int cast_read_opts(const struct gmm_cast_opts *theirs, uint32_t *flags)
{
	struct gmm_cast_opts opts = {};
	int ret = opts_read(&opts, theirs);

	if (!ret)
		ret = check_flags(opts.flags, GMM_CAST_SATURATE);
	if (!ret)
		ret = check_flags(opts.reserved, 0);
	*flags = opts.flags;
	return ret;
}

static bool is_target(uint32_t dtype)
{
	return dtype == GMM_F64 || dtype == GMM_F32 || dtype == GMM_F16 || dtype == GMM_BF16 ||
	       dtype == GMM_F8_E4M3 || dtype == GMM_F8_E5M2;
}

int cast_check_offered(uint32_t to, uint32_t from)
{
	if (to == from ? gmm_dtype_bits(to) % 8 == 0 :
			 is_target(to) && (is_target(from) || dtype_kind(from) <= KIND_SIGNED))
		return 0;
	return fail(
		-EOPNOTSUPP,
		"%s to %s is not offered; casts go to F64, F32, F16, BF16, F8_E4M3 and F8_E5M2, "
		"from those, the integers and BOOL",
		gmm_dtype_name(from), gmm_dtype_name(to));
}

int cast_check_pair(const struct gmm_tensor *dst, const struct gmm_tensor *src)
{
	uint64_t extent;
	int ret = tensor_extent(dst, &extent);

	if (ret)
		return fail_in(ret, "the destination");
	ret = tensor_extent(src, &extent);
	if (ret)
		return fail_in(ret, "the source");
	if (!same_shape(dst, src))
		return fail(-EINVAL, "the source is %s and the destination %s", layout_of(src),
			    layout_of(dst));
	if (overlaps_itself(dst))
		return fail(-EINVAL, "elements of the destination, %s, may share an address",
			    layout_of(dst));
	return cast_check_offered(dst->dtype, src->dtype);
}

int gmm_cast(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src,
	     const struct gmm_cast_opts *opts)
{
	struct gmm_tensor pair[2];
	uint32_t flags;
	int err = cast_read_opts(opts, &flags);

	if (!err)
		err = pair_up(pair, dst, src);
	return op_queue(stream, &(struct op_request){ OP_CAST, pair, 2, &flags }, err);
}

static int pair_lists(const struct gmm_list *dst, const struct gmm_list *src,
		      struct gmm_tensor **pairs, size_t *count)
{
	int ret = list_check(dst, false);

	if (!ret)
		ret = list_check(src, false);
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
		ret = dst->tensors[i].id ? cast_check_pair(&dst->tensors[i], &src->tensors[i]) :
					   fail(-EINVAL, "its destination is absent");
		if (ret) {
			list_blame(src, i);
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
	int ret = cast_read_opts(opts, &flags);

	if (!ret)
		ret = pair_lists(dst, src, &pairs, &count);
	ret = op_queue(stream, &(struct op_request){ OP_CAST, pairs, count, &flags }, ret);
	free(pairs);
	return ret;
}
