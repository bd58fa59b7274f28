// SPDX-License-Identifier: GPL-2.0
/* What the driver can say about an address. */
#include <string.h>

#include "memory.h"

#define NO_DEVICE (-2)

/* Fields that do not apply stay zero, which is also what the plural call then reports. */
struct facts {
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

static void describe_region(struct facts *facts, const struct region *region, uintptr_t address)
{
	facts->type = CU_MEMORYTYPE_DEVICE;
	facts->context = region->context;
	facts->device = region->block->device;
	facts->device_pointer = address;
	facts->buffer_id = region->buffer_id;
	facts->block_id = region->block->id;
	facts->mapping = region->range;
	if (context_current())
		facts->access = region->access[context_current()->device];
	if (region->context) {
		facts->ipc_capable = true;
		facts->range = region->range;
	}
}

static void describe_host(struct facts *facts, const struct registration *registration,
			  uintptr_t address)
{
	facts->type = CU_MEMORYTYPE_HOST;
	facts->context = registration->context;
	facts->device = registration->context->device;
	facts->device_pointer = registration_alias(registration, address);
	facts->host_pointer = address;
	facts->buffer_id = registration->buffer_id;
	facts->block_id = registration->block_id;
	facts->access = registration->read_only ? CU_MEM_ACCESS_FLAGS_PROT_READ :
						  CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
	facts->range = registration->range;
	facts->mapping = registration->range;
}

static struct facts describe(uintptr_t address)
{
	uintptr_t host = registration_unalias(address) ?: address;
	const struct registration *registration = registration_find(host, 1);
	const struct reservation *reservation = reservation_at(address);
	const struct region *region = region_at(address);
	struct facts facts = { .device = NO_DEVICE };

	if (reservation)
		facts.range = reservation->range;
	if (region)
		describe_region(&facts, region, address);
	else if (registration && !reservation)
		describe_host(&facts, registration, host);
	return facts;
}

struct answer {
	uint64_t value;
	size_t size; /* zero if there is no such attribute */
	bool known;
};

static struct answer answer(const struct facts *facts, CUpointer_attribute attribute)
{
	const size_t word = sizeof(uint64_t), boolean = config.wide_booleans ? sizeof(int) : 1;
	const struct range *range = &facts->range, *mapping = &facts->mapping;
	bool backed = facts->type;

	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		return (struct answer){ (uintptr_t)facts->context, word, backed };
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		return (struct answer){ facts->type, sizeof(int), backed };
	case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
		return (struct answer){ facts->device_pointer, word, backed };
	case CU_POINTER_ATTRIBUTE_HOST_POINTER:
		return (struct answer){ facts->host_pointer, word, facts->host_pointer };
	case CU_POINTER_ATTRIBUTE_BUFFER_ID:
		return (struct answer){ facts->buffer_id, word, facts->buffer_id };
	case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
		return (struct answer){ false, boolean, backed };
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		return (struct answer){ (uint32_t)facts->device, sizeof(int), backed };
	case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
		return (struct answer){ facts->ipc_capable, boolean, backed };
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		return (struct answer){ range->start, word, range->end };
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		return (struct answer){ range->end - range->start, word, range->end };
	case CU_POINTER_ATTRIBUTE_MAPPED:
		return (struct answer){ backed, boolean, range->end };
	case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
		return (struct answer){ 0, word, backed };
	case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
		return (struct answer){ mapping->end - mapping->start, word, backed };
	case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
		return (struct answer){ mapping->start, word, backed };
	case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
		return (struct answer){ facts->block_id, word, backed };
	case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
		return (struct answer){ facts->access, sizeof(int), backed };
	case CU_POINTER_ATTRIBUTE_P2P_TOKENS:
	case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
	case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
		die("pointer attribute %d is not modelled; add it to " __FILE__, attribute);
	default:
		return (struct answer){};
	}
}

/* CUDA runs only on little-endian hosts. */
static void store(void *out, struct answer answer)
{
	memcpy(out, &answer.value, answer.size);
}

static CUresult get_attribute(void *out, CUpointer_attribute attribute, uintptr_t address)
{
	struct facts facts = describe(address);
	struct answer found = answer(&facts, attribute);

	if (!out || !found.known)
		return CUDA_ERROR_INVALID_VALUE;
	if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && !context_current())
		return CUDA_ERROR_INVALID_CONTEXT;
	store(out, found);
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
	return CALL(NEED_HEALTH, get_attribute(data, attribute, ptr));
}

static bool plural_takes(CUpointer_attribute attribute)
{
	return config.plural_attributes || (attribute != CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID &&
					    attribute != CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR &&
					    attribute != CU_POINTER_ATTRIBUTE_MAPPING_SIZE &&
					    attribute != CU_POINTER_ATTRIBUTE_ACCESS_FLAGS);
}

static CUresult get_attributes(unsigned int count, const CUpointer_attribute *attributes,
			       void **out, uintptr_t address)
{
	struct facts facts = describe(address);

	if (!count || !attributes || !out)
		return CUDA_ERROR_INVALID_VALUE;
	for (unsigned int i = 0; i < count; i++)
		if (!out[i] || !plural_takes(attributes[i]) || !answer(&facts, attributes[i]).size)
			return CUDA_ERROR_INVALID_VALUE;
	for (unsigned int i = 0; i < count; i++)
		store(out[i], answer(&facts, attributes[i]));
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned int numAttributes, CUpointer_attribute *attributes,
				void **data, CUdeviceptr ptr)
{
	return CALL(NEED_HEALTH, get_attributes(numAttributes, attributes, data, ptr));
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
