// SPDX-License-Identifier: GPL-2.0
/* The entry points for streams and host functions. */
#include "work.h"

static void stream_release(void *stream)
{
	capture_leave(stream);
	queue_destroy(stream);
}

static const struct handle_type stream_type = { .release = stream_release };

/* Returns the calling thread's number. Unlike a pthread_t, it is never reused. */
uint64_t thread_number(void)
{
	static uint64_t last = OWNER_LEGACY;
	static _Thread_local uint64_t own;

	if (!own)
		own = ++last;
	return own;
}

static CUresult default_stream(uint64_t owner, struct stream **out)
{
	CUcontext context = context_current();
	CUresult result = context_check(context);

	if (result)
		return result;
	for_each_stream(stream) {
		if (stream->context == context && stream->owner == owner)
			return PUT(out, stream);
	}
	return PUT(out, queue_create(context, owner, owner != OWNER_LEGACY));
}

void stream_free_defaults(CUcontext context)
{
	for (struct stream *stream = streams; stream;) {
		if (stream->context == context && !stream->destroyed) {
			stream_release(stream);
			stream = streams;
		} else {
			stream = stream->next;
		}
	}
}

CUresult stream_get(CUstream handle, struct stream **out)
{
	if (!handle)
		handle = null_is_per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
	if (handle == CU_STREAM_LEGACY)
		return default_stream(OWNER_LEGACY, out);
	if (handle == CU_STREAM_PER_THREAD)
		return default_stream(thread_number(), out);
	*out = handle_get(&stream_type, handle);
	return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

/* As stream_get(), for a call that adds to the stream or waits for it. */
CUresult stream_use(CUstream handle, struct stream **out)
{
	return stream_get(handle, out) ?: capture_check_use(*out);
}

/* Takes ownership of @op, even on failure. */
CUresult stream_submit(struct stream *stream, struct op *op)
{
	if (stream->capture)
		return capture_add(stream, op);
	queue_push(stream, op);
	return CUDA_SUCCESS;
}

static CUresult stream_create(CUstream *out, unsigned int flags)
{
	if (!out || (flags & ~CU_STREAM_NON_BLOCKING))
		return CUDA_ERROR_INVALID_VALUE;
	*out = handle_new(&stream_type, queue_create(context_current(), OWNER_CLIENT, !flags));
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, stream_create(phStream, Flags));
}

CUresult cuStreamDestroy(CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    handle_free(&stream_type, hStream) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE);
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long *streamId)
{
	struct stream *stream;

	return CALL(NEED_NO_FAULT, stream_get(hStream, &stream) ?: PUT(streamId, stream->number));
}

static unsigned int stream_flags(const struct stream *stream)
{
	return stream->owner == OWNER_CLIENT && !stream->blocking ? CU_STREAM_NON_BLOCKING :
								    CU_STREAM_DEFAULT;
}

CUresult cuStreamGetFlags(CUstream hStream, unsigned int *flags)
{
	struct stream *stream;

	return CALL(NEED_NO_FAULT,
		    stream_get(hStream, &stream) ?: PUT(flags, stream_flags(stream)));
}

static CUresult get_context(CUstream handle, CUcontext *out)
{
	struct stream *stream;

	return stream_get(handle, &stream) ?: PUT(out, stream->context);
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
	return CALL(NEED_NO_FAULT, get_context(hStream, pctx));
}

#if CUDA_VERSION >= 12050
CUresult cuStreamGetCtx_v2(CUstream hStream, CUcontext *pCtx, CUgreenCtx *pGreenCtx)
{
	return CALL(NEED_NO_FAULT, get_context(hStream, pCtx) ?: PUT(pGreenCtx, NULL));
}
#endif

static CUresult stream_await(CUstream handle, CUresult (*check_capture)(void),
			     CUresult (*await)(struct point))
{
	struct stream *stream;
	CUresult result = stream_use(handle, &stream);

	result = result ?: capture_check_stream(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	return result ?: check_capture() ?: await(queue_end(stream));
}

CUresult cuStreamQuery(CUstream hStream)
{
	return CALL(NEED_CONTEXT, stream_await(hStream, capture_check_unsafe, queue_poll));
}

CUresult cuStreamSynchronize(CUstream hStream)
{
	return CALL(NEED_CONTEXT, stream_await(hStream, capture_check_maybe_unsafe, queue_wait));
}

CUresult host_from_params(const CUDA_HOST_NODE_PARAMS *params, struct op **out)
{
	if (!params || !params->fn)
		return CUDA_ERROR_INVALID_VALUE;
	*out = op_new(&(struct op){ .kind = OP_HOST, .host = *params }, 0);
	return CUDA_SUCCESS;
}

static CUresult launch_host(CUstream handle, const CUDA_HOST_NODE_PARAMS *params)
{
	struct stream *stream;
	struct op *op;

	return stream_use(handle, &stream)	     ?:
		       host_from_params(params, &op) ?:
						       stream_submit(stream, op);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
	const CUDA_HOST_NODE_PARAMS params = { fn, userData };

	return CALL(NEED_CONTEXT, launch_host(hStream, &params));
}
