// SPDX-License-Identifier: MIT
#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "cli.h"

static const struct command {
	const char *name, *verb; /* a verb is a second word */
	const char *operands, *summary;
	const char *options; /* the letters that stand for them below */
	int least, most; /* operands */
	int (*run)(const struct args *args);
} commands[] = {
	{ "ls", NULL, "PATH", "list the tensors and the metadata", "aj", 1, 1, cmd_ls },
	{ "cat", NULL, "PATH NAME", "write one tensor's raw bytes, row-major", "n", 2, 2, cmd_cat },
	{ "verify", NULL, "PATH", "check the structure and the checksums", "Sj", 1, 1, cmd_verify },
	{ "convert", NULL, "SRC DST", "rewrite a checkpoint, with checksums", "tsnj", 2, 2,
	  cmd_convert },
	{ "load", NULL, "PATH", "load a checkpoint and report the rate", "dtncfbj", 1, 1,
	  cmd_load },
	{ "cache", "add", "PATH", "put a checkpoint in the shared cache", "tnfbj", 1, 1,
	  cmd_cache_add },
	{ "cache", "ls", "", "list the shared cache's entries", "fj", 0, 0, cmd_cache_ls },
	{ "cache", "rm", "PATH|--all", "evict a checkpoint's entries, or all", "afj", 0, 1,
	  cmd_cache_rm },
	{ "cache", "prune", "", "evict what is stale or over the budget", "fbj", 0, 0,
	  cmd_cache_prune },
	{ "graph", "show", "FILE", "list a graph file's bindings and nodes", "gDj", 1, 1,
	  cmd_graph_show },
	{ "graph", "replay", "FILE [PATH...]", "launch a graph on checkpoints' tensors", "gdATConj",
	  1, INT_MAX, cmd_graph_replay },
	{ "trace", "stats", "FILE", "report a trace's storages, peak and plan", "aj", 1, 1,
	  cmd_trace_stats },
	{ "trace", "fix", "IN OUT", "give each storage of a trace its own id", "j", 2, 2,
	  cmd_trace_fix },
	{ "trace", "replay", "FILE", "perform a trace's allocations and frees", "dnj", 1, 1,
	  cmd_trace_replay },
	{ "trace", "plot", "FILE [HTML]", "draw a trace's storages on one page", "", 1, 2,
	  cmd_trace_plot },
	{ "doctor", NULL, "[DIR]", "say what works here, and how to get the rest", "fbj", 0, 1,
	  cmd_doctor },
};

static const struct choice {
	char letter;
	const char *name, *value, *help;
} choices[] = {
	{ 'a', "all", NULL, "leave nothing out" },
	{ 'd', "device", "D", "host, cuda or cuda:N" },
	{ 't', "dtype", "T", "cast floating tensors to f64, f32, f16, bf16, f8_e4m3 or f8_e5m2" },
	{ 's', "shard-size", "SIZE", "split into shards of at most SIZE, such as 5G or 512MiB" },
	{ 'S', "strict", NULL, "fail unless every tensor has checksums" },
	{ 'n', "no-verify", NULL, "ignore the checksums, or leave out a trace replay's stamps" },
	{ 'c', "cache", NULL, "go through the shared cache" },
	{ 'f', "folder", "DIR", "the shared cache's folder, instead of $GMM_SHARED_DIR" },
	{ 'b', "budget", "SIZE", "the shared cache's budget, instead of $GMM_SHARED_BUDGET" },
	{ 'g', "graph", "NAME", "only this one of the file's graphs" },
	{ 'A', "any-device", NULL, "accept a graph from another backend or GPU architecture" },
	{ 'T', "no-test", NULL, "do not run the file's test first" },
	{ 'C', "count", "N", "launch it N times" },
	{ 'o', "save", "FILE", "save the outputs and the state as a safetensors file" },
	{ 'D', "dot", NULL, "report in Graphviz's language" },
	{ 'j', "json", NULL, "report as JSON" },
	{ 'h', "help", NULL, NULL },
};

static void print_command(FILE *to, const struct command *c)
{
	char line[64];

	snprintf(line, sizeof(line), "%s%s%s %s", c->name, c->verb ? " " : "",
		 c->verb ? c->verb : "", c->operands);
	fprintf(to, "  gmm %-27s %s\n", line, c->summary);
}

static void print_usage(FILE *to, const struct command *only)
{
	fprintf(to, "Usage:\n");
	if (!only) {
		for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
			print_command(to, &commands[i]);
		fprintf(to, "PATH is a safetensors file, an index of shards or a model's folder.\n"
			    "Add --help to a command for its options.\n");
		return;
	}
	print_command(to, only);
	fprintf(to, "Options:\n");
	for (const struct choice *c = choices; c->help; c++)
		if (strchr(only->options, c->letter))
			fprintf(to, "  --%s %-*s %s\n", c->name, 15 - (int)strlen(c->name),
				c->value ? c->value : "", c->help);
}

static int bad_usage(const struct command *command, const char *problem, const char *word)
{
	complain("%s%s", problem, word);
	print_usage(stderr, command);
	return EXIT_USAGE;
}

/* 0 unless @text is a number that JSON can hold. */
static uint64_t parse_count(const char *text)
{
	char *end;
	uint64_t count = strtoull(text, &end, 10);

	return isdigit((unsigned char)*text) && !*end && count <= INT64_MAX ? count : 0;
}

/* Returns what is wrong with @value, or NULL. */
static const char *set_option(struct args *args, char letter, const char *value)
{
	static const char bad_size[] = "a size looks like 5G, 100MB or 512MiB, not ";

	switch (letter) {
	case 'a':
		args->all = true;
		break;
	case 'A':
		args->any_device = true;
		break;
	case 'T':
		args->no_test = true;
		break;
	case 'b':
		return gmm_parse_size(value, &args->budget) ? bad_size : NULL;
	case 'c':
		args->cache = true;
		break;
	case 'C':
		args->count = parse_count(value);
		return args->count ? NULL : "a count is a whole number from 1, not ";
	case 'd':
		args->device = value;
		break;
	case 'D':
		args->dot = true;
		break;
	case 'f':
		args->folder = value;
		break;
	case 'g':
		args->graph = value;
		break;
	case 'j':
		args->json = true;
		break;
	case 'n':
		args->load_flags |= GMM_LOAD_NO_VERIFY;
		break;
	case 'o':
		args->save = value;
		break;
	case 's':
		return gmm_parse_size(value, &args->shard_size) ? bad_size : NULL;
	case 'S':
		args->strict = true;
		break;
	case 't':
		args->dtype = parse_dtype(value);
		return args->dtype ? NULL : "there is no cast to ";
	}
	return NULL;
}

static int run(const struct command *command, int argc, char **argv)
{
	/* Above any character, so that optopt tells a short option from a long one. */
	enum {
		FIRST_CHOICE = 256
	};
	struct option options[ARRAY_SIZE(choices) + 1] = {};
	struct args args = {};
	int found;

	for (size_t i = 0; i < ARRAY_SIZE(choices); i++)
		options[i] = (struct option){ choices[i].name,
					      choices[i].value ? required_argument : no_argument,
					      NULL, FIRST_CHOICE + (int)i };
	opterr = 0;
	while ((found = getopt_long(argc, argv, ":h", options, NULL)) != -1) {
		const struct choice *choice;
		const char *problem;

		if (found == ':')
			return bad_usage(command, "a value must follow ", argv[optind - 1]);
		if (found == '?' && optopt && optopt < FIRST_CHOICE)
			return bad_usage(command, "unknown option -", (char[]){ optopt, 0 });
		if (found == '?')
			return bad_usage(command, "unknown option ", argv[optind - 1]);
		choice = found == 'h' ? NULL : &choices[found - FIRST_CHOICE];
		if (!choice || choice->letter == 'h') {
			print_usage(stdout, command);
			return EXIT_SUCCESS;
		}
		if (!strchr(command->options, choice->letter))
			return bad_usage(command, "this command has no option --", choice->name);
		problem = set_option(&args, choice->letter, optarg);
		if (problem)
			return bad_usage(command, problem, optarg);
	}
	if (argc - optind < command->least)
		return bad_usage(command, "too few arguments", "");
	if (argc - optind > command->most)
		return bad_usage(command, "unexpected argument ", argv[optind + command->most]);
	args.operands = argv + optind;
	return command->run(&args);
}

static bool asks_for_help(const char *word)
{
	return !strcmp(word, "--help") || !strcmp(word, "-h") || !strcmp(word, "help");
}

static int dispatch(int argc, char **argv)
{
	bool needs_verb = false;

	if (argc < 2)
		return bad_usage(NULL, "a command is needed", "");
	for (const struct command *c = commands; c < commands + ARRAY_SIZE(commands); c++) {
		if (strcmp(argv[1], c->name) != 0)
			continue;
		if (!c->verb)
			return run(c, argc - 1, argv + 1);
		if (argc > 2 && !strcmp(argv[2], c->verb))
			return run(c, argc - 2, argv + 2);
		needs_verb = true;
	}
	if (needs_verb && argc == 2)
		return bad_usage(NULL, "a second word must follow ", argv[1]);
	if (!asks_for_help(argv[1 + needs_verb]))
		return bad_usage(NULL, "unknown command ", argv[1 + needs_verb]);
	print_usage(stdout, NULL);
	return EXIT_SUCCESS;
}

/* An open checkpoint holds a descriptor for each shard. */
static void allow_many_files(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

int main(int argc, char **argv)
{
	int status;

	allow_many_files();
	status = dispatch(argc, argv);

	/* A shell stops its script only for a command that died of the signal. */
	if (status && caught_signal())
		raise(caught_signal());
	if (fflush(stdout) || ferror(stdout)) {
		perror("gmm: cannot write the output");
		return EXIT_FAILURE;
	}
	return status;
}
