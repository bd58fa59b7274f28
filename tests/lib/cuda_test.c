// SPDX-License-Identifier: GPL-2.0
/* What only the CUDA backend does, as the test double sees it. */
#include "fixture.h"

enum {
	OUT_OF_MEMORY = 2,
	UNKNOWN = 999
};

NEEDS_DOUBLE
RIG_FIXTURE(cuda, GMM_OPTS(gmm_opts, .device = "cuda"))

static void open_with_init_result(struct __test_metadata *_metadata, const char *result,
				  const char *message, bool falls_back)
{
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm *gmm;

	unsetenv("GMM_DEVICE");
	setenv("CUDA_DOUBLE_INIT", result, 1);
	FAILS(ENODEV, message, gmm_open(GMM_OPTS(gmm_opts, .device = "cuda"), &gmm));
	if (!falls_back) {
		FAILS(ENODEV, "GMM_DEVICE=host", gmm_open(NULL, &gmm));
		return;
	}
	OK(gmm_open(NULL, &gmm));
	OK(gmm_describe(gmm, &info));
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

	OK(gmm_open(GMM_OPTS(gmm_opts, .device = "cuda"), &gmm));
	def.args_size += 8;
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

/* Without the fixture: a ruined context releases nothing, which that would take for a leak. */
TEST(a_fault_is_reported_and_blocks_a_save)
{
	struct gmm_tensor x, host;
	struct rig rig;

	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "cuda"));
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

/* The whole job, stopping at the first error. Returns 1 if it ends with the wrong bytes. */
static int whole_job(struct gmm *gmm, void *buffer, const char *path)
{
	const struct gmm_load_opts *to_device = GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE);
	struct gmm_tensor in = words_at(0, 0, 64), out = in, mid = in;
	struct gmm_list *list = NULL;
	struct gmm_stream *stream;
	struct gmm_graph *graph;
	int ret;

	pattern_set(buffer, 64, 1);
	memset((char *)buffer + 64, 0, 64);
	ret = gmm_stream_create(gmm, NULL, &stream);
	ret = ret ?: gmm_adopt(gmm, buffer, 64, NULL, &in.id);
	ret = ret ?: gmm_adopt(gmm, (char *)buffer + 64, MIB, NULL, &out.id);
	ret = ret ?: gmm_alloc(gmm, 64, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &mid.id);
	ret = ret ?: gmm_fill(stream, &mid, &(uint32_t){ 0 });
	ret = ret ?: gmm_copy(stream, &mid, &in);
	ret = ret ?: gmm_save(gmm, path, LIST(NAMES("t"), mid), NULL);
	ret = ret ?: gmm_load(gmm, path, to_device, &list);
	ret = ret ?: gmm_capture_begin(stream);
	ret = ret ?: gmm_fill(stream, &mid, &(uint32_t){ 0 });
	ret = ret ?: gmm_copy(stream, &in, list->tensors);
	ret = ret ?: gmm_copy(stream, &mid, &in);
	ret = ret ?: gmm_copy(stream, &out, &mid);
	ret = ret   ?:
		      gmm_capture_end(
			      stream,
			      LIST(NAMES("t", "in", "mid", "out"), list->tensors[0], in, mid, out),
			      &graph);
	ret = ret ?: gmm_graph_launch(graph, stream);
	ret = ret ?: gmm_stream_sync(stream);
	gmm_unload(gmm, list);
	return ret ?: !pattern_is((char *)buffer + 64, 64, 1);
}

TEST(a_failed_driver_call_gives_an_error_or_the_right_bytes)
{
	static const char *const calls[] = {
		"cuDeviceGet",		"cuDevicePrimaryCtxRetain",
		"cuModuleLoadData",	"cuModuleGetFunction",
		"cuMemAlloc",		"cuMemHostRegister",
		"cuStreamCreate",	"cuEventCreate",
		"cuEventRecord",	"cuEventQuery",
		"cuEventSynchronize",	"cuLaunchKernel",
		"cuLaunchHostFunc",	"cuMemcpyHtoDAsync",
		"cuMemcpyDtoHAsync",	"cuGraphCreate",
		"cuGraphAddKernelNode", "cuGraphAddMemcpyNode",
		"cuGraphAddHostNode",	"cuGraphInstantiateWithFlags",
		"cuGraphLaunch",
	};
	void *buffer = map(NULL, 2 * MIB);
	size_t errors = 0;

	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		for (unsigned int skip = 0; skip < 4; skip++) {
			struct gmm *gmm = NULL;
			int ret;

			double_fail(calls[i], skip, skip % 2 ? OUT_OF_MEMORY : UNKNOWN);
			ret = gmm_open(GMM_OPTS(gmm_opts, .device = "cuda"), &gmm);
			ret = ret ?: whole_job(gmm, buffer, scratch("a"));
			ASSERT_GE(0, ret) TH_LOG("wrong bytes after %s failed", calls[i]);
			if (ret) {
				EXPECT_MESSAGE(calls[i]);
				errors++;
			}
			double_fail(calls[i], 0, 0);
			gmm_close(gmm);
		}
	}
	scratch_remove();
	EXPECT_LE(ARRAY_SIZE(calls), errors);
	EXPECT_FALSE(leaked());
}

TEST_HARNESS_MAIN
