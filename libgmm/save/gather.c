// SPDX-License-Identifier: MIT
#include <string.h>

#include "device/host/cast.h"
#include "save/gather.h"
#include "stream/stream.h"
#include "tensor/tensor.h"

static void set_strides(struct tensor_input *s, const struct gmm_tensor *tensor)
{
	for (uint32_t i = 0; i < tensor->ndim; i++) {
		uint64_t size = tensor->shape[i], stride = tensor->strides[i];

		if (size == 1)
			continue;
		if (s->ndim && s->strides[s->ndim - 1] == size * stride)
			s->shape[s->ndim - 1] *= size;
		else
			s->shape[s->ndim++] = size;
		s->strides[s->ndim - 1] = stride;
	}
	if (s->ndim == 1 && s->strides[0] == 1)
		s->ndim = 0;
}

int gather_hold(struct job *job, const struct gmm_tensor *tensor, struct tensor_input *input,
		uint64_t *bytes)
{
	uint64_t extent;
	struct resolved_operand spot;
	int ret = tensor_extent(tensor, &extent);

	if (!ret)
		ret = tensor_shape_bytes(tensor->dtype, tensor->ndim, tensor->shape, bytes);
	if (!ret)
		ret = job_hold(job, tensor->id, tensor->offset, extent, &spot);
	if (!ret)
		ret = stream_wait_contents(job->gmm, spot.storage);
	if (!ret)
		ret = job_add_read(job, spot.storage, (uintptr_t)spot.addr, extent, false) ?:
			      job_check_reads(job);
	if (ret)
		return ret;

	*input = (struct tensor_input){ spot.addr, extent,
					storage_memory(spot.storage) == MEMORY_DEVICE,
					tensor->dtype };
	if (*bytes)
		set_strides(input, tensor);
	if (input->ndim && (uintptr_t)spot.addr % (gmm_dtype_bits(tensor->dtype) / 8))
		return fail(-EINVAL, "%s is not dense, so it must be aligned to its elements",
			    layout_of(tensor));
	return 0;
}

int gather_check_streams(struct job *job)
{
	int ret = stream_pending_error(job->gmm);

	return ret ? fail_in(ret, "a stream has failed, so the tensors may be incomplete") : 0;
}

int gather_check_intact(struct job *job)
{
	int ret = job_verify(job);

	return ret < 0 ? ret : 0;
}

/* Each cast copies the largest box of elements that starts where the previous one ended. */
size_t gather_casts(const struct tensor_input *s, uint64_t from, uint64_t size, char *dst,
		    struct cast casts[GATHER_CASTS])
{
	const uint64_t width = gmm_dtype_bits(s->dtype) / 8;
	const unsigned int last = s->ndim - 1;
	uint64_t inner[GMM_MAX_DIMS], at = from / width, left = size / width;
	struct cast *c = casts;

	inner[last] = 1;
	for (unsigned int d = last; d; d--)
		inner[d - 1] = inner[d] * s->shape[d];

	for (; left; at += c->count, left -= c->count, dst += c->count * width, c++) {
		unsigned int top = 0;
		uint64_t steps;

		while (top < last && (at % inner[top] || inner[top] > left))
			top++;
		steps = min_u64(left / inner[top], s->shape[top] - at / inner[top] % s->shape[top]);
		*c = (struct cast){ dst, s->addr, steps * inner[top], s->dtype, s->dtype };

		for (unsigned int d = 0; d <= last; d++) {
			c->src += at / inner[d] % s->shape[d] * s->strides[d] * width;
			if (d < top || (d == top && steps == 1 && d < last))
				continue;
			c->shape[c->ndim] = d == top ? steps : s->shape[d];
			c->dst_strides[c->ndim] = inner[d];
			c->src_strides[c->ndim++] = s->strides[d];
		}
	}
	return c - casts;
}

void gather_read(const struct tensor_input *input, uint64_t from, uint64_t size, char *dst)
{
	struct cast casts[GATHER_CASTS];
	struct command command = { COMMAND_CAST, .cast = { casts, .on_cpu = true } };

	if (!input->ndim) {
		memcpy(dst, input->addr + from, size);
		return;
	}
	command.cast.nr = gather_casts(input, from, size, dst, casts);
	for (size_t i = 0; i < command.cast.nr; i++)
		command.count += casts[i].count;
	host_cast(host_best_isa(), &command, 0, host_cast_cost(&command));
}
