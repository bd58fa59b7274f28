// SPDX-License-Identifier: GPL-2.0
/* What only the CUDA backend does, as the test double sees it. */
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/syscall.h>

#include "driver.h"
#include "fixture.h"

NEEDS_DOUBLE
RIG_FIXTURE(cuda, ON_CUDA)

static void open_with_init_result(struct __test_metadata *_metadata, const char *result,
				  const char *message, bool falls_back)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm *gmm;

	unsetenv("GMM_DEVICE");
	setenv("CUDA_DOUBLE_INIT", result, 1);
	FAILS(ENODEV, message, gmm_open(ON_CUDA, &gmm));
	if (!falls_back) {
		FAILS(ENODEV, "GMM_DEVICE=host", gmm_open(NULL, &gmm));
		return;
	}
	OK(gmm_open(NULL, &gmm));
	OK(gmm_query(gmm, &info));
	EXPECT_STREQ("host", info.device);
	gmm_close(gmm);
}

TEST(without_a_gpu_the_host_is_the_default)
{
	open_with_init_result(_metadata, "100", "finds no GPU", true);
}

TEST(a_gpu_that_cannot_be_used_is_an_error)
{
	open_with_init_result(_metadata, "803", "error 803", false);
}

TEST_F(cuda, kernels_are_checked_against_their_image)
{
	struct gmm_kernel_def def = axpy_def();
	struct gmm *gmm;
	int version;

	OK(gmm_open(ON_CUDA, &gmm));
	def.args_size += 8;
	CU(cuDriverGetVersion, &version);
	if (version >= 12040)
		FAILS(EINVAL, "a struct of 32 bytes", gmm_kernel_register(gmm, &def, NULL));
	def.name = "absent";
	FAILS(ENOENT, "no entry point", gmm_kernel_register(gmm, &def, NULL));
	def.image = "junk";
	def.image_size = 4;
	FAILS(EIO, "cuModuleLoadData", gmm_kernel_register(gmm, &def, NULL));
	gmm_close(gmm);
}

TEST_F(cuda, only_copies_reach_host_storage)
{
	struct gmm_tensor host = words(RIG, 64, GMM_HOST), device = words(RIG, 64, GMM_DEVICE);

	FAILS(EXDEV, "copy it to cuda:0", launch_axpy(RIG, device, 1, host));
	FAILS(EXDEV, "host memory", gmm_fill(STREAM, &host, &(uint32_t){ 0 }));
}

/* Without the fixture: a faulted context releases nothing, which it would report as a leak. */
TEST(a_fault_is_reported_and_blocks_a_save)
{
	struct gmm_tensor x, host;
	struct rig rig;

	rig_open(&rig, ON_CUDA);
	x = words(&rig, 64, GMM_DEVICE);
	host = words(&rig, 64, GMM_HOST);
	OK(gmm_launch(rig.stream, rig.axpy, 1 << 20, NULL, LIST(NULL, x, x)));
	OK(gmm_copy(rig.stream, &host, &x));
	FAILS(EIO, "a stream has failed",
	      gmm_save(rig.gmm, scratch("a"), LIST(NAMES("t"), host), NULL));
	FAILS(EIO, "CUDA_ERROR_ILLEGAL_ADDRESS", gmm_stream_sync(rig.stream));
	EXPECT_EQ(0, scratch_files());
	scratch_remove();
	rig_close(&rig);
}

static void *sync_stream(void *stream)
{
	return gmm_stream_sync(stream) == -EIO ? strdup(gmm_last_error()) : NULL;
}

TEST(a_fault_wakes_every_waiter_with_the_first_cause)
{
	struct gmm_stream *streams[4];
	pthread_t threads[4];
	struct gmm_event fault;
	struct gmm_tensor x;
	struct rig rig;
	char *first;

	rig_open(&rig, ON_CUDA);
	x = words(&rig, 64, GMM_DEVICE);
	OK(gmm_launch(rig.stream, rig.axpy, 16 << 20, NULL, LIST(NULL, x, x)));
	OK(gmm_event_record(rig.stream, &fault));
	for (size_t i = 0; i < ARRAY_SIZE(streams); i++) {
		streams[i] = new_stream(&rig);
		OK(gmm_stream_wait(streams[i], &fault));
	}
	for (size_t i = 0; i < ARRAY_SIZE(streams); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, sync_stream, streams[i]));
	FAILS(EIO, "CUDA_ERROR_ILLEGAL_ADDRESS", gmm_event_sync(&fault));
	first = strdup(gmm_last_error());

	for (size_t i = 0; i < ARRAY_SIZE(streams); i++) {
		char *message;

		pthread_join(threads[i], (void **)&message);
		ASSERT_NE(NULL, message);
		EXPECT_STREQ(first, message);
		free(message);
	}
	/* Not once, as other errors are, but from now on. */
	FAILS(EIO, first, gmm_stream_sync(streams[0]));
	FAILS(EIO, first, gmm_fill(streams[1], &x, &(uint32_t){ 0 }));
	FAILS(EIO, first,
	      gmm_alloc(rig.gmm, 64 * MIB, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &x.id));
	FAILS(EIO, first, gmm_save(rig.gmm, scratch("a"), &(struct gmm_list){}, NULL));
	free(first);
	scratch_remove();
	rig_close(&rig);
}

TEST(after_a_reset_by_other_code_no_old_handle_is_used)
{
	struct gmm_tensor theirs, x;
	struct rig old, fresh;

	rig_open(&old, ON_CUDA);
	x = patterned(&old, MIB, GMM_DEVICE, 1);
	CU(cuDevicePrimaryCtxReset_v2, 0);

	/* The driver gives the new context the old one's handles and addresses. */
	rig_open(&fresh, ON_CUDA);
	theirs = patterned(&fresh, MIB, GMM_DEVICE, 2);
	FAILS(EIO, "has reset cuda:0", gmm_fill(old.stream, &x, &(uint32_t){ 0 }));
	FAILS(EIO, "has reset cuda:0", gmm_stream_sync(old.stream));
	rig_close(&old);
	EXPECT_TRUE(holds_pattern(&fresh, &theirs, 2));
	rig_close(&fresh);
	EXPECT_EQ(0, double_stats().device_bytes);
}

TEST(storage_and_files_need_neither_a_new_driver_nor_our_kernels)
{
	struct gmm_tensor x, host;
	struct gmm_stream *stream;
	struct gmm_list *list;
	struct rig rig = {};

	double_setting("driver=12020");
	double_fail("cuModuleLoadData", 0, CU_UNSUPPORTED_PTX_VERSION);
	OK(gmm_open(ON_CUDA, &rig.gmm));
	stream = rig.stream = new_stream(&rig);
	x = patterned(&rig, MIB, GMM_DEVICE, 1);
	OK(gmm_save(rig.gmm, scratch("a"), LIST(NAMES("t"), x), NULL));
	OK(gmm_load(rig.gmm, scratch("a"), GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE), &list));
	host = list->tensors[0];
	EXPECT_TRUE(holds_pattern(&rig, &host, 1));

	FAILS(EOPNOTSUPP, "upgrade the driver", gmm_fill(stream, &x, &(uint32_t){ 0 }));
	EXPECT_MESSAGE("CUDA_ERROR_UNSUPPORTED_PTX_VERSION");
	gmm_list_release(list);
	rig_close(&rig);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

TEST(each_device_has_its_own_pool_and_events_cross_them)
{
	struct gmm_tensor on_first, on_second, out, in;
	void *buffer = map(NULL, MIB), *custream;
	struct gmm_stream *stream;
	struct rig first, second;
	struct gmm_event copied;
	gmm_id id;

	double_setting("devices=2");
	rig_open(&first, GMM_OPTS(gmm_opts, .device = "cuda:0"));
	rig_open(&second, GMM_OPTS(gmm_opts, .device = "cuda:1"));
	on_first = patterned(&first, MIB, GMM_DEVICE, 1);
	EXPECT_EQ(0, pool_info(&second, GMM_DEVICE).reserved);
	on_second = words(&second, MIB, GMM_DEVICE);

	FAILS(EXDEV, "it is on cuda:0",
	      gmm_adopt(second.gmm, address(&first, on_first.id), 4, NULL, &id));
	OK(gmm_stream_handle(first.stream, &custream));
	FAILS(EXDEV, "cuda:1", gmm_stream_adopt(second.gmm, custream, &stream));

	out = adopted(&first, buffer, MIB, 0);
	in = adopted(&second, buffer, MIB, 0);
	OK(gmm_copy(first.stream, &out, &on_first));
	OK(gmm_event_record(first.stream, &copied));
	OK(gmm_stream_wait(second.stream, &copied));
	OK(gmm_copy(second.stream, &on_second, &in));
	OK(launch_axpy(&second, on_second, 0, on_second));
	EXPECT_TRUE(holds_pattern(&second, &on_second, 1));
	rig_close(&first);
	rig_close(&second);
	EXPECT_FALSE(leaked());
}

TEST(host_memory_prefers_the_gpus_node)
{
	unsigned long nodes[16] = {};
	struct rig rig;
	void *addr;
	int mode;

	double_setting("numa=0");
	rig_open(&rig, ON_CUDA);
	addr = address(&rig, words(&rig, MIB, GMM_HOST).id);
	if (syscall(SYS_get_mempolicy, &mode, nodes, 1024L, addr, (long)MPOL_F_ADDR))
		SKIP(goto out, "this system has no memory policies: %s", strerror(errno));
	EXPECT_EQ(MPOL_PREFERRED, mode);
	EXPECT_EQ(1, nodes[0]);
out:
	rig_close(&rig);
}

TEST(branches_of_a_graph_share_its_staging_buffer_safely)
{
	struct gmm_tensor from[2], to[2];
	struct gmm_stream *streams[2];
	struct gmm_graph *graph;
	struct gmm_event fork;
	struct rig rig;

	double_setting("no_read_only,interleave");
	rig_open(&rig, ON_CUDA);
	for (int i = 0; i < 2; i++) {
		char *bytes = map(NULL, MIB);

		pattern_set(bytes, MIB, i + 1);
		ASSERT_EQ(0, mprotect(bytes, MIB, PROT_READ));
		from[i] = adopted(&rig, bytes, MIB, GMM_ADOPT_READONLY);
		to[i] = words(&rig, MIB, GMM_DEVICE);
		streams[i] = new_stream(&rig);
	}
	OK(gmm_capture_begin(streams[0]));
	OK(gmm_event_record(streams[0], &fork));
	OK(gmm_stream_wait(streams[1], &fork));
	for (int i = 0; i < 2; i++)
		OK(gmm_copy(streams[i], &to[i], &from[i]));
	OK(gmm_capture_end(streams[0],
			   LIST(NAMES("a", "b", "c", "d"), from[0], from[1], to[0], to[1]), NULL,
			   &graph));
	OK(gmm_graph_launch(graph, rig.stream));
	EXPECT_TRUE(holds_pattern(&rig, &to[0], 1) && holds_pattern(&rig, &to[1], 2));
	rig_close(&rig);
}

TEST(a_long_list_of_casts_gets_memory_from_an_idle_pool)
{
	const struct gmm_alloc_opts *on_device = GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE);
	struct gmm_tensor from[60], to[60];
	gmm_id idle[96];
	size_t count = 0;
	struct rig rig;

	double_setting("memory=96");
	rig_open(&rig, ON_CUDA);
	for (size_t i = 0; i < ARRAY_SIZE(from); i++) {
		from[i] = patterned(&rig, 32, GMM_DEVICE, i);
		to[i] = words(&rig, 32, GMM_DEVICE);
	}
	while (!gmm_alloc(rig.gmm, 2 * MIB, on_device, &idle[count]))
		count++;
	while (count)
		OK(gmm_free(rig.gmm, idle[--count]));

	OK(gmm_cast_list(rig.stream, &(struct gmm_list){ ARRAY_SIZE(to), to },
			 &(struct gmm_list){ ARRAY_SIZE(from), from }, NULL));
	EXPECT_TRUE(holds_pattern(&rig, &to[59], 59));
	rig_close(&rig);
}

TEST(a_full_device_is_trimmed_and_then_refuses)
{
	const struct gmm_alloc_opts *on_device = GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE);
	struct gmm_tensor kept, spare[8];
	struct rig rig, other;
	gmm_id id;

	double_setting("memory=96");
	rig_open(&other, ON_CUDA);
	words(&other, 32 * MIB, GMM_DEVICE);
	rig_open(&rig, ON_CUDA);
	kept = patterned(&rig, 8 * MIB, GMM_DEVICE, 1);
	for (size_t i = 0; i < ARRAY_SIZE(spare); i++)
		spare[i] = words(&rig, 2 * MIB, GMM_DEVICE);
	for (size_t i = 0; i < ARRAY_SIZE(spare); i++)
		OK(gmm_free(rig.gmm, spare[i].id));

	OK(gmm_alloc(rig.gmm, 56 * MIB, on_device, &id));
	FAILS(ENOMEM, "CUDA_ERROR_OUT_OF_MEMORY", gmm_alloc(rig.gmm, 4 * MIB, on_device, &id));
	EXPECT_MESSAGE("67108864 bytes in use");
	EXPECT_TRUE(holds_pattern(&rig, &kept, 1));
	rig_close(&rig);
	rig_close(&other);
	EXPECT_FALSE(leaked());
}

TEST_F(cuda, a_pool_grows_in_place_and_work_spans_its_mappings)
{
	struct gmm_tensor first = words(RIG, 6 * MIB, GMM_DEVICE), both, host;
	void *start = address(RIG, first.id);
	struct gmm_graph *graph;

	if (!double_stats().reservations)
		SKIP(return, "the device has no virtual memory calls");
	OK(gmm_free(GMM, first.id));
	both = words(RIG, 10 * MIB, GMM_DEVICE);
	EXPECT_EQ(start, address(RIG, both.id));
	EXPECT_EQ(2, double_stats().mappings);
	EXPECT_GE(12 * MIB, double_stats().device_bytes);

	host = patterned(RIG, 10 * MIB, GMM_HOST, 1);
	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &both, &host));
	OK(gmm_capture_end(STREAM, LIST(NAMES("to", "from"), both, host), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &both, 1));
}

TEST(without_a_cache_a_kernel_that_reads_freed_storage_faults)
{
	struct gmm_tensor x;
	struct rig rig;
	uint32_t *wrong;
	void *addr;

	setenv("GMM_DEBUG", "nocache", 1);
	rig_open(&rig, ON_CUDA);
	wrong = verdict(&rig);
	x = words(&rig, 4096, GMM_DEVICE);
	if (!double_stats().reservations)
		SKIP(goto out, "the device has no virtual memory calls");
	addr = address(&rig, x.id);
	OK(gmm_free(rig.gmm, x.id));
	words(&rig, 4096, GMM_DEVICE);
	OK(queue_expect_unseen(&rig, rig.stream, addr, 4, 0, wrong));
	FAILS(EIO, "CUDA_ERROR_ILLEGAL_ADDRESS", gmm_stream_sync(rig.stream));
out:
	rig_close(&rig);
}

TEST(without_a_cache_a_kernel_that_overruns_faults)
{
	struct rig rig;
	uint32_t *wrong;
	void *addr;

	setenv("GMM_DEBUG", "nocache", 1);
	rig_open(&rig, ON_CUDA);
	wrong = verdict(&rig);
	addr = address(&rig, filled_on(&rig, rig.stream, 4096, 0).id);
	OK(queue_expect_unseen(&rig, rig.stream, addr, 4096, 0, wrong));
	OK(gmm_stream_sync(rig.stream));
	OK(queue_expect_unseen(&rig, rig.stream, addr, 4100, 0, wrong));
	FAILS(EIO, "CUDA_ERROR_ILLEGAL_ADDRESS", gmm_stream_sync(rig.stream));
	rig_close(&rig);
}

TEST_HARNESS_MAIN
