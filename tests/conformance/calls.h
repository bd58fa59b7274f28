/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Calls that may wait for the device or disturb a capture. Preparing a call is separate from making
 * it, so that a question can make it while nothing else touches the driver.
 */
#ifndef CALLS_H
#define CALLS_H

#include "setup.h"

enum call {
	MEM_ALLOC,
	MEM_FREE,
	MEM_HOST_ALLOC,
	MEM_FREE_HOST,
	MEM_HOST_REGISTER,
	MEM_HOST_UNREGISTER,
	MEM_ADDRESS_RESERVE,
	MEM_ADDRESS_FREE,
	MEM_CREATE,
	MEM_RELEASE,
	MEM_MAP,
	MEM_SET_ACCESS,
	MEM_UNMAP,
	POINTER_GET_ATTRIBUTE,
	MODULE_LOAD_DATA,
	MODULE_UNLOAD,
	STREAM_CREATE_DESTROY,
	STREAM_QUERY,
	STREAM_SYNCHRONIZE,
	EVENT_CREATE_DESTROY,
	EVENT_QUERY,
	EVENT_SYNCHRONIZE,
	CTX_SYNCHRONIZE,
};

/* Creates new operands, which no work uses, for one call_make(). */
void call_prepare(enum call call);
CUresult call_make(enum call call);

#endif /* CALLS_H */
