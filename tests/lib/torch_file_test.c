// SPDX-License-Identifier: GPL-2.0
/* The C calls on files of torch.save. tests/python_package compares the values with PyTorch's. */
#include "fixture.h"
#include "torch_pickles.h"

#define PARTS(...)                                   \
	.parts = (struct gmm_part[]){ __VA_ARGS__ }, \
	.nr_parts = sizeof((struct gmm_part[]){ __VA_ARGS__ }) / sizeof(struct gmm_part)

RIG_FIXTURE(torch_file, NULL)

static struct gmm_checkpoint *open_pickle(const char *pickle, size_t size)
{
	struct gmm_checkpoint *file;

	write_torch_legacy(scratch("m.pt"), pickle, size);
	must(gmm_checkpoint_open(scratch("m.pt"), &file));
	return file;
}

static struct gmm_tensor floats(gmm_id id, uint64_t first, size_t count)
{
	struct gmm_tensor tensor = words_at(id, first * sizeof(float), count * sizeof(float));

	tensor.dtype = GMM_F32;
	return tensor;
}

static gmm_id zeroed(struct rig *rig)
{
	return filled_on(rig, rig->stream, TORCH_COUNT * sizeof(float), 0).id;
}

static float element(struct rig *rig, gmm_id id, uint64_t index)
{
	const struct gmm_tensor one = floats(id, index, 1);
	float value;

	download(rig, &one, &value);
	return value;
}

TEST_F(torch_file, an_unlisted_base_has_an_index_and_is_not_found)
{
	struct gmm_entry view = { .size = sizeof(view) }, base = { .size = sizeof(base) };
	struct gmm_checkpoint *file = open_pickle(PICKLED(TORCH_VIEWS));
	size_t index;

	ASSERT_EQ(0, gmm_checkpoint_find(file, "flat.c", &index));
	ASSERT_EQ(0, gmm_checkpoint_entry(file, index, &view));
	EXPECT_EQ(16, view.offset);
	EXPECT_EQ(-ENOENT, gmm_checkpoint_find(file, view.view_of, &index));
	EXPECT_EQ(0, gmm_checkpoint_entry(file, 6, &base));
	EXPECT_EQ(-ENOENT, gmm_checkpoint_entry(file, 7, &base));
	ASSERT_EQ(0, gmm_checkpoint_entry(file, view.data_index, &base));
	EXPECT_STREQ(view.view_of, base.name);
	EXPECT_EQ(TORCH_COUNT, base.shape[0]);
	gmm_checkpoint_close(file);
}

TEST_F(torch_file, a_load_takes_only_the_range_that_its_views_span)
{
	struct gmm_checkpoint *file = open_pickle(PICKLED(TORCH_VIEWS));
	struct gmm_list *list;
	double value;

	ASSERT_EQ(0,
		  gmm_checkpoint_load(GMM, file,
				      GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE, .dtype = GMM_F64,
					       PARTS({ "flat.c" }, { "flat.b" })),
				      &list));
	EXPECT_EQ(list->tensors[0].id, list->tensors[1].id);
	EXPECT_EQ(20 * sizeof(value), query(RIG, list->tensors[0].id).bytes);
	for (int i = 0; i < 2; i++) {
		struct gmm_tensor first = list->tensors[i];

		first.shape[0] = 1;
		download(RIG, &first, &value);
		EXPECT_EQ(i ? 204 : 216, (int)value);
	}
	gmm_list_release(list);
	gmm_checkpoint_close(file);
}

TEST_F(torch_file, views_of_an_unlisted_base_load_in_place)
{
	struct gmm_checkpoint *file = open_pickle(PICKLED(TORCH_VIEWS));
	const gmm_id flat = zeroed(RIG), apart = zeroed(RIG), matrix = zeroed(RIG);
	struct gmm_tensor t = { matrix, .dtype = GMM_F32, .ndim = 2, .shape = { 6, 4 },
				.strides = { 1, 6 } };
	struct gmm_tensor gaps = floats(flat, 1, 3);

	gaps.strides[0] = 2;
	must(gmm_stream_sync(STREAM));
	ASSERT_EQ(0, gmm_checkpoint_load_into(
			     GMM, file,
			     LIST(NAMES("flat.b", "flat.a", "flat.gaps", "flat.c", "t"),
				  floats(flat, 4, 8), floats(flat, 0, 8), gaps, floats(apart, 2, 8),
				  t),
			     NULL));
	for (int i = 0; i < TORCH_COUNT; i++) {
		EXPECT_EQ(i < 12 ? 200 + i : 0, (int)element(RIG, flat, i));
		EXPECT_EQ(i >= 2 && i < 10 ? 214 + i : 0, (int)element(RIG, apart, i));
		EXPECT_EQ(100 + i, (int)element(RIG, matrix, i));
	}

	/* Each of these would write bytes that are not the tensor's, or in the wrong order. */
	EXPECT_EQ(-EOPNOTSUPP,
		  gmm_checkpoint_load_into(GMM, file, LIST(NAMES("flat.gaps"), gaps), NULL));
	must(gmm_tensor_init(&t, matrix, GMM_F32, 2, (int64_t[]){ 6, 4 }));
	EXPECT_EQ(-EOPNOTSUPP, gmm_checkpoint_load_into(GMM, file, LIST(NAMES("t"), t), NULL));
	EXPECT_EQ(-EINVAL, gmm_checkpoint_load_into(GMM, file,
						    LIST(NAMES("flat.a", "flat.c"),
							 floats(flat, 0, 8), floats(flat, 4, 8)),
						    NULL));
	gmm_checkpoint_close(file);
}

TEST_F(torch_file, a_load_of_everything_names_what_it_would_leave_out)
{
	struct gmm_checkpoint *file = open_pickle(PICKLED(TORCH_OBJECTS));
	struct gmm_loader *loader;
	struct gmm_list *list;

	EXPECT_EQ(-EOPNOTSUPP, gmm_checkpoint_load(GMM, file, NULL, &list));
	EXPECT_MESSAGE("\"2\" is a quantised tensor");
	EXPECT_EQ(-EOPNOTSUPP, gmm_loader_open(GMM, file, NULL, NULL, &loader));
	EXPECT_EQ(0, gmm_checkpoint_verify(GMM, file, NULL));
	ASSERT_EQ(0, gmm_checkpoint_load(GMM, file, GMM_OPTS(gmm_load_opts, PARTS({ "0.weight" })),
					 &list));
	EXPECT_EQ(23, (int)element(RIG, list->tensors->id, 23));
	gmm_list_release(list);
	gmm_checkpoint_close(file);
}

TEST_F(torch_file, a_graph_file_is_never_a_pickle)
{
	struct gmm_graph *graph;

	write_torch_legacy(scratch("m.pt"), PICKLED(TORCH_VIEWS));
	EXPECT_EQ(-EBADMSG, gmm_graph_load(GMM, scratch("m.pt"), NULL, &graph));
	EXPECT_MESSAGE("must be safetensors");
}

TEST_HARNESS_MAIN
