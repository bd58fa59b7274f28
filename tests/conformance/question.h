/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A question is a function that runs in a process of its own and describes what the driver did. It
 * asserts nothing and frees nothing. Its answer contains no address, id or time, so that two
 * transcripts differ only where two drivers do.
 */
#ifndef QUESTION_H
#define QUESTION_H

#include <stdbool.h>
#include <stddef.h>

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define MIB ((size_t)1 << 20)

/**
 * struct question - one line of the transcript
 * @name: "key" or "key/case". Where the double has a switch for it, the key is the switch's name
 * @ask: Runs the question
 * @variant: The argument of @ask
 * @why_not: In place of @ask, why this program cannot ask it
 */
struct question {
	const char *name;
	void (*ask)(int variant);
	int variant;
	const char *why_not;
};

/* Each ends with an empty entry. */
extern const struct question process_questions[], registration_questions[], wait_questions[],
	memory_questions[], capture_questions[], relaxed_capture_questions[], graph_questions[],
	update_questions[], graph_save_questions[], export_questions[];

/* How a question ended. A crash or a hang in the call under test counts as an answer. */
enum outcome {
	ANSWERED,
	NOT_ASKED, /* the driver or the machine lacks something */
	SETUP_FAILED, /* a setup step failed */
	NR_OUTCOMES,
};

/* Runs the question in a child, which is killed after @seconds, and prints its line. */
enum outcome question_run(const struct question *question, unsigned int seconds);

#define PRINTF __attribute__((format(printf, 1, 2)))

/* Adds a part to the answer. */
PRINTF void answer(const char *format, ...);
/* Ends the question as NOT_ASKED. */
PRINTF _Noreturn void cannot_ask(const char *format, ...);
/* Ends the question as SETUP_FAILED. */
PRINTF _Noreturn void setup_failed(const char *format, ...);
/* Names the call in progress, or NULL, in case it never returns. @call is a string literal. */
void set_current_call(const char *call, bool is_setup);

/* Forks a child that dies with its parent. */
int fork_child(void);
/* Returns text such as "exit status 1" or "SIGSEGV", valid until the next call. */
const char *describe_status(int wait_status);

#endif /* QUESTION_H */
