// SPDX-License-Identifier: GPL-2.0
#include "calls.h"

static struct {
	size_t size;
	void *host;
	CUdeviceptr memory;
	CUmemAllocationProp properties;
	CUmemAccessDesc access;
	CUmemGenericAllocationHandle handle;
	CUmodule module;
	CUstream stream;
	CUevent event;
} with;

static void prepare_virtual(enum call call)
{
	with.size = granule();
	with.properties = physical_properties();
	with.access = read_write();
	with.memory = reservation_new(1);
	with.handle = physical_new();
	if (call == MEM_SET_ACCESS)
		MUST(MemMap, with.memory, with.size, 0, with.handle, 0);
	if (call == MEM_UNMAP)
		physical_map(with.memory, with.handle);
}

void call_prepare(enum call call)
{
	/* Small allocations share a block, and the driver might then have no work to do. */
	with.size = 2 * MIB;
	switch (call) {
	case MEM_FREE:
	case POINTER_GET_ATTRIBUTE:
		MUST(MemAlloc, &with.memory, with.size);
		break;
	case MEM_FREE_HOST:
		MUST(MemHostAlloc, &with.host, with.size, 0);
		break;
	case MEM_HOST_REGISTER:
		with.host = host_new(with.size, OLD);
		break;
	case MEM_HOST_UNREGISTER:
		with.host = registered_new(with.size, OLD);
		break;
	case MEM_ADDRESS_RESERVE ... MEM_UNMAP:
		prepare_virtual(call);
		break;
	case MODULE_UNLOAD:
		with.module = module_new(conformance_kernels_image);
		break;
	case STREAM_QUERY:
	case STREAM_SYNCHRONIZE:
	case EVENT_QUERY:
	case EVENT_SYNCHRONIZE:
		with.stream = stream_new();
		MUST(EventCreate, &with.event, CU_EVENT_DISABLE_TIMING);
		MUST(EventRecord, with.event, with.stream);
		MUST(StreamSynchronize, with.stream);
		break;
	default:
		break;
	}
}

CUresult call_make(enum call call)
{
	unsigned long long id = 0;
	CUfunction function;

	switch (call) {
	case MEM_ALLOC:
		return TRY(MemAlloc, &with.memory, with.size);
	case MEM_FREE:
		return TRY(MemFree, with.memory);
	case MEM_HOST_ALLOC:
		return TRY(MemHostAlloc, &with.host, with.size, 0);
	case MEM_FREE_HOST:
		return TRY(MemFreeHost, with.host);
	case MEM_HOST_REGISTER:
		return TRY(MemHostRegister, with.host, with.size, 0);
	case MEM_HOST_UNREGISTER:
		return TRY(MemHostUnregister, with.host);
	case MEM_ADDRESS_RESERVE:
		return TRY(MemAddressReserve, &with.memory, with.size, 0, 0, 0);
	case MEM_ADDRESS_FREE:
		return TRY(MemAddressFree, with.memory, with.size);
	case MEM_CREATE:
		return TRY(MemCreate, &with.handle, with.size, &with.properties, 0);
	case MEM_RELEASE:
		return TRY(MemRelease, with.handle);
	case MEM_MAP:
		return TRY(MemMap, with.memory, with.size, 0, with.handle, 0);
	case MEM_SET_ACCESS:
		return TRY(MemSetAccess, with.memory, with.size, &with.access, 1);
	case MEM_UNMAP:
		return TRY(MemUnmap, with.memory, with.size);
	case POINTER_GET_ATTRIBUTE:
		return TRY(PointerGetAttribute, &id, CU_POINTER_ATTRIBUTE_BUFFER_ID, with.memory);
	case MODULE_LOAD_DATA:
		/* With lazy loading, only the second call reaches the device. */
		return TRY(ModuleLoadData, &with.module, conformance_kernels_image) ?:
			       TRY(ModuleGetFunction, &function, with.module, "conformance_store");
	case MODULE_UNLOAD:
		return TRY(ModuleUnload, with.module);
	case STREAM_CREATE_DESTROY:
		return TRY(StreamCreate, &with.stream, CU_STREAM_NON_BLOCKING) ?:
			       TRY(StreamDestroy, with.stream);
	case STREAM_QUERY:
		return TRY(StreamQuery, with.stream);
	case STREAM_SYNCHRONIZE:
		return TRY(StreamSynchronize, with.stream);
	case EVENT_CREATE_DESTROY:
		return TRY(EventCreate, &with.event, CU_EVENT_DISABLE_TIMING) ?:
			       TRY(EventDestroy, with.event);
	case EVENT_QUERY:
		return TRY(EventQuery, with.event);
	case EVENT_SYNCHRONIZE:
		return TRY(EventSynchronize, with.event);
	case CTX_SYNCHRONIZE:
		return TRY(CtxSynchronize);
	}
	setup_failed("there is no call %d", call);
}
