// SPDX-License-Identifier: GPL-2.0
#include <dlfcn.h>
#include <stdio.h>

#include "driver.h"

void *driver_symbol(const char *name)
{
	static void *library;

	if (!library)
		library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library)
		setup_failed("%s", dlerror());
	return dlsym(library, name);
}

void *driver_entry(const char *name, int version)
{
	static PFN_cuGetProcAddress_v12000 get;
	CUdriverProcAddressQueryResult status;
	void *entry = NULL;
	CUresult result;

	if (!get)
		get = driver_symbol("cuGetProcAddress_v2");
	if (!get)
		setup_failed("the driver is older than CUDA 12");

	set_current_call("cuGetProcAddress", true);
	result = get(name, &entry, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);
	set_current_call(NULL, false);
	/* INVALID_VALUE means that the version is above the driver's own. */
	if (result != CUDA_ERROR_INVALID_VALUE)
		must("cuGetProcAddress", result);
	if (result || !entry)
		cannot_ask("the driver lacks %s of CUDA %d.%d", name, version / 1000,
			   version % 1000 / 10);
	return entry;
}

const char *result_name(CUresult result)
{
#define NAMED(name)                      \
	{                                \
		CUDA_ERROR_##name, #name \
	}
	static const struct {
		CUresult result;
		const char *name;
	} names[] = {
		{ CUDA_SUCCESS, "ok" },
		NAMED(ALREADY_MAPPED),
		NAMED(CAPTURED_EVENT),
		NAMED(CONTEXT_IS_DESTROYED),
		NAMED(GRAPH_EXEC_UPDATE_FAILURE),
		NAMED(HOST_MEMORY_ALREADY_REGISTERED),
		NAMED(HOST_MEMORY_NOT_REGISTERED),
		NAMED(ILLEGAL_ADDRESS),
		NAMED(INVALID_CLUSTER_SIZE),
		NAMED(INVALID_CONTEXT),
		NAMED(INVALID_HANDLE),
		NAMED(INVALID_IMAGE),
		NAMED(INVALID_VALUE),
		NAMED(LAUNCH_FAILED),
		NAMED(LOSSY_QUERY),
		NAMED(NOT_FOUND),
		NAMED(NOT_INITIALIZED),
		NAMED(NOT_PERMITTED),
		NAMED(NOT_READY),
		NAMED(NOT_SUPPORTED),
		NAMED(NO_BINARY_FOR_GPU),
		NAMED(NO_DEVICE),
		NAMED(OPERATING_SYSTEM),
		NAMED(OUT_OF_MEMORY),
		NAMED(STREAM_CAPTURE_IMPLICIT),
		NAMED(STREAM_CAPTURE_INVALIDATED),
		NAMED(STREAM_CAPTURE_UNSUPPORTED),
		NAMED(STUB_LIBRARY),
		NAMED(SYSTEM_DRIVER_MISMATCH),
		NAMED(UNKNOWN),
	};
#undef NAMED
	static char numbers[4][24];
	static unsigned int turn;
	char *number;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (names[i].result == result)
			return names[i].name;
	number = numbers[turn++ % ARRAY_SIZE(numbers)];
	snprintf(number, sizeof(*numbers), "error %d", result);
	return number;
}

void must(const char *call, CUresult result)
{
	if (result)
		setup_failed("%s returned %s", call, result_name(result));
}

bool answer_result(const char *what, CUresult result)
{
	answer("%s=%s", what, result_name(result));
	return !result;
}
