// SPDX-License-Identifier: GPL-2.0
/* Ids, owned and adopted storage, and contexts. */
#include <pthread.h>

#include "fixture.h"

RIG_FIXTURE(storage, NULL)

TEST_F(storage, a_reused_address_gets_a_new_id)
{
	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		gmm_id old = words(RIG, 4096, place).id, fresh;
		void *addr = address(RIG, old);

		OK(gmm_check(GMM, old));
		OK(gmm_free(GMM, old));
		fresh = words(RIG, 4096, place).id;
		ASSERT_EQ(addr, address(RIG, fresh));
		EXPECT_NE(old, fresh);
		FAILS(ESTALE, "was freed", gmm_check(GMM, old));
		FAILS(ESTALE, "was freed", gmm_address(GMM, old, &addr));
		FAILS(ESTALE, "was freed", gmm_touch(GMM, old));
		FAILS(ESTALE, "was freed", gmm_free(GMM, old));
		OK(gmm_check(GMM, fresh));
	}
}

TEST_F(storage, errors_quote_label_and_origin_as_text)
{
	gmm_id id;

	OK(gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .label = "kv\033[2J%n", .origin = "a.c:7"),
		     &id));
	OK(gmm_free(GMM, id));
	FAILS(ESTALE, "\"kv\\x1b[2J%n\" (from a.c:7) was freed", gmm_check(GMM, id));
}

TEST_F(storage, invented_ids_are_stale)
{
	gmm_id live = words(RIG, 4, GMM_HOST).id;

	FAILS(ESTALE, "not a valid id", gmm_check(GMM, 0));
	FAILS(ESTALE, "not a valid id", gmm_free(GMM, 0));
	for (int bit = 0; bit < 64; bit++) {
		EXPECT_EQ(-ESTALE, gmm_check(GMM, live ^ 1ULL << bit));
		EXPECT_EQ(-ESTALE, gmm_free(GMM, live ^ 1ULL << bit));
	}
	EXPECT_EQ(-ESTALE, gmm_check(GMM, UINT64_MAX));
	EXPECT_EQ(-ESTALE, gmm_free(GMM, UINT64_MAX));
	OK(gmm_check(GMM, live));
}

TEST_F(storage, ids_do_not_cross_or_outlive_contexts)
{
	struct gmm *other;
	gmm_id theirs, ours;

	OK(gmm_open(NULL, &other));
	OK(gmm_alloc(other, 1, NULL, &theirs));
	FAILS(EXDEV, "another context", gmm_check(GMM, theirs));
	FAILS(EXDEV, "another context", gmm_free(GMM, theirs));
	OK(gmm_check(other, theirs));
	gmm_close(other);

	OK(gmm_alloc(GMM, 1, NULL, &ours));
	EXPECT_NE(theirs, ours);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, theirs));
}

TEST_F(storage, sizes_from_zero_to_too_large)
{
	gmm_id a, b;

	OK(gmm_alloc(GMM, 0, NULL, &a));
	OK(gmm_alloc(GMM, 1, NULL, &b));
	EXPECT_EQ(0, query(RIG, a).bytes);
	EXPECT_EQ(0, (uintptr_t)address(RIG, b) % 256);
	EXPECT_NE(address(RIG, a), address(RIG, b));
	FAILS(ENOMEM, "18446744073709551615 bytes", gmm_alloc(GMM, SIZE_MAX, NULL, &a));
	FAILS(ENOMEM, "of device memory",
	      gmm_alloc(GMM, 1ULL << 60, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE), &a));
	OK(gmm_alloc(GMM, 8 * MIB, NULL, &a));
}

TEST_F(storage, options_may_be_older_or_newer)
{
	struct {
		struct gmm_alloc_opts known;
		uint64_t future;
	} newer = { { sizeof(newer) } };
	struct gmm_alloc_opts older = { sizeof(size_t), .place = 99 };
	struct gmm_storage_info info = { offsetof(struct gmm_storage_info, version),
					 .version = 77 };
	gmm_id id;

	OK(gmm_alloc(GMM, 5, &older, &id));
	OK(gmm_alloc(GMM, 5, &newer.known, &id));
	OK(gmm_storage_query(GMM, id, &info));
	EXPECT_EQ(5, info.bytes);
	EXPECT_EQ(77, info.version);

	newer.future = 1;
	FAILS(E2BIG, "newer libgmm", gmm_alloc(GMM, 1, &newer.known, &id));
	FAILS(EINVAL, "size field is 0", gmm_alloc(GMM, 1, &(struct gmm_alloc_opts){}, &id));
	FAILS(EINVAL, "invalid place",
	      gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .place = 2), &id));
	FAILS(EINVAL, "flags", gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .flags = 1), &id));
	FAILS(EINVAL, "NULL", gmm_alloc(GMM, 1, NULL, NULL));
	FAILS(EINVAL, "NULL", gmm_check(NULL, id));
}

TEST_F(storage, unknown_devices_are_refused)
{
	static const char *const names[] = { "gpu", "cuda:", "cuda:-1", "cuda:1x",
					     "cuda:4294967296" };
	struct gmm *gmm;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		FAILS(EINVAL, "unknown device",
		      gmm_open(GMM_OPTS(gmm_opts, .device = names[i]), &gmm));
	FAILS(ENODEV, "cannot use cuda:999",
	      gmm_open(GMM_OPTS(gmm_opts, .device = "cuda:999"), &gmm));
}

TEST_F(storage, the_guarantee_follows_the_module)
{
	bool loaded = !access("/dev/gmm", R_OK);
	void *buffer = map(NULL, 4096);
	struct rig rig;
	struct gmm *gmm = NULL;

	EXPECT_EQ(GMM_OWNED, query(RIG, words(RIG, 4, GMM_HOST).id).guarantee);
	EXPECT_EQ(loaded ? GMM_PINNED : GMM_TRUSTED,
		  query(RIG, adopted(RIG, buffer, 4, 0).id).guarantee);
	EXPECT_EQ(loaded ? 0 : -ENODEV,
		  gmm_open(GMM_OPTS(gmm_opts, .flags = GMM_OPEN_REQUIRE_MODULE), &gmm));
	gmm_close(gmm);

	rig_open(&rig, GMM_OPTS(gmm_opts, .flags = GMM_OPEN_NO_MODULE));
	EXPECT_EQ(GMM_TRUSTED, query(&rig, adopted(&rig, buffer, 4, 0).id).guarantee);
	rig_close(&rig);
}

TEST_F(storage, each_adoption_gets_a_new_id)
{
	void *buffer = map(NULL, MIB);
	gmm_id a = adopted(RIG, buffer, MIB, 0).id, b = adopted(RIG, buffer, MIB, 0).id, c;

	EXPECT_NE(a, b);
	OK(gmm_free(GMM, a));
	OK(gmm_check(GMM, b));
	OK(gmm_free(GMM, b));
	c = adopted(RIG, buffer, MIB, 0).id;
	EXPECT_TRUE(c != a && c != b);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, a));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, b));
	EXPECT_EQ(buffer, address(RIG, c));
}

TEST_F(storage, only_mapped_memory_is_adopted)
{
	size_t page = getpagesize();
	char *buffer = map(NULL, 3 * page);
	gmm_id id;

	munmap(buffer + page, page);
	FAILS(EFAULT, "not mapped", gmm_adopt(GMM, buffer, 3 * page, NULL, &id));
	FAILS(EFAULT, "not mapped", gmm_adopt(GMM, NULL, 1, NULL, &id));
	FAILS(EFAULT, "wrap", gmm_adopt(GMM, buffer, SIZE_MAX, NULL, &id));
	FAILS(EINVAL, "0 bytes", gmm_adopt(GMM, buffer, 0, NULL, &id));
	OK(gmm_adopt(GMM, buffer + 1, page - 1, NULL, &id));
}

TEST_F(storage, overlapping_adoptions_share_version_changes)
{
	char *buffer = map(NULL, 4096);
	gmm_id ids[] = { adopted(RIG, buffer, 64, 0).id, adopted(RIG, buffer, 64, 0).id,
			 adopted(RIG, buffer + 60, 64, GMM_ADOPT_READONLY).id,
			 adopted(RIG, buffer + 64, 64, 0).id };
	uint64_t before[4];

	for (int i = 0; i < 4; i++)
		before[i] = query(RIG, ids[i]).version;
	OK(gmm_touch(GMM, ids[0]));
	for (int i = 0; i < 3; i++)
		EXPECT_LT(before[i], query(RIG, ids[i]).version);
	EXPECT_EQ(before[3], query(RIG, ids[3]).version);
	FAILS(EROFS, "read-only", gmm_touch(GMM, ids[2]));
}

TEST_F(storage, an_adoption_inside_owned_storage_dies_with_it)
{
	gmm_id owner = words(RIG, 1000, GMM_HOST).id, id;
	char *addr = address(RIG, owner);
	gmm_id inner = adopted(RIG, addr + 16, 64, 0).id;
	uint64_t version = query(RIG, owner).version;

	OK(gmm_touch(GMM, inner));
	EXPECT_LT(version, query(RIG, owner).version);
	EXPECT_EQ(query(RIG, owner).version, query(RIG, inner).version);
	FAILS(EINVAL, "past the end", gmm_adopt(GMM, addr + 16, 1000, NULL, &id));

	OK(gmm_free(GMM, owner));
	FAILS(ESTALE, "contains it was freed", gmm_check(GMM, inner));
	FAILS(EINVAL, "no live storage", gmm_adopt(GMM, addr, 4, NULL, &id));
	EXPECT_EQ(addr, address(RIG, words(RIG, 1000, GMM_HOST).id));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, inner));
	OK(gmm_free(GMM, inner));
	EXPECT_EQ(-ESTALE, gmm_free(GMM, inner));
}

TEST_F(storage, lookup_finds_only_live_storage)
{
	char *buffer = map(NULL, 4096);
	gmm_id ids[] = { words(RIG, 100, GMM_HOST).id, words(RIG, 100, GMM_DEVICE).id,
			 adopted(RIG, buffer, 100, 0).id };
	uint64_t offset;
	gmm_id found;

	for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
		char *addr = address(RIG, ids[i]);

		OK(gmm_lookup(GMM, addr + 99, &found, &offset));
		EXPECT_EQ(ids[i], found);
		EXPECT_EQ(99, offset);
		FAILS(ENOENT, "no live storage", gmm_lookup(GMM, addr + 100, &found, &offset));
		OK(gmm_free(GMM, ids[i]));
		EXPECT_EQ(-ENOENT, gmm_lookup(GMM, addr, &found, &offset));
	}
}

static int use_after_fork(struct rig *rig, struct gmm_tensor tensor, const void *addr)
{
	struct gmm *gmm;
	gmm_id id;

	if (gmm_check(rig->gmm, tensor.id) != -ECHILD || gmm_free(rig->gmm, tensor.id) != -ECHILD ||
	    gmm_alloc(rig->gmm, 1, NULL, &id) != -ECHILD || gmm_stream_sync(rig->stream) != -ECHILD)
		return 1;
	gmm_close(rig->gmm);
	if (!pattern_is(addr, 4096, 7))
		return 2;
	if (gmm_open(GMM_OPTS(gmm_opts, .device = "host"), &gmm) || gmm_alloc(gmm, 1, NULL, &id))
		return 3;
	return id == tensor.id || gmm_check(gmm, id) || gmm_check(gmm, tensor.id) != -ESTALE ? 4 :
											       0;
}

TEST_F(storage, a_forked_child_is_refused_but_can_read_and_start_over)
{
	struct gmm_tensor tensor = patterned(RIG, 4096, GMM_HOST, 7);
	void *addr = address(RIG, tensor.id);
	pid_t child = fork();
	int status;

	if (!child)
		_exit(use_after_fork(RIG, tensor, addr));
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
	EXPECT_TRUE(holds_pattern(RIG, &tensor, 7));
}

/* Each owner marks its bytes, so two that overlap corrupt each other. */
static void *churn(void *arg)
{
	struct {
		gmm_id id;
		size_t size;
	} live[32] = {};
	unsigned int seed = gettid();
	struct rig *rig = arg;

	for (int round = 0; round < 4000; round++) {
		typeof(live[0]) *slot = &live[rand_r(&seed) % ARRAY_SIZE(live)];

		if (slot->id) {
			if (!pattern_is(address(rig, slot->id), slot->size,
					slot->id + (slot->id >> 24)))
				return "two storages overlap";
			must(gmm_free(rig->gmm, slot->id));
			if (gmm_check(rig->gmm, slot->id) != -ESTALE)
				return "a freed id passes";
		}
		slot->size = rand_r(&seed) % (4 << rand_r(&seed) % 15);
		must(gmm_alloc(rig->gmm, slot->size, NULL, &slot->id));
		pattern_set(address(rig, slot->id), slot->size, slot->id + (slot->id >> 24));
	}
	return NULL;
}

TEST_F(storage, threads_never_share_a_block)
{
	pthread_t threads[4];
	void *problem;

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, churn, RIG));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		pthread_join(threads[i], &problem);
		EXPECT_EQ(NULL, problem) TH_LOG("%s", (char *)problem);
	}
}

TEST_HARNESS_MAIN
