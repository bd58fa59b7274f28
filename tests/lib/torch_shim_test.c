// SPDX-License-Identifier: GPL-2.0
/* The allocator of a torch.cuda.MemPool, called as PyTorch calls it. */
#include "../../libgmm/shims/torch_allocator/torch.h"
#include "driver.h"
#include "fixture.h"

NEEDS_DRIVER

#define SEGMENT (20 * MIB)

FIXTURE(shim)
{
	struct rig rig;
	void *custream;
};

FIXTURE_SETUP(shim)
{
	void *context;

	double_setting("devices=2");
	rig_open(RIG, ON_CUDA);
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuStreamCreate, &self->custream, CU_NON_BLOCKING);
	ASSERT_EQ(0, gmm_torch_open(GMM, NULL));
}

FIXTURE_TEARDOWN(shim)
{
	void *context;

	EXPECT_EQ(0, gmm_torch_close(0, 0));
	rig_close(RIG);
	CU(cuStreamDestroy_v2, self->custream);
	CU(cuCtxPopCurrent_v2, &context);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
	EXPECT_FALSE(leaked());
}

static struct gmm_tensor segment_at(struct rig *rig, void *addr)
{
	uint64_t offset;
	gmm_id id;

	must(gmm_lookup(rig->gmm, addr, &id, &offset));
	return words_at(id, offset, SEGMENT);
}

static const char *slot_error(int slot)
{
	static char text[512];

	must(gmm_torch_error(slot, 0, text, sizeof(text)));
	return text;
}

TEST_F(shim, segments_come_from_the_device_pool_and_go_back)
{
	void *addr = gmm_torch_alloc_0(SEGMENT, 0, self->custream);
	gmm_id id = segment_at(RIG, addr).id;

	EXPECT_EQ(SEGMENT, pool_info(RIG, GMM_DEVICE).used);
	EXPECT_EQ(-EBUSY, gmm_torch_close(0, 0));
	gmm_torch_free_0(addr, SEGMENT, 0, self->custream);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, id));
	CU(cuStreamSynchronize, self->custream);
	CU(cuStreamSynchronize, NULL);
	EXPECT_EQ(0, pool_info(RIG, GMM_DEVICE).used);
	EXPECT_STREQ("", slot_error(0));
}

/* The segment belongs to @own, and a copy that gmm does not see reads it on @reader. */
static bool survives_its_free(struct rig *rig, void *own, void *reader)
{
	struct gmm_tensor copy = words(rig, SEGMENT, GMM_DEVICE), next;
	struct gmm_tensor source = patterned(rig, SEGMENT, GMM_DEVICE, 7);
	void *addr = gmm_torch_alloc_0(SEGMENT, 0, own);

	next = segment_at(rig, addr);
	must(gmm_copy(rig->stream, &next, &source));
	must(gmm_stream_sync(rig->stream));
	CU(cuMemcpyDtoDAsync_v2, address(rig, copy.id), addr, SEGMENT, reader);
	gmm_torch_free_0(addr, SEGMENT, 0, own);

	/* The pool would rather grow than wait. */
	must(gmm_pool_set_limit(rig->gmm, GMM_DEVICE, pool_info(rig, GMM_DEVICE).reserved));
	do
		next = words(rig, SEGMENT, GMM_DEVICE);
	while (address(rig, next.id) != addr);
	must(gmm_fill(rig->stream, &next, &(uint32_t){ 0 }));
	must(gmm_stream_sync(rig->stream));
	CU(cuStreamSynchronize, reader);
	return holds_pattern(rig, &copy, 7);
}

TEST_F(shim, a_freed_segment_waits_for_its_stream)
{
	EXPECT_TRUE(survives_its_free(RIG, self->custream, self->custream));
}

TEST_F(shim, a_freed_segment_waits_for_the_default_stream)
{
	EXPECT_TRUE(survives_its_free(RIG, self->custream, NULL));
}

TEST_F(shim, a_capture_survives_growth_a_free_and_running_out)
{
	void *early = gmm_torch_alloc_0(SEGMENT, 0, self->custream), *from, *to, *graph;

	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, 8 * SEGMENT));
	CU(cuStreamBeginCapture_v2, self->custream, CU_CAPTURE_GLOBAL);
	from = gmm_torch_alloc_0(SEGMENT, 0, self->custream);
	to = gmm_torch_alloc_0(SEGMENT, 0, self->custream);
	ASSERT_TRUE(from && to);
	CU(cuMemcpyDtoDAsync_v2, to, from, SEGMENT, self->custream);
	gmm_torch_free_0(early, SEGMENT, 0, self->custream);
	EXPECT_STREQ("", slot_error(0));
	EXPECT_EQ(NULL, gmm_torch_alloc_0(7 * SEGMENT, 0, self->custream));
	CU(cuStreamEndCapture, self->custream, &graph);

	CU(cuGraphDestroy, graph);
	gmm_torch_free_0(from, SEGMENT, 0, self->custream);
	gmm_torch_free_0(to, SEGMENT, 0, self->custream);
	to = gmm_torch_alloc_0(7 * SEGMENT, 0, self->custream);
	EXPECT_NE(NULL, to);
	gmm_torch_free_0(to, 7 * SEGMENT, 0, self->custream);
}

TEST_F(shim, running_out_returns_null_and_keeps_the_reason)
{
	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, SEGMENT));
	EXPECT_EQ(NULL, gmm_torch_alloc_0(2 * SEGMENT, 0, NULL));
	EXPECT_NE(NULL, strstr(slot_error(0), "exceed its limit"));
	EXPECT_EQ(NULL, gmm_torch_alloc_0(0, 0, NULL));
	gmm_torch_free_0(NULL, 0, 0, NULL);
}

TEST_F(shim, each_slot_has_its_own_copy_of_the_options)
{
	char label[] = "static";

	ASSERT_EQ(1, gmm_torch_open(GMM, GMM_OPTS(gmm_alloc_opts, .label = label)));
	ASSERT_EQ(2, gmm_torch_open(GMM, GMM_OPTS(gmm_alloc_opts, .label = "workspace")));
	label[0] = 'X';
	EXPECT_EQ(NULL, gmm_torch_alloc_1(SIZE_MAX, 0, NULL));
	EXPECT_EQ(NULL, gmm_torch_alloc_2(SIZE_MAX, 0, NULL));
	EXPECT_NE(NULL, strstr(slot_error(1), "device memory for static"));
	EXPECT_NE(NULL, strstr(slot_error(2), "device memory for workspace"));
	EXPECT_EQ(0, gmm_torch_close(1, 0));
	EXPECT_EQ(0, gmm_torch_close(2, 0));
}

TEST_F(shim, slots_run_out_and_come_back)
{
	for (int i = 1; i < GMM_TORCH_SLOTS; i++)
		EXPECT_EQ(i, gmm_torch_open(GMM, NULL));
	EXPECT_EQ(-EBUSY, gmm_torch_open(GMM, NULL));
	for (int i = 1; i < GMM_TORCH_SLOTS; i++)
		EXPECT_EQ(0, gmm_torch_close(i, 0));
	EXPECT_EQ(NULL, gmm_torch_alloc_7(SEGMENT, 0, NULL));
	EXPECT_EQ(1, gmm_torch_open(GMM, NULL));
	EXPECT_EQ(0, gmm_torch_close(1, 0));
}

TEST_F(shim, bad_arguments_are_refused)
{
	struct {
		struct gmm_alloc_opts opts;
		uint64_t unknown;
	} newer = { { .size = sizeof(newer) }, 1 };
	struct gmm *host;

	OK(gmm_open(GMM_OPTS(gmm_opts, .device = "host"), &host));
	EXPECT_EQ(-ENODEV, gmm_torch_open(host, NULL));
	gmm_close(host);
	EXPECT_EQ(-E2BIG, gmm_torch_open(GMM, &newer.opts));
	EXPECT_EQ(-EINVAL, gmm_torch_open(GMM, &(struct gmm_alloc_opts){}));
	EXPECT_EQ(-ENOENT, gmm_torch_close(GMM_TORCH_SLOTS, 0));
	EXPECT_EQ(NULL, gmm_torch_alloc_0(SEGMENT, -1, NULL));
	EXPECT_EQ(NULL, gmm_torch_alloc_0(SEGMENT, 1000, NULL));
}

TEST_F(shim, each_device_has_its_own_slots)
{
	struct gmm *other;
	uint64_t offset;
	void *addr;
	gmm_id id;

	if (gmm_open(GMM_OPTS(gmm_opts, .device = "cuda:1"), &other))
		SKIP(return, "needs two devices");
	EXPECT_EQ(NULL, gmm_torch_alloc_0(SEGMENT, 1, NULL));
	ASSERT_EQ(0, gmm_torch_open(other, NULL));
	addr = gmm_torch_alloc_0(SEGMENT, 1, NULL);
	OK(gmm_lookup(other, addr, &id, &offset));
	EXPECT_EQ(0, pool_info(RIG, GMM_DEVICE).used);
	gmm_torch_free_0(addr, SEGMENT, 1, NULL);
	EXPECT_EQ(-ESTALE, gmm_check(other, id));
	EXPECT_EQ(0, gmm_torch_close(0, 1));
	gmm_close(other);
}

TEST_HARNESS_MAIN
