// SPDX-License-Identifier: GPL-2.0
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <linux/magic.h>

#include "conformance_kernels.h"
#include "setup.h"

CUdevice device;
CUcontext context;
CUstream stream;

void setup_context(void)
{
	MUST(Init, 0);
	MUST(DeviceGet, &device, 0);
	MUST(DevicePrimaryCtxRetain, &context, device);
	MUST(CtxPushCurrent, context);
	stream = stream_new();
}

int device_attribute(CUdevice_attribute attribute)
{
	int value = 0;

	MUST(DeviceGetAttribute, &value, attribute, device);
	return value;
}

CUstream stream_new(void)
{
	CUstream made = NULL;

	MUST(StreamCreate, &made, CU_STREAM_NON_BLOCKING);
	return made;
}

void need(bool done, const char *call)
{
	if (!done)
		setup_failed("%s failed with %s", call,
			     strerrorname_np(errno) ?: "an unknown errno");
}

size_t page_size(void)
{
	return sysconf(_SC_PAGESIZE);
}

char *host_new(size_t size, int byte)
{
	char *host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	need(host != MAP_FAILED, "mmap");
	return memset(host, byte, size);
}

char *registered_new(size_t size, int byte)
{
	char *host = host_new(size, byte);

	MUST(MemHostRegister, host, size, 0);
	return host;
}

static bool is_on_disk(const char *dir)
{
	struct statfs fs;

	return dir && !statfs(dir, &fs) && fs.f_type != TMPFS_MAGIC && fs.f_type != RAMFS_MAGIC;
}

int disk_file(size_t size, int byte)
{
	const char *dirs[] = { getenv("TMPDIR"), "/var/tmp", "." };
	char path[PATH_MAX];

	for (size_t i = 0; i < ARRAY_SIZE(dirs); i++) {
		int fd;

		if (!is_on_disk(dirs[i]))
			continue;
		snprintf(path, sizeof(path), "%s/gmm-conformance.XXXXXX", dirs[i]);
		fd = mkstemp(path);
		if (fd < 0)
			continue;
		unlink(path);
		need(write(fd, host_new(size, byte), size) == (ssize_t)size, "write");
		return fd;
	}
	cannot_ask("TMPDIR names no writable directory on a disk");
}

int host_byte(const void *host, size_t size)
{
	const unsigned char *bytes = host;

	return memcmp(bytes, bytes + 1, size - 1) ? MIXED : *bytes;
}

const char *byte_name(int byte)
{
	return byte == BLANK ? "blank" : byte == OLD ? "old" : byte == NEW ? "new" : "other";
}

CUdeviceptr device_new(size_t size, int byte)
{
	CUdeviceptr made = 0;

	MUST(MemAlloc, &made, size);
	device_fill(made, size, byte);
	return made;
}

/* The helpers' own buffers are never unmapped, so they leave no holes for a question to find. */
void device_fill(CUdeviceptr to, size_t size, int byte)
{
	char *host = host_new(size, byte);

	MUST(MemcpyHtoDAsync, to, host, size, stream);
	MUST(StreamSynchronize, stream);
}

int device_byte(CUdeviceptr from, size_t size)
{
	char *host = host_new(size, 0);

	MUST(MemcpyDtoHAsync, host, from, size, stream);
	MUST(StreamSynchronize, stream);
	return host_byte(host, size);
}

void answer_upload(const char *what, const void *host, size_t size)
{
	CUdeviceptr to = device_new(size, BLANK);
	CUresult result = TRY(MemcpyHtoDAsync, to, host, size, stream);

	if (!result)
		result = TRY(StreamSynchronize, stream);
	answer("%s=%s", what, result ? result_name(result) : byte_name(device_byte(to, size)));
}

CUmodule module_new(const void *image)
{
	CUmodule module = NULL;

	MUST(ModuleLoadData, &module, image);
	return module;
}

CUfunction store_kernel(void)
{
	static CUfunction function;

	if (!function) {
		CUmodule module = module_new(conformance_kernels_image);

		MUST(ModuleGetFunction, &function, module, "conformance_store");
	}
	return function;
}

CUresult store_launch(CUfunction function, CUdeviceptr to, int byte, uint64_t ns)
{
	struct store_args args = { (uint8_t *)to, ns, byte };
	uint64_t count = 1;
	void *params[] = { &count, &args };

	return TRY(LaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, stream, params, NULL);
}

CUDA_MEMCPY3D copy_params(CUdeviceptr to, CUdeviceptr from, const void *host, size_t size)
{
	return (CUDA_MEMCPY3D){
		.srcMemoryType = host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
		.srcHost = host,
		.srcDevice = from,
		.dstMemoryType = CU_MEMORYTYPE_DEVICE,
		.dstDevice = to,
		.WidthInBytes = size,
		.Height = 1,
		.Depth = 1,
	};
}

CUresult replay(CUgraphExec exec)
{
	return TRY(GraphLaunch, exec, stream) ?: TRY(StreamSynchronize, stream);
}

CUmemAllocationProp physical_properties(void)
{
	if (!device_attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
		cannot_ask("the device has no virtual memory management");
	return (CUmemAllocationProp){
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device },
	};
}

CUmemAccessDesc read_write(void)
{
	return (CUmemAccessDesc){
		.location = physical_properties().location,
		.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
	};
}

size_t granule(void)
{
	CUmemAllocationProp properties = physical_properties();
	size_t size = 0;

	MUST(MemGetAllocationGranularity, &size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
	return size;
}

CUdeviceptr reservation_new(size_t granules)
{
	size_t size = granule();
	CUdeviceptr base = 0;

	MUST(MemAddressReserve, &base, granules * size, size, 0, 0);
	return base;
}

CUmemGenericAllocationHandle physical_new(void)
{
	CUmemAllocationProp properties = physical_properties();
	CUmemGenericAllocationHandle handle = 0;
	size_t size = granule();

	MUST(MemCreate, &handle, size, &properties, 0);
	return handle;
}

void physical_map(CUdeviceptr at, CUmemGenericAllocationHandle handle)
{
	CUmemAccessDesc access = read_write();
	size_t size = granule();

	MUST(MemMap, at, size, 0, handle, 0);
	MUST(MemSetAccess, at, size, &access, 1);
}
