/* SPDX-License-Identifier: GPL-2.0 */
/* Images, launches and the faults that they raise. */

/* The offsets of the fatbin's size field and of its first entry's. */
#define FATBIN_SIZE 8
#define ENTRY_SIZE 24

TEST_F(gpu, a_damaged_image_is_refused)
{
	const size_t size = strict_kernels_image_end - strict_kernels_image;
	char *image = map(NULL, size), *cubin;
	CUmodule other;

	EXPECT_EQ(CUDA_ERROR_INVALID_IMAGE, cuModuleLoadData(&other, "x"));
	memcpy(image, strict_kernels_image, size);
	*(uint64_t *)(image + FATBIN_SIZE) -= 8;
	EXPECT_EQ(CUDA_ERROR_INVALID_IMAGE, cuModuleLoadData(&other, image));
	*(uint64_t *)(image + FATBIN_SIZE) = 0;
	EXPECT_EQ(CUDA_ERROR_NO_BINARY_FOR_GPU, cuModuleLoadData(&other, image));

	memcpy(image, strict_kernels_image, size);
	*(uint64_t *)(image + ENTRY_SIZE) = UINT64_MAX;
	EXPECT_EQ(CUDA_ERROR_INVALID_IMAGE, cuModuleLoadData(&other, image));

	memcpy(image, strict_kernels_image, size);
	while ((cubin = memmem(image, size, "\177ELF", 4)))
		*cubin = 0;
	EXPECT_EQ(CUDA_ERROR_INVALID_IMAGE, cuModuleLoadData(&other, image));
	EXPECT_EQ(2, stats().objects);
}

TEST_F(gpu, names_and_parameters_come_from_the_image)
{
	CUfunction function = kernel("strict_add");
	size_t offset, size;

	MUST(cuFuncGetParamInfo(function, 0, &offset, &size));
	EXPECT_TRUE(offset == 0 && size == 8);
	MUST(cuFuncGetParamInfo(function, 1, &offset, &size));
	EXPECT_TRUE(offset == 8 && size == sizeof(struct add_args));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuFuncGetParamInfo(function, 2, &offset, &size));
	MUST(cuFuncGetParamInfo(kernel("strict_large"), 1, &offset, &size));
	EXPECT_EQ(sizeof(struct large_args), size);

	/* This kernel can be emulated, but is in another image. */
	EXPECT_EQ(CUDA_ERROR_NOT_FOUND, cuModuleGetFunction(&function, module, "gmm_cast_few"));
	MUST(cuModuleUnload(module));
	EXPECT_EQ(CUDA_ERROR_INVALID_HANDLE, cuFuncGetParamInfo(function, 0, &offset, &size));
}

TEST_F(gpu, large_arguments_are_copied_at_the_launch)
{
	struct large_args args = { (uint8_t *)device };
	void *params[] = { &(uint64_t){ sizeof(args.bytes) }, &args };

	memset(args.bytes, 9, sizeof(args.bytes));
	MUST(cuLaunchKernel(kernel("strict_large"), 1, 1, 1, 32, 1, 1, 0, stream, params, NULL));
	memset(&args, 0, sizeof(args));
	MUST(cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(all(pinned, 9, sizeof(args.bytes)));
}

TEST_F(gpu, any_grid_covers_each_index_once)
{
	device_fill(0);
	MUST(launch("strict_add", device, SIZE / 4, 1, 1));
	MUST(launch("strict_add", device, SIZE / 4, 7, 33));
	MUST(launch("strict_add", device, SIZE / 4, 1000, 1024));
	EXPECT_TRUE(device_holds(3));
}

TEST_F(gpu, threads_do_not_run_in_order)
{
	device_fill(0);
	MUST(launch("strict_scan", device, 4, 2, 2));
	MUST(cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(all(pinned + 4, 1, 16));
}

TEST_F(gpu, launch_dimensions_are_checked)
{
	const CUresult refused = CUDA_ERROR_INVALID_VALUE;
	CUfunction f = kernel("strict_add");
	struct add_args args = {};
	void *params[] = { &(uint64_t){ 0 }, &args };

	EXPECT_EQ(CUDA_SUCCESS, cuLaunchKernel(f, 1, 1, 1, 32, 32, 1, 0, stream, params, NULL));
	EXPECT_EQ(refused, cuLaunchKernel(f, 1, 1, 1, 32, 33, 1, 0, stream, params, NULL));
	EXPECT_EQ(refused, cuLaunchKernel(f, 0, 1, 1, 1, 1, 1, 0, stream, params, NULL));
	EXPECT_EQ(refused, cuLaunchKernel(f, 1U << 31, 1, 1, 1, 1, 1, 0, stream, params, NULL));
	EXPECT_EQ(refused, cuLaunchKernel(f, 1, 65536, 1, 1, 1, 1, 0, stream, params, NULL));
	EXPECT_EQ(refused, cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 49153, stream, params, NULL));
	EXPECT_EQ(refused, cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
}

TEST_F(gpu, a_fault_is_asynchronous_and_sticky)
{
	CUdeviceptr next;
	char calls = 0;

	MUST(cuMemAlloc(&next, SIZE));
	MUST(add(device, SIZE + 4));
	MUST(cuLaunchHostFunc(stream, increment, &calls));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
	EXPECT_EQ(0, calls);
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuMemAlloc(&next, 1));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamQuery(NULL));
}

TEST_F(gpu, a_kernel_cannot_use_freed_memory)
{
	device_fill(0);
	MUST(cuMemFree(device));
	MUST(add(device, 4));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
}

TEST_F(gpu, a_kernel_cannot_use_a_host_pointer)
{
	MUST(add((uintptr_t)pinned, 4));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
	EXPECT_FALSE(pinned[0]);
}

TEST_F(gpu, a_kernel_cannot_use_a_misaligned_pointer)
{
	MUST(add(device + 2, 4));
	EXPECT_EQ(CUDA_ERROR_MISALIGNED_ADDRESS, cuStreamSynchronize(stream));
}

static void unload_under_a_kernel(void)
{
	MUST(add(device, 4));
	cuModuleUnload(module);
}

TEST(unloading_under_queued_work_aborts)
{
	EXPECT_TRUE(aborts(unload_under_a_kernel, "cuModuleUnload"));
}
