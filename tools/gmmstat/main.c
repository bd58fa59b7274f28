// SPDX-License-Identifier: MIT
/* Parses the command line, and prints one report or a line of rates for each interval. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <unistd.h>

#include "gmmstat.h"

#define EXIT_USAGE 2
#define MIN_INTERVAL 0.01
#define MAX_INTERVAL 86400

static const char usage[] = "Usage: gmmstat [--pid PID] [--json] [INTERVAL [COUNT]]\n"
			    "       gmmstat [--pid PID] [--json] --events\n"
			    "       gmmstat [--pid PID] --prometheus\n";
static const char help[] =
	"\n"
	"Shows the memory that processes hold through libgmm and gmm.ko: your own, or as\n"
	"root everyone's. It also shows who else pins memory, and the shared cache's\n"
	"entries. With an INTERVAL in seconds, it shows rates, COUNT times.\n"
	"\n"
	"  -p, --pid PID     only this process, in detail and with each of its ranges\n"
	"      --events      follow ranges as they go stale\n"
	"      --json        one JSON object for each sample or event\n"
	"      --prometheus  Prometheus's text format\n"
	"  -h, --help        print this help\n"
	"      --version     print the version\n"
	"\n"
	"HOST and DEVICE are the pools, as used/reserved. STALE counts the ranges that\n"
	"have gone stale. A range's MODE is pinned, watched, or memlock: watched because\n"
	"RLIMIT_MEMLOCK refused the pin (see \"ulimit -l\"). See also gmmstat(1).\n";

struct request {
	uint32_t pid;
	bool json, events, prometheus;
	double interval;
	unsigned long count; /* 0 for no limit */
};

static _Noreturn void bad_usage(const char *problem)
{
	if (problem)
		warnx("%s", problem);
	fputs(usage, stderr);
	exit(EXIT_USAGE);
}

static unsigned long parse_positive(const char *text, const char *problem)
{
	char *end;
	unsigned long number = strtoul(text, &end, 10);

	if (!isdigit((unsigned char)*text) || *end || !number || number > INT32_MAX)
		bad_usage(problem);
	return number;
}

static double parse_interval(const char *text)
{
	char *end;
	double seconds = strtod(text, &end);

	if (*end || !(seconds >= MIN_INTERVAL && seconds <= MAX_INTERVAL))
		bad_usage("INTERVAL is a number of seconds from 0.01 to 86400");
	return seconds;
}

/* getopt_long() accepts any prefix of a name, which a new option could make ambiguous. */
static void reject_abbreviation(char **argv, const char *name)
{
	const char *word = argv[optind - 1 - (optarg == argv[optind - 1])];

	if (strncmp(word + strlen("--"), name, strlen(name)) != 0) {
		warnx("an option is written in full, as --%s", name);
		bad_usage(NULL);
	}
}

static struct request parse(int argc, char **argv)
{
	static const struct option options[] = {
		{ "pid", required_argument, NULL, 'p' },
		{ "events", no_argument, NULL, 'e' },
		{ "json", no_argument, NULL, 'j' },
		{ "prometheus", no_argument, NULL, 'P' },
		{ "help", no_argument, NULL, 'h' },
		{ "version", no_argument, NULL, 'V' },
		{},
	};
	struct request r = {};
	int option, index = -1;

	while ((option = getopt_long(argc, argv, "p:h", options, &index)) != -1) {
		if (index >= 0)
			reject_abbreviation(argv, options[index].name);
		index = -1;
		switch (option) {
		case 'p':
			r.pid = parse_positive(optarg, "--pid takes a process id, such as 1234");
			break;
		case 'e':
			r.events = true;
			break;
		case 'j':
			r.json = true;
			break;
		case 'P':
			r.prometheus = true;
			break;
		case 'h':
			printf("%s%s", usage, help);
			flush_output();
			exit(EXIT_SUCCESS);
		case 'V':
			printf("gmmstat %s\n", gmm_version());
			flush_output();
			exit(EXIT_SUCCESS);
		default:
			bad_usage(NULL);
		}
	}
	if (optind < argc)
		r.interval = parse_interval(argv[optind++]);
	if (optind < argc)
		r.count = parse_positive(argv[optind++], "COUNT is a positive integer");
	if (optind < argc)
		bad_usage("unexpected argument after COUNT");
	if (r.prometheus && (r.json || r.events || r.interval))
		bad_usage(
			"--prometheus goes with no other option but --pid, and takes no INTERVAL");
	if (r.events && r.interval)
		bad_usage("--events takes no INTERVAL");
	return r;
}

/* /proc also accepts a thread's id, but the module knows only processes. */
static void check_pid(uint32_t pid)
{
	uint32_t process = process_of(pid);

	if (kill(pid, 0) && errno == ESRCH)
		errx(EXIT_FAILURE, "there is no process %u", pid);
	if (process != pid)
		errx(EXIT_FAILURE, "%u is a thread of process %u; use --pid %u", pid, process,
		     process);
}

static void take_first(struct sample *sample, uint32_t pid, unsigned int parts)
{
	sample_take(sample, pid, parts);
	if (!pid || !sample_is_empty(sample))
		return;
	sample_free(sample);
	if (sample->bad_pages)
		errx(EXIT_FAILURE, "process %u has counters that are damaged or of another version",
		     pid);
	errx(EXIT_FAILURE, "process %u does not use gmm, or you may not inspect it", pid);
}

static void report(const struct request *r)
{
	struct sample sample;

	take_first(&sample, r->pid,
		   SAMPLE_ENTRIES | (r->pid && !r->prometheus ? SAMPLE_RANGES : 0));
	if (r->prometheus)
		print_prometheus(&sample);
	else if (r->json)
		print_json(&sample);
	else
		print_table(&sample);
	flush_output();
	sample_free(&sample);
}

/* Uses the clock of sample.uptime, so the time spent sampling is part of the interval. */
static void sleep_until(double uptime)
{
	struct timespec until = { (time_t)uptime };

	until.tv_nsec = (long)((uptime - (double)until.tv_sec) * 1e9);
	while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
		;
}

static void report_rates(const struct request *r)
{
	struct sample before, now;

	take_first(&now, r->pid, 0);
	for (unsigned long i = 0; !r->count || i < r->count; i++) {
		if (!r->json) {
			print_rates_heading();
			flush_output();
		}
		before = now;
		sleep_until(before.uptime + r->interval);
		sample_take(&now, r->pid, 0);
		sample_rate(&now, &before);
		sample_free(&before);
		if (r->pid && sample_is_empty(&now)) {
			warnx("process %u has ended, or no longer uses gmm", r->pid);
			break;
		}
		if (r->json)
			print_json(&now);
		else
			print_rates(&now);
		flush_output();
	}
	sample_free(&now);
}

int main(int argc, char **argv)
{
	struct request r;

	/* A netlink socket would take its place, and be sent the report. */
	if (fcntl(STDOUT_FILENO, F_GETFD) < 0)
		err(EXIT_FAILURE, "cannot write the output");
	signal(SIGPIPE, SIG_IGN);
	r = parse(argc, argv);
	if (r.pid)
		check_pid(r.pid);
	if (r.events)
		follow_events(r.pid, r.json ? print_json_event : print_event);
	else if (r.interval)
		report_rates(&r);
	else
		report(&r);
	return EXIT_SUCCESS;
}
