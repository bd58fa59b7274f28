/* SPDX-License-Identifier: MIT */
/*
 * A *sample* lists processes. Each process has *sources*, which are its contexts in gmm.ko and its
 * counter pages, and each source has a value for each metric.
 *
 * netlink.c reads the module, proc.c and counter_pages.c read /proc, and shared_entries.c finds the
 * shared cache's entries. sample.c combines them, and table.c, json.c and prometheus.c print the
 * result. A function that cannot continue, as when it is out of memory, prints the reason and
 * exits.
 */
#ifndef GMMSTAT_H
#define GMMSTAT_H

#include <dirent.h>
#include <err.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <libgmm.h>
#include <libgmm/counters.h>
#include <linux/gmm.h>

#define for_each_item(item, array, count) \
	for (typeof(*(array)) *item = (array); item && item < (array) + (count); item++)

/* A counter page's metrics are enum gmm_counter. These are the module's; see kmod/gmm.yaml. */
enum {
	RANGES = GMM_NR_COUNTERS,
	PINNED,
	WATCHED,
	REVALIDATIONS,
	STALE_UNMAP,
	STALE_REPLACE,
	NR_METRICS,
};

struct metric {
	const char *key; /* in JSON, and the middle of its metric's name */
	bool cumulative; /* it only increases, and so has a rate */
	const char *help;
};

extern const struct metric metrics[NR_METRICS];

/* No value is above INT64_MAX. */
struct source {
	uint64_t id; /* a context's id in the module, or a page's inode */
	char device[sizeof((struct gmm_counters){}.device)]; /* empty for a context */
	uint64_t values[NR_METRICS];
};

struct sums {
	uint64_t values[NR_METRICS];
	double rates[NR_METRICS]; /* per second, since the previous sample */
};

/* Text is stored as it was read, and escaped when it is printed. */
struct process {
	uint32_t pid;
	uint32_t uid;
	char name[GMM_LABEL_SIZE];
	char *cgroup; /* NULL if /proc did not show the process */
	int64_t vm_pin; /* -1 if /proc did not show the process */
	struct source *sources;
	size_t nr_sources;
	/* Its pages, summed by device. Each copy of the library has its own page for a device. */
	struct source *devices;
	size_t nr_devices;
	struct sums sums;
};

/* A process that pins memory other than through gmm.ko. */
struct other_pins {
	struct process process; /* without sources */
	int64_t cuda; /* what "gmm watch" has seen it pin, or -1 if it is not watched */
	int64_t vm_pin; /* less gmm.ko's part */
};

struct attachment {
	uint32_t pid;
	char name[GMM_LABEL_SIZE];
};

struct shared_entry {
	uint64_t device, inode, bytes;
	int64_t uid; /* or -1 */
	char *path;
	char *source; /* NULL if the entry cannot be read */
	const char *dtype; /* NULL unless it was cast */
	char *gpu; /* NULL unless it is a device entry */
	bool evicted; /* so its memory is freed once no process has it attached */
	struct attachment *attached; /* in order of pid */
	size_t nr_attached;
};

struct range {
	uint32_t context;
	uint32_t slot;
	uint32_t state;
	uint32_t flags;
	uint64_t generation;
	uint64_t addr;
	uint64_t length;
	char label[GMM_LABEL_SIZE];
};

struct sample {
	uint32_t pid; /* the process to sample, or 0 for all */
	double time, uptime; /* CLOCK_REALTIME and CLOCK_MONOTONIC */
	bool module; /* gmm.ko responded */
	bool has_rates;
	int64_t kernel_pinned; /* or -1 if the kernel does not report it */
	uint64_t bad_pages;
	struct process *processes; /* in order of pid */
	size_t nr_processes;
	struct other_pins *others; /* in order of pid */
	size_t nr_others;
	bool has_entries; /* they were requested */
	struct shared_entry *entries; /* in order of path */
	size_t nr_entries;
	struct range *ranges; /* of @pid, if requested */
	size_t nr_ranges;
	struct sums total;
};

enum event_kind {
	EVENT_STALE,
	EVENT_DROPPED, /* by the module's rate limit */
	EVENT_OVERFLOW, /* of our socket; the number of lost events and their pids are unknown */
};

struct event {
	enum event_kind kind;
	double time;
	uint32_t pid;
	const char *cause;
	uint64_t dropped;
	struct range range; /* without state and flags */
};

/* sample.c */
/* What a sample has only on request, since it is slow to find. */
enum sample_part {
	SAMPLE_RANGES = 1 << 0,
	SAMPLE_ENTRIES = 1 << 1,
};

void sample_take(struct sample *sample, uint32_t pid, unsigned int parts);
void sample_rate(struct sample *sample, const struct sample *before);
void sample_free(struct sample *sample);
/* Returns the kernel's count of pinned bytes less the sample's, or -1 if that is unknown. */
int64_t sample_other_pinned(const struct sample *sample);
struct process *sample_find(const struct sample *sample, uint32_t pid);
/* Finds the process or adds it. Adding one invalidates pointers to the others. */
struct process *sample_add(struct sample *sample, uint32_t pid);
/* Adds a zeroed source. Invalidates pointers to the others. */
struct source *process_add_source(struct process *process);
/* Returns @array, which has @length elements, with room for one more. */
void *grow(void *array, size_t length, size_t size);
double clock_seconds(clockid_t clock);

static inline bool is_page(const struct source *source)
{
	return *source->device;
}

static inline bool sample_is_empty(const struct sample *sample)
{
	return !sample->nr_processes && !sample->nr_others && !sample->nr_entries;
}

/* netlink.c */
struct nl_sock;
struct nlattr;

struct nl_sock *module_connect(void);
/* Returns the netlink family's id, or 0 while the module is not loaded. */
int module_family(void);
/* Returns why there is no family, as words that follow "gmm.ko". */
const char *module_absence(void);
int module_send(struct nl_sock *sock, int family, uint8_t cmd, int flags, uint32_t pid);
uint64_t attr_number(const struct nlattr *attr);
struct range range_of(struct nlattr **attrs);
const char *range_state(const struct range *range);
void module_read(struct sample *sample, bool ranges);

/* events.c */
_Noreturn void follow_events(uint32_t pid, void (*print)(const struct event *event));

/* proc.c */
void proc_read(struct sample *sample);
/* Returns the pid of @thread's process, or @thread if /proc does not show it. */
uint32_t process_of(uint32_t thread);
FILE *proc_open(int dir, const char *name);
DIR *proc_list(int dir, const char *name);
void proc_read_lines(int dir, const char *name, void (*parse)(char *line, void *arg), void *arg);
void proc_read_name(int dir, char name[GMM_LABEL_SIZE]);

/* shared_entries.c */
/*
 * Adds the entries that a process has mapped. @dir is a live thread's, and @leader the process's.
 */
void entries_add_mapped(struct sample *sample, int dir, int leader, uint32_t pid);
/* Adds the other entries, unless the sample is of one process, and sorts all. */
void entries_finish(struct sample *sample);
void entry_free(struct shared_entry *entry);

/* counter_pages.c */
struct page {
	uint64_t inode;
	struct gmm_counters counters;
};

/* One for each device, with room to spare. */
#define MAX_PAGES 64

/* Reads all pages that a process has open; @dir is /proc/PID. Counts invalid ones in *@bad. */
size_t pages_read(int dir, struct page pages[MAX_PAGES], uint64_t *bad);

/* format.c */
struct cell {
	char text[96]; /* returned by value, so that one call can format a whole row */
};

/* Formats a size in at most 4 columns. */
struct cell format_size(uint64_t value);
/* Formats a number in at most @width columns; @width is at least 4. */
struct cell format_count(uint64_t value, int width);
/* Returns @text, escaped and cut to its first @width columns. A "+" marks the cut. */
struct cell head_of(const char *text, size_t width);
/* Like head_of(), but keeps the last columns. */
struct cell tail_of(const char *text, size_t width);
/* Prints @text escaped and quoted, in a form that is valid for both JSON and Prometheus. */
void print_quoted(const char *text);
/* Flushes standard output. Exits if that fails, with status 0 for a closed pipe. */
void flush_output(void);

void print_table(const struct sample *sample);
/* Call this before each line of rates. It prints a heading only when one is due. */
void print_rates_heading(void);
void print_rates(const struct sample *sample);
void print_event(const struct event *event);
void print_json(const struct sample *sample);
void print_json_event(const struct event *event);
void print_prometheus(const struct sample *sample);

#endif /* GMMSTAT_H */
