/* SPDX-License-Identifier: GPL-2.0 */
/* Libraries, the other ways to load a module, and kernels with plain parameters. */

static CUlibrary new_library(void)
{
	CUlibrary library;

	MUST(cuLibraryLoadData(&library, strict_kernels_image, NULL, NULL, 0, NULL, NULL, 0));
	return library;
}

static CUkernel library_kernel(CUlibrary library, const char *name)
{
	CUkernel found;

	MUST(cuLibraryGetKernel(&found, library, name));
	return found;
}

static CUresult launch_nothing(CUfunction function, unsigned int shared_bytes)
{
	return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, shared_bytes, stream, NULL, NULL);
}

/* Sets the first 8 bytes of @device to 3 more than 8 others, which @hidden + 16 points at. */
static CUresult launch_plain(CUfunction function, const void *hidden)
{
	struct view in = { 16, hidden };
	void *each[] = { &(uint8_t){ 3 }, &device, &in, &(uint16_t){ 8 } };

	return cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, each, NULL);
}

static char *downloaded(void)
{
	MUST(cuMemcpyDtoHAsync(pinned, device, SIZE, stream));
	MUST(cuStreamSynchronize(stream));
	return pinned;
}

TEST_F(gpu, a_plain_kernel_follows_a_hidden_pointer_only_to_device_memory)
{
	device_fill(1);
	MUST(launch_plain(kernel("strict_plain"), (void *)device));
	EXPECT_TRUE(all(downloaded(), 4, 8) && all(pinned + 8, 1, SIZE - 8));
	MUST(launch_plain(kernel("strict_plain"), map(NULL, SIZE)));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
}

TEST_F(gpu, a_node_returns_each_plain_argument_with_junk_padding)
{
	CUDA_KERNEL_NODE_PARAMS got;
	size_t offset, size;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(launch_plain(kernel("strict_plain"), pinned));
	MUST(cuGraphKernelNodeGetParams(captured_node(), &got));
	EXPECT_EQ(3, *(uint8_t *)got.kernelParams[0]);
	EXPECT_NE(0, ((uint8_t *)got.kernelParams[0])[1]);
	EXPECT_EQ((void *)pinned, ((struct view *)got.kernelParams[2])->bytes);
	EXPECT_EQ(8, *(uint16_t *)got.kernelParams[3]);
	MUST(cuFuncGetParamInfo(got.func, 2, &offset, &size));
	EXPECT_TRUE(offset == 16 && size == sizeof(struct view));
	EXPECT_INVALID(cuFuncGetParamInfo(got.func, 4, &offset, &size));
	EXPECT_INVALID(launch_nothing(got.func, 0));
}

TEST_F(gpu, a_kernel_and_its_function_are_not_interchangeable)
{
	CUlibrary library = new_library();
	CUkernel plain = library_kernel(library, "strict_plain"), none;
	CUfunction function, by_name;
	CUmodule borrowed, owner;
	const char *name;
	size_t offset;

	MUST(cuKernelGetFunction(&function, plain));
	MUST(cuLibraryGetModule(&borrowed, library));
	MUST(cuModuleGetFunction(&by_name, borrowed, "strict_plain"));
	MUST(cuFuncGetModule(&owner, function));
	EXPECT_TRUE(by_name == function && owner == borrowed);
	EXPECT_ERROR(NOT_PERMITTED, cuModuleUnload(borrowed));
	EXPECT_ERROR(NOT_FOUND, cuLibraryGetKernel(&none, library, "strict"));

	MUST(cuKernelGetName(&name, plain));
	EXPECT_STREQ("strict_plain", name);
	MUST(cuKernelGetParamInfo(plain, 3, &offset, NULL));
	EXPECT_EQ(32, offset);
	EXPECT_INVALID(cuKernelGetName(&name, (CUkernel)function));
	EXPECT_INVALID(cuFuncGetName(&name, (CUfunction)plain));
	EXPECT_INVALID(cuFuncGetModule(&owner, (CUfunction)plain));
#if CUDA_VERSION >= 12050
	CUlibrary found;

	MUST(cuKernelGetLibrary(&found, plain));
	EXPECT_EQ(library, found);
	EXPECT_ERROR(INVALID_HANDLE, cuKernelGetLibrary(&found, (CUkernel)function));
#endif

	MUST(cuLibraryUnload(library));
	EXPECT_ERROR(INVALID_HANDLE, launch_nothing(function, 0));
	EXPECT_ERROR(INVALID_HANDLE, launch_nothing((CUfunction)plain, 0));
	EXPECT_INVALID(cuLibraryUnload(library));
}

TEST_F(gpu, a_node_returns_the_kernel_handle_that_was_set)
{
	CUkernel plain = library_kernel(new_library(), "strict_plain");
	CUDA_KERNEL_NODE_PARAMS params;
	CUgraph graph = new_graph();
	CUgraphNode node;

	MUST(cuStreamBeginCapture(stream, RELAXED));
	MUST(launch_plain((CUfunction)plain, (void *)device));
	MUST(cuGraphKernelNodeGetParams(captured_node(), &params));
	EXPECT_TRUE(params.func == (CUfunction)plain && params.kern == plain);

	params.func = NULL;
	MUST(cuGraphAddKernelNode(&node, graph, NULL, 0, &params));
	MUST(cuGraphKernelNodeGetParams(node, &params));
	EXPECT_TRUE(!params.func && params.kern == plain && params.ctx == context);
	device_fill(1);
	MUST(replay(instantiate(graph)));
	EXPECT_TRUE(all(downloaded(), 4, 8));
}

TEST_F(gpu, a_library_outlives_a_reset_and_its_functions_do_not)
{
	CUkernel nothing = library_kernel(new_library(), "strict_nothing");
	CUfunction function;
	const char *name;

	MUST(cuKernelGetFunction(&function, nothing));
	MUST(cuDevicePrimaryCtxReset(0));
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	EXPECT_EQ(1, stats().objects);
	EXPECT_INVALID(cuFuncGetName(&name, function));
	stream = NULL;
	EXPECT_EQ(CUDA_SUCCESS, launch_nothing((CUfunction)nothing, 0));
}

static void unload_busy_library(void)
{
	CUlibrary library = new_library();

	MUST(launch_nothing((CUfunction)library_kernel(library, "strict_nothing"), 0));
	cuLibraryUnload(library);
}

TEST(unloading_a_library_under_its_kernel_aborts)
{
	EXPECT_TRUE(aborts(unload_busy_library, "cuLibraryUnload"));
}

TEST_F(gpu, an_image_loads_from_a_file_or_a_wrapper)
{
	__fatBinC_Wrapper_t wrapper = { FATBINC_MAGIC, FATBINC_VERSION,
					(void *)strict_kernels_image };
	ssize_t size = strict_kernels_image_end - strict_kernels_image;
	CUjit_option unknown = CU_JIT_NUM_OPTIONS;
	int file = memfd_create("image", 0);
	CUlibrary library;
	void *value = NULL;
	char path[32];

	MUST(write(file, strict_kernels_image, size) != size);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	MUST(cuLibraryLoadFromFile(&library, path, NULL, NULL, 0, NULL, NULL, 0));
	EXPECT_NE(NULL, library_kernel(library, "strict_add"));
	MUST(cuModuleLoad(&module, path));
	EXPECT_NE(NULL, kernel("strict_add"));
	MUST(cuModuleLoadFatBinary(&module, &wrapper));
	EXPECT_NE(NULL, kernel("strict_add"));

	MUST(ftruncate(file, size / 2));
	EXPECT_ERROR(INVALID_IMAGE, cuModuleLoad(&module, path));
	close(file);
	EXPECT_ERROR(FILE_NOT_FOUND, cuModuleLoad(&module, path));
	EXPECT_INVALID(cuModuleLoadDataEx(&module, strict_kernels_image, 1, &unknown, &value));
	EXPECT_ERROR(JIT_COMPILER_NOT_FOUND,
		     cuModuleLoadData(&module, ".version 8.0\n.target sm_90\n"));
}

TEST(the_model_is_a_setting)
{
	char name[32];

	open_gpu_with("model=Another card,numa=0");
	MUST(cuDeviceGetName(name, sizeof(name), 0));
	EXPECT_STREQ("Another card", name);
}
