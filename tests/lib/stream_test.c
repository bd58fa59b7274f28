// SPDX-License-Identifier: GPL-2.0
/* Copies, fills and kernels, and what a stream keeps alive. */
#include <pthread.h>

#include "fixture.h"

RIG_FIXTURE(stream, NULL)

/* Owned on the host, owned on the device, adopted, and adopted inside owned storage. */
static struct gmm_tensor of_kind(struct rig *rig, int kind, size_t bytes)
{
	if (kind <= GMM_DEVICE)
		return words(rig, bytes, kind);
	if (kind == 2)
		return adopted(rig, (char *)map(NULL, bytes + 12) + 12, bytes, 0);
	return adopted(rig, (char *)address(rig, words(rig, bytes + 4, GMM_HOST).id) + 4, bytes, 0);
}

TEST_F(stream, copies_between_every_kind_of_storage)
{
	static const size_t sizes[] = { 4, 4 * MIB + 4100 };
	uint32_t pattern = 0;

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		struct gmm_tensor from[4], to[4];

		for (int kind = 0; kind < 4; kind++) {
			from[kind] = of_kind(RIG, kind, sizes[i]);
			to[kind] = of_kind(RIG, kind, sizes[i]);
		}
		for (int src = 0; src < 4; src++) {
			struct gmm_tensor fresh = patterned(RIG, sizes[i], GMM_DEVICE, ++pattern);

			OK(gmm_copy(STREAM, &from[src], &fresh));
			OK(gmm_free(GMM, fresh.id));
			for (int dst = 0; dst < 4; dst++) {
				OK(gmm_copy(STREAM, &to[dst], &from[src]));
				EXPECT_TRUE(holds_pattern(RIG, &to[dst], pattern))
				TH_LOG("%zu bytes from kind %d to kind %d", sizes[i], src, dst);
			}
		}
	}
}

TEST_F(stream, fill_sets_its_elements_and_no_others)
{
	static const uint32_t dtypes[] = { GMM_U8, GMM_BF16, GMM_F32, GMM_I64 };
	static const uint8_t element[] = { 1, 2, 3, 4, 5, 6, 7, 8 };
	static uint8_t got[4096], want[4096];

	for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
		struct gmm_tensor all = patterned(RIG, sizeof(got), GMM_DEVICE, 1), part;
		size_t width = gmm_dtype_bits(dtypes[i]) / 8;

		OK(gmm_tensor_init(&part, all.id, dtypes[i], 2, (int64_t[]){ 3, 99 }));
		part.offset = 8;
		OK(gmm_fill(STREAM, &part, element));
		download(RIG, &all, got);

		pattern_set(want, sizeof(want), 1);
		for (size_t j = 0; j < 3 * 99; j++)
			memcpy(want + 8 + j * width, element, width);
		EXPECT_EQ(0, memcmp(want, got, sizeof(got)));
	}
}

TEST_F(stream, kernels_run_once_for_each_index_and_in_order)
{
	enum {
		COUNT = 300001
	};
	struct gmm_tensor x = patterned(RIG, 4 * COUNT, GMM_DEVICE, 1);
	struct gmm_tensor y = patterned(RIG, 4 * COUNT, GMM_DEVICE, 2);
	static uint32_t got[COUNT];

	OK(launch_axpy(RIG, y, 3, x));
	OK(launch_axpy(RIG, x, 5, y));
	download(RIG, &x, got);
	for (size_t i = 0; i < COUNT; i++)
		ASSERT_EQ(16 * pattern_word(1, i) + 5 * pattern_word(2, i), got[i]);
}

TEST_F(stream, empty_tensors_do_nothing)
{
	struct gmm_tensor a = words(RIG, 0, GMM_DEVICE), b = words(RIG, 0, GMM_DEVICE);

	OK(gmm_copy(STREAM, &a, &b));
	OK(gmm_fill(STREAM, &a, &(uint32_t){ 1 }));
	OK(launch_axpy(RIG, a, 1, b));
	OK(gmm_stream_sync(STREAM));
}

TEST_F(stream, only_writes_increment_the_version)
{
	struct gmm_tensor x = words(RIG, 64, GMM_DEVICE), y = words(RIG, 64, GMM_DEVICE);
	uint64_t read = query(RIG, x.id).version, written = query(RIG, y.id).version;

	OK(gmm_copy(STREAM, &y, &x));
	EXPECT_LT(written, query(RIG, y.id).version);
	written = query(RIG, y.id).version;
	OK(launch_axpy(RIG, y, 1, x));
	EXPECT_LT(written, query(RIG, y.id).version);
	EXPECT_EQ(read, query(RIG, x.id).version);
}

TEST_F(stream, freed_memory_waits_for_queued_work)
{
	struct gmm_tensor src = patterned(RIG, MIB, GMM_HOST, 1), dst = words(RIG, MIB, GMM_DEVICE);
	void *addr = address(RIG, src.id);
	uint64_t offset;
	gmm_id next;

	gate_close(RIG, 10000);
	OK(gmm_copy(STREAM, &dst, &src));
	OK(gmm_free(GMM, src.id));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, src.id));
	/* More than the pool has free, so a block that came back too early is among them. */
	for (int i = 0; i < 8; i++)
		pattern_set(address(RIG, words(RIG, MIB, GMM_HOST).id), MIB, 2);
	gate_open();

	OK(gmm_stream_sync(STREAM));
	for (int i = 0; i < 8 && gmm_lookup(GMM, addr, &next, &offset); i++)
		words(RIG, MIB, GMM_HOST);
	OK(gmm_lookup(GMM, addr, &next, &offset));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
}

TEST_F(stream, freeing_an_adoption_waits_for_queued_work)
{
	void *buffer = map(NULL, MIB);
	struct gmm_tensor src = patterned(RIG, MIB, GMM_DEVICE, 1),
			  dst = adopted(RIG, buffer, MIB, 0);

	gate_close(RIG, 100);
	OK(gmm_copy(STREAM, &dst, &src));
	OK(gmm_free(GMM, dst.id));
	EXPECT_TRUE(pattern_is(buffer, MIB, 1));
	munmap(buffer, MIB);
	OK(gmm_stream_sync(STREAM));
}

TEST_F(stream, destroying_a_stream_or_a_context_waits)
{
	void *buffer = map(NULL, 4096);
	struct gmm_tensor dst = adopted(RIG, buffer, 4096, 0);
	struct gmm_tensor one = patterned(RIG, 4096, GMM_DEVICE, 1);
	struct gmm_tensor two = patterned(RIG, 4096, GMM_DEVICE, 2);

	gate_close(RIG, 50);
	OK(gmm_copy(STREAM, &dst, &one));
	gmm_stream_destroy(STREAM);
	EXPECT_TRUE(pattern_is(buffer, 4096, 1));

	OK(gmm_stream_create(GMM, NULL, &STREAM));
	gate_close(RIG, 50);
	OK(gmm_copy(STREAM, &dst, &two));
	rig_close(RIG);
	EXPECT_TRUE(pattern_is(buffer, 4096, 2));
}

TEST_F(stream, wrong_operands_are_refused)
{
	struct gmm_tensor a = patterned(RIG, 64, GMM_DEVICE, 1), b = words(RIG, 64, GMM_DEVICE), t;
	struct gmm_tensor half = words_at(a.id, 0, 32);

	FAILS(EINVAL, "source is U32[8] and the destination U32[16]", gmm_copy(STREAM, &b, &half));
	t = words_at(a.id, 28, 32);
	FAILS(EINVAL, "overlap", gmm_copy(STREAM, &t, &half));
	t = words_at(a.id, 36, 32);
	FAILS(EINVAL, "overrun", gmm_copy(STREAM, &t, &half));
	t = words_at(a.id, UINT64_MAX - 3, 32);
	FAILS(EINVAL, "overrun", gmm_copy(STREAM, &t, &half));
	t = words_at(a.id, 2, 32);
	FAILS(EINVAL, "not aligned", gmm_fill(STREAM, &t, &(uint32_t){ 0 }));

	t = half;
	t.strides[0] = 2;
	FAILS(EOPNOTSUPP, "with strides [2] is not dense", gmm_copy(STREAM, &t, &half));
	t.strides[0] = 3;
	FAILS(EINVAL, "overrun", launch_axpy(RIG, t, 1, b));
	t.strides[0] = -1;
	FAILS(EINVAL, "negative stride", launch_axpy(RIG, t, 1, b));
	t.strides[0] = INT64_MAX;
	FAILS(EINVAL, "overflow", launch_axpy(RIG, t, 1, b));
	t = a;
	t.ndim = 9;
	FAILS(EINVAL, "9 dimensions", gmm_copy(STREAM, &t, &b));
	t = a;
	t.dtype = GMM_F32;
	FAILS(EINVAL, "it is F32, and the kernel takes U32", launch_axpy(RIG, t, 1, b));
	t.dtype = 0;
	FAILS(EINVAL, "not a dtype", gmm_copy(STREAM, &t, &b));
	FAILS(EINVAL, "takes 2 tensors", gmm_launch(STREAM, RIG->axpy, 1, NULL, LIST(NULL, a)));

	t = adopted(RIG, map(NULL, 4096), 64, GMM_ADOPT_READONLY);
	FAILS(EROFS, "read-only", gmm_copy(STREAM, &t, &a));
	OK(gmm_free(GMM, b.id));
	FAILS(ESTALE, "was freed", gmm_copy(STREAM, &a, &b));
	EXPECT_TRUE(holds_pattern(RIG, &a, 1));
}

TEST_F(stream, wrong_kernels_are_refused)
{
	struct gmm_kernel_def def = axpy_def();
	struct gmm_tensor t = words(RIG, 4, GMM_DEVICE);
	struct rig other;

	FAILS(EEXIST, "\"axpy\"", gmm_kernel_register(GMM, &def, NULL));
	def.name = "other";
	def.args_size = 16;
	FAILS(EINVAL, "param 1", gmm_kernel_register(GMM, &def, NULL));
	FAILS(EINVAL, RIG->gpu ? "needs its image" : "needs its host function",
	      gmm_kernel_register(GMM, GMM_OPTS(gmm_kernel_def, .name = "k", .args_size = 8),
				  NULL));

	rig_open(&other, NULL);
	FAILS(EINVAL, "another context", gmm_launch(STREAM, other.axpy, 1, NULL, LIST(NULL, t, t)));
	rig_close(&other);
}

static void *add_up(void *arg)
{
	struct rig rig = *(struct rig *)arg;
	struct gmm_tensor sum;
	uint32_t got[64];

	must(gmm_stream_create(rig.gmm, NULL, &rig.stream));
	sum = words(&rig, sizeof(got), GMM_DEVICE);
	must(gmm_fill(rig.stream, &sum, &(uint32_t){ 0 }));
	for (uint32_t i = 1; i <= 300; i++) {
		struct gmm_tensor term = words(&rig, sizeof(got), GMM_DEVICE);

		must(gmm_fill(rig.stream, &term, &i));
		must(launch_axpy(&rig, sum, 1, term));
		must(gmm_free(rig.gmm, term.id));
	}
	download(&rig, &sum, got);
	gmm_stream_destroy(rig.stream);
	return (void *)(uintptr_t)got[63];
}

TEST_F(stream, streams_in_threads_recycle_each_others_memory_safely)
{
	pthread_t threads[4];
	void *sum;

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, add_up, RIG));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		pthread_join(threads[i], &sum);
		EXPECT_EQ(300 * 301 / 2, (uintptr_t)sum);
	}
}

TEST_HARNESS_MAIN
