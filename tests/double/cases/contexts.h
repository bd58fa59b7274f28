/* SPDX-License-Identifier: GPL-2.0 */
/* Resets, identities, and a second device. */

static unsigned long long context_id(CUcontext of)
{
	unsigned long long id;

	MUST(cuCtxGetId(of, &id));
	return id;
}

static unsigned long long stream_id(CUstream of)
{
	unsigned long long id;

	MUST(cuStreamGetId(of, &id));
	return id;
}

TEST_F(gpu, a_reset_destroys_the_context_but_not_its_references)
{
	unsigned long long id = context_id(NULL);
	CUdeviceptr allocated = device, at = map_two_granules();
	unsigned int flags;
	int active;

	MUST(cuDevicePrimaryCtxReset(0));
	MUST(cuDevicePrimaryCtxGetState(0, &flags, &active));
	EXPECT_FALSE(active);
	EXPECT_EQ(1, stats().context_refs);
	EXPECT_EQ(0,
		  stats().objects + stats().allocations + stats().registrations + stats().leaked);
	EXPECT_ERROR(CONTEXT_IS_DESTROYED, cuStreamQuery(stream));
	EXPECT_ERROR(CONTEXT_IS_DESTROYED, cuCtxGetId(context, &id));
	EXPECT_ERROR(HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(pinned));

	MUST(cuDevicePrimaryCtxRetain(&context, 0));
	EXPECT_NE(id, context_id(context));
	EXPECT_ERROR(INVALID_HANDLE, cuStreamQuery(stream));
	EXPECT_INVALID(cuMemFree(allocated));
	EXPECT_EQ(CUDA_SUCCESS, cuMemUnmap(at, GRANULE));
	MUST(cuDevicePrimaryCtxRelease(0));
}

static void *own_stream_id(void *id)
{
	MUST(cuCtxSetCurrent(context));
	*(unsigned long long *)id = stream_id(CU_STREAM_PER_THREAD);
	return NULL;
}

TEST_F(gpu, a_streams_id_outlasts_its_handle)
{
	unsigned long long id = stream_id(stream), other;

	MUST(cuStreamDestroy(stream));
	ASSERT_TRUE(new_stream(CU_STREAM_NON_BLOCKING) == stream);
	EXPECT_NE(id, stream_id(stream));
	EXPECT_EQ(stream_id(NULL), stream_id(CU_STREAM_LEGACY));
	in_thread(own_stream_id, &other);
	EXPECT_NE(other, stream_id(CU_STREAM_PER_THREAD));
}

/* Leaves the second device's context current, above the first's. */
static CUcontext open_two_gpus(void)
{
	CUcontext second;

	open_gpu_with("devices=2");
	MUST(cuDevicePrimaryCtxRetain(&second, 1));
	MUST(cuCtxPushCurrent(second));
	return second;
}

TEST(setting_a_context_replaces_the_top_of_the_stack)
{
	CUcontext second = open_two_gpus(), current;
	CUdevice ordinal;

	MUST(cuCtxSetCurrent(second));
	MUST(cuCtxGetDevice(&ordinal));
	EXPECT_EQ(1, ordinal);
	MUST(cuCtxSetCurrent(NULL));
	MUST(cuCtxPopCurrent(&current));
	EXPECT_TRUE(current == context);
	EXPECT_ERROR(INVALID_CONTEXT, cuCtxGetDevice(&ordinal));
	EXPECT_ERROR(INVALID_CONTEXT, cuStreamGetCtx(NULL, &current));
}

TEST(each_device_has_its_own_memory_and_streams)
{
	CUcontext second = open_two_gpus(), owner;
	size_t available, total;
	CUdeviceptr there;

	MUST(cuMemGetInfo(&available, &total));
	EXPECT_EQ(total, available);
	MUST(cuMemAlloc(&there, total));
	EXPECT_EQ(1, ATTRIBUTE(DEVICE_ORDINAL, there));
	MUST(cuStreamGetCtx(stream, &owner));
	EXPECT_TRUE(owner == context);
	MUST(cuStreamGetCtx(NULL, &owner));
	EXPECT_TRUE(owner == second);

	MUST(cuCtxPopCurrent(NULL));
	MUST(cuDevicePrimaryCtxRelease(1));
	EXPECT_EQ(1, stats().leaked);
	device_fill(1);
	EXPECT_TRUE(device_holds(1));
}

TEST(events_and_launches_stay_on_their_device_but_waits_cross)
{
	CUevent event;

	open_two_gpus();
	MUST(cuEventCreate(&event, 0));
	EXPECT_ERROR(INVALID_HANDLE, cuEventRecord(event, stream));
	EXPECT_ERROR(INVALID_HANDLE, add(device, 4));

	mark(NULL, 0);
	MUST(cuEventRecord(event, NULL));
	MUST(cuStreamWaitEvent(stream, event, 0));
	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(pinned[0]);
	/* The registration is not portable. */
	EXPECT_EQ(1, stats().pageable_copies);
}

TEST(only_a_copy_reaches_another_devices_memory)
{
	CUdeviceptr there;

	open_two_gpus();
	MUST(cuMemAlloc(&there, SIZE));
	MUST(cuMemsetD8(there, 3, SIZE));
	MUST(cuCtxSynchronize());
	MUST(cuCtxPopCurrent(NULL));

	MUST(cuMemcpyDtoDAsync(device, there, SIZE, stream));
	EXPECT_TRUE(device_holds(3));
	EXPECT_INVALID(cuMemsetD8Async(there, 0, SIZE, stream));
	MUST(add(there, 4));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
}

TEST(a_fault_poisons_every_device_and_outlasts_a_reset)
{
	CUcontext second = open_two_gpus();

	MUST(cuCtxSetCurrent(context));
	MUST(add(device + SIZE, 4));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuCtxSynchronize());
	MUST(cuCtxSetCurrent(second));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuStreamQuery(NULL));
	MUST(cuDevicePrimaryCtxReset(0));
	EXPECT_ERROR(ILLEGAL_ADDRESS, cuDevicePrimaryCtxRetain(&context, 0));
	EXPECT_EQ(CUDA_SUCCESS, cuDevicePrimaryCtxRelease(0));
}
