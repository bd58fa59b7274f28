// SPDX-License-Identifier: GPL-2.0
/*
 * A copy is checked when it is queued or made a graph node, and keeps only addresses.
 * Host memory, pinned or not, is read and written when the copy runs.
 */
#include <string.h>

#include "driver.h"

/* A host side comes in as pageable, and leaves as what it is. */
static CUresult side_check(struct side *side, size_t size, bool written)
{
	const struct registration *registration;

	if (side->place == PLACE_DEVICE)
		return memory_is_allocated(side->address, size) ? CUDA_SUCCESS :
								  CUDA_ERROR_INVALID_VALUE;
	if (!side->address || memory_is_device(side->address))
		return CUDA_ERROR_INVALID_VALUE;

	registration = registration_find(side->address, size);
	if (!registration)
		return CUDA_SUCCESS;
	if (!range_holds(&registration->range, side->address, size) ||
	    (written && registration->read_only))
		return CUDA_ERROR_INVALID_VALUE;
	side->place = PLACE_PINNED;
	return CUDA_SUCCESS;
}

static CUresult copy_new(struct side to, struct side from, size_t size, struct op **out)
{
	CUresult result = side_check(&to, size, true) ?: side_check(&from, size, false);

	if (result)
		return result;
	if (to.address - from.address < size || from.address - to.address < size)
		die("a copy of %zu bytes from %p to %p overlaps itself", size, (void *)from.address,
		    (void *)to.address);
	*out = op_new(&(struct op){ .kind = OP_COPY, .copy = { to, from, size } }, 0);
	return CUDA_SUCCESS;
}

/* False if the memory has gone, as it may have since a graph's node was made. */
static bool side_open(const struct side *side, size_t size, bool written, const struct pin **pin)
{
	struct side now = { side->address, PLACE_PAGEABLE };

	*pin = NULL;
	if (side->place == PLACE_DEVICE)
		return memory_open(side->address, size);
	if (side->place == PLACE_PAGEABLE)
		return true;
	if (side_check(&now, size, written) || now.place != PLACE_PINNED)
		return false;
	*pin = registration_find(side->address, size)->pin;
	return true;
}

CUresult copy_run(const struct copy *copy)
{
	const struct pin *to_pin, *from_pin;
	CUresult result = CUDA_SUCCESS;

	if (!side_open(&copy->to, copy->size, true, &to_pin) ||
	    !side_open(&copy->from, copy->size, false, &from_pin))
		result = CUDA_ERROR_ILLEGAL_ADDRESS;
	else if (to_pin || from_pin)
		pin_copy(to_pin, copy->to.address, from_pin, copy->from.address, copy->size);
	else
		memcpy((void *)copy->to.address, (void *)copy->from.address, copy->size);
	memory_close();
	return result;
}

static struct side on_device(CUdeviceptr address)
{
	return (struct side){ address, PLACE_DEVICE };
}

static struct side on_host(const void *address)
{
	return (struct side){ (uintptr_t)address, PLACE_PAGEABLE };
}

static CUresult copy_async(struct side to, struct side from, size_t size, CUstream stream)
{
	struct op *op;

	if (!size)
		return stream_get(stream) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
	return copy_new(to, from, size, &op) ?: stream_submit(stream, op);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
			   CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy_async(on_device(dstDevice), on_host(srcHost), ByteCount, hStream));
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy_async(on_host(dstHost), on_device(srcDevice), ByteCount, hStream));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
			   CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy_async(on_device(dstDevice), on_device(srcDevice), ByteCount, hStream));
}

/* The type picks the field. One that is not known gives a side that fails its check. */
static struct side side_by_type(CUmemorytype type, const void *host, CUdeviceptr device, size_t x)
{
	switch (type) {
	case CU_MEMORYTYPE_HOST:
		return (struct side){ (uintptr_t)host + x, PLACE_PAGEABLE };
	case CU_MEMORYTYPE_DEVICE:
		return on_device(device + x);
	case CU_MEMORYTYPE_UNIFIED:
		return (struct side){ device + x,
				      memory_is_device(device) ? PLACE_DEVICE : PLACE_PAGEABLE };
	default:
		return on_device(0);
	}
}

CUresult copy_from_params(const CUDA_MEMCPY3D *p, struct op **out)
{
	if (!p || !p->WidthInBytes || !p->Height || !p->Depth || p->srcLOD || p->dstLOD ||
	    p->reserved0 || p->reserved1)
		return CUDA_ERROR_INVALID_VALUE;
	if ((p->srcPitch && p->srcPitch < p->srcXInBytes + p->WidthInBytes) ||
	    (p->dstPitch && p->dstPitch < p->dstXInBytes + p->WidthInBytes))
		return CUDA_ERROR_INVALID_VALUE;
	if (p->Height > 1 || p->Depth > 1 || p->srcY || p->srcZ || p->dstY || p->dstZ)
		die("copies of more than one dimension are not modelled");
	return copy_new(side_by_type(p->dstMemoryType, p->dstHost, p->dstDevice, p->dstXInBytes),
			side_by_type(p->srcMemoryType, p->srcHost, p->srcDevice, p->srcXInBytes),
			p->WidthInBytes, out);
}
