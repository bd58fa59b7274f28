// SPDX-License-Identifier: MIT
/* In a new process: replays the saved graph, then frees an input and reuses its address. */
#include <string.h>

#include "demo.h"

struct replay {
	struct demo *demo;
	struct gmm_graph *graph;
	struct gmm_list *weights, *eager, outputs;
};

static void *address_of(struct demo *demo, const struct gmm_tensor *tensor)
{
	void *addr;

	check(gmm_address(demo->gmm, tensor->id, &addr));
	return addr;
}

static void poison(struct demo *demo, const struct gmm_tensor *tensor)
{
	struct gmm_tensor bytes;

	check(gmm_tensor_init(&bytes, tensor->id, GMM_U8, 1, (int64_t[]){ bytes_of(tensor) }));
	check(gmm_fill(demo->stream, &bytes, &(uint8_t){ 0xa5 }));
}

/* The outputs are overwritten first, so only a replay that really ran can match. */
static void replay_and_compare(struct replay *r)
{
	struct demo *demo = r->demo;

	for (size_t i = 0; i < r->outputs.count; i++)
		poison(demo, &r->outputs.tensors[i]);
	check(gmm_graph_launch(r->graph, demo->stream));

	for (size_t i = 0; i < r->outputs.count; i++) {
		const struct gmm_tensor *want = &r->eager->tensors[i];
		struct gmm_tensor got = alloc_like(demo, want, want->dtype, GMM_HOST, NULL);

		check(gmm_copy(demo->stream, &got, &r->outputs.tensors[i]));
		check(gmm_stream_sync(demo->stream));
		if (memcmp(address_of(demo, &got), address_of(demo, want), bytes_of(want)) != 0)
			die("the replay differs from the eager result");
		check(gmm_free(demo->gmm, got.id));
	}
}

/* The pool may return another free block first. Those stay allocated until @addr comes back. */
static struct gmm_tensor alloc_at(struct demo *demo, const struct gmm_tensor *like, void *addr)
{
	for (int tries = 0; tries < 16; tries++) {
		struct gmm_tensor tensor =
			alloc_like(demo, like, like->dtype, GMM_DEVICE, "newcomer");

		if (address_of(demo, &tensor) == addr)
			return tensor;
	}
	die("the pool did not hand the address out again");
}

static void reuse_an_address(struct replay *r)
{
	struct demo *demo = r->demo;
	const char *const *name = &r->weights->names[0];
	struct gmm_tensor *input = &r->weights->tensors[0];
	struct gmm_tensor contents = alloc_like(demo, input, input->dtype, GMM_HOST, NULL);
	void *addr = address_of(demo, input);
	char safe[256];

	check(gmm_copy(demo->stream, &contents, input));
	check(gmm_stream_sync(demo->stream));

	check(gmm_free(demo->gmm, input->id));
	*input = alloc_at(demo, input, addr);
	poison(demo, input);
	gmm_escape(safe, sizeof(safe), *name);
	printf("4. Freed \"%s\" and allocated again: the same address, %p.\n", safe, addr);
	expect_refusal(demo, r->graph);

	check(gmm_copy(demo->stream, input, &contents));
	check(gmm_graph_bind(r->graph, &(struct gmm_list){ 1, input, name }, NULL));
	replay_and_compare(r);
	printf("   Refilled and rebound it. The replay matches again.\n");
}

void demo_replay(struct demo *demo, char **args)
{
	struct replay r = { demo };

	r.weights = load(demo, path_in(args[0], "weights.safetensors"), GMM_DEVICE);
	r.eager = load(demo, path_in(args[0], "eager.safetensors"), GMM_HOST);
	check(gmm_graph_load(demo->gmm, path_in(args[0], "graph.safetensors"), NULL, &r.graph));
	if (!r.weights->count || !r.eager->count)
		die("the saved files hold no tensors");

	r.outputs = *r.eager;
	r.outputs.tensors = must(calloc(r.eager->count, sizeof(struct gmm_tensor)));
	for (size_t i = 0; i < r.eager->count; i++)
		r.outputs.tensors[i] =
			alloc_like(demo, &r.eager->tensors[i], r.eager->tensors[i].dtype,
				   GMM_DEVICE, r.eager->names[i]);
	check(gmm_graph_bind(r.graph, r.weights, NULL));
	check(gmm_graph_bind(r.graph, &r.outputs, NULL));

	replay_and_compare(&r);
	printf("   A second process loaded them. Its replay matches bit for bit.\n");
	reuse_an_address(&r);

	free(r.outputs.tensors);
	gmm_list_release(r.eager);
	gmm_list_release(r.weights);
}
