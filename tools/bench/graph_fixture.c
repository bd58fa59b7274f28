// SPDX-License-Identifier: MIT
#include "graph_fixture.h"

void fixture_open(struct fixture *fixture, const char *device, size_t nr_terms)
{
	struct gmm_tensor *tensors = calloc(1 + nr_terms, sizeof(*tensors));
	char **names = calloc(1 + nr_terms, sizeof(*names));

	need(tensors && names, "out of memory");
	need(!gmm_open(GMM_OPTS(gmm_opts, .device = device), &fixture->gmm) &&
		     !gmm_stream_create(fixture->gmm, NULL, &fixture->stream),
	     "no context");
	for (size_t i = 0; i <= nr_terms; i++)
		need(asprintf(&names[i], "binding.%zu", i) > 0 &&
			     !gmm_tensor_alloc(fixture->gmm, GMM_U32, 0, NULL,
					       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE),
					       &tensors[i]) &&
			     !gmm_fill(fixture->stream, &tensors[i], &(uint32_t){ i > 0 }),
		     "no tensor");
	need(!gmm_stream_sync(fixture->stream), "a fill failed");
	fixture->bindings = (struct gmm_list){ 1 + nr_terms, tensors, (const char **)names };
	fixture->sum = tensors;
	fixture->terms = tensors + 1;
}

struct gmm_graph *fixture_capture_end(const struct fixture *fixture)
{
	uint32_t *roles = calloc(fixture->bindings.count, sizeof(*roles));
	struct gmm_graph *graph;

	need(roles != NULL, "out of memory");
	for (size_t i = 0; i < fixture->bindings.count; i++)
		roles[i] = i ? GMM_ROLE_WEIGHT : GMM_ROLE_STATE;
	need(!gmm_capture_end(fixture->stream, &fixture->bindings,
			      GMM_OPTS(gmm_capture_opts, .roles = roles), &graph),
	     "the capture failed");
	free(roles);
	return graph;
}

void fixture_close(struct fixture *fixture, uint32_t expected)
{
	struct gmm_tensor copy;
	void *sum = NULL;

	need(!gmm_tensor_alloc(fixture->gmm, GMM_U32, 0, NULL, NULL, &copy) &&
		     !gmm_copy(fixture->stream, &copy, fixture->sum) &&
		     !gmm_stream_sync(fixture->stream) && !gmm_address(fixture->gmm, copy.id, &sum),
	     "the sum cannot be read");
	need(*(uint32_t *)sum == expected, "the sum is wrong, so not every node has run");

	gmm_close(fixture->gmm);
	for (size_t i = 0; i < fixture->bindings.count; i++)
		free((void *)fixture->bindings.names[i]);
	free((void *)fixture->bindings.names);
	free(fixture->bindings.tensors);
}
