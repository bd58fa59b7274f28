/* SPDX-License-Identifier: MIT */
/*
 * What the commands of gmm share. main.c lists the commands, and each has a file or a directory
 * of its name. Unless its comment says otherwise, a function that returns an int prints its own
 * error and returns the exit status.
 */
#ifndef GMM_CLI_H
#define GMM_CLI_H

#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jansson.h>
#include <libgmm.h>

#define EXIT_USAGE 2
/* A signed URL can be longer than any path. */
#define LOCATION_MAX (4 * PATH_MAX)
#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))
#define compare(a, b) (((a) > (b)) - ((a) < (b)))

/* A command's options are a mask of these. */
enum option_bit {
	OPT_ALL = 1 << 0,
	OPT_DEVICE = 1 << 1,
	OPT_DTYPE = 1 << 2,
	OPT_KEEP = 1 << 3,
	OPT_SATURATE = 1 << 4,
	OPT_SHARD_SIZE = 1 << 5,
	OPT_STRICT = 1 << 6,
	OPT_NO_VERIFY = 1 << 7,
	OPT_CACHE = 1 << 8,
	OPT_FOLDER = 1 << 9,
	OPT_BUDGET = 1 << 10,
	OPT_GRAPH = 1 << 11,
	OPT_ANY_DEVICE = 1 << 12,
	OPT_NO_TEST = 1 << 13,
	OPT_COUNT = 1 << 14,
	OPT_SAVE = 1 << 15,
	OPT_DOT = 1 << 16,
	OPT_JSON = 1 << 17,
	OPT_BUFFERED = 1 << 18,
	OPT_DIRECT = 1 << 19,
	OPT_REPAIR = 1 << 20,
	OPT_REPORT = 1 << 21,
	OPT_VARIANT = 1 << 22,
	OPT_KEY = 1 << 23,
	OPT_HELP = 1 << 24, /* every command accepts it */
	OPT_COMMAND = 1 << 25, /* no option: the operands are a command, with its own options */
};

struct args {
	char **operands; /* ends with NULL */
	const char **keep; /* the patterns of --keep; NULL, or ends with NULL */
	const char *device, *folder, *graph, *key, *report, *save, *variant;
	uint64_t shard_size, budget, count;
	uint32_t dtype;
	uint32_t load_flags; /* enum gmm_load_flags */
	bool all, any_device, cache, dot, help, json, no_test, repair, strict;
};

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
int cmd_watch(const struct args *args);

/* Raises the soft limit on open files to the hard one. */
void allow_many_files(void);

#define HOST_ONLY GMM_OPTS(gmm_opts, .device = "host", .flags = GMM_OPEN_NO_MODULE)
#define SHARED_OPTS(args, ...) \
	GMM_OPTS(gmm_shared_opts, .folder = (args)->folder, .budget = (args)->budget, __VA_ARGS__)

/* Declares the index @i and the struct gmm_entry @entry, and loops over a checkpoint's tensors. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are the names being declared */
#define for_each_entry(checkpoint, i, entry)                                                \
	for (struct gmm_entry entry = { sizeof(entry) }, *once = &entry; once; once = NULL) \
		for (size_t i = 0; !gmm_checkpoint_entry(checkpoint, i, &entry); i++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* options.c */
void print_options(FILE *to, unsigned int accepted);
/* Returns the number of operands, or prints an error and returns -1. Caller frees @args->keep. */
int parse_options(unsigned int accepted, int argc, char **argv, struct args *args);

/* path.c */
bool ends_with(const char *text, const char *end);
bool is_url(const char *path);
/* A path, or a URL without its credentials. It is valid until the end of the enclosing block. */
#define shown(path) gmm_redact(path, (char[PATH_MAX]){}, PATH_MAX)
bool is_dir(const char *path);
bool is_file(const char *path);
bool same_file(const char *a, const char *b);
/* Returns dirname() of @path, using @buf for the copy. */
const char *dir_of(const char *path, char buf[PATH_MAX]);
/* Returns whether a name in @dir matches @pattern, and copies it to @name unless that is NULL. */
bool find_in(const char *dir, const char *pattern, char *name);
int make_path(char path[PATH_MAX], const char *format, ...) __attribute__((format(printf, 2, 3)));
int append_path(json_t *array, const char *path);

/* replace_file.c: a file is replaced atomically by write_temporary() and then rename_synced(). */
/*
 * Creates @temporary, calls @fill, and syncs the file. It is to replace @target, so it gets the
 * mode of that file, if there is one. @fill returns false, with errno set, on failure.
 */
int write_temporary(const char *temporary, const char *target, bool (*fill)(FILE *to, void *arg),
		    void *arg);
/* Renames a file and syncs its directory. A link at @to is replaced, not followed. */
int rename_synced(const char *from, const char *to);

/* entries.c */
/* Whether it has data, or is a view of data that is no tensor of the checkpoint itself. */
bool counts_as_data(const struct gmm_checkpoint *checkpoint, const struct gmm_entry *entry);

/* dtype.c */
/* Returns the dtype of a tensor under --dtype @dtype, which is 0 if the option is absent. */
uint32_t dtype_after_cast(const struct gmm_checkpoint *checkpoint, size_t index, uint32_t dtype);
/* Returns the size of @entry as @dtype, which comes from dtype_after_cast(). */
uint64_t bytes_after_cast(const struct gmm_entry *entry, uint32_t dtype);
/* Returns the dtype named @text, or 0 if there is no cast to it. */
uint32_t parse_dtype(const char *text);

/* output.c */
/* Prints one escaped line on standard error, and returns EXIT_FAILURE. */
int complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define usage_error(...) (complain(__VA_ARGS__), EXIT_USAGE)
#define report_failure() complain("%s", gmm_last_error())
#define out_of_memory() complain("out of memory")
/* Returns @allocated, or exits if it is NULL. For commands that have no files to clean up. */
void *or_exit(void *allocated);
/* Appends @item to @array and takes ownership of it. Exits if out of memory. */
void append_json(json_t *array, json_t *item);
/* Sets @object[@key] and takes ownership of @value. Exits if out of memory. */
void set_json(json_t *object, const char *key, json_t *value);
/* Takes ownership of @json. NULL means that building it ran out of memory. */
int print_json(json_t *json);
/* Returns a JSON string of @text as print_escaped() shows it, or NULL if out of memory. */
json_t *escaped_json(const char *text);
/* Returns a JSON string of @path, which is escaped only if it is not UTF-8. */
json_t *path_json(const char *path);
/* Prints text from a file or the command line with its control characters escaped. */
void print_escaped(FILE *to, const char *text);
/* Prints a formatted line on standard output, escaped like print_escaped(), and a newline. */
void print_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define SIZE_TEXT_MAX 16
const char *size_text(uint64_t bytes, char buf[SIZE_TEXT_MAX]);
/* A size as text, such as "1.5 MiB". It is valid until the end of the enclosing block. */
#define size_of(bytes) size_text(bytes, (char[SIZE_TEXT_MAX]){})

static inline const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

/* progress.c: one progress bar, on standard error if that is a terminal. */
double now(void);
void progress_begin(const char *label);
/* A gmm_progress_fn that draws the bar, and cancels the call once a signal has been caught. */
int progress_show(void *unused, uint64_t done, uint64_t total);
void progress_end(void);

/* signals.c: lets a command remove its unfinished files before a signal terminates it. */
void catch_signals(void);
/* Returns the signal that has been caught, or 0. */
int caught_signal(void);
/* A gmm_progress_fn for a writer, so that a signal ends its wait for the directory's lock. */
int cancel_commit_on_signal(void *unused, uint64_t done, uint64_t total);

#endif /* GMM_CLI_H */
