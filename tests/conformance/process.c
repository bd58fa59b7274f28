// SPDX-License-Identifier: GPL-2.0
/* Questions about process lifetime: before cuInit, context resets, sticky errors and fork. */
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "process.h"
#include "setup.h"

static void early_queries(int variant)
{
	const char *text = NULL;
	int version = 0;

	answer_result("cuDriverGetVersion", TRY(DriverGetVersion, &version));
	answer_result("cuGetErrorName", TRY(GetErrorName, CUDA_ERROR_INVALID_VALUE, &text));
	answer_result("cuGetErrorString", TRY(GetErrorString, CUDA_ERROR_INVALID_VALUE, &text));
}

enum {
	RESET,
	LAST_RELEASE
};

static void reset_moves_context(int how)
{
	unsigned long long old_id = 0, new_id = 0;
	CUcontext again = NULL;

	setup_context();
	MUST(CtxGetId, context, &old_id);
	MUST(CtxPopCurrent, &again);
	if (how == RESET)
		MUST(DevicePrimaryCtxReset, device);
	else
		MUST(DevicePrimaryCtxRelease, device);
	MUST(DevicePrimaryCtxRetain, &again, device);
	answer("handle=%s", again == context ? "same" : "new");
	MUST(CtxPushCurrent, again);
	MUST(CtxGetId, again, &new_id);
	answer("id=%s", new_id == old_id ? "same" : "new");
}

static CUresult invalidate_a_capture(void)
{
	CUgraph graph = NULL;
	CUresult result;

	MUST(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
	result = TRY(StreamSynchronize, stream);
	TRY(StreamEndCapture, stream, &graph);
	return result;
}

enum {
	ARGUMENT,
	OUT_OF_MEMORY,
	REGISTRATION,
	CAPTURE
};

static void error_sticks(int kind)
{
	CUdeviceptr memory = 0;
	CUfunction function;
	CUresult result;
	char *host;

	setup_context();
	function = store_kernel();
	host = registered_new(MIB, OLD);
	if (kind == ARGUMENT)
		result = TRY(MemAlloc, &memory, 0);
	else if (kind == OUT_OF_MEMORY)
		result = TRY(MemAlloc, &memory, (size_t)1 << 42);
	else if (kind == REGISTRATION)
		result = TRY(MemHostRegister, host, MIB, 0);
	else
		result = invalidate_a_capture();
	if (!result)
		setup_failed("the call that was to fail succeeded");

	answer_result("error", result);
	if (answer_result("then cuMemAlloc", TRY(MemAlloc, &memory, MIB)) &&
	    answer_result("launch", store_launch(function, memory, NEW, 0)))
		answer_result("wait", TRY(StreamSynchronize, stream));
}

/* Returns the child's wait status. */
static int reap(pid_t pid)
{
	int status = 0;

	need(waitpid(pid, &status, 0) == pid, "waitpid");
	return status;
}

/* The driver library is loaded, but not initialised, at the fork. */
static void fork_before_init(int variant)
{
	pid_t pid;

	(void)ENTRY(Init);
	pid = fork_child();
	if (!pid) {
		if (answer_result("child's cuInit", TRY(Init, 0))) {
			setup_context();
			answer_upload("child's copy", host_new(MIB, NEW), MIB);
		}
		_exit(EXIT_SUCCESS);
	}
	answer("child=%s", describe_status(reap(pid)));
	answer_result("parent's cuInit", TRY(Init, 0));
}

static void use_the_gpu(int variant)
{
	setup_context();
	if (device_byte(device_new(MIB, NEW), MIB) != NEW)
		setup_failed("a copy delivered wrong bytes");
	answer("the GPU works");
}

int after_exec(void)
{
	return question_run(&(struct question){ "# after exec", use_the_gpu }, 10) != ANSWERED;
}

static void fork_then_exec(int variant)
{
	char *host;
	pid_t pid;

	setup_context();
	host = registered_new(MIB, OLD);
	pid = fork_child();
	if (!pid) {
		execl("/proc/self/exe", "conformance", "--" EXEC_OPTION, NULL);
		_exit(127);
	}
	answer("child using the GPU=%s", describe_status(reap(pid)));
	answer_upload("parent's copy", host, MIB);
}

enum {
	HOST_ALLOC,
	REGISTERED
};

/* The parent writes while the child lives, which is when a shared page would be copied. */
static void memory_after_fork(int kind)
{
	int started[2], status;
	void *host = NULL;
	char byte;
	pid_t pid;

	setup_context();
	if (kind == HOST_ALLOC)
		MUST(MemHostAlloc, &host, MIB, 0);
	else
		host = registered_new(MIB, OLD);
	memset(host, OLD, MIB);
	need(!pipe(started), "pipe");

	pid = fork_child();
	if (!pid) {
		need(read(started[0], &byte, 1) == 1, "read");
		/* A system call returns EFAULT where a load would crash. */
		if (write(started[1], host, 1) != 1)
			answer("child sees=nothing");
		else
			answer("child sees=%s", byte_name(host_byte(host, MIB)));
		_exit(EXIT_SUCCESS);
	}
	memset(host, NEW, MIB);
	answer_upload("parent's copy", host, MIB);
	need(write(started[1], "", 1) == 1, "write");
	status = reap(pid);
	if (status)
		answer("child=%s", describe_status(status));
}

const struct question process_questions[] = {
	{ "early_queries", early_queries },
	{ "reset_moves_context/reset", reset_moves_context, RESET },
	{ "reset_moves_context/last_release", reset_moves_context, LAST_RELEASE },
	{ "error_sticks/argument", error_sticks, ARGUMENT },
	{ "error_sticks/out_of_memory", error_sticks, OUT_OF_MEMORY },
	{ "error_sticks/registration", error_sticks, REGISTRATION },
	{ "error_sticks/capture", error_sticks, CAPTURE },
	{ "fork_before_init", fork_before_init },
	{ "fork_then_exec", fork_then_exec },
	{ "host_alloc_inherited", memory_after_fork, HOST_ALLOC },
	{ "registration_after_fork", memory_after_fork, REGISTERED },
	{},
};
