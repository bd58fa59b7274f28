// SPDX-License-Identifier: MIT
/* gmm graph replay: loads a graph, launches it and saves its outputs. */
#include <errno.h>

#include "graph.h"

/* Each queued launch takes memory, so a large count is waited for in parts. */
#define LAUNCHES_PER_SYNC 1024

/* The library would ask for the function to be registered, which nobody can do here. */
static int check_code(const char *path, const json_t *file, const json_t *graph, bool on_host)
{
	for (size_t i = 0; i < count_at(graph, "nodes"); i++) {
		const json_t *index = json_object_get(item_at(graph, "nodes", i), "kernel");
		const json_t *kernel = item_at(file, "kernels", json_integer_value(index));
		const char *why, *advice = "";

		if (!index)
			continue;
		if (flag_at(kernel, "host_call"))
			why = "is a host call";
		else if (on_host)
			why = "would run on the host backend";
		else if (!flag_at(kernel, "image"))
			why = "has no GPU image";
		else
			continue;
		if (flag_at(kernel, "image"))
			advice = "on a GPU, with --device cuda, or ";
		return complain("%s: kernel \"%.100s\" %s, and host functions are never loaded "
				"from a file; replay the graph %sin a program that registers it",
				path, string_at(kernel, "name"), why, advice);
	}
	return EXIT_SUCCESS;
}

/* The library runs a test with the weights of one checkpoint. */
static int prepare_test(const struct replay *r, const json_t *graph,
			struct gmm_graph_load_opts *opts)
{
	const struct gmm_checkpoint *weights = NULL;
	bool several_sources = false;

	for (size_t i = 0; i < count_at(graph, "bindings"); i++) {
		const json_t *binding = item_at(graph, "bindings", i);
		const struct gmm_checkpoint *source = replay_source(r, string_at(binding, "name"));

		if (strcmp(string_at(binding, "role"), gmm_role_name(GMM_ROLE_WEIGHT)) != 0)
			continue;
		/* Binding will fail, and name all that is missing. */
		if (!source)
			return EXIT_SUCCESS;
		several_sources |= weights && source != weights;
		weights = source;
	}
	if (several_sources)
		return complain("%s: its test needs all weights from one checkpoint; --no-test "
				"replays it without",
				r->args->operands[0]);
	opts->weights = weights;
	opts->flags |= GMM_GRAPH_LOAD_TEST;
	return EXIT_SUCCESS;
}

static int load(struct replay *r, const json_t *file, const char *device)
{
	const json_t *graph = item_at(file, "graphs", 0);
	struct gmm_graph_load_opts opts = { sizeof(opts), string_at(graph, "name") };
	const char *path = r->args->operands[0];
	bool on_host = !strcmp(device, "host");
	int ret;

	opts.flags = r->args->any_device ? GMM_GRAPH_LOAD_ANY_DEVICE : 0;
	if (r->imported && on_host)
		return complain(
			"%s: its graphs are CUDA's; replay them on a GPU, with --device cuda",
			path);
	if (check_code(path, file, graph, on_host))
		return EXIT_FAILURE;
	if (r->has_test && !r->args->no_test && prepare_test(r, graph, &opts))
		return EXIT_FAILURE;
	r->tested = opts.flags & GMM_GRAPH_LOAD_TEST;

	ret = gmm_graph_load(r->gmm, path, &opts, &r->graph);
	if (!ret)
		return EXIT_SUCCESS;
	report_failure();
	if (ret == -EXDEV && !r->args->any_device)
		complain("--any-device tries it on %s anyway", device);
	if (ret == -EILSEQ)
		complain("--no-test replays it anyway");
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
	struct gmm_tensor *tensors = or_exit(calloc(bindings + 1, sizeof(*tensors)));
	const char **names = or_exit(calloc(bindings + 1, sizeof(*names)));
	struct gmm_binding binding = { .size = sizeof(binding) };
	int status = EXIT_SUCCESS;

	for (size_t i = 0; !gmm_graph_binding(r->graph, i, &binding); i++) {
		if (binding.role != GMM_ROLE_OUTPUT && binding.role != GMM_ROLE_STATE)
			continue;
		tensors[*saved] = binding.tensor;
		names[(*saved)++] = binding.name;
	}
	catch_signals();
	progress_begin("saving");
	if (gmm_save(r->gmm, r->args->save, &(struct gmm_list){ *saved, tensors, names },
		     GMM_OPTS(gmm_save_opts, .progress = progress_show)))
		status = report_failure();
	progress_end();
	free(tensors);
	free(names);
	return status;
}

static int replay(struct replay *r, const json_t *file)
{
	uint64_t count = r->args->count ? r->args->count : 1;
	struct gmm_info info = { .size = sizeof(info) };
	const json_t *graph = item_at(file, "graphs", 0);
	size_t nodes = count_at(graph, "nodes"), saved = 0;
	double seconds;

	if (gmm_query(r->gmm, &info) || gmm_stream_create(r->gmm, NULL, &r->stream))
		return report_failure();
	if (load(r, file, info.device) || replay_bind(r))
		return EXIT_FAILURE;
	seconds = now();
	if (launch(r, count))
		return EXIT_FAILURE;
	seconds = now() - seconds;
	if (r->args->save && save(r, count_at(graph, "bindings"), &saved))
		return EXIT_FAILURE;

	if (r->args->json)
		return print_json(json_pack(
			"{s:s, s:s, s:I, s:I, s:f, s:I, s:I, s:I, s:I, s:b}", "graph",
			string_at(graph, "name"), "device", info.device, "nodes", (json_int_t)nodes,
			"launches", (json_int_t)count, "seconds", seconds, "loaded",
			(json_int_t)r->loaded, "zeroed", (json_int_t)r->zeroed, "kept",
			(json_int_t)r->kept, "saved", (json_int_t)saved, "tested", r->tested));
	print_escaped(stdout, string_at(graph, "name"));
	printf(": %" PRIu64 " launch%s of %zu node%s on %s (%s) in %.6f s: %.1f us each\n", count,
	       count == 1 ? "" : "es", nodes, plural(nodes), info.device, info.model, seconds,
	       seconds / count * 1e6);
	printf("bindings: %zu loaded, %zu zeroed, ", r->loaded, r->zeroed);
	if (r->imported)
		printf("%zu kept from the file, ", r->kept);
	printf("%zu saved\n", saved);
	if (r->has_test)
		puts(r->tested ? "The file's test has passed." : "The file's test was not run.");
	return EXIT_SUCCESS;
}

static int open_checkpoints(struct replay *r)
{
	char **paths = r->args->operands + 1;
	size_t count = 0;

	while (paths[count])
		count++;
	r->checkpoints = or_exit(calloc(count + 1, sizeof(*r->checkpoints)));
	for (size_t i = 0; i < count; i++)
		if (gmm_checkpoint_open(paths[i], &r->checkpoints[i]))
			return report_failure();
	return EXIT_SUCCESS;
}

static int open_and_replay(const struct args *args, const json_t *file)
{
	const json_t *imported = json_object_get(file, "imported");
	struct replay r = { args, .imported = imported, .has_test = flag_at(imported, "test") };
	int status;

	if (count_at(file, "graphs") > 1)
		return usage_error("%s: it has %zu graphs; choose one, as with --graph \"%.100s\"",
				   args->operands[0], count_at(file, "graphs"),
				   string_at(item_at(file, "graphs", 0), "name"));
	if (gmm_open(GMM_OPTS(gmm_opts, .device = args->device), &r.gmm))
		return report_failure();
	status = open_checkpoints(&r);
	if (!status)
		status = replay(&r, file);
	for (size_t i = 0; r.checkpoints[i]; i++)
		gmm_checkpoint_close(r.checkpoints[i]);
	free(r.checkpoints);
	gmm_close(r.gmm);
	return status;
}

int cmd_graph_replay(const struct args *args)
{
	json_t *file = describe_graphs(args);
	int status = file ? open_and_replay(args, file) : EXIT_FAILURE;

	json_decref(file);
	return status;
}
