// SPDX-License-Identifier: MIT
/* Loads a model, runs it eagerly, captures the same calls, and saves everything. */
#include <string.h>

#include "demo.h"
#include "kernels.h"

static int is_floating(uint32_t dtype)
{
	return dtype == GMM_F64 || dtype == GMM_F32 || dtype == GMM_F16 || dtype == GMM_BF16 ||
	       dtype == GMM_F8_E4M3 || dtype == GMM_F8_E5M2;
}

/* The stream runs these calls or records them. Returns how many tensors it cast. */
static size_t forward(struct demo *demo, const struct gmm_list *in, const struct gmm_list *out)
{
	static const struct leaky_relu_args args = { .slope = 0.125f };
	size_t cast = 0;

	for (size_t i = 0; i < in->count; i++) {
		struct gmm_tensor *x = &in->tensors[i], *y = &out->tensors[i];

		if (!is_floating(x->dtype)) {
			check(gmm_copy(demo->stream, y, x));
			continue;
		}
		check(gmm_cast(demo->stream, y, x, NULL));
		check(gmm_launch(demo->stream, demo->leaky_relu, gmm_tensor_count(y), &args,
				 &(struct gmm_list){ 1, y }));
		cast++;
	}
	return cast;
}

static void print_loaded(struct demo *demo, const struct gmm_list *weights)
{
	struct gmm_info info = { .size = sizeof(info) };
	uint64_t bytes = 0;

	if (!weights->count)
		die("the model holds no tensors");
	for (size_t i = 0; i < weights->count; i++)
		bytes += bytes_of(&weights->tensors[i]);
	check(gmm_query(demo->gmm, &info));
	printf("1. Loaded %zu tensor%s, %.1f MiB, to %s (%s).\n", weights->count,
	       weights->count == 1 ? "" : "s", bytes / 1048576.0, info.device, info.model);
}

#define PREFIX "output:"

/* An output has its input's name, after more prefixes than any input's name starts with. */
static size_t max_prefixes(const struct gmm_list *inputs)
{
	size_t most = 0;

	for (size_t i = 0; i < inputs->count; i++) {
		size_t count = 0;

		while (!strncmp(inputs->names[i] + count * strlen(PREFIX), PREFIX, strlen(PREFIX)))
			count++;
		most = count > most ? count : most;
	}
	return most;
}

static char *output_name(const char *input, size_t prefixes)
{
	char *name = must(malloc(prefixes * strlen(PREFIX) + strlen(input) + 1)), *end = name;

	while (prefixes--)
		end = stpcpy(end, PREFIX);
	memcpy(end, input, strlen(input) + 1);
	return name;
}

void demo_capture(struct demo *demo, char **args)
{
	struct gmm_list *weights = load(demo, args[0], GMM_DEVICE);
	size_t n = weights->count, depth = 1 + max_prefixes(weights), cast;
	struct gmm_list bindings, outputs;
	struct gmm_tensor *tensors;
	struct gmm_graph *graph;
	char **names;

	print_loaded(demo, weights);

	/* The graph's bindings: the weights under their own names, then an output for each. */
	tensors = must(calloc(2 * n, sizeof(*tensors)));
	names = must(calloc(2 * n, sizeof(*names)));
	for (size_t i = 0; i < n; i++) {
		tensors[i] = weights->tensors[i];
		names[i] = must(strdup(weights->names[i]));
		names[n + i] = output_name(names[i], depth);
		tensors[n + i] =
			alloc_like(demo, &tensors[i],
				   is_floating(tensors[i].dtype) ? GMM_BF16 : tensors[i].dtype,
				   GMM_DEVICE, names[n + i]);
	}
	bindings = (struct gmm_list){ 2 * n, tensors, (const char **)names };
	outputs = (struct gmm_list){ n, tensors + n, bindings.names + n };

	forward(demo, weights, &outputs);
	check(gmm_stream_sync(demo->stream));

	check(gmm_capture_begin(demo->stream));
	cast = forward(demo, weights, &outputs);
	check(gmm_capture_end(demo->stream, &bindings, NULL, &graph));
	printf("2. Captured a graph: a cast to bf16 and a leaky ReLU on %zu of them", cast);
	if (cast < n)
		printf(", and a copy of the rest");
	printf(".\n");

	check(gmm_save(demo->gmm, path_in(args[1], "weights.safetensors"), weights, NULL));
	check(gmm_save(demo->gmm, path_in(args[1], "eager.safetensors"), &outputs, NULL));
	check(gmm_graph_save(graph, path_in(args[1], "graph.safetensors"), NULL));
	printf("3. Saved the weights, the graph and the eager result.\n");

	for (size_t i = 0; i < 2 * n; i++)
		free(names[i]);
	free(names);
	free(tensors);
	gmm_list_release(weights);
}
