/* SPDX-License-Identifier: GPL-2.0 */
/* Virtual memory. */

#define GRANULE (2 * MIB)

static CUmemAllocationProp on_gpu(CUdevice ordinal)
{
	return (CUmemAllocationProp){ .type = CU_MEM_ALLOCATION_TYPE_PINNED,
				      .location = { CU_MEM_LOCATION_TYPE_DEVICE, ordinal } };
}

static CUdeviceptr reserve(size_t size)
{
	CUdeviceptr at;

	MUST(cuMemAddressReserve(&at, size, 0, 0, 0));
	return at;
}

static CUmemGenericAllocationHandle create(size_t size)
{
	CUmemAllocationProp properties = on_gpu(0);
	CUmemGenericAllocationHandle handle;

	MUST(cuMemCreate(&handle, size, &properties, 0));
	return handle;
}

static CUresult grant(CUdeviceptr at, size_t size, CUmemAccess_flags flags)
{
	CUmemAccessDesc access = { on_gpu(0).location, flags };

	return cuMemSetAccess(at, size, &access, 1);
}

static void map_new_memory(CUdeviceptr at, size_t size)
{
	CUmemGenericAllocationHandle handle = create(size);

	MUST(cuMemMap(at, size, 0, handle, 0));
	MUST(cuMemRelease(handle));
	MUST(grant(at, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
}

/* Maps two granules of three, and puts @device across the boundary between them. */
static CUdeviceptr map_two_granules(void)
{
	CUdeviceptr at = reserve(3 * GRANULE);

	map_new_memory(at, GRANULE);
	map_new_memory(at + GRANULE, GRANULE);
	device = at + GRANULE - SIZE / 2;
	return at;
}

static void remap(CUdeviceptr at)
{
	MUST(cuMemUnmap(at, GRANULE));
	map_new_memory(at, GRANULE);
}

TEST_F(gpu, work_spans_adjacent_mappings)
{
	CUdeviceptr at = map_two_granules();

	EXPECT_TRUE(device_holds((char)0xdb));
	device_fill(1);
	MUST(add(device, SIZE));
	EXPECT_TRUE(device_holds(2));
	MUST(cuMemsetD8Async(device, 5, SIZE, stream));
	EXPECT_TRUE(device_holds(5));
	EXPECT_FALSE(host_can_read(device) || host_can_read(at + GRANULE));

	EXPECT_INVALID(cuMemsetD8Async(at + 1, 0, 2 * GRANULE, stream));
	EXPECT_INVALID(cuMemcpyDtoHAsync(pinned, at + 2 * GRANULE - 1, 2, stream));
	MUST(add(at + 2 * GRANULE - 4, 8));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
}

TEST_F(gpu, untouched_mappings_cost_nothing)
{
	const size_t size = 8192 * MIB, chunk = 64 * MIB;
	CUdeviceptr at = reserve(2 * size);
	struct rusage before, after;

	getrusage(RUSAGE_SELF, &before);
	for (size_t done = 0; done < size; done += chunk)
		map_new_memory(at + done, chunk);
	device = at + size - SIZE;
	device_fill(1);
	getrusage(RUSAGE_SELF, &after);
	EXPECT_GT(32 << 10, after.ru_maxrss - before.ru_maxrss);
	EXPECT_EQ(size + SIZE, stats().device_bytes);
	MUST(cuMemUnmap(at, size));
	EXPECT_EQ(SIZE, stats().device_bytes);
}

TEST_F(gpu, reserving_checks_its_arguments)
{
	CUdeviceptr at;

	EXPECT_INVALID(cuMemAddressReserve(&at, 0, 0, 0, 0));
	EXPECT_INVALID(cuMemAddressReserve(&at, PAGE + 1, 0, 0, 0));
	EXPECT_INVALID(cuMemAddressReserve(&at, GRANULE, 3 * GRANULE, 0, 0));
	EXPECT_INVALID(cuMemAddressReserve(&at, GRANULE, 0, 1, 0));
	EXPECT_INVALID(cuMemAddressReserve(&at, GRANULE, 0, 0, 1));
	EXPECT_ERROR(OUT_OF_MEMORY, cuMemAddressReserve(&at, -GRANULE, 0, 0, 0));
	MUST(cuMemAddressReserve(&at, 2 * GRANULE, 1024 * MIB, 0, 0));
	EXPECT_EQ(0, at & (1024 * MIB - 1));

	EXPECT_INVALID(cuMemAddressFree(at, GRANULE));
	EXPECT_INVALID(cuMemAddressFree(at + GRANULE, GRANULE));
	map_new_memory(at + GRANULE, GRANULE);
	EXPECT_INVALID(cuMemAddressFree(at, 2 * GRANULE));
	EXPECT_INVALID(cuMemFree(at + GRANULE));
	MUST(cuMemUnmap(at + GRANULE, GRANULE));
	MUST(cuMemAddressFree(at, 2 * GRANULE));
	EXPECT_EQ(at, reserve(2 * GRANULE));
}

TEST_F(gpu, creating_checks_its_arguments)
{
	CUmemAllocationProp good = on_gpu(0), absent = on_gpu(1),
			    untyped = { .location = good.location };
	CUmemGenericAllocationHandle handle;

	EXPECT_INVALID(cuMemCreate(&handle, 0, &good, 0));
	EXPECT_INVALID(cuMemCreate(&handle, GRANULE + PAGE, &good, 0));
	EXPECT_INVALID(cuMemCreate(&handle, GRANULE, &good, 1));
	EXPECT_INVALID(cuMemCreate(&handle, GRANULE, &untyped, 0));
	EXPECT_ERROR(INVALID_DEVICE, cuMemCreate(&handle, GRANULE, &absent, 0));
	EXPECT_ERROR(OUT_OF_MEMORY, cuMemCreate(&handle, 16384 * MIB, &good, 0));
}

TEST_F(gpu, mapping_checks_its_arguments)
{
	const size_t size = 2 * GRANULE;
	CUmemGenericAllocationHandle handle = create(size);
	CUdeviceptr at = reserve(2 * size);

	EXPECT_INVALID(cuMemMap(at + PAGE, size, 0, handle, 0));
	EXPECT_INVALID(cuMemMap(at, size, GRANULE, handle, 0));
	EXPECT_INVALID(cuMemMap(at, size, 0, handle, 1));
	EXPECT_INVALID(cuMemMap(at, 2 * size, 0, handle, 0));
	EXPECT_INVALID(cuMemMap(at + 3 * GRANULE, size, 0, handle, 0));
	EXPECT_INVALID(cuMemMap(at - size, size, 0, handle, 0));
	EXPECT_ERROR(NOT_SUPPORTED, cuMemMap(at, GRANULE, 0, handle, 0));
	MUST(cuMemMap(at, size, 0, handle, 0));
	EXPECT_INVALID(cuMemMap(at + GRANULE, size, 0, handle, 0));

	EXPECT_INVALID(grant(at, size + GRANULE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
	EXPECT_INVALID(grant(at, size, 2));
	EXPECT_INVALID(cuMemUnmap(at, GRANULE));
	EXPECT_INVALID(cuMemUnmap(at + GRANULE, GRANULE));
	EXPECT_INVALID(cuMemUnmap(at, size + GRANULE));
	EXPECT_INVALID(cuMemUnmap(device, SIZE));
	MUST(cuMemRelease(handle));
	EXPECT_INVALID(cuMemRelease(handle));
	EXPECT_INVALID(cuMemMap(at + size, size, 0, handle, 0));
}

TEST_F(gpu, memory_lasts_until_its_last_handle_and_mapping_go)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr at = reserve(2 * GRANULE);

	map_new_memory(at, GRANULE);
	device = at;
	device_fill(7);
	MUST(cuMemRetainAllocationHandle(&handle, (void *)(at + 100)));
	MUST(cuMemUnmap(at, GRANULE));
	EXPECT_EQ(1, stats().handles);

	device = at + GRANULE;
	MUST(cuMemMap(device, GRANULE, 0, handle, 0));
	MUST(cuMemRelease(handle));
	EXPECT_INVALID(cuMemcpyDtoHAsync(pinned, device, 1, stream));
	MUST(grant(device, GRANULE, CU_MEM_ACCESS_FLAGS_PROT_READ));
	EXPECT_TRUE(device_holds(7));
	EXPECT_EQ(SIZE + GRANULE, stats().device_bytes);
	MUST(cuMemUnmap(device, GRANULE));
	EXPECT_EQ(SIZE, stats().device_bytes);
}

TEST_F(gpu, a_read_only_mapping_is_never_written)
{
	CUdeviceptr at = map_two_granules();
	unsigned long long flags;
	CUmemLocation location = on_gpu(0).location;

	MUST(grant(at, GRANULE, CU_MEM_ACCESS_FLAGS_PROT_READ));
	MUST(cuMemGetAccess(&flags, &location, at));
	EXPECT_EQ(CU_MEM_ACCESS_FLAGS_PROT_READ, flags);
	EXPECT_INVALID(cuMemcpyHtoDAsync(at, pinned, 1, stream));
	EXPECT_INVALID(cuMemsetD8Async(at, 0, 1, stream));
	MUST(add(at, 4));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
}

TEST_F(gpu, virtual_memory_left_at_the_last_release_is_a_leak)
{
	map_two_granules();
	create(GRANULE);
	MUST(cuDevicePrimaryCtxRelease(0));
	EXPECT_EQ(4 + 4, stats().leaked);
	EXPECT_EQ(0,
		  stats().mappings + stats().reservations + stats().handles + stats().device_bytes);
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
}

/* The copy starts in the mapping before. */
static void unmap_under_a_copy(void)
{
	CUdeviceptr at = map_two_granules();

	MUST(cuMemcpyHtoDAsync(device, pinned, SIZE, stream));
	MUST(cuMemUnmap(at + GRANULE, GRANULE));
}

static void revoke_under_a_kernel(void)
{
	CUdeviceptr at = map_two_granules();

	MUST(add(at, 4));
	MUST(grant(at, GRANULE, CU_MEM_ACCESS_FLAGS_PROT_NONE));
}

TEST(changing_a_mapping_under_queued_work_aborts)
{
	EXPECT_TRUE(aborts(unmap_under_a_copy, "cuMemUnmap"));
	EXPECT_TRUE(aborts(revoke_under_a_kernel, "cuMemSetAccess"));
}
