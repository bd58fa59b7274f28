// SPDX-License-Identifier: GPL-2.0
/* Checkpoints, shards and the shared cache. */
#include <endian.h>
#include <glob.h>
#include <stdio.h>
#include <sys/stat.h>

#include "../lib/rewrite.h"
#include "scenario.h"

#define LONG "A_name_of_exactly_thirty_bytes"
#define QUICK(...)                                                               \
	GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC | GMM_SAVE_KEEP_VIEWS, \
		 .metadata = NAMES("note", "caf\u00e9\n", NULL), ##__VA_ARGS__)
#define SHARDED QUICK(.shard_size = BYTES)

/* Tensor a has pattern @pattern, and the long one the next. */
static const struct gmm_list *model(struct rig *rig, uint32_t pattern)
{
	static const char *const names[] = { "a", LONG, "tie", "view" };
	static struct gmm_tensor tensors[4];
	static const struct gmm_list list = { 4, tensors, names };

	tensors[0] = tensors[2] = patterned(rig, BYTES, GMM_DEVICE, pattern);
	tensors[1] = patterned(rig, BYTES, GMM_HOST, pattern + 1);
	tensors[3] = words_at(tensors[0].id, 0, BYTES / 2);
	return &list;
}

static bool has(struct rig *rig, const struct gmm_list *list, const char *name, uint32_t pattern)
{
	const struct gmm_tensor *tensor = gmm_list_find(list, name);

	return tensor && holds_pattern(rig, tensor, pattern);
}

static bool is_model(struct rig *rig, const struct gmm_list *list, uint32_t pattern)
{
	return list->count == 4 && has(rig, list, "a", pattern) && has(rig, list, "tie", pattern) &&
	       has(rig, list, "view", pattern) && has(rig, list, LONG, pattern + 1);
}

static bool holds_model(struct rig *rig, const char *path, uint32_t pattern)
{
	struct gmm_list *list;
	bool same;

	must(gmm_load(rig->gmm, path, NULL, &list));
	same = is_model(rig, list, pattern);
	gmm_list_release(list);
	return same;
}

static void save_inputs(struct rig *rig)
{
	struct gmm_tensor floats = filled_on(rig, rig->stream, BYTES, 0x3f000000);

	floats.dtype = GMM_F32;
	must(gmm_save(rig->gmm, "in/floats", LIST(NAMES("f"), floats), NULL));
	must(gmm_save(rig->gmm, "in/one", model(rig, 1), QUICK()));
	must(gmm_save(rig->gmm, "in/shards", model(rig, 1), SHARDED));

	/* As the Hugging Face cache has a model. */
	CHECK(!mkdir("in/hub", 0700) && !mkdir("in/hub/refs", 0700) &&
	      !mkdir("in/hub/snapshots", 0700) && !mkdir("in/hub/snapshots/abc", 0700));
	write_file("in/hub/refs/main", "abc", 3);
	CHECK(!link("in/floats", "in/hub/snapshots/abc/other.safetensors"));
}

static void check_listing(const struct gmm_checkpoint *file)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	const char *key = "", *value;
	char bytes[BYTES];
	size_t index;

	TRY(gmm_checkpoint_find(file, LONG, &index));
	TRY(gmm_checkpoint_entry(file, index, &entry));
	CHECK(entry.bytes == BYTES && entry.flags == GMM_ENTRY_CHECKSUMS);
	TRY(gmm_checkpoint_read(file, index, 0, bytes, BYTES / 2, 0));
	CHECK(pattern_is(bytes, BYTES / 2, 2));
	TRY(gmm_checkpoint_find(file, "view", &index));
	TRY(gmm_checkpoint_read(file, index, 0, bytes, BYTES / 2, 0));
	CHECK(pattern_is(bytes, BYTES / 2, 1));
	for (size_t i = 0; strcmp(key, "note") != 0; i++)
		TRY(gmm_checkpoint_metadata(file, i, &key, &value, &index));
	CHECK(!strcmp(value, "caf\u00e9\n"));
}

SCENARIO(opening_a_file, .prepare = save_inputs, .flags = HOST_ONLY | OPENS_ITS_OWN)
{
	struct gmm_checkpoint *file;
	size_t size;
	char *bytes = read_file("in/one", &size);

	TRY(gmm_checkpoint_open_memory(bytes, size, &file));
	check_listing(file);
	DO(gmm_checkpoint_close(file));
	free(bytes);
	TRY(gmm_checkpoint_open("in/hub", &file));
	TRY(gmm_checkpoint_find(file, "f", &size));
	DO(gmm_checkpoint_close(file));
}

static int open_header(const char *text, struct gmm_checkpoint **out)
{
	static char bytes[256];
	const uint64_t length = strlen(text);

	memcpy(bytes, &(uint64_t){ htole64(length) }, sizeof(length));
	snprintf(bytes + sizeof(length), sizeof(bytes) - sizeof(length), "%s", text);
	return gmm_checkpoint_open_memory(bytes, sizeof(length) + length, out);
}

/* Gives 0 if the fault is named, at its place. */
static int is_refused(const char *text, const char *words)
{
	struct gmm_checkpoint *file;
	int ret = open_header(text, &file);

	CHECK(ret);
	return ret == -EBADMSG && strstr(gmm_last_error(), words) ? 0 : ret;
}

SCENARIO(opening_odd_headers, .flags = HOST_ONLY | OPENS_ITS_OWN)
{
	struct gmm_checkpoint *file;
	size_t index;

	TRY(open_header("{\"" LONG "\":[\"U8\",[0,2],[0,0]]}", &file));
	TRY(gmm_checkpoint_find(file, LONG, &index));
	DO(gmm_checkpoint_close(file));
	TRY(is_refused(" {\"" LONG "\":?}", "expected a value, at byte 35 "));
	TRY(is_refused("{ }x", "expected the end of the text, at byte 3 "));
}

SCENARIO(opening_shards, .prepare = save_inputs, .flags = HOST_ONLY | OPENS_ITS_OWN)
{
	struct gmm_checkpoint *file;

	TRY(gmm_checkpoint_open("in/shards", &file));
	check_listing(file);
	DO(gmm_checkpoint_close(file));
}

/* It has copies of the tie, and another tool has dropped its header's checksum. */
SCENARIO(opening_a_rewritten_file, .flags = HOST_ONLY)
{
	static const uint32_t flags[] = { 0, GMM_SAVE_KEEP_VIEWS };
	struct gmm_entry entry = { .size = sizeof(entry) };
	struct gmm_checkpoint *file;
	char bytes[8192];
	size_t size, index;

	for (size_t i = 0; i < sizeof(flags) / sizeof(*flags); i++) {
		size = sizeof(bytes);
		must(gmm_save_memory(rig->gmm, model(rig, 1),
				     GMM_OPTS(gmm_save_opts, .flags = flags[i]), bytes, &size));
		drop_header_checksum(bytes);
		TRY(gmm_checkpoint_open_memory(bytes, size, &file));
		TRY(gmm_checkpoint_find(file, "tie", &index));
		TRY(gmm_checkpoint_entry(file, index, &entry));
		CHECK((entry.flags & ~GMM_ENTRY_COPY) == (GMM_ENTRY_REWRITTEN | GMM_ENTRY_TIED));
		DO(gmm_checkpoint_close(file));
	}
}

SCENARIO(saving_shards_without_checksums, .flags = HOST_ONLY)
{
	const struct gmm_list *list = model(rig, 1);

	TRY_WRITING(
		gmm_save(rig->gmm, "out/new", list,
			 GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC | GMM_SAVE_NO_CHECKSUMS,
				  .shard_size = 2 * BYTES)));
	CHECK(holds_model(rig, "out/new", 1));
}

SCENARIO(loading, .prepare = save_inputs)
{
	const struct gmm_part parts[] = { { "a", 1, 0, 0, 8 }, { "view" } };
	struct gmm_tensor into = words(rig, BYTES, GMM_DEVICE);
	struct gmm_checkpoint *file;
	struct gmm_list *list;

	must(gmm_checkpoint_open("in/shards", &file));
	TRY(gmm_checkpoint_load(rig->gmm, file, ON_DEVICE(gmm_load_opts), &list));
	CHECK(is_model(rig, list, 1));
	DO(gmm_list_release(list));
	TRY(gmm_checkpoint_load(rig->gmm, file,
				GMM_OPTS(gmm_load_opts, .parts = parts, .nr_parts = 2), &list));
	CHECK(has(rig, list, "a", 1) && has(rig, list, "view", 1));
	DO(gmm_list_release(list));
	TRY(gmm_checkpoint_load_into(rig->gmm, file, LIST(NAMES(LONG), into),
				     GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_VERIFY_FIRST)));
	CHECK(holds_pattern(rig, &into, 2));
	TRY(gmm_checkpoint_verify(rig->gmm, file, NULL));
	gmm_checkpoint_close(file);
	CHECK(pool_info(rig, GMM_DEVICE).used == BYTES);
}

/* On a GPU these share a copy, or get one each if there is no memory to scatter from. */
SCENARIO(loading_small_tensors, .prepare = save_inputs)
{
	enum {
		NR_PARTS = 20
	};
	struct gmm_part parts[NR_PARTS];
	struct gmm_list *list;
	uint32_t got[2];

	for (size_t i = 0; i < NR_PARTS; i++)
		parts[i] = (struct gmm_part){ "a", 1, 0, 2 * i, 2 * i + 2 };
	TRY(gmm_load(rig->gmm, "in/shards",
		     ON_DEVICE(gmm_load_opts, .flags = GMM_LOAD_NO_VERIFY, .parts = parts,
			       .nr_parts = NR_PARTS),
		     &list));
	for (size_t i = 0; i < NR_PARTS; i++) {
		download(rig, &list->tensors[i], got);
		CHECK(got[0] == pattern_word(1, 2 * i) && got[1] == pattern_word(1, 2 * i + 1));
	}
	DO(gmm_list_release(list));
}

SCENARIO(loading_with_a_cast, .prepare = save_inputs)
{
	struct gmm_checkpoint *file;
	struct gmm_list *list;
	uint16_t got[BYTES / 4];

	TRY(gmm_load(rig->gmm, "in/floats", ON_DEVICE(gmm_load_opts, .dtype = GMM_BF16), &list));
	download(rig, gmm_list_find(list, "f"), got);
	CHECK(got[0] == 0x3f00 && got[BYTES / 4 - 1] == 0x3f00);
	DO(gmm_list_release(list));

	must(gmm_checkpoint_open("in/floats", &file));
	TRY(gmm_checkpoint_read_cast(file, 0, 0, got, 1, GMM_F16, 0));
	CHECK(got[0] == 0x3800);
	gmm_checkpoint_close(file);
}

SCENARIO(saving)
{
	struct gmm_tensor strided = patterned(rig, BYTES, GMM_DEVICE, 5);
	const struct gmm_list *list = model(rig, 1);
	char bytes[2048];
	size_t size;

	write_file("out/one", "old", 3);
	TRY_WRITING(gmm_save(rig->gmm, "out/one", list, QUICK()));
	CHECK(holds_model(rig, "out/one", 1));

	strided.shape[0] /= 2;
	strided.strides[0] = 2;
	TRY(gmm_save_memory(rig->gmm, LIST(NAMES("s"), strided), NULL, bytes,
			    (size = sizeof(bytes), &size)));
	write_file("out/memory", bytes, size);
}

SCENARIO(replacing_shards)
{
	const struct gmm_list *list;

	must(gmm_save(rig->gmm, "out/shards", model(rig, 1), SHARDED));
	list = model(rig, 3);
	TRY_WRITING(gmm_save(rig->gmm, "out/shards", list, SHARDED));
	CHECK(holds_model(rig, "out/shards", 3));
}

static int save_and_wait(struct rig *rig, const char *path, const struct gmm_list *list)
{
	struct gmm_saving *saving;

	return gmm_save_async(rig->stream, path, list, QUICK(), &saving) ?: gmm_saving_wait(saving);
}

SCENARIO(saving_in_the_background)
{
	const struct gmm_list *list = model(rig, 1);

	TRY_WRITING(save_and_wait(rig, "out/one", list));
	CHECK(holds_model(rig, "out/one", 1));
}

static int write_model(struct rig *rig, const char *path, const struct gmm_tensor *a)
{
	const int64_t whole = BYTES / 4, half = BYTES / 8;
	const struct gmm_writer_entry entries[] = { { "a", GMM_U32, 1, &whole },
						    { LONG, GMM_U32, 1, &whole },
						    { "tie", GMM_U32, 1, &whole, "a" },
						    { "view", GMM_U32, 1, &half, "a" } };
	struct gmm_writer *writer;
	char bytes[BYTES];
	int ret = gmm_writer_create(rig->gmm, path, entries, 4, SHARDED, &writer);

	if (ret)
		return ret;
	pattern_set(bytes, BYTES, 2);
	ret = gmm_writer_write(writer, 1, bytes, 100);
	if (!ret)
		ret = gmm_writer_write(writer, 1, bytes + 100, BYTES - 100);
	if (!ret)
		ret = gmm_writer_write_tensor(writer, 0, a);
	if (!ret)
		return gmm_writer_commit(writer);
	gmm_writer_abort(writer);
	return ret;
}

SCENARIO(a_writer)
{
	struct gmm_tensor a = patterned(rig, BYTES, GMM_DEVICE, 1);

	TRY_WRITING(write_model(rig, "out/new", &a));
	CHECK(holds_model(rig, "out/new", 1));
}

static bool has_no_draft(void)
{
	return glob("out/cache/*.draft", 0, NULL, &(glob_t){}) == GLOB_NOMATCH;
}

static void count_entry(void *count, const struct gmm_shared_entry *entry)
{
	*(size_t *)count += !entry->stale;
}

#define CACHE(...) GMM_OPTS(gmm_shared_opts, .folder = "out/cache", ##__VA_ARGS__)

SCENARIO(the_shared_cache, .prepare = save_inputs)
{
	struct gmm_list *made, *found;
	char path[256];
	size_t count;

	TRY_KEEPING(has_no_draft(), gmm_shared_load(rig->gmm, "in/floats", NULL,
						    CACHE(.flags = GMM_SHARED_REQUIRE), &made));
	TRY(gmm_shared_query(made, INFO(gmm_shared_info)));
	CHECK(((float *)address(rig, made->tensors[0].id))[BYTES / 4 - 1] == 0.5F);
	must(gmm_shared_load(rig->gmm, "in/one", NULL, CACHE(), &found));
	TRY_KEEPING(has_no_draft(),
		    gmm_shared_load(rig->gmm, "in/one", ON_DEVICE(gmm_load_opts), CACHE(), &found));
	CHECK(is_model(rig, found, 1));
	DO(gmm_list_release(made));

	TRY(gmm_shared_measure(CACHE(), INFO(gmm_shared_room), path, sizeof(path)));
	TRY(gmm_shared_prune(CACHE(), NULL, NULL));
	TRY(gmm_shared_list(CACHE(), count_entry, (count = 0, &count)));
	CHECK(count == 2);
	TRY(gmm_shared_remove("in/one", CACHE(), NULL, NULL));
	TRY(gmm_shared_remove(NULL, CACHE(), NULL, NULL));
}

SCENARIO(bypassing_the_shared_cache, .prepare = save_inputs, .flags = HOST_ONLY)
{
	struct gmm_list *list;

	TRY(gmm_shared_load(rig->gmm, "in/floats", NULL, CACHE(.budget = 1), &list));
	CHECK(((float *)address(rig, list->tensors[0].id))[BYTES / 4 - 1] == 0.5F);
	rmdir("out/cache");
}
