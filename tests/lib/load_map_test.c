// SPDX-License-Identifier: GPL-2.0
/* Loads with GMM_LOAD_MAP. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "fixture.h"

#define CHUNK (256 * 1024UL)
#define BYTES (4 * CHUNK)
#define ROWS 512
#define COLUMNS (BYTES / 4 / ROWS)
#define MAP(...) GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_MAP, ##__VA_ARGS__)

RIG_FIXTURE(map, GMM_OPTS(gmm_opts, .threads = 3))

/* Tensor "a" has @pattern and is tied to "tie". "b" ends the file, and has the next pattern. */
static void save(struct rig *rig, uint32_t pattern, uint32_t flags)
{
	struct gmm_tensor a = patterned(rig, BYTES, GMM_HOST, pattern);
	struct gmm_tensor b = patterned(rig, BYTES, GMM_HOST, pattern + 1);

	must(gmm_tensor_init(&b, b.id, GMM_U32, 2, (int64_t[]){ ROWS, COLUMNS }));
	must(gmm_save(
		rig->gmm, scratch("m"), LIST(NAMES("a", "b", "tie"), a, b, a),
		GMM_OPTS(gmm_save_opts, .flags = flags | GMM_SAVE_NO_SYNC | GMM_SAVE_TIES_ONCE)));
	must(gmm_free(rig->gmm, a.id));
	must(gmm_free(rig->gmm, b.id));
}

static struct gmm_list *load(struct rig *rig, const struct gmm_load_opts *opts)
{
	struct gmm_list *list;

	must(gmm_load(rig->gmm, scratch("m"), opts, &list));
	return list;
}

/* Flips a bit in place, and sets another mtime, whatever the clock's resolution. */
static void flip_bit(off_t from_end)
{
	int fd = open(scratch("m"), O_RDWR);
	off_t at = lseek(fd, -from_end, SEEK_END);
	char byte;

	must_syscall(pread(fd, &byte, 1, at) == 1, "read");
	must_syscall(pwrite(fd, &(char){ byte ^ 1 }, 1, at) == 1, "write");
	must_syscall(!futimens(fd, (struct timespec[]){ { 1 }, { 1 } }) && !close(fd), "set time");
}

/* Adds up a field of /proc/self/smaps over the file's mappings. */
static size_t mapped_kib(const char *field)
{
	FILE *smaps = fopen("/proc/self/smaps", "re");
	bool ours = false;
	size_t total = 0;

	for (char line[512]; fgets(line, sizeof(line), smaps);) {
		if (strchr(line, '-') && strchr(line, '-') < strchr(line, ' '))
			ours = strstr(line, scratch("m"));
		else if (ours && !strncmp(line, field, strlen(field)))
			total += strtoul(line + strlen(field), NULL, 10);
	}
	fclose(smaps);
	return total;
}

TEST_F(map, copies_nothing_and_lasts_as_long_as_its_last_id)
{
	struct gmm_list *list;
	struct gmm_tensor a;

	save(RIG, 1, 0);
	list = load(RIG, MAP());
	a = *gmm_list_find(list, "a");
	EXPECT_EQ(GMM_MAPPED, query(RIG, a.id).guarantee);
	EXPECT_EQ(a.id, gmm_list_find(list, "tie")->id);
	EXPECT_LE(2 * BYTES / 1024, mapped_kib("Rss:"));
	EXPECT_EQ(0, mapped_kib("Anonymous:"));
	EXPECT_TRUE(pattern_is(address(RIG, gmm_list_find(list, "b")->id), BYTES, 2));

	list->tensors[0].id = list->tensors[2].id = 0;
	gmm_list_release(list);
	EXPECT_TRUE(holds_pattern(RIG, &a, 1));
	OK(gmm_free(GMM, a.id));
	EXPECT_EQ(0, mapped_kib("Size:"));
}

TEST_F(map, closing_the_context_unmaps_it)
{
	save(RIG, 1, 0);
	load(RIG, MAP());
	rig_close(RIG);
	EXPECT_EQ(0, mapped_kib("Size:"));
	rig_open(RIG, NULL);
}

TEST_F(map, a_write_is_private)
{
	struct gmm_tensor nine = patterned(RIG, BYTES, GMM_DEVICE, 9);
	struct gmm_list *first, *second;
	uint64_t version;

	save(RIG, 1, 0);
	first = load(RIG, MAP());
	version = query(RIG, first->tensors->id).version;
	OK(gmm_copy(STREAM, first->tensors, &nine));
	EXPECT_TRUE(holds_pattern(RIG, first->tensors, 9));
	EXPECT_LT(version, query(RIG, first->tensors->id).version);

	second = load(RIG, MAP());
	EXPECT_TRUE(holds_pattern(RIG, second->tensors, 1));
}

TEST_F(map, a_free_returns_the_written_pages_of_a_large_mapping)
{
	static const char header[] = "{\"a\":[\"U8\",[209715200],[0,209715200]],"
				     "\"b\":[\"U8\",[1],[209715200,209715201]]}";
	struct gmm_list *list;
	char *b;

	ASSERT_EQ(0, rename(write_safetensors(header, 0), scratch("m")));
	ASSERT_EQ(0, truncate(scratch("m"), 8 + strlen(header) + 200 * MIB + 1));
	list = load(RIG, MAP());
	memset((char *)address(RIG, list->tensors->id) + 200 * MIB - BYTES, 1, BYTES);
	b = address(RIG, list->tensors[1].id);
	*b = 2;
	EXPECT_LE(BYTES / 1024, mapped_kib("Anonymous:"));
	OK(gmm_free(GMM, list->tensors->id));
	EXPECT_EQ(getpagesize() / 1024U, mapped_kib("Anonymous:"));
	EXPECT_EQ(2, *b);
}

TEST_F(map, damage_is_found_in_the_chunks_that_are_asked_for)
{
	const struct gmm_part top = { "b", true, 0, 1, ROWS / 2 };
	const struct gmm_part last = { "b", true, 0, ROWS - 9, ROWS - 8 };
	struct gmm_list *list;

	save(RIG, 1, 0);
	flip_bit(1);
	FAILS(EBADMSG, "tensor \"b\"", gmm_load(GMM, scratch("m"), MAP(), &list));
	FAILS(EBADMSG, "tensor \"b\"",
	      gmm_load(GMM, scratch("m"), MAP(.parts = &last, .nr_parts = 1), &list));
	EXPECT_EQ(0, mapped_kib("Size:"));
	load(RIG, MAP(.parts = &top, .nr_parts = 1));
	load(RIG, GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_MAP | GMM_LOAD_NO_VERIFY));
}

TEST_F(map, a_file_without_checksums_is_not_read)
{
	save(RIG, 1, GMM_SAVE_NO_CHECKSUMS);
	load(RIG, MAP());
	EXPECT_LE(2 * BYTES / 1024, mapped_kib("Size:"));
	EXPECT_EQ(0, mapped_kib("Rss:"));
}

TEST_F(map, slices_are_views_of_one_storage)
{
	const struct gmm_part parts[] = { { "b", true, 1, 100, 164 }, { "b", true, 0, 300, 302 } };
	const struct gmm_tensor *t;

	save(RIG, 1, 0);
	for (size_t count = 1; count <= 2; count++) {
		t = load(RIG, MAP(.parts = parts + 2 - count, .nr_parts = count))->tensors;
		EXPECT_EQ(t[0].id, t[count - 1].id);
		for (const struct gmm_part *p = parts + 2 - count; p < parts + 2; p++, t++) {
			const uint32_t *data = (void *)((char *)address(RIG, t->id) + t->offset);
			size_t first = p->start * (p->dim ? 1 : COLUMNS);
			size_t last = (t->shape[0] - 1) * t->strides[0] + t->shape[1] - 1;

			EXPECT_EQ(p->stop - p->start, t->shape[p->dim]);
			EXPECT_EQ(COLUMNS, t->strides[0]);
			EXPECT_EQ(pattern_word(2, first), data[0]);
			EXPECT_EQ(pattern_word(2, first + last), data[last]);
			EXPECT_LE(t->offset + 4 * (last + 1), query(RIG, t->id).bytes);
		}
	}
}

TEST_F(map, what_cannot_be_mapped_is_copied)
{
	static const char header[] = "{\"u\":[\"U8\",[1],[0,1]],\"odd\":[\"U16\",[2],[1,5]],"
				     "\"cast\":[\"U8\",[3],[5,8]],\"none\":[\"U8\",[0],[8,8]]}    ";
	const struct gmm_part parts[] = { { "u" }, { "odd" }, { "cast" }, { "none" }, { "cast" } };
	const uint32_t dtypes[] = { 0, 0, GMM_F32, 0, 0 };
	const uint32_t expected[] = { GMM_MAPPED, GMM_OWNED, GMM_OWNED, GMM_OWNED, GMM_MAPPED };
	struct gmm_list *list;

	ASSERT_EQ(0, strlen(header) % 2);
	OK(gmm_load(GMM, write_safetensors(header, 8),
		    MAP(.parts = parts, .nr_parts = 5, .dtypes = dtypes), &list));
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		EXPECT_EQ(expected[i], query(RIG, list->tensors[i].id).guarantee);
	EXPECT_EQ(0, memcmp(address(RIG, list->tensors[1].id), "\1\2\3\4", 4));
	for (int i = 0; i < 3; i++)
		EXPECT_TRUE(((float *)address(RIG, list->tensors[2].id))[i] == (float)(5 + i));
	EXPECT_EQ(0, memcmp(address(RIG, list->tensors[4].id), "\5\6\7", 3));
}

TEST_F(map, a_write_to_the_file_makes_its_ids_stale_and_a_new_save_does_not)
{
	struct gmm_list *old, *list;
	gmm_id inside, found;
	uint64_t offset;
	char *data;

	save(RIG, 1, 0);
	old = load(RIG, MAP());
	save(RIG, 5, 0);
	list = load(RIG, MAP());
	data = address(RIG, list->tensors->id);
	inside = adopted(RIG, data + 64, 64, 0).id;
	OK(gmm_lookup(GMM, data + 7, &found, &offset));
	EXPECT_TRUE(found == list->tensors->id && offset == 7);

	flip_bit(1);
	FAILS(ESTALE, "the file that it maps was written to", gmm_check(GMM, inside));
	for (size_t i = 0; i < list->count; i++)
		FAILS(ESTALE, "the file that it maps", gmm_check(GMM, list->tensors[i].id));
	EXPECT_TRUE(holds_pattern(RIG, old->tensors, 1));
	gmm_list_release(old);
	gmm_list_release(list);
	EXPECT_EQ(0, mapped_kib("Size:"));
}

TEST_F(map, its_memory_can_be_adopted_anew_after_the_file_has_changed)
{
	struct gmm_tensor again;
	struct gmm_list *list;
	char *data;

	save(RIG, 1, 0);
	list = load(RIG, MAP());
	data = address(RIG, list->tensors->id);
	flip_bit(1);
	again = adopted(RIG, data, BYTES, 0);
	EXPECT_TRUE(holds_pattern(RIG, &again, 1));
	FAILS(ESTALE, "the file that it maps", gmm_check(GMM, list->tensors->id));
	OK(gmm_free(GMM, again.id));
}

TEST_F(map, a_graph_does_not_launch_on_a_truncated_file)
{
	struct gmm_tensor out = words(RIG, BYTES, GMM_DEVICE), in;
	struct gmm_graph *graph;

	save(RIG, 1, 0);
	in = load(RIG, MAP())->tensors[0];
	OK(gmm_capture_begin(STREAM));
	OK(gmm_copy(STREAM, &out, &in));
	OK(gmm_capture_end(STREAM, LIST(NAMES("in", "out"), in, out), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &out, 1));
	ASSERT_EQ(0, truncate(scratch("m"), 0));
	FAILS(ESTALE, "the file that it maps", gmm_graph_launch(graph, STREAM));
}

TEST_F(map, a_file_that_changes_after_it_is_opened_is_refused)
{
	struct gmm_checkpoint *checkpoint;
	struct gmm_list *list;

	save(RIG, 1, GMM_SAVE_NO_CHECKSUMS);
	OK(gmm_checkpoint_open(scratch("m"), &checkpoint));
	ASSERT_EQ(0, truncate(scratch("m"), CHUNK));
	FAILS(EBADMSG, "written to", gmm_checkpoint_load(GMM, checkpoint, MAP(), &list));
	gmm_checkpoint_close(checkpoint);
}

TEST_F(map, queued_work_of_any_context_keeps_it_mapped)
{
	struct gmm_tensor copy, inside;
	struct gmm_list *list;
	struct rig other;

	save(RIG, 1, 0);
	rig_open(&other, NULL);
	list = load(RIG, MAP());
	copy = words(&other, BYTES, GMM_DEVICE);
	inside = adopted(&other, address(RIG, list->tensors->id), BYTES, 0);
	gate_close(&other, 50);
	OK(gmm_copy(other.stream, &copy, &inside));
	gmm_list_release(list);
	FAILS(ESTALE, "contains it was freed", gmm_check(other.gmm, inside.id));
	rig_close(RIG);
	gmm_stream_sync(other.stream);
	EXPECT_TRUE(holds_pattern(&other, &copy, 1));
	EXPECT_EQ(0, mapped_kib("Size:"));
	rig_close(&other);
	rig_open(RIG, NULL);
}

TEST_F(map, contradictory_options_are_refused)
{
	struct gmm_tensor into = words(RIG, BYTES, GMM_HOST);
	struct gmm_checkpoint *file;
	struct gmm_list *list;

	save(RIG, 1, 0);
	OK(gmm_checkpoint_open(scratch("m"), &file));
	FAILS(EINVAL, "only host", gmm_checkpoint_load(GMM, file, MAP(.place = GMM_DEVICE), &list));
	FAILS(EINVAL, "direct I/O",
	      gmm_checkpoint_load(GMM, file,
				  GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_MAP | GMM_LOAD_DIRECT),
				  &list));
	FAILS(EINVAL, "no parts",
	      gmm_checkpoint_load(GMM, file, MAP(.dtypes = &(uint32_t){ GMM_F32 }), &list));
	FAILS(EINVAL, "existing tensors",
	      gmm_checkpoint_load_into(GMM, file, LIST(NAMES("a"), into), MAP()));
	gmm_checkpoint_close(file);
}

TEST_HARNESS_MAIN
