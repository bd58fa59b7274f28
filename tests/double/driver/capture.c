// SPDX-License-Identifier: GPL-2.0
/*
 * Stream capture. Each capture_check_*() returns the error, if any, that a call gets because of the
 * captures in progress, and invalidates the captures that the call conflicts with.
 */
#include <stdlib.h>

#include "graph.h"

#define MAX_DEPS 64

struct capture {
	struct capture *next;
	uint64_t number;
	uint64_t thread;
	CUstreamCaptureMode mode;
	const struct stream *origin;
	struct graph *graph;
	CUgraph handle; /* of @graph; created on first request */
	bool invalidated;
};

static struct capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUresult invalidate(struct capture *capture, CUresult result)
{
	capture->invalidated = true;
	return result;
}

static struct capture *capture_find(uint64_t number)
{
	struct capture *capture = captures;

	while (capture && capture->number != number)
		capture = capture->next;
	return capture;
}

uint64_t capture_number(const struct stream *stream)
{
	return stream->capture ? stream->capture->number : 0;
}

static bool restricts_this_thread(const struct capture *capture)
{
	if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
		return false;
	if (capture->thread == thread_number())
		return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
	return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
	       capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

/* For a call that is known to be unsafe. */
CUresult capture_check_unsafe(void)
{
	CUresult result = CUDA_SUCCESS;

	for (struct capture *capture = captures; capture; capture = capture->next)
		if (restricts_this_thread(capture))
			result = invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	return result;
}

/* For a call that may be unsafe. It is treated as unsafe unless few_unsafe_calls is set. */
CUresult capture_check_maybe_unsafe(void)
{
	return config.few_unsafe_calls ? CUDA_SUCCESS : capture_check_unsafe();
}

/* For a call that fails with @result, in any capture mode, if its own stream is capturing. */
CUresult capture_check_stream(const struct stream *stream, CUresult result)
{
	return stream->capture ? invalidate(stream->capture, result) : CUDA_SUCCESS;
}

CUresult capture_check_context(CUcontext context)
{
	CUresult result = CUDA_SUCCESS;

	for_each_stream(stream) {
		if (stream->capture && stream->context == context)
			result = invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	}
	return result;
}

/* For a query of, or a wait for, an event that was last recorded in capture @number. */
CUresult capture_check_event(uint64_t number)
{
	struct capture *capture = capture_find(number);

	if (capture)
		capture->invalidated = true;
	return number ? CUDA_ERROR_CAPTURED_EVENT : CUDA_SUCCESS;
}

static bool implicitly_depends(const struct stream *stream, const struct stream *other)
{
	return stream->owner == OWNER_LEGACY && other->capture && other->blocking &&
	       other->context == stream->context;
}

CUresult capture_check_use(const struct stream *stream)
{
	CUresult result = CUDA_SUCCESS;

	if (stream->capture && stream->capture->invalidated)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	for_each_stream(other) {
		if (implicitly_depends(stream, other))
			result = invalidate(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	}
	return result;
}

/* Takes ownership of @op, even on failure. */
CUresult capture_add(struct stream *stream, struct op *op)
{
	CUresult result = copy_check_node(op);

	if (result) {
		free(op);
		return invalidate(stream->capture, result);
	}
	graph_append(stream->capture->graph, &stream->deps, op);
	return CUDA_SUCCESS;
}

/* Makes @stream wait for an event that was recorded at @deps in capture @number. */
CUresult capture_wait(struct stream *stream, uint64_t number, const struct nodes *deps)
{
	struct capture *capture = capture_find(number);

	if (!capture)
		return CUDA_ERROR_CAPTURED_EVENT;
	if (capture->invalidated)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	if (stream->owner == OWNER_LEGACY)
		return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	if (stream->capture && stream->capture != capture)
		return invalidate(capture,
				  invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
	stream->capture = capture;
	nodes_merge(&stream->deps, deps);
	return CUDA_SUCCESS;
}

static void detach(struct stream *stream)
{
	stream->capture = NULL;
	nodes_clear(&stream->deps);
}

static CUgraph capture_graph(struct capture *capture)
{
	if (!capture->handle)
		capture->handle = graph_publish(capture->graph);
	return capture->handle;
}

/* Frees @capture. Stores its graph in *@out, or destroys the graph if @out is NULL. */
static void capture_free(struct capture *capture, CUgraph *out)
{
	struct capture **link = &captures;

	for_each_stream(stream) {
		if (stream->capture == capture)
			detach(stream);
	}
	while (*link != capture)
		link = &(*link)->next;
	*link = capture->next;
	if (out)
		*out = capture_graph(capture);
	else if (capture->handle)
		graph_destroy(capture->handle);
	else
		graph_release(capture->graph);
	free(capture);
}

/* Called when @stream is destroyed. */
void capture_leave(struct stream *stream)
{
	if (stream->capture && stream->capture->origin == stream)
		capture_free(stream->capture, NULL);
	detach(stream);
}

static CUresult begin(struct stream *stream, CUstreamCaptureMode mode)
{
	static uint64_t last_number;
	struct capture *capture;

	if (mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	if (stream->owner == OWNER_LEGACY)
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	if (stream->capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	capture = xcalloc(sizeof(*capture));
	*capture = (struct capture){ captures, ++last_number, thread_number(),
				     mode,     stream,	      graph_new() };
	captures = capture;
	stream->capture = capture;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
	struct stream *stream;

	return CALL(NEED_CONTEXT, stream_get(hStream, &stream) ?: begin(stream, mode));
}

static CUresult end(struct stream *stream, CUgraph *out)
{
	struct capture *capture = stream->capture;
	CUresult result = CUDA_SUCCESS;

	if (out)
		*out = NULL;
	if (!capture)
		return CUDA_ERROR_ILLEGAL_STATE;
	if (capture->origin != stream)
		return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
	if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != thread_number())
		return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);

	if (capture->invalidated)
		result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	else if (!graph_is_joined(capture->graph, &stream->deps))
		result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
	capture_free(capture, result ? NULL : out);
	return result;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
	struct stream *stream;

	return CALL(NEED_CONTEXT, stream_get(hStream, &stream) ?: end(stream, phGraph));
}

static CUresult is_capturing(const struct stream *stream, CUstreamCaptureStatus *out)
{
	for_each_stream(other) {
		if (implicitly_depends(stream, other))
			return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
	}
	if (!stream->capture)
		return PUT(out, CU_STREAM_CAPTURE_STATUS_NONE);
	return PUT(out, stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED :
						       CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
	struct stream *stream;

	return CALL(NEED_CONTEXT,
		    stream_get(hStream, &stream) ?: is_capturing(stream, captureStatus));
}

/* The returned arrays are valid until the thread's next call. */
static void list_deps(const struct nodes *deps, const CUgraphNode **nodes,
		      const CUgraphEdgeData **edges)
{
	static _Thread_local CUgraphNode handles[MAX_DEPS];
	static const CUgraphEdgeData plain[MAX_DEPS];

	if (deps->count > MAX_DEPS)
		die("cuStreamGetCaptureInfo: more than %d dependencies are not modelled", MAX_DEPS);
	for (size_t i = 0; i < deps->count; i++)
		handles[i] = deps->at[i]->handle;
	*nodes = handles;
	if (edges)
		*edges = plain;
}

static CUresult get_info(const struct stream *stream, CUstreamCaptureStatus *status, cuuint64_t *id,
			 CUgraph *graph, const CUgraphNode **nodes, const CUgraphEdgeData **edges,
			 size_t *count)
{
	CUresult result = edges && !nodes ? CUDA_ERROR_INVALID_VALUE : is_capturing(stream, status);

	if (result || *status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
		return result;
	if (id)
		*id = stream->capture->number;
	if (graph)
		*graph = capture_graph(stream->capture);
	if (nodes)
		list_deps(&stream->deps, nodes, edges);
	if (count)
		*count = stream->deps.count;
	return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
				   cuuint64_t *id_out, CUgraph *graph_out,
				   const CUgraphNode **dependencies_out,
				   const CUgraphEdgeData **edgeData_out,
				   size_t *numDependencies_out)
{
	struct stream *stream;

	return CALL(NEED_CONTEXT,
		    stream_get(hStream, &stream) ?:
			    get_info(stream, captureStatus_out, id_out, graph_out, dependencies_out,
				     edgeData_out, numDependencies_out));
}

static CUresult exchange_mode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode old = thread_mode;

	if (!mode || *mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return CUDA_ERROR_INVALID_VALUE;
	thread_mode = *mode;
	*mode = old;
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	return CALL(NEED_INIT, exchange_mode(mode));
}
