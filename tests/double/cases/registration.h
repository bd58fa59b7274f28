/* SPDX-License-Identifier: GPL-2.0 */
/* Registered host memory. */

#define NOBODY 65534

#define SKIP_IF_UNBOUND()                                                         \
	do {                                                                      \
		if (stats().unbound_registrations)                                \
			SKIP(return, "io_uring or RLIMIT_MEMLOCK refuses a pin"); \
	} while (0)

TEST_F(gpu, registrations_exclude_each_other_by_page)
{
	char *memory = map(NULL, SIZE);

	MUST(cuMemHostRegister(memory + PAGE + 100, 100, 0));
	EXPECT_EQ(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
		  cuMemHostRegister(memory + PAGE + 200, 100, 0));
	EXPECT_EQ(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
		  cuMemHostRegister(memory, PAGE + 1, 0));
	EXPECT_EQ(CUDA_SUCCESS, cuMemHostRegister(memory, PAGE, 0));
	EXPECT_EQ(3, stats().registrations);
	EXPECT_EQ(SIZE + 100 + PAGE, stats().registered_bytes);
}

TEST_F(gpu, registration_needs_mapped_host_memory)
{
	char *memory = map(NULL, SIZE);

	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister(memory, 0, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister(memory, SIZE_MAX, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister((void *)device, PAGE, 0));
	munmap(memory + PAGE, PAGE);
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister(memory, SIZE, 0));
	EXPECT_EQ(1, stats().register_calls);
}

TEST_F(gpu, unregister_needs_the_base_but_no_context)
{
	MUST(cuCtxPopCurrent(NULL));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemHostUnregister(pinned + 1));
	EXPECT_EQ(CUDA_SUCCESS, cuMemHostUnregister(pinned));
	EXPECT_EQ(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(pinned));
	EXPECT_EQ(0, stats().registered_bytes);
}

TEST_F(gpu, a_copy_cannot_cross_a_registrations_edge)
{
	const CUresult refused = CUDA_ERROR_INVALID_VALUE;
	char *memory = map(NULL, SIZE);

	MUST(cuMemHostRegister(memory + PAGE, PAGE, 0));
	MUST(cuMemHostRegister(memory + 2 * PAGE, 100, 0));
	EXPECT_EQ(refused, cuMemcpyHtoDAsync(device, memory, PAGE + 1, stream));
	EXPECT_EQ(refused, cuMemcpyHtoDAsync(device, memory + PAGE, PAGE + 1, stream));
	EXPECT_EQ(refused, cuMemcpyDtoHAsync(memory + 2 * PAGE, device, 101, stream));
	EXPECT_EQ(CUDA_SUCCESS, cuMemcpyHtoDAsync(device, memory, PAGE, stream));
	EXPECT_EQ(CUDA_SUCCESS, cuMemcpyDtoHAsync(memory + 2 * PAGE, device, 100, stream));
}

TEST_F(gpu, read_only_memory_needs_the_flag_and_is_never_written)
{
	char *memory = memset(map(NULL, SIZE), 5, SIZE);

	MUST(mprotect(memory, SIZE, PROT_READ));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister(memory, SIZE, 0));
	MUST(cuMemHostRegister(memory, SIZE, CU_MEMHOSTREGISTER_READ_ONLY));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoHAsync(memory, device, SIZE, stream));
	MUST(cuMemcpyHtoDAsync(device, memory, SIZE, stream));
	EXPECT_TRUE(device_holds(5));
}

/* @pinned was registered while it held ones, and now has other pages. */
static void expect_old_pages(struct __test_metadata *_metadata)
{
	memset(pinned, 2, SIZE);
	EXPECT_EQ(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister(pinned, SIZE, 0));
	MUST(cuMemcpyHtoDAsync(device, pinned, SIZE, stream));
	EXPECT_TRUE(device_holds(1));

	device_fill(3);
	MUST(cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	device_fill(4);
	EXPECT_TRUE(all(pinned, 2, SIZE));
	MUST(cuMemcpyHtoDAsync(device, pinned, SIZE, stream));
	EXPECT_TRUE(device_holds(3));

	MUST(cuMemHostUnregister(pinned));
	MUST(cuMemHostRegister(pinned, SIZE, 0));
	MUST(cuMemcpyHtoDAsync(device, pinned, SIZE, stream));
	EXPECT_TRUE(device_holds(2));
}

TEST_F(gpu, dma_uses_the_old_pages_after_a_remap)
{
	SKIP_IF_UNBOUND();
	memset(pinned, 1, SIZE);
	MUST(munmap(pinned, SIZE));
	map(pinned, SIZE);
	expect_old_pages(_metadata);
}

TEST_F(gpu, dma_uses_the_old_pages_after_dontneed)
{
	SKIP_IF_UNBOUND();
	memset(pinned, 1, SIZE);
	MUST(madvise(pinned, SIZE, MADV_DONTNEED));
	expect_old_pages(_metadata);
}

TEST_F(gpu, a_thousand_registrations_keep_their_own_pages)
{
	const int count = 1000;
	char *memory = map(NULL, count * PAGE);

	for (int i = 0; i < count; i++) {
		memcpy(memory + i * PAGE, &i, sizeof(i));
		MUST(cuMemHostRegister(memory + i * PAGE, PAGE, 0));
	}
	SKIP_IF_UNBOUND();
	map(memory, count * PAGE);
	for (int i = 0; i < count; i++)
		MUST(cuMemcpyHtoDAsync(device + i * sizeof(i), memory + i * PAGE, sizeof(i),
				       stream));
	MUST(cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	for (int i = 0; i < count; i++)
		ASSERT_EQ(i, ((int *)pinned)[i]);
}

TEST_F(gpu, a_registration_may_pass_a_gibibyte)
{
	const size_t piece = 4 * MIB, size = 1024 * MIB + piece;
	char *memory = map(NULL, size), *boundary = memory + 1024 * MIB;
	int file = memfd_create("piece", 0);

	/* Mapping one piece over and over costs next to no memory. */
	MUST(ftruncate(file, piece));
	for (size_t at = 0; at < size; at += piece)
		MUST(mmap(memory + at, piece, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
			  0) == MAP_FAILED);
	memset(boundary - SIZE / 2, 1, SIZE);
	MUST(cuMemHostRegister(memory, size, 0));
	SKIP_IF_UNBOUND();
	map(boundary - SIZE / 2, SIZE);
	MUST(cuMemcpyHtoDAsync(device, boundary - SIZE / 2, SIZE, stream));
	EXPECT_TRUE(device_holds(1));
}

TEST(a_refused_pin_is_counted_and_follows_the_address)
{
	MUST(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){}));
	if (!geteuid() && setuid(NOBODY))
		SKIP(return, "cannot give up root's right to pin");
	open_gpu();
	EXPECT_EQ(1, stats().unbound_registrations);
	memset(map(pinned, SIZE), 2, SIZE);
	MUST(cuMemcpyHtoDAsync(device, pinned, SIZE, stream));
	EXPECT_TRUE(device_holds(2));
}

static void unregister_under_a_copy(void)
{
	MUST(cuMemcpyDtoHAsync(pinned + PAGE, device, 1, stream));
	cuMemHostUnregister(pinned);
}

TEST(unregistering_under_queued_work_aborts)
{
	EXPECT_TRUE(aborts(unregister_under_a_copy, "cuMemHostUnregister"));
}
