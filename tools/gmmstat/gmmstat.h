/* SPDX-License-Identifier: MIT */
/*
 * A *sample* lists processes. Each has *sources*, its contexts in the module and
 * its counter pages, and each source has *figures*.
 *
 *	module.c, events.c	the netlink family
 *	proc.c, pages.c		what /proc says of a process, and its counter pages
 *	sample.c		joins them
 *	table.c, json.c, prometheus.c, text.c
 *				print
 */
#ifndef GMMSTAT_H
#define GMMSTAT_H

#include <dirent.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <libgmm.h>
#include <libgmm/counters.h>
#include <linux/gmm.h>

#define for_each_item(item, array, count) \
	for (typeof(*(array)) *item = (array); item && item < (array) + (count); item++)

/* A page's figures are enum gmm_counter. These are the module's; see kmod/gmm.yaml. */
enum {
	RANGES = GMM_NR_COUNTERS,
	PINNED,
	WATCHED,
	REVALIDATIONS,
	STALE_UNMAP,
	STALE_REPLACE,
	NR_FIGURES,
};

struct figure {
	const char *key; /* in JSON, and the middle of its metric's name */
	bool cumulative; /* it only grows, and so has a rate */
	const char *help;
};

extern const struct figure figures[NR_FIGURES];

/* No figure is above INT64_MAX. */
struct source {
	uint64_t id; /* the module's for a context, or a page's inode */
	char device[sizeof((struct gmm_counters){}.device)]; /* empty for a context */
	uint64_t values[NR_FIGURES];
};

struct sums {
	uint64_t values[NR_FIGURES];
	double rates[NR_FIGURES]; /* per second, since the sample before */
};

/* Text is kept as it came, and escaped when it is printed. */
struct process {
	uint32_t pid;
	uint32_t uid;
	char name[GMM_LABEL_SIZE];
	char *cgroup; /* NULL if /proc did not show the process */
	int64_t vm_pin; /* or -1 likewise */
	struct source *sources;
	size_t nr_sources;
	/* Its pages, summed for each device: two copies of the library make two. */
	struct source *devices;
	size_t nr_devices;
	struct sums sums;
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
	uint32_t pid; /* the process that was asked for, or 0 for all */
	double time, uptime; /* by the calendar, and by a steady clock */
	bool module; /* it answered */
	bool has_rates;
	int64_t kernel_pinned; /* or -1 if the kernel does not say */
	uint64_t bad_pages;
	struct process *processes; /* in order of pid */
	size_t nr_processes;
	struct range *ranges; /* of @pid, if they were asked for */
	size_t nr_ranges;
	struct sums total;
};

enum event_kind {
	EVENT_STALE,
	EVENT_DROPPED, /* by the module's rate limit */
	EVENT_OVERFLOW, /* of our socket; nobody knows how many were lost, or whose */
};

struct event {
	enum event_kind kind;
	double time;
	uint32_t pid;
	const char *cause;
	uint64_t dropped;
	struct range range; /* without state and flags */
};

/* What cannot go on, such as for lack of memory, says why and exits. */

/* sample.c */
void sample_take(struct sample *sample, uint32_t pid, bool ranges);
void sample_rate(struct sample *sample, const struct sample *before);
void sample_free(struct sample *sample);
/* What the kernel counts beyond the sample's pins, or -1 if that cannot be told. */
int64_t sample_other_pinned(const struct sample *sample);
struct process *sample_find(const struct sample *sample, uint32_t pid);
/* Finds the process or adds it. Either add moves the others of its kind. */
struct process *sample_add(struct sample *sample, uint32_t pid);
struct source *process_add(struct process *process);
/* Makes room for one more element. */
void *grow(void *array, size_t length, size_t size);
double calendar_time(void);

static inline bool is_page(const struct source *source)
{
	return *source->device;
}

/* module.c */
struct nl_sock;
struct nlattr;

struct nl_sock *module_connect(void);
/* The family's id, or 0 while the module is not loaded. */
int module_family(void);
/* Why there is no family, to follow the word "gmm.ko". */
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
/* @thread itself, if /proc does not say. */
uint32_t process_of(uint32_t thread);
FILE *proc_open(int dir, const char *name);
DIR *proc_list(int dir, const char *name);

/* pages.c; @dir is /proc/PID */
struct page {
	uint64_t inode;
	struct gmm_counters counters;
};

/* One for each device, with room to spare. */
#define MAX_PAGES 64

/* Gives the pages that a process has open, whoever made them, and counts those that are bad. */
size_t pages_read(int dir, struct page pages[MAX_PAGES], uint64_t *bad);

/* text.c */
struct cell {
	char text[96]; /* returned by value, so that one call can format a whole row */
};

/* These take at most 4 and @width columns; @width is at least 4. */
struct cell bytes(uint64_t value);
struct cell count(uint64_t value, int width);
/* Escaped, and cut to @width columns. A "+" stands for what is left out. */
struct cell head_of(const char *text, size_t width);
struct cell tail_of(const char *text, size_t width);
/* Escaped and in quotes, as both JSON and Prometheus read it. */
void print_quoted(const char *text);
/* Flushes. It exits if that fails, and with success if only the reader has gone. */
void flush_output(void);

void print_table(const struct sample *sample);
/* Before each line of rates. It prints only when one is due. */
void print_rates_heading(void);
void print_rates(const struct sample *sample);
void print_event(const struct event *event);
void print_json(const struct sample *sample);
void print_json_event(const struct event *event);
void print_prometheus(const struct sample *sample);

#endif /* GMMSTAT_H */
