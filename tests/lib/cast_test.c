// SPDX-License-Identifier: GPL-2.0
/* Casts to bf16. tests/python compares them with ml_dtypes too. */
#include "fixture.h"

RIG_FIXTURE(cast, NULL)

static void cast(struct rig *rig, uint32_t dtype, const void *in, uint16_t *out, int64_t count)
{
	const struct gmm_alloc_opts *on_device = GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE);
	struct gmm_tensor src, dst;

	must(gmm_tensor_alloc(rig->gmm, dtype, 1, &count, on_device, &src));
	must(gmm_tensor_alloc(rig->gmm, GMM_BF16, 1, &count, on_device, &dst));
	upload(rig, &src, in);
	must(gmm_cast(rig->stream, &dst, &src, NULL));
	download(rig, &dst, out);
	must(gmm_free(rig->gmm, src.id));
	must(gmm_free(rig->gmm, dst.id));
}

static bool is_nan(uint16_t bf16)
{
	return (bf16 & 0x7fff) > 0x7f80;
}

/* Every bf16, with the tails that decide how an f32 rounds to it. */
TEST_F(cast, f32_rounds_to_nearest_even)
{
	static const uint16_t tails[] = { 0, 1, 0x7fff, 0x8000, 0x8001, 0xffff };
	enum {
		COUNT = ARRAY_SIZE(tails) << 16
	};
	static uint16_t out[COUNT];
	static uint32_t in[COUNT];

	for (size_t i = 0; i < COUNT; i++)
		in[i] = i << 16 | tails[i >> 16];
	cast(RIG, GMM_F32, in, out, COUNT);

	for (size_t i = 0; i < COUNT; i++) {
		uint16_t head = i, tail = in[i];
		bool up = tail > 0x8000 || (tail == 0x8000 && head % 2);

		if ((in[i] & 0x7fffffff) > 0x7f800000) {
			ASSERT_TRUE(is_nan(out[i])) TH_LOG("%#x", in[i]);
		} else {
			ASSERT_EQ(head + up, out[i]) TH_LOG("%#x", in[i]);
		}
	}
}

/* Below 16 elements only the portable loop runs, and above that both do. */
TEST_F(cast, the_result_does_not_depend_on_the_length)
{
	uint16_t whole[48], part[48];
	uint32_t in[48];

	for (size_t i = 0; i < ARRAY_SIZE(in); i++)
		in[i] = i % 3 ? 0x12345679 * (i + 1) : 0x7f800001 + (i << 12);
	cast(RIG, GMM_F32, in, whole, ARRAY_SIZE(in));
	for (size_t count = 1; count < ARRAY_SIZE(in); count++) {
		cast(RIG, GMM_F32, in, part, count);
		ASSERT_EQ(0, memcmp(whole, part, 2 * count));
	}
}

TEST_F(cast, f64_is_rounded_once)
{
	static const struct {
		double in;
		uint16_t out;
	} cases[] = {
		{ 0x1.01p0, 0x3f80 },
		{ 0x1.0100000001p0, 0x3f81 }, /* through f32 this would become a tie */
		{ 0x1.02ffffffffp0, 0x3f81 },
		{ 0x1.03p0, 0x3f82 },
		{ -0.0, 0x8000 },
		{ 0x1.feffffffffp127, 0x7f7f },
		{ 0x1.ffp127, 0x7f80 },
		{ -0x1p128, 0xff80 },
		{ 0x1p-133, 0x0001 },
		{ 0x1p-134, 0x0000 },
		{ 0x1.0000000000001p-134, 0x0001 },
		{ 0x1.8p-133, 0x0002 },
		{ 0x1.fep-127, 0x0080 },
		{ -0x1p-1074, 0x8000 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint16_t out;

		cast(RIG, GMM_F64, &cases[i].in, &out, 1);
		EXPECT_EQ(cases[i].out, out) TH_LOG("%a", cases[i].in);
	}
}

TEST_F(cast, other_pairs_are_refused)
{
	struct gmm_tensor src = words(RIG, 64, GMM_DEVICE), dst = words(RIG, 64, GMM_DEVICE);

	dst.dtype = GMM_BF16;
	FAILS(EOPNOTSUPP, "U32 to BF16", gmm_cast(STREAM, &dst, &src, NULL));
	src.dtype = GMM_F32;
	dst.dtype = GMM_F16;
	FAILS(EOPNOTSUPP, "F32 to F16", gmm_cast(STREAM, &dst, &src, NULL));
	dst = src;
	dst.dtype = GMM_BF16;
	FAILS(EINVAL, "overlap", gmm_cast(STREAM, &dst, &src, NULL));
}

TEST_HARNESS_MAIN
