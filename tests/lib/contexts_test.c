// SPDX-License-Identifier: GPL-2.0
/* Deaths, versions and queued work across the contexts of a process. */
#include <pthread.h>
#include <stdatomic.h>

#include "fixture.h"

#define SIZE (MIB / 4)

/* The rig owns the memory, and the peer adopts it. */
FIXTURE(contexts)
{
	struct rig rig, peer;
};

FIXTURE_VARIANT(contexts)
{
	const char *owner, *adopter; /* NULL for the backend under test */
	enum gmm_place place;
};

FIXTURE_VARIANT_ADD(contexts, device_storage){ NULL, NULL, GMM_DEVICE };
FIXTURE_VARIANT_ADD(contexts, host_owner){ "host", NULL, GMM_HOST };
FIXTURE_VARIANT_ADD(contexts, host_adopter){ NULL, "host", GMM_HOST };

#define PEER (&self->peer)
#define PLACE (variant->place)

FIXTURE_SETUP(contexts)
{
	rig_open(RIG, GMM_OPTS(gmm_opts, .device = variant->owner));
	rig_open(PEER, GMM_OPTS(gmm_opts, .device = variant->adopter));
}

FIXTURE_TEARDOWN(contexts)
{
	gate_open();
	rig_close(PEER);
	EXPECT_TRUE(rig_finish(RIG));
}

static struct gmm_tensor seen_by(struct rig *peer, struct rig *owner, struct gmm_tensor owned)
{
	return adopted(peer, address(owner, owned.id), 4 * gmm_tensor_count(&owned), 0);
}

static struct gmm_graph *copy_graph(struct rig *rig, struct gmm_tensor out, struct gmm_tensor in)
{
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	must(gmm_copy(rig->stream, &out, &in));
	must(gmm_capture_end(rig->stream, LIST(NAMES("in", "out"), in, out), NULL, &graph));
	return graph;
}

TEST_F(contexts, an_adoption_dies_with_another_contexts_storage)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, PLACE, 1), in = seen_by(PEER, RIG, owned);
	struct gmm_tensor out = words(PEER, SIZE, GMM_DEVICE);
	struct gmm_tensor kept = seen_by(PEER, RIG, words(RIG, SIZE, PLACE));
	struct gmm_graph *graph = copy_graph(PEER, out, in);
	char *addr = address(RIG, owned.id);
	uint64_t offset;
	gmm_id found;

	EXPECT_EQ(GMM_OWNED, query(PEER, in.id).guarantee);
	EXPECT_EQ(PLACE, query(PEER, in.id).place);
	OK(gmm_lookup(PEER->gmm, addr + 8, &found, &offset));
	EXPECT_EQ(in.id, found);
	OK(gmm_graph_launch(graph, PEER->stream));
	EXPECT_TRUE(holds_pattern(PEER, &out, 1));

	OK(gmm_free(GMM, owned.id));
	/* Neither the adoption nor the graph has kept the memory. */
	EXPECT_EQ(SIZE, pool_info(RIG, PLACE).used);
	ASSERT_EQ(addr, address(RIG, words(RIG, SIZE, PLACE).id));
	FAILS(ESTALE, "binding \"in\" is dead", gmm_graph_launch(graph, PEER->stream));
	EXPECT_MESSAGE("now holds another context's storage");
	FAILS(ESTALE, "the storage that contains it was freed", gmm_check(PEER->gmm, in.id));
	EXPECT_EQ(-ENOENT, gmm_lookup(PEER->gmm, addr, &found, &offset));
	OK(gmm_free(PEER->gmm, in.id));
	OK(gmm_check(PEER->gmm, kept.id));
}

TEST_F(contexts, an_adoption_must_be_inside_one_live_storage)
{
	struct gmm_tensor owned = words(RIG, SIZE, PLACE);
	char *addr = address(RIG, owned.id);
	gmm_id id;

	FAILS(EINVAL, "past the end", gmm_adopt(PEER->gmm, addr + 4, SIZE, NULL, &id));
	OK(gmm_free(GMM, owned.id));
	FAILS(EINVAL, "no live storage", gmm_adopt(PEER->gmm, addr, SIZE, NULL, &id));
}

TEST_F(contexts, memory_is_not_reused_under_another_contexts_work)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, PLACE, 1), in = seen_by(PEER, RIG, owned);
	struct gmm_tensor out = words(PEER, SIZE, GMM_DEVICE);

	gate_close(PEER, 10000);
	OK(gmm_copy(PEER->stream, &out, &in));
	OK(gmm_free(GMM, owned.id));
	patterned(RIG, SIZE, PLACE, 2);
	gate_open();

	/* The owner gets the memory back although the peer never synchronises. */
	OK(gmm_pool_reclaim(GMM, PLACE));
	EXPECT_EQ(SIZE, pool_info(RIG, PLACE).used);
	EXPECT_TRUE(holds_pattern(PEER, &out, 1));
}

TEST_F(contexts, memory_is_not_reused_under_another_contexts_declared_work)
{
	struct gmm_tensor owned = words(RIG, SIZE, PLACE), in = seen_by(PEER, RIG, owned);

	gate_close(PEER, 10000);
	OK(gmm_stream_use(PEER->stream, in.id));
	OK(gmm_free(GMM, owned.id));
	if (gate_holds(PEER))
		EXPECT_EQ(SIZE, pool_info(RIG, PLACE).used);
	gate_open();
	OK(gmm_stream_sync(PEER->stream));
	EXPECT_EQ(0, pool_info(RIG, PLACE).used);
}

TEST_F(contexts, freeing_the_adoption_waits_for_declared_work)
{
	struct gmm_tensor in = seen_by(PEER, RIG, words(RIG, SIZE, PLACE));
	struct gmm_event done;

	gate_close(PEER, 100);
	OK(gmm_stream_use(PEER->stream, in.id));
	OK(gmm_event_record(PEER->stream, &done));
	OK(gmm_free(PEER->gmm, in.id));
	OK(gmm_event_poll(&done));
}

TEST_F(contexts, closing_the_owner_invalidates_adoptions_and_waits_for_their_work)
{
	struct gmm_tensor in = seen_by(PEER, RIG, patterned(RIG, SIZE, PLACE, 1));
	struct gmm_tensor out = words(PEER, SIZE, GMM_DEVICE);
	struct gmm_graph *graph = copy_graph(PEER, out, in);

	gate_close(PEER, 100);
	OK(gmm_graph_launch(graph, PEER->stream));
	OK(gmm_stream_use(PEER->stream, in.id));
	rig_close(RIG);

	FAILS(ESTALE, "binding \"in\" is dead", gmm_graph_launch(graph, PEER->stream));
	EXPECT_TRUE(holds_pattern(PEER, &out, 1));
	OK(gmm_free(PEER->gmm, in.id));
}

TEST_F(contexts, closing_the_adopter_leaves_the_owner_intact)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, PLACE, 1), in = seen_by(PEER, RIG, owned);

	OK(gmm_stream_use(PEER->stream, in.id));
	OK(gmm_graph_launch(copy_graph(PEER, words(PEER, SIZE, GMM_DEVICE), in), PEER->stream));
	rig_close(PEER);

	EXPECT_TRUE(holds_pattern(RIG, &owned, 1));
	OK(gmm_free(GMM, owned.id));
	EXPECT_EQ(0, pool_info(RIG, PLACE).used);
}

/* Queues a write of 7s that takes a while to start. */
static void write_late(struct rig *rig, struct gmm_tensor x)
{
	struct gmm_tensor sevens = filled_on(rig, rig->stream, SIZE, 7);

	gate_close(rig, 100);
	must(gmm_copy(rig->stream, &x, &sevens));
}

static double cached_first(struct rig *rig, struct gmm_tensor x)
{
	static double values[SIZE / 4];
	struct gmm_list *cast;

	must(gmm_cast_cached(rig->stream, LIST(NULL, x), GMM_F64, NULL, &cast));
	download(rig, &cast->tensors[0], values);
	gmm_list_release(cast);
	return values[0];
}

/* Both tensors have pattern 0, whose first word is 0. */
static bool cast_follows(struct rig *reader, struct gmm_tensor x, struct rig *writer,
			 struct gmm_tensor same)
{
	double before = cached_first(reader, x);

	write_late(writer, same);
	return before == 0 && cached_first(reader, x) == 7;
}

TEST_F(contexts, a_cached_cast_follows_the_owners_write)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, PLACE, 0);

	EXPECT_TRUE(cast_follows(PEER, seen_by(PEER, RIG, owned), RIG, owned));
}

TEST_F(contexts, a_cached_cast_follows_the_adopters_write)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, PLACE, 0);

	EXPECT_TRUE(cast_follows(RIG, owned, PEER, seen_by(PEER, RIG, owned)));
}

TEST_F(contexts, overlapping_adoptions_share_version_changes)
{
	char *buffer = map(NULL, 4 * SIZE);
	struct gmm_tensor ours = adopted(RIG, buffer, SIZE, 0);
	struct gmm_tensor theirs = adopted(PEER, buffer, 2 * SIZE, 0);
	gmm_id beside = adopted(PEER, buffer + SIZE, SIZE, 0).id;
	uint64_t version = query(PEER, beside).version;

	theirs.shape[0] = ours.shape[0];
	EXPECT_TRUE(cast_follows(PEER, theirs, RIG, ours));
	EXPECT_EQ(version, query(PEER, beside).version);

	version = query(RIG, ours.id).version;
	OK(gmm_touch(PEER->gmm, theirs.id));
	EXPECT_NE(version, query(RIG, ours.id).version);
}

TEST_F(contexts, a_save_waits_for_another_contexts_write)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, PLACE, 0), in = seen_by(PEER, RIG, owned);
	struct gmm_list *loaded;

	write_late(RIG, owned);
	OK(gmm_save(PEER->gmm, scratch("f"), LIST(NAMES("x"), in), NULL));
	OK(gmm_load(PEER->gmm, scratch("f"), NULL, &loaded));
	EXPECT_EQ(7, *(uint32_t *)address(PEER, loaded->tensors[0].id));
}

TEST_F(contexts, an_adoption_waits_for_the_blocks_previous_owner)
{
	struct gmm_tensor first, second, source;
	void *addr;

	if (PLACE != GMM_DEVICE)
		SKIP(return, "host storage is not reused in stream order");
	source = patterned(PEER, SIZE, GMM_DEVICE, 2);
	gate_close(RIG, 100);
	first = filled_on(RIG, STREAM, SIZE, 1);
	addr = address(RIG, first.id);
	OK(gmm_free(GMM, first.id));
	OK(gmm_alloc(GMM, SIZE, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = STREAM),
		     &first.id));
	ASSERT_EQ(addr, address(RIG, first.id));

	second = seen_by(PEER, RIG, first);
	OK(gmm_copy(PEER->stream, &second, &source));
	OK(gmm_stream_sync(PEER->stream));
	EXPECT_TRUE(holds_pattern(RIG, &first, 2));
}

TEST_F(contexts, another_contexts_id_has_its_own_error)
{
	struct gmm_tensor theirs = words(RIG, SIZE, PLACE), ours = words(PEER, SIZE, PLACE);
	struct gmm_graph *graph = copy_graph(PEER, words(PEER, SIZE, PLACE), ours);

	FAILS(EXDEV, "belongs to another context", gmm_check(PEER->gmm, theirs.id));
	FAILS(EXDEV, "belongs to another context", gmm_free(PEER->gmm, theirs.id));
	FAILS(EXDEV, "belongs to another context", gmm_copy(PEER->stream, &ours, &theirs));
	FAILS(EXDEV, "belongs to another context",
	      gmm_graph_bind(graph, LIST(NAMES("in"), theirs), NULL));
	OK(gmm_free(GMM, theirs.id));
	FAILS(ESTALE, "was freed", gmm_check(PEER->gmm, theirs.id));
}

#define ROUNDS 150

struct race {
	struct rig *owner, *adopter;
	enum gmm_place place;
	void *_Atomic offered;
	atomic_bool done;
	atomic_uint launches, wrong;
};

static void *adopt_and_launch(void *arg)
{
	struct race *race = arg;
	struct rig *rig = race->adopter;
	struct gmm_tensor out = words(rig, 256, GMM_DEVICE), in = words(rig, 256, race->place);
	struct gmm_graph *graph = copy_graph(rig, out, in);

	while (!race->done) {
		void *addr = atomic_exchange(&race->offered, NULL);

		if (!addr) {
			usleep(20);
			continue;
		}
		in = adopted(rig, addr, 256, 0);
		must(gmm_graph_bind(graph, LIST(NAMES("in"), in), NULL));
		must(gmm_stream_use(rig->stream, in.id));
		while (!gmm_graph_launch(graph, rig->stream)) {
			race->launches++;
			race->wrong += !holds_pattern(rig, &out, 1);
		}
		must(gmm_free(rig->gmm, in.id));
	}
	return NULL;
}

/* Returns once the adopter is launching on the result. */
static gmm_id offer(struct race *race, struct rig *owner)
{
	gmm_id id = patterned(owner, 256, race->place, 1).id;
	unsigned int launches;

	race->offered = address(owner, id);
	while (race->offered)
		usleep(20);
	for (launches = race->launches; launches == race->launches;)
		usleep(20);
	return id;
}

/* The memory's next owner has another pattern. Every tenth owner closes instead. */
static void *offer_and_free(void *arg)
{
	struct race *race = arg;
	struct gmm_info info = { .size = sizeof(info) };
	struct rig *rig = race->owner, passing;

	must(gmm_query(rig->gmm, &info));
	for (int round = 0; round < ROUNDS; round++) {
		if (round % 10) {
			must(gmm_free(rig->gmm, offer(race, rig)));
			must(gmm_free(rig->gmm, patterned(rig, 256, race->place, 2).id));
		} else {
			rig_open(&passing, GMM_OPTS(gmm_opts, .device = info.device, .threads = 1));
			offer(race, &passing);
			rig_close(&passing);
		}
	}
	race->done = true;
	return NULL;
}

/* In both directions at once, which would deadlock if two contexts' locks nested. */
TEST_F(contexts, frees_and_closes_race_with_launches)
{
	struct race races[] = { { RIG, PEER, PLACE }, { PEER, RIG, PLACE } };
	pthread_t owners[2], adopters[2];

	for (int i = 0; i < 2; i++) {
		ASSERT_EQ(0, pthread_create(&owners[i], NULL, offer_and_free, &races[i]));
		ASSERT_EQ(0, pthread_create(&adopters[i], NULL, adopt_and_launch, &races[i]));
	}
	for (int i = 0; i < 2; i++) {
		pthread_join(owners[i], NULL);
		pthread_join(adopters[i], NULL);
		EXPECT_LE(ROUNDS, (unsigned int)races[i].launches);
		EXPECT_EQ(0, (unsigned int)races[i].wrong);
	}
}

#ifndef __SANITIZE_THREAD__ /* it lets no child of a threaded process start a thread */
TEST_F(contexts, a_forked_child_takes_its_parents_pools_for_plain_memory)
{
	struct gmm_tensor owned = patterned(RIG, SIZE, GMM_HOST, 1);
	void *addr = address(RIG, owned.id);
	pid_t child;
	int status;

	if (RIG->gpu)
		SKIP(return, "the driver decides whether a child gets pinned memory");
	child = fork();
	if (!child) {
		struct gmm_tensor in;
		struct rig rig;

		rig_open(&rig, GMM_OPTS(gmm_opts, .device = "host"));
		in = adopted(&rig, addr, SIZE, 0);
		_exit(query(&rig, in.id).guarantee == GMM_OWNED || !holds_pattern(&rig, &in, 1));
	}
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
}
#endif

TEST_HARNESS_MAIN
