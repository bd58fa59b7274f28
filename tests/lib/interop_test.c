// SPDX-License-Identifier: GPL-2.0
/* gmm beside other code that calls the driver. These run on a real GPU too. */
#include <pthread.h>

#include "driver.h"
#include "fixture.h"

NEEDS_DRIVER

FIXTURE(interop)
{
	struct rig rig;
	void *custream;
};

FIXTURE_SETUP(interop)
{
	void *context;

	rig_open(RIG, ON_CUDA);
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuStreamCreate, &self->custream, CU_NON_BLOCKING);
}

FIXTURE_TEARDOWN(interop)
{
	void *context;

	rig_close(RIG);
	CU(cuStreamDestroy_v2, self->custream);
	CU(cuCtxPopCurrent_v2, &context);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

static void own_copy(struct rig *rig, struct gmm_tensor dst, struct gmm_tensor src, void *custream)
{
	CU(cuMemcpyDtoDAsync_v2, address(rig, dst.id), address(rig, src.id), MIB, custream);
}

static struct gmm_stream *adopted_stream(struct rig *rig, void *custream)
{
	struct gmm_stream *stream;

	must(gmm_stream_adopt(rig->gmm, custream, &stream));
	return stream;
}

TEST_F(interop, work_on_an_adopted_stream_runs_in_order)
{
	void *custreams[] = { self->custream, NULL };

	for (uint32_t i = 0; i < ARRAY_SIZE(custreams); i++) {
		struct gmm_stream *stream = adopted_stream(RIG, custreams[i]);
		struct gmm_tensor a = patterned(RIG, MIB, GMM_DEVICE, i + 1);
		struct gmm_tensor b = words(RIG, MIB, GMM_DEVICE), c = words(RIG, MIB, GMM_DEVICE);
		struct gmm_tensor d = words(RIG, MIB, GMM_DEVICE);

		own_copy(RIG, b, a, custreams[i]);
		OK(gmm_copy(stream, &c, &b));
		own_copy(RIG, d, c, custreams[i]);
		OK(gmm_stream_sync(stream));
		EXPECT_TRUE(holds_pattern(RIG, &d, i + 1));
		OK(gmm_stream_destroy(stream));
		CU(cuStreamSynchronize, custreams[i]);
	}
	FAILS(EINVAL, "each thread",
	      gmm_stream_adopt(GMM, (void *)2, &(struct gmm_stream *){ NULL }));
}

static void own_kernel(struct gmm_tensor y, struct rig *rig, void *custream, void **module)
{
	struct axpy_args args = { address(rig, y.id), 1, address(rig, y.id) };
	void *function, *params[] = { &(uint64_t){ 1 }, &args };

	CU(cuModuleLoadData, module, axpy_def().image);
	CU(cuModuleGetFunction, &function, *module, "axpy");
	CU(cuLaunchKernel, function, 1, 1, 1, 1, 1, 1, 0, custream, params, NULL);
}

TEST_F(interop, foreign_work_in_a_capture_is_refused_by_name)
{
	struct gmm_tensor a = patterned(RIG, MIB, GMM_DEVICE, 1),
			  b = patterned(RIG, MIB, GMM_DEVICE, 2);
	struct gmm_stream *shared = adopted_stream(RIG, self->custream);
	const struct gmm_list *list = LIST(NAMES("a", "b"), a, b);
	struct gmm_graph *graph;
	struct gmm_event fork;
	void *module, *handle;
	int version;

	OK(gmm_capture_begin(shared));
	own_copy(RIG, b, a, self->custream);
	FAILS(EOPNOTSUPP, "a copy was put on the CUstream",
	      gmm_capture_end(shared, list, NULL, &graph));

	/* On a stream that has joined, and on one that is shared only during the capture. */
	CU(cuDriverGetVersion, &version);
	for (int late = 0; late < 2; late++) {
		OK(gmm_capture_begin(STREAM));
		OK(gmm_event_record(STREAM, &fork));
		OK(gmm_stream_wait(shared, &fork));
		handle = self->custream;
		if (late)
			OK(gmm_stream_handle(STREAM, &handle));
		own_kernel(b, RIG, handle, &module);
		FAILS(EOPNOTSUPP, version >= 12030 ? "kernel \"axpy\"" : "a kernel",
		      gmm_capture_end(STREAM, list, NULL, &graph));
		CU(cuModuleUnload, module);
	}
	OK(gmm_stream_sync(shared));
	EXPECT_TRUE(holds_pattern(RIG, &b, 2));

	OK(gmm_capture_begin(shared));
	OK(gmm_copy(shared, &b, &a));
	OK(gmm_capture_end(shared, list, NULL, &graph));
	OK(gmm_graph_launch(graph, shared));
	OK(gmm_stream_sync(shared));
	EXPECT_TRUE(holds_pattern(RIG, &b, 1));

	FAILS(EOPNOTSUPP, "legacy", gmm_capture_begin(adopted_stream(RIG, NULL)));
	OK(gmm_capture_begin(shared));
	OK(gmm_stream_destroy(shared));
	CU(cuStreamSynchronize, self->custream);
}

TEST_F(interop, an_event_covers_the_callers_own_work)
{
	struct gmm_tensor a = patterned(RIG, MIB, GMM_DEVICE, 1), b = words(RIG, MIB, GMM_DEVICE);
	struct gmm_stream *stream = new_stream(RIG);
	struct gmm_event copied;
	void *custream;

	OK(gmm_stream_handle(stream, &custream));
	own_copy(RIG, b, a, custream);
	OK(gmm_event_record(stream, &copied));
	OK(gmm_stream_wait(STREAM, &copied));
	EXPECT_TRUE(holds_pattern(RIG, &b, 1));
}

TEST_F(interop, declared_storage_is_not_recycled_under_the_callers_work)
{
	struct gmm_tensor a = patterned(RIG, MIB, GMM_DEVICE, 1), b = words(RIG, MIB, GMM_DEVICE);
	struct gmm_stream *stream = adopted_stream(RIG, self->custream);

	warm_pool(RIG, GMM_DEVICE, 8 * MIB);
	OK(gmm_stream_use(stream, a.id));
	own_copy(RIG, b, a, self->custream);
	OK(gmm_free(GMM, a.id));
	for (int i = 0; i < 9; i++)
		filled_on(RIG, STREAM, MIB, 0);
	OK(gmm_stream_sync(STREAM));

	CU(cuStreamSynchronize, self->custream);
	EXPECT_TRUE(holds_pattern(RIG, &b, 1));
}

static void end_capture(void *custream)
{
	void *graph;

	CU(cuStreamEndCapture, custream, &graph);
	CU(cuGraphDestroy, graph);
}

TEST_F(interop, the_callers_capture_of_a_shared_stream_is_left_alone)
{
	struct gmm_tensor a = patterned(RIG, MIB, GMM_DEVICE, 1), b = words(RIG, MIB, GMM_DEVICE);
	struct gmm_tensor c = words(RIG, MIB, GMM_DEVICE),
			  host = adopted(RIG, map(NULL, MIB), MIB, 0);
	struct gmm_stream *stream = adopted_stream(RIG, self->custream);
	struct gmm_event event;

	OK(gmm_stream_use(stream, a.id));
	OK(gmm_stream_use(stream, host.id));
	OK(gmm_fill(stream, &c, &(uint32_t){ 0 }));
	own_copy(RIG, b, a, self->custream);

	CU(cuStreamBeginCapture_v2, self->custream, CU_CAPTURE_GLOBAL);
	FAILS(EBUSY, "a CUDA capture", gmm_fill(stream, &c, &(uint32_t){ 0 }));
	FAILS(EBUSY, "a CUDA capture", gmm_event_record(stream, &event));
	FAILS(EBUSY, "a CUDA capture", gmm_stream_sync(stream));
	FAILS(EBUSY, "a CUDA capture", gmm_stream_destroy(stream));
	FAILS(EBUSY, "a CUDA capture", gmm_free(GMM, host.id));
	OK(gmm_check(GMM, host.id));
	OK(gmm_free(GMM, a.id));
	OK(gmm_flush(GMM));
	EXPECT_EQ(MIB, pool_info(RIG, GMM_DEVICE).pending);
	end_capture(self->custream);

	OK(gmm_free(GMM, host.id));
	EXPECT_EQ(0, pool_info(RIG, GMM_DEVICE).pending);
	EXPECT_TRUE(holds_pattern(RIG, &b, 1));
}

TEST_F(interop, a_free_during_the_callers_capture_waits_only_for_what_it_can)
{
	struct gmm_tensor parent = words(RIG, MIB, GMM_HOST), device = words(RIG, MIB, GMM_DEVICE);
	struct gmm_tensor inside = adopted(RIG, address(RIG, parent.id), MIB, 0);
	struct gmm_stream *stream = adopted_stream(RIG, self->custream);

	OK(gmm_stream_use(stream, parent.id));
	OK(gmm_copy(stream, &device, &inside));
	CU(cuStreamBeginCapture_v2, self->custream, CU_CAPTURE_GLOBAL);
	OK(gmm_free(GMM, parent.id));
	OK(gmm_free(GMM, inside.id));
	OK(gmm_stream_use(stream, device.id));
	FAILS(EBUSY, "a CUDA capture", gmm_save(GMM, scratch("a"), LIST(NAMES("t"), device), NULL));
	end_capture(self->custream);
}

TEST_F(interop, a_save_waits_for_declared_work)
{
	struct gmm_tensor a = patterned(RIG, MIB, GMM_DEVICE, 1),
			  b = patterned(RIG, MIB, GMM_DEVICE, 2);
	struct gmm_list *list;

	OK(gmm_stream_use(adopted_stream(RIG, self->custream), b.id));
	own_copy(RIG, b, a, self->custream);
	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("t"), b), NULL));
	OK(gmm_load(GMM, scratch("a"), NULL, &list));
	EXPECT_TRUE(holds_pattern(RIG, list->tensors, 1));
	gmm_list_release(list);
}

TEST_F(interop, events_do_not_pile_up_when_the_caller_does_the_waiting)
{
	struct gmm_stream *stream = adopted_stream(RIG, self->custream);

	if (!on_double())
		SKIP(return, "only the double counts events");
	for (int round = 0; round < 1000; round++) {
		gmm_id id;

		OK(gmm_alloc(GMM, 64,
			     GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = stream), &id));
		OK(gmm_free(GMM, id));
		CU(cuStreamSynchronize, self->custream);
	}
	EXPECT_GT(100, double_stats().objects);
}

/* Every kind of driver call that gmm makes, in a context of its own. */
static void *do_everything(void *arg)
{
	void *buffer = map(NULL, MIB), *context = &context;
	struct gmm_tensor device, host;
	int mode = CU_CAPTURE_GLOBAL;
	struct gmm_graph *graph;
	struct gmm_list *list;
	struct rig rig;
	bool right;

	rig_open(&rig, ON_CUDA);
	device = patterned(&rig, MIB, GMM_DEVICE, 1);
	host = adopted(&rig, buffer, MIB, 0);
	must(gmm_save(rig.gmm, scratch("a"), LIST(NAMES("t"), device), NULL));
	must(gmm_load(rig.gmm, scratch("a"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &list));
	must(gmm_capture_begin(rig.stream));
	must(gmm_copy(rig.stream, &host, list->tensors));
	must(gmm_capture_end(rig.stream, LIST(NAMES("to", "from"), host, list->tensors[0]), NULL,
			     &graph));
	must(gmm_graph_launch(graph, rig.stream));
	must(gmm_stream_sync(rig.stream));
	right = pattern_is(buffer, MIB, 1);
	gmm_list_release(list);
	must(gmm_pool_trim(rig.gmm, GMM_DEVICE, 0));
	must(gmm_pool_trim(rig.gmm, GMM_HOST, 0));
	rig_close(&rig);

	CU(cuCtxGetCurrent, &context);
	CU(cuThreadExchangeStreamCaptureMode, &mode);
	if (context || mode != CU_CAPTURE_GLOBAL)
		return "the thread is not as it was";
	return right ? NULL : "the bytes are wrong";
}

TEST_F(interop, calls_restore_the_threads_state_and_invalidate_no_capture)
{
	pthread_t thread;
	void *problem;

	CU(cuStreamBeginCapture_v2, self->custream, CU_CAPTURE_GLOBAL);
	ASSERT_EQ(0, pthread_create(&thread, NULL, do_everything, NULL));
	pthread_join(thread, &problem);
	EXPECT_EQ(NULL, problem) TH_LOG("%s", (char *)problem);
	end_capture(self->custream);
}

TEST_F(interop, adopted_device_memory_goes_stale_when_the_driver_frees_it)
{
	struct gmm_tensor from = patterned(RIG, MIB, GMM_DEVICE, 1), x, fresh;
	struct gmm_graph *graph;
	char *addr, *again;
	uint64_t offset;
	gmm_id id;

	CU(cuMemAlloc_v2, (void **)&addr, 2 * MIB);
	FAILS(EFAULT, "past the end", gmm_adopt(GMM, addr + MIB, MIB + 1, NULL, &id));
	x = adopted(RIG, addr + MIB, MIB, 0);
	EXPECT_EQ(GMM_DEVICE, query(RIG, x.id).place);
	EXPECT_EQ(GMM_CHECKED, query(RIG, x.id).guarantee);
	OK(gmm_lookup(GMM, addr + MIB + 8, &id, &offset));
	EXPECT_EQ(x.id, id);

	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &x, &from));
	OK(launch_axpy(RIG, x, 0, from));
	OK(gmm_capture_end(STREAM, LIST(NAMES("x", "from"), x, from), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &x, 1));

	CU(cuMemFree_v2, addr);
	CU(cuMemAlloc_v2, (void **)&again, 2 * MIB);
	EXPECT_TRUE(again == addr || !on_double());
	FAILS(ESTALE, "freed or remapped", gmm_graph_launch(graph, STREAM));
	FAILS(ESTALE, "freed or remapped", gmm_check(GMM, x.id));
	fresh = adopted(RIG, again + MIB, MIB, 0);
	OK(gmm_check(GMM, fresh.id));

	CU(cuMemFree_v2, again);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, fresh.id));
	OK(gmm_free(GMM, x.id));
	OK(gmm_free(GMM, fresh.id));
}

static void back_with_memory(char *addr, size_t size)
{
	uint64_t handle;

	CU(cuMemCreate, &handle, size, CU_ALLOCATION, 0);
	CU(cuMemMap, addr, size, 0, handle, 0);
	CU(cuMemRelease, handle);
	CU(cuMemSetAccess, addr, size, CU_ACCESS, 1);
}

TEST_F(interop, adopted_device_memory_goes_stale_when_any_of_its_mappings_is_replaced)
{
	struct gmm_tensor first, both;
	size_t granule;
	int can_map;
	char *addr;
	gmm_id id;

	CU(cuDeviceGetAttribute, &can_map, CU_ATTRIBUTE_VIRTUAL_MEMORY, 0);
	if (!can_map)
		SKIP(return, "the device has no virtual memory calls");
	CU(cuMemGetAllocationGranularity, &granule, CU_ALLOCATION, 0);
	CU(cuMemAddressReserve, (void **)&addr, 3 * granule, 0, NULL, 0);
	back_with_memory(addr, granule);
	back_with_memory(addr + granule, granule);
	EXPECT_EQ(-EFAULT, gmm_adopt(GMM, addr, 2 * granule + 1, NULL, &id));
	EXPECT_EQ(-EFAULT, gmm_adopt(GMM, addr + 2 * granule, 1, NULL, &id));
	first = adopted(RIG, addr, granule, 0);
	both = adopted(RIG, addr, 2 * granule, 0);
	OK(gmm_check(GMM, both.id));

	CU(cuMemUnmap, addr + granule, granule);
	back_with_memory(addr + granule, granule);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, both.id));
	OK(gmm_check(GMM, first.id));

	CU(cuMemUnmap, addr, granule);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, first.id));
	CU(cuMemUnmap, addr + granule, granule);
	CU(cuMemAddressFree, addr, 3 * granule);
}

TEST_F(interop, trusted_device_memory_costs_no_driver_call)
{
	struct gmm_tensor checked, trusted;
	uint64_t calls, version;
	void *addr;

	CU(cuMemAlloc_v2, &addr, MIB);
	trusted = adopted(RIG, addr, MIB, GMM_ADOPT_TRUSTED);
	checked = adopted(RIG, addr, MIB, 0);
	calls = double_stats().calls;
	OK(gmm_check(GMM, trusted.id));
	EXPECT_EQ(calls, double_stats().calls);
	EXPECT_EQ(GMM_TRUSTED, query(RIG, trusted.id).guarantee);

	version = query(RIG, checked.id).version;
	OK(gmm_fill(STREAM, &trusted, &(uint32_t){ 0 }));
	EXPECT_LT(version, query(RIG, checked.id).version);
	OK(gmm_free(GMM, trusted.id));
	CU(cuMemFree_v2, addr);
}

TEST_F(interop, closing_the_owner_neither_waits_for_a_capture_nor_invalidates_it)
{
	struct gmm_stream *stream = adopted_stream(RIG, self->custream);
	struct rig owner;
	void *graph;
	gmm_id id;

	rig_open(&owner, ON_CUDA);
	id = adopted(RIG, address(&owner, words(&owner, MIB, GMM_DEVICE).id), MIB, 0).id;
	OK(gmm_stream_use(stream, id));
	CU(cuStreamBeginCapture_v2, self->custream, CU_CAPTURE_GLOBAL);
	rig_close(&owner);
	CU(cuStreamEndCapture, self->custream, &graph);
	CU(cuGraphDestroy, graph);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, id));
}

TEST_F(interop, only_a_context_on_the_same_gpu_adopts_device_storage)
{
	void *addr = address(RIG, words(RIG, MIB, GMM_DEVICE).id);
	struct rig host;
	gmm_id id;

	rig_open(&host, GMM_OPTS(gmm_opts, .device = "host"));
	FAILS(EXDEV, "it is on cuda:0", gmm_adopt(host.gmm, addr, MIB, NULL, &id));
	rig_close(&host);
}

TEST_HARNESS_MAIN
