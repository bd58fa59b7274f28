// SPDX-License-Identifier: GPL-2.0
/* The devices, which are identical, and the memory in use on each. */
#include <limits.h>
#include <stdio.h>

#include "driver.h"

#define ATTRIBUTE(name, value)                    \
	{                                         \
		CU_DEVICE_ATTRIBUTE_##name, value \
	}

static const struct {
	CUdevice_attribute attribute;
	int value;
} attributes[] = {
	ATTRIBUTE(HANDLE_TYPE_FABRIC_SUPPORTED, 0),
	ATTRIBUTE(MAX_THREADS_PER_BLOCK, MAX_BLOCK_THREADS),
	ATTRIBUTE(MAX_BLOCK_DIM_X, MAX_BLOCK_THREADS),
	ATTRIBUTE(MAX_BLOCK_DIM_Y, MAX_BLOCK_THREADS),
	ATTRIBUTE(MAX_BLOCK_DIM_Z, MAX_BLOCK_Z),
	ATTRIBUTE(MAX_GRID_DIM_X, INT_MAX),
	ATTRIBUTE(MAX_GRID_DIM_Y, MAX_GRID_YZ),
	ATTRIBUTE(MAX_GRID_DIM_Z, MAX_GRID_YZ),
	ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, MAX_SHARED_BYTES),
	ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, MAX_SHARED_BYTES_OPTIN),
	ATTRIBUTE(WARP_SIZE, 32),
	/* Few, so that a grid sized from them strides even over a small tensor. */
	ATTRIBUTE(MULTIPROCESSOR_COUNT, 6),
	ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, 2048),
	ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR, 32),
	ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY / 10),
	ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, COMPUTE_CAPABILITY % 10),
	ATTRIBUTE(COMPUTE_MODE, CU_COMPUTEMODE_DEFAULT),
	ATTRIBUTE(INTEGRATED, 0),
	ATTRIBUTE(UNIFIED_ADDRESSING, 1),
	ATTRIBUTE(PAGEABLE_MEMORY_ACCESS, 0),
	ATTRIBUTE(PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, 0),
	ATTRIBUTE(MEMORY_POOLS_SUPPORTED, 0),
	ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, MAX_SHARED_BYTES_OPTIN + 1024),
	ATTRIBUTE(MAX_REGISTERS_PER_BLOCK, 65536),
	ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536),
	ATTRIBUTE(L2_CACHE_SIZE, 50 * MIB),
	ATTRIBUTE(CLOCK_RATE, 1000000),
	ATTRIBUTE(MEMORY_CLOCK_RATE, 1000000),
};

static size_t taken[MAX_DEVICES];

CUresult device_check(CUdevice device)
{
	return device >= 0 && device < (int)config.devices ? CUDA_SUCCESS :
							     CUDA_ERROR_INVALID_DEVICE;
}

bool device_charge(CUdevice device, size_t size)
{
	if (size > config.memory - taken[device])
		return false;
	taken[device] += size;
	counters.device_bytes += size;
	return true;
}

void device_uncharge(CUdevice device, size_t size)
{
	taken[device] -= size;
	counters.device_bytes -= size;
}

CUresult cuDeviceGetCount(int *count)
{
	return CALL(NEED_INIT, PUT(count, (int)config.devices));
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	return CALL(NEED_INIT, device_check(ordinal) ?: PUT(device, ordinal));
}

static CUresult get_name(char *name, int size)
{
	if (!name || size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(name, (size_t)size, "%s", config.model);
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: get_name(name, len));
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
	return CALL(NEED_INIT,
		    device_check(dev) ?: PUT(uuid, ((CUuuid){ { 0xd, [15] = (char)dev } })));
}

static int attribute_value(CUdevice_attribute attribute)
{
	switch (attribute) {
	case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
		return config.host_pointer;
	case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
		return !config.no_register;
	case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
		return !config.no_register && !config.no_read_only;
	case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
		return !config.no_vmm;
	case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
		return (int)config.numa;
	default:
		break;
	}
	for (size_t i = 0; i < ARRAY_SIZE(attributes); i++)
		if (attributes[i].attribute == attribute)
			return attributes[i].value;
	die("device attribute %d is not modelled; add it to " __FILE__, attribute);
}

static CUresult get_attribute(int *out, CUdevice_attribute attribute)
{
	if (attribute < 1 || attribute >= CU_DEVICE_ATTRIBUTE_MAX ||
	    (attribute == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID && config.driver < 12020))
		return CUDA_ERROR_INVALID_VALUE;
	return PUT(out, attribute_value(attribute));
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: get_attribute(pi, attrib));
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
	return CALL(NEED_INIT, device_check(dev) ?: PUT(bytes, config.memory));
}

static CUresult get_info(size_t *available, size_t *total)
{
	if (available)
		*available = config.memory - taken[context_current()->device];
	if (total)
		*total = config.memory;
	return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
	return CALL(NEED_CONTEXT, get_info(free, total));
}
