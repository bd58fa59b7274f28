// SPDX-License-Identifier: GPL-2.0
/* Pointer attributes and address ranges. */
#include <string.h>

#include "memory.h"

#define NO_DEVICE (-2)

/* Fields that do not apply stay zero, which is what cuPointerGetAttributes() reports for them. */
struct pointer_info {
	CUmemorytype type; /* zero unless there is memory at the address */
	CUcontext context;
	CUdevice device;
	uintptr_t device_pointer;
	uintptr_t host_pointer;
	uint64_t buffer_id;
	uint64_t block_id;
	bool ipc_capable;
	CUmemAccess_flags access; /* of the current device */
	struct range range;
	struct range mapping;
};

static void describe_region(struct pointer_info *info, const struct region *region,
			    uintptr_t address)
{
	info->type = CU_MEMORYTYPE_DEVICE;
	info->context = region->context;
	info->device = region->block->device;
	info->device_pointer = address;
	info->buffer_id = region->buffer_id;
	info->block_id = region->block->id;
	info->mapping = region->range;
	if (context_current())
		info->access = region->access[context_current()->device];
	if (region->context) {
		info->ipc_capable = true;
		info->range = region->range;
	}
}

static void describe_host(struct pointer_info *info, const struct registration *registration,
			  uintptr_t address)
{
	info->type = CU_MEMORYTYPE_HOST;
	info->context = registration->context;
	info->device = registration->context->device;
	info->device_pointer = registration_alias(registration, address);
	info->host_pointer = address;
	info->buffer_id = registration->buffer_id;
	info->block_id = registration->block_id;
	info->access = registration->read_only ? CU_MEM_ACCESS_FLAGS_PROT_READ :
						 CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	info->range = registration->range;
	info->mapping = registration->range;
}

static struct pointer_info describe(uintptr_t address)
{
	uintptr_t host = registration_unalias(address) ?: address;
	const struct registration *registration = registration_find(host, 1);
	const struct reservation *reservation = reservation_at(address);
	const struct region *region = region_at(address);
	struct pointer_info info = { .device = NO_DEVICE };

	if (reservation)
		info.range = reservation->range;
	if (region)
		describe_region(&info, region, address);
	else if (registration && !reservation)
		describe_host(&info, registration, host);
	return info;
}

struct attribute_value {
	uint64_t value;
	size_t size; /* zero if there is no such attribute */
	bool known;
};

static struct attribute_value query_attribute(const struct pointer_info *info,
					      CUpointer_attribute attribute)
{
	const size_t word = sizeof(uint64_t), boolean = config.wide_booleans ? sizeof(int) : 1;
	const struct range *range = &info->range, *mapping = &info->mapping;
	bool backed = info->type;

	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		return (struct attribute_value){ (uintptr_t)info->context, word, backed };
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		return (struct attribute_value){ info->type, sizeof(int), backed };
	case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
		return (struct attribute_value){ info->device_pointer, word, backed };
	case CU_POINTER_ATTRIBUTE_HOST_POINTER:
		return (struct attribute_value){ info->host_pointer, word, info->host_pointer };
	case CU_POINTER_ATTRIBUTE_BUFFER_ID:
		return (struct attribute_value){ info->buffer_id, word, info->buffer_id };
	case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
		return (struct attribute_value){ false, boolean, backed };
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		return (struct attribute_value){ (uint32_t)info->device, sizeof(int), backed };
	case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
		return (struct attribute_value){ info->ipc_capable, boolean, backed };
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		return (struct attribute_value){ range->start, word, range->end };
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		return (struct attribute_value){ range->end - range->start, word, range->end };
	case CU_POINTER_ATTRIBUTE_MAPPED:
		return (struct attribute_value){ backed, boolean, range->end };
	case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
		return (struct attribute_value){ 0, word, backed };
	case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
		return (struct attribute_value){ mapping->end - mapping->start, word, backed };
	case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
		return (struct attribute_value){ mapping->start, word, backed };
	case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
		return (struct attribute_value){ info->block_id, word, backed };
	case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
		return (struct attribute_value){ info->access, sizeof(int), backed };
	case CU_POINTER_ATTRIBUTE_P2P_TOKENS:
	case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
	case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
		die("pointer attribute %d is not modelled; add it to " __FILE__, attribute);
	default:
		return (struct attribute_value){};
	}
}

/* CUDA runs only on little-endian hosts. */
static void store(void *out, struct attribute_value found)
{
	memcpy(out, &found.value, found.size);
}

static CUresult get_attribute(void *out, CUpointer_attribute attribute, uintptr_t address)
{
	struct pointer_info info = describe(address);
	struct attribute_value found = query_attribute(&info, attribute);

	if (!out || !found.known)
		return CUDA_ERROR_INVALID_VALUE;
	if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && !context_current())
		return CUDA_ERROR_INVALID_CONTEXT;
	store(out, found);
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
	return CALL(NEED_NO_FAULT, get_attribute(data, attribute, ptr));
}

static bool batch_query_accepts(CUpointer_attribute attribute)
{
	return config.plural_attributes || (attribute != CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID &&
					    attribute != CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR &&
					    attribute != CU_POINTER_ATTRIBUTE_MAPPING_SIZE &&
					    attribute != CU_POINTER_ATTRIBUTE_ACCESS_FLAGS);
}

static CUresult get_attributes(unsigned int count, const CUpointer_attribute *attributes,
			       void **out, uintptr_t address)
{
	struct pointer_info info = describe(address);

	if (!count || !attributes || !out)
		return CUDA_ERROR_INVALID_VALUE;
	for (unsigned int i = 0; i < count; i++)
		if (!out[i] || !batch_query_accepts(attributes[i]) ||
		    !query_attribute(&info, attributes[i]).size)
			return CUDA_ERROR_INVALID_VALUE;
	for (unsigned int i = 0; i < count; i++)
		store(out[i], query_attribute(&info, attributes[i]));
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned int numAttributes, CUpointer_attribute *attributes,
				void **data, CUdeviceptr ptr)
{
	return CALL(NEED_NO_FAULT, get_attributes(numAttributes, attributes, data, ptr));
}

static CUresult get_address_range(CUdeviceptr *base, size_t *size, const struct region *region)
{
	if (!region)
		return CUDA_ERROR_NOT_FOUND;
	if (base)
		*base = region->range.start;
	if (size)
		*size = region->range.end - region->range.start;
	return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
	return CALL(NEED_CONTEXT, get_address_range(pbase, psize, region_at(dptr)));
}
