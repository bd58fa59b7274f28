// SPDX-License-Identifier: GPL-2.0
/*
 * Asks a CUDA driver what its manuals leave open, and prints a transcript. This process never
 * loads the driver: a child of one that has initialised it could not use it.
 *
 * Each question runs in its own process. Its line starts with KEY or KEY/CASE; pass either to ask
 * only those. The key also names the question's switch, if tests/double/switches.h has one.
 * Questions about CUPTI and PyTorch's graphs are listed but never asked, since this program uses
 * only the driver. In an answer:
 *
 *   ok, INVALID_VALUE         a call's result, without CUDA_ERROR_
 *   old, new, blank           a copy delivered the bytes from before the change, after it, or none
 *   other global/relaxed=     whose capture it was and its mode, then the calling thread's mode;
 *                             listed only if the call was rejected or invalidated the capture
 *   reason=                   the CUgraphExecUpdateResult of a rejected update
 *   SIGSEGV in, a hang in     the call crashed, or took over 10 seconds
 *   not asked:                the driver or the machine lacks something
 *   not asked, setup failed:  this fails the check
 *
 * update.c explains the answers about cuGraphExecUpdate. These lines are the double's:
 *
 *   shared_pages: second=HOST_MEMORY_ALREADY_REGISTERED
 *   register_waits/unregister_in_use: SIGABRT in cuMemHostUnregister
 *   register_kind/hugetlb: not asked: no hugetlb page is free; see vm.nr_hugepages
 */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "process.h"
#include "setup.h"

/* The first process to open a GPU may have to wait for its firmware. */
#define HEAD_TIMEOUT_FACTOR 3

static const char usage[] =
	"Usage: conformance [--timeout SECONDS] [KEY | KEY/CASE]...\n"
	"       conformance [--timeout SECONDS] --head | --hold\n"
	"       conformance --list\n"
	"\n"
	"  --timeout  the limit for each question; 10 by default\n"
	"  --head     print only the transcript's head\n"
	"  --list     print the questions' names\n"
	"  --hold     keep the driver initialised for that long, so that others start sooner\n"
	"\n"
	"The exit status is 1 if there is no GPU to ask, or if a question's setup failed.\n";

static const struct question *const tables[] = {
	process_questions,    registration_questions,	 wait_questions,  memory_questions,
	capture_questions,    relaxed_capture_questions, graph_questions, update_questions,
	graph_save_questions, export_questions,
};

/* Two loops: "break" leaves only the inner one. */
#define for_each_question(question)                                                       \
	for (size_t table = 0; table < ARRAY_SIZE(tables); table++)                       \
		for (const struct question *(question) = tables[table]; (question)->name; \
		     (question)++)

/* NVML is no dependency, so the release is read from the name of the library's file. */
static void answer_release(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	char line[512], release[32];

	while (maps && fgets(line, sizeof(line), maps)) {
		const char *name = strstr(line, "/libcuda.so.");

		if (name && sscanf(name, "/libcuda.so.%31[0-9.]", release) == 1 &&
		    strchr(release, '.')) {
			answer("release %s", release);
			break;
		}
	}
	if (maps)
		fclose(maps);
}

static void ask_driver(int variant)
{
	int version = 0;

	if (driver_symbol("cuda_double_stats"))
		answer("the test double");
	MUST(Init, 0);
	MUST(DriverGetVersion, &version);
	answer("CUDA %d.%d", version / 1000, version % 1000 / 10);
	answer_release();
}

static void ask_card(int variant)
{
	char name[256] = "";

	setup_context();
	MUST(DeviceGetName, name, sizeof(name) - 1, device);
	answer("%s", name);
	answer("compute capability %d.%d",
	       device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
	       device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
}

static void ask_kernel(int variant)
{
	struct utsname system;

	need(!uname(&system), "uname");
	answer("%s %s %s", system.sysname, system.release, system.machine);
}

static bool print_head(unsigned int seconds)
{
	static const struct question head[] = {
		{ "# driver", ask_driver },
		{ "# card", ask_card },
		{ "# kernel", ask_kernel },
	};

	for (size_t i = 0; i < ARRAY_SIZE(head); i++)
		if (question_run(&head[i], HEAD_TIMEOUT_FACTOR * seconds) != ANSWERED)
			return false;
	return true;
}

static bool is_named(const struct question *question, const char *name)
{
	size_t length = strlen(name);

	return !strncmp(question->name, name, length) &&
	       (!question->name[length] || question->name[length] == '/');
}

static bool is_known(const char *name)
{
	for_each_question(question)
		if (is_named(question, name))
			return true;
	return false;
}

static bool is_chosen(const struct question *question, char **names)
{
	for (char **name = names; *name; name++)
		if (is_named(question, *name))
			return true;
	return !*names;
}

static int print_transcript(char **names, unsigned int seconds)
{
	unsigned int counts[NR_OUTCOMES] = {};

	for (char **name = names; *name; name++) {
		if (!is_known(*name)) {
			fprintf(stderr, "conformance: %s: no such question; see --list\n", *name);
			return 2;
		}
	}
	if (!print_head(seconds))
		return EXIT_FAILURE;
	for_each_question(question)
		if (is_chosen(question, names))
			counts[question_run(question, seconds)]++;
	printf("# end: %u answered, %u not asked, %u failed in setup\n", counts[ANSWERED],
	       counts[NOT_ASKED], counts[SETUP_FAILED]);
	return counts[SETUP_FAILED] ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* Creates no context, which would lock other processes out of a GPU in exclusive mode. */
static void hold(int seconds)
{
	MUST(Init, 0);
	sleep(seconds);
	answer("over");
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "timeout", required_argument, NULL, 't' },
		{ "head", no_argument, NULL, 'H' },
		{ "list", no_argument, NULL, 'l' },
		{ "hold", no_argument, NULL, 'k' },
		{ "help", no_argument, NULL, 'h' },
		{ EXEC_OPTION, no_argument, NULL, 'x' },
		{},
	};
	unsigned long seconds = 10;
	int option, mode = 0;
	char *end;

	while ((option = getopt_long(argc, argv, "h", options, NULL)) != -1) {
		switch (option) {
		case 't':
			seconds = strtoul(optarg, &end, 10);
			if (!*end && seconds && seconds <= 3600)
				break;
			fputs("conformance: --timeout takes 1 to 3600 seconds\n", stderr);
			return 2;
		case 'H':
		case 'k':
			mode = option;
			break;
		case 'l':
			for_each_question(question)
				puts(question->name);
			return EXIT_SUCCESS;
		case 'x':
			return after_exec();
		case 'h':
			fputs(usage, stdout);
			return EXIT_SUCCESS;
		default:
			fputs(usage, stderr);
			return 2;
		}
	}
	if (mode == 'k')
		return question_run(&(struct question){ "# hold", hold, seconds }, 2 * seconds) !=
		       ANSWERED;
	if (mode == 'H')
		return print_head(seconds) ? EXIT_SUCCESS : EXIT_FAILURE;
	return print_transcript(argv + optind, seconds);
}
