// SPDX-License-Identifier: GPL-2.0
/* Reads the files that release 1.0 wrote, on the backend that GMM_DEVICE names. */
#include <err.h>
#include <sys/stat.h>

#include <zlib.h>

#include "../lib/fixture.h"

#define KEPT "tests/formats/1.0/"
#define ENTRY "69ab301f3342522f.entry"
#define SHARD(number) "model-0000" #number "-of-00003.safetensors"
#define FORMAT "\"gmm.format\":\""

RIG_FIXTURE(kept, NULL)

/* A copy, unpacked if need be, with @text written over the first @old. */
static const char *altered(const char *path, const char *name, const char *old, const char *text)
{
	static char bytes[MIB];
	gzFile file = gzopen(path, "r");
	int size = gzread(file, bytes, sizeof(bytes));
	char *at = size > 0 ? memmem(bytes, size, old, strlen(old)) : NULL;

	if (gzclose(file) != Z_OK || !at)
		errx(KSFT_FAIL, "%s has no %s", path, old);
	for (; *text; text++)
		*at++ = *text;
	write_file(scratch(name), bytes, size);
	return scratch(name);
}

#define unpacked(path, name) altered(path, name, "", "")
#define newer(path) altered(path, "newer", FORMAT "1", FORMAT "2")

static const struct expected {
	const char *name, *dtype;
	uint32_t ndim;
	int64_t shape[2];
	size_t size;
	const void *bytes;
} model[] = {
	{ "embed", "F32", 2, { 2, 3 }, 24, (float[]){ 1, 2, 3, 4, 5, 6 } },
	{ "head", "F32", 2, { 2, 3 }, 24, (float[]){ 1, 2, 3, 4, 5, 6 } },
	{ "column", "F32", 1, { 2 }, 8, (float[]){ 2, 5 } },
	{ "half", "BF16", 1, { 2 }, 4, (uint16_t[]){ 0x3f80, 0xc000 } },
	{ "steps", "I64", 0, {}, 8, &(int64_t){ -7 } },
	{ "empty", "U8", 2, { 0, 4 }, 0, "" },
	{ "packed", "F4", 1, { 4 }, 2, "\x21\x43" },
	{ "caf\u00e9", "BOOL", 1, { 3 }, 3, "\1\0\1" },
};

static bool holds(struct rig *rig, const struct gmm_tensor *tensor, const void *bytes, size_t size)
{
	struct gmm_tensor dense = *tensor;
	char got[256];

	if (tensor->ndim == 1 && tensor->strides[0] != 1) {
		must(gmm_tensor_alloc(rig->gmm, tensor->dtype, 1, tensor->shape,
				      GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &dense));
		must(gmm_cast(rig->stream, &dense, tensor, NULL));
	}
	download(rig, &dense, got);
	return !memcmp(got, bytes, size);
}

static uint32_t flags_of(const struct gmm_checkpoint *file, const char *name)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	size_t index;

	must(gmm_checkpoint_find(file, name, &index));
	must(gmm_checkpoint_entry(file, index, &entry));
	return entry.flags;
}

static void check_model(struct __test_metadata *_metadata, struct rig *rig, const char *path,
			const char *comment_key)
{
	const char *key = "", *value;
	struct gmm_checkpoint *file;
	struct gmm_list *list;

	OK(gmm_checkpoint_open(path, &file));
	OK(gmm_checkpoint_load(rig->gmm, file, GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE),
			       &list));
	ASSERT_EQ(ARRAY_SIZE(model), list->count);
	for (const struct expected *e = model; e < model + ARRAY_SIZE(model); e++) {
		const struct gmm_tensor *tensor = gmm_list_find(list, e->name);

		ASSERT_NE(NULL, tensor) TH_LOG("%s", e->name);
		ASSERT_STREQ(e->dtype, gmm_dtype_name(tensor->dtype));
		ASSERT_EQ(e->ndim, tensor->ndim);
		ASSERT_EQ(0, memcmp(e->shape, tensor->shape, e->ndim * sizeof(int64_t)));
		EXPECT_TRUE(holds(rig, tensor, e->bytes, e->size)) TH_LOG("%s", e->name);
		EXPECT_TRUE(flags_of(file, e->name) & GMM_ENTRY_CHECKSUMS);
	}
	EXPECT_TRUE(flags_of(file, "head") & GMM_ENTRY_TIED);
	EXPECT_EQ(gmm_list_find(list, "embed")->id, gmm_list_find(list, "head")->id);
	for (size_t i = 0; strcmp(key, comment_key) != 0; i++)
		OK(gmm_checkpoint_metadata(file, i, &key, &value, NULL));
	EXPECT_STREQ("two\nlines", value);
	gmm_list_release(list);
	gmm_checkpoint_close(file);
}

TEST_F(kept, checkpoint)
{
	const char *path = KEPT "checkpoint.safetensors";
	struct gmm_list *list;

	check_model(_metadata, RIG, path, "a.comment");
	check_model(_metadata, RIG, altered(path, "later", "a.comment", "gmm.later"), "gmm.later");
	FAILS(EOPNOTSUPP, "newer libgmm", gmm_load(GMM, newer(path), NULL, &list));
}

TEST_F(kept, shards)
{
	static const char *const names[] = { "model.safetensors.index.json", SHARD(1), SHARD(2) };
	struct gmm_checkpoint *file;
	struct gmm_list *list;
	char path[256];

	check_model(_metadata, RIG, KEPT "shards", "a.comment");

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		snprintf(path, sizeof(path), KEPT "shards/%s", names[i]);
		unpacked(path, names[i]);
	}
	altered(KEPT "shards/" SHARD(3), SHARD(3), FORMAT "1", FORMAT "2");
	OK(gmm_checkpoint_open(scratch(""), &file));
	EXPECT_EQ(0, flags_of(file, "steps"));
	FAILS(EOPNOTSUPP, "newer libgmm", gmm_checkpoint_load(GMM, file, NULL, &list));
	FAILS(EOPNOTSUPP, "newer libgmm", gmm_checkpoint_verify(GMM, file, NULL));
	gmm_checkpoint_close(file);
}

TEST_F(kept, checksums_of_two_chunks)
{
	const char *path = KEPT "chunks.safetensors.gz";
	static char expected[256 * 1024 + 4];
	struct gmm_list *list;

	/* Not an initialiser: clang-tidy never finishes with one this long. */
	expected[0] = 1;
	expected[256 * 1024 - 1] = 2;
	expected[256 * 1024 + 3] = 3;
	FAILS(EBADMSG, "4 bytes from 262144",
	      gmm_load(GMM, altered(path, "damaged", "\3", "\4"), NULL, &list));
	OK(gmm_load(GMM, unpacked(path, "chunks"), NULL, &list));
	ASSERT_EQ(sizeof(expected), gmm_tensor_count(list->tensors));
	EXPECT_EQ(0, memcmp(expected, address(RIG, list->tensors->id), sizeof(expected)));
	gmm_list_release(list);
}

static struct gmm_tensor vector(struct rig *rig, uint32_t place, uint32_t dtype, int64_t count,
				const void *bytes)
{
	struct gmm_tensor tensor;

	must(gmm_tensor_alloc(rig->gmm, dtype, 1, &count, GMM_OPTS(gmm_alloc_opts, .place = place),
			      &tensor));
	upload(rig, &tensor, bytes);
	return tensor;
}

/* "add" is sum += {100, 100, 100, 7000} + 3 * x + w, and "narrow" a cast that saturates. */
static void check_graphs(struct __test_metadata *_metadata, struct rig *rig, const char *path)
{
	struct gmm_tensor x = vector(rig, GMM_HOST, GMM_U32, 4, (uint32_t[]){ 1, 2, 3, 4 });
	struct gmm_tensor w = vector(rig, GMM_DEVICE, GMM_U32, 4, (uint32_t[]){ 10, 20, 30, 40 });
	struct gmm_tensor sum = vector(rig, GMM_DEVICE, GMM_U32, 4, (uint32_t[]){ 1, 1, 1, 1 });
	struct gmm_tensor wide = vector(rig, GMM_DEVICE, GMM_F32, 2, (float[]){ 1, 1e6F });
	struct gmm_tensor narrow = vector(rig, GMM_DEVICE, GMM_F8_E4M3, 2, "\0\0");
	struct gmm_graphs *graphs;

	OK(gmm_graphs_load(rig->gmm, path, NULL, &graphs));
	ASSERT_EQ(2, graphs->count);
	EXPECT_STREQ("add", graphs->names[0]);
	EXPECT_STREQ("narrow", graphs->names[1]);
	OK(gmm_graph_bind(graphs->graphs[0], LIST(NAMES("x", "w", "sum"), x, w, sum), NULL));
	OK(gmm_graph_bind(graphs->graphs[1], LIST(NAMES("x", "y"), wide, narrow), NULL));
	OK(gmm_graph_launch(graphs->graphs[0], rig->stream));
	OK(gmm_graph_launch(graphs->graphs[1], rig->stream));
	EXPECT_TRUE(holds(rig, &sum, (uint32_t[]){ 114, 127, 140, 7053 }, 16));
	EXPECT_TRUE(holds(rig, &narrow, "\x38\x7e", 2)); /* 1 and 448 */
	gmm_graphs_release(graphs);
}

TEST_F(kept, graphs)
{
	const char *path = RIG->gpu ? KEPT "graph-sm90.safetensors" : KEPT "graph-host.safetensors";
	const char *unsummed = altered(path, "later", "gmm.checksums", "gmm.later.key");
	struct gmm_graphs *graphs;

	check_graphs(_metadata, RIG, path);
	check_graphs(_metadata, RIG, altered(unsummed, "later", "scratch_peak", "a_later_peak"));
	FAILS(EOPNOTSUPP, "newer libgmm", gmm_graphs_load(GMM, newer(path), NULL, &graphs));
	FAILS(EOPNOTSUPP, "newer libgmm",
	      gmm_graphs_load(GMM, altered(path, "kind", "\"graph\"", "\"later\""), NULL, &graphs));
}

/* y = 2 * x * w + bias + steps++, where the file has the bias, and 1000 steps. */
TEST_F(kept, imported_graph)
{
	const char *path = KEPT "imported.safetensors";
	struct gmm_tensor x = patterned(RIG, 256, GMM_HOST, 3), y = words(RIG, 256, GMM_DEVICE);
	struct gmm_checkpoint *weights;
	struct gmm_graphs *graphs;
	uint32_t expected[64];

	FAILS(EOPNOTSUPP, "newer libgmm", gmm_graphs_load(GMM, newer(path), NULL, &graphs));
	if (!RIG->gpu) {
		FAILS(EXDEV, "on the host", gmm_graphs_load(GMM, path, NULL, &graphs));
		return;
	}
	OK(gmm_save(GMM, scratch("w"), LIST(NAMES("w"), patterned(RIG, 256, GMM_HOST, 7)), NULL));
	OK(gmm_checkpoint_open(scratch("w"), &weights));
	OK(gmm_graphs_load(
		GMM, path,
		GMM_OPTS(gmm_graph_load_opts, .flags = GMM_GRAPH_LOAD_TEST, .weights = weights),
		&graphs));
	gmm_checkpoint_close(weights);
	OK(gmm_graph_bind(graphs->graphs[0], LIST(NAMES("x", "y"), x, y), NULL));
	for (uint32_t steps = 1000; steps < 1002; steps++) {
		for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
			expected[i] = 2 * pattern_word(3, i) * pattern_word(7, i) +
				      pattern_word(8, i) + steps;
		OK(gmm_graph_launch(graphs->graphs[0], STREAM));
		EXPECT_TRUE(holds(RIG, &y, expected, sizeof(expected)));
	}
}

/* Each storage has an id of its own. */
static void check_trace(struct __test_metadata *_metadata, const char *path, const char *made_by,
			const uint64_t bytes[static 3], uint64_t peak)
{
	struct gmm_traced_figures figures = { .size = sizeof(figures) };
	struct gmm_traced_storage storage = { .size = sizeof(storage) };
	struct gmm_trace *trace;

	OK(gmm_trace_open(path, NULL, &trace));
	EXPECT_EQ(NULL, gmm_trace_warning(trace, 0));
	OK(gmm_trace_figures(trace, GMM_TRACE_ALL_DEVICES, &figures));
	EXPECT_EQ(3, figures.storages);
	EXPECT_EQ(3, figures.ids_in_file);
	EXPECT_EQ(peak, figures.peak_bytes);
	for (size_t i = 0; i < 3; i++) {
		OK(gmm_trace_storage(trace, i, &storage));
		EXPECT_EQ(bytes[i], storage.bytes);
	}
	EXPECT_STREQ(made_by, storage.made_by);
	gmm_trace_close(trace);
}

/* The first storage is freed before the third is allocated. */
TEST_F(kept, recorded_trace)
{
	static const uint64_t bytes[] = { 1024, 2048, 512 };
	const char *path = KEPT "recorded.json";
	struct gmm_trace *trace;

	check_trace(_metadata, path, "gmm::alloc", bytes, 3072);
	check_trace(_metadata, altered(path, "later", "start_ts", "later_ts"), "gmm::alloc", bytes,
		    3072);
	FAILS(EOPNOTSUPP, "newer libgmm", gmm_trace_open(newer(path), NULL, &trace));
}

/* The first storage and the third had one id. */
TEST_F(kept, repaired_trace)
{
	check_trace(_metadata, KEPT "repaired.json", "aten::zeros", (uint64_t[]){ 400, 4, 100 },
		    400);
}

static void note_entry(void *noted, const struct gmm_shared_entry *entry)
{
	*(struct gmm_shared_entry *)noted = *entry;
}

/* No release need attach another's entry, but each must count it and be able to evict it. */
TEST_F(kept, shared_entry)
{
	static const char *const magics[] = { "gmm.shm1", "gmm.shm9" };
	const struct gmm_shared_opts *opts =
		GMM_OPTS(gmm_shared_opts, .folder = strdupa(scratch("")));

	for (size_t i = 0; i < ARRAY_SIZE(magics); i++) {
		struct gmm_shared_entry entry = {};

		altered(KEPT ENTRY ".gz", ENTRY, magics[0], magics[i]);
		OK(gmm_shared_list(opts, note_entry, &entry));
		EXPECT_EQ(8192, entry.bytes);
		EXPECT_TRUE(entry.stale);
		EXPECT_EQ(i ? 0 : ARRAY_SIZE(model), entry.tensors);
		OK(gmm_shared_prune(opts, NULL, NULL));
		EXPECT_EQ(0, scratch_files());
	}
}

/* Its process had 2560 bytes on the device, and had loaded the checkpoint. */
TEST_F(kept, counter_page)
{
	struct gmm_counters counters = { .size = sizeof(counters) };
	size_t size;
	char *page = read_file(unpacked(KEPT "counters.gz", "page"), &size);

	OK(gmm_counters_parse(page, size, &counters));
	EXPECT_STREQ("host", counters.device);
	EXPECT_EQ(9031, counters.pid);
	EXPECT_EQ(2560, counters.values[GMM_COUNTER_DEVICE_USED]);
	EXPECT_EQ(41, counters.values[GMM_COUNTER_LOADED]);
	EXPECT_EQ(0, counters.values[GMM_COUNTER_SAVED]);
	page[8] = 2;
	FAILS(EOPNOTSUPP, "version 2", gmm_counters_parse(page, size, &counters));
	free(page);
}

TEST_HARNESS_MAIN
