// SPDX-License-Identifier: MIT
/* The table of commands, their usage text, and what every command does at its start and end. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli.h"

static const struct command {
	const char *name, *verb; /* @verb is the subcommand, or NULL */
	const char *operands, *summary;
	int (*run)(const struct args *args);
	int min_operands, max_operands;
	unsigned int options; /* enum option_bit */
} commands[] = {
	{ "ls", NULL, "PATH", "list the tensors and the metadata", cmd_ls, 1, 1,
	  OPT_VARIANT | OPT_ALL | OPT_JSON },
	{ "cat", NULL, "PATH NAME", "write one tensor's raw bytes, row-major", cmd_cat, 2, 2,
	  OPT_VARIANT | OPT_NO_VERIFY },
	{ "verify", NULL, "PATH", "check the structure and the checksums", cmd_verify, 1, 1,
	  OPT_VARIANT | OPT_STRICT | OPT_JSON },
	{ "convert", NULL, "SRC DST", "rewrite a checkpoint, with checksums", cmd_convert, 2, 2,
	  OPT_VARIANT | OPT_KEY | OPT_DTYPE | OPT_KEEP | OPT_SATURATE | OPT_SHARD_SIZE |
		  OPT_NO_VERIFY | OPT_JSON },
	{ "load", NULL, "PATH", "load a checkpoint and report the rate", cmd_load, 1, 1,
	  OPT_VARIANT | OPT_DEVICE | OPT_DTYPE | OPT_SATURATE | OPT_NO_VERIFY | OPT_BUFFERED |
		  OPT_DIRECT | OPT_CACHE | OPT_FOLDER | OPT_BUDGET | OPT_JSON },
	{ "cache", "add", "PATH", "put a checkpoint in the shared cache", cmd_cache_add, 1, 1,
	  OPT_VARIANT | OPT_DEVICE | OPT_DTYPE | OPT_SATURATE | OPT_NO_VERIFY | OPT_FOLDER |
		  OPT_BUDGET | OPT_JSON },
	{ "cache", "ls", "", "list the shared cache's entries", cmd_cache_ls, 0, 0,
	  OPT_FOLDER | OPT_JSON },
	{ "cache", "rm", "PATH|--all", "evict a checkpoint's entries, or all", cmd_cache_rm, 0, 1,
	  OPT_VARIANT | OPT_ALL | OPT_FOLDER | OPT_JSON },
	{ "cache", "prune", "", "evict stale and over-budget entries", cmd_cache_prune, 0, 0,
	  OPT_FOLDER | OPT_BUDGET | OPT_JSON },
	{ "graph", "show", "FILE", "list a graph file's bindings and nodes", cmd_graph_show, 1, 1,
	  OPT_GRAPH | OPT_DOT | OPT_JSON },
	{ "graph", "replay", "FILE [PATH...]", "launch a graph on checkpoints' tensors",
	  cmd_graph_replay, 1, INT_MAX,
	  OPT_GRAPH | OPT_DEVICE | OPT_ANY_DEVICE | OPT_NO_TEST | OPT_COUNT | OPT_SAVE |
		  OPT_NO_VERIFY | OPT_JSON },
	{ "trace", "stats", "FILE", "report a trace's storages, peak and plan", cmd_trace_stats, 1,
	  1, OPT_ALL | OPT_JSON },
	{ "trace", "fix", "IN OUT", "give each storage of a trace its own id", cmd_trace_fix, 2, 2,
	  OPT_JSON },
	{ "trace", "replay", "FILE", "perform a trace's allocations and frees", cmd_trace_replay, 1,
	  1, OPT_DEVICE | OPT_NO_VERIFY | OPT_JSON },
	{ "trace", "plot", "FILE [HTML]", "plot a trace's storages as an HTML page", cmd_trace_plot,
	  1, 2, 0 },
	{ "watch", NULL, "COMMAND...", "find a program's stale pinned memory", cmd_watch, 1,
	  INT_MAX, OPT_REPAIR | OPT_REPORT | OPT_JSON | OPT_COMMAND },
	{ "doctor", NULL, "[DIR]", "check this machine's setup and suggest fixes", cmd_doctor, 0, 1,
	  OPT_FOLDER | OPT_BUDGET | OPT_JSON },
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
			"PATH is a checkpoint's file, index, directory or URL.\n"
			"Add --help to a command for its options. --version prints the version.\n");
		return;
	}
	print_command(to, only);
	print_options(to, only->options);
}

static int bad_usage(const struct command *command, const char *problem, const char *word)
{
	complain("%s%s", problem, shown(word));
	print_usage(stderr, command);
	return EXIT_USAGE;
}

/*
 * The first operand becomes the variant's file. A conversion chooses in each subdirectory itself.
 */
static int run_on_variant(const struct command *command, struct args *args)
{
	static char located[LOCATION_MAX];

	if (args->variant && args->operands[0] && command->run != cmd_convert) {
		if (gmm_checkpoint_locate(args->operands[0], args->variant, located,
					  sizeof(located)))
			return report_failure();
		args->operands[0] = located;
	}
	return command->run(args);
}

static int run(const struct command *command, int argc, char **argv)
{
	struct args args = {};
	int count = parse_options(command->options, argc, argv, &args), status = EXIT_SUCCESS;

	if (count < 0) {
		print_usage(stderr, command);
		status = EXIT_USAGE;
	} else if (args.help) {
		print_usage(stdout, command);
	} else if (count < command->min_operands) {
		status = bad_usage(command, "too few arguments", "");
	} else if (count > command->max_operands) {
		status = bad_usage(command, "unexpected argument ",
				   args.operands[command->max_operands]);
	} else {
		if (!(command->options & OPT_COMMAND))
			allow_many_files();
		status = run_on_variant(command, &args);
	}
	free(args.keep);
	return status;
}

static bool is_help(const char *word)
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
		return bad_usage(NULL, "a subcommand must follow ", argv[1]);
	if (!is_help(argv[1 + needs_verb]))
		return bad_usage(NULL, "unknown command ", argv[1 + needs_verb]);
	print_usage(stdout, NULL);
	return EXIT_SUCCESS;
}

/* An open checkpoint holds a descriptor for each shard. */
void allow_many_files(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

/* Keeps a later open() from reusing a closed standard stream. Writes to one still fail. */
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
