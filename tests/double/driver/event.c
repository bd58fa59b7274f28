// SPDX-License-Identifier: GPL-2.0
/*
 * Events. An event marks a point in a stream, or a capture's dependencies at the time of its
 * record.
 */
#include <stdlib.h>

#include "work.h"

struct event {
	struct point point;
	uint64_t capture; /* 0 unless it was last recorded in one */
	struct nodes deps; /* valid only during that capture */
};

static void event_release(void *object)
{
	struct event *event = object;

	nodes_clear(&event->deps);
	free(event);
}

static const struct handle_type event_type = { .release = event_release };

bool event_exists(CUevent handle)
{
	return handle_get(&event_type, handle);
}

/* Queues an event node of a graph that is being launched. */
void event_run_node(const struct marker *marker, struct stream *stream)
{
	struct event *event = handle_get(&event_type, marker->event);

	if (!event)
		die("a graph uses an event that has been destroyed");
	if (marker->type == CU_GRAPH_NODE_TYPE_WAIT_EVENT) {
		queue_push_wait(stream, event->point);
	} else {
		event->capture = 0;
		event->point = queue_push_wait(stream, (struct point){});
	}
}

static CUresult event_create(CUevent *out, unsigned int flags)
{
	if (!out ||
	    (flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)) ||
	    ((flags & CU_EVENT_INTERPROCESS) && !(flags & CU_EVENT_DISABLE_TIMING)))
		return CUDA_ERROR_INVALID_VALUE;
	*out = handle_new(&event_type, xcalloc(sizeof(struct event)));
	return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, event_create(phEvent, Flags));
}

CUresult cuEventDestroy(CUevent hEvent)
{
	return CALL(NEED_CONTEXT,
		    handle_free(&event_type, hEvent) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE);
}

static CUresult event_record(CUevent event_handle, CUstream stream_handle, unsigned int flags)
{
	struct event *event = handle_get(&event_type, event_handle);
	struct stream *stream;
	CUresult result = stream_use(stream_handle, &stream);

	if (result)
		return result;
	if (!event || handle_context(event_handle) != stream->context)
		return CUDA_ERROR_INVALID_HANDLE;
	if (flags == CU_EVENT_RECORD_EXTERNAL && stream->capture)
		return capture_add(stream,
				   op_marker(CU_GRAPH_NODE_TYPE_EVENT_RECORD, event_handle));
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	event->capture = capture_number(stream);
	nodes_clear(&event->deps);
	nodes_merge(&event->deps, &stream->deps);
	/* A record is itself queued work, so the event is not ready even on an idle stream. */
	if (!event->capture)
		event->point = queue_push_wait(stream, (struct point){});
	return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
	return CALL(NEED_CONTEXT, event_record(hEvent, hStream, 0));
}

CUresult cuEventRecordWithFlags(CUevent hEvent, CUstream hStream, unsigned int flags)
{
	return CALL(NEED_CONTEXT, event_record(hEvent, hStream, flags));
}

static CUresult event_await(CUevent handle, CUresult (*check_capture)(void),
			    CUresult (*await)(struct point))
{
	const struct event *event = handle_get(&event_type, handle);

	if (!event)
		return CUDA_ERROR_INVALID_HANDLE;
	return capture_check_event(event->capture) ?: check_capture() ?: await(event->point);
}

CUresult cuEventQuery(CUevent hEvent)
{
	return CALL(NEED_CONTEXT, event_await(hEvent, capture_check_unsafe, queue_poll));
}

CUresult cuEventSynchronize(CUevent hEvent)
{
	return CALL(NEED_CONTEXT, event_await(hEvent, capture_check_maybe_unsafe, queue_wait));
}

/* The event may be another device's. */
static CUresult stream_wait_event(CUstream stream_handle, CUevent event_handle, unsigned int flags)
{
	const struct event *event = handle_get(&event_type, event_handle);
	struct stream *stream;
	CUresult result = stream_use(stream_handle, &stream);

	if (result)
		return result;
	if (!event)
		return CUDA_ERROR_INVALID_HANDLE;
	if (flags == CU_EVENT_WAIT_EXTERNAL && stream->capture)
		return capture_add(stream, op_marker(CU_GRAPH_NODE_TYPE_WAIT_EVENT, event_handle));
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (event->capture)
		return capture_wait(stream, event->capture, &event->deps);
	if (!stream->capture)
		queue_push_wait(stream, event->point);
	else if (event->point.stream)
		return capture_check_stream(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
	return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned int Flags)
{
	return CALL(NEED_CONTEXT, stream_wait_event(hStream, hEvent, Flags));
}
