// SPDX-License-Identifier: GPL-2.0
/*
 * Stream capture. Each capture_bars_*() gives the error, if any, that captures in progress
 * cause a call to return, and ruins the captures that the call offends.
 */
#include <stdlib.h>

#include "graph.h"

#define MAX_ENDS 64

struct capture {
	struct capture *next;
	uint64_t number;
	uint64_t thread;
	CUstreamCaptureMode mode;
	const struct stream *origin;
	struct graph *graph;
	CUgraph handle; /* of @graph, once a client has asked for it */
	bool ruined;
};

static struct capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUresult ruin(struct capture *capture, CUresult result)
{
	capture->ruined = true;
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
CUresult capture_bars_unsafe(void)
{
	CUresult result = CUDA_SUCCESS;

	for (struct capture *capture = captures; capture; capture = capture->next)
		if (restricts_this_thread(capture))
			result = ruin(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	return result;
}

/* For a call that may be. */
CUresult capture_bars_doubtful(void)
{
	return config.few_unsafe_calls ? CUDA_SUCCESS : capture_bars_unsafe();
}

/* For a call that gives @result, in any mode, if its own stream is capturing. */
CUresult capture_bars_stream(const struct stream *stream, CUresult result)
{
	return stream->capture ? ruin(stream->capture, result) : CUDA_SUCCESS;
}

CUresult capture_bars_context(CUcontext context)
{
	CUresult result = CUDA_SUCCESS;

	for_each_stream(stream) {
		if (stream->capture && stream->context == context)
			result = ruin(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	}
	return result;
}

/* For a query of, or a wait for, an event that was last recorded in capture @number. */
CUresult capture_bars_event(uint64_t number)
{
	struct capture *capture = capture_find(number);

	if (capture)
		capture->ruined = true;
	return number ? CUDA_ERROR_CAPTURED_EVENT : CUDA_SUCCESS;
}

static bool implicitly_depends(const struct stream *stream, const struct stream *other)
{
	return stream->owner == OWNER_LEGACY && other->capture && other->blocking &&
	       other->context == stream->context;
}

CUresult capture_bars_use(const struct stream *stream)
{
	CUresult result = CUDA_SUCCESS;

	if (stream->capture && stream->capture->ruined)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	for_each_stream(other) {
		if (implicitly_depends(stream, other))
			result = ruin(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	}
	return result;
}

/* Takes @op over, even if it fails. */
CUresult capture_add(struct stream *stream, struct op *op)
{
	CUresult result = copy_check_node(op);

	if (result) {
		free(op);
		return ruin(stream->capture, result);
	}
	graph_append(stream->capture->graph, &stream->ends, op);
	return CUDA_SUCCESS;
}

/* Makes @stream wait for an event that was recorded at @ends in capture @number. */
CUresult capture_wait(struct stream *stream, uint64_t number, const struct nodes *ends)
{
	struct capture *capture = capture_find(number);

	if (!capture)
		return CUDA_ERROR_CAPTURED_EVENT;
	if (capture->ruined)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	if (stream->owner == OWNER_LEGACY)
		return ruin(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
	if (stream->capture && stream->capture != capture)
		return ruin(capture, ruin(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
	stream->capture = capture;
	nodes_merge(&stream->ends, ends);
	return CUDA_SUCCESS;
}

static void detach(struct stream *stream)
{
	stream->capture = NULL;
	nodes_clear(&stream->ends);
}

static CUgraph capture_graph(struct capture *capture)
{
	if (!capture->handle)
		capture->handle = graph_publish(capture->graph);
	return capture->handle;
}

/* Its graph goes to *@out, or is destroyed if that is NULL. */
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

/* @stream is being destroyed. */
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
		return ruin(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
	if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != thread_number())
		return ruin(capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);

	if (capture->ruined)
		result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	else if (!graph_ends_in(capture->graph, &stream->ends))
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
	return PUT(out, stream->capture->ruined ? CU_STREAM_CAPTURE_STATUS_INVALIDATED :
						  CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
	struct stream *stream;

	return CALL(NEED_CONTEXT,
		    stream_get(hStream, &stream) ?: is_capturing(stream, captureStatus));
}

/* The arrays last until the thread's next call. */
static void list_ends(const struct nodes *ends, const CUgraphNode **nodes,
		      const CUgraphEdgeData **edges)
{
	static _Thread_local CUgraphNode handles[MAX_ENDS];
	static const CUgraphEdgeData plain[MAX_ENDS];

	if (ends->count > MAX_ENDS)
		die("cuStreamGetCaptureInfo: more than %d dependencies are not modelled", MAX_ENDS);
	for (size_t i = 0; i < ends->count; i++)
		handles[i] = ends->at[i]->handle;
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
		list_ends(&stream->ends, nodes, edges);
	if (count)
		*count = stream->ends.count;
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
