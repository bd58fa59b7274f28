// SPDX-License-Identifier: GPL-2.0
/* The entry points for streams, events and host functions. An event is a point. */
#include <stdlib.h>

#include "driver.h"

static void stream_release(void *stream)
{
	queue_abandon(stream);
}

static const struct handle_type stream_type = { .release = stream_release };
static const struct handle_type event_type = { .release = free };

struct stream *stream_get(CUstream handle)
{
	if (!handle || handle == CU_STREAM_LEGACY)
		return queue_legacy();
	if (handle == CU_STREAM_PER_THREAD)
		return queue_per_thread();
	return handle_get(&stream_type, handle);
}

/* Takes @op over, even if it fails. */
CUresult stream_submit(CUstream handle, struct op *op)
{
	struct stream *stream = stream_get(handle);

	if (!stream) {
		free(op);
		return CUDA_ERROR_INVALID_HANDLE;
	}
	queue_push(stream, op);
	return CUDA_SUCCESS;
}

static CUresult destroy(const struct handle_type *type, const void *handle)
{
	return handle_free(type, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

static CUresult stream_create(CUstream *out, unsigned int flags)
{
	if (!out || (flags & ~CU_STREAM_NON_BLOCKING))
		return CUDA_ERROR_INVALID_VALUE;
	*out = handle_new(&stream_type, queue_create(!flags));
	return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, stream_create(phStream, Flags));
}

CUresult cuStreamDestroy(CUstream hStream)
{
	return CALL(NEED_CONTEXT, destroy(&stream_type, hStream));
}

static CUresult stream_await(CUstream handle, CUresult (*await)(struct point))
{
	const struct stream *stream = stream_get(handle);

	return stream ? await(queue_end(stream)) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamQuery(CUstream hStream)
{
	return CALL(NEED_CONTEXT, stream_await(hStream, queue_poll));
}

CUresult cuStreamSynchronize(CUstream hStream)
{
	return CALL(NEED_CONTEXT, stream_await(hStream, queue_wait));
}

CUresult host_from_params(const CUDA_HOST_NODE_PARAMS *params, struct op **out)
{
	if (!params || !params->fn)
		return CUDA_ERROR_INVALID_VALUE;
	*out = op_new(&(struct op){ .kind = OP_HOST, .host = *params }, 0);
	return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
	const CUDA_HOST_NODE_PARAMS params = { fn, userData };
	struct op *op;

	return CALL(NEED_CONTEXT, host_from_params(&params, &op) ?: stream_submit(hStream, op));
}

static CUresult event_create(CUevent *out, unsigned int flags)
{
	if (!out ||
	    (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)) ||
	    ((flags & CU_EVENT_INTERPROCESS) && !(flags & CU_EVENT_DISABLE_TIMING)))
		return CUDA_ERROR_INVALID_VALUE;
	*out = handle_new(&event_type, xcalloc(sizeof(struct point)));
	return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, event_create(phEvent, Flags));
}

CUresult cuEventDestroy(CUevent hEvent)
{
	return CALL(NEED_CONTEXT, destroy(&event_type, hEvent));
}

static CUresult event_record(CUevent event_handle, CUstream stream_handle)
{
	struct point *event = handle_get(&event_type, event_handle);
	struct stream *stream = stream_get(stream_handle);

	if (!event || !stream)
		return CUDA_ERROR_INVALID_HANDLE;
	/* A record is work of its own, so it is late even on an idle stream. */
	*event = queue_push_wait(stream, (struct point){});
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
	return CALL(NEED_CONTEXT, event_record(hEvent, hStream));
}

static CUresult event_await(CUevent handle, CUresult (*await)(struct point))
{
	const struct point *event = handle_get(&event_type, handle);

	return event ? await(*event) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuEventQuery(CUevent hEvent)
{
	return CALL(NEED_CONTEXT, event_await(hEvent, queue_poll));
}

CUresult cuEventSynchronize(CUevent hEvent)
{
	return CALL(NEED_CONTEXT, event_await(hEvent, queue_wait));
}

static CUresult stream_wait_event(CUstream stream_handle, CUevent event_handle, unsigned int flags)
{
	const struct point *event = handle_get(&event_type, event_handle);
	struct stream *stream = stream_get(stream_handle);

	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (!event || !stream)
		return CUDA_ERROR_INVALID_HANDLE;
	queue_push_wait(stream, *event);
	return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, stream_wait_event(hStream, hEvent, Flags));
}
