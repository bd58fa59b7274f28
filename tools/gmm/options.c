// SPDX-License-Identifier: MIT
/* The options of all commands. Each has one name and one meaning, whichever command takes it. */
#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"

/* Above any character, so that optopt tells a short option from a long one. */
#define FIRST_CHOICE 256

static const struct choice {
	char letter;
	const char *name, *value, *help;
} choices[] = {
	{ 'a', "all", NULL, "every entry, or every storage" },
	{ 'd', "device", "D", "host, cuda or cuda:N" },
	{ 't', "dtype", "T", "cast floating tensors to f64, f32, f16, bf16, f8_e4m3 or f8_e5m2" },
	{ 'k', "keep", "PATTERN", "do not cast the tensors that match, such as '*norm*'" },
	{ 'u', "saturate", NULL, "clamp values that are too large for the dtype" },
	{ 's', "shard-size", "SIZE", "split into shards of at most SIZE, such as 5G or 512MiB" },
	{ 'S', "strict", NULL, "fail unless every tensor has checksums" },
	{ 'n', "no-verify", NULL, "do not verify the data" },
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

void print_options(FILE *to, const char *letters)
{
	if (*letters)
		fprintf(to, "Options:\n");
	for (const struct choice *c = choices; c->help; c++)
		if (strchr(letters, c->letter))
			fprintf(to, "  --%s %-*s %s\n", c->name, 15 - (int)strlen(c->name),
				c->value ? c->value : "", c->help);
}

static bool is_device(const char *text)
{
	if (strncmp(text, "cuda:", strlen("cuda:")) != 0)
		return !strcmp(text, "host") || !strcmp(text, "cuda");
	text += strlen("cuda:");
	return *text && !text[strspn(text, "0123456789")];
}

/* 0 unless @text is a number that JSON can hold. */
static uint64_t parse_count(const char *text)
{
	char *end;
	uint64_t count = strtoull(text, &end, 10);

	return isdigit((unsigned char)*text) && !*end && count <= INT64_MAX ? count : 0;
}

static bool add_pattern(struct args *args, const char *pattern)
{
	const char **patterns;
	size_t count = 0;

	while (args->keep && args->keep[count])
		count++;
	patterns = reallocarray(args->keep, count + 2, sizeof(*patterns));
	if (!patterns)
		return false;
	patterns[count] = pattern;
	patterns[count + 1] = NULL;
	args->keep = patterns;
	return true;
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
		return is_device(value) ? NULL : "a device is host, cuda or cuda:N, not ";
	case 'D':
		args->dot = true;
		break;
	case 'f':
		args->folder = value;
		return *value ? NULL : "the name after --folder is empty";
	case 'g':
		args->graph = value;
		break;
	case 'j':
		args->json = true;
		break;
	case 'k':
		return add_pattern(args, value) ? NULL : "out of memory for --keep ";
	case 'n':
		args->load_flags |= GMM_LOAD_NO_VERIFY;
		break;
	case 'o':
		args->save = value;
		return *value ? NULL : "the name after --save is empty";
	case 's':
		return gmm_parse_size(value, &args->shard_size) ? bad_size : NULL;
	case 'S':
		args->strict = true;
		break;
	case 't':
		args->dtype = parse_dtype(value);
		return args->dtype ? NULL : "there is no cast to ";
	case 'u':
		args->load_flags |= GMM_LOAD_SATURATE;
		break;
	}
	return NULL;
}

static int refuse(const char *problem, const char *word)
{
	complain("%s%s", problem, word);
	return -1;
}

/* getopt_long() takes any start of a name, which a new option could make ambiguous. */
static bool is_abbreviated(char **argv, const char *name)
{
	const char *word = argv[optind - 1 - (optarg == argv[optind - 1])];

	return strncmp(word + strlen("--"), name, strlen(name)) != 0;
}

int parse_options(const char *letters, int argc, char **argv, struct args *args)
{
	struct option options[ARRAY_SIZE(choices) + 1] = {};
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
			return refuse("a value must follow ", argv[optind - 1]);
		if (found == '?' && optopt && optopt < FIRST_CHOICE)
			return refuse("unknown option -", (char[]){ optopt, 0 });
		if (found == '?')
			return refuse("unknown option ", argv[optind - 1]);
		choice = found == 'h' ? NULL : &choices[found - FIRST_CHOICE];
		if (choice && is_abbreviated(argv, choice->name))
			return refuse("an option is written in full, as --", choice->name);
		if (!choice || choice->letter == 'h') {
			args->help = true;
			return 0;
		}
		if (!strchr(letters, choice->letter))
			return refuse("this command has no option --", choice->name);
		problem = set_option(args, choice->letter, optarg);
		if (problem)
			return refuse(problem, optarg);
	}
	args->operands = argv + optind;
	return argc - optind;
}
