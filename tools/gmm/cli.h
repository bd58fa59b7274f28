/* SPDX-License-Identifier: MIT */
#ifndef GMM_CLI_H
#define GMM_CLI_H

#include <limits.h>
#include <stdbool.h>

#include <jansson.h>
#include <libgmm.h>

#define EXIT_USAGE 2
#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))

struct args {
	char **operands; /* ends with NULL */
	const char **keep; /* the patterns of --keep; NULL, or ends with NULL */
	const char *device, *folder, *graph, *save;
	uint64_t shard_size, budget, count;
	uint32_t dtype;
	uint32_t load_flags; /* enum gmm_load_flags */
	bool all, any_device, cache, dot, help, json, no_test, strict;
};

/* Each returns the exit status. */
int cmd_cache_add(const struct args *args);
int cmd_cache_ls(const struct args *args);
int cmd_cache_prune(const struct args *args);
int cmd_cache_rm(const struct args *args);
int cmd_cat(const struct args *args);
int cmd_convert(const struct args *args);
int cmd_doctor(const struct args *args);
int cmd_graph_replay(const struct args *args);
int cmd_graph_show(const struct args *args);
int cmd_load(const struct args *args);
int cmd_ls(const struct args *args);
int cmd_trace_fix(const struct args *args);
int cmd_trace_stats(const struct args *args);
int cmd_trace_plot(const struct args *args);
int cmd_trace_replay(const struct args *args);
int cmd_verify(const struct args *args);

#define HOST_ONLY GMM_OPTS(gmm_opts, .device = "host", .flags = GMM_OPEN_NO_MODULE)
#define SHARED_OPTS(args, ...) \
	GMM_OPTS(gmm_shared_opts, .folder = (args)->folder, .budget = (args)->budget, __VA_ARGS__)

/* options.c: @letters says which options a command takes. */
void print_options(FILE *to, const char *letters);
/* Returns the number of operands, or complains and returns -1. Free @args->keep then. */
int parse_options(const char *letters, int argc, char **argv, struct args *args);

/* path.c */
bool ends_with(const char *text, const char *end);
bool is_folder(const char *path);
bool is_file(const char *path);
bool same_file(const char *a, const char *b);
/* What follows the last slash. */
const char *last_name(const char *path);
/* Whether a name in @folder matches. @name is NULL, or has room for it. */
bool find_in(const char *folder, const char *pattern, char *name);
/* These return the exit status. */
int make_path(char path[PATH_MAX], const char *format, ...) __attribute__((format(printf, 2, 3)));
int append_path(json_t *array, const char *path);

/* dtype.c */
/* What --dtype, which may be 0, makes of a tensor. */
uint32_t dtype_after_cast(const struct gmm_checkpoint *checkpoint, size_t index, uint32_t dtype);
/* @dtype is that answer. */
uint64_t bytes_after_cast(const struct gmm_entry *entry, uint32_t dtype);
/* 0 if there is no cast to it. */
uint32_t parse_dtype(const char *text);

/* output.c: these print one escaped line on standard error, and return EXIT_FAILURE. */
int complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
int report_failure(void);
int out_of_memory(void);

/* Takes @json over; NULL means that building it ran out of memory. Returns the exit status. */
int print_json(json_t *json);
/* A JSON string for a path, which need not be UTF-8. */
json_t *path_json(const char *path);
/* Prints text from a file or the command line so that it cannot steer a terminal. */
void print_escaped(FILE *to, const char *text);

#define SIZE_TEXT_MAX 16
const char *size_text(uint64_t bytes, char buf[SIZE_TEXT_MAX]);
#define size_of(bytes) size_text(bytes, (char[SIZE_TEXT_MAX]){})

static inline const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

/* progress.c: the one bar, on standard error if that is a terminal. */
double now(void);
void progress_begin(const char *doing);
/* A gmm_progress_fn, which cancels once a signal has been caught. */
int progress_show(void *unused, uint64_t done, uint64_t total);
void progress_end(void);

/* trace.c: prints the warnings or the failure, and returns the exit status. */
int open_trace(const char *path, uint32_t flags, struct gmm_trace **out);

/* signals.c: lets a command that is told to end remove its unfinished files first. */
void catch_signals(void);
/* The one that has come, or 0. */
int caught_signal(void);
/* A gmm_progress_fn for a writer, so that a signal ends its wait for the folder's lock. */
int cancel_commit_on_signal(void *unused, uint64_t done, uint64_t total);

#endif /* GMM_CLI_H */
