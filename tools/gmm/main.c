// SPDX-License-Identifier: MIT
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli.h"

static const struct command {
	const char *name, *verb; /* a verb is a second word */
	const char *operands, *summary;
	const char *options; /* the letters that stand for them in options.c */
	int least, most; /* operands */
	int (*run)(const struct args *args);
} commands[] = {
	{ "ls", NULL, "PATH", "list the tensors and the metadata", "aj", 1, 1, cmd_ls },
	{ "cat", NULL, "PATH NAME", "write one tensor's raw bytes, row-major", "n", 2, 2, cmd_cat },
	{ "verify", NULL, "PATH", "check the structure and the checksums", "Sj", 1, 1, cmd_verify },
	{ "convert", NULL, "SRC DST", "rewrite a checkpoint, with checksums", "tkusnj", 2, 2,
	  cmd_convert },
	{ "load", NULL, "PATH", "load a checkpoint and report the rate", "dtuncfbj", 1, 1,
	  cmd_load },
	{ "cache", "add", "PATH", "put a checkpoint in the shared cache", "tunfbj", 1, 1,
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
		fprintf(to,
			"PATH is a safetensors file, an index of shards or a model's folder.\n"
			"Add --help to a command for its options. --version gives the release.\n");
		return;
	}
	print_command(to, only);
	print_options(to, only->options);
}

static int bad_usage(const struct command *command, const char *problem, const char *word)
{
	complain("%s%s", problem, word);
	print_usage(stderr, command);
	return EXIT_USAGE;
}

static int run_parsed(const struct command *command, const struct args *args, int count)
{
	if (count < 0) {
		print_usage(stderr, command);
		return EXIT_USAGE;
	}
	if (args->help) {
		print_usage(stdout, command);
		return EXIT_SUCCESS;
	}
	if (count < command->least)
		return bad_usage(command, "too few arguments", "");
	if (count > command->most)
		return bad_usage(command, "unexpected argument ", args->operands[command->most]);
	return command->run(args);
}

static int run(const struct command *command, int argc, char **argv)
{
	struct args args = {};
	int count = parse_options(command->options, argc, argv, &args);
	int status = run_parsed(command, &args, count);

	free(args.keep);
	return status;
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
	if (!strcmp(argv[1], "--version")) {
		printf("gmm %s\n", gmm_version());
		return EXIT_SUCCESS;
	}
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

/* Or the next file to be opened would take the place of one. Writes to them still fail. */
static void fill_closed_streams(void)
{
	for (int fd = 0; fd <= STDERR_FILENO; fd++)
		if (fcntl(fd, F_GETFD) < 0)
			open("/dev/null", O_RDONLY);
}

int main(int argc, char **argv)
{
	int status;

	fill_closed_streams();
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
