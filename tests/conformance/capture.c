// SPDX-License-Identifier: GPL-2.0
/*
 * Which calls disturb an unrelated capture. A case's name gives the thread that owns the capture,
 * then the capture's mode, then the calling thread's mode.
 */
#include <errno.h>
#include <pthread.h>

#include "calls.h"

#define GLOBAL CU_STREAM_CAPTURE_MODE_GLOBAL
#define LOCAL CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED CU_STREAM_CAPTURE_MODE_RELAXED

static const struct capture_case {
	const char *name;
	bool other_thread;
	CUstreamCaptureMode capture, caller;
} capture_cases[] = {
	{ "own global/global", false, GLOBAL, GLOBAL },
	{ "own global/relaxed", false, GLOBAL, RELAXED },
	{ "own local/global", false, LOCAL, GLOBAL },
	{ "own relaxed/global", false, RELAXED, GLOBAL },
	{ "other global/global", true, GLOBAL, GLOBAL },
	{ "other global/local", true, GLOBAL, LOCAL },
	{ "other global/relaxed", true, GLOBAL, RELAXED },
	{ "other local/global", true, LOCAL, GLOBAL },
};

struct attempt {
	enum call call;
	CUstreamCaptureMode mode;
	CUresult result;
};

static void attempt_make(struct attempt *attempt)
{
	MUST(ThreadExchangeStreamCaptureMode, &attempt->mode);
	attempt->result = call_make(attempt->call);
	MUST(ThreadExchangeStreamCaptureMode, &attempt->mode);
}

static void *attempt_thread(void *attempt)
{
	CUcontext popped;

	MUST(CtxPushCurrent, context);
	attempt_make(attempt);
	MUST(CtxPopCurrent, &popped);
	return NULL;
}

/* If the call fails or invalidates the capture, adds that to the answer and returns true. */
static bool disturbs(enum call call, const struct capture_case *how, CUdeviceptr memory)
{
	struct attempt attempt = { call, how->caller };
	CUstream capturing = stream_new();
	CUgraph graph = NULL;
	pthread_t thread;
	CUresult end;

	call_prepare(call);
	MUST(StreamBeginCapture, capturing, how->capture);
	MUST(MemcpyDtoDAsync, memory, memory + MIB / 2, MIB / 2, capturing);
	if (how->other_thread) {
		errno = pthread_create(&thread, NULL, attempt_thread, &attempt);
		need(!errno, "pthread_create");
		pthread_join(thread, NULL);
	} else {
		attempt_make(&attempt);
	}
	end = TRY(StreamEndCapture, capturing, &graph);

	if (!attempt.result && !end)
		return false;
	answer("%s=%s, %s", how->name,
	       attempt.result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ?
		       "refused" :
		       result_name(attempt.result),
	       end == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ? "invalidated" :
	       end					    ? result_name(end) :
							      "kept");
	return true;
}

static void call_in_captures(int call)
{
	bool disturbed = false;
	CUdeviceptr memory;

	setup_context();
	memory = device_new(MIB, OLD);
	/* What fails outside a capture too says nothing about captures. */
	call_prepare(call);
	must("the call, with no capture,", call_make(call));

	for (size_t i = 0; i < ARRAY_SIZE(capture_cases); i++)
		disturbed |= disturbs(call, &capture_cases[i], memory);
	if (!disturbed)
		answer("safe in every mode");
}

#define CALL(name, call)                                         \
	{                                                        \
		"few_unsafe_calls/" name, call_in_captures, call \
	}

const struct question capture_questions[] = {
	CALL("cuMemAlloc", MEM_ALLOC),
	CALL("cuMemFree", MEM_FREE),
	CALL("cuMemHostAlloc", MEM_HOST_ALLOC),
	CALL("cuMemFreeHost", MEM_FREE_HOST),
	CALL("cuMemHostRegister", MEM_HOST_REGISTER),
	CALL("cuMemHostUnregister", MEM_HOST_UNREGISTER),
	CALL("cuMemAddressReserve", MEM_ADDRESS_RESERVE),
	CALL("cuMemAddressFree", MEM_ADDRESS_FREE),
	CALL("cuMemCreate", MEM_CREATE),
	CALL("cuMemRelease", MEM_RELEASE),
	CALL("cuMemMap", MEM_MAP),
	CALL("cuMemSetAccess", MEM_SET_ACCESS),
	CALL("cuMemUnmap", MEM_UNMAP),
	CALL("cuPointerGetAttribute", POINTER_GET_ATTRIBUTE),
	CALL("cuModuleLoadData", MODULE_LOAD_DATA),
	CALL("cuModuleUnload", MODULE_UNLOAD),
	CALL("cuStreamCreate+Destroy", STREAM_CREATE_DESTROY),
	CALL("cuStreamQuery", STREAM_QUERY),
	CALL("cuStreamSynchronize", STREAM_SYNCHRONIZE),
	CALL("cuEventCreate+Destroy", EVENT_CREATE_DESTROY),
	CALL("cuEventQuery", EVENT_QUERY),
	CALL("cuEventSynchronize", EVENT_SYNCHRONIZE),
	CALL("cuCtxSynchronize", CTX_SYNCHRONIZE),
	{},
};
