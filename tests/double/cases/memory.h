/* SPDX-License-Identifier: GPL-2.0 */
/* Device memory, and copies. */

TEST_F(gpu, a_freed_address_is_reused_at_once_and_holds_junk)
{
	CUdeviceptr hole = device, first;

	MUST(cuMemAlloc(&first, SIZE));
	device = first;
	device_fill(7);
	ASSERT_TRUE(device_holds(7));

	MUST(cuMemFree(hole));
	MUST(cuMemFree(first));
	MUST(cuMemAlloc(&device, SIZE));
	EXPECT_EQ(first, device);
	EXPECT_TRUE(device_holds((char)0xdb));
}

TEST_F(gpu, allocations_are_barely_aligned_and_never_touch)
{
	struct {
		CUdeviceptr at;
		size_t size;
	} live[64] = {};
	unsigned int seed = 1;

	for (int round = 0; round < 2000; round++) {
		int i = rand_r(&seed) % 64;

		if (live[i].at)
			MUST(cuMemFree(live[i].at));
		live[i].size = 1 + rand_r(&seed) % (8 * PAGE);
		MUST(cuMemAlloc(&live[i].at, live[i].size));
		ASSERT_EQ(0, live[i].at & 255);
		for (int j = 0; j < 64; j++)
			MUST(j != i && live[j].at < live[i].at + live[i].size + PAGE &&
			     live[i].at < live[j].at + live[j].size + PAGE);
	}
	MUST(cuMemAlloc(&device, 1));
	EXPECT_EQ(256, device & 511);
}

TEST_F(gpu, allocation_and_free_check_their_arguments)
{
	CUdeviceptr more;

	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&more, SIZE_MAX));
	MUST(cuMemAlloc(&more, 10240 * MIB));
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&more, 10240 * MIB));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemFree(device + 256));
	MUST(cuMemFree(device));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemFree(device));
}

/* Uses a system call, which returns EFAULT where a load would raise a signal. */
static bool host_can_read(uintptr_t address)
{
	int file = memfd_create("probe", 0);
	bool can = syscall(SYS_write, file, address, 1) == 1;

	close(file);
	return can;
}

TEST_F(gpu, device_pointers_fault_on_the_host)
{
	ASSERT_TRUE(host_can_read((uintptr_t)pinned));
	EXPECT_FALSE(host_can_read(device));
	device_fill(1);
	EXPECT_FALSE(host_can_read(device));
	MUST(add(device, SIZE));
	MUST(cuStreamSynchronize(stream));
	EXPECT_FALSE(host_can_read(device));
}

TEST_F(gpu, a_copy_out_of_bounds_is_refused)
{
	const CUresult refused = CUDA_ERROR_INVALID_VALUE;

	EXPECT_EQ(refused, cuMemcpyHtoDAsync(device + 1, pinned, SIZE, stream));
	EXPECT_EQ(refused, cuMemcpyDtoHAsync(pinned, device + SIZE, 1, stream));
	EXPECT_EQ(refused, cuMemcpyDtoDAsync(device, (uintptr_t)pinned, 1, stream));
	EXPECT_EQ(refused, cuMemcpyHtoDAsync(device, (void *)(device + PAGE), 1, stream));
	EXPECT_EQ(CUDA_SUCCESS, cuStreamSynchronize(stream));
}

TEST_F(gpu, host_buffers_are_read_and_written_late)
{
	char *buffers[] = { pinned, map(NULL, SIZE) };

	for (int i = 0; i < 2; i++) {
		memset(buffers[i], 1, SIZE);
		MUST(cuMemcpyHtoDAsync(device, buffers[i], SIZE, stream));
		memset(buffers[i], 2, SIZE);
		MUST(cuStreamSynchronize(stream));

		MUST(cuMemcpyDtoHAsync(buffers[i], device, SIZE, stream));
		memset(buffers[i], 3, SIZE);
		MUST(cuStreamSynchronize(stream));
		EXPECT_TRUE(all(buffers[i], 2, SIZE));
		EXPECT_EQ(2, stats().pinned_copies);
		EXPECT_EQ(2 * i, (int)stats().pageable_copies);
	}
}

TEST_F(gpu, a_large_copy_arrives_whole)
{
	const size_t size = 5 * MIB + 123;
	char *from = map(NULL, size + 1) + 1, *to = map(NULL, size);
	unsigned int seed = 1;
	CUdeviceptr a, b;

	for (size_t i = 0; i < size; i += 97)
		from[i] = (char)rand_r(&seed);
	MUST(cuMemAlloc(&a, size));
	MUST(cuMemAlloc(&b, size));
	MUST(cuMemHostRegister(from, size, 0));
	MUST(cuMemHostRegister(to, size, 0));
	MUST(cuMemcpyHtoDAsync(a, from, size, stream));
	MUST(cuMemcpyDtoDAsync(b, a, size, stream));
	MUST(cuMemcpyDtoHAsync(to, b, size, stream));
	MUST(cuStreamSynchronize(stream));
	EXPECT_EQ(0, memcmp(from, to, size));
}

static void free_under_a_copy(void)
{
	MUST(cuMemcpyHtoDAsync(device + 1, pinned, 1, stream));
	cuMemFree(device);
}

static void free_under_a_kernel(void)
{
	MUST(add(device + 4, 4));
	cuMemFree(device);
}

static void copy_onto_itself(void)
{
	cuMemcpyDtoDAsync(device, device + 1, 2, stream);
}

TEST(misusing_device_memory_aborts)
{
	EXPECT_TRUE(aborts(free_under_a_copy, "cuMemFree"));
	EXPECT_TRUE(aborts(free_under_a_kernel, "cuMemFree"));
	EXPECT_TRUE(aborts(copy_onto_itself, "overlaps"));
}
