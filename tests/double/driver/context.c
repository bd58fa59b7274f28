// SPDX-License-Identifier: GPL-2.0
/*
 * Each device's primary context, and each thread's context stack. A reset destroys a context but
 * keeps its reference count, and the next retain recreates it with a new id.
 */
#include <string.h>

#include "memory.h"
#include "work.h"

#define MAX_DEPTH 64

static struct primary {
	CUcontext context;
	unsigned int refs;
} primaries[MAX_DEVICES];

static CUcontext contexts;
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local unsigned int depth;

CUcontext context_current(void)
{
	return depth ? stack[depth - 1] : NULL;
}

static bool context_exists(CUcontext context)
{
	for (CUcontext at = contexts; at; at = at->next)
		if (at == context)
			return true;
	return false;
}

CUresult context_check(CUcontext context)
{
	if (!context || !context_exists(context))
		return CUDA_ERROR_INVALID_CONTEXT;
	return context->id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult retain(CUcontext *out, CUdevice device)
{
	struct primary *primary = &primaries[device];
	static uint64_t last_id;

	if (!out)
		return CUDA_ERROR_INVALID_VALUE;
	if (!primary->context || (!primary->context->id && config.reset_moves_context)) {
		primary->context = xcalloc(sizeof(*primary->context));
		*primary->context = (struct CUctx_st){ contexts, device };
		contexts = primary->context;
	}
	if (!primary->context->id)
		primary->context->id = ++last_id;
	primary->refs++;
	counters.context_refs++;
	*out = primary->context;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
	return CALL(NEED_NO_FAULT, device_check(dev) ?: retain(pctx, dev));
}

/* Caller has drained the context's work. */
static void destroy(CUcontext context)
{
	handle_free_all(context);
	stream_free_defaults(context);
	allocation_free_all(context);
	registration_free_all(context);
	context->id = 0;
	memset(context->peers, 0, sizeof(context->peers));
}

static uint64_t live_objects(void)
{
	return counters.objects + counters.allocations + counters.registrations +
	       counters.host_allocations + counters.mappings + counters.reservations +
	       counters.handles;
}

static CUresult release(struct primary *primary)
{
	uint64_t before;

	/* Draining drops the lock, so the count is read again. */
	if (primary->refs == 1)
		queue_drain(primary->context);
	if (!primary->refs)
		return CUDA_ERROR_INVALID_CONTEXT;
	counters.context_refs--;
	if (--primary->refs)
		return CUDA_SUCCESS;

	before = live_objects();
	destroy(primary->context);
	/*
	 * Virtual memory belongs to no context, so it leaks only when the last context is released.
	 */
	if (!counters.context_refs) {
		mapping_free_all();
		reservation_free_all();
	}
	counters.leaked += before - live_objects();
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: release(&primaries[dev]));
}

static CUresult reset(CUcontext context)
{
	if (context) {
		queue_drain(context);
		destroy(context);
	}
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: reset(primaries[dev].context));
}

static CUresult get_state(CUcontext context, unsigned int *flags, int *active)
{
	if (!flags || !active)
		return CUDA_ERROR_INVALID_VALUE;
	*flags = 0;
	*active = context && context->id;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int *flags, int *active)
{
	return CALL(NEED_INIT,
		    device_check(dev) ?: get_state(primaries[dev].context, flags, active));
}

static CUresult push(CUcontext context)
{
	if (!context_exists(context))
		return CUDA_ERROR_INVALID_CONTEXT;
	if (depth == MAX_DEPTH)
		die("cuCtxPushCurrent: this thread has %d contexts pushed; pop them", MAX_DEPTH);
	stack[depth++] = context;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
	return CALL(NEED_INIT, push(ctx));
}

static CUresult pop(CUcontext *out)
{
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	depth--;
	if (out)
		*out = stack[depth];
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
	return CALL(NEED_INIT, pop(pctx));
}

static CUresult set_current(CUcontext context)
{
	if (context && !context_exists(context))
		return CUDA_ERROR_INVALID_CONTEXT;
	if (depth)
		depth--;
	return context ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
	return CALL(NEED_INIT, set_current(ctx));
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
	return CALL(NEED_INIT, PUT(pctx, context_current()));
}

static CUresult get_id(CUcontext context, unsigned long long *out)
{
	return context_check(context) ?: PUT(out, context->id);
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId)
{
	return CALL(NEED_INIT, get_id(ctx ?: context_current(), ctxId));
}

static CUresult get_device(CUcontext context, CUdevice *out)
{
	return context_check(context) ?: PUT(out, context->device);
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	return CALL(NEED_INIT, get_device(context_current(), device));
}

static CUresult synchronize(CUcontext context)
{
	CUresult result = context_check(context) ?: capture_check_context(context);

	return result ?: capture_check_maybe_unsafe() ?: queue_drain(context);
}

CUresult cuCtxSynchronize(void)
{
	return CALL(NEED_NO_FAULT, synchronize(context_current()));
}

#if CUDA_VERSION >= 13000
CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext ctx)
{
	return CALL(NEED_INIT, get_device(ctx ?: context_current(), device));
}

CUresult cuCtxSynchronize_v2(CUcontext ctx)
{
	return CALL(NEED_NO_FAULT, synchronize(ctx ?: context_current()));
}
#endif
