// SPDX-License-Identifier: GPL-2.0
/* Sleep and wake: what is kept, what is refused meanwhile, and what is copied. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "driver.h"
#include "sleep_fixture.h"

TEST_F(sleep, the_memory_goes_and_ids_addresses_and_contents_stay)
{
	struct gmm_tensor a = IN_ARENA(5 * MIB + 4, "a", 1), b = IN_ARENA(12, "b", 2);
	const uint64_t reserved = pool_info(RIG, GMM_DEVICE).reserved,
		       mapped = info_of(ARENA).mapped;
	const uint64_t version = query(RIG, a.id).version;
	const uint64_t on_gpu = RIG->gpu && on_double() ? double_stats().device_bytes : 0;
	void *addr = address(RIG, a.id);

	OK(gmm_arena_sleep(ARENA, NULL));
	EXPECT_EQ(0, info_of(ARENA).mapped);
	EXPECT_EQ(reserved - mapped, pool_info(RIG, GMM_DEVICE).reserved);
	if (on_gpu)
		EXPECT_EQ(on_gpu - mapped, double_stats().device_bytes);
	EXPECT_FALSE(is_readable(addr));
	EXPECT_EQ(5 * MIB + 2 * getpagesize(), info_of(ARENA).backups);
	EXPECT_EQ(addr, address(RIG, a.id));
	OK(gmm_arena_sleep(ARENA, NULL));

	OK(gmm_arena_wake(ARENA) ?: gmm_arena_wake(ARENA) ?: gmm_arena_check(ARENA));
	EXPECT_EQ(1, info_of(ARENA).generation);
	EXPECT_EQ(version, query(RIG, a.id).version);
	EXPECT_TRUE(holds_pattern(RIG, &a, 1) && holds_pattern(RIG, &b, 2));
}

TEST_F(sleep, every_access_is_refused_by_name_meanwhile)
{
	struct gmm_tensor kv = IN_ARENA(MIB, "kv", 1), other = patterned(RIG, MIB, GMM_DEVICE, 2);
	struct gmm_tensor part = adopted(RIG, address(RIG, kv.id), MIB, 0);
	struct gmm_graph *graph = copying(RIG, other, kv), *of_part = copying(RIG, other, part);
	struct gmm_checkpoint *file;
	uint64_t digest;
	gmm_id id;

	OK(gmm_save(GMM, scratch("f"), LIST(NAMES("kv"), kv), NULL) ?:
		   gmm_checkpoint_open(scratch("f"), &file));
	OK(gmm_graph_launch(graph, STREAM) ?: gmm_graph_launch(of_part, STREAM));
	OK(gmm_arena_sleep(ARENA, NULL));
	FAILS(ENXIO, "\"kv\" is asleep", gmm_copy(STREAM, &other, &kv));
	FAILS(ENXIO, "\"kv\" is asleep", gmm_fill(STREAM, &kv, &(uint32_t){ 0 }));
	FAILS(ENXIO, "\"kv\" is asleep", launch_axpy(RIG, other, 1, kv));
	FAILS(ENXIO, "is asleep", gmm_copy(STREAM, &part, &other));
	FAILS(ENXIO, "binding \"in\"", gmm_graph_launch(graph, STREAM));
	FAILS(ENXIO, "binding \"in\"", gmm_graph_check(graph, NULL, NULL));
	FAILS(ENXIO, "binding \"in\"", gmm_graph_launch(of_part, STREAM));
	FAILS(ENXIO, "\"kv\"", gmm_save(GMM, scratch("g"), LIST(NAMES("kv"), kv), NULL));
	FAILS(ENXIO, "\"kv\"", gmm_checkpoint_load_into(GMM, file, LIST(NAMES("kv"), kv), NULL));
	FAILS(ENXIO, "\"kv\"", gmm_list_digest(GMM, LIST(NULL, kv), &digest));
	FAILS(ENXIO, "asleep",
	      gmm_alloc(GMM, 1, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .arena = ARENA),
			&id));
	FAILS(ENXIO, "\"kv\"", gmm_check_access(GMM, address(RIG, kv.id), 1, GMM_WRITE));
	OK(gmm_check_access(GMM, &id, 1, GMM_READ));
	FAILS(ENXIO, "asleep", gmm_arena_check(ARENA));
	FAILS(ENXIO, "asleep", gmm_arena_release_backups(ARENA));
	gmm_checkpoint_close(file);

	OK(gmm_arena_wake(ARENA));
	refill(RIG, other, 2);
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(holds_pattern(RIG, &other, 1));
	OK(gmm_graph_launch(of_part, STREAM) ?: gmm_stream_sync(STREAM));
}

TEST_F(sleep, queued_work_finishes_first)
{
	struct gmm_tensor x = IN_ARENA(MIB, "x", 1), next = patterned(RIG, MIB, GMM_DEVICE, 2);

	gate_close(RIG, 100);
	OK(gmm_copy(STREAM, &x, &next));
	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &x, 2));
}

TEST_F(sleep, another_contexts_graph_is_stopped_too)
{
	struct gmm_tensor x = IN_ARENA(MIB, "x", 1), out;
	struct gmm_graph *graph;
	struct rig other;

	rig_open(&other, NULL);
	out = words(&other, MIB, GMM_DEVICE);
	graph = copying(&other, out, adopted(&other, address(RIG, x.id), MIB, 0));
	OK(gmm_graph_launch(graph, other.stream) ?: gmm_arena_sleep(ARENA, NULL));
	EXPECT_TRUE(holds_pattern(&other, &out, 1));
	FAILS(ENXIO, "asleep", gmm_graph_launch(graph, other.stream));
	OK(gmm_arena_wake(ARENA) ?: gmm_graph_launch(graph, other.stream));
	OK(gmm_stream_sync(other.stream));
	rig_close(&other);
}

TEST_F(sleep, only_what_has_changed_is_copied_again)
{
	struct gmm_tensor w = IN_ARENA(3 * MIB, "w", 1), state = IN_ARENA(4100, "state", 2);
	struct gmm_tensor last = words_at(state.id, 4096, 4);

	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_EQ(3 * MIB + 4100, info_of(ARENA).copied);
	refill(RIG, w, 1);
	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_EQ(0, info_of(ARENA).copied);

	refill(RIG, last, 7);
	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_EQ(4100, info_of(ARENA).copied);
	EXPECT_TRUE(holds_pattern(RIG, &w, 1) && holds_pattern(RIG, &last, 7));

	OK(gmm_arena_release_backups(ARENA));
	EXPECT_EQ(0, info_of(ARENA).backups);
	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_EQ(3 * MIB + 4100, info_of(ARENA).copied);
	EXPECT_TRUE(holds_pattern(RIG, &w, 1));
}

TEST_F(sleep, backups_pinned_ahead_of_time_serve_the_sleep_and_stay)
{
	struct gmm_tensor w = IN_ARENA(3 * MIB, "w", 1);

	OK(gmm_arena_pin_backups(ARENA, NULL));
	EXPECT_EQ(3 * MIB, info_of(ARENA).backups);
	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &w, 1));
	OK(SLEEP(.rest = GMM_DISCARD) ?: gmm_arena_wake(ARENA));
	EXPECT_EQ(3 * MIB, info_of(ARENA).backups);
}

TEST_F(sleep, what_is_freed_meanwhile_gets_no_memory)
{
	struct gmm_tensor kept = IN_ARENA(MIB, "kept", 1), freed = IN_ARENA(9 * MIB, "freed", 2);
	const uint64_t mapped = info_of(ARENA).mapped;

	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_free(GMM, freed.id) ?: gmm_arena_wake(ARENA));
	EXPECT_LT(info_of(ARENA).mapped, mapped);
	EXPECT_EQ(MIB, info_of(ARENA).backups);
	freed = IN_ARENA(9 * MIB, "again", 3);
	EXPECT_TRUE(holds_pattern(RIG, &kept, 1) && holds_pattern(RIG, &freed, 3));
	/* gmm_close() must free a sleeping arena's backups. */
	OK(gmm_arena_sleep(ARENA, NULL));
}

TEST_F(sleep, a_wake_without_room_maps_nothing_and_can_be_repeated)
{
	struct gmm_tensor a = IN_ARENA(4 * MIB, "a", 1), b = IN_ARENA(4 * MIB, "b", 2), rival;

	OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_pool_reclaim(GMM, GMM_DEVICE));
	OK(gmm_pool_set_limit(GMM, GMM_DEVICE, 10 * MIB));
	rival = words(RIG, 4 * MIB, GMM_DEVICE);
	FAILS(ENOMEM, "stays asleep", gmm_arena_wake(ARENA));
	EXPECT_EQ(0, info_of(ARENA).mapped);
	EXPECT_EQ(0, info_of(ARENA).generation);
	OK(gmm_free(GMM, rival.id) ?: gmm_arena_wake(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &a, 1) && holds_pattern(RIG, &b, 2));
}

TEST_F(sleep, what_equals_the_checkpoint_needs_no_backup)
{
	struct gmm_tensor same = IN_ARENA(3 * MIB + 4, "same", 1),
			  tuned = IN_ARENA(MIB, "tuned", 2);
	const struct gmm_list *both = LIST(NAMES("same", "tuned"), same, tuned);

	OK(gmm_save(GMM, scratch("f"), both, NULL));
	refill(RIG, tuned, 3);
	OK(SLEEP(.keep = both, .checkpoint = scratch("f")));
	EXPECT_EQ(3 * MIB + 4, info_of(ARENA).in_checkpoint);
	EXPECT_EQ(MIB, info_of(ARENA).backups);
	ASSERT_EQ(0, unlink(scratch("f")));
	OK(gmm_arena_wake(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &same, 1) && holds_pattern(RIG, &tuned, 3));
}

TEST_F(sleep, a_checkpoint_that_was_overwritten_is_never_served)
{
	struct gmm_tensor w = IN_ARENA(MIB, "w", 1), other = IN_ARENA(MIB, "other", 2);
	FILE *file;

	OK(gmm_save(GMM, scratch("f"), LIST(NAMES("w"), w), NULL));
	OK(SLEEP(.keep = LIST(NAMES("w"), w), .checkpoint = scratch("f")));
	file = fopen(scratch("f"), "r+");
	ASSERT_TRUE(file && !fseek(file, -9, SEEK_END) && fputs("other", file) >= 0 &&
		    !fclose(file));
	FAILS(EBADMSG, "discard the tensors", gmm_arena_wake(ARENA));
	OK(SLEEP(.discard = LIST(NULL, w)) ?: gmm_arena_wake(ARENA));
	FAILS(ENODATA, "\"w\"", gmm_arena_check(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, &other, 2));
}

struct network {
	int live, made, error;
};

static int join_network(void *arg, struct gmm_registration *registration)
{
	struct network *network = arg;

	if (network->error)
		return network->error;
	network->live++;
	registration->cookie = (void *)(intptr_t)++network->made;
	return 0;
}

static void leave_network(void *arg, const struct gmm_registration *registration)
{
	((struct network *)arg)->live--;
}

TEST_F(sleep, a_registration_is_renewed_on_the_new_memory)
{
	struct gmm_tensor x = IN_ARENA(MIB, "x", 1);
	const struct gmm_registration *held;
	struct network network = {};

	OK(gmm_arena_register(ARENA, x.id, join_network, leave_network, &network, &held));
	OK(gmm_arena_sleep(ARENA, NULL));
	EXPECT_EQ(0, network.live);
	network.error = -ENOSPC;
	FAILS(ENOSPC, "cannot register", gmm_arena_wake(ARENA));
	EXPECT_EQ(0, info_of(ARENA).mapped);
	network.error = 0;
	OK(gmm_arena_wake(ARENA));
	EXPECT_TRUE(network.live == 1 && held->cookie == (void *)2 &&
		    held->addr == address(RIG, x.id));
	gmm_arena_deregister(ARENA, held);
	EXPECT_EQ(0, network.live);
}

TEST_F(sleep, bad_arguments_leave_it_awake)
{
	struct gmm_tensor x = IN_ARENA(MIB, "x", 1), outside = words(RIG, MIB, GMM_DEVICE);

	FAILS(EINVAL, "not in the arena", SLEEP(.discard = LIST(NULL, x, outside)));
	FAILS(EINVAL, "overrun", SLEEP(.keep = LIST(NULL, words_at(x.id, 4, MIB))));
	FAILS(EINVAL, "invalid contents", SLEEP(.rest = 3));
	FAILS(ENOENT, "missing", SLEEP(.checkpoint = scratch("missing")));
	FAILS(EINVAL, "not in the arena", gmm_arena_declare(ARENA, &x, 1));
	FAILS(EINVAL, "NULL", gmm_arena_wake(NULL));
	EXPECT_TRUE(holds_pattern(RIG, &x, 1));
}

struct launcher {
	struct gmm_graph *graph;
	struct gmm_stream *stream;
	struct gmm_tensor count, one;
	atomic_uint launched;
	atomic_bool stop;
};

static void *keep_launching(void *arg)
{
	struct launcher *l = arg;

	while (!l->stop) {
		int ret = gmm_graph_launch(l->graph, l->stream);

		must(ret == -ENXIO ? 0 : ret);
		l->launched += !ret;
		usleep(20);
	}
	return NULL;
}

TEST_F(sleep, a_launch_that_races_a_sleep_either_counts_or_is_refused)
{
	struct launcher l = { .stream = new_stream(RIG),
			      IN_ARENA(4, "count", 0),
			      IN_ARENA(4, "one", 0) };
	pthread_t thread;
	uint32_t count;

	upload(RIG, &l.count, &(uint32_t){ 0 });
	upload(RIG, &l.one, &(uint32_t){ 1 });
	OK(gmm_capture_begin(STREAM) ?: launch_axpy(RIG, l.count, 1, l.one));
	OK(gmm_capture_end(STREAM, LIST(NAMES("count", "one"), l.count, l.one), NULL, &l.graph));
	ASSERT_EQ(0, pthread_create(&thread, NULL, keep_launching, &l));
	for (int i = 0; i < 40; i++) {
		const unsigned int before = l.launched;

		OK(gmm_arena_sleep(ARENA, NULL) ?: gmm_arena_wake(ARENA));
		ASSERT_TRUE(EVENTUALLY(l.launched > before));
	}
	l.stop = true;
	pthread_join(thread, NULL);
	OK(gmm_stream_sync(l.stream));
	download(RIG, &l.count, &count);
	EXPECT_EQ((uint32_t)l.launched, count);
}

struct intruder {
	struct gmm_arena *arena;
	struct gmm *gmm;
	gmm_id id;
	pthread_t thread;
	atomic_bool started, finished, too_early;
};

static void *sleep_meanwhile(void *arg)
{
	struct intruder *intruder = arg;

	must(gmm_arena_sleep(intruder->arena, NULL));
	intruder->finished = true;
	return NULL;
}

static int start_sleep(void *arg, uint64_t done, uint64_t total)
{
	struct intruder *intruder = arg;

	if (!atomic_exchange(&intruder->started, true)) {
		MUST(!pthread_create(&intruder->thread, NULL, sleep_meanwhile, intruder));
		usleep(200000);
		intruder->too_early = intruder->finished;
	}
	return 0;
}

TEST_F(sleep, a_load_into_the_arena_finishes_first)
{
	struct intruder intruder = { ARENA };
	struct gmm_list *list;

	OK(gmm_save(GMM, scratch("f"), LIST(NAMES("w"), patterned(RIG, 8 * MIB, GMM_HOST, 1)),
		    NULL));
	OK(gmm_load(GMM, scratch("f"),
		    GMM_OPTS(gmm_load_opts, .place = GMM_DEVICE, .arena = ARENA,
			     .progress = start_sleep, .progress_arg = &intruder),
		    &list));
	pthread_join(intruder.thread, NULL);
	EXPECT_FALSE((bool)intruder.too_early);
	OK(gmm_arena_wake(ARENA));
	EXPECT_TRUE(holds_pattern(RIG, list->tensors, 1));
	gmm_list_release(list);
}

static void *free_meanwhile(void *arg)
{
	struct intruder *intruder = arg;

	while (!intruder->started)
		;
	must(gmm_free(intruder->gmm, intruder->id));
	return NULL;
}

TEST_F(sleep, a_free_may_race_a_wake)
{
	struct gmm_tensor kept = IN_ARENA(8, "kept", 1);

	for (int i = 0; i < 30; i++) {
		struct intruder intruder = { ARENA, GMM, IN_ARENA(4 * MIB, "freed", 2).id };

		OK(gmm_arena_sleep(ARENA, NULL));
		ASSERT_EQ(0, pthread_create(&intruder.thread, NULL, free_meanwhile, &intruder));
		intruder.started = true;
		OK(gmm_arena_wake(ARENA));
		pthread_join(intruder.thread, NULL);
	}
	EXPECT_TRUE(holds_pattern(RIG, &kept, 1));
}

static int sleep_and_wake(struct gmm_arena *arena, const struct gmm_sleep_opts *opts)
{
	return gmm_arena_sleep(arena, opts) ?: gmm_arena_wake(arena);
}

TEST_F_TIMEOUT(sleep, each_driver_call_fails_in_turn_and_nothing_is_lost, 600)
{
	struct gmm_tensor w = IN_ARENA(2 * MIB + 8, "w", 1), state = IN_ARENA(8, "state", 2);
	struct gmm_tensor kv = IN_ARENA(8, "kv", 3), file = IN_ARENA(8, "file", 4);
	const struct gmm_sleep_opts *opts =
		GMM_OPTS(gmm_sleep_opts, .keep = LIST(NAMES("file"), file),
			 .discard = LIST(NULL, kv), .checkpoint = strdupa(scratch("f")));
	typeof(cuda_double_fail_nth) *fail_nth;
	struct cuda_double_stats before, after;
	unsigned int n = 0, errors = 0;
	const char *call;

	if (!RIG->gpu || !on_double())
		SKIP(return, "needs the test double");
	fail_nth = driver_symbol("cuda_double_fail_nth");
	OK(gmm_save(GMM, opts->checkpoint, opts->keep, NULL) ?: sleep_and_wake(ARENA, opts));
	OK(gmm_arena_release_backups(ARENA) ?: gmm_pool_reclaim(GMM, GMM_HOST));
	before = double_stats();
	do {
		int ret;

		refill(RIG, state, ++n);
		fail_nth(n / 2 + 1, n % 2 ? CU_UNKNOWN : CU_OUT_OF_MEMORY);
		ret = sleep_and_wake(ARENA, opts);
		call = ((typeof(cuda_double_failed) *)driver_symbol("cuda_double_failed"))();
		fail_nth(0, 0);
		errors += !!ret;
		ASSERT_TRUE(!ret || (call && (ret == -EIO || ret == -ENOMEM)))
		TH_LOG("%s: %s", call, gmm_last_error());
		ASSERT_TRUE(!info_of(ARENA).asleep || !info_of(ARENA).mapped);
		OK(gmm_arena_wake(ARENA));
		ASSERT_TRUE(holds_pattern(RIG, &w, 1) && holds_pattern(RIG, &state, n) &&
			    holds_pattern(RIG, &file, 4))
		TH_LOG("after call %u, %s", n / 2 + 1, call);
		OK(gmm_arena_release_backups(ARENA) ?: gmm_pool_reclaim(GMM, GMM_HOST));
		after = double_stats();
		ASSERT_TRUE(after.device_bytes == before.device_bytes &&
			    after.handles == before.handles &&
			    after.registrations == before.registrations &&
			    after.host_allocations == before.host_allocations &&
			    after.objects <= before.objects + 4)
		TH_LOG("a leak after call %u, %s", n / 2 + 1, call);
	} while (call);
	TH_LOG("%u calls failed in turn, twice each, and %u failures stopped it", n / 2, errors);
	EXPECT_LT(100, errors);
}

TEST_HARNESS_MAIN
