// SPDX-License-Identifier: MIT
/* Tables for an 80-column terminal. Text of any width comes last in its row. */
#include <sys/ioctl.h>
#include <unistd.h>

#include "gmmstat.h"

#define COLUMNS 80

#define PROCESS_ROW "%7s %*s %7s %6s %7s %5s %9s %9s  "
#define RANGE_ROW "%-14s %5s %-7s %-7s %6s  "
#define OTHER_ROW "%7s %10s %6s %6s  "
#define ENTRY_ROW "%7s %10s %-7s  "
#define RATES_ROW "%5s %5s %5s %5s %6s %5s %5s %5s %6s %4s %4s %6s %6s\n"
#define EVENT_ROW "%-8s %7s %-7s %-14s %4s  "

static const struct cell unknown = { "-" };

/* @used is the width of the row so far, as printf() returned it. */
static void end_row(int used, const char *text)
{
	puts(head_of(text, COLUMNS - used).text);
}

static struct cell exact(uint64_t value)
{
	return format_count(value, 20);
}

static struct cell if_known(bool known, struct cell cell)
{
	return known ? cell : unknown;
}

static struct cell known_bytes(int64_t value)
{
	return value < 0 ? unknown : format_size(value);
}

static struct cell address(const struct range *range)
{
	struct cell cell;

	snprintf(cell.text, sizeof(cell.text), "%#" PRIx64, range->addr);
	return cell;
}

static struct cell pool(const uint64_t *values, int used, int reserved)
{
	struct cell cell;

	snprintf(cell.text, sizeof(cell.text), "%.4s/%.4s", format_size(values[used]).text,
		 format_size(values[reserved]).text);
	return cell;
}

/* The kinds of source that contribute to a row. A metric that none has is unknown, not 0. */
struct source_kinds {
	bool module, page;
};

static struct source_kinds sources_of(const struct process *process)
{
	struct source_kinds has = {};

	for_each_item(source, process->sources, process->nr_sources)
		*(is_page(source) ? &has.page : &has.module) = true;
	return has;
}

/* The sum over no process is 0. */
static struct source_kinds sources_of_total(const struct sample *sample)
{
	struct source_kinds has = { sample->module, !sample->nr_processes };

	for_each_item(process, sample->processes, sample->nr_processes)
		has.page |= process->nr_devices > 0;
	return has;
}

static int print_values(const char *pid, int uid_width, const char *uid, const uint64_t *v,
			struct source_kinds has)
{
	return printf(
		PROCESS_ROW, pid, uid_width, uid,
		if_known(has.module, format_count(v[RANGES], 7)).text,
		if_known(has.module, format_size(v[PINNED])).text,
		if_known(has.module, format_size(v[WATCHED])).text,
		if_known(has.module, format_count(v[STALE_UNMAP] + v[STALE_REPLACE], 5)).text,
		if_known(has.page, pool(v, GMM_COUNTER_HOST_USED, GMM_COUNTER_HOST_RESERVED)).text,
		if_known(has.page, pool(v, GMM_COUNTER_DEVICE_USED, GMM_COUNTER_DEVICE_RESERVED))
			.text);
}

static const char *cgroup_of(const struct process *process)
{
	return process->cgroup ? process->cgroup : "(unknown)";
}

static int by_cgroup(const void *left, const void *right)
{
	const struct process *a = *(const struct process **)left,
			     *b = *(const struct process **)right;

	return strcmp(cgroup_of(a), cgroup_of(b)) ?: (a->pid > b->pid) - (a->pid < b->pid);
}

/* A cgroup's path is too long for a column, so it heads its processes. */
static void print_processes(const struct sample *sample)
{
	const struct process **order = NULL;
	size_t count = 0;
	int uid_width = strlen("UID");

	for_each_item(process, sample->processes, sample->nr_processes) {
		int width = strlen(exact(process->uid).text);

		uid_width = width > uid_width ? width : uid_width;
		order = grow(order, count, sizeof(*order));
		order[count++] = process;
	}
	if (order)
		qsort(order, count, sizeof(*order), by_cgroup);

	end_row(printf(PROCESS_ROW, "PID", uid_width, "UID", "RANGES", "PINNED", "WATCHED", "STALE",
		       "HOST", "DEVICE"),
		"COMMAND");
	for (size_t i = 0; i < count; i++) {
		const struct process *p = order[i];

		if (!i || strcmp(cgroup_of(p), cgroup_of(order[i - 1])) != 0)
			printf("cgroup %s\n",
			       tail_of(cgroup_of(p), COLUMNS - strlen("cgroup ")).text);
		end_row(print_values(exact(p->pid).text, uid_width, exact(p->uid).text,
				     p->sums.values, sources_of(p)),
			p->name);
	}
	if (count > 1)
		end_row(print_values("-", uid_width, "-", sample->total.values,
				     sources_of_total(sample)),
			"(total)");
	free(order);
}

static void print_pins(const struct sample *sample)
{
	if (sample->kernel_pinned < 0) {
		puts("This kernel does not count its pinned pages.");
		return;
	}
	printf("The kernel counts %s of pinned memory. gmm.ko pins %s for these processes.\n",
	       format_size(sample->kernel_pinned).text,
	       format_size(sample->total.values[PINNED]).text);
	if (sample_other_pinned(sample))
		printf("The other %s is pinned by CUDA, RDMA, io_uring or the like, or by processes\n"
		       "hidden from you. CUDA's pins have an owner only under \"gmm watch\".\n",
		       format_size(sample_other_pinned(sample)).text);
}

static struct cell if_id(int64_t id)
{
	return id < 0 ? unknown : exact(id);
}

static void print_others(const struct sample *sample)
{
	if (!sample->nr_others)
		return;
	puts("\nOther pins");
	end_row(printf(OTHER_ROW, "PID", "UID", "CUDA", "VMPIN"), "COMMAND");
	for_each_item(other, sample->others, sample->nr_others)
		end_row(printf(OTHER_ROW, exact(other->process.pid).text,
			       exact(other->process.uid).text, known_bytes(other->cuda).text,
			       format_size(other->vm_pin).text),
			other->process.name);
}

static void print_entries(const struct sample *sample)
{
	if (!sample->nr_entries)
		return;
	puts("\nShared cache");
	end_row(printf(ENTRY_ROW, "SIZE", "UID", "DTYPE"), "SOURCE");
	for_each_item(entry, sample->entries, sample->nr_entries) {
		int used = printf(ENTRY_ROW, format_size(entry->bytes).text, if_id(entry->uid).text,
				  entry->dtype ?: "-");

		used += printf("%s", entry->evicted ? "(evicted) " : "");
		puts(tail_of(entry->source ?: entry->path, COLUMNS - used).text);
		if (entry->gpu)
			end_row(printf(ENTRY_ROW "on ", "", "", ""), entry->gpu);
		for_each_item(by, entry->attached, entry->nr_attached)
			end_row(printf(ENTRY_ROW "attached by %u, ", "", "", "", by->pid),
				by->name);
	}
}

static void print_cache(const char *name, const uint64_t *v, int hits, int misses)
{
	printf("  %-18s %" PRIu64 " hits, %" PRIu64 " misses\n", name, v[hits], v[misses]);
}

static void print_page(const struct source *page)
{
	const uint64_t *v = page->values;

	printf("\nlibgmm on %s\n", page->device);
	printf("  %-18s %s used, %s reserved\n", "host pool",
	       format_size(v[GMM_COUNTER_HOST_USED]).text,
	       format_size(v[GMM_COUNTER_HOST_RESERVED]).text);
	printf("  %-18s %s used, %s reserved\n", "device pool",
	       format_size(v[GMM_COUNTER_DEVICE_USED]).text,
	       format_size(v[GMM_COUNTER_DEVICE_RESERVED]).text);
	printf("  %-18s %s registered with CUDA\n", "adopted memory",
	       format_size(v[GMM_COUNTER_REGISTERED]).text);
	print_cache("registration cache", v, GMM_COUNTER_REGISTRATION_HITS,
		    GMM_COUNTER_REGISTRATION_MISSES);
	print_cache("cast cache", v, GMM_COUNTER_CAST_HITS, GMM_COUNTER_CAST_MISSES);
	print_cache("graph caches", v, GMM_COUNTER_GRAPH_HITS, GMM_COUNTER_GRAPH_MISSES);
	print_cache("shared cache", v, GMM_COUNTER_SHARED_HITS, GMM_COUNTER_SHARED_MISSES);
	printf("  %-18s %s loaded, %s saved\n", "files", format_size(v[GMM_COUNTER_LOADED]).text,
	       format_size(v[GMM_COUNTER_SAVED]).text);
	printf("  %-18s %" PRIu64 " launched, %" PRIu64 " refused\n", "graphs",
	       v[GMM_COUNTER_LAUNCHES], v[GMM_COUNTER_REFUSALS]);
}

static void print_range(const struct range *range)
{
	const char *mode = "watched";

	if (range->flags & GMM_RANGE_PINNED)
		mode = "pinned";
	else if (range->flags & GMM_RANGE_OVER_LIMIT)
		mode = "memlock";
	end_row(printf(RANGE_ROW, address(range).text, format_size(range->length).text, mode,
		       range_state(range), exact(range->generation).text),
		range->label);
}

static void print_details(const struct sample *sample, const struct process *process)
{
	const uint64_t *v = process->sums.values;

	for_each_item(device, process->devices, process->nr_devices)
		print_page(device);
	if (!sources_of(process).module)
		return;

	printf("\ngmm.ko\n  %-18s %s, and VmPin is %s\n", "pinned", format_size(v[PINNED]).text,
	       known_bytes(process->vm_pin).text);
	printf("  %-18s %" PRIu64 "\n", "revalidations", v[REVALIDATIONS]);
	printf("  %-18s %" PRIu64 " unmapped, %" PRIu64 " replaced\n\n", "gone stale",
	       v[STALE_UNMAP], v[STALE_REPLACE]);
	end_row(printf(RANGE_ROW, "ADDRESS", "SIZE", "MODE", "STATE", "GEN"), "LABEL");
	for_each_item(range, sample->ranges, sample->nr_ranges)
		print_range(range);
}

void print_table(const struct sample *sample)
{
	print_processes(sample);
	if (!sample->pid) {
		putchar('\n');
		print_pins(sample);
	} else if (sample->nr_processes) {
		print_details(sample, sample->processes);
	}
	if (!sample->module)
		printf("gmm.ko %s, so there are only libgmm's own counters.\n", module_absence());
	if (sample->bad_pages)
		printf("Counter pages left out as damaged or of another version: %" PRIu64 "\n",
		       sample->bad_pages);
	print_others(sample);
	print_entries(sample);
}

/* A heading is due once, and on a terminal again when it has scrolled off. */
static bool heading_is_due(unsigned int height)
{
	static unsigned long lines;
	struct winsize window;

	if (!ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) && window.ws_row > height + 1 &&
	    lines >= window.ws_row - height - 1)
		lines = 0;
	return !lines++;
}

/* Never rounded to 0, so that one refusal in a long interval still shows. */
static uint64_t round_rate(double rate)
{
	uint64_t rounded = rate < (double)INT64_MAX ? (uint64_t)(rate + 0.5) : INT64_MAX;

	return rounded ? rounded : rate > 0;
}

void print_rates_heading(void)
{
	if (!heading_is_due(2))
		return;
	puts("      ---pinned-- -pools used- --ranges/s- --caches/s-- -bytes/s- ---graphs/s--");
	printf(RATES_ROW, "PROCS", "GMM", "OTHER", "HOST", "DEVICE", "REVAL", "STALE", "HITS",
	       "MISSES", "LOAD", "SAVE", "LAUNCH", "REFUSE");
}

void print_rates(const struct sample *sample)
{
	const uint64_t *v = sample->total.values;
	const double *r = sample->total.rates;
	double hits = r[GMM_COUNTER_REGISTRATION_HITS] + r[GMM_COUNTER_CAST_HITS] +
		      r[GMM_COUNTER_GRAPH_HITS] + r[GMM_COUNTER_SHARED_HITS];
	double misses = r[GMM_COUNTER_REGISTRATION_MISSES] + r[GMM_COUNTER_CAST_MISSES] +
			r[GMM_COUNTER_GRAPH_MISSES] + r[GMM_COUNTER_SHARED_MISSES];
	struct source_kinds has = sources_of_total(sample);
	static bool warned;

	if (sample->bad_pages && !warned) {
		warnx("a counter page is left out as damaged or of another version");
		warned = true;
	}
	printf(RATES_ROW, format_count(sample->nr_processes, 5).text,
	       if_known(has.module, format_size(v[PINNED])).text,
	       known_bytes(sample_other_pinned(sample)).text,
	       if_known(has.page, format_size(v[GMM_COUNTER_HOST_USED])).text,
	       if_known(has.page, format_size(v[GMM_COUNTER_DEVICE_USED])).text,
	       if_known(has.module, format_count(round_rate(r[REVALIDATIONS]), 5)).text,
	       if_known(has.module, format_count(round_rate(r[STALE_UNMAP] + r[STALE_REPLACE]), 5))
		       .text,
	       if_known(has.page, format_count(round_rate(hits), 5)).text,
	       if_known(has.page, format_count(round_rate(misses), 5)).text,
	       if_known(has.page, format_size(round_rate(r[GMM_COUNTER_LOADED]))).text,
	       if_known(has.page, format_size(round_rate(r[GMM_COUNTER_SAVED]))).text,
	       if_known(has.page, format_count(round_rate(r[GMM_COUNTER_LAUNCHES]), 6)).text,
	       if_known(has.page, format_count(round_rate(r[GMM_COUNTER_REFUSALS]), 6)).text);
}

void print_event(const struct event *event)
{
	time_t when = (time_t)event->time;
	char clock[16];

	if (heading_is_due(1))
		end_row(printf(EVENT_ROW, "TIME", "PID", "CAUSE", "ADDRESS", "SIZE"), "LABEL");
	strftime(clock, sizeof(clock), "%T", localtime(&when));
	switch (event->kind) {
	case EVENT_STALE:
		end_row(printf(EVENT_ROW, clock, exact(event->pid).text, event->cause,
			       address(&event->range).text, format_size(event->range.length).text),
			event->range.label);
		break;
	case EVENT_DROPPED:
		printf("%s %7u (%" PRIu64 " more were dropped by the module's rate limit)\n", clock,
		       event->pid, event->dropped);
		break;
	case EVENT_OVERFLOW:
		printf("%s %7s (some were dropped, since they were not read in time)\n", clock,
		       "-");
		break;
	}
}
