// SPDX-License-Identifier: GPL-2.0
#include <stdio.h>

#include "graph_model.h"

FIXTURE(graph_cache)
{
	struct rig rig;
	struct gmm_graph_cache *cache;
	char why[256];
};

static void explain(void *why, const char *key, const char *text)
{
	snprintf(why, 256, "%s: %s", key, text);
}

FIXTURE_SETUP(graph_cache)
{
	rig_open(RIG, NULL);
	must(gmm_graph_cache_create(GMM,
				    GMM_OPTS(gmm_graph_cache_opts, .limit = 2, .explain = explain,
					     .explain_arg = self->why),
				    &self->cache));
}

/* The cache is left to gmm_close(). */
FIXTURE_TEARDOWN(graph_cache)
{
	rig_close(RIG);
	EXPECT_FALSE(leaked());
}

static struct gmm_graph_cache_info stats(FIXTURE_DATA(graph_cache) * self)
{
	struct gmm_graph_cache_info info = { .size = sizeof(info) };

	must(gmm_graph_cache_query(self->cache, &info));
	return info;
}

static int launch(FIXTURE_DATA(graph_cache) * self, const char *key, const struct gmm_list *list)
{
	*self->why = '\0';
	return gmm_graph_cache_launch(self->cache, STREAM, key, list, through_scratch, NULL);
}

/* On new tensors, which are freed afterwards, so that the next ones get their addresses. */
static bool copies(FIXTURE_DATA(graph_cache) * self, const char *key, size_t bytes,
		   enum gmm_place place)
{
	static uint32_t pattern;
	struct gmm_tensor in = patterned(RIG, bytes, place, ++pattern),
			  out = words(RIG, bytes, place);
	bool right;

	must(launch(self, key, LIST(NAMES("in", "out"), in, out)));
	right = holds_pattern(RIG, &out, pattern);
	must(gmm_free(GMM, in.id) ?: gmm_free(GMM, out.id));
	return right;
}

TEST_F(graph_cache, other_tensors_of_one_kind_are_rebound)
{
	const struct gmm_list *list = LIST(NAMES("in", "out"), words(RIG, SIZE, GMM_DEVICE),
					   words(RIG, SIZE, GMM_DEVICE));

	EXPECT_TRUE(copies(self, "k", SIZE, GMM_DEVICE));
	EXPECT_STREQ("k: the key is new", self->why);
	EXPECT_TRUE(copies(self, "k", SIZE, GMM_DEVICE));
	OK(launch(self, "k", list));
	OK(launch(self, "k", list));
	EXPECT_TRUE(stats(self).captures == 1 && stats(self).hits == 3 && stats(self).rebinds == 2);

	FAILS(EINVAL, "give one that covers both",
	      launch(self, "k", LIST(list->names, list->tensors[0], list->tensors[0])));
	OK(gmm_free(GMM, list->tensors[0].id));
	FAILS(ESTALE, "binding \"in\" is dead", launch(self, "k", list));
	gmm_graph_cache_destroy(self->cache);
}

TEST_F(graph_cache, recaptures_are_counted_and_explained)
{
	struct gmm_tensor a = words(RIG, 64, GMM_HOST), b = words(RIG, 64, GMM_HOST);

	EXPECT_TRUE(copies(self, "k", SIZE, GMM_DEVICE));
	EXPECT_TRUE(copies(self, "k", 64, GMM_DEVICE));
	EXPECT_STREQ("k: binding \"in\" is U32[16], and was U32[1024]", self->why);
	EXPECT_TRUE(copies(self, "k", SIZE, GMM_DEVICE));
	EXPECT_TRUE(copies(self, "k", SIZE, GMM_HOST));
	EXPECT_STREQ("k: binding \"in\" is in another place than it was", self->why);
	EXPECT_TRUE(copies(self, "k", 64, GMM_DEVICE));
	EXPECT_STREQ("k: its graph was evicted, to keep the limit of 2", self->why);
	OK(launch(self, "k", LIST(NAMES("x", "out"), a, b)));
	EXPECT_STREQ("k: binding 0 is \"x\", and was \"in\"", self->why);
	OK(launch(self, "k", LIST(NAMES("x", "out", "more"), a, b, words(RIG, 4, GMM_HOST))));
	EXPECT_STREQ("k: there are 3 bindings, and there were 2", self->why);
	EXPECT_TRUE(copies(self, "other", 64, GMM_DEVICE));

	EXPECT_TRUE(stats(self).captures == 7 && stats(self).recaptures == 5);
	EXPECT_TRUE(stats(self).graphs == 2 && stats(self).evictions == 5);
}

static int give_up(void *arg, struct gmm_stream *stream, const struct gmm_list *list)
{
	return through_scratch(arg, stream, list) ?: -ECANCELED;
}

TEST_F(graph_cache, a_failed_recording_leaves_nothing)
{
	const struct gmm_list *list = LIST(NAMES("in", "out"), words(RIG, SIZE, GMM_DEVICE),
					   words(RIG, SIZE, GMM_DEVICE));

	EXPECT_EQ(-ECANCELED,
		  gmm_graph_cache_launch(self->cache, STREAM, "k", list, give_up, NULL));
	EXPECT_EQ(0, stats(self).graphs);
	EXPECT_TRUE(copies(self, "k", SIZE, GMM_DEVICE));
}

TEST_HARNESS_MAIN
