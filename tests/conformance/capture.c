// SPDX-License-Identifier: GPL-2.0
/*
 * Which calls disturb a capture that they have nothing to do with. A scene's name says whose the
 * capture is, then the capture's mode, then the calling thread's.
 */
#include <errno.h>
#include <pthread.h>

#include "calls.h"

#define GLOBAL CU_STREAM_CAPTURE_MODE_GLOBAL
#define LOCAL CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED CU_STREAM_CAPTURE_MODE_RELAXED

static const struct scene {
	const char *name;
	bool other_thread;
	CUstreamCaptureMode capture, caller;
} scenes[] = {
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

/* Answers only if the call failed or the capture was lost, and then gives true. */
static bool disturbs(enum call call, const struct scene *scene, CUdeviceptr memory)
{
	struct attempt attempt = { call, scene->caller };
	CUstream capturing = stream_new();
	CUgraph graph = NULL;
	pthread_t thread;
	CUresult end;

	call_prepare(call);
	MUST(StreamBeginCapture, capturing, scene->capture);
	MUST(MemcpyDtoDAsync, memory, memory + MIB / 2, MIB / 2, capturing);
	if (scene->other_thread) {
		errno = pthread_create(&thread, NULL, attempt_thread, &attempt);
		need(!errno, "pthread_create");
		pthread_join(thread, NULL);
	} else {
		attempt_make(&attempt);
	}
	end = TRY(StreamEndCapture, capturing, &graph);

	if (!attempt.result && !end)
		return false;
	answer("%s=%s, %s", scene->name,
	       attempt.result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ?
		       "refused" :
		       result_name(attempt.result),
	       end == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ? "ruined" :
	       end					    ? result_name(end) :
							      "kept");
	return true;
}

static void call_in_captures(int call)
{
	bool disturbed = false;
	CUdeviceptr memory;

	scene_open();
	memory = device_new(MIB, OLD);
	/* What fails outside a capture too says nothing about captures. */
	call_prepare(call);
	must("the call, with no capture,", call_make(call));

	for (size_t i = 0; i < ARRAY_SIZE(scenes); i++)
		disturbed |= disturbs(call, &scenes[i], memory);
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
