/* SPDX-License-Identifier: MIT */
#ifndef GMMSTAT_H
#define GMMSTAT_H

#include <stddef.h>
#include <stdint.h>

#include <linux/gmm.h>

/* A name as long as a label, each byte of which was escaped. */
#define ESCAPED_SIZE (GMM_LABEL_SIZE * (sizeof("\\xff") - 1))

/* Counters, of one process or of all. kmod/gmm.yaml says what each one means. */
struct counters {
	uint64_t ranges;
	uint64_t pinned_bytes;
	uint64_t watched_bytes;
	uint64_t revalidations;
	uint64_t stale_unmap;
	uint64_t stale_replace;
};

/* All of a process's contexts together. */
struct process {
	uint32_t pid;
	uint32_t uid;
	char name[ESCAPED_SIZE];
	struct counters counters;
};

struct range {
	uint32_t context;
	uint32_t slot;
	uint32_t state;
	uint32_t flags;
	uint64_t generation;
	uint64_t addr;
	uint64_t length;
	char label[ESCAPED_SIZE];
};

/**
 * struct sample - what the module reported. Its names and labels are already escaped.
 * @pid: The process that was asked for, or 0 for all
 * @processes: In order of pid
 * @nr_processes: Their number
 * @ranges: Those of @pid, if there is one
 * @nr_ranges: Their number
 * @total: The sum over @processes
 */
struct sample {
	uint32_t pid;
	struct process *processes;
	size_t nr_processes;
	struct range *ranges;
	size_t nr_ranges;
	struct counters total;
};

/**
 * sample_take() - ask the module
 * @sample: Output; release it with sample_free(), also after a failure
 * @pid: A process whose ranges are wanted too, or 0 for all processes
 *
 * Return: NULL, or what went wrong and what to do about it.
 */
const char *sample_take(struct sample *sample, uint32_t pid);
void sample_free(struct sample *sample);

const char *range_state(const struct range *range);

void print_table(const struct sample *sample);
/* Returns 0, or -1 if there was no memory or the output failed. */
int print_json(const struct sample *sample);

#endif /* GMMSTAT_H */
