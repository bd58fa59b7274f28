// SPDX-License-Identifier: GPL-2.0
/*
 * Runs the clients under "gmm watch", with whichever driver the loader finds. GMM_WATCH_CLIENTS names
 * them; see build.mk. The hazards are a table, so this does not use the kselftest harness.
 */
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>

#include <jansson.h>
#include <kselftest.h>

#include "../kmod/hazards.h"
#include "../kmod/util.h"
#include "api.h"

#define EXIT_FAULT 3
/* Every client meets these. The first client meets the others too. */
#define MAIN_HAZARDS " C1 C3 C4 C7 C19 "

#define CHECK(condition)                                                       \
	do {                                                                   \
		if (!(condition)) {                                            \
			ksft_print_msg("line %d: %s\n", __LINE__, #condition); \
			return false;                                          \
		}                                                              \
	} while (0)

static char output[1 << 16]; /* of the last command's stderr */
static json_t *report; /* its stdout */

/* Returns the exit status of a shell command, in which $gmm and $client are set. */
static int __attribute__((format(printf, 1, 2))) run(const char *format, ...)
{
	const int out = make_memfd(0), errors = make_memfd(0);
	char command[256];
	va_list list;
	pid_t child;
	int status;

	va_start(list, format);
	vsnprintf(command, sizeof(command), format, list);
	va_end(list);
	fflush(stdout);
	child = fork();
	if (!child) {
		MUST(dup2(out, STDOUT_FILENO) >= 0 && dup2(errors, STDERR_FILENO) >= 0);
		MUST(!execl("/bin/sh", "sh", "-c", command, NULL));
	}
	status = wait_for(child);
	memset(output, 0, sizeof(output));
	MUST(pread(errors, output, sizeof(output) - 1, 0) >= 0 && !lseek(out, 0, SEEK_SET));
	json_decref(report);
	report = json_loadfd(out, 0, NULL);
	close(out);
	close(errors);
	return status;
}

static void result(bool passed, const char *client, const char *what, const char *hazard)
{
	char *rest = output;

	while (!passed && rest)
		ksft_print_msg("%s\n", strsep(&rest, "\n"));
	ksft_test_result(passed, "%s: %s%s%s\n", client, what, *hazard ? " after " : "", hazard);
}

static json_int_t number(json_t *object, const char *key)
{
	json_t *value = json_object_get(object, key);

	return json_is_integer(value) ? json_integer_value(value) : -1;
}

static bool is(json_t *object, const char *key, const char *text)
{
	return !strcmp(json_string_value(json_object_get(object, key)) ?: "", text);
}

static size_t count(const char *key)
{
	MUST(json_is_array(json_object_get(report, key)));
	return json_array_size(json_object_get(report, key));
}

static json_t *first(const char *key)
{
	return json_array_get(json_object_get(report, key), 0);
}

static bool comes_from(json_t *call, const char *function)
{
	json_t *frame;
	size_t i;

	json_array_foreach(json_object_get(call, "stack"), i, frame)
		if (is(frame, "function", function))
			return number(frame, "line") > 0;
	return false;
}

static bool has_module(void)
{
	return !access("/dev/gmm", R_OK);
}

static bool correct_program_is_counted(void)
{
	CHECK(run("\"$client\" correct") == 0);
	CHECK(run("\"$gmm\" watch --json -- \"$client\" correct") == 0 && !*output);
	CHECK(number(report, "pins") >= 4 && number(report, "processes") == 1);
	CHECK(number(report, "peak_pinned_bytes") == 3 * MIB);
	CHECK(!count("faults") && !count("uncertain") && !count("never_unregistered"));
	CHECK(has_module() || strstr(json_string_value(first("warnings")) ?: "", "without gmm.ko"));
	return true;
}

static bool leak_is_named(void)
{
	CHECK(run("\"$gmm\" watch --json -- \"$client\" leak") == 0);
	CHECK(count("never_unregistered") == 1 &&
	      number(first("never_unregistered"), "count") == 2);
	CHECK(number(first("never_unregistered"), "bytes") == 2 * MIB);
	CHECK(comes_from(first("never_unregistered"), "pin_buffer"));
	CHECK(run("\"$gmm\" watch -- \"$client\" leak") == 0);
	CHECK(strstr(output, "in 2 ranges, by cuMemHostRegister") &&
	      strstr(output, " pin_buffer at "));
	return true;
}

static bool children_are_followed(void)
{
	CHECK(run("\"$gmm\" watch --json -- sh -c '\"$client\" leak; \"$client\" correct & exit 9'") ==
	      9);
	CHECK(number(report, "processes") == 2 && number(report, "status") == 9);
	CHECK(number(report, "peak_pinned_bytes") == 3 * MIB);
	return true;
}

static bool is_caught(const char *use, const char *code, bool repair)
{
	const bool blocked = !strcmp(use, "register");
	json_t *fault;

	CHECK(run("\"$gmm\" watch --json %s -- \"$client\" %s %s", repair ? "--repair" : "", use,
		  code) == EXIT_FAULT);
	CHECK(number(report, "status") == (repair ? 0 : CLIENT_CALL_FAILED));
	fault = first("faults");
	CHECK(count("faults") == 1 && number(fault, "count") == 1);
	CHECK(is(fault, "kind", blocked ? "registration" : "use"));
	CHECK(json_is_true(json_object_get(fault, "repaired")) == repair);
	CHECK(strcmp(code, "C1") != 0 || is(fault, "cause", "unmapped"));
	CHECK(strcmp(code, "C4") != 0 || is(fault, "cause", "replaced"));
	CHECK(comes_from(fault, blocked ? "pin_buffer" : "use_buffer"));
	CHECK(comes_from(json_object_get(fault, "pin"), "pin_buffer"));
	/* The program has registered the range twice, and unregistered it once. */
	CHECK(!repair || count("never_unregistered") == blocked);
	return true;
}

/* @status is the client's, when it runs alone. */
static bool hazard_is_judged(const struct hazard *hazard, const char *use, const char *code,
			     int status)
{
	if (hazard->real) {
		/* C13 has the same pages, but an unmap is final. */
		CHECK(!strcmp(code, "C13") ||
		      status == (strcmp(use, "register") != 0 ? CLIENT_WRONG_BYTES :
								CLIENT_CALL_FAILED));
		return is_caught(use, code, false) && is_caught(use, code, true);
	}
	CHECK(status == 0);
	CHECK(run("\"$gmm\" watch --json -- \"$client\" %s %s", use, code) == 0 && !*output);
	CHECK(number(report, "pins") == 1);
	CHECK(!count("faults") && !count("uncertain") && !count("warnings"));
	return true;
}

static void try_hazard(const char *client, const struct hazard *hazard, bool thorough)
{
	static const char *const uses[] = { "upload", "download", "graph", "register" };
	char code[8], spaced[12];
	bool main_one;

	snprintf(code, sizeof(code), "%.*s", (int)strcspn(hazard->name, " "), hazard->name);
	snprintf(spaced, sizeof(spaced), " %s ", code);
	main_one = strstr(MAIN_HAZARDS, spaced);
	for (int i = 0;
	     i < (main_one && (thorough || hazard == hazards) ? 4 : main_one || thorough); i++) {
		const int status = run("\"$client\" %s %s", uses[i], code);

		if (status == CLIENT_SKIPPED)
			ksft_test_result_skip("%s: %s: %s", client, hazard->name, output);
		else
			result(hazard_is_judged(hazard, uses[i], code, status), client, uses[i],
			       hazard->name);
	}
}

static void set_path(const char *variable, const char *name)
{
	char self[PATH_MAX], path[2 * PATH_MAX];

	MUST(realpath("/proc/self/exe", self));
	snprintf(path, sizeof(path), "%s/%s", dirname(self), name);
	MUST(!setenv(variable, path, 1));
}

/* The statuses are the program's own, without and with --repair. */
static const struct corner_case {
	const char *name;
	int status[2];
	bool fault;
} corner_cases[] = {
	{ "io_uring", { 0, 0 } },
	{ "uncertain", { 0, 0 } },
	{ "capture", { CLIENT_CALL_FAILED, CLIENT_CALL_FAILED }, true },
	{ "threads", { CLIENT_CALL_FAILED, 0 }, true },
	{ "allocation", { CLIENT_CALL_FAILED, 0 }, true },
	{ "box", { CLIENT_CALL_FAILED, 0 }, true },
	{ "update", { CLIENT_CALL_FAILED, 0 }, true },
};

static bool corner_case_passes(const struct corner_case *c)
{
	for (int repair = 0; repair < 2; repair++) {
		run("\"$gmm\" watch --json %s -- \"$client\" %s", repair ? "--repair" : "",
		    c->name);
		CHECK(number(report, "status") == c->status[repair] && count("faults") == c->fault);
		CHECK(count("uncertain") == !strcmp(c->name, "uncertain"));
	}
	return true;
}

static void try_corner_cases(void)
{
	set_path("client", "corner_cases");
	if (!has_module() || !in_guest()) {
		ksft_test_result_skip("the corner cases need the double in a guest\n");
		return;
	}
	for (size_t i = 0; i < sizeof(corner_cases) / sizeof(*corner_cases); i++)
		result(corner_case_passes(&corner_cases[i]), "corner case", corner_cases[i].name,
		       "");
}

int main(void)
{
	char *clients = strdupa(getenv("GMM_WATCH_CLIENTS") ?: "linked lookup runtime"), *client;

	ksft_print_header();
	set_path("gmm", "../../bin/gmm");
	for (bool thorough = true; (client = strsep(&clients, " ")); thorough = false) {
		set_path("client", client);
		result(correct_program_is_counted(), client, "a correct program is counted", "");
		result(leak_is_named(), client, "a leak is named", "");
		result(children_are_followed(), client, "children are followed", "");
		for (size_t i = 0; has_module() && i < nr_hazards; i++)
			try_hazard(client, &hazards[i], thorough);
		if (!has_module())
			ksft_test_result_skip("%s: the hazards need the module\n", client);
	}
	try_corner_cases();
	ksft_set_plan(ksft_test_num());
	return ksft_get_fail_cnt() ? KSFT_FAIL : KSFT_PASS;
}
