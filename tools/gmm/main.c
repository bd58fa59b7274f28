// SPDX-License-Identifier: MIT
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

static const struct command {
	const char *name, *usage, *summary;
	const char *options; /* the letters that stand for them below */
	int operands;
	int (*run)(const struct args *args);
} commands[] = {
	{ "ls", "PATH [--json]", "list a file's tensors", "j", 1, cmd_ls },
	{ "cat", "PATH NAME", "write one tensor's raw bytes, row-major", "", 2, cmd_cat },
	{ "load", "PATH [--device host|cuda[:N]] [--json]", "load a file and report the rate", "dj",
	  1, cmd_load },
	{},
};

static const struct option options[] = {
	{ "device", required_argument, NULL, 'd' },
	{ "help", no_argument, NULL, 'h' },
	{ "json", no_argument, NULL, 'j' },
	{},
};

static void print_usage(FILE *to, const struct command *only)
{
	fprintf(to, "Usage:\n");
	for (const struct command *c = commands; c->name; c++)
		if (!only || c == only)
			fprintf(to, "  gmm %s %s\n      %s\n", c->name, c->usage, c->summary);
}

static int bad_usage(const struct command *command, const char *problem, const char *word)
{
	fprintf(stderr, "gmm: %s", problem);
	print_escaped(stderr, word);
	fputc('\n', stderr);
	print_usage(stderr, command);
	return EXIT_USAGE;
}

static int run(const struct command *command, int argc, char **argv)
{
	struct args args = {};
	int letter, which;

	opterr = 0;
	while ((letter = getopt_long(argc, argv, ":h", options, &which)) != -1) {
		if (letter == 'h') {
			print_usage(stdout, command);
			return EXIT_SUCCESS;
		}
		if (letter == ':')
			return bad_usage(command, "a value must follow ", argv[optind - 1]);
		if (letter == '?' && optopt && !strchr("hj", optopt))
			return bad_usage(command, "unknown option -", (char[]){ optopt, 0 });
		if (letter == '?')
			return bad_usage(command, "unknown option ", argv[optind - 1]);
		if (!strchr(command->options, letter))
			return bad_usage(command, "this command has no option --",
					 options[which].name);
		if (letter == 'd')
			args.device = optarg;
		else
			args.json = true;
	}
	if (argc - optind < command->operands)
		return bad_usage(command, "too few arguments", "");
	if (argc - optind > command->operands)
		return bad_usage(command, "unexpected argument ", argv[optind + command->operands]);
	args.operands = argv + optind;
	return command->run(&args);
}

static int dispatch(int argc, char **argv)
{
	if (argc < 2)
		return bad_usage(NULL, "a command is needed", "");
	if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
		print_usage(stdout, NULL);
		return EXIT_SUCCESS;
	}
	for (const struct command *c = commands; c->name; c++)
		if (!strcmp(argv[1], c->name))
			return run(c, argc - 1, argv + 1);
	return bad_usage(NULL, "unknown command ", argv[1]);
}

int main(int argc, char **argv)
{
	int status = dispatch(argc, argv);

	if (fflush(stdout) || ferror(stdout)) {
		perror("gmm: cannot write the output");
		return EXIT_FAILURE;
	}
	return status;
}
