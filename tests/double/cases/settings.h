/* SPDX-License-Identifier: GPL-2.0 */
/* The settings in CUDA_DOUBLE that describe the driver and its devices. */

#define DEVICE_ATTRIBUTE(name) device_attribute(CU_DEVICE_ATTRIBUTE_##name)

static int device_attribute(CUdevice_attribute which)
{
	int value;

	MUST(cuDeviceGetAttribute(&value, which, 0));
	return value;
}

static void do_nothing(void)
{
}

TEST(an_invalid_setting_aborts)
{
	static const char *const mistakes[] = { "no_vm",     "devices",	  "devices=",
						"devices=9", "memory=1G", "no_vmm=1" };

	for (size_t i = 0; i < ARRAY_SIZE(mistakes); i++) {
		setenv("CUDA_DOUBLE", mistakes[i], 1);
		EXPECT_TRUE(aborts(do_nothing, mistakes[i]));
	}
	setenv("CUDA_DOUBLE", "granule=3", 1);
	EXPECT_TRUE(aborts(do_nothing, "power of two"));
}

TEST(sizes_and_the_numa_node_can_be_chosen)
{
	CUmemAllocationProp properties = on_gpu(0);
	CUmemGenericAllocationHandle handle;
	size_t available, total, granule;
	CUdeviceptr more;

	open_gpu_with("memory=40,granule=32,numa=3");
	EXPECT_EQ(3, DEVICE_ATTRIBUTE(HOST_NUMA_ID));
	MUST(cuMemGetAllocationGranularity(&granule, &properties, 0));
	EXPECT_EQ(32 * MIB, granule);
	EXPECT_INVALID(cuMemCreate(&handle, GRANULE, &properties, 0));
	map_new_memory(reserve(granule), granule);
	MUST(cuMemGetInfo(&available, NULL));
	MUST(cuDeviceTotalMem(&total, 0));
	EXPECT_EQ(40 * MIB, total);
	EXPECT_EQ(8 * MIB - SIZE, available);
	EXPECT_ERROR(OUT_OF_MEMORY, cuMemAlloc(&more, available + 1));
	EXPECT_EQ(CUDA_SUCCESS, cuMemAlloc(&more, available));
}

TEST(an_older_driver_lacks_newer_calls)
{
	void *function;
	int version;

	open_gpu_with("driver=12020");
	MUST(cuDriverGetVersion(&version));
	EXPECT_EQ(12020, version);
	EXPECT_INVALID(cuGetProcAddress("cuFuncGetParamInfo", &function, 12040, 0, NULL));
	EXPECT_EQ(NULL,
		  look_up("cuFuncGetParamInfo", 12020, 0, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
}

/* With hole_os_error a hole has its own error code, which shows whether the size was accepted. */
TEST(one_registration_stays_below_512_gib)
{
	const size_t limit = 512UL << 30;
	char *hole;

	open_gpu_with("hole_os_error");
	hole = mmap(NULL, limit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (hole == MAP_FAILED)
		SKIP(return, "there is not enough address space");
	munmap(hole, limit);
	EXPECT_INVALID(cuMemHostRegister(hole, limit, 0));
	EXPECT_ERROR(OPERATING_SYSTEM, cuMemHostRegister(hole, limit - PAGE, 0));
}

TEST(a_device_may_lack_features)
{
	CUmemAllocationProp properties = on_gpu(0);
	CUdeviceptr at;
	size_t granule;

	open_gpu_with("no_vmm,no_read_only");
	EXPECT_FALSE(DEVICE_ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED));
	EXPECT_ERROR(NOT_SUPPORTED, cuMemGetAllocationGranularity(&granule, &properties, 0));
	EXPECT_ERROR(NOT_SUPPORTED, cuMemAddressReserve(&at, GRANULE, 0, 0, 0));
	EXPECT_FALSE(DEVICE_ATTRIBUTE(READ_ONLY_HOST_REGISTER_SUPPORTED));
	EXPECT_ERROR(NOT_SUPPORTED,
		     cuMemHostRegister(map(NULL, SIZE), SIZE, CU_MEMHOSTREGISTER_READ_ONLY));
}

TEST(a_device_may_lack_registration)
{
	setenv("CUDA_DOUBLE", "no_register", 1);
	MUST(cuInit(0));
	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	MUST(cuCtxSetCurrent(context));
	EXPECT_FALSE(DEVICE_ATTRIBUTE(HOST_REGISTER_SUPPORTED));
	EXPECT_ERROR(NOT_SUPPORTED, cuMemHostRegister(map(NULL, SIZE), SIZE, 0));
}

TEST(there_may_be_no_device)
{
	setenv("CUDA_DOUBLE", "devices=0", 1);
	EXPECT_ERROR(NO_DEVICE, cuInit(0));
}
