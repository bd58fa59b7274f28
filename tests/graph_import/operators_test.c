// SPDX-License-Identifier: GPL-2.0
/* A framework's account of its calls tells pointers from leftovers in a kernel's arguments. */
#include "../lib/fixture.h"
#include "client.h"

CLIENT_FIXTURE(operators)

/* A capture of one call, between two kernels that belong to none. */
struct scene {
	struct gmm_tensor elsewhere[3]; /* what those three have in their second argument */
	struct gmm_extent memory;
	void *before;
	struct gmm_operator call;
	struct gmm_operators operators;
	CUgraph graph;
};

static void *position(struct client *c)
{
	void *const *nodes;
	size_t count;

	must(gmm_import_position(c->rig.gmm, c->stream, &nodes, &count));
	return count == 1 ? nodes[0] : NULL;
}

static void scene_capture(struct client *c, struct scene *s)
{
	static const char *const kernels[] = { "nothing", "_count", NULL };
	CUdeviceptr steps = pointer(c, c->steps);

	for (size_t i = 0; i < ARRAY_SIZE(s->elsewhere); i++)
		s->elsewhere[i] = words(&c->rig, ROW, GMM_DEVICE);
	begin_capture(c);
	queue_count(c, steps, pointer(c, s->elsewhere[0]));
	s->before = position(c);
	queue_count(c, steps, pointer(c, s->elsewhere[1]));
	queue_count(c, steps, pointer(c, s->elsewhere[1]));
	s->memory = (struct gmm_extent){ steps, sizeof(uint32_t) };
	s->call = (struct gmm_operator){ &s->before, 1, position(c), &s->memory, 1 };
	queue_count(c, steps, pointer(c, s->elsewhere[2]));
	s->graph = end_capture(c);
	s->operators = (struct gmm_operators){ &s->call, 1, kernels };
}

/* What a launch returns after the import, once @victim has been freed. */
static int launch_without(struct client *c, struct scene *s, gmm_id victim)
{
	struct gmm_graph *graph;
	int ret = gmm_graph_import(c->rig.gmm, s->graph, &(struct gmm_list){},
				   GMM_OPTS(gmm_import_opts, .operators = &s->operators), &graph);

	CU(cuGraphDestroy(s->graph));
	if (ret)
		return ret;
	must(gmm_free(c->rig.gmm, victim));
	return gmm_graph_launch(graph, c->rig.stream);
}

TEST_F(operators, only_the_calls_own_kernels_have_leftovers)
{
	struct scene s;

	for (size_t i = 0; i < ARRAY_SIZE(s.elsewhere); i++) {
		scene_capture(CLIENT, &s);
		EXPECT_EQ(i == 1 ? 0 : -ESTALE, launch_without(CLIENT, &s, s.elsewhere[i].id));
	}
}

struct sightings {
	uint64_t addr[3];
	unsigned int count[3];
};

static void count_sighting(void *arg, const char *kernel, uint64_t addr, size_t param_size)
{
	struct sightings *seen = arg;

	for (size_t i = 0; i < ARRAY_SIZE(seen->addr); i++)
		seen->count[i] += addr == seen->addr[i] && strstr(kernel, "_count");
}

TEST_F(operators, the_pointers_of_kernels_outside_the_calls_are_listed)
{
	struct sightings all = {}, outside;
	struct gmm *gmm = CLIENT->rig.gmm;
	struct scene s;

	scene_capture(CLIENT, &s);
	for (size_t i = 0; i < ARRAY_SIZE(all.addr); i++)
		all.addr[i] = pointer(CLIENT, s.elsewhere[i]);
	outside = all;
	must(gmm_import_list_pointers(gmm, s.graph, NULL, count_sighting, &all));
	must(gmm_import_list_pointers(gmm, s.graph, &s.operators, count_sighting, &outside));
	for (size_t i = 0; i < ARRAY_SIZE(all.addr); i++) {
		EXPECT_EQ(i == 1 ? 2 : 1, all.count[i]);
		EXPECT_EQ(i == 1 ? 0 : 1, outside.count[i]);
	}
	EXPECT_EQ(-EINVAL, gmm_import_list_pointers(gmm, s.graph, NULL, NULL, NULL));
	CU(cuGraphDestroy(s.graph));
}

TEST_F(operators, a_pointer_to_what_the_call_was_given_is_checked)
{
	struct scene s;

	scene_capture(CLIENT, &s);
	s.memory = (struct gmm_extent){ pointer(CLIENT, s.elsewhere[1]), 1 };
	EXPECT_EQ(-ESTALE, launch_without(CLIENT, &s, s.elsewhere[1].id));
}

TEST_F(operators, a_pointer_to_a_temporary_is_checked)
{
	struct scene s;

	scene_capture(CLIENT, &s);
	s.operators.temporaries = &(struct gmm_extent){ pointer(CLIENT, s.elsewhere[1]), 1 };
	s.operators.nr_temporaries = 1;
	EXPECT_EQ(-ESTALE, launch_without(CLIENT, &s, s.elsewhere[1].id));
}

TEST_F(operators, another_librarys_kernel_is_scanned_in_full)
{
	struct scene s;

	scene_capture(CLIENT, &s);
	s.operators.kernels = NAMES("another", NULL);
	EXPECT_EQ(-ESTALE, launch_without(CLIENT, &s, s.elsewhere[1].id));
}

TEST_F(operators, a_call_of_another_capture_changes_nothing)
{
	struct scene s;

	scene_capture(CLIENT, &s);
	s.call.last = &s;
	EXPECT_EQ(-ESTALE, launch_without(CLIENT, &s, s.elsewhere[1].id));
}

TEST_F(operators, bad_arguments_are_refused)
{
	void *const *nodes;
	struct scene s;
	size_t count;

	FAILS(ENOENT, "not being captured",
	      gmm_import_position(GMM, CLIENT->stream, &nodes, &count));
	scene_capture(CLIENT, &s);
	s.call.memory = NULL;
	FAILS(EINVAL, "operator 0 has NULL", launch_without(CLIENT, &s, 0));
	scene_capture(CLIENT, &s);
	s.operators.kernels = NULL;
	FAILS(EINVAL, "is NULL", launch_without(CLIENT, &s, 0));
}

TEST_HARNESS_MAIN
