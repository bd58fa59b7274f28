// SPDX-License-Identifier: GPL-2.0
/* Questions about a RELAXED capture that holds no work, from its own thread and from another. */
#include <errno.h>
#include <pthread.h>

#include "setup.h"

/* Far longer than it takes to begin a capture and start a thread. */
#define DELAY_NS 300000000

enum {
	OWN_THREAD,
	OTHER_THREAD
};

static CUevent event;

static void *thread_main(void *step)
{
	CUcontext popped;

	MUST(CtxPushCurrent, context);
	((void (*)(void))step)();
	MUST(CtxPopCurrent, &popped);
	return NULL;
}

static void run_on(int where, void (*step)(void))
{
	pthread_t thread;

	if (where == OWN_THREAD) {
		step();
		return;
	}
	errno = pthread_create(&thread, NULL, thread_main, step);
	need(!errno, "pthread_create");
	pthread_join(thread, NULL);
}

static void answer_end(void)
{
	CUgraph graph = NULL;
	size_t count = SIZE_MAX;

	if (!answer_result("end", TRY(StreamEndCapture, stream, &graph)))
		return;
	if (!graph)
		answer("graph=null");
	else if (answer_result("list", TRY(GraphGetNodes, graph, NULL, &count)))
		answer("nodes=%zu", count);
}

static void empty_capture(int where)
{
	setup_context();
	MUST(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
	run_on(where, answer_end);
}

static void answer_queries(void)
{
	CUresult result = TRY(EventQuery, event);

	answer_result("first query", result);
	while (result == CUDA_ERROR_NOT_READY)
		result = TRY(EventQuery, event);
	answer_result("last query", result);
}

/* The event is recorded, after unfinished work, on the stream that then begins a capture. */
static void event_before_capture(int where)
{
	setup_context();
	MUST(EventCreate, &event, CU_EVENT_DISABLE_TIMING);
	must("cuLaunchKernel", store_launch(store_kernel(), 0, 0, DELAY_NS));
	MUST(EventRecord, event, stream);
	MUST(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
	run_on(where, answer_queries);
	answer_end();
}

const struct question relaxed_capture_questions[] = {
	{ "empty_capture/own_thread", empty_capture, OWN_THREAD },
	{ "empty_capture/other_thread", empty_capture, OTHER_THREAD },
	{ "event_before_capture/own_thread", event_before_capture, OWN_THREAD },
	{ "event_before_capture/other_thread", event_before_capture, OTHER_THREAD },
	{},
};
