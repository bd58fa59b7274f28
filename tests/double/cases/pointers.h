/* SPDX-License-Identifier: GPL-2.0 */
/* Pointer attributes. */

#define ATTRIBUTE(name, at) attribute(CU_POINTER_ATTRIBUTE_##name, at)
#define QUERY_FAILED UINT64_MAX

static uint64_t attribute(CUpointer_attribute which, CUdeviceptr at)
{
	uint64_t value = 0;

	return cuPointerGetAttribute(&value, which, at) ? QUERY_FAILED : value;
}

TEST_F(gpu, an_allocation_is_described_from_any_thread)
{
	CUdeviceptr inside = device + 5;

	MUST(cuCtxPopCurrent(NULL));
	EXPECT_EQ((uintptr_t)context, ATTRIBUTE(CONTEXT, inside));
	EXPECT_EQ(CU_MEMORYTYPE_DEVICE, ATTRIBUTE(MEMORY_TYPE, inside));
	EXPECT_EQ(0, ATTRIBUTE(DEVICE_ORDINAL, inside));
	EXPECT_EQ(0, ATTRIBUTE(IS_MANAGED, inside));
	EXPECT_EQ(1, ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE, inside));
	EXPECT_EQ(device, ATTRIBUTE(RANGE_START_ADDR, inside));
	EXPECT_EQ(SIZE, ATTRIBUTE(RANGE_SIZE, inside));
	EXPECT_EQ(QUERY_FAILED, ATTRIBUTE(HOST_POINTER, inside));
	EXPECT_EQ(CU_MEMORYTYPE_HOST, ATTRIBUTE(MEMORY_TYPE, (uintptr_t)pinned));
}

TEST_F(gpu, a_reused_address_has_a_new_buffer_id)
{
	uint64_t id = ATTRIBUTE(BUFFER_ID, device);
	CUdeviceptr again;

	MUST(cuMemFree(device));
	EXPECT_EQ(QUERY_FAILED, ATTRIBUTE(BUFFER_ID, device));
	MUST(cuMemAlloc(&again, SIZE));
	ASSERT_EQ(device, again);
	EXPECT_NE(id, ATTRIBUTE(BUFFER_ID, device));
}

TEST_F(gpu, a_range_is_the_reservation_and_not_the_mapping)
{
	CUdeviceptr at = map_two_granules(), second = at + GRANULE, hole = at + 2 * GRANULE, base;
	size_t size;

	EXPECT_EQ(at, ATTRIBUTE(RANGE_START_ADDR, second));
	EXPECT_EQ(3 * GRANULE, ATTRIBUTE(RANGE_SIZE, second));
	EXPECT_EQ(second, ATTRIBUTE(MAPPING_BASE_ADDR, second + 1));
	EXPECT_EQ(GRANULE, ATTRIBUTE(MAPPING_SIZE, second));
	EXPECT_EQ(0, ATTRIBUTE(CONTEXT, second));
	EXPECT_EQ(0, ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE, second));
	EXPECT_NE(ATTRIBUTE(BUFFER_ID, at), ATTRIBUTE(BUFFER_ID, second));
	EXPECT_EQ(1, ATTRIBUTE(MAPPED, second));
	EXPECT_EQ(0, ATTRIBUTE(MAPPED, hole));

	MUST(cuMemGetAddressRange(&base, &size, second + 1));
	EXPECT_TRUE(base == second && size == GRANULE);
	EXPECT_ERROR(NOT_FOUND, cuMemGetAddressRange(&base, &size, hole));
}

TEST_F(gpu, only_get_attributes_accepts_an_unknown_pointer)
{
	CUpointer_attribute which[] = { CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
					CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL };
	int type = 9, ordinal = 9;
	void *out[] = { &type, &ordinal };

	EXPECT_EQ(QUERY_FAILED, ATTRIBUTE(MEMORY_TYPE, (uintptr_t)&type));
	MUST(cuPointerGetAttributes(2, which, out, (uintptr_t)&type));
	EXPECT_EQ(0, type);
	EXPECT_GT(0, ordinal);
	MUST(cuPointerGetAttributes(2, which, out, device));
	EXPECT_TRUE(type == CU_MEMORYTYPE_DEVICE && ordinal == 0);
}
