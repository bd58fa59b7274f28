/* SPDX-License-Identifier: MIT */
/*
 * gmm doctor. Each check makes a *finding*, which is the JSON object that --json
 * prints; the text is laid out from the same object. No check changes anything.
 */
#ifndef GMM_DOCTOR_H
#define GMM_DOCTOR_H

#include <stdio.h>

#include "cli.h"

enum status {
	OK,
	ABSENT, /* an optional part is not there */
	LIMITED, /* programs run, but slower or with a weaker guarantee */
	FAILED, /* calls that ought to work would fail */
};

/* doctor_finding.c: out of memory, these end the program. */

/* @cause is one word for scripts, and NULL with OK. */
json_t *finding(const char *check, enum status status, const char *cause, const char *summary, ...)
	__attribute__((format(printf, 4, 5)));
void set_consequence(json_t *finding, const char *text);
/* A step of the remedy. @command is NULL where there is none. */
void add_remedy(json_t *finding, const char *advice, const char *command, ...)
	__attribute__((format(printf, 3, 4)));
/* These two take their last argument over. */
void set_fact(json_t *finding, const char *name, json_t *value);
void add_finding(json_t *findings, json_t *finding);
/* null for no limit. */
json_t *bytes_json(uint64_t bytes);
bool has_failed(const json_t *finding);
void print_finding(const json_t *finding);
/* @word as a shell reads it. The result lasts until the next call. */
const char *quoted(const char *word);

/* doctor_system.c */

/* The file's first line, or "" if it cannot be read. */
const char *read_line(const char *path, char *buf, size_t size);
#define line_of(path) read_line(path, (char[128]){}, 128)
/* Puts in @buf the first line for which @wanted is true. */
bool find_line(const char *path, bool (*wanted)(const char *line, const char *arg), const char *arg,
	       char *buf, size_t size);
bool in_container(void);
bool in_user_namespace(void);

json_t *check_memlock(void);
json_t *check_huge_pages(void);

/* doctor_module.c: the module and its node. */
void check_module(json_t *findings);

/* doctor_install.c: why the module is not loaded. */
json_t *explain_unloaded(void);

/* doctor_gpu.c */
/* Returns false if starting the driver would load it, or has hung or crashed. */
bool check_gpus(json_t *findings);
/* What gmm_open() makes of the defaults and the environment. */
json_t *check_context(bool start_driver);

/* doctor_files.c */
/* @name is NULL for the current folder. */
json_t *check_direct_io(const char *name);
json_t *check_shared_cache(const struct gmm_shared_opts *opts);

#endif /* GMM_DOCTOR_H */
