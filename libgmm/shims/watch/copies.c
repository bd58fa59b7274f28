// SPDX-License-Identifier: MIT
/* The copies. With unified addressing, what a call takes as device memory may be a pin too. */
#include "watch.h"

/* The pitch and the height are those of the whole allocation, and the copy is a box in it. */
static struct host_range box(CUmemorytype type, const void *host, CUdeviceptr device, size_t pitch,
			     size_t rows, const size_t corner[3], const size_t extent[3])
{
	const uint64_t base = type == CU_MEMORYTYPE_HOST ? (uintptr_t)host : device;

	if (type == CU_MEMORYTYPE_ARRAY || !extent[0] || !extent[1] || !extent[2])
		return (struct host_range){};
	return (struct host_range){ base + (corner[2] * rows + corner[1]) * pitch + corner[0],
				    ((extent[2] - 1) * rows + extent[1] - 1) * pitch + extent[0] };
}

#define BOX(p, side, rows, z, depth)                                                           \
	box((p)->side##MemoryType, (p)->side##Host, (p)->side##Device, (p)->side##Pitch, rows, \
	    (size_t[]){ (p)->side##XInBytes, (p)->side##Y, z },                                \
	    (size_t[]){ (p)->WidthInBytes, (p)->Height, depth })
#define BOX_2D(p, side) BOX(p, side, 0, 0, 1)
#define BOX_3D(p, side) BOX(p, side, (p)->side##Height, (p)->side##Z, (p)->Depth)

void copy_ranges(const CUDA_MEMCPY3D *copy, struct host_range ranges[2])
{
	ranges[0] = BOX_3D(copy, dst);
	ranges[1] = BOX_3D(copy, src);
}

static bool allow(const struct pin_use *use, struct host_range dst, struct host_range src)
{
	const bool allowed = pins_allow_use(use, dst.addr, dst.size);

	return pins_allow_use(use, src.addr, src.size) && allowed;
}

static bool allow_linear(const struct pin_use *use, uint64_t dst, uint64_t src, size_t size)
{
	return allow(use, (struct host_range){ dst, size }, (struct host_range){ src, size });
}

/* The checks for the rows below, which name their parameters alike. */
#define LINEAR allow_linear(&use, (uintptr_t)dst, (uintptr_t)src, size)
#define TO_ARRAY pins_allow_use(&use, (uintptr_t)src, size)
#define FROM_ARRAY pins_allow_use(&use, (uintptr_t)dst, size)
#define PLANE (!p || allow(&use, BOX_2D(p, dst), BOX_2D(p, src)))
#define VOLUME (!p || allow(&use, BOX_3D(p, dst), BOX_3D(p, src)))
#define BATCH allow_batch(&use, dst, src, sizes, count)
#define BATCH_3D allow_batch_3d(&use, list, count)

#if CUDA_VERSION >= 12080
static bool allow_batch(const struct pin_use *use, const CUdeviceptr *dst, const CUdeviceptr *src,
			const size_t *sizes, size_t count)
{
	bool allowed = true;

	for (size_t i = 0; dst && src && sizes && i < count; i++)
		allowed &= allow_linear(use, dst[i], src[i], sizes[i]);
	return allowed;
}

/* Beside an array the unit is its element, which has at least one byte. */
static struct host_range batch_box(const CUmemcpy3DOperand *operand, CUextent3D extent)
{
	if (operand->type != CU_MEMCPY_OPERAND_TYPE_POINTER)
		return (struct host_range){};
	return box(CU_MEMORYTYPE_UNIFIED, NULL, operand->op.ptr.ptr,
		   operand->op.ptr.rowLength ?: extent.width,
		   operand->op.ptr.layerHeight ?: extent.height, (size_t[3]){},
		   (size_t[]){ extent.width, extent.height, extent.depth });
}

static bool allow_batch_3d(const struct pin_use *use, const CUDA_MEMCPY3D_BATCH_OP *list,
			   size_t count)
{
	bool allowed = true;

	for (size_t i = 0; list && i < count; i++)
		allowed &= allow(use, batch_box(&list[i].dst, list[i].extent),
				 batch_box(&list[i].src, list[i].extent));
	return allowed;
}
#endif

/*
 * A row is X(Y, name, suffix, since, check, (arguments), parameters...). X is SYNC or ASYNC, which
 * adds the stream and passes the row on to Y with the suffix of its per-thread variant.
 */
/* clang-format off */
#define SYNC(Y, name, suffix, since, check, arguments, ...) \
	Y(name, suffix, _ptds, since, check, NULL, arguments, __VA_ARGS__)
#define ASYNC(Y, name, suffix, since, check, arguments, ...) \
	Y(name, suffix, _ptsz, since, check, &stream, (INTERCEPT_LIST arguments, stream), \
	  __VA_ARGS__, CUstream stream)
#define BOTH(Y, name, ...) SYNC(Y, name, __VA_ARGS__) ASYNC(Y, name##Async, __VA_ARGS__)

#if CUDA_VERSION >= 12080
#define BATCH_PARAMETERS CUdeviceptr *dst, CUdeviceptr *src, size_t *sizes, size_t count, \
	CUmemcpyAttributes *how, size_t *starts, size_t nr_starts
#define BATCH_COPIES(Y) \
	ASYNC(Y, MemcpyBatchAsync, , 12080, BATCH, \
	      (dst, src, sizes, count, how, starts, nr_starts, failed), \
	      BATCH_PARAMETERS, size_t *failed) \
	ASYNC(Y, MemcpyBatchAsync, _v2, 13000, BATCH, \
	      (dst, src, sizes, count, how, starts, nr_starts), BATCH_PARAMETERS) \
	ASYNC(Y, Memcpy3DBatchAsync, , 12080, BATCH_3D, (count, list, failed, flags), \
	      size_t count, CUDA_MEMCPY3D_BATCH_OP *list, size_t *failed, unsigned long long flags) \
	ASYNC(Y, Memcpy3DBatchAsync, _v2, 13000, BATCH_3D, (count, list, flags), \
	      size_t count, CUDA_MEMCPY3D_BATCH_OP *list, unsigned long long flags)
#else
#define BATCH_COPIES(Y)
#endif

#define COPIES(Y) \
	BOTH(Y, Memcpy, , 4000, LINEAR, (dst, src, size), \
	     CUdeviceptr dst, CUdeviceptr src, size_t size) \
	BOTH(Y, MemcpyHtoD, _v2, 3020, LINEAR, (dst, src, size), \
	     CUdeviceptr dst, const void *src, size_t size) \
	BOTH(Y, MemcpyDtoH, _v2, 3020, LINEAR, (dst, src, size), \
	     void *dst, CUdeviceptr src, size_t size) \
	BOTH(Y, MemcpyDtoD, _v2, 3020, LINEAR, (dst, src, size), \
	     CUdeviceptr dst, CUdeviceptr src, size_t size) \
	BOTH(Y, MemcpyHtoA, _v2, 3020, TO_ARRAY, (dst, offset, src, size), \
	     CUarray dst, size_t offset, const void *src, size_t size) \
	BOTH(Y, MemcpyAtoH, _v2, 3020, FROM_ARRAY, (dst, src, offset, size), \
	     void *dst, CUarray src, size_t offset, size_t size) \
	SYNC(Y, MemcpyDtoA, _v2, 3020, TO_ARRAY, (dst, offset, src, size), \
	     CUarray dst, size_t offset, CUdeviceptr src, size_t size) \
	SYNC(Y, MemcpyAtoD, _v2, 3020, FROM_ARRAY, (dst, src, offset, size), \
	     CUdeviceptr dst, CUarray src, size_t offset, size_t size) \
	BOTH(Y, MemcpyPeer, , 4000, LINEAR, (dst, to, src, from, size), \
	     CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t size) \
	BOTH(Y, Memcpy2D, _v2, 3020, PLANE, (p), const CUDA_MEMCPY2D *p) \
	SYNC(Y, Memcpy2DUnaligned, _v2, 3020, PLANE, (p), const CUDA_MEMCPY2D *p) \
	BOTH(Y, Memcpy3D, _v2, 3020, VOLUME, (p), const CUDA_MEMCPY3D *p) \
	BOTH(Y, Memcpy3DPeer, , 4000, VOLUME, (p), const CUDA_MEMCPY3D_PEER *p) \
	BATCH_COPIES(Y)

/* NOLINTBEGIN(bugprone-macro-parentheses): @arguments brings its own */
#define HANDLER(name, suffix, per_thread, since, check, on_stream, arguments, ...) \
	static CUresult on_##name##suffix(CUresult (*next)(__VA_ARGS__), __VA_ARGS__) \
	{ \
		if (unlikely(!pins_are_valid())) { \
			const struct pin_use use = { "cu" #name, on_stream }; \
 \
			if (!(check)) \
				return WATCH_REFUSED; \
		} \
		return next arguments; \
	} \
	INTERCEPT_DEFINE(name##suffix, since, on_##name##suffix, arguments, __VA_ARGS__) \
	INTERCEPT_DEFINE(name##suffix##per_thread, 0, on_##name##suffix, arguments, __VA_ARGS__)
/* NOLINTEND(bugprone-macro-parentheses) */

#define ROWS(name, suffix, per_thread, since, ...) \
	INTERCEPT_ROW(name##suffix, since, ) INTERCEPT_ROW(name##suffix##per_thread, 0, )

COPIES(HANDLER)

const struct intercepted copy_calls[] = { COPIES(ROWS) {} };
/* clang-format on */
