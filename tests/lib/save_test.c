// SPDX-License-Identifier: GPL-2.0
/* What a save stores. commit_test.c has how it replaces what was there. */
#include <sys/stat.h>

#include "driver.h"
#include "fixture.h"
#include "saved.h"

SAVE_FIXTURE(save, GMM_OPTS(gmm_opts, .threads = 3))

#define VIEW(base, type, start, rank, ...) \
	((struct gmm_tensor){ (base).id, start, type, rank, __VA_ARGS__ })

static struct gmm_entry entry_of(struct gmm_checkpoint *checkpoint, const char *name)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	size_t index;

	must(gmm_checkpoint_find(checkpoint, name, &index));
	must(gmm_checkpoint_entry(checkpoint, index, &entry));
	return entry;
}

static const char *metadata_of(struct gmm_checkpoint *checkpoint, const char *wanted)
{
	const char *key, *value;

	for (size_t i = 0; !gmm_checkpoint_metadata(checkpoint, i, &key, &value, NULL); i++)
		if (!strcmp(key, wanted))
			return value;
	return "absent";
}

/* Whether @dense has the elements of @view, whose storage holds @base. */
static bool has_elements(const char *dense, const struct gmm_tensor *view, const char *base)
{
	const size_t width = gmm_dtype_bits(view->dtype) / 8, count = gmm_tensor_count(view);

	for (size_t i = 0; i < count; i++) {
		size_t at = view->offset;

		for (size_t d = view->ndim, rest = i; d--; rest /= view->shape[d])
			at += rest % view->shape[d] * view->strides[d] * width;
		for (size_t byte = 0; byte < width; byte++)
			if (dense[i * width + byte] != base[at + byte])
				return false;
	}
	return true;
}

/* The large ones cross chunks and slots in the middle of a row. */
TEST_F(save, any_strides_are_stored_row_major)
{
	const size_t size = 6 * MIB;
	char *bytes = map(NULL, size);
	struct gmm_list *loaded;

	pattern_set(bytes, size, 1);
	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		const struct gmm_tensor base = patterned(RIG, size, place, 1);
		const struct gmm_list *list = LIST(
			NAMES("transposed", "repeated", "one value", "columns", "large", "permuted",
			      "eight", "ones", "empty", "scalar", "odd"),
			VIEW(base, GMM_F32, 0, 2, { 2, 3 }, { 1, 2 }),
			VIEW(base, GMM_U16, 6, 2, { 1000, 333 }, { 0, 1 }),
			VIEW(base, GMM_F64, 8, 1, { 70000 }, { 0 }),
			VIEW(base, GMM_U8, 3, 2, { 3001, 301 }, { 1999, 1 }),
			VIEW(base, GMM_I64, 0, 2, { 701, 997 }, { 1, 701 }),
			VIEW(base, GMM_BF16, 2, 4, { 13, 7, 101, 53 }, { 7, 1, 4823, 91 }),
			VIEW(base, GMM_U32, 4, 8, { 3, 5, 3, 5, 7, 3, 5, 7 },
			     { 1, 3, 15, 45, 225, 1575, 4725, 23625 }),
			VIEW(base, GMM_I32, 12, 3, { 1, 5, 1 }, { 99, 2, -7 }),
			VIEW(base, GMM_F32, 0, 2, { 0, 3 }, { 1, 9 }),
			VIEW(base, GMM_I16, 2, 0, {}, {}), VIEW(base, GMM_F32, 1, 1, { 9 }, { 1 }));

		OK(gmm_save(GMM, scratch("a"), list, NULL));
		OK(gmm_load(GMM, scratch("a"), NULL, &loaded));
		ASSERT_EQ(list->count, loaded->count);
		for (size_t i = 0; i < list->count; i++) {
			const struct gmm_tensor *got = gmm_list_find(loaded, list->names[i]);
			const struct gmm_tensor *view = &list->tensors[i];

			ASSERT_EQ(view->ndim, got->ndim);
			ASSERT_EQ(0, memcmp(view->shape, got->shape, view->ndim * sizeof(int64_t)));
			EXPECT_TRUE(has_elements(address(RIG, got->id), view, bytes))
			TH_LOG("%s, in place %d", list->names[i], place);
		}
		gmm_list_release(loaded);
	}
}

TEST_F(save, ties_are_stored_under_each_name_and_other_views_dense)
{
	struct gmm_tensor a = patterned(RIG, 4096, GMM_DEVICE, 1), head = words_at(a.id, 0, 8);
	struct gmm_tensor twin = patterned(RIG, 4096, GMM_DEVICE, 1), recast = a;
	struct gmm_checkpoint *checkpoint;
	struct gmm_list *loaded;

	recast.dtype = GMM_F32;
	for (uint64_t shard_size = 0; shard_size <= 1; shard_size++) {
		OK(gmm_save(
			GMM, scratch(""),
			LIST(NAMES("z", "a", "head", "twin", "recast"), a, a, head, twin, recast),
			SAVE_OPTS(.shard_size = shard_size)));
		OK(gmm_checkpoint_open(scratch(""), &checkpoint));
		EXPECT_STREQ("a", entry_of(checkpoint, "z").view_of);
		EXPECT_TRUE(entry_of(checkpoint, "z").flags & GMM_ENTRY_COPY);
		EXPECT_STREQ("absent", metadata_of(checkpoint, "z"));
		EXPECT_EQ(NULL, entry_of(checkpoint, "head").view_of);
		EXPECT_EQ(NULL, entry_of(checkpoint, "twin").view_of);
		EXPECT_EQ(NULL, entry_of(checkpoint, "recast").view_of);
		OK(gmm_checkpoint_load(GMM, checkpoint, NULL, &loaded));
		EXPECT_EQ(gmm_list_find(loaded, "a")->id, gmm_list_find(loaded, "z")->id);
		for (size_t i = 0; i < loaded->count; i++)
			EXPECT_TRUE(holds_pattern(RIG, &loaded->tensors[i], 1));
		gmm_list_release(loaded);
		gmm_checkpoint_close(checkpoint);
	}
}

TEST_F(save, a_tie_can_be_stored_once_under_its_first_name)
{
	struct gmm_tensor a = patterned(RIG, 4096, GMM_DEVICE, 1), head = words_at(a.id, 0, 8);
	struct gmm_checkpoint *checkpoint;

	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("z", "a", "head"), a, a, head),
		    SAVE_OPTS(.flags = GMM_SAVE_TIES_ONCE)));
	OK(gmm_checkpoint_open(scratch("a"), &checkpoint));
	EXPECT_STREQ("z", entry_of(checkpoint, "a").view_of);
	EXPECT_EQ(GMM_ENTRY_CHECKSUMS | GMM_ENTRY_TIED, entry_of(checkpoint, "a").flags);
	EXPECT_STREQ("z", metadata_of(checkpoint, "a"));
	EXPECT_EQ(NULL, entry_of(checkpoint, "head").view_of);
	gmm_checkpoint_close(checkpoint);
}

TEST_F(save, an_index_gets_its_extras_in_the_same_commit)
{
	const struct gmm_list *list =
		LIST(NAMES("a", "b"), words(RIG, 4, GMM_HOST), words(RIG, 4, GMM_HOST));
	const char *extras = "{\"metadata\": {\"total_size\": 1, \"n\": [2]}, \"weight_map\": 3,"
			     "\"origin\": \"x\"}";
	const char *start = "{\n  \"metadata\": {\n    \"total_size\": 8,\n    \"n\": [2]\n  },\n"
			    "  \"origin\": \"x\",\n  \"weight_map\": {";
	char text[256] = "";
	FILE *index;

	OK(gmm_save(GMM, scratch("a"), list, SAVE_OPTS(.shard_size = 1, .index_extras = extras)));
	index = fopen(scratch("a/model.safetensors.index.json"), "re");
	ASSERT_NE(NULL, index);
	EXPECT_EQ(1, fread(text, strlen(start), 1, index));
	fclose(index);
	EXPECT_STREQ(start, text);
	EXPECT_EQ(-EINVAL, gmm_save(GMM, scratch("a"), list, SAVE_OPTS(.index_extras = "[]")));
}

TEST_F(save, views_can_be_kept)
{
	struct gmm_tensor base = patterned(RIG, 4096, GMM_DEVICE, 1), *got;
	struct gmm_tensor whole = words_at(base.id, 16, 2048);
	struct gmm_tensor inside = VIEW(base, GMM_U32, 24, 2, { 4, 5 }, { 1, 8 });
	struct gmm_tensor beyond = words_at(base.id, 2048, 20);
	struct gmm_list *loaded;

	OK(gmm_save(GMM, scratch("a"),
		    LIST(NAMES("whole", "inside", "beyond"), whole, inside, beyond),
		    SAVE_OPTS(.flags = GMM_SAVE_KEEP_VIEWS)));
	OK(gmm_load(GMM, scratch("a"), NULL, &loaded));
	got = gmm_list_find(loaded, "inside");
	EXPECT_EQ(gmm_list_find(loaded, "whole")->id, got->id);
	EXPECT_EQ(8, got->offset);
	EXPECT_TRUE(got->strides[0] == 1 && got->strides[1] == 8);
	EXPECT_EQ(pattern_word(1, 6), ((uint32_t *)address(RIG, got->id))[2]);
	EXPECT_NE(got->id, gmm_list_find(loaded, "beyond")->id);
	gmm_list_release(loaded);
}

TEST_F(save, the_same_input_gives_the_same_bytes)
{
	struct gmm_tensor a = patterned(RIG, 8, GMM_HOST, 1),
			  b = patterned(RIG, MIB, GMM_DEVICE, 2);
	struct gmm_tensor moved = patterned(RIG, MIB, GMM_HOST, 2);
	const struct gmm_save_opts *opts = SAVE_OPTS(.metadata = NAMES("k\n", "p\"t\\é", NULL));
	struct gmm_checkpoint *checkpoint;

	OK(gmm_save(GMM, scratch("1"), LIST(NAMES("a", "b", "c"), a, b, b), opts));
	OK(gmm_save(GMM, scratch("2"), LIST(NAMES("c", "b", "a"), moved, moved, a), opts));
	EXPECT_TRUE(same_contents(scratch("1"), scratch("2")));

	OK(gmm_checkpoint_open(scratch("1"), &checkpoint));
	EXPECT_STREQ("p\"t\\é", metadata_of(checkpoint, "k\n"));
	gmm_checkpoint_close(checkpoint);
}

TEST_F(save, checksums_are_written_unless_declined)
{
	struct gmm_tensor big = patterned(RIG, MIB, GMM_DEVICE, 1), none = words(RIG, 0, GMM_HOST);
	struct gmm_list *loaded;
	size_t size;

	for (uint32_t flags = 0; flags <= GMM_SAVE_NO_CHECKSUMS; flags++) {
		char *bytes;

		OK(gmm_save(GMM, scratch("a"), LIST(NAMES("big", "empty"), big, none),
			    SAVE_OPTS(.flags = flags)));
		bytes = read_file(scratch("a"), &size);
		bytes[size - 300 * KIB] ^= 1;
		write_file(scratch("a"), bytes, size);
		free(bytes);
		if (!flags)
			FAILS(EBADMSG, "\"big\" does not match",
			      gmm_load(GMM, scratch("a"), NULL, &loaded));
	}
	OK(gmm_load(GMM, scratch("a"), NULL, &loaded));
	gmm_list_release(loaded);
}

TEST_F(save, memory_gets_the_bytes_of_the_file)
{
	struct gmm_tensor base = patterned(RIG, 5 * MIB, GMM_DEVICE, 1);
	const struct gmm_list *list =
		LIST(NAMES("a", "b", "c"), base, VIEW(base, GMM_U64, 8, 2, { 9, 7 }, { 1, 9 }),
		     patterned(RIG, 12, GMM_HOST, 2));
	size_t length, size = 0;
	char *file, *buf;

	OK(gmm_save(GMM, scratch("a"), list, NULL));
	file = read_file(scratch("a"), &length);
	OK(gmm_save_memory(GMM, list, NULL, NULL, &size));
	ASSERT_EQ(length, size);

	for (size_t skew = 0; skew < 2; skew++) {
		buf = calloc(1, length + skew);
		size = length - 1;
		FAILS(ENOSPC, "the file needs",
		      gmm_save_memory(GMM, list, NULL, buf + skew, &size));
		OK(gmm_save_memory(GMM, list, NULL, buf + skew, &size));
		EXPECT_TRUE(size == length && !memcmp(file, buf + skew, length));
		free(buf);
	}
	FAILS(EINVAL, "no shards",
	      gmm_save_memory(GMM, list, SAVE_OPTS(.shard_size = 1), NULL, &size));
	free(file);
}

TEST_F(save, it_waits_for_queued_writes)
{
	struct gmm_tensor src = patterned(RIG, 4096, GMM_DEVICE, 1);
	struct gmm_tensor dst = patterned(RIG, 4096, GMM_HOST, 2);
	struct gmm_tensor alias = adopted(RIG, address(RIG, dst.id), 4096, 0);
	struct gmm_list *list;

	gate_close(RIG, 100);
	OK(gmm_copy(STREAM, &alias, &src));
	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("t"), dst), NULL));
	OK(gmm_load(GMM, scratch("a"), NULL, &list));
	EXPECT_TRUE(holds_pattern(RIG, &list->tensors[0], 1));

	alias = list->tensors[0];
	gmm_list_release(list);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, alias.id));
}

TEST_F(save, what_was_just_loaded_can_be_saved_over_its_file)
{
	struct gmm_checkpoint *checkpoint;
	struct gmm_list *loaded;
	struct model model;

	model_init(RIG, &model, 1);
	for (uint64_t shard_size = 0; shard_size <= MODEL_SHARD; shard_size++) {
		const struct gmm_save_opts *opts = SAVE_OPTS(.shard_size = shard_size);

		OK(gmm_save(GMM, scratch(""), &model.list, opts));
		OK(gmm_checkpoint_open(scratch(""), &checkpoint));
		OK(gmm_checkpoint_load(GMM, checkpoint, NULL, &loaded));
		OK(gmm_save(GMM, scratch(""), loaded, opts));
		EXPECT_EQ(1, version_at(RIG, scratch("")));
		EXPECT_TRUE(holds_pattern(RIG, gmm_list_find(loaded, "b"), MODEL_TENSORS + 1));
		gmm_list_release(loaded);
		gmm_checkpoint_close(checkpoint);
	}
}

TEST_F(save, short_and_interrupted_writes_lose_nothing)
{
	struct model model;

	model_init(RIG, &model, 1);
	disk.most_per_write = 1001;
	OK(gmm_save(GMM, scratch(""), &model.list, SAVE_OPTS(.shard_size = MODEL_SHARD)));
	EXPECT_LT(260, (unsigned int)disk.steps);
	EXPECT_EQ(1, version_at(RIG, scratch("")));
}

TEST_F(save, a_failure_in_one_thread_fails_the_save)
{
	struct gmm_tensor big = filled_on(RIG, STREAM, 24 * MIB, 7);

	disk.accident = DISK_FULL;
	disk.accident_at = 12;
	FAILS(ENOSPC, "cannot write", gmm_save(GMM, scratch("a"), LIST(NAMES("t"), big), NULL));
	EXPECT_EQ(0, scratch_files());
}

TEST_F(save, shards_are_filled_in_the_order_of_the_names)
{
	struct gmm_tensor t[4];
	struct gmm_checkpoint *checkpoint;

	for (size_t i = 0; i < ARRAY_SIZE(t); i++)
		t[i] = patterned(RIG, i == 2 ? 400 : 40, GMM_HOST, i);
	OK(gmm_save(GMM, scratch("m"), &(struct gmm_list){ 4, t, NAMES("a", "b", "c", "d") },
		    SAVE_OPTS(.shard_size = 80)));
	OK(gmm_checkpoint_open(scratch("m"), &checkpoint));
	EXPECT_STREQ(scratch("m/model-00001-of-00003.safetensors"), entry_of(checkpoint, "b").file);
	EXPECT_STREQ(scratch("m/model-00002-of-00003.safetensors"), entry_of(checkpoint, "c").file);
	EXPECT_STREQ("pt", metadata_of(checkpoint, "format"));
	gmm_checkpoint_close(checkpoint);

	OK(gmm_save(GMM, scratch("n"), &(struct gmm_list){}, SAVE_OPTS(.shard_size = 80)));
	EXPECT_STREQ("model.safetensors ", listing(scratch("n")));
}

struct watch {
	uint64_t done, total, cancel_at;
	bool fell;
};

static int watch(void *arg, uint64_t done, uint64_t total)
{
	struct watch *w = arg;

	w->fell |= done <= w->done;
	w->done = done;
	w->total = total;
	return done >= w->cancel_at;
}

TEST_F(save, progress_rises_to_the_total_and_can_cancel)
{
	struct watch w = { .cancel_at = UINT64_MAX };
	const struct gmm_save_opts *opts =
		SAVE_OPTS(.shard_size = MODEL_SHARD, .progress = watch, .progress_arg = &w);
	struct model old, new;

	model_init(RIG, &old, 1);
	model_init(RIG, &new, 2);
	OK(gmm_save(GMM, scratch(""), &old.list, opts));
	EXPECT_TRUE(!w.fell && w.done == w.total);
	EXPECT_EQ(100 + 264 * KIB, w.total);

	w = (struct watch){ .cancel_at = w.total };
	FAILS(ECANCELED, "cancelled", gmm_save(GMM, scratch(""), &new.list, opts));
	EXPECT_EQ(1, version_at(RIG, scratch("")));
	EXPECT_EQ(4, scratch_files());
}

TEST_F(save, a_gpu_is_staged_through_a_bounded_ring)
{
	struct gmm_tensor big = filled_on(RIG, STREAM, 64 * MIB, 7);

	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("t"), big),
		    SAVE_OPTS(.flags = GMM_SAVE_NO_SYNC)));
	/* Two slots for each of the three threads. */
	EXPECT_EQ(RIG->gpu ? 24 * MIB : 0, pool_info(RIG, GMM_HOST).peak_used);
}

static void *doomed;

/* The header comes last, when the data has been read. */
static void free_at_the_header(const char *call, size_t size)
{
	if (size > 64)
		CU(cuMemFree_v2, doomed);
}

TEST_F(save, memory_that_is_freed_meanwhile_commits_nothing)
{
	struct gmm_tensor tensor;
	void *context;

	if (!RIG->gpu)
		SKIP(return, "only a GPU's driver tells of a free without the module");
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxPushCurrent_v2, context);
	CU(cuMemAlloc_v2, &doomed, 64);
	tensor = adopted(RIG, doomed, 64, 0);
	disk.hook = free_at_the_header;
	EXPECT_EQ(-ESTALE, gmm_save(GMM, scratch("a"), LIST(NAMES("t"), tensor), NULL));
	EXPECT_EQ(0, scratch_files());
	CU(cuCtxPopCurrent_v2, &context);
	CU(cuDevicePrimaryCtxRelease_v2, 0);
}

TEST_F(save, bad_input_is_named_and_leaves_the_old_file)
{
	struct gmm_tensor t = words(RIG, 64, GMM_HOST), dead = words(RIG, 4, GMM_HOST);
	const struct gmm_list *good = LIST(NAMES("t"), t);
	char *path = strdup(scratch("a")), *huge = map(NULL, 100000001);
	struct model model;

	model_init(RIG, &model, 1);
	OK(gmm_free(GMM, dead.id));
	OK(gmm_save(GMM, path, &model.list, NULL));

	FAILS(EEXIST, "named \"x\"", gmm_save(GMM, path, LIST(NAMES("x", "x"), t, t), NULL));
	FAILS(EINVAL, "__metadata__", gmm_save(GMM, path, LIST(NAMES("__metadata__"), t), NULL));
	FAILS(EINVAL, "\\xff\" is not UTF-8", gmm_save(GMM, path, LIST(NAMES("\xff"), t), NULL));
	FAILS(EINVAL, "no name", gmm_save(GMM, path, LIST(NULL, t), NULL));
	FAILS(ESTALE, "tensor \"d\"", gmm_save(GMM, path, LIST(NAMES("d"), dead), NULL));
	FAILS(EINVAL, "tensor \"s\"",
	      gmm_save(GMM, path, LIST(NAMES("s"), VIEW(t, GMM_U32, 0, 1, { 9 }, { 2 })), NULL));
	FAILS(EINVAL, "aligned",
	      gmm_save(GMM, path, LIST(NAMES("s"), VIEW(t, GMM_U32, 1, 1, { 2 }, { 2 })), NULL));

	FAILS(EINVAL, "gmm.format",
	      gmm_save(GMM, path, good, SAVE_OPTS(.metadata = NAMES("gmm.format", "9", NULL))));
	FAILS(EINVAL, "no value",
	      gmm_save(GMM, path, good, SAVE_OPTS(.metadata = NAMES("k", NULL))));
	FAILS(EEXIST, "twice",
	      gmm_save(GMM, path, good, SAVE_OPTS(.metadata = NAMES("k", "1", "k", "2", NULL))));
	memset(huge, 'x', 100000000);
	FAILS(EINVAL, "over the format's limit", gmm_save(GMM, path, LIST(NAMES(huge), t), NULL));
	FAILS(EINVAL, "flags", gmm_save(GMM, path, good, SAVE_OPTS(.flags = 1 << 9)));

	FAILS(EINVAL, "need a directory", gmm_save(GMM, path, good, SAVE_OPTS(.shard_size = 1)));
	FAILS(ENOENT, "its directory", gmm_save(GMM, scratch("no/a"), good, NULL));
	FAILS(EINVAL, "empty", gmm_save(GMM, "", good, NULL));
	FAILS(EINVAL, "name its directory",
	      gmm_save(GMM, scratch("model.safetensors.index.json"), good, NULL));
	ASSERT_EQ(0, mkfifo(scratch("pipe"), 0600));
	FAILS(EINVAL, "special file", gmm_save(GMM, scratch("pipe"), good, NULL));

	EXPECT_STREQ("a pipe ", listing(scratch("")));
	EXPECT_EQ(1, version_at(RIG, path));
	free(path);
}

TEST_HARNESS_MAIN
