/* SPDX-License-Identifier: GPL-2.0 */
/* cuGetProcAddress(), initialisation, contexts and fault injection. */

static void *look_up(const char *name, int version, cuuint64_t flags, int expected_status)
{
	CUdriverProcAddressQueryResult status;
	void *function = &status;

	MUST(cuGetProcAddress(name, &function, version, flags, &status));
	MUST((int)status != expected_status);
	return function;
}

TEST(lookup_never_returns_another_abi)
{
	const int legacy = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
	const int found = CU_GET_PROC_ADDRESS_SUCCESS;
	const int unknown = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	const int too_old = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
	void *function;

	EXPECT_TRUE(look_up("cuMemAlloc", 3020, legacy, found) == (void *)cuMemAlloc);
	EXPECT_TRUE(look_up("cuMemAlloc", 13000, legacy, found) == (void *)cuMemAlloc);
	EXPECT_EQ(NULL, look_up("cuMemAlloc", 2000, legacy, too_old));
	EXPECT_EQ(NULL, look_up("cuGraphAddKernelNode", 10000, legacy, too_old));
	EXPECT_EQ(NULL, look_up("cuMemAlloc_v2", 3020, legacy, unknown));
	EXPECT_EQ(NULL, look_up("", 3020, legacy, unknown));
	EXPECT_TRUE(look_up("cuStreamGetCtx", 12040, legacy, found) == (void *)cuStreamGetCtx);
#if CUDA_VERSION >= 13000
	EXPECT_TRUE(look_up("cuStreamGetCtx", 12050, legacy, found) == (void *)cuStreamGetCtx_v2);
	EXPECT_TRUE(look_up("cuCtxSynchronize", 13000, legacy, found) ==
		    (void *)cuCtxSynchronize_v2);
#endif
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuGetProcAddress("cuInit", &function, 13010, 0, NULL));
}

TEST_F(gpu, a_lookups_flag_decides_what_stream_zero_is)
{
	const int own = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
	typeof(cuStreamGetId) *get_id = look_up("cuStreamGetId", 12000, own, 0);
	unsigned long long zero, per_thread, legacy;

	MUST(get_id(NULL, &zero));
	MUST(get_id(CU_STREAM_LEGACY, &legacy));
	MUST(cuStreamGetId(CU_STREAM_PER_THREAD, &per_thread));
	EXPECT_TRUE(zero == per_thread && zero != legacy);
	MUST(cuStreamGetId(NULL, &zero));
	EXPECT_EQ(legacy, zero);

	EXPECT_EQ(NULL, look_up("cuStreamSynchronize", 2000, own,
				CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
	EXPECT_TRUE(look_up("cuMemAlloc", 3020, own, 0) == (void *)cuMemAlloc);
}

static void free_at_exit(void)
{
	_exit(cuMemFree(device));
}

static void exit_with_a_handler(void)
{
	MUST(atexit(free_at_exit));
	open_gpu();
	exit(0);
}

TEST(the_driver_shuts_down_before_older_exit_handlers_run)
{
	EXPECT_EQ(W_EXITCODE(CUDA_ERROR_DEINITIALIZED, 0), in_child(exit_with_a_handler));
}

TEST(most_calls_fail_before_init)
{
	const char *text;
	int number;

	EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGetCount(&number));
	EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuDriverGetVersion(&number));
	EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuGetErrorName(CUDA_ERROR_NO_DEVICE, &text));
	MUST(cuInit(0));
	MUST(cuDriverGetVersion(&number));
	EXPECT_EQ(13000, number);
	MUST(cuGetErrorName(CUDA_ERROR_NO_DEVICE, &text));
	EXPECT_STREQ("CUDA_ERROR_NO_DEVICE", text);
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuGetErrorString(12345, &text));
	EXPECT_EQ(NULL, text);
}

TEST(init_fails_on_request)
{
	int count;

	setenv("CUDA_DOUBLE_INIT", "803", 1);
	EXPECT_EQ(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, cuInit(0));
	EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGetCount(&count));
}

TEST_F(gpu, one_device)
{
	char name[5];
	int value;

	MUST(cuDeviceGetCount(&value));
	EXPECT_EQ(1, value);
	EXPECT_EQ(CUDA_ERROR_INVALID_DEVICE, cuDeviceGet(&value, 1));
	MUST(cuDeviceGetName(name, sizeof(name), 0));
	EXPECT_STREQ("CUDA", name);
	MUST(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
	EXPECT_EQ(9, value);
	MUST(cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
	EXPECT_EQ(0, value);
}

static void *check_new_thread(void *unused)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	CUcontext current;

	MUST(cuCtxGetCurrent(&current));
	MUST(current != NULL);
	MUST(cuStreamQuery(stream) != CUDA_ERROR_INVALID_CONTEXT);
	MUST(cuCtxPopCurrent(NULL) != CUDA_ERROR_INVALID_CONTEXT);
	MUST(cuThreadExchangeStreamCaptureMode(&mode));
	MUST(mode != CU_STREAM_CAPTURE_MODE_GLOBAL);
	MUST(cuCtxPushCurrent(context));
	MUST(cuStreamQuery(stream));
	return NULL;
}

TEST_F(gpu, a_thread_starts_without_a_context)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

	MUST(cuThreadExchangeStreamCaptureMode(&mode));
	in_thread(check_new_thread, NULL);
	MUST(cuCtxPopCurrent(NULL));
	EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuStreamQuery(stream));
}

TEST_F(gpu, the_last_release_destroys_everything)
{
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	MUST(cuDevicePrimaryCtxRelease(0));
	EXPECT_EQ(2, stats().objects);
	EXPECT_EQ(0, stats().leaked);

	MUST(add(device, SIZE));
	MUST(cuDevicePrimaryCtxRelease(0));
	EXPECT_EQ(4, stats().leaked);
	EXPECT_EQ(0, stats().objects + stats().allocations + stats().registrations);
	EXPECT_EQ(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuStreamQuery(stream));
	EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuDevicePrimaryCtxRelease(0));

	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_HANDLE, cuStreamQuery(stream));
}

TEST_F(gpu, a_forked_child_has_no_driver)
{
	pid_t child = fork();
	int status;

	if (!child) {
		MUST(cuInit(0) != CUDA_ERROR_NOT_INITIALIZED);
		MUST(cuMemFree(device) != CUDA_ERROR_NOT_INITIALIZED);
		_exit(0);
	}
	MUST(waitpid(child, &status, 0) != child);
	EXPECT_EQ(0, status);
	EXPECT_EQ(CUDA_SUCCESS, cuMemFree(device));
}

TEST_F(gpu, an_injected_failure_comes_once)
{
	CUdeviceptr more;

	cuda_double_fail("cuMemAlloc", 1, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(&more, 0));
	EXPECT_EQ(CUDA_SUCCESS, cuMemAlloc(&more, 1));
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&more, 1));
	EXPECT_EQ(2, stats().allocations);
	EXPECT_EQ(CUDA_SUCCESS, cuMemAlloc(&more, 1));
}

static void *query_version(void *result)
{
	int version;

	*(CUresult *)result = cuDriverGetVersion(&version);
	return NULL;
}

TEST_F(gpu, the_nth_call_of_any_name_and_thread_fails_once)
{
	uint64_t calls = stats().calls;
	CUresult result;

	cuda_double_fail_nth(2, CUDA_ERROR_ILLEGAL_ADDRESS);
	in_thread(query_version, &result);
	EXPECT_EQ(CUDA_SUCCESS, result);
	EXPECT_EQ(NULL, cuda_double_failed());
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuMemFree(device));
	EXPECT_STREQ("cuMemFree", cuda_double_failed());
	EXPECT_EQ(CUDA_SUCCESS, cuMemFree(device));
	EXPECT_EQ(calls + 3, stats().calls);

	cuda_double_fail_nth(1, CUDA_ERROR_UNKNOWN);
	cuda_double_fail_nth(0, 0);
	EXPECT_EQ(CUDA_SUCCESS, cuStreamQuery(stream));
	EXPECT_EQ(NULL, cuda_double_failed());
}

static void fail_a_misspelt_name(void)
{
	cuda_double_fail("cuMemAlloc_v2", 0, CUDA_ERROR_OUT_OF_MEMORY);
}

TEST(injecting_into_an_unknown_call_aborts)
{
	EXPECT_TRUE(aborts(fail_a_misspelt_name, "no entry point"));
}
