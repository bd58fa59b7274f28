// SPDX-License-Identifier: GPL-2.0
/* The rules of calls on lists of tensors. What casts compute is checked in cast_test.c. */
#include "fixture.h"

RIG_FIXTURE(lists, NULL)

static struct gmm_tensor as(struct gmm_tensor tensor, uint32_t dtype)
{
	tensor.dtype = dtype;
	return tensor;
}

TEST_F(lists, every_dtype_can_be_stored_copied_saved_and_listed)
{
	struct gmm_tensor tensors[GMM_U64];
	const char *names[GMM_U64];
	struct gmm_list *loaded;

	ASSERT_EQ(22, GMM_U64);
	for (uint32_t dtype = 1; dtype <= GMM_U64; dtype++) {
		struct gmm_tensor *x = &tensors[dtype - 1], from;

		names[dtype - 1] = gmm_dtype_name(dtype);
		OK(gmm_tensor_alloc(GMM, dtype, 2, (int64_t[]){ 4, 8 },
				    GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), x));
		from = *x;
		from.id = patterned(RIG, 4 * gmm_dtype_bits(dtype), GMM_HOST, dtype).id;
		OK(gmm_copy(STREAM, x, &from));
	}
	OK(gmm_save(GMM, scratch("all"), &(struct gmm_list){ GMM_U64, tensors, names }, NULL));
	OK(gmm_load(GMM, scratch("all"), NULL, &loaded));
	for (uint32_t dtype = 1; dtype <= GMM_U64; dtype++) {
		struct gmm_tensor *x = gmm_list_find(loaded, gmm_dtype_name(dtype));

		ASSERT_NE(NULL, x);
		EXPECT_EQ(dtype, x->dtype);
		EXPECT_TRUE(pattern_is(address(RIG, x->id), 4 * gmm_dtype_bits(dtype), dtype));
	}
	gmm_list_release(loaded);
}

TEST_F(lists, a_release_leaves_the_last_message_alone)
{
	struct gmm_tensor x = words(RIG, 64, GMM_HOST);
	struct gmm_list *tied, *none;

	OK(gmm_save(GMM, scratch("tied"), LIST(NAMES("a", "b"), x, x), NULL));
	OK(gmm_load(GMM, scratch("tied"), NULL, &tied));
	ASSERT_EQ(tied->tensors[0].id, tied->tensors[1].id);
	FAILS(EINVAL, "sliced is 2",
	      gmm_load(
		      GMM, scratch("tied"),
		      GMM_OPTS(gmm_load_opts, .parts = &(struct gmm_part){ "a", 2 }, .nr_parts = 1),
		      &none));
	gmm_list_release(tied);
	EXPECT_MESSAGE("sliced is 2");
}

TEST_F(lists, absent_entries_are_skipped_and_places_may_mix)
{
	struct gmm_tensor absent = {}, host = words(RIG, 64, GMM_HOST),
			  device = words(RIG, 64, GMM_DEVICE);
	struct gmm_tensor untouched = patterned(RIG, 64, GMM_DEVICE, 3);

	OK(gmm_cast_list(STREAM, LIST(NULL, host, absent, untouched, device),
			 LIST(NULL, patterned(RIG, 64, GMM_HOST, 1), absent, absent,
			      patterned(RIG, 64, GMM_DEVICE, 2)),
			 NULL));
	OK(gmm_cast_list(STREAM, &(struct gmm_list){}, &(struct gmm_list){}, NULL));
	EXPECT_TRUE(holds_pattern(RIG, &host, 1));
	EXPECT_TRUE(holds_pattern(RIG, &device, 2));
	EXPECT_TRUE(holds_pattern(RIG, &untouched, 3));
	if (RIG->gpu)
		FAILS(EXDEV, "different places", gmm_cast(STREAM, &host, &device, NULL));
}

/* Large, so that the host's threads would share it out, and the double runs it backwards. */
TEST_F(lists, casts_that_depend_on_each_other_run_in_order)
{
	struct gmm_tensor a = patterned(RIG, 2 * MIB, GMM_DEVICE, 1),
			  b = words(RIG, 2 * MIB, GMM_DEVICE);
	struct gmm_tensor c = words(RIG, 2 * MIB, GMM_DEVICE),
			  d = patterned(RIG, 2 * MIB, GMM_DEVICE, 2);

	OK(gmm_cast_list(STREAM, LIST(NULL, b, c, b), LIST(NULL, a, b, d), NULL));
	EXPECT_TRUE(holds_pattern(RIG, &c, 1));
	EXPECT_TRUE(holds_pattern(RIG, &b, 2));
}

TEST_F(lists, columns_of_one_matrix_can_be_cast_together)
{
	struct gmm_tensor left = words_at(words(RIG, 32, GMM_DEVICE).id, 0, 16), right, whole;
	struct gmm_tensor from = patterned(RIG, 16, GMM_DEVICE, 0);
	struct gmm_tensor bytes = as(from, GMM_U8);
	float got[8];

	whole = words_at(left.id, 0, 32);
	left.dtype = GMM_F32;
	left.strides[0] = 2;
	right = left;
	right.offset = 4;
	bytes.strides[0] = 4;
	OK(gmm_cast_list(STREAM, LIST(NULL, left, right), LIST(NULL, from, bytes), NULL));
	download(RIG, &whole, got);
	EXPECT_TRUE(got[2] == 1 && got[6] == 3 && got[3] == 1 && got[7] == 3);
}

TEST_F(lists, one_wrong_pair_is_named_and_stops_them_all)
{
	struct gmm_tensor x = patterned(RIG, 64, GMM_DEVICE, 1),
			  y = patterned(RIG, 64, GMM_DEVICE, 2);
	struct gmm_tensor z = words(RIG, 64, GMM_DEVICE), folded = z, absent = {};
	const char **names = NAMES("a", "b");

	FAILS(EINVAL, "1 sources and 2",
	      gmm_cast_list(STREAM, LIST(NULL, y, z), LIST(NULL, x), NULL));
	FAILS(EINVAL, "tensor \"b\": its destination is absent",
	      gmm_cast_list(STREAM, LIST(NULL, y, absent), LIST(names, x, x), NULL));
	FAILS(EOPNOTSUPP, "tensor 1: U32 to I32",
	      gmm_cast_list(STREAM, LIST(NULL, y, as(z, GMM_I32)), LIST(NULL, x, x), NULL));
	folded.strides[0] = 0;
	FAILS(EINVAL, "may share an address",
	      gmm_cast_list(STREAM, LIST(NULL, y, folded), LIST(NULL, x, x), NULL));
	OK(gmm_free(GMM, z.id));
	FAILS(ESTALE, "was freed", gmm_cast_list(STREAM, LIST(NULL, y, z), LIST(NULL, x, x), NULL));
	EXPECT_TRUE(holds_pattern(RIG, &y, 2));
}

/* tests/cast/test_promote.py has PyTorch's tables. */
TEST_F(lists, promotion_skips_absent_entries_and_names_a_clash)
{
	struct gmm_tensor x = words(RIG, 64, GMM_DEVICE), absent = { .dtype = GMM_F32 };
	uint32_t dtype;

	OK(gmm_promote(LIST(NULL, as(x, GMM_U8), absent, as(x, GMM_I8)), &dtype));
	EXPECT_EQ(GMM_I16, dtype);
	OK(gmm_promote(LIST(NULL, absent), &dtype));
	EXPECT_EQ(0, dtype);
	FAILS(EOPNOTSUPP, "tensor 1: F32 and F8_E5M2",
	      gmm_promote(LIST(NULL, as(x, GMM_F32), as(x, GMM_F8_E5M2)), &dtype));
	FAILS(EINVAL, "not a dtype", gmm_promote(LIST(NULL, as(x, 0)), &dtype));

	OK(gmm_autocast_dtype(GMM, LIST(NULL, absent, as(x, GMM_F8_E4M3)), GMM_DEVICE, GMM_F16,
			      &dtype));
	EXPECT_EQ(GMM_F16, dtype);
	FAILS(EINVAL, "GMM_F16 or GMM_BF16",
	      gmm_autocast_dtype(GMM, LIST(NULL, x), GMM_DEVICE, GMM_F32, &dtype));
}

static struct gmm_list *load_two(struct rig *rig)
{
	struct gmm_tensor a = patterned(rig, 64, GMM_HOST, 1), b = patterned(rig, 64, GMM_HOST, 2);
	struct gmm_list *list;

	must(gmm_save(rig->gmm, scratch("two"), LIST(NAMES("a", "b"), a, b), NULL));
	must(gmm_load(rig->gmm, scratch("two"), NULL, &list));
	return list;
}

TEST_F(lists, a_release_frees_the_ids_that_are_still_in_a_loaded_list)
{
	struct gmm_list *list = load_two(RIG);
	struct gmm_tensor kept = *gmm_list_find(list, "a"), gone = *gmm_list_find(list, "b");

	gmm_list_find(list, "a")->id = 0;
	gmm_list_release(list);
	gmm_list_release(NULL);
	EXPECT_TRUE(holds_pattern(RIG, &kept, 1));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, gone.id));
}

/* The list is left to gmm_close(), and the leak checker sees to that. */
TEST_F(lists, a_loaded_list_is_not_taken_for_a_shared_one)
{
	FAILS(EINVAL, "not from gmm_shared_load()",
	      gmm_shared_query(load_two(RIG), GMM_OPTS(gmm_shared_info)));
}

TEST_HARNESS_MAIN
