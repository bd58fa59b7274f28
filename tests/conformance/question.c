// SPDX-License-Identifier: GPL-2.0
/* Runs a question in a child. The answer is in shared memory, so a crash loses none of it. */
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "question.h"

static struct report {
	char text[1024];
	const char *call;
	bool is_setup;
	pid_t finished; /* the process that finished; a question's children share this too */
	enum outcome outcome;
} * report;

static __attribute__((format(printf, 1, 0))) void vappend(const char *format, va_list args)
{
	size_t length = strlen(report->text);

	vsnprintf(report->text + length, sizeof(report->text) - length, format, args);
}

static PRINTF void append(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vappend(format, args);
	va_end(args);
}

static void begin_part(enum outcome outcome)
{
	static const char *const labels[] = { "", "not asked: ", "not asked, setup failed: " };

	append("%s%s", *report->text ? "; " : "", labels[outcome]);
	if (outcome > report->outcome)
		report->outcome = outcome;
}

/* Skips exit handlers: how a driver shuts down is not part of any answer. */
static _Noreturn void finish(void)
{
	report->finished = getpid();
	_exit(EXIT_SUCCESS);
}

#define ADD_PART(outcome, format)       \
	do {                            \
		va_list args;           \
                                        \
		begin_part(outcome);    \
		va_start(args, format); \
		vappend(format, args);  \
		va_end(args);           \
	} while (0)

void answer(const char *format, ...)
{
	ADD_PART(ANSWERED, format);
}

void cannot_ask(const char *format, ...)
{
	ADD_PART(NOT_ASKED, format);
	finish();
}

void setup_failed(const char *format, ...)
{
	ADD_PART(SETUP_FAILED, format);
	finish();
}

void set_current_call(const char *call, bool is_setup)
{
	report->call = call;
	report->is_setup = is_setup;
}

static _Noreturn void die(const char *call)
{
	fprintf(stderr, "conformance: %s: %s\n", call, strerror(errno));
	_exit(EXIT_FAILURE);
}

int fork_child(void)
{
	pid_t pid = fork();

	if (pid < 0)
		die("fork");
	if (!pid)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return pid;
}

const char *describe_status(int wait_status)
{
	static char text[32];

	if (WIFSIGNALED(wait_status))
		snprintf(text, sizeof(text), "SIG%s", sigabbrev_np(WTERMSIG(wait_status)) ?: "RT");
	else
		snprintf(text, sizeof(text), "exit status %d", WEXITSTATUS(wait_status));
	return text;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* Polls, since sandboxed kernels lack pidfds. */
static bool ends_within(pid_t pid, unsigned int seconds, int *status)
{
	double deadline = now() + seconds;

	for (useconds_t delay = 1000; waitpid(pid, status, WNOHANG) != pid;) {
		if (now() > deadline)
			return false;
		usleep(delay);
		if (delay < 100000)
			delay += delay / 16;
	}
	return true;
}

static void ask_in_child(const struct question *question, unsigned int seconds)
{
	pid_t pid = fork_child();
	int status = 0;
	bool ended;

	if (!pid) {
		dup2(STDERR_FILENO, STDOUT_FILENO);
		setrlimit(RLIMIT_CORE, &(struct rlimit){});
		question->ask(question->variant);
		finish();
	}

	ended = ends_within(pid, seconds, &status);
	if (!ended) {
		/* A child that is stuck in the kernel may survive even this, and is abandoned. */
		kill(pid, SIGKILL);
		ends_within(pid, 2, &status);
	}
	if (report->finished == pid)
		return;

	begin_part(report->call && !report->is_setup ? ANSWERED : SETUP_FAILED);
	append("%s in %s", ended ? describe_status(status) : "a hang",
	       report->call ?: "no driver call");
}

enum outcome question_run(const struct question *question, unsigned int seconds)
{
	enum outcome outcome;

	report = mmap(NULL, sizeof(*report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	if (report == MAP_FAILED)
		die("mmap");

	if (question->ask) {
		ask_in_child(question, seconds);
	} else {
		begin_part(NOT_ASKED);
		append("%s", question->why_not);
	}
	printf("%s: %s\n", question->name, report->text);
	if (fflush(stdout))
		die("writing the transcript");

	outcome = report->outcome;
	munmap(report, sizeof(*report));
	return outcome;
}
