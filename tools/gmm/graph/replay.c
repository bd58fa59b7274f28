// SPDX-License-Identifier: MIT
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "outline.h"
#include "replay.h"

/* Each queued launch takes memory, so a large count is waited for in parts. */
#define LAUNCHES_PER_SYNC 1024

/* The library would ask for the function to be registered, which nobody can do here. */
static int check_code(const char *path, const struct graph *graph, bool on_host)
{
	for (size_t i = 0; i < graph->nr_nodes; i++) {
		const struct kernel *kernel = graph->nodes[i].kernel;
		const char *why, *way_out = "";

		if (!kernel)
			continue;
		if (kernel->host_call)
			why = "is a host call";
		else if (on_host)
			why = "would run on the host backend";
		else if (!kernel->has_image)
			why = "has no GPU image";
		else
			continue;
		if (kernel->has_image)
			way_out = "on a GPU, with --device cuda, or ";
		return complain("%s: kernel \"%.100s\" %s, and host functions are never loaded "
				"from a file; replay the graph %sin a program that registers it",
				path, kernel->name, why, way_out);
	}
	return EXIT_SUCCESS;
}

/* The library runs a test with the weights of one checkpoint. */
static int prepare_test(const struct replay *r, const struct graph *graph,
			struct gmm_graph_load_opts *opts)
{
	const struct binding *end = graph->bindings + graph->nr_bindings;
	const struct gmm_checkpoint *weights = NULL;
	bool scattered = false;

	for (const struct binding *binding = graph->bindings; binding < end; binding++) {
		const struct gmm_checkpoint *source = replay_source(r, binding->name);

		if (binding->role != GMM_ROLE_WEIGHT)
			continue;
		/* Binding will fail, and name all that is missing. */
		if (!source)
			return EXIT_SUCCESS;
		scattered |= weights && source != weights;
		weights = source;
	}
	if (scattered)
		return complain("%s: its test needs all weights from one checkpoint; --no-test "
				"replays it without",
				r->args->operands[0]);
	opts->weights = weights;
	opts->flags |= GMM_GRAPH_LOAD_TEST;
	return EXIT_SUCCESS;
}

static int load(struct replay *r, const struct outline *outline, const char *device)
{
	struct gmm_graph_load_opts opts = { .size = sizeof(opts),
					    .name = outline->graphs->name,
					    .flags = r->args->any_device ?
							     GMM_GRAPH_LOAD_ANY_DEVICE :
							     0 };
	const char *path = r->args->operands[0];
	bool on_host = !strcmp(device, "host");
	int ret;

	if (outline->imported && on_host)
		return complain(
			"%s: its graphs are CUDA's; replay them on a GPU, with --device cuda",
			path);
	if (check_code(path, outline->graphs, on_host))
		return EXIT_FAILURE;
	if (outline->has_test && !r->args->no_test && prepare_test(r, outline->graphs, &opts))
		return EXIT_FAILURE;
	r->imported = outline->imported;
	r->tested = opts.flags & GMM_GRAPH_LOAD_TEST;

	ret = gmm_graph_load(r->gmm, path, &opts, &r->graph);
	if (!ret)
		return EXIT_SUCCESS;
	report_failure();
	if (ret == -EXDEV && !r->args->any_device)
		complain("--any-device tries it on %s all the same", device);
	if (ret == -EILSEQ)
		complain("--no-test replays it all the same");
	return EXIT_FAILURE;
}

static int launch(const struct replay *r, uint64_t count)
{
	for (uint64_t done = 1; done <= count; done++) {
		if (gmm_graph_launch(r->graph, r->stream))
			return report_failure();
		if ((done == count || done % LAUNCHES_PER_SYNC == 0) && gmm_stream_sync(r->stream))
			return report_failure();
	}
	return EXIT_SUCCESS;
}

static int save(const struct replay *r, size_t bindings, size_t *saved)
{
	struct gmm_tensor *tensors = calloc(bindings + 1, sizeof(*tensors));
	const char **names = calloc(bindings + 1, sizeof(*names));
	struct gmm_binding binding = { .size = sizeof(binding) };
	int status = tensors && names ? EXIT_SUCCESS : out_of_memory();

	for (size_t i = 0; tensors && names && !gmm_graph_binding(r->graph, i, &binding); i++) {
		if (binding.role != GMM_ROLE_OUTPUT && binding.role != GMM_ROLE_STATE)
			continue;
		tensors[*saved] = binding.tensor;
		names[(*saved)++] = binding.name;
	}
	catch_signals();
	progress_begin("saving");
	if (!status && gmm_save(r->gmm, r->args->save, &(struct gmm_list){ *saved, tensors, names },
				GMM_OPTS(gmm_save_opts, .progress = progress_show)))
		status = report_failure();
	progress_end();
	free(tensors);
	free(names);
	return status;
}

static int replay(struct replay *r, const struct outline *outline)
{
	uint64_t count = r->args->count ? r->args->count : 1;
	struct gmm_info info = { .size = sizeof(info) };
	const struct graph *graph = outline->graphs;
	size_t saved = 0;
	double seconds;

	if (gmm_query(r->gmm, &info) || gmm_stream_create(r->gmm, NULL, &r->stream))
		return report_failure();
	if (load(r, outline, info.device) || replay_bind(r))
		return EXIT_FAILURE;
	seconds = now();
	if (launch(r, count))
		return EXIT_FAILURE;
	seconds = now() - seconds;
	if (r->args->save && save(r, graph->nr_bindings, &saved))
		return EXIT_FAILURE;

	if (r->args->json)
		return print_json(json_pack(
			"{s:s, s:s, s:I, s:I, s:f, s:I, s:I, s:I, s:I, s:b}", "graph", graph->name,
			"device", info.device, "nodes", (json_int_t)graph->nr_nodes, "launches",
			(json_int_t)count, "seconds", seconds, "loaded", (json_int_t)r->loaded,
			"zeroed", (json_int_t)r->zeroed, "kept", (json_int_t)r->kept, "saved",
			(json_int_t)saved, "tested", r->tested));
	print_escaped(stdout, graph->name);
	printf(": %" PRIu64 " launch%s of %zu node%s on %s (%s) in %.6f s: %.1f us each\n", count,
	       count == 1 ? "" : "es", graph->nr_nodes, plural(graph->nr_nodes), info.device,
	       info.model, seconds, seconds / count * 1e6);
	printf("bindings: %zu loaded, %zu zeroed, ", r->loaded, r->zeroed);
	if (r->imported)
		printf("%zu kept from the file, ", r->kept);
	printf("%zu saved\n", saved);
	if (outline->has_test)
		puts(r->tested ? "The file's test has passed." : "The file's test was not run.");
	return EXIT_SUCCESS;
}

static int open_checkpoints(struct replay *r)
{
	char **paths = r->args->operands + 1;
	size_t count = 0;

	while (paths[count])
		count++;
	r->checkpoints = calloc(count + 1, sizeof(*r->checkpoints));
	if (!r->checkpoints)
		return out_of_memory();
	for (size_t i = 0; i < count; i++)
		if (gmm_checkpoint_open(paths[i], &r->checkpoints[i]))
			return report_failure();
	return EXIT_SUCCESS;
}

static int open_and_replay(const struct args *args, const struct outline *outline)
{
	struct replay r = { args };
	int status;

	if (outline->nr_graphs > 1) {
		complain("%s: it has %zu graphs; choose one, as with --graph \"%.100s\"",
			 args->operands[0], outline->nr_graphs, outline->graphs->name);
		return EXIT_USAGE;
	}
	if (gmm_open(GMM_OPTS(gmm_opts, .device = args->device), &r.gmm))
		return report_failure();
	status = open_checkpoints(&r);
	if (!status)
		status = replay(&r, outline);
	for (size_t i = 0; r.checkpoints && r.checkpoints[i]; i++)
		gmm_checkpoint_close(r.checkpoints[i]);
	free(r.checkpoints);
	gmm_close(r.gmm);
	return status;
}

int cmd_graph_replay(const struct args *args)
{
	struct outline outline;
	int status = outline_read(args->operands[0], args->graph, &outline);

	if (!status)
		status = open_and_replay(args, &outline);
	outline_free(&outline);
	return status;
}
