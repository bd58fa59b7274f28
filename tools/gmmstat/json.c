// SPDX-License-Identifier: MIT
/* Prints one object per line. It streams, since a process may have a million ranges. */
#include "gmmstat.h"

static const char *bool_text(bool value)
{
	return value ? "true" : "false";
}

static void print_or_null(const char *key, int64_t value)
{
	if (value < 0)
		printf(", \"%s\": null", key);
	else
		printf(", \"%s\": %" PRId64, key, value);
}

/* Prints the first members of an object that the caller has opened. */
static void print_sums(const struct sample *sample, const struct sums *sums)
{
	const char *comma = "";

	for (int i = 0; i < NR_METRICS; i++)
		printf("%s\"%s\": %" PRIu64, i ? ", " : "", metrics[i].key, sums->values[i]);
	if (!sample->has_rates)
		return;

	fputs(", \"rates\": {", stdout);
	for (int i = 0; i < NR_METRICS; i++) {
		if (metrics[i].cumulative) {
			printf("%s\"%s\": %.3f", comma, metrics[i].key, sums->rates[i]);
			comma = ", ";
		}
	}
	putchar('}');
}

static void print_devices(const struct process *process)
{
	const char *comma = "";

	fputs(", \"devices\": [", stdout);
	for_each_item(source, process->devices, process->nr_devices) {
		printf("%s{\"device\": \"%s\"", comma, source->device);
		for (int i = 0; i < GMM_NR_COUNTERS; i++)
			print_or_null(metrics[i].key, source->values[i]);
		putchar('}');
		comma = ", ";
	}
	putchar(']');
}

static void print_text(const char *key, const char *text)
{
	printf(", \"%s\": ", key);
	if (text)
		print_quoted(text);
	else
		fputs("null", stdout);
}

/* Opens the object. */
static void print_identity(const struct process *process)
{
	printf("{\"pid\": %u, \"uid\": %u", process->pid, process->uid);
	print_text("name", process->name);
	print_text("cgroup", process->cgroup);
	print_or_null("vm_pin_bytes", process->vm_pin);
}

static void print_others(const struct sample *sample)
{
	fputs(", \"other_pins\": [", stdout);
	for_each_item(other, sample->others, sample->nr_others) {
		fputs(other == sample->others ? "" : ", ", stdout);
		print_identity(&other->process);
		print_or_null("other_vm_pin_bytes", other->vm_pin);
		print_or_null("cuda_pinned_bytes", other->cuda);
		putchar('}');
	}
	putchar(']');
}

static void print_entries(const struct sample *sample)
{
	fputs(", \"shared_entries\": [", stdout);
	for_each_item(entry, sample->entries, sample->nr_entries) {
		printf("%s{\"bytes\": %" PRIu64 ", \"evicted\": %s",
		       entry == sample->entries ? "" : ", ", entry->bytes,
		       bool_text(entry->evicted));
		print_or_null("uid", entry->uid);
		print_text("path", entry->path);
		print_text("source", entry->source);
		print_text("dtype", entry->dtype);
		print_text("device", entry->gpu);
		fputs(", \"attached\": [", stdout);
		for_each_item(by, entry->attached, entry->nr_attached) {
			printf("%s{\"pid\": %u", by == entry->attached ? "" : ", ", by->pid);
			print_text("name", by->name);
			putchar('}');
		}
		fputs("]}", stdout);
	}
	putchar(']');
}

static void print_process(const struct sample *sample, const struct process *process)
{
	print_identity(process);
	fputs(", ", stdout);
	print_sums(sample, &process->sums);
	print_devices(process);
	putchar('}');
}

/* Closes the object. The address is a string, since many readers hold numbers as doubles. */
static void print_range(const struct range *range)
{
	printf("\"context\": %u, \"slot\": %u, \"address\": \"%#" PRIx64 "\", \"bytes\": %" PRIu64
	       ", \"generation\": %" PRIu64 ", \"label\": ",
	       range->context, range->slot, range->addr, range->length, range->generation);
	print_quoted(range->label);
	putchar('}');
}

static void print_ranges(const struct sample *sample)
{
	fputs(", \"ranges\": [", stdout);
	for_each_item(range, sample->ranges, sample->nr_ranges) {
		printf("%s{\"state\": \"%s\", \"pinned\": %s, \"shared\": %s, \"over_limit\": %s, ",
		       range == sample->ranges ? "" : ", ", range_state(range),
		       bool_text(range->flags & GMM_RANGE_PINNED),
		       bool_text(range->flags & GMM_RANGE_SHARED),
		       bool_text(range->flags & GMM_RANGE_OVER_LIMIT));
		print_range(range);
	}
	putchar(']');
}

void print_json(const struct sample *sample)
{
	printf("{\"time\": %.3f, \"module\": %s", sample->time, bool_text(sample->module));
	print_or_null("kernel_pinned_bytes", sample->kernel_pinned);
	print_or_null("other_pinned_bytes", sample_other_pinned(sample));
	print_or_null("bad_pages", sample->bad_pages);

	fputs(", \"processes\": [", stdout);
	for_each_item(process, sample->processes, sample->nr_processes) {
		if (process != sample->processes)
			fputs(", ", stdout);
		print_process(sample, process);
	}
	fputs("], \"total\": {", stdout);
	print_sums(sample, &sample->total);
	putchar('}');
	print_others(sample);
	if (sample->has_entries)
		print_entries(sample);
	if (sample->pid && !sample->has_rates)
		print_ranges(sample);
	puts("}");
}

void print_json_event(const struct event *event)
{
	printf("{\"time\": %.3f, ", event->time);
	switch (event->kind) {
	case EVENT_STALE:
		printf("\"event\": \"stale\", \"pid\": %u, \"cause\": \"%s\", ", event->pid,
		       event->cause);
		print_range(&event->range);
		break;
	case EVENT_DROPPED:
		printf("\"event\": \"dropped\", \"pid\": %u, \"context\": %u, \"count\": %" PRIu64
		       "}",
		       event->pid, event->range.context, event->dropped);
		break;
	case EVENT_OVERFLOW:
		fputs("\"event\": \"overflow\"}", stdout);
		break;
	}
	putchar('\n');
}
