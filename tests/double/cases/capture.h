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

TEST_F(gpu, a_ruined_capture_refuses_work_until_it_is_ended)
{
	GIVES(STREAM_CAPTURE_UNSUPPORTED, cuStreamBeginCapture(NULL, GLOBAL));
	GIVES(ILLEGAL_STATE, end_capture(stream));
	MUST(cuStreamBeginCapture(stream, RELAXED));
	GIVES(ILLEGAL_STATE, cuStreamBeginCapture(stream, RELAXED));
	GIVES(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(stream));
	EXPECT_EQ(CU_STREAM_CAPTURE_STATUS_INVALIDATED, capture_status(stream));
	GIVES(STREAM_CAPTURE_INVALIDATED, add(device, 4));
	GIVES(STREAM_CAPTURE_INVALIDATED, end_capture(stream));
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

static bool is_barred(CUstreamCaptureMode capture, CUstreamCaptureMode thread, bool same_thread)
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

TEST_F(gpu, both_modes_decide_whether_an_unsafe_call_ruins_a_capture)
{
	for (int capture = GLOBAL; capture <= RELAXED; capture++) {
		for (int thread = GLOBAL; thread <= RELAXED; thread++) {
			EXPECT_EQ(capture != RELAXED && thread != RELAXED,
				  is_barred(capture, thread, true));
			EXPECT_EQ(capture == GLOBAL && thread == GLOBAL,
				  is_barred(capture, thread, false));
		}
	}
}

/* @call gives @error during a capture in @mode, and ruins it. */
#define RUINS(mode, error, call)                                        \
	do {                                                            \
		MUST(cuStreamBeginCapture(stream, mode));               \
		GIVES(error, call);                                     \
		GIVES(STREAM_CAPTURE_INVALIDATED, end_capture(stream)); \
	} while (0)
#define UNSAFE(call) RUINS(GLOBAL, STREAM_CAPTURE_UNSUPPORTED, call)

TEST(some_calls_are_known_to_be_unsafe)
{
	CUevent event;
	CUgraph graph;
	void *host;

	open_gpu_with("few_unsafe_calls");
	event = record(stream);
	graph = new_graph();
	UNSAFE(cuMemHostAlloc(&host, 1, 0));
	UNSAFE(cuMemHostRegister(map(NULL, SIZE), SIZE, 0));
	UNSAFE(cuEventQuery(event));
	UNSAFE(cuStreamQuery(NULL));
	UNSAFE(cuGraphDestroy(graph));
	UNSAFE(cuModuleUnload(module));
}

TEST_F(gpu, other_calls_are_taken_to_be_unsafe)
{
	CUevent event = record(stream);
	CUdeviceptr at = reserve(GRANULE);

	UNSAFE(cuMemFree(device));
	UNSAFE(cuMemHostUnregister(pinned));
	UNSAFE(cuEventSynchronize(event));
	UNSAFE(cuStreamSynchronize(NULL));
	UNSAFE(cuMemcpyDtoH(pinned, device, 1));
	UNSAFE(cuModuleLoadData(&module, strict_kernels_image));
	UNSAFE(cuMemAddressFree(at, GRANULE));
	UNSAFE(cuMemUnmap(at, GRANULE));
}

TEST_F(gpu, real_conflicts_ruin_even_a_relaxed_capture)
{
	CUevent outside = record(stream);
	CUgraphExec executable = of_one(add_node);

	RUINS(RELAXED, STREAM_CAPTURE_UNSUPPORTED, cuStreamQuery(stream));
	RUINS(RELAXED, STREAM_CAPTURE_UNSUPPORTED, cuCtxSynchronize());
	RUINS(RELAXED, STREAM_CAPTURE_UNSUPPORTED, cuGraphLaunch(executable, stream));
	RUINS(RELAXED, CAPTURED_EVENT, cuEventQuery(record(stream)));
	RUINS(RELAXED, CAPTURED_EVENT, cuEventSynchronize(record(stream)));
	RUINS(RELAXED, STREAM_CAPTURE_ISOLATION, cuStreamWaitEvent(stream, outside, 0));
	REFUSED(cuStreamWaitEvent(stream, outside, CU_EVENT_WAIT_EXTERNAL));
}

TEST_F(gpu, a_blocking_streams_capture_bars_the_legacy_stream)
{
	CUstreamCaptureStatus status;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(cuMemcpyDtoH(pinned, device, 1));
	MUST(end_capture(stream));

	stream = new_stream(CU_STREAM_DEFAULT);
	RUINS(RELAXED, STREAM_CAPTURE_IMPLICIT, cuMemcpyDtoH(pinned, device, 1));
	MUST(cuStreamBeginCapture(stream, RELAXED));
	GIVES(STREAM_CAPTURE_IMPLICIT, cuStreamIsCapturing(NULL, &status));
	EXPECT_EQ(CUDA_SUCCESS, end_capture(stream));
}

TEST_F(gpu, a_fork_must_rejoin_its_own_capture)
{
	CUstream side = new_stream(CU_STREAM_NON_BLOCKING);

	MUST(cuStreamBeginCapture(stream, GLOBAL));
	MUST(cuStreamWaitEvent(side, record(stream), 0));
	mark(side, 0);
	GIVES(STREAM_CAPTURE_UNJOINED, end_capture(stream));

	RUINS(GLOBAL, STREAM_CAPTURE_UNMATCHED,
	      cuStreamWaitEvent(side, record(stream), 0) ?: end_capture(side));
	MUST(cuStreamBeginCapture(side, GLOBAL));
	RUINS(GLOBAL, STREAM_CAPTURE_MERGE, cuStreamWaitEvent(side, record(stream), 0));
	GIVES(STREAM_CAPTURE_INVALIDATED, end_capture(side));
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
	GIVES(STREAM_CAPTURE_WRONG_THREAD, result);
}

TEST_F(gpu, a_capture_dies_with_its_stream)
{
	MUST(cuStreamBeginCapture(stream, GLOBAL));
	MUST(add(device, 4));
	MUST(cuStreamDestroy(stream));
	EXPECT_EQ(CUDA_SUCCESS, cuMemFree(device));
}
