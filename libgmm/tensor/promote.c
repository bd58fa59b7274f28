// SPDX-License-Identifier: MIT
/* Type promotion, for gmm_promote() and gmm_autocast_dtype(). Both follow PyTorch's rules. */
#include "storage/storage.h"
#include "tensor/tensor.h"

static bool is_wide_unsigned(uint32_t dtype)
{
	return dtype_kind(dtype) == KIND_UNSIGNED && dtype != GMM_U8;
}

static bool is_narrow_float(uint32_t dtype)
{
	return dtype_kind(dtype) == KIND_FLOAT && gmm_dtype_bits(dtype) < 16;
}

/*
 * Returns the common dtype, or 0 if there is none. @a and @b differ, and @a's kind is not higher.
 */
static uint32_t promote_ordered(uint32_t a, uint32_t b)
{
	if (is_narrow_float(a) || is_narrow_float(b))
		return 0;
	if (is_wide_unsigned(a) || is_wide_unsigned(b))
		return dtype_kind(b) == KIND_FLOAT ? b : 0;
	/* That would be a complex type of 128 bits, which safetensors lacks. */
	if (a == GMM_F64 && b == GMM_C64)
		return 0;
	if (a == GMM_U8 && b == GMM_I8)
		return GMM_I16;
	if (dtype_kind(a) != dtype_kind(b))
		return b;
	if (gmm_dtype_bits(a) == gmm_dtype_bits(b))
		return GMM_F32;
	return gmm_dtype_bits(a) > gmm_dtype_bits(b) ? a : b;
}

static int promote(uint32_t *common, uint32_t next)
{
	uint32_t both = next;
	int ret = dtype_check(next);

	if (ret)
		return ret;
	if (*common && *common != next)
		both = dtype_kind(*common) <= dtype_kind(next) ? promote_ordered(*common, next) :
								 promote_ordered(next, *common);
	if (!both)
		return fail(-EOPNOTSUPP, "%s and %s have no common dtype; cast one of them first",
			    gmm_dtype_name(*common), gmm_dtype_name(next));
	*common = both;
	return 0;
}

int gmm_promote(const struct gmm_list *list, uint32_t *dtype)
{
	int ret = dtype ? tensor_list_check(list, false) : fail_null();
	uint32_t common = 0;

	for (size_t i = 0; !ret && i < list->count; i++) {
		ret = list->tensors[i].id ? promote(&common, list->tensors[i].dtype) : 0;
		if (ret)
			tensor_list_prefix_error(list, i);
	}
	if (!ret)
		*dtype = common;
	return ret;
}

static int widen(struct gmm *gmm, const struct gmm_tensor *tensor, uint32_t place, uint32_t *common)
{
	enum gmm_place actual;
	int ret = dtype_check(tensor->dtype) ?: id_place(gmm, tensor->id, &actual);

	if (ret)
		return ret;
	if (actual == place && dtype_is_eligible(tensor->dtype) &&
	    !is_narrow_float(tensor->dtype) && tensor->dtype != *common)
		*common = GMM_F32;
	return 0;
}

int gmm_autocast_dtype(struct gmm *gmm, const struct gmm_list *list, uint32_t place, uint32_t low,
		       uint32_t *dtype)
{
	int ret = dtype ? context_check(gmm) : fail_null();

	if (!ret)
		ret = tensor_list_check(list, false) ?: check_place(place);
	if (!ret && low != GMM_F16 && low != GMM_BF16)
		ret = fail(-EINVAL, "autocast's low dtype is GMM_F16 or GMM_BF16, not %u", low);

	for (size_t i = 0; !ret && i < list->count; i++) {
		ret = list->tensors[i].id ? widen(gmm, &list->tensors[i], place, &low) : 0;
		if (ret)
			tensor_list_prefix_error(list, i);
	}
	if (!ret)
		*dtype = low;
	return ret;
}
