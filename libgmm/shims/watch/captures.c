// SPDX-License-Identifier: MIT
/* Counts the stream captures that are in progress, for which the driver has no query. */
#include "watch.h"

atomic_int captures_open;

static CUresult begun(CUresult result)
{
	captures_open += !result;
	return result;
}

static CUresult on_begin(typeof(cuStreamBeginCapture) *next, CUstream stream,
			 CUstreamCaptureMode mode)
{
	return begun(next(stream, mode));
}

static CUresult on_begin_in(CUresult (*next)(CUstream, CUgraph, const void *, const void *, size_t,
					     CUstreamCaptureMode),
			    CUstream stream, CUgraph graph, const void *nodes, const void *edges,
			    size_t count, CUstreamCaptureMode mode)
{
	return begun(next(stream, graph, nodes, edges, count, mode));
}

static CUresult on_end(typeof(cuStreamEndCapture) *next, CUstream stream, CUgraph *graph)
{
	CUresult result = next(stream, graph);

	captures_open -= !result || result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
			 result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
	return result;
}

/* clang-format off */
#define BOTH(X, name, since, ...) X(name, since, __VA_ARGS__) X(name##_ptsz, 0, __VA_ARGS__)
#define CALLS(X) \
	BOTH(X, StreamBeginCapture_v2, 10010, on_begin, (stream, mode), \
	     CUstream stream, CUstreamCaptureMode mode) \
	BOTH(X, StreamBeginCaptureToGraph, 12030, on_begin_in, (stream, graph, nodes, edges, count, mode), \
	     CUstream stream, CUgraph graph, const void *nodes, const void *edges, size_t count, \
	     CUstreamCaptureMode mode) \
	BOTH(X, StreamEndCapture, 10000, on_end, (stream, graph), CUstream stream, CUgraph *graph)
/* clang-format on */

INTERCEPT_TABLE(capture_calls, CALLS);
