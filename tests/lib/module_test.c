// SPDX-License-Identifier: GPL-2.0
/* What gmm.ko adds to adopted storage, on either backend. */
#include <fcntl.h>

#include "../kmod/stress.h"
#include "../kmod/util.h"
#include "fixture.h"

NEEDS_MODULE
RIG_FIXTURE(module, GMM_OPTS(gmm_opts, .flags = GMM_OPEN_REQUIRE_MODULE))

#define SIZE (MIB / 4)

static char *filled(void *at, uint32_t pattern)
{
	char *buffer = map(at, SIZE);

	pattern_set(buffer, SIZE, pattern);
	return buffer;
}

/* A file mapped privately is watched whatever the limits are. */
static char *map_file(int prot)
{
	static char zeroes[SIZE];
	char *addr;
	int fd;

	write_file(scratch("file"), zeroes, SIZE);
	fd = open(scratch("file"), O_RDONLY);
	addr = mmap(NULL, SIZE, prot, MAP_PRIVATE, fd, 0);
	MUST(addr != MAP_FAILED && !close(fd));
	return addr;
}

TEST_F(module, a_remap_kills_the_id_and_says_how)
{
	char *buffer = filled(NULL, 1);
	gmm_id old = adopted(RIG, buffer, SIZE, 0).id, fresh, found;
	uint64_t offset;

	filled(buffer, 2);
	EXPECT_EQ(-ENOENT, gmm_lookup(GMM, buffer, &found, &offset));
	fresh = adopted(RIG, buffer, SIZE, 0).id;
	FAILS(ESTALE, "unmapped", gmm_check(GMM, old));
	OK(gmm_lookup(GMM, buffer, &found, &offset));
	EXPECT_EQ(fresh, found);
	OK(gmm_free(GMM, old));
	EXPECT_EQ(-ESTALE, gmm_free(GMM, old));

	ASSERT_EQ(0, madvise(buffer, PAGE, MADV_DONTNEED));
	FAILS(ESTALE, "discarded or replaced", gmm_touch(GMM, fresh));
}

/* Another mapping in its place must come to no harm, even when the pool lets go. */
TEST_F(module, host_storage_that_the_application_unmaps_dies)
{
	struct gmm_tensor lost = patterned(RIG, SIZE, GMM_HOST, 1), fresh;
	struct gmm_tensor beside = words(RIG, SIZE, GMM_HOST);
	char *addr = address(RIG, lost.id);
	gmm_id inside = adopted(RIG, addr, PAGE, 0).id;

	filled(addr, 2);
	FAILS(ESTALE, "unmapped", gmm_check(GMM, lost.id));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, inside));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, beside.id));
	OK(gmm_free(GMM, inside));
	OK(gmm_free(GMM, lost.id));
	OK(gmm_free(GMM, beside.id));

	fresh = patterned(RIG, SIZE, GMM_HOST, 3);
	EXPECT_TRUE(holds_pattern(RIG, &fresh, 3));
	fresh = adopted(RIG, addr, SIZE, 0);
	OK(gmm_pool_trim(GMM, GMM_HOST, 0));
	EXPECT_TRUE(holds_pattern(RIG, &fresh, 2));
}

static bool reaches_the_device(struct rig *rig, const struct gmm_tensor *host)
{
	struct gmm_tensor device = words(rig, SIZE, GMM_DEVICE);

	pattern_set(address(rig, host->id), SIZE, 2);
	must(gmm_copy(rig->stream, &device, host));
	return holds_pattern(rig, &device, 2);
}

TEST_F(module, free_host_memory_whose_pages_were_discarded_is_not_handed_out)
{
	struct gmm_tensor host = patterned(RIG, SIZE, GMM_HOST, 1);
	char *addr = address(RIG, host.id);

	OK(gmm_free(GMM, host.id));
	ASSERT_EQ(0, madvise(addr, SIZE, MADV_DONTNEED));
	host = words(RIG, SIZE, GMM_HOST);
	EXPECT_TRUE(reaches_the_device(RIG, &host));
}

TEST_F(module, a_host_pool_that_is_only_watched_keeps_its_ids_and_stays_right)
{
	struct gmm_tensor host;

	limit_pins(0);
	host = patterned(RIG, SIZE, GMM_HOST, 1);
	ASSERT_EQ(0, madvise(address(RIG, host.id), SIZE, MADV_DONTNEED));
	OK(gmm_check(GMM, host.id));
	EXPECT_EQ(0, pool_info(RIG, GMM_HOST).pinned);
	EXPECT_TRUE(reaches_the_device(RIG, &host));
}

/* The parent is asked first, and only has its registration renewed. */
TEST_F(module, adoptions_inside_a_watched_pool_follow_it_in_every_context)
{
	struct gmm_tensor host, seen, device;
	struct gmm_graph *graph;
	struct rig peer;
	gmm_id inside;
	char *addr;

	limit_pins(0);
	rig_open(&peer, GMM_OPTS(gmm_opts, .flags = GMM_OPEN_NO_MODULE));
	host = patterned(RIG, SIZE, GMM_HOST, 1);
	addr = address(RIG, host.id);
	inside = adopted(RIG, addr, SIZE, 0).id;
	seen = adopted(&peer, addr, SIZE, 0);
	device = words(&peer, SIZE, GMM_DEVICE);
	OK(gmm_capture_begin(peer.stream));
	OK(gmm_copy(peer.stream, &device, &seen));
	OK(gmm_capture_end(peer.stream, LIST(NAMES("in", "out"), seen, device), NULL, &graph));

	ASSERT_EQ(0, madvise(addr, SIZE, MADV_DONTNEED));
	pattern_set(addr, SIZE, 2);
	OK(gmm_check(GMM, host.id));
	OK(gmm_check(GMM, inside));
	OK(gmm_graph_launch(graph, peer.stream));
	EXPECT_TRUE(holds_pattern(&peer, &device, 2));

	filled(addr, 3);
	FAILS(ESTALE, "unmapped", gmm_graph_launch(graph, peer.stream));
	rig_close(&peer);
}

/* Small whole numbers, which F64 holds exactly. */
static uint32_t *counting(void *at, uint32_t first)
{
	uint32_t *buffer = map(at, SIZE);

	for (uint32_t i = 0; i < SIZE / 4; i++)
		buffer[i] = first + i;
	return buffer;
}

static double cached_last(struct rig *rig, struct gmm_tensor x)
{
	const size_t index = SIZE / 4 - 1;
	struct gmm_list *cast;
	double last;

	must(gmm_cast_cached(rig->stream, LIST(NULL, x), GMM_F64, NULL, &cast));
	must(gmm_stream_sync(rig->stream));
	last = ((double *)address(rig, cast->tensors[0].id))[index];
	gmm_list_release(cast);
	return last - (double)index;
}

TEST_F(module, a_cached_cast_is_fresh_after_a_remap)
{
	uint32_t *buffer = counting(NULL, 1);
	struct gmm_tensor old = adopted(RIG, buffer, SIZE, 0);
	struct gmm_list *cast;

	EXPECT_TRUE(cached_last(RIG, old) == 1);
	counting(buffer, 2);
	FAILS(ESTALE, "unmapped", gmm_cast_cached(STREAM, LIST(NULL, old), GMM_F64, NULL, &cast));
	EXPECT_TRUE(cached_last(RIG, adopted(RIG, buffer, SIZE, 0)) == 2);
}

TEST_F(module, a_cached_cast_of_watched_memory_is_fresh_after_a_discard)
{
	uint32_t *buffer = counting(NULL, 1);
	struct gmm_tensor x;

	limit_pins(0);
	x = adopted(RIG, buffer, SIZE, 0);
	EXPECT_TRUE(cached_last(RIG, x) == 1);
	ASSERT_EQ(0, madvise(buffer, SIZE, MADV_DONTNEED));
	EXPECT_TRUE(cached_last(RIG, x) < 0);
}

TEST_F(module, a_source_that_is_unmapped_spoils_no_other_cached_cast)
{
	uint32_t *lost = counting(address_aside(SIZE), 1);
	struct gmm_tensor kept = adopted(RIG, counting(NULL, 2), SIZE, 0);
	struct gmm_list *cast;

	gate_close(RIG, 10000);
	OK(gmm_cast_cached(STREAM, LIST(NULL, adopted(RIG, lost, SIZE, 0), kept), GMM_F64, NULL,
			   &cast));
	munmap(lost, SIZE);
	gate_open();
	EXPECT_EQ(-ESTALE, gmm_stream_sync(STREAM));
	gmm_list_release(cast);
	EXPECT_TRUE(cached_last(RIG, kept) == 2);
}

TEST_F(module, the_cache_never_revives_a_range_that_was_just_remapped)
{
	char *buffer = map(NULL, PAGE);
	gmm_id id;

	for (int round = 0; round < 500; round++) {
		OK(gmm_adopt(GMM, map(buffer, PAGE), PAGE, NULL, &id));
		OK(gmm_check(GMM, id));
		OK(gmm_free(GMM, id));
	}
}

TEST_F(module, only_the_adoptions_that_lost_a_page_die)
{
	char *buffer = filled(NULL, 1);
	struct gmm_tensor whole = adopted(RIG, buffer, SIZE, 0),
			  rest = adopted(RIG, buffer, SIZE / 2, 0);

	map(buffer + SIZE - PAGE, PAGE);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, whole.id));
	EXPECT_TRUE(holds_pattern(RIG, &rest, 1));
}

TEST_F(module, an_unmap_after_queueing_is_reported_and_not_followed)
{
	char *buffer = filled(NULL, 1);
	struct gmm_tensor src = adopted(RIG, buffer, SIZE, 0), dst = words(RIG, SIZE, GMM_HOST);

	gate_close(RIG, 10000);
	OK(gmm_copy(STREAM, &dst, &src));
	ASSERT_NE(MAP_FAILED,
		  mmap(buffer, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
	gate_open();
	FAILS(ESTALE, "changed under a queued operation", gmm_stream_sync(STREAM));
	OK(gmm_stream_sync(STREAM));
	FAILS(ESTALE, "unmapped", gmm_copy(STREAM, &dst, &src));
}

static struct gmm_graph *capture_upload(struct rig *rig, struct gmm_tensor dst,
					struct gmm_tensor src)
{
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	must(gmm_copy(rig->stream, &dst, &src));
	must(gmm_capture_end(rig->stream, LIST(NAMES("dst", "src"), dst, src), NULL, &graph));
	for (int i = 0; i < 2; i++) {
		must(gmm_graph_launch(graph, rig->stream));
		must(gmm_stream_sync(rig->stream));
	}
	return graph;
}

TEST_F(module, a_graph_is_refused_after_a_remap_but_not_after_a_false_alarm)
{
	char *buffer = map_shared(NULL, SIZE, make_memfd(SIZE));
	struct gmm_tensor src = adopted(RIG, buffer, SIZE, 0), dst = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_graph *graph = capture_upload(RIG, dst, src);
	uint64_t version = query(RIG, src.id).version;

	pattern_set(buffer, SIZE, 1);
	ASSERT_EQ(0, madvise(buffer, SIZE, MADV_DONTNEED));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
	EXPECT_LT(version, query(RIG, src.id).version);

	filled(buffer, 2);
	FAILS(ESTALE, "binding \"src\" is dead", gmm_graph_launch(graph, STREAM));
	EXPECT_MESSAGE("unmapped");
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
}

/* With so many, a launch asks the module's ring what has changed, and looks at no other. */
TEST_F(module, one_remap_among_many_bindings_is_found)
{
	const size_t page = getpagesize();
	struct gmm_tensor tensors[100];
	const char *names[100];
	struct gmm_graph *graph;
	char text[100][8];
	void *stranger;

	for (size_t i = 0; i < ARRAY_SIZE(tensors); i++) {
		snprintf(text[i], sizeof(text[i]), "w%zu", i);
		names[i] = text[i];
		tensors[i] = adopted(RIG, map(NULL, page), page, 0);
	}
	OK(gmm_capture_begin(STREAM));
	OK(gmm_capture_end(STREAM, &(struct gmm_list){ 100, tensors, names }, NULL, &graph));
	for (size_t i = 0; i < ARRAY_SIZE(tensors); i += 9) {
		void *addr = address(RIG, tensors[i].id);

		OK(gmm_graph_launch(graph, STREAM));
		stranger = map(NULL, page);
		adopted(RIG, stranger, page, 0);
		map(stranger, page);
		OK(gmm_graph_launch(graph, STREAM));
		OK(gmm_stream_sync(STREAM));

		map(addr, page);
		FAILS(ESTALE, names[i], gmm_graph_launch(graph, STREAM));
		OK(gmm_graph_bind(graph, LIST(&names[i], adopted(RIG, addr, page, 0)), NULL));
	}
}

TEST_F(module, a_graph_follows_watched_storage_to_its_new_pages)
{
	char *buffer = map_file(PROT_RW);
	struct gmm_tensor src = adopted(RIG, buffer, SIZE, 0), dst = words(RIG, SIZE, GMM_DEVICE);
	struct gmm_graph *graph = capture_upload(RIG, dst, src);

	ASSERT_EQ(GMM_WATCHED, query(RIG, src.id).guarantee);
	for (uint32_t pattern = 1; pattern < 4; pattern++) {
		ASSERT_EQ(0, madvise(buffer, SIZE, MADV_DONTNEED));
		pattern_set(buffer, SIZE, pattern);
		OK(gmm_graph_launch(graph, STREAM));
		EXPECT_TRUE(holds_pattern(RIG, &dst, pattern));
	}
}

TEST_F(module, strict_storage_dies_of_an_event_that_cannot_be_judged)
{
	char *buffer = map_file(PROT_RW);
	struct gmm_tensor strict = adopted(RIG, buffer, SIZE, GMM_ADOPT_STRICT);
	struct gmm_tensor dst = words(RIG, SIZE, GMM_DEVICE);

	OK(gmm_copy(STREAM, &dst, &strict));
	OK(gmm_stream_sync(STREAM));
	OK(gmm_check(GMM, strict.id));
	ASSERT_EQ(0, madvise(buffer, SIZE, MADV_DONTNEED));
	FAILS(ESTALE, "cannot be verified", gmm_check(GMM, strict.id));
	OK(gmm_free(GMM, strict.id));
	OK(gmm_check(GMM, adopted(RIG, buffer, SIZE, GMM_ADOPT_STRICT).id));
}

TEST_F(module, strict_storage_survives_its_own_registration)
{
	char *buffer = map_file(PROT_RW);

	OK(gmm_check(GMM, adopted(RIG, buffer, SIZE, GMM_ADOPT_STRICT | GMM_ADOPT_READONLY).id));
}

TEST_F(module, a_read_only_mapping_may_become_writable)
{
	char *buffer = map_file(PROT_READ);
	struct gmm_tensor src = adopted(RIG, buffer, SIZE, GMM_ADOPT_READONLY);
	struct gmm_tensor dst = words(RIG, SIZE, GMM_DEVICE);

	OK(gmm_copy(STREAM, &dst, &src));
	OK(gmm_stream_sync(STREAM));
	ASSERT_EQ(0, mprotect(buffer, SIZE, PROT_RW));
	pattern_set(buffer, SIZE, 1);
	OK(gmm_copy(STREAM, &dst, &src));
	EXPECT_TRUE(holds_pattern(RIG, &dst, 1));
}

/* These count pins, so they keep clear of a GPU's. */
RIG_FIXTURE(pins, GMM_OPTS(gmm_opts, .device = "host", .cache_bytes = 3 * SIZE))

static void use_once(struct rig *rig, void *buffer)
{
	must(gmm_free(rig->gmm, adopted(rig, buffer, SIZE, 0).id));
}

TEST_F(pins, stay_within_the_budget_and_go_on_a_flush)
{
	gmm_id live = adopted(RIG, filled(NULL, 0), SIZE, 0).id;

	for (long i = 1; i <= 6; i++) {
		use_once(RIG, filled(NULL, 0));
		EXPECT_EQ((1 + (i < 3 ? i : 3)) * (long)SIZE, vm_pin());
	}
	OK(gmm_flush(GMM));
	EXPECT_EQ((long)SIZE, vm_pin());
	OK(gmm_check(GMM, live));
}

TEST_F(pins, go_when_their_pages_do_without_a_look_up)
{
	char *buffer = filled(NULL, 0);

	use_once(RIG, buffer);
	ASSERT_EQ((long)SIZE, vm_pin());
	ASSERT_EQ(0, madvise(buffer, SIZE, MADV_DONTNEED));
	EXPECT_TRUE(EVENTUALLY(!vm_pin()));
}

TEST_F(pins, that_are_idle_make_way_under_the_limit)
{
	gmm_id ids[3];

	limit_pins(2 * SIZE);
	use_once(RIG, filled(NULL, 0));
	use_once(RIG, filled(NULL, 0));
	if (vm_pin() != 2 * SIZE)
		SKIP(return, "this user has other memory pinned");
	for (int i = 0; i < 3; i++) {
		ids[i] = adopted(RIG, filled(NULL, 0), SIZE, 0).id;
		EXPECT_EQ(i < 2 ? GMM_PINNED : GMM_WATCHED, query(RIG, ids[i]).guarantee);
	}
}

/* A range that raced with a change may be watched; strictness makes it die all the same. */
static struct gmm *stressed;

static void stress_open(void)
{
	must(gmm_open(GMM_OPTS(gmm_opts, .flags = GMM_OPEN_REQUIRE_MODULE), &stressed));
}

static int stress_adopt(void *addr, size_t length, uint64_t *id)
{
	return gmm_adopt(stressed, addr, length,
			 GMM_OPTS(gmm_adopt_opts, .flags = GMM_ADOPT_STRICT), id);
}

static int stress_check(uint64_t id)
{
	return gmm_check(stressed, id);
}

static void stress_free(uint64_t id)
{
	must(gmm_free(stressed, id));
}

FIXTURE(stress){};

FIXTURE_SETUP(stress)
{
}

FIXTURE_TEARDOWN(stress)
{
}

TEST_F_TIMEOUT(stress, no_check_passes_after_a_completed_change, 300)
{
	static const struct tracker library = { stress_open, stress_adopt, stress_check,
						stress_free };
	struct stress_result result = stress_run(&library, 6);

	TH_LOG("%lu passes, %lu changes caught, %lu missed, %lu kills", result.passes,
	       result.caught, result.missed, result.kills);
	EXPECT_EQ(0, result.missed);
	EXPECT_EQ(0, result.crashes);
	EXPECT_LT(0, result.passes);
	EXPECT_LT(0, result.caught);
}

TEST_HARNESS_MAIN
