/* SPDX-License-Identifier: GPL-2.0 */
/* Synchronous copies, memsets, and host memory that the driver allocates or a kernel uses. */

TEST_F(gpu, a_pageable_upload_returns_before_it_arrives)
{
	char *pageable = memset(map(NULL, SIZE), 1, SIZE);

	device_fill(9);
	mark(NULL, 0);
	MUST(cuMemcpyHtoD(device, pageable, SIZE));
	EXPECT_TRUE(pinned[0]);
	memset(pageable, 2, SIZE);
	EXPECT_TRUE(device_holds(9));
	MUST(cuStreamSynchronize(NULL));
	EXPECT_TRUE(device_holds(1));
}

TEST_F(gpu, other_synchronous_copies_wait_unless_they_stay_on_the_device)
{
	CUdeviceptr other;

	MUST(cuMemcpyHtoD(device, memset(pinned, 1, SIZE), SIZE));
	EXPECT_TRUE(device_holds(1));
	MUST(cuMemAlloc(&other, SIZE));
	MUST(cuMemsetD8(other, 2, SIZE));
	MUST(cuMemcpyDtoD(device, other, SIZE));
	EXPECT_TRUE(device_holds(1));
	MUST(cuMemcpyDtoH(pinned, device, SIZE));
	EXPECT_TRUE(all(pinned, 2, SIZE));
}

TEST_F(gpu, a_memset_sets_whole_aligned_elements)
{
	device_fill(0);
	EXPECT_INVALID(cuMemsetD32Async(device + 2, 0, 1, stream));
	EXPECT_INVALID(cuMemsetD32Async(device, 0, SIZE_MAX / 4 + 2, stream));
	EXPECT_INVALID(cuMemsetD16Async(device, 0, SIZE / 2 + 1, stream));
	MUST(cuMemsetD32Async(device, 0x64636261, 3, stream));
	MUST(cuMemsetD16Async(device + 2, 0x7978, 3, stream));
	MUST(cuMemsetD8Async(device + 11, '!', 1, stream));
	MUST(cuMemcpyAsync((uintptr_t)pinned, device, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	EXPECT_STREQ("abxyxyxyabc!", pinned);
}

static char *host_alloc(unsigned int flags)
{
	void *memory;

	MUST(cuMemHostAlloc(&memory, SIZE, flags));
	return memory;
}

static CUdeviceptr alias_of(void *host)
{
	CUdeviceptr alias;

	MUST(cuMemHostGetDevicePointer(&alias, host, 0));
	return alias;
}

TEST_F(gpu, the_drivers_host_memory_is_no_registration)
{
	char *host = host_alloc(0);
	unsigned int flags;
	void *none;

	EXPECT_INVALID(cuMemHostRegister(host, SIZE, 0));
	EXPECT_INVALID(cuMemHostUnregister(host));
	EXPECT_INVALID(cuMemFreeHost(pinned));
	EXPECT_INVALID(cuMemFreeHost(host + 1));
	MUST(cuMemHostGetFlags(&flags, host));
	EXPECT_EQ(CU_MEMHOSTALLOC_DEVICEMAP, flags);
	EXPECT_EQ(CUDA_SUCCESS, cuMemHostAlloc(&none, 0, 0));
	MUST(cuMemcpyHtoD(device, host, SIZE));
	EXPECT_EQ(1, stats().pinned_copies);
	MUST(cuMemFreeHost(host));
	EXPECT_EQ(0, stats().host_allocations);
}

TEST_F(gpu, a_kernel_reaches_host_memory_at_the_drivers_address_for_it)
{
	char *plain = host_alloc(0), *combined = host_alloc(CU_MEMHOSTALLOC_WRITECOMBINED);

	plain[0] = 0;
	combined[0] = 0;
	EXPECT_EQ((uintptr_t)plain, alias_of(plain));
	EXPECT_FALSE(host_can_read(alias_of(combined)) || host_can_read(alias_of(pinned)));
	MUST(add(alias_of(plain), 4));
	MUST(add(alias_of(combined), 4));
	MUST(add(alias_of(pinned + 4), 4));
	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(plain[0] && combined[0] && pinned[4]);
}

static void free_host_under_a_kernel(void)
{
	char *host = host_alloc(0);

	MUST(add(alias_of(host), 4));
	cuMemFreeHost(host);
}

TEST(freeing_host_memory_under_queued_work_aborts)
{
	EXPECT_TRUE(aborts(free_host_under_a_kernel, "cuMemFreeHost"));
}
