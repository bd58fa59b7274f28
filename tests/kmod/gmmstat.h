/* SPDX-License-Identifier: GPL-2.0 */
/* Runs the gmmstat of the same build. */
#ifndef TESTS_KMOD_GMMSTAT_H
#define TESTS_KMOD_GMMSTAT_H

#include <stdio.h>

#include <jansson.h>

#include "util.h"

#define ARGS(...) ((const char *[]){ "gmmstat", __VA_ARGS__, NULL })

/* A running gmmstat. Its stdout and stderr both go to @out. */
struct gmmstat {
	pid_t pid;
	FILE *out;
};

/* Starts gmmstat as @uid, unless that is 0. */
struct gmmstat gmmstat_start(uid_t uid, const char *const *args);
/* Returns the next line, valid until the next gmmstat_line() or gmmstat_finish(). */
const char *gmmstat_line(struct gmmstat run);
/* Returns the remaining output, valid as long as a line is. gmmstat must exit with @status. */
const char *gmmstat_finish(struct gmmstat run, int status);

const char *gmmstat_text(const char *const *args);
/* Returns a sample, valid until the next call. */
json_t *gmmstat_json(uid_t uid, const char *const *args);
const char *pid_option(pid_t pid);

/* Returns NULL if the sample does not list @pid. */
json_t *process_in(json_t *sample, pid_t pid);
size_t processes_in(json_t *sample);
/* The key must be there. */
json_int_t number(json_t *object, const char *key);
const char *string(json_t *object, const char *key);
size_t widest_line(const char *text);

#endif /* TESTS_KMOD_GMMSTAT_H */
