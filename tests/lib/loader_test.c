// SPDX-License-Identifier: GPL-2.0
/* Streaming loads. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "fixture.h"

#define COUNT 12
#define BYTES (MIB / 2)
#define BUDGET(bytes) GMM_OPTS(gmm_loader_opts, .budget = (bytes))

FIXTURE(loader)
{
	struct rig rig;
	struct gmm_checkpoint *file;
	struct gmm_loader *loader;
};

FIXTURE_VARIANT(loader)
{
	enum gmm_place place;
	uint32_t flags;
	unsigned int threads;
};

FIXTURE_VARIANT_ADD(loader, host){ GMM_HOST };
FIXTURE_VARIANT_ADD(loader, device){ GMM_DEVICE };
FIXTURE_VARIANT_ADD(loader, mapped){ GMM_HOST, GMM_LOAD_MAP };
FIXTURE_VARIANT_ADD(loader, on_demand){ GMM_HOST, .threads = 2 };

#define ON_DEMAND (variant->threads && !RIG->gpu)

#define OPTS(...) \
	GMM_OPTS(gmm_load_opts, .place = variant->place, .flags = variant->flags, ##__VA_ARGS__)
#define OPEN(load, opts) gmm_loader_open(GMM, self->file, load, opts, &self->loader)

/* Three shards. Each tensor's pattern is its letter, from "a" on, and "z" is tied to "b". */
FIXTURE_SETUP(loader)
{
	static const char *const names[] = { "a", "b", "c", "d", "e", "f", "g",
					     "h", "i", "j", "k", "l", "z" };
	struct gmm_tensor tensors[COUNT + 1];

	rig_open(RIG, GMM_OPTS(gmm_opts, .threads = variant->threads ?: 4));
	for (int i = 0; i < COUNT; i++)
		tensors[i] = patterned(RIG, BYTES, GMM_HOST, 'a' + i);
	tensors[COUNT] = tensors[1];
	must(gmm_save(GMM, scratch(""), &(struct gmm_list){ COUNT + 1, tensors, names },
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC | GMM_SAVE_TIES_ONCE,
			       .shard_size = 4 * BYTES)));
	for (int i = 0; i < COUNT; i++)
		must(gmm_free(GMM, tensors[i].id));
	must(gmm_checkpoint_open(scratch(""), &self->file));
}

FIXTURE_TEARDOWN(loader)
{
	gmm_loader_close(self->loader);
	rig_close(RIG);
	gmm_checkpoint_close(self->file);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

static struct gmm_list *next(struct gmm_loader *loader)
{
	struct gmm_list *list;

	must(gmm_loader_next(loader, -1, &list));
	return list;
}

static uint32_t pattern_of(const char *name)
{
	return *name == 'z' ? 'b' : *name;
}

TEST_F(loader, returns_every_tensor_once_and_never_reuses_one_that_is_kept)
{
	struct gmm_list *lists[COUNT + 1];
	char order[64] = "";
	size_t count = 0;

	OK(OPEN(OPTS(), BUDGET(4 * BYTES)));
	while ((lists[count] = next(self->loader)))
		count++;
	if (!count)
		abort();
	EXPECT_EQ(NULL, next(self->loader));
	gmm_loader_close(self->loader);
	self->loader = NULL;

	for (size_t i = 0; i < count; i++) {
		for (size_t j = 0; j < lists[i]->count; j++) {
			strncat(order, lists[i]->names[j], 2);
			EXPECT_TRUE(holds_pattern(RIG, &lists[i]->tensors[j],
						  pattern_of(lists[i]->names[j])));
		}
		strncat(order, " ", 2);
	}
	EXPECT_STREQ("abz cd ef gh ij kl ", order);
	EXPECT_EQ(lists[0]->tensors[1].id, lists[0]->tensors[2].id);
	EXPECT_EQ(variant->place, query(RIG, lists[0]->tensors->id).place);
	EXPECT_EQ(variant->flags ? GMM_MAPPED : GMM_OWNED,
		  query(RIG, lists[0]->tensors->id).guarantee);
}

/* Waits until the loader has allocated @bytes, and gives it time to overshoot. */
static uint64_t settled_bytes(struct rig *rig, enum gmm_place place, uint64_t bytes)
{
	while (pool_info(rig, place).used < bytes)
		usleep(1000);
	usleep(50000);
	return pool_info(rig, place).used;
}

TEST_F(loader, reads_ahead_up_to_its_budget)
{
	const struct gmm_load_opts *copy = GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE);

	OK(OPEN(copy, BUDGET(5 * BYTES)));
	if (ON_DEMAND) {
		EXPECT_EQ(0, settled_bytes(RIG, GMM_DEVICE, 0));
		next(self->loader);
		EXPECT_EQ(2 * BYTES, settled_bytes(RIG, GMM_DEVICE, 0));
		return;
	}
	EXPECT_EQ(4 * BYTES, settled_bytes(RIG, GMM_DEVICE, 4 * BYTES));
	next(self->loader);
	EXPECT_EQ(6 * BYTES, settled_bytes(RIG, GMM_DEVICE, 6 * BYTES));
	gmm_loader_close(self->loader);
	EXPECT_EQ(2 * BYTES, pool_info(RIG, GMM_DEVICE).used);

	OK(OPEN(copy, BUDGET(BYTES - 1)));
	EXPECT_EQ(2 * BYTES, settled_bytes(RIG, GMM_DEVICE, 0));
	EXPECT_EQ(1, next(self->loader)->count);
	EXPECT_EQ(3 * BYTES, settled_bytes(RIG, GMM_DEVICE, 0));
}

TEST_F(loader, copies_its_parts_and_casts_each_to_its_dtype)
{
	char name[] = "k";
	struct gmm_part parts[] = { { name, true, 0, 3, 5 }, { "a", true, 0, 0, 2 } };
	uint32_t dtypes[] = { GMM_F64, 0 }, words[2];
	struct gmm_list *list;
	double values[2];

	OK(OPEN(OPTS(.parts = parts, .nr_parts = 2, .dtypes = dtypes), BUDGET(1)));
	*name = 'x';
	memset(parts, 0, sizeof(parts));
	memset(dtypes, 0xff, sizeof(dtypes));

	list = next(self->loader);
	EXPECT_STREQ("k", list->names[0]);
	download(RIG, list->tensors, values);
	EXPECT_TRUE(values[0] == pattern_word('k', 3) && values[1] == pattern_word('k', 4));
	download(RIG, next(self->loader)->tensors, words);
	EXPECT_TRUE(pattern_is(words, sizeof(words), 'a'));
	EXPECT_EQ(NULL, next(self->loader));
}

TEST_F(loader, damage_ends_it_after_the_tensors_before)
{
	int fd = open(scratch("model-00002-of-00003.safetensors"), O_WRONLY);
	struct gmm_list *list;

	ASSERT_EQ(4, pwrite(fd, "oops", 4, lseek(fd, -4, SEEK_END)));
	close(fd);
	gmm_checkpoint_close(self->file);
	OK(gmm_checkpoint_open(scratch(""), &self->file));

	OK(OPEN(OPTS(), BUDGET(4 * BYTES)));
	for (int i = 0; i < 3; i++)
		gmm_list_release(next(self->loader));
	for (int i = 0; i < 2; i++)
		FAILS(EBADMSG, "tensor \"h\"", gmm_loader_next(self->loader, -1, &list));
}

static _Atomic bool stalled;

/* Replaces libc's, which a load calls before it reads. */
int fstat(int fd, struct stat *st)
{
	while (stalled)
		usleep(1000);
	return fstatat(fd, "", st, AT_EMPTY_PATH);
}

TEST_F(loader, a_wait_can_time_out_and_be_repeated)
{
	struct gmm_list *list;

	if (ON_DEMAND)
		SKIP(return, "a load on demand does not wait");
	OK(OPEN(OPTS(), BUDGET(1)));
	stalled = true;
	FAILS(EAGAIN, "not ready", gmm_loader_next(self->loader, 0, &list));
	FAILS(EAGAIN, "not ready", gmm_loader_next(self->loader, 20, &list));
	stalled = false;
	EXPECT_TRUE(holds_pattern(RIG, next(self->loader)->tensors, 'a'));
}

static int unused_progress(void *arg, uint64_t done, uint64_t total)
{
	return 0;
}

TEST_F(loader, bad_arguments_are_refused_when_it_is_opened)
{
	const struct gmm_part parts[] = { { "a" }, { "nothing" } };

	FAILS(ENOENT, "\"nothing\"", OPEN(OPTS(.parts = parts, .nr_parts = 2), NULL));
	FAILS(EOPNOTSUPP, "tensor \"a\"",
	      OPEN(OPTS(.parts = parts, .nr_parts = 1, .dtypes = &(uint32_t){ GMM_I8 }), NULL));
	FAILS(EINVAL, "progress", OPEN(OPTS(.progress = unused_progress), NULL));
	FAILS(EINVAL, "NULL", gmm_loader_open(GMM, NULL, NULL, NULL, &self->loader));
	FAILS(EINVAL, "NULL", gmm_loader_next(NULL, 0, &(struct gmm_list *){ NULL }));
	OK(OPEN(OPTS(.parts = parts), NULL));
	EXPECT_EQ(NULL, next(self->loader));
}

TEST_F(loader, closing_the_context_stops_it)
{
	OK(OPEN(OPTS(), BUDGET(8 * BYTES)));
	next(self->loader);
	self->loader = NULL;
}

TEST_HARNESS_MAIN
