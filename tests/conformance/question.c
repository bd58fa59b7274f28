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

static struct sheet {
	char text[1024];
	const char *call;
	bool sets_scene;
	pid_t finished; /* who has; a question's own children write here too */
	enum outcome outcome;
} * sheet;

static __attribute__((format(printf, 1, 0))) void vappend(const char *format, va_list args)
{
	size_t length = strlen(sheet->text);

	vsnprintf(sheet->text + length, sizeof(sheet->text) - length, format, args);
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

	append("%s%s", *sheet->text ? "; " : "", labels[outcome]);
	if (outcome > sheet->outcome)
		sheet->outcome = outcome;
}

/* Without exit handlers: how a driver shuts down is no part of any answer. */
static _Noreturn void finish(void)
{
	sheet->finished = getpid();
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

void broken(const char *format, ...)
{
	ADD_PART(BROKEN, format);
	finish();
}

void now_calling(const char *call, bool sets_scene)
{
	sheet->call = call;
	sheet->sets_scene = sets_scene;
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

const char *ending(int wait_status)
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

	for (useconds_t nap = 1000; waitpid(pid, status, WNOHANG) != pid;) {
		if (now() > deadline)
			return false;
		usleep(nap);
		if (nap < 100000)
			nap += nap / 16;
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
		/* One that is stuck in the kernel may not die even so, and is left behind. */
		kill(pid, SIGKILL);
		ends_within(pid, 2, &status);
	}
	if (sheet->finished == pid)
		return;

	begin_part(sheet->call && !sheet->sets_scene ? ANSWERED : BROKEN);
	append("%s in %s", ended ? ending(status) : "a hang", sheet->call ?: "no driver call");
}

enum outcome question_run(const struct question *question, unsigned int seconds)
{
	enum outcome outcome;

	sheet = mmap(NULL, sizeof(*sheet), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	if (sheet == MAP_FAILED)
		die("mmap");

	if (question->ask) {
		ask_in_child(question, seconds);
	} else {
		begin_part(NOT_ASKED);
		append("%s", question->why_not);
	}
	printf("%s: %s\n", question->name, sheet->text);
	if (fflush(stdout))
		die("writing the transcript");

	outcome = sheet->outcome;
	munmap(sheet, sizeof(*sheet));
	return outcome;
}
