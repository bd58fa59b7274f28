// SPDX-License-Identifier: GPL-2.0
/*
 * Which calls wait for queued work. A call has waited if a slow kernel has ended when it returns.
 */
#include <string.h>

#include "calls.h"

/* Far longer than any of these calls takes by itself. */
#define BUSY_NS 500000000

/* Polled instead of the stream, on which the call may queue work of its own. */
static CUevent after_kernel;

static bool is_busy(void)
{
	CUresult result = DRIVER_CALL(EventQuery, true, after_kernel);

	if (result != CUDA_ERROR_NOT_READY)
		must("cuEventQuery", result);
	return result == CUDA_ERROR_NOT_READY;
}

static void make_busy(void)
{
	MUST(EventCreate, &after_kernel, CU_EVENT_DISABLE_TIMING);
	must("cuLaunchKernel", store_launch(store_kernel(), 0, 0, BUSY_NS));
	MUST(EventRecord, after_kernel, stream);
	if (!is_busy())
		cannot_ask("launches block, as they do with CUDA_LAUNCH_BLOCKING");
}

static bool answer_wait(CUresult result)
{
	if (!answer_result("result", result))
		return false;
	answer("waited=%s", is_busy() ? "no" : "yes");
	return true;
}

static void call_waits(int call)
{
	setup_context();
	call_prepare(call);
	make_busy();
	answer_wait(call_make(call));
}

static void unregister_in_use(int variant)
{
	CUdeviceptr to;
	char *host;

	setup_context();
	host = registered_new(MIB, OLD);
	to = device_new(MIB, BLANK);
	make_busy();
	MUST(MemcpyHtoDAsync, to, host, MIB, stream);
	answer_wait(TRY(MemHostUnregister, host));
	if (answer_result("copy", TRY(StreamSynchronize, stream)))
		answer("arrived=%s", byte_name(device_byte(to, MIB)));
}

/* A driver stages small copies and large ones differently. */
static void pageable_upload(int size)
{
	CUdeviceptr to;
	char *host;

	setup_context();
	host = host_new(size, OLD);
	to = device_new(size, BLANK);
	make_busy();
	if (!answer_wait(TRY(MemcpyHtoDAsync, to, host, size, stream)))
		return;
	memset(host, NEW, size);
	MUST(StreamSynchronize, stream);
	answer("source read=%s", device_byte(to, size) == OLD ? "in the call" : "later");
}

static void pageable_download(int size)
{
	CUdeviceptr from;
	CUresult result;
	bool written;
	char *host;

	setup_context();
	host = host_new(size, BLANK);
	from = device_new(size, NEW);
	make_busy();
	result = TRY(MemcpyDtoHAsync, host, from, size, stream);
	written = host_byte(host, size) == NEW;
	if (answer_wait(result))
		answer("written=%s", written ? "in the call" : "later");
}

const struct question wait_questions[] = {
	{ "register_waits/cuMemHostRegister", call_waits, MEM_HOST_REGISTER },
	{ "register_waits/cuMemHostUnregister", call_waits, MEM_HOST_UNREGISTER },
	{ "register_waits/unregister_in_use", unregister_in_use },
	{ "pageable_waits/small_upload", pageable_upload, 4096 },
	{ "pageable_waits/large_upload", pageable_upload, 16 * MIB },
	{ "pageable_waits/download", pageable_download, MIB },
	{ "free_waits/cuMemFree", call_waits, MEM_FREE },
	{ "free_waits/cuMemFreeHost", call_waits, MEM_FREE_HOST },
	{ "free_waits/cuMemSetAccess", call_waits, MEM_SET_ACCESS },
	{ "free_waits/cuMemUnmap", call_waits, MEM_UNMAP },
	{},
};
