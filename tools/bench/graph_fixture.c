// SPDX-License-Identifier: MIT
#include "graph_fixture.h"

static void must(const void *memory)
{
	need(memory != NULL, "out of memory");
}

void scene_open(struct scene *scene, const char *device, size_t nr_terms)
{
	struct gmm_tensor *tensors = calloc(1 + nr_terms, sizeof(*tensors));
	char **names = calloc(1 + nr_terms, sizeof(*names));

	must(tensors);
	must(names);
	need(!gmm_open(GMM_OPTS(gmm_opts, .device = device), &scene->gmm) &&
		     !gmm_stream_create(scene->gmm, NULL, &scene->stream),
	     "no context");
	for (size_t i = 0; i <= nr_terms; i++)
		need(asprintf(&names[i], "binding.%zu", i) > 0 &&
			     !gmm_tensor_alloc(scene->gmm, GMM_U32, 0, NULL,
					       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE),
					       &tensors[i]) &&
			     !gmm_fill(scene->stream, &tensors[i], &(uint32_t){ i > 0 }),
		     "no tensor");
	need(!gmm_stream_sync(scene->stream), "a fill failed");
	scene->bindings = (struct gmm_list){ 1 + nr_terms, tensors, (const char **)names };
	scene->sum = tensors;
	scene->terms = tensors + 1;
}

struct gmm_graph *scene_capture_end(const struct scene *scene)
{
	uint32_t *roles = calloc(scene->bindings.count, sizeof(*roles));
	struct gmm_graph *graph;

	must(roles);
	for (size_t i = 0; i < scene->bindings.count; i++)
		roles[i] = i ? GMM_ROLE_WEIGHT : GMM_ROLE_STATE;
	need(!gmm_capture_end(scene->stream, &scene->bindings,
			      GMM_OPTS(gmm_capture_opts, .roles = roles), &graph),
	     "the capture failed");
	free(roles);
	return graph;
}

void scene_close(struct scene *scene, uint32_t expected)
{
	struct gmm_tensor copy;
	void *sum = NULL;

	need(!gmm_tensor_alloc(scene->gmm, GMM_U32, 0, NULL, NULL, &copy) &&
		     !gmm_copy(scene->stream, &copy, scene->sum) &&
		     !gmm_stream_sync(scene->stream) && !gmm_address(scene->gmm, copy.id, &sum),
	     "the sum cannot be read");
	need(*(uint32_t *)sum == expected, "the sum is wrong, so not every node has run");

	gmm_close(scene->gmm);
	for (size_t i = 0; i < scene->bindings.count; i++)
		free((void *)scene->bindings.names[i]);
	free((void *)scene->bindings.names);
	free(scene->bindings.tensors);
}
