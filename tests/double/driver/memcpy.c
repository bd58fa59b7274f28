// SPDX-License-Identifier: GPL-2.0
/* The entry points for copies and memsets, and which of them block. */
#include <stdlib.h>

#include "memory.h"
#include "work.h"

static struct operand on_device(CUdeviceptr address)
{
	return (struct operand){ address, PLACE_DEVICE, CU_MEMORYTYPE_DEVICE,
				 .layout.base = address };
}

static struct operand on_host(const void *address)
{
	return (struct operand){ (uintptr_t)address, PLACE_PAGEABLE, CU_MEMORYTYPE_HOST,
				 .layout.base = (uintptr_t)address };
}

static struct operand anywhere(CUdeviceptr address)
{
	bool is_device = memory_is_device(address) || (address & ALIAS);

	return (struct operand){ address, is_device ? PLACE_DEVICE : PLACE_PAGEABLE,
				 CU_MEMORYTYPE_UNIFIED, .layout.base = address };
}

/* On return the source may be reused, but the bytes have not reached the device yet. */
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

static CUresult copy(struct operand to, struct operand from, size_t size, CUstream handle,
		     bool async)
{
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);
	struct op *op;

	if (!result && !async)
		result = capture_check_stream(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) ?:
				 capture_check_maybe_unsafe();
	if (result || !size)
		return result;
	result = copy_new(to, from, (struct shape){ size, 1, 1 }, stream->context, &op);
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

CUresult copy_on_device(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	return copy(on_device(to), on_device(from), size, stream, true);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
			   CUstream hStream)
{
	return CALL(NEED_CONTEXT, copy_on_device(dstDevice, srcDevice, ByteCount, hStream));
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

static CUresult fill(uintptr_t to, uint32_t value, unsigned int width, size_t count,
		     CUstream handle)
{
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);
	const CUDA_MEMSET_NODE_PARAMS params = { to, 0, value, width, count, 1 };
	struct op *op;

	if (result || !count)
		return result;
	return fill_from_params(&params, stream->context, &op) ?: stream_submit(stream, op);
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

/* @type selects the address field. An unknown type yields an operand that fails validation. */
static struct operand operand_by_type(CUmemorytype type, const void *host, struct layout layout)
{
	size_t offset = (layout.z * layout.rows + layout.y) * layout.pitch + layout.x;
	struct operand operand = on_device(0);

	if (type == CU_MEMORYTYPE_HOST) {
		layout.base = (uintptr_t)host;
		operand = on_host((void *)(layout.base + offset));
	} else if (type == CU_MEMORYTYPE_DEVICE) {
		operand = on_device(layout.base + offset);
	} else if (type == CU_MEMORYTYPE_UNIFIED) {
		operand = anywhere(layout.base + offset);
	}
	operand.layout = layout;
	return operand;
}

static bool layout_fits(struct layout layout, struct shape shape)
{
	bool slices = shape.depth > 1 || layout.z;
	size_t bytes;

	if ((layout.pitch || slices || shape.height > 1 || layout.y) &&
	    layout.pitch < layout.x + shape.width)
		return false;
	if (slices && layout.rows < layout.y + shape.height)
		return false;
	return !__builtin_mul_overflow(layout.pitch, slices ? layout.rows : shape.height, &bytes) &&
	       !__builtin_mul_overflow(bytes, layout.z + shape.depth, &bytes);
}

CUresult copy_from_params(const CUDA_MEMCPY3D *p, CUcontext context, struct op **out)
{
	struct layout to, from;
	struct shape shape;

	if (!p || !p->WidthInBytes || !p->Height || !p->Depth || p->srcLOD || p->dstLOD ||
	    p->reserved0 || p->reserved1)
		return CUDA_ERROR_INVALID_VALUE;
	shape = (struct shape){ p->WidthInBytes, p->Height, p->Depth };
	to = (struct layout){ p->dstDevice, p->dstXInBytes, p->dstY,
			      p->dstZ,	    p->dstPitch,    p->dstHeight };
	from = (struct layout){ p->srcDevice, p->srcXInBytes, p->srcY,
				p->srcZ,      p->srcPitch,    p->srcHeight };
	if (!layout_fits(to, shape) || !layout_fits(from, shape))
		return CUDA_ERROR_INVALID_VALUE;
	return copy_new(operand_by_type(p->dstMemoryType, p->dstHost, to),
			operand_by_type(p->srcMemoryType, p->srcHost, from), shape, context, out);
}

static CUresult copy_3d(const CUDA_MEMCPY3D *params, CUstream handle)
{
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);
	struct op *op;

	return result						      ?:
		       copy_from_params(params, stream->context, &op) ?:
									stream_submit(stream, op);
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D *pCopy, CUstream hStream)
{
	return CALL(NEED_CONTEXT, copy_3d(pCopy, hStream));
}
