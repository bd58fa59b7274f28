// SPDX-License-Identifier: MIT
#include <ctype.h>
#include <err.h>
#include <getopt.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "gmmstat.h"

#define EXIT_USAGE 2

static const char usage[] = "usage: gmmstat [--pid PID] [--json]\n";
static const char help[] =
	"\n"
	"Shows the memory that processes track through gmm.ko: your own, or as root\n"
	"everyone's.\n"
	"\n"
	"  -p, --pid PID   only this process, and each of its ranges\n"
	"  -j, --json      one JSON object in place of the tables\n"
	"  -h, --help      this text\n"
	"\n"
	"REVALID counts the times that a suspect range was judged, and STALE the ranges\n"
	"that have gone stale. A range's MODE is pinned, watched, or memlock: watched\n"
	"because RLIMIT_MEMLOCK refused the pin (see \"ulimit -l\").\n";

static uint32_t parse_pid(const char *text)
{
	char *end;
	unsigned long pid = strtoul(text, &end, 10);

	if (!isdigit((unsigned char)*text) || *end || !pid || pid > INT32_MAX)
		errx(EXIT_USAGE, "--pid takes a process id, such as 1234");
	return pid;
}

static int report(uint32_t pid, bool json)
{
	struct sample sample;
	const char *problem = sample_take(&sample, pid);
	int status = EXIT_FAILURE;

	if (problem) {
		warnx("cannot ask the module: %s", problem);
	} else if (pid && !sample.nr_processes) {
		warnx("process %u does not have /dev/gmm open, or is not yours to inspect", pid);
	} else if (!json) {
		print_table(&sample);
		status = EXIT_SUCCESS;
	} else if (print_json(&sample)) {
		warn("cannot write the report");
	} else {
		status = EXIT_SUCCESS;
	}
	sample_free(&sample);

	if (status == EXIT_SUCCESS && (fflush(stdout) || ferror(stdout)))
		err(EXIT_FAILURE, "cannot write the report");
	return status;
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "pid", required_argument, NULL, 'p' },
		{ "json", no_argument, NULL, 'j' },
		{ "help", no_argument, NULL, 'h' },
		{},
	};
	bool json = false;
	uint32_t pid = 0;
	int option;

	while ((option = getopt_long(argc, argv, "p:jh", options, NULL)) != -1) {
		switch (option) {
		case 'p':
			pid = parse_pid(optarg);
			break;
		case 'j':
			json = true;
			break;
		case 'h':
			printf("%s%s", usage, help);
			return EXIT_SUCCESS;
		default:
			fputs(usage, stderr);
			return EXIT_USAGE;
		}
	}
	if (optind < argc) {
		fputs(usage, stderr);
		return EXIT_USAGE;
	}
	return report(pid, json);
}
