// SPDX-License-Identifier: MIT
/* Tables for an 80-column terminal. Text of any width comes last in its row. */
#include <inttypes.h>
#include <stdio.h>

#include "gmmstat.h"

#define PROCESS_ROW "%7s %6s %7s %7s %7s %8s %7s  %s\n"
#define RANGE_ROW "%-14s %7s %-7s %-7s %6s  %s\n"

/* Returned by value, so that one call can format a whole row. */
struct cell {
	char text[24];
};

static struct cell count(uint64_t value)
{
	struct cell cell;

	snprintf(cell.text, sizeof(cell.text), "%" PRIu64, value);
	return cell;
}

static struct cell bytes(uint64_t value)
{
	const char *unit = "KMGTPE";
	double scaled = (double)value / 1024;
	struct cell cell;

	if (!value)
		return count(0);
	while (scaled >= 1024) {
		scaled /= 1024;
		unit++;
	}
	snprintf(cell.text, sizeof(cell.text), "%.1f%c", scaled, *unit);
	return cell;
}

static void print_counters(const char *pid, const char *uid, const struct counters *c,
			   const char *name)
{
	printf(PROCESS_ROW, pid, uid, count(c->ranges).text, bytes(c->pinned_bytes).text,
	       bytes(c->watched_bytes).text, count(c->revalidations).text,
	       count(c->stale_unmap + c->stale_replace).text, name);
}

static void print_range(const struct range *range)
{
	const char *mode = "watched";
	struct cell addr;

	if (range->flags & GMM_RANGE_PINNED)
		mode = "pinned";
	else if (range->flags & GMM_RANGE_OVER_LIMIT)
		mode = "memlock";

	snprintf(addr.text, sizeof(addr.text), "%#" PRIx64, range->addr);
	printf(RANGE_ROW, addr.text, bytes(range->length).text, mode, range_state(range),
	       count(range->generation).text, range->label);
}

void print_table(const struct sample *sample)
{
	printf(PROCESS_ROW, "PID", "UID", "RANGES", "PINNED", "WATCHED", "REVALID", "STALE",
	       "COMMAND");
	for (size_t i = 0; i < sample->nr_processes; i++) {
		const struct process *process = &sample->processes[i];

		print_counters(count(process->pid).text, count(process->uid).text,
			       &process->counters, process->name);
	}
	if (sample->nr_processes > 1)
		print_counters("-", "-", &sample->total, "(total)");
	if (!sample->pid)
		return;

	printf("\n" RANGE_ROW, "ADDRESS", "SIZE", "MODE", "STATE", "GEN", "LABEL");
	for (size_t i = 0; i < sample->nr_ranges; i++)
		print_range(&sample->ranges[i]);
}
