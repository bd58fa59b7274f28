// SPDX-License-Identifier: GPL-2.0
/*
 * Memory that processes share. An export is a new description of the block's memfd, whose owner is
 * the exporter and whose offset is the device. An import counts against the importer's device
 * memory too.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "memory.h"

static CUresult export(int *out, struct block *block, CUmemAllocationHandleType type,
		       unsigned long long flags)
{
	char path[32];

	if (!out || !block || block->fd < 0 || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
	    flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (block->imported && config.no_reexport)
		return CUDA_ERROR_NOT_SUPPORTED;
	block_touch(block);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", block->fd);
	*out = open(path, O_RDWR);
	if (*out < 0)
		return CUDA_ERROR_OPERATING_SYSTEM;
	if (fcntl(*out, F_SETOWN, getpid()) || lseek(*out, block->device, SEEK_SET) < 0)
		die("fcntl: %m");
	return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
				      CUmemAllocationHandleType handleType,
				      unsigned long long flags)
{
	return CALL(NEED_NO_FAULT,
		    vmm_check() ?:
				  export(shareableHandle, mapping_block(handle), handleType, flags));
}

static CUresult import(CUmemGenericAllocationHandle *out, int fd, CUmemAllocationHandleType type)
{
	const CUdevice device = (CUdevice)lseek(fd, 0, SEEK_CUR);
	struct block *block;
	struct stat st;
	int own;

	if (!out || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(fd, &st) ||
	    !st.st_size || st.st_size % config.granule || device_check(device))
		return CUDA_ERROR_INVALID_VALUE;
	if (!config.export_outlives && fcntl(fd, F_GETOWN) <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	block = block_new(device, st.st_size);
	if (!block)
		return CUDA_ERROR_OUT_OF_MEMORY;
	block->imported = true;
	block_touch(block);
	own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (own < 0)
		die("fcntl: %m");
	return mapping_add_block(block, own, out);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
					CUmemAllocationHandleType shHandleType)
{
	return CALL(NEED_NO_FAULT,
		    vmm_check() ?: import(handle, (int)(intptr_t)osHandle, shHandleType));
}

static CUresult get_properties(CUmemAllocationProp *out, const struct block *block)
{
	if (!out || !block)
		return CUDA_ERROR_INVALID_VALUE;
	*out = (CUmemAllocationProp){ .type = CU_MEM_ALLOCATION_TYPE_PINNED,
				      .requestedHandleTypes =
					      block->fd < 0 ?
						      CU_MEM_HANDLE_TYPE_NONE :
						      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
				      .location = { CU_MEM_LOCATION_TYPE_DEVICE, block->device },
				      .allocFlags.gpuDirectRDMACapable = block->rdma };
	return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
						CUmemGenericAllocationHandle handle)
{
	return CALL(NEED_NO_FAULT, get_properties(prop, mapping_block(handle)));
}
