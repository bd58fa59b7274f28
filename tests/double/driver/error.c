// SPDX-License-Identifier: GPL-2.0
/*
 * Names and descriptions of the errors that the double returns, or that tests are likely to inject.
 */
#include "driver.h"

#define ERROR(name, text)                                    \
	{                                                    \
		CUDA_ERROR_##name, "CUDA_ERROR_" #name, text \
	}

static const struct error {
	CUresult result;
	const char *name;
	const char *text;
} errors[] = {
	{ CUDA_SUCCESS, "CUDA_SUCCESS", "no error" },
	ERROR(INVALID_VALUE, "invalid argument"),
	ERROR(OUT_OF_MEMORY, "out of memory"),
	ERROR(NOT_INITIALIZED, "the driver is not initialized"),
	ERROR(DEINITIALIZED, "the driver is shutting down"),
	ERROR(STUB_LIBRARY, "the driver is a stub library"),
	ERROR(DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
	ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
	ERROR(INVALID_DEVICE, "invalid device ordinal"),
	ERROR(INVALID_IMAGE, "invalid kernel image"),
	ERROR(INVALID_CONTEXT, "invalid context"),
	ERROR(NO_BINARY_FOR_GPU, "the image has no code for this device"),
	ERROR(ECC_UNCORRECTABLE, "uncorrectable memory error"),
	ERROR(JIT_COMPILER_NOT_FOUND, "there is no PTX compiler"),
	ERROR(UNSUPPORTED_PTX_VERSION, "the PTX is too new"),
	ERROR(FILE_NOT_FOUND, "file not found"),
	ERROR(OPERATING_SYSTEM, "a system call failed"),
	ERROR(INVALID_HANDLE, "invalid handle"),
	ERROR(ILLEGAL_STATE, "the object is in the wrong state"),
	ERROR(LOSSY_QUERY, "the query would lose information"),
	ERROR(NOT_FOUND, "named symbol not found"),
	ERROR(NOT_READY, "device not ready"),
	ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
	ERROR(LAUNCH_OUT_OF_RESOURCES, "the launch needs too many resources"),
	ERROR(LAUNCH_TIMEOUT, "the launch timed out"),
	ERROR(CONTEXT_IS_DESTROYED, "the context is destroyed"),
	ERROR(HOST_MEMORY_ALREADY_REGISTERED, "part of the range is already registered"),
	ERROR(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
	ERROR(MISALIGNED_ADDRESS, "misaligned address"),
	ERROR(LAUNCH_FAILED, "unspecified launch failure"),
	ERROR(NOT_PERMITTED, "operation not permitted"),
	ERROR(NOT_SUPPORTED, "operation not supported"),
	ERROR(SYSTEM_NOT_READY, "the system is not ready"),
	ERROR(SYSTEM_DRIVER_MISMATCH, "the kernel driver and this library do not match"),
	ERROR(COMPAT_NOT_SUPPORTED_ON_DEVICE, "the device has no forward compatibility"),
	ERROR(STREAM_CAPTURE_UNSUPPORTED, "the call is not allowed during a capture"),
	ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error has invalidated the capture"),
	ERROR(STREAM_CAPTURE_MERGE, "the call would merge two captures"),
	ERROR(STREAM_CAPTURE_UNMATCHED, "the capture began in another stream"),
	ERROR(STREAM_CAPTURE_UNJOINED, "a forked stream has not rejoined the capture"),
	ERROR(STREAM_CAPTURE_ISOLATION, "the capture would depend on work outside it"),
	ERROR(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capture"),
	ERROR(CAPTURED_EVENT, "the event was last recorded in a capture"),
	ERROR(STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
	ERROR(INVALID_CLUSTER_SIZE, "invalid cluster size"),
	ERROR(UNKNOWN, "unknown error"),
};

static CUresult describe(CUresult result, bool by_name, const char **out)
{
	if (!out)
		return CUDA_ERROR_INVALID_VALUE;
	for (size_t i = 0; i < ARRAY_SIZE(errors); i++) {
		if (errors[i].result == result) {
			*out = by_name ? errors[i].name : errors[i].text;
			return CUDA_SUCCESS;
		}
	}
	*out = NULL;
	return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
	return CALL(NEED_INIT_UNLESS_EARLY, describe(error, true, pStr));
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
	return CALL(NEED_INIT_UNLESS_EARLY, describe(error, false, pStr));
}
