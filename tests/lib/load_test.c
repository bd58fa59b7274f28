// SPDX-License-Identifier: GPL-2.0
/* What a load can be asked for: parts, slices, casts, verification, and tensors that exist. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "fixture.h"

#define CHUNK (256 * 1024UL)

FIXTURE(load)
{
	struct rig rig;
	struct gmm_checkpoint *checkpoint;
	struct gmm_list *list;
};

FIXTURE_VARIANT(load)
{
	enum gmm_place place;
};

FIXTURE_VARIANT_ADD(load, host){ GMM_HOST };
FIXTURE_VARIANT_ADD(load, device){ GMM_DEVICE };

FIXTURE_SETUP(load)
{
	rig_open(RIG, GMM_OPTS(gmm_opts, .threads = 3));
}

FIXTURE_TEARDOWN(load)
{
	gate_open();
	gmm_list_release(self->list);
	gmm_checkpoint_close(self->checkpoint);
	rig_close(RIG);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

#define PLACE (variant->place)
#define CHECKPOINT (self->checkpoint)
#define LOADED (self->list->tensors)
#define OPTS(...) GMM_OPTS(gmm_load_opts, .place = PLACE, __VA_ARGS__)
#define PARTS(...)                                   \
	.parts = (struct gmm_part[]){ __VA_ARGS__ }, \
	.nr_parts = sizeof((struct gmm_part[]){ __VA_ARGS__ }) / sizeof(struct gmm_part)

static int load(FIXTURE_DATA(load) * self, const struct gmm_load_opts *opts)
{
	gmm_list_release(self->list);
	self->list = NULL;
	return gmm_checkpoint_load(GMM, CHECKPOINT, opts, &self->list);
}

static void use_file(FIXTURE_DATA(load) * self, const char *path)
{
	gmm_checkpoint_close(CHECKPOINT);
	must(gmm_checkpoint_open(path, &CHECKPOINT));
}

static void save(FIXTURE_DATA(load) * self, const struct gmm_list *list, uint32_t flags)
{
	must(gmm_save(GMM, scratch("a"), list,
		      GMM_OPTS(gmm_save_opts, .flags = flags | GMM_SAVE_NO_SYNC)));
	use_file(self, scratch("a"));
}

/* Tensor "a" has pattern 1, and "b", which ends the file, has four chunks of pattern 2. */
static void save_two(FIXTURE_DATA(load) * self)
{
	save(self,
	     LIST(NAMES("a", "b"), patterned(RIG, 64, GMM_HOST, 1),
		  patterned(RIG, 4 * CHUNK, GMM_HOST, 2)),
	     0);
}

static void flip_bit(FIXTURE_DATA(load) * self, size_t from_end)
{
	size_t size;
	char *bytes = read_file(scratch("a"), &size);

	bytes[size - from_end] ^= 4;
	write_file(scratch("a"), bytes, size);
	free(bytes);
	use_file(self, scratch("a"));
}

static struct gmm_tensor shaped(struct rig *rig, uint32_t dtype, int64_t rows, int64_t columns,
				enum gmm_place place)
{
	struct gmm_tensor tensor;

	must(gmm_tensor_alloc(rig->gmm, dtype, 2, (int64_t[]){ rows, columns },
			      GMM_OPTS(gmm_alloc_opts, .place = place), &tensor));
	return tensor;
}

enum {
	PLANES = 7,
	ROWS = 301,
	COLUMNS = 173,
	ELEMENTS = PLANES * ROWS * COLUMNS
};

/* Element i of "t" is i. It lies behind one byte, so that no element is aligned. */
static const char *write_counting(void)
{
	char header[256], *bytes;
	float *values = malloc(ELEMENTS * sizeof(float));
	const char *path;
	FILE *file;

	snprintf(header, sizeof(header),
		 "{\"odd\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[0,1]},"
		 "\"t\":{\"dtype\":\"F32\",\"shape\":[%d,%d,%d],\"data_offsets\":[1,%zu]}}",
		 PLANES, ROWS, COLUMNS, 1 + ELEMENTS * sizeof(float));
	for (bytes = header + strlen(header); (bytes - header) % 8; bytes++)
		memcpy(bytes, " ", 2);
	for (int i = 0; i < ELEMENTS; i++)
		values[i] = (float)i;
	path = write_safetensors(header, 1);
	file = fopen(path, "a");
	fwrite(values, sizeof(float), ELEMENTS, file);
	fclose(file);
	free(values);
	return path;
}

static bool is_counting(struct rig *rig, const struct gmm_tensor *got, const struct gmm_part *part)
{
	static double values[ELEMENTS];
	int64_t from[3] = {}, size[3] = { PLANES, ROWS, COLUMNS };

	from[part->dim] = part->start;
	size[part->dim] = part->stop - part->start;
	if (got->ndim != 3 || memcmp(got->shape, size, sizeof(size)) != 0)
		return false;
	download(rig, got, values);
	for (int64_t i = 0; i < size[0] * size[1] * size[2]; i++) {
		int64_t plane = from[0] + i / size[2] / size[1],
			row = from[1] + i / size[2] % size[1];
		double value = got->dtype == GMM_F64 ? values[i] : ((float *)values)[i];

		if ((int64_t)value != (plane * ROWS + row) * COLUMNS + from[2] + i % size[2])
			return false;
	}
	return true;
}

TEST_F(load, slices_along_any_dimension_with_and_without_a_cast)
{
	static const struct gmm_part parts[] = {
		{ "t", 1, 0, 0, PLANES }, { "t", 1, 0, 2, 5 },	       { "t", 1, 0, 6, 7 },
		{ "t", 1, 1, 100, 200 },  { "t", 1, 1, 0, 1 },	       { "t", 1, 1, 9, 9 },
		{ "t", 1, 2, 1, 172 },	  { "t", 1, 2, 172, COLUMNS },
	};

	use_file(self, write_counting());
	for (int cast = 0; cast < 2; cast++) {
		OK(load(self, OPTS(.dtype = cast ? GMM_F64 : 0, .parts = parts,
				   .nr_parts = ARRAY_SIZE(parts))));
		for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
			EXPECT_EQ(cast ? GMM_F64 : GMM_F32, LOADED[i].dtype);
			EXPECT_TRUE(is_counting(RIG, &LOADED[i], &parts[i])) TH_LOG("part %zu", i);
		}
	}
}

TEST_F(load, a_cast_is_that_of_gmm_cast_and_spares_integers)
{
	static uint8_t ours[ELEMENTS], theirs[ELEMENTS];
	struct gmm_tensor cast;

	use_file(self, write_counting());
	OK(load(self, OPTS()));
	OK(gmm_tensor_alloc(GMM, GMM_F8_E4M3, 3, LOADED[1].shape,
			    GMM_OPTS(gmm_alloc_opts, .place = PLACE), &cast));
	OK(gmm_cast(STREAM, &cast, &LOADED[1],
		    GMM_OPTS(gmm_cast_opts, .flags = GMM_CAST_SATURATE)));
	download(RIG, &cast, theirs);

	OK(load(self, OPTS(.dtype = GMM_F8_E4M3, .flags = GMM_LOAD_SATURATE)));
	EXPECT_EQ(GMM_U8, LOADED[0].dtype);
	download(RIG, &LOADED[1], ours);
	EXPECT_EQ(0, memcmp(ours, theirs, ELEMENTS));

	memset(ours, 0, ELEMENTS);
	OK(gmm_checkpoint_read_cast(CHECKPOINT, 1, 5, ours, ELEMENTS - 5, GMM_F8_E4M3,
				    GMM_LOAD_SATURATE));
	EXPECT_EQ(0, memcmp(ours, theirs + 5, ELEMENTS - 5));
	FAILS(EINVAL, "overrun",
	      gmm_checkpoint_read_cast(CHECKPOINT, 1, 1, ours, ELEMENTS, GMM_F8_E4M3, 0));
}

TEST_F(load, a_cast_that_overflows_is_refused)
{
	static uint8_t after[ELEMENTS], before[ELEMENTS];
	struct gmm_tensor into;

	use_file(self, write_counting());
	FAILS(ERANGE, "\"t\" holds 465", load(self, OPTS(.dtype = GMM_F8_E4M3)));
	FAILS(ERANGE, "F8_E4M3",
	      gmm_checkpoint_verify(GMM, CHECKPOINT, OPTS(.dtype = GMM_F8_E4M3)));
	FAILS(ERANGE, "448",
	      gmm_checkpoint_read_cast(CHECKPOINT, 1, 0, after, ELEMENTS, GMM_F8_E4M3, 0));

	OK(gmm_tensor_init(&into, patterned(RIG, 4 * ELEMENTS, PLACE, 1).id, GMM_F8_E4M3, 3,
			   (int64_t[]){ PLANES, ROWS, COLUMNS }));
	download(RIG, &into, before);
	FAILS(ERANGE, "overflows",
	      gmm_checkpoint_load_into(GMM, CHECKPOINT, LIST(NAMES("t"), into),
				       OPTS(.flags = GMM_LOAD_CONVERT | GMM_LOAD_VERIFY_FIRST)));
	download(RIG, &into, after);
	EXPECT_EQ(0, memcmp(after, before, ELEMENTS));
}

TEST_F(load, parts_come_in_the_order_asked_for)
{
	save_two(self);
	OK(load(self, OPTS(PARTS({ "b" }, { "a" }))));
	ASSERT_EQ(2, self->list->count);
	EXPECT_STREQ("b", self->list->names[0]);
	EXPECT_TRUE(holds_pattern(RIG, &LOADED[0], 2) && holds_pattern(RIG, &LOADED[1], 1));
}

TEST_F(load, bad_requests_name_their_fault)
{
	save_two(self);
	FAILS(ENOENT, "no tensor named \"c\"", load(self, OPTS(PARTS({ "a" }, { "c" }))));
	FAILS(EINVAL, "part 0 has no name", load(self, OPTS(PARTS({ NULL }))));
	FAILS(EINVAL, "no dimension 1", load(self, OPTS(PARTS({ "a", 1, 1, 0, 1 }))));
	FAILS(EINVAL, "0:17 does not fit", load(self, OPTS(PARTS({ "a", 1, 0, 0, 17 }))));
	FAILS(EINVAL, "-1:2 does not fit", load(self, OPTS(PARTS({ "a", 1, 0, -1, 2 }))));
	FAILS(EINVAL, "3:2 does not fit", load(self, OPTS(PARTS({ "a", 1, 0, 3, 2 }))));
	FAILS(EOPNOTSUPP, "I32", load(self, OPTS(.dtype = GMM_I32)));
	FAILS(EINVAL, "turned off",
	      load(self, OPTS(.flags = GMM_LOAD_NO_VERIFY | GMM_LOAD_VERIFY_FIRST)));

	use_file(self,
		 write_safetensors(
			 "{\"t\":{\"dtype\":\"F4\",\"shape\":[2,4],\"data_offsets\":[0,4]}}", 4));
	FAILS(EINVAL, "whole bytes", load(self, OPTS(PARTS({ "t", 1, 1, 1, 3 }))));
	OK(load(self, OPTS(PARTS({ "t", 1, 1, 2, 4 }))));
}

TEST_F(load, a_flipped_bit_names_its_tensor_in_every_call_that_reads_it)
{
	const int64_t good = 3 * CHUNK / 4;
	uint64_t used;
	char byte;

	save_two(self);
	flip_bit(self, 1000);
	used = pool_info(RIG, PLACE).used;
	FAILS(EBADMSG, "tensor \"b\" does not match its checksum", load(self, OPTS()));
	EXPECT_MESSAGE("another tool");
	EXPECT_EQ(used, pool_info(RIG, PLACE).used);
	FAILS(EBADMSG, "\"b\"", load(self, OPTS(PARTS({ "b", 1, 0, good, good + 1 }))));
	FAILS(EBADMSG, "\"b\"", gmm_checkpoint_verify(GMM, CHECKPOINT, NULL));
	FAILS(EBADMSG, "\"b\"", gmm_checkpoint_read(CHECKPOINT, 1, 3 * CHUNK + 1, &byte, 1, 0));

	OK(load(self, OPTS(PARTS({ "a" }, { "b", 1, 0, 0, good }))));
	EXPECT_TRUE(holds_pattern(RIG, &LOADED[1], 2));
	OK(gmm_checkpoint_read(CHECKPOINT, 1, 3 * CHUNK - 1, &byte, 1, 0));
	OK(gmm_checkpoint_read(CHECKPOINT, 1, 3 * CHUNK + 1, &byte, 1, GMM_LOAD_NO_VERIFY));
	OK(load(self, OPTS(.flags = GMM_LOAD_NO_VERIFY)));
	EXPECT_FALSE(holds_pattern(RIG, &LOADED[1], 2));
}

TEST_F(load, a_file_in_memory_loads_and_is_verified)
{
	size_t size;
	char *bytes;

	save_two(self);
	gmm_checkpoint_close(CHECKPOINT);
	bytes = read_file(scratch("a"), &size);
	FAILS(EBADMSG, "truncated", gmm_checkpoint_open_memory(bytes, size - 1, &CHECKPOINT));
	OK(gmm_checkpoint_open_memory(bytes, size, &CHECKPOINT));
	OK(load(self, OPTS()));
	EXPECT_TRUE(holds_pattern(RIG, &LOADED[1], 2));
	bytes[size - 1] ^= 1;
	FAILS(EBADMSG, "(memory): tensor \"b\"", load(self, OPTS()));
	free(bytes);
}

struct watch {
	uint64_t done, total, calls, cancel_at;
	bool fell;
};

static int watch(void *arg, uint64_t done, uint64_t total)
{
	struct watch *w = arg;

	w->fell |= done <= w->done;
	w->done = done;
	w->total = total;
	return ++w->calls == w->cancel_at;
}

TEST_F(load, progress_rises_to_the_total_and_can_cancel)
{
	struct watch w = {};
	uint64_t used;

	save(self, LIST(NAMES("t"), words(RIG, 20 * MIB, GMM_HOST)), 0);
	OK(load(self, OPTS(.progress = watch, .progress_arg = &w)));
	EXPECT_TRUE(w.calls > 4 && !w.fell && w.done == w.total && w.total == 20 * MIB);

	used = pool_info(RIG, PLACE).used - 20 * MIB;
	w = (struct watch){ .cancel_at = 2 };
	FAILS(ECANCELED, "cancelled", load(self, OPTS(.progress = watch, .progress_arg = &w)));
	EXPECT_EQ(2, w.calls);
	EXPECT_EQ(used, pool_info(RIG, PLACE).used);
}

TEST_F(load, into_tensors_keeps_addresses_and_moves_versions)
{
	struct gmm_tensor a = patterned(RIG, 64, GMM_HOST, 8), b = words(RIG, 4 * CHUNK, PLACE);
	struct gmm_tensor stale = patterned(RIG, 4 * CHUNK, PLACE, 9);
	void *addr = address(RIG, b.id);
	uint64_t version;

	save_two(self);
	gate_close(RIG, 100);
	OK(gmm_copy(STREAM, &b, &stale));
	version = query(RIG, b.id).version;
	OK(gmm_checkpoint_load_into(GMM, CHECKPOINT, LIST(NAMES("b", "a"), b, a), NULL));
	EXPECT_TRUE(holds_pattern(RIG, &a, 1) && holds_pattern(RIG, &b, 2));
	EXPECT_EQ(addr, address(RIG, b.id));
	EXPECT_LT(version, query(RIG, b.id).version);
}

TEST_F(load, into_tensors_slices_and_converts)
{
	const struct gmm_part part = { "t", 1, 1, 150, ROWS };
	struct gmm_tensor half;

	use_file(self, write_counting());
	OK(gmm_tensor_alloc(GMM, GMM_F64, 3, (int64_t[]){ PLANES, ROWS - 150, COLUMNS },
			    GMM_OPTS(gmm_alloc_opts, .place = PLACE), &half));
	FAILS(EINVAL, "F64",
	      gmm_checkpoint_load_into(GMM, CHECKPOINT, LIST(NULL, half), OPTS(PARTS(part))));
	OK(gmm_checkpoint_load_into(GMM, CHECKPOINT, LIST(NULL, half),
				    OPTS(.flags = GMM_LOAD_CONVERT, PARTS(part))));
	EXPECT_TRUE(is_counting(RIG, &half, &part));
}

#define INTO(names, ...) gmm_checkpoint_load_into(GMM, CHECKPOINT, LIST(names, __VA_ARGS__), opts)

TEST_F(load, into_tensors_checks_all_before_it_writes)
{
	struct gmm_tensor a = patterned(RIG, 64, PLACE, 8), b = patterned(RIG, 4 * CHUNK, PLACE, 9);
	struct gmm_tensor fixed = adopted(RIG, map(NULL, 4 * CHUNK), 4 * CHUNK, GMM_ADOPT_READONLY);
	struct gmm_tensor dead = words(RIG, 4 * CHUNK, PLACE), inside = words_at(b.id, 64, 64);
	const struct gmm_load_opts *opts = NULL;
	uint64_t version = query(RIG, a.id).version;

	save_two(self);
	OK(gmm_free(GMM, dead.id));
	FAILS(ENOENT, "\"c\"", INTO(NAMES("a", "c"), a, b));
	FAILS(EINVAL, "tensor \"b\": it is U32", INTO(NAMES("a", "b"), a, inside));
	FAILS(EROFS, "tensor \"b\"", INTO(NAMES("a", "b"), a, fixed));
	FAILS(ESTALE, "tensor \"b\"", INTO(NAMES("a", "b"), a, dead));
	FAILS(EINVAL, "share memory", INTO(NAMES("a", "b"), inside, b));
	flip_bit(self, 1);
	FAILS(EBADMSG, "tensor \"b\"", INTO(NAMES("a", "b"), a, b));
	EXPECT_EQ(NULL, strstr(gmm_last_error(), "overwritten"));
	EXPECT_TRUE(holds_pattern(RIG, &a, 8) && holds_pattern(RIG, &b, 9));
	EXPECT_EQ(version, query(RIG, a.id).version);

	opts = OPTS(.flags = GMM_LOAD_ONE_PASS);
	FAILS(EBADMSG, "partly overwritten", INTO(NAMES("a", "b"), a, b));
	EXPECT_LT(version, query(RIG, a.id).version);
}

TEST_F(load, ties_and_views_come_back_in_one_storage)
{
	struct gmm_tensor base = shaped(RIG, GMM_F32, 4, 6, GMM_HOST), turned = base;
	struct gmm_tensor x = shaped(RIG, GMM_F32, 4, 6, PLACE),
			  y = shaped(RIG, GMM_F32, 4, 6, PLACE);
	const struct gmm_load_opts *opts = NULL;
	float *values = address(RIG, base.id), got[24];
	size_t index;

	for (int i = 0; i < 24; i++)
		values[i] = (float)i;
	turned.offset = 4;
	memcpy(turned.shape, (int64_t[]){ 5, 4 }, 2 * sizeof(int64_t));
	memcpy(turned.strides, (int64_t[]){ 1, 6 }, 2 * sizeof(int64_t));
	save(self, LIST(NAMES("base", "tie", "turned"), base, base, turned), GMM_SAVE_KEEP_VIEWS);

	OK(gmm_checkpoint_find(CHECKPOINT, "turned", &index));
	OK(gmm_checkpoint_read(CHECKPOINT, index, 12, got, 8, 0));
	EXPECT_TRUE(got[0] == 19 && got[1] == 2);

	OK(load(self, OPTS(.dtype = GMM_F64, PARTS({ "turned" }, { "tie" }, { "base" }))));
	EXPECT_TRUE(LOADED[0].id == LOADED[2].id && LOADED[1].id == LOADED[2].id);
	EXPECT_TRUE(LOADED[0].offset == 8 && LOADED[0].strides[1] == 6);

	OK(INTO(NAMES("base", "tie"), x, y));
	download(RIG, &y, got);
	EXPECT_TRUE(got[1] == 1 && got[23] == 23);
	turned.id = x.id;
	OK(INTO(NAMES("turned", "base", "tie"), turned, x, x));
	FAILS(EOPNOTSUPP, "view of \"base\"", INTO(NAMES("turned", "base"), turned, y));
}

TEST_HARNESS_MAIN
