// SPDX-License-Identifier: MIT
/* Reads part of one tensor into ordinary memory in another dtype, on the calling thread. */
#include "checkpoint/checkpoint.h"
#include "core/opts.h"
#include "device/element.h"
#include "load/checked_cast.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

static int read_cast(const struct entry *entry, uint64_t first, char *buf, size_t count,
		     uint32_t dtype, uint32_t flags)
{
	const size_t width = element_width(entry->dtype), total = entry->size / width;
	/* Each read of a view can span all of its base. */
	const size_t step = entry->view && !entry->view->tied ? count : CHUNK_SIZE / width;
	char *input;
	int ret = 0;

	if (first > total || count > total - first)
		return fail(-EINVAL, "the elements overrun tensor \"%s\"", entry->name);
	if ((uintptr_t)buf % element_width(dtype))
		return fail(-EINVAL, "the buffer is not aligned to its elements");
	if (!count)
		return 0;
	input = malloc(min_u64(step, count) * width);
	if (!input)
		return no_memory();
	for (size_t at = 0; at < count && !ret; at += step) {
		size_t part = min_u64(step, count - at);

		ret = checkpoint_read(entry, (first + at) * width, input, part * width,
				      !(flags & GMM_LOAD_NO_VERIFY));
		if (!ret)
			ret = checked_cast(buf + at * element_width(dtype), dtype, input, entry,
					   part, flags & GMM_LOAD_SATURATE);
	}
	free(input);
	return ret;
}

int gmm_checkpoint_read_cast(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t first,
			     void *buf, size_t count, uint32_t dtype, uint32_t flags)
{
	const struct entry *entry;
	int ret;

	if (count && !buf)
		return fail_null();
	ret = checkpoint_entry_at(checkpoint, index, &entry);
	if (ret)
		return ret;
	ret = check_flags(flags, GMM_LOAD_NO_VERIFY | GMM_LOAD_SATURATE);
	if (!ret)
		ret = dtype_check(dtype) ?: tensor_check_cast_dtypes(dtype, entry->dtype);
	if (!ret)
		ret = checkpoint_check_header(checkpoint, !(flags & GMM_LOAD_NO_VERIFY));
	if (!ret)
		ret = shard_check_version(entry->shard);
	if (!ret)
		ret = read_cast(entry, first, buf, count, dtype, flags);
	return ret ? fail_in(ret, "%s", entry->shard->source->name) : 0;
}
