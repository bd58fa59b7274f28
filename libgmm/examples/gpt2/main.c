// SPDX-License-Identifier: MIT
/*
 * Greedy decoding with GPT-2, from token ids to token ids. To see how a graph is made
 * and used, read decode() here, then step.c and graph.c.
 */
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <string.h>

#include "gpt2.h"

struct request {
	const char *dir, *graph_file;
	uint64_t *prompt;
	uint64_t length, wanted;
};

static void __attribute__((noreturn)) usage(int status)
{
	fputs("Usage: gpt2 MODEL_DIR [--graph FILE] [-n COUNT] TOKEN...\n"
	      "Prints the ids of the tokens that GPT-2 puts after the given ones.\n"
	      "\n"
	      "  MODEL_DIR     holds config.json and the weights, as safetensors\n"
	      "  --graph FILE  replay the graph in FILE; if there is none, capture and save it\n"
	      "  -n COUNT      how many tokens; 32 by default\n",
	      status ? stderr : stdout);
	exit(status);
}

/* A number that is too large becomes UINT64_MAX, which no model accepts. */
static uint64_t number(const char *word)
{
	char *end;
	uint64_t value = strtoull(word, &end, 10);

	if (!isdigit((unsigned char)*word) || *end) {
		fprintf(stderr, "gpt2: \"%s\" is not a whole number\n", word);
		usage(2);
	}
	return value;
}

static void parse(struct request *r, int argc, char **argv)
{
	static const struct option options[] = {
		{ "graph", required_argument, NULL, 'g' },
		{ "help", no_argument, NULL, 'h' },
		{},
	};
	int option;

	while ((option = getopt_long(argc, argv, "hn:", options, NULL)) != -1) {
		if (option == 'g')
			r->graph_file = optarg;
		else if (option == 'n')
			r->wanted = number(optarg);
		else
			usage(option == 'h' ? 0 : 2);
	}
	if (argc - optind < 2 || !r->wanted)
		usage(2);

	r->dir = argv[optind++];
	r->prompt = must(calloc(argc - optind, sizeof(*r->prompt)));
	while (optind < argc)
		r->prompt[r->length++] = number(argv[optind++]);
}

/* The kernels index with the token and the position, and trust both. */
static void check_request(const struct request *r, const struct config *c)
{
	for (uint64_t i = 0; i < r->length; i++)
		if (r->prompt[i] >= c->vocabulary)
			die("token %" PRIu64 " is out of range: this model's ids are 0 to %u",
			    r->prompt[i], c->vocabulary - 1);

	/* The last new token is never fed back, and needs no position. */
	if (r->length > c->positions || r->wanted - 1 > c->positions - r->length)
		die("%" PRIu64 " tokens and %" PRIu64 " new ones are too many for n_positions, %u",
		    r->length, r->wanted, c->positions);
}

static void decode(struct gpt2 *gpt2, struct gmm_graph *graph, const struct request *r)
{
	const struct model *model = &gpt2->model;
	uint64_t steps = r->length + r->wanted - 1;
	int32_t *next;

	check(gmm_address(gpt2->gmm, model->next.id, (void **)&next));
	check(gmm_put(gpt2->stream, &model->position, &(int32_t){ 0 }));

	for (uint64_t i = 0; i < steps; i++) {
		int32_t token = i < r->length ? (int32_t)r->prompt[i] : *next;

		check(gmm_put(gpt2->stream, &model->token, &token));
		if (graph)
			check(gmm_graph_launch(graph, gpt2->stream));
		else
			step_run(gpt2);
		check(gmm_stream_sync(gpt2->stream));

		if (i + 1 < r->length)
			continue;
		if (printf("%d%c", *next, i + 1 < steps ? ' ' : '\n') < 0 || fflush(stdout))
			die("cannot write the tokens: %s", strerror(errno));
	}
}

int main(int argc, char **argv)
{
	static struct request request = { .wanted = 32 };
	static struct gpt2 gpt2;
	struct gmm_graph *graph = NULL;

	parse(&request, argc, argv);
	config_read(&gpt2.model.config, request.dir);
	check_request(&request, &gpt2.model.config);

	check(gmm_open(NULL, &gpt2.gmm));
	check(gmm_stream_create(gpt2.gmm, NULL, &gpt2.stream));
	check(gmm_stream_create(gpt2.gmm, NULL, &gpt2.side));
	kernels_register(&gpt2);
	model_load(gpt2.gmm, &gpt2.model, request.dir);

	if (request.graph_file)
		graph = graph_get(&gpt2, request.graph_file);
	decode(&gpt2, graph, &request);

	gmm_graph_destroy(graph);
	gmm_close(gpt2.gmm);
	model_release(&gpt2.model);
	free(request.prompt);
	return EXIT_SUCCESS;
}
