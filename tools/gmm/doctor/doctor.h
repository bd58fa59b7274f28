/* SPDX-License-Identifier: MIT */
/*
 * Each check of gmm doctor returns a *finding*: the JSON object that --json prints, from which
 * the text report is formatted too. No check changes anything on the machine.
 */
#ifndef GMM_DOCTOR_H
#define GMM_DOCTOR_H

#include "cli.h"

enum status {
	OK,
	ABSENT, /* an optional part is not there */
	LIMITED, /* programs run, but slower or with a weaker guarantee */
	FAILED, /* calls that ought to work would fail */
};

/* finding.c: its functions exit if they run out of memory. */

/* Returns a new finding. @cause is one word for scripts, or NULL if @status is OK. */
json_t *finding(const char *check, enum status status, const char *cause, const char *summary, ...)
	__attribute__((format(printf, 4, 5)));
void set_consequence(json_t *finding, const char *text);
/* Adds a step to the remedy. @command may be NULL. */
void add_remedy(json_t *finding, const char *advice, const char *command, ...)
	__attribute__((format(printf, 3, 4)));
/* Takes ownership of @value. */
void set_fact(json_t *finding, const char *name, json_t *value);
/* Returns JSON's null for a value that means "unlimited". */
json_t *bytes_json(uint64_t bytes);
bool has_failed(const json_t *finding);
void print_finding(const json_t *finding);
/* Returns @word quoted for a shell. The result is valid until the next call. */
const char *shell_quote(const char *word);

/* system.c */

/* Returns the file's first line, or "" if it cannot be read. */
const char *read_line(const char *path, char *buf, size_t size);
#define line_of(path) read_line(path, (char[128]){}, 128)
/* Copies the first line for which @wanted returns true to @buf. Returns false if there is none. */
bool find_line(const char *path, bool (*wanted)(const char *line, const char *arg), const char *arg,
	       char *buf, size_t size);
bool in_container(void);
bool in_user_namespace(void);

/* The checks */

/* Appends the findings for the module and for its device node. */
void check_module(json_t *findings);
/* Returns the module's finding when it is not loaded. */
json_t *explain_unloaded(void);
json_t *check_memlock(void);
json_t *check_huge_pages(void);
/* Returns false if starting the driver would load its module, or has hung or crashed. */
bool check_gpus(json_t *findings);
/* Checks gmm_open() with the default options and this environment. */
json_t *check_context(bool start_driver);
/* @name is NULL for the current directory. */
json_t *check_direct_io(const char *name);
json_t *check_shared_cache(const struct gmm_shared_opts *opts);

#endif /* GMM_DOCTOR_H */
