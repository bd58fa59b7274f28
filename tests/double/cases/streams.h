/* SPDX-License-Identifier: GPL-2.0 */
/* When work runs. */

/* Queues work that sets pinned[@index], so that a case can see whether it has run. */
static void mark(CUstream on, int index)
{
	MUST(cuMemcpyDtoHAsync(pinned + index, device, 1, on));
}

TEST_F(gpu, work_runs_only_as_far_as_the_wait)
{
	CUevent event;

	mark(new_stream(CU_STREAM_NON_BLOCKING), 0);
	mark(stream, 1);
	event = record(stream);
	mark(stream, 2);
	EXPECT_FALSE(pinned[1]);

	MUST(cuEventSynchronize(event));
	EXPECT_FALSE(pinned[0]);
	EXPECT_TRUE(pinned[1]);
	EXPECT_FALSE(pinned[2]);
}

TEST_F(gpu, polling_ends)
{
	CUevent event;

	MUST(cuEventCreate(&event, 0));
	EXPECT_EQ(CUDA_SUCCESS, cuEventQuery(event));
	mark(stream, 0);
	MUST(cuEventRecord(event, stream));
	mark(stream, 1);

	for (int i = 0; i < 3; i++)
		EXPECT_EQ(CUDA_ERROR_NOT_READY, cuEventQuery(event));
	EXPECT_FALSE(pinned[0]);
	EXPECT_EQ(CUDA_SUCCESS, cuEventQuery(event));
	EXPECT_TRUE(pinned[0]);

	for (int i = 0; i < 3; i++)
		EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
	EXPECT_EQ(CUDA_SUCCESS, cuStreamQuery(stream));
	EXPECT_TRUE(pinned[1]);
}

TEST_F(gpu, a_wait_binds_to_the_record_before_it)
{
	CUstream other = new_stream(CU_STREAM_NON_BLOCKING);
	CUevent event;

	mark(other, 0);
	event = record(other);
	MUST(cuStreamWaitEvent(stream, event, 0));
	mark(other, 1);
	MUST(cuEventRecord(event, other));

	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(pinned[0]);
	EXPECT_FALSE(pinned[1]);
}

TEST_F(gpu, only_blocking_streams_order_against_the_legacy_one)
{
	CUstream blocking = new_stream(CU_STREAM_DEFAULT);

	mark(stream, 0);
	mark(CU_STREAM_PER_THREAD, 1);
	mark(NULL, 2);
	mark(blocking, 3);
	MUST(cuStreamSynchronize(blocking));
	EXPECT_FALSE(pinned[0]);
	EXPECT_TRUE(pinned[1] && pinned[2] && pinned[3]);
}

TEST_F(gpu, a_destroyed_streams_handle_is_reused_while_its_work_is_pending)
{
	CUevent event;

	mark(stream, 0);
	event = record(stream);
	MUST(cuStreamDestroy(stream));
	EXPECT_EQ(CUDA_ERROR_INVALID_HANDLE, cuStreamSynchronize(stream));
	EXPECT_TRUE(new_stream(CU_STREAM_NON_BLOCKING) == stream);
	MUST(cuStreamSynchronize(stream));
	EXPECT_FALSE(pinned[0]);
	MUST(cuEventSynchronize(event));
	EXPECT_TRUE(pinned[0]);
}

static void call_the_driver(void *result)
{
	*(CUresult *)result = cuCtxPushCurrent(context);
}

TEST_F(gpu, a_host_function_may_not_call_the_driver)
{
	CUresult result = CUDA_SUCCESS;

	MUST(cuLaunchHostFunc(stream, call_the_driver, &result));
	MUST(cuStreamSynchronize(stream));
	EXPECT_EQ(CUDA_ERROR_NOT_PERMITTED, result);
}

static void wait_for(void *semaphore)
{
	sem_wait(semaphore);
}

static void post(void *semaphore)
{
	sem_post(semaphore);
}

TEST_F(gpu, a_host_function_blocks_only_its_stream)
{
	CUstream other = new_stream(CU_STREAM_NON_BLOCKING);
	sem_t gate;

	sem_init(&gate, 0, 0);
	MUST(cuLaunchHostFunc(stream, wait_for, &gate));
	mark(stream, 0);
	for (int i = 0; i < 100; i++)
		EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
	mark(other, 1);
	MUST(cuStreamSynchronize(other));
	EXPECT_FALSE(pinned[0]);

	post(&gate);
	MUST(cuStreamSynchronize(stream));
	EXPECT_TRUE(pinned[0]);
}

TEST_F(gpu, a_host_function_runs_eventually_without_a_wait)
{
	struct timespec start, end;
	sem_t done;

	sem_init(&done, 0, 0);
	clock_gettime(CLOCK_MONOTONIC, &start);
	mark(stream, 0);
	MUST(cuLaunchHostFunc(stream, post, &done));
	mark(stream, 1);
	wait_for(&done);
	clock_gettime(CLOCK_MONOTONIC, &end);
	EXPECT_GT(end.tv_sec, start.tv_sec);
	EXPECT_TRUE(pinned[0]);
	EXPECT_FALSE(pinned[1]);
}

static void increment(void *byte)
{
	++*(char *)byte;
}

static void *round_trips(void *unused)
{
	char *host = map(NULL, SIZE);

	MUST(cuCtxPushCurrent(context));
	for (char i = 0; i < 100; i++) {
		CUdeviceptr own;

		MUST(cuMemAlloc(&own, SIZE));
		MUST(cuMemHostRegister(memset(host, i, SIZE), SIZE, 0));
		MUST(cuMemcpyHtoDAsync(own, host, SIZE, stream));
		MUST(add(own, SIZE));
		MUST(cuMemcpyDtoHAsync(host, own, SIZE, stream));
		MUST(cuLaunchHostFunc(stream, increment, host));
		MUST(cuStreamSynchronize(stream));
		MUST(host[0] != i + 2 || !all(host + 1, i + 1, SIZE - 1));
		MUST(cuMemHostUnregister(host));
		MUST(cuMemFree(own));
	}
	return NULL;
}

TEST_F(gpu, threads_share_a_stream)
{
	pthread_t threads[4];
	sigset_t everything;

	/* Workers often block every signal, and must still be able to run an emulated kernel. */
	sigfillset(&everything);
	pthread_sigmask(SIG_BLOCK, &everything, NULL);
	for (int i = 0; i < 4; i++)
		MUST(pthread_create(&threads[i], NULL, round_trips, NULL));
	for (int i = 0; i < 4; i++)
		MUST(pthread_join(threads[i], NULL));
	EXPECT_EQ(800, stats().pinned_copies);
}
