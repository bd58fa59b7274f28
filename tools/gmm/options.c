// SPDX-License-Identifier: MIT
/* The options of all commands. Each has one name and one meaning, whichever command takes it. */
#include <ctype.h>
#include <getopt.h>

#include "cli.h"

/* Above any character, so that optopt tells a short option from a long one. */
#define FIRST_LONG_OPTION 256
#define bad_option(...) (complain(__VA_ARGS__), -1)

static const struct option_def {
	enum option_bit bit;
	const char *name, *value, *help;
} option_defs[] = {
	{ OPT_ALL, "all", NULL, "every entry, or every storage" },
	{ OPT_VARIANT, "variant", "NAME", "take the weights of this variant, such as fp16" },
	{ OPT_KEY, "key", "KEY", "take only the tensors under KEY, and drop it from their names" },
	{ OPT_DEVICE, "device", "D", "host, cuda or cuda:N" },
	{ OPT_DTYPE, "dtype", "T",
	  "cast float tensors to f64, f32, f16, bf16, f8_e4m3 or f8_e5m2" },
	{ OPT_KEEP, "keep", "PATTERN", "do not cast the tensors that match, such as '*norm*'" },
	{ OPT_SATURATE, "saturate", NULL, "clamp values that are too large for the dtype" },
	{ OPT_SHARD_SIZE, "shard-size", "SIZE",
	  "split into shards of at most SIZE, such as 5G or 512MiB" },
	{ OPT_STRICT, "strict", NULL, "fail unless every tensor has checksums" },
	{ OPT_NO_VERIFY, "no-verify", NULL, "do not verify the data" },
	{ OPT_BUFFERED, "buffered", NULL, "read through the page cache, even if it does not fit" },
	{ OPT_DIRECT, "direct", NULL, "read what is not in the page cache with direct I/O" },
	{ OPT_CACHE, "cache", NULL, "load through the shared cache" },
	{ OPT_FOLDER, "folder", "DIR", "the shared cache's directory, instead of $GMM_SHARED_DIR" },
	{ OPT_BUDGET, "budget", "SIZE",
	  "the shared cache's budget, instead of $GMM_SHARED_BUDGET" },
	{ OPT_GRAPH, "graph", "NAME", "use only this graph of the file" },
	{ OPT_ANY_DEVICE, "any-device", NULL,
	  "accept a graph from another backend or GPU architecture" },
	{ OPT_NO_TEST, "no-test", NULL, "do not run the file's test first" },
	{ OPT_COUNT, "count", "N", "launch it N times" },
	{ OPT_SAVE, "save", "FILE", "save the outputs and the state as a safetensors file" },
	{ OPT_DOT, "dot", NULL, "report in Graphviz's DOT language" },
	{ OPT_REPAIR, "repair", NULL, "renew a stale registration, and let the call go on" },
	{ OPT_REPORT, "report", "FILE", "write the report to FILE" },
	{ OPT_JSON, "json", NULL, "report as JSON" },
	{ OPT_HELP, "help", NULL, NULL },
};

void print_options(FILE *to, unsigned int accepted)
{
	if (accepted)
		fprintf(to, "Options:\n");
	for (const struct option_def *c = option_defs; c->help; c++)
		if (accepted & c->bit)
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

/* Returns 0 unless @text is an integer that JSON can hold. */
static uint64_t parse_count(const char *text)
{
	char *end;
	uint64_t count = strtoull(text, &end, 10);

	return isdigit((unsigned char)*text) && !*end && count <= INT64_MAX ? count : 0;
}

static void add_pattern(struct args *args, const char *pattern)
{
	size_t count = 0;

	while (args->keep && args->keep[count])
		count++;
	args->keep = or_exit(reallocarray(args->keep, count + 2, sizeof(*args->keep)));
	args->keep[count] = pattern;
	args->keep[count + 1] = NULL;
}

/* Applies an option that takes a value. Returns what is wrong with @value, or NULL. */
static const char *set_value(struct args *args, enum option_bit option, const char *value)
{
	static const char bad_size[] = "a size looks like 5G, 100MB or 512MiB, not ";

	switch (option) {
	case OPT_BUDGET:
		return gmm_parse_size(value, &args->budget) ? bad_size : NULL;
	case OPT_COUNT:
		args->count = parse_count(value);
		return args->count ? NULL : "a count is a positive integer, not ";
	case OPT_DEVICE:
		args->device = value;
		return is_device(value) ? NULL : "a device is host, cuda or cuda:N, not ";
	case OPT_DTYPE:
		args->dtype = parse_dtype(value);
		return args->dtype ? NULL : "there is no cast to ";
	case OPT_FOLDER:
		args->folder = value;
		return *value ? NULL : "the name after --folder is empty";
	case OPT_GRAPH:
		args->graph = value;
		return NULL;
	case OPT_KEEP:
		add_pattern(args, value);
		return NULL;
	case OPT_KEY:
		args->key = value;
		return *value ? NULL : "the name after --key is empty";
	case OPT_VARIANT:
		args->variant = value;
		return *value ? NULL : "the name after --variant is empty";
	case OPT_REPORT:
		args->report = value;
		return *value ? NULL : "the name after --report is empty";
	case OPT_SAVE:
		args->save = value;
		return *value ? NULL : "the name after --save is empty";
	case OPT_SHARD_SIZE:
		return gmm_parse_size(value, &args->shard_size) ? bad_size : NULL;
	default:
		return NULL;
	}
}

/* Applies the options in @given that take no value. */
static void set_flags(struct args *args, unsigned int given)
{
	args->all = given & OPT_ALL;
	args->any_device = given & OPT_ANY_DEVICE;
	args->cache = given & OPT_CACHE;
	args->dot = given & OPT_DOT;
	args->help = given & OPT_HELP;
	args->json = given & OPT_JSON;
	args->no_test = given & OPT_NO_TEST;
	args->repair = given & OPT_REPAIR;
	args->strict = given & OPT_STRICT;
	args->load_flags = (given & OPT_NO_VERIFY ? GMM_LOAD_NO_VERIFY : 0) |
			   (given & OPT_SATURATE ? GMM_LOAD_SATURATE : 0) |
			   (given & OPT_BUFFERED ? GMM_LOAD_BUFFERED : 0) |
			   (given & OPT_DIRECT ? GMM_LOAD_DIRECT : 0);
}

/* getopt_long() accepts any prefix of a name, which a new option could make ambiguous. */
static bool is_abbreviated(char **argv, const char *name)
{
	const char *word = argv[optind - 1 - (optarg == argv[optind - 1])];

	return strncmp(word + strlen("--"), name, strlen(name)) != 0;
}

int parse_options(unsigned int accepted, int argc, char **argv, struct args *args)
{
	struct option options[ARRAY_SIZE(option_defs) + 1] = {};
	unsigned int given = 0;
	int found;

	for (size_t i = 0; i < ARRAY_SIZE(option_defs); i++)
		options[i] =
			(struct option){ option_defs[i].name,
					 option_defs[i].value ? required_argument : no_argument,
					 NULL, FIRST_LONG_OPTION + (int)i };
	opterr = 0;
	while (!(given & OPT_HELP) &&
	       (found = getopt_long(argc, argv, accepted & OPT_COMMAND ? "+:h" : ":h", options,
				    NULL)) != -1) {
		const struct option_def *def;
		const char *problem;

		if (found == ':')
			return bad_option("a value must follow %s", argv[optind - 1]);
		if (found == '?' && optopt && optopt < FIRST_LONG_OPTION)
			return bad_option("unknown option -%c", optopt);
		if (found == '?')
			return bad_option("unknown option %s", argv[optind - 1]);
		if (found == 'h') {
			given |= OPT_HELP;
			break;
		}
		def = &option_defs[found - FIRST_LONG_OPTION];
		if (is_abbreviated(argv, def->name))
			return bad_option("an option is written in full, as --%s", def->name);
		if (!((accepted | OPT_HELP) & def->bit))
			return bad_option("this command has no option --%s", def->name);
		given |= def->bit;
		problem = set_value(args, def->bit, optarg);
		if (problem)
			return bad_option("%s%s", problem, optarg);
	}
	set_flags(args, given);
	args->operands = argv + optind;
	return argc - optind;
}
