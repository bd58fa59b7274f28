/* SPDX-License-Identifier: MIT */
/*
 * gmm watch. run.c runs the command with libgmm_watch.so preloaded, and receives its messages.
 * events.c keeps the account, symbols.c names the frames of a stack, and report.c prints.
 */
#ifndef GMM_WATCH_H
#define GMM_WATCH_H

#include <sys/types.h>

#include "cli.h"
#include "protocol.h"

struct watch {
	FILE *out; /* for the text */
	json_t *sites; /* where pins are made, by call and stack */
	json_t *faults, *uncertain; /* by cause, site, call and stack */
	json_t *warnings; /* the keys */
	uint64_t pins, processes;
	int64_t pinned, peak;
};

struct watched_process {
	pid_t pid;
	json_t *pins; /* by number */
};

/* events.c */
void watch_init(struct watch *watch, FILE *out);
void watch_release(struct watch *watch);
/* @length is that of the message's text. */
void watch_handle(struct watch *watch, struct watched_process *process,
		  const struct watch_message *message, size_t length);
void watch_process_ended(struct watch *watch, struct watched_process *process);
/* Returns the frames of a site's stack. */
json_t *site_stack(json_t *site);

/* symbols.c */
/* Returns the frames of a stack from a message, as an array of objects. */
json_t *symbolize(const char *stack, size_t length);
void symbols_release(void);

/* report.c */
void print_fault(FILE *to, json_t *fault);
void print_summary(const struct watch *watch);
/* @status is the command's, from wait(). */
json_t *summary_json(const struct watch *watch, int status);

static inline json_int_t get_integer(const json_t *object, const char *key)
{
	return json_integer_value(json_object_get(object, key));
}

static inline const char *get_string(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

#endif /* GMM_WATCH_H */
