// SPDX-License-Identifier: GPL-2.0
/* The entry points for copies and memsets, and how much each has done when it returns. */
#include <stdlib.h>

#include "memory.h"
#include "work.h"

static struct side on_device(CUdeviceptr address)
{
	return (struct side){ address, PLACE_DEVICE, CU_MEMORYTYPE_DEVICE };
}

static struct side on_host(const void *address)
{
	return (struct side){ (uintptr_t)address, PLACE_PAGEABLE, CU_MEMORYTYPE_HOST };
}

static struct side anywhere(CUdeviceptr address)
{
	bool is_device = memory_is_device(address) || (address & ALIAS);

	return (struct side){ address, is_device ? PLACE_DEVICE : PLACE_PAGEABLE,
			      CU_MEMORYTYPE_UNIFIED };
}

/* The source is free again on return, but the bytes have yet to reach the device. */
static CUresult submit_staged(CUstream handle, struct stream *stream, struct op *op)
{
	CUresult result = queue_wait(queue_push_wait(stream, (struct point){}));

	/* Waiting dropped the lock. */
	result = result ?: stream_use(handle, &stream);
	if (result) {
		free(op);
		return result;
	}
	return stream_submit(stream, copy_stage(op));
}

static CUresult submit_blocking(CUstream handle, struct stream *stream, struct op *op)
{
	enum place to = op->copy.to.place, from = op->copy.from.place;

	if (to == PLACE_DEVICE && from == PLACE_DEVICE)
		return stream_submit(stream, op);
	if (to == PLACE_DEVICE && from == PLACE_PAGEABLE)
		return submit_staged(handle, stream, op);
	return queue_wait(queue_push(stream, op));
}

static CUresult copy(struct side to, struct side from, size_t size, CUstream handle, bool async)
{
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);
	struct op *op;

	if (!result && !async)
		result = capture_bars_stream(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) ?:
				 capture_bars_doubtful();
	if (result || !size)
		return result;
	result = copy_new(to, from, size, stream->context, &op);
	if (result)
		return result;
	if (config.pageable_waits && !stream->capture &&
	    (op->copy.to.place == PLACE_PAGEABLE || op->copy.from.place == PLACE_PAGEABLE))
		async = false;
	return async ? stream_submit(stream, op) : submit_blocking(handle, stream, op);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
			   CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy(on_device(dstDevice), on_host(srcHost), ByteCount, hStream, true));
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy(on_host(dstHost), on_device(srcDevice), ByteCount, hStream, true));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
			   CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy(on_device(dstDevice), on_device(srcDevice), ByteCount, hStream, true));
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
	return CALL(NEED_CONTEXT, copy(anywhere(dst), anywhere(src), ByteCount, hStream, true));
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount)
{
	return CALL(NEED_CONTEXT,
		    copy(on_device(dstDevice), on_host(srcHost), ByteCount, NULL, false));
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount)
{
	return CALL(NEED_CONTEXT,
		    copy(on_host(dstHost), on_device(srcDevice), ByteCount, NULL, false));
}

CUresult cuMemcpyDtoD(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount)
{
	return CALL(NEED_CONTEXT,
		    copy(on_device(dstDevice), on_device(srcDevice), ByteCount, NULL, false));
}

static CUresult fill(uintptr_t to, uint32_t value, size_t width, size_t count, CUstream handle)
{
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);
	struct op *op;

	if (result || !count)
		return result;
	return fill_new(to, value, width, count, stream->context, &op) ?: stream_submit(stream, op);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
	return CALL(NEED_CONTEXT, fill(dstDevice, uc, sizeof(uc), N, hStream));
}

CUresult cuMemsetD16Async(CUdeviceptr dstDevice, unsigned short us, size_t N, CUstream hStream)
{
	return CALL(NEED_CONTEXT, fill(dstDevice, us, sizeof(us), N, hStream));
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned int ui, size_t N, CUstream hStream)
{
	return CALL(NEED_CONTEXT, fill(dstDevice, ui, sizeof(ui), N, hStream));
}

/* Despite its name, this does not wait either. */
CUresult cuMemsetD8(CUdeviceptr dstDevice, unsigned char uc, size_t N)
{
	return CALL(NEED_CONTEXT, fill(dstDevice, uc, sizeof(uc), N, NULL));
}

/* The type picks the field. One that is not known gives a side that fails its check. */
static struct side side_by_type(CUmemorytype type, const void *host, CUdeviceptr device, size_t x)
{
	switch (type) {
	case CU_MEMORYTYPE_HOST:
		return (struct side){ (uintptr_t)host + x, PLACE_PAGEABLE, type };
	case CU_MEMORYTYPE_DEVICE:
		return on_device(device + x);
	case CU_MEMORYTYPE_UNIFIED:
		return anywhere(device + x);
	default:
		return on_device(0);
	}
}

CUresult copy_from_params(const CUDA_MEMCPY3D *p, CUcontext context, struct op **out)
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
			p->WidthInBytes, context, out);
}

CUresult fill_from_params(const CUDA_MEMSET_NODE_PARAMS *p, CUcontext context, struct op **out)
{
	if (!p || !p->width || !p->height ||
	    (p->elementSize != 1 && p->elementSize != 2 && p->elementSize != 4))
		return CUDA_ERROR_INVALID_VALUE;
	if (p->height > 1)
		die("memsets of more than one dimension are not modelled");
	return fill_new(p->dst, p->value, p->elementSize, p->width, context, out);
}
