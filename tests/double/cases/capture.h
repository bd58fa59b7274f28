/* SPDX-License-Identifier: GPL-2.0 */
/* Stream capture. */

#define GLOBAL CU_STREAM_CAPTURE_MODE_GLOBAL
#define LOCAL CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED CU_STREAM_CAPTURE_MODE_RELAXED

static CUstreamCaptureStatus capture_status(CUstream of)
{
	CUstreamCaptureStatus status;

	MUST(cuStreamIsCapturing(of, &status));
	return status;
}

static CUresult end_capture(CUstream on)
{
	CUgraph graph = (CUgraph)on;
	CUresult result = cuStreamEndCapture(on, &graph);

	MUST(!result == !graph);
	return result;
}

TEST_F(gpu, captured_work_runs_only_when_launched)
{
	CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
	char *pageable = map(NULL, SIZE);
	CUgraph graph;

	device_fill(0);
	MUST(cuStreamBeginCapture(stream, GLOBAL));
	MUST(cuMemcpyHtoDAsync(device, pageable, SIZE, stream));
	MUST(cuStreamWaitEvent(side, record(stream), 0));
	EXPECT_EQ(CU_STREAM_CAPTURE_STATUS_ACTIVE, capture_status(side));
	MUST(cuMemsetD8Async(device, 9, 1, side));
	MUST(cuStreamWaitEvent(stream, record(side), 0));
	MUST(add(device, SIZE));
	MUST(cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	MUST(cuStreamEndCapture(stream, &graph));
	EXPECT_EQ(CU_STREAM_CAPTURE_STATUS_NONE, capture_status(side));
	EXPECT_TRUE(device_holds(0));

	memset(pageable, 4, SIZE);
	MUST(replay(instantiate(graph)));
	EXPECT_EQ(10, pinned[0]);
	EXPECT_TRUE(all(pinned + 1, 5, SIZE - 1));
}

TEST_F(gpu, an_invalidated_capture_refuses_work_until_it_is_ended)
{
	EXPECT_ERROR(STREAM_CAPTURE_UNSUPPORTED, cuStreamBeginCapture(NULL, GLOBAL));
	EXPECT_ERROR(ILLEGAL_STATE, end_capture(stream));
	MUST(cuStreamBeginCapture(stream, RELAXED));
	EXPECT_ERROR(ILLEGAL_STATE, cuStreamBeginCapture(stream, RELAXED));
	EXPECT_ERROR(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(stream));
	EXPECT_EQ(CU_STREAM_CAPTURE_STATUS_INVALIDATED, capture_status(stream));
	EXPECT_ERROR(STREAM_CAPTURE_INVALIDATED, add(device, 4));
	EXPECT_ERROR(STREAM_CAPTURE_INVALIDATED, end_capture(stream));
	EXPECT_EQ(CUDA_SUCCESS, cuStreamSynchronize(stream));
}

struct attempt {
	CUstreamCaptureMode mode;
	CUresult result;
};

static void *try_allocating(void *data)
{
	struct attempt *attempt = data;
	CUdeviceptr more;

	MUST(cuCtxSetCurrent(context));
	MUST(cuThreadExchangeStreamCaptureMode(&attempt->mode));
	attempt->result = cuMemAlloc(&more, 1);
	MUST(cuThreadExchangeStreamCaptureMode(&attempt->mode));
	return NULL;
}

static bool is_prohibited(CUstreamCaptureMode capture, CUstreamCaptureMode thread, bool same_thread)
{
	struct attempt attempt = { thread };

	MUST(cuStreamBeginCapture(stream, capture));
	if (same_thread)
		try_allocating(&attempt);
	else
		in_thread(try_allocating, &attempt);
	MUST(attempt.result && attempt.result != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	MUST(!end_capture(stream) != !attempt.result);
	return attempt.result;
}

TEST_F(gpu, both_modes_decide_whether_an_unsafe_call_invalidates_a_capture)
{
	for (int capture = GLOBAL; capture <= RELAXED; capture++) {
		for (int thread = GLOBAL; thread <= RELAXED; thread++) {
			EXPECT_EQ(capture != RELAXED && thread != RELAXED,
				  is_prohibited(capture, thread, true));
			EXPECT_EQ(capture == GLOBAL && thread == GLOBAL,
				  is_prohibited(capture, thread, false));
		}
	}
}

/* Expects @call to return @error during a capture in @mode, and to invalidate it. */
#define EXPECT_INVALIDATES(mode, error, call)                                  \
	do {                                                                   \
		MUST(cuStreamBeginCapture(stream, mode));                      \
		EXPECT_ERROR(error, call);                                     \
		EXPECT_ERROR(STREAM_CAPTURE_INVALIDATED, end_capture(stream)); \
	} while (0)
#define EXPECT_UNSAFE(call) EXPECT_INVALIDATES(GLOBAL, STREAM_CAPTURE_UNSUPPORTED, call)

TEST(some_calls_are_known_to_be_unsafe)
{
	CUevent event;
	CUgraph graph;
	void *host;

	open_gpu_with("few_unsafe_calls");
	event = record(stream);
	graph = new_graph();
	EXPECT_UNSAFE(cuMemHostAlloc(&host, 1, 0));
	EXPECT_UNSAFE(cuMemHostRegister(map(NULL, SIZE), SIZE, 0));
	EXPECT_UNSAFE(cuEventQuery(event));
	EXPECT_UNSAFE(cuStreamQuery(NULL));
	EXPECT_UNSAFE(cuGraphDestroy(graph));
	EXPECT_UNSAFE(cuModuleUnload(module));
}

TEST_F(gpu, other_calls_are_taken_to_be_unsafe)
{
	CUevent event = record(stream);
	CUdeviceptr at = reserve(GRANULE);

	EXPECT_UNSAFE(cuMemFree(device));
	EXPECT_UNSAFE(cuMemHostUnregister(pinned));
	EXPECT_UNSAFE(cuEventSynchronize(event));
	EXPECT_UNSAFE(cuStreamSynchronize(NULL));
	EXPECT_UNSAFE(cuMemcpyDtoH(pinned, device, 1));
	EXPECT_UNSAFE(cuModuleLoadData(&module, strict_kernels_image));
	EXPECT_UNSAFE(cuMemAddressFree(at, GRANULE));
	EXPECT_UNSAFE(cuMemUnmap(at, GRANULE));
}

TEST_F(gpu, real_conflicts_invalidate_even_a_relaxed_capture)
{
	CUevent outside = record(stream);
	CUgraphExec executable = single_node_exec(add_node);

	EXPECT_INVALIDATES(RELAXED, STREAM_CAPTURE_UNSUPPORTED, cuStreamQuery(stream));
	EXPECT_INVALIDATES(RELAXED, STREAM_CAPTURE_UNSUPPORTED, cuCtxSynchronize());
	EXPECT_INVALIDATES(RELAXED, STREAM_CAPTURE_UNSUPPORTED, cuGraphLaunch(executable, stream));
	EXPECT_INVALIDATES(RELAXED, CAPTURED_EVENT, cuEventQuery(record(stream)));
	EXPECT_INVALIDATES(RELAXED, CAPTURED_EVENT, cuEventSynchronize(record(stream)));
	EXPECT_INVALIDATES(RELAXED, STREAM_CAPTURE_ISOLATION,
			   cuStreamWaitEvent(stream, outside, 0));
	EXPECT_INVALID(cuStreamWaitEvent(stream, outside, CU_EVENT_WAIT_EXTERNAL));
}

TEST_F(gpu, a_blocking_streams_capture_prohibits_the_legacy_stream)
{
	CUstreamCaptureStatus status;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuMemcpyDtoH(pinned, device, 1));
	MUST(end_capture(stream));

	stream = new_stream(CU_STREAM_DEFAULT);
	EXPECT_INVALIDATES(RELAXED, STREAM_CAPTURE_IMPLICIT, cuMemcpyDtoH(pinned, device, 1));
	MUST(cuStreamBeginCapture(stream, RELAXED));
	EXPECT_ERROR(STREAM_CAPTURE_IMPLICIT, cuStreamIsCapturing(NULL, &status));
	EXPECT_EQ(CUDA_SUCCESS, end_capture(stream));
}

TEST_F(gpu, a_fork_must_rejoin_its_own_capture)
{
	CUstream side = new_stream(CU_STREAM_NON_BLOCKING);

	MUST(cuStreamBeginCapture(stream, GLOBAL));
	MUST(cuStreamWaitEvent(side, record(stream), 0));
	mark(side, 0);
	EXPECT_ERROR(STREAM_CAPTURE_UNJOINED, end_capture(stream));

	EXPECT_INVALIDATES(GLOBAL, STREAM_CAPTURE_UNMATCHED,
			   cuStreamWaitEvent(side, record(stream), 0) ?: end_capture(side));
	MUST(cuStreamBeginCapture(side, GLOBAL));
	EXPECT_INVALIDATES(GLOBAL, STREAM_CAPTURE_MERGE,
			   cuStreamWaitEvent(side, record(stream), 0));
	EXPECT_ERROR(STREAM_CAPTURE_INVALIDATED, end_capture(side));
}

static void *end_from_here(void *result)
{
	MUST(cuCtxSetCurrent(context));
	*(CUresult *)result = end_capture(stream);
	return NULL;
}

TEST_F(gpu, only_a_relaxed_capture_ends_on_another_thread)
{
	CUresult result;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	in_thread(end_from_here, &result);
	EXPECT_EQ(CUDA_SUCCESS, result);
	MUST(cuStreamBeginCapture(stream, LOCAL));
	in_thread(end_from_here, &result);
	EXPECT_ERROR(STREAM_CAPTURE_WRONG_THREAD, result);
}

TEST_F(gpu, a_capture_is_destroyed_with_its_stream)
{
	MUST(cuStreamBeginCapture(stream, GLOBAL));
	MUST(add(device, 4));
	MUST(cuStreamDestroy(stream));
	EXPECT_EQ(CUDA_SUCCESS, cuMemFree(device));
}
