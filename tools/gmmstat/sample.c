// SPDX-License-Identifier: MIT
/* Takes a sample of all sources, and computes its sums and rates. */
#include "gmmstat.h"

/* An array is full whenever its length is a power of two. */
void *grow(void *array, size_t length, size_t size)
{
	if (!(length & (length - 1)))
		array = reallocarray(array, length ? 2 * length : 1, size);
	if (!array)
		errx(EXIT_FAILURE, "out of memory");
	return array;
}

double clock_seconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Returns the index of the process, or the index at which to insert it. */
static size_t lower_bound(const struct sample *sample, uint32_t pid)
{
	size_t low = 0, high = sample->nr_processes;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (sample->processes[middle].pid < pid)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

struct process *sample_find(const struct sample *sample, uint32_t pid)
{
	size_t at = lower_bound(sample, pid);

	if (at == sample->nr_processes || sample->processes[at].pid != pid)
		return NULL;
	return &sample->processes[at];
}

struct process *sample_add(struct sample *sample, uint32_t pid)
{
	struct process *process = sample_find(sample, pid);
	size_t at = lower_bound(sample, pid);

	if (process)
		return process;
	sample->processes = grow(sample->processes, sample->nr_processes, sizeof(*process));
	process = &sample->processes[at];
	memmove(process + 1, process, (sample->nr_processes++ - at) * sizeof(*process));
	*process = (struct process){ .pid = pid, .vm_pin = -1 };
	return process;
}

struct source *process_add_source(struct process *process)
{
	process->sources = grow(process->sources, process->nr_sources, sizeof(struct source));
	process->sources[process->nr_sources] = (struct source){};
	return &process->sources[process->nr_sources++];
}

/* A page can hold any values, so sums saturate. */
static void add_values(uint64_t sum[NR_METRICS], const uint64_t more[NR_METRICS])
{
	for (int i = 0; i < NR_METRICS; i++)
		sum[i] = more[i] > INT64_MAX - sum[i] ? INT64_MAX : sum[i] + more[i];
}

static void add_to_device(struct process *process, const struct source *page)
{
	for_each_item(device, process->devices, process->nr_devices) {
		if (!strcmp(device->device, page->device)) {
			add_values(device->values, page->values);
			return;
		}
	}
	process->devices = grow(process->devices, process->nr_devices, sizeof(*page));
	process->devices[process->nr_devices++] = *page;
}

void sample_take(struct sample *sample, uint32_t pid, unsigned int parts)
{
	*sample =
		(struct sample){ pid, clock_seconds(CLOCK_REALTIME), clock_seconds(CLOCK_MONOTONIC),
				 .has_entries = parts & SAMPLE_ENTRIES };
	module_read(sample, parts & SAMPLE_RANGES);
	proc_read(sample);
	if (sample->has_entries)
		entries_finish(sample);

	for_each_item(process, sample->processes, sample->nr_processes) {
		for_each_item(source, process->sources, process->nr_sources) {
			add_values(process->sums.values, source->values);
			if (is_page(source))
				add_to_device(process, source);
		}
		add_values(sample->total.values, process->sums.values);
	}
}

/* A source that is new has counted from 0. */
static uint64_t growth(const struct source *source, const struct source *before, int metric)
{
	uint64_t now = source->values[metric], then = before ? before->values[metric] : 0;

	return metrics[metric].cumulative && now > then ? now - then : 0;
}

static const struct source *same_source(const struct process *process, const struct source *source)
{
	for_each_item(other, process->sources, process->nr_sources)
		if (other->id == source->id && is_page(other) == is_page(source))
			return other;
	return NULL;
}

/* Computed for each source, so that one that ends does not lower the others' rates. */
void sample_rate(struct sample *sample, const struct sample *before)
{
	double elapsed = sample->uptime - before->uptime;

	sample->has_rates = true;
	for_each_item(process, sample->processes, sample->nr_processes) {
		const struct process *earlier = sample_find(before, process->pid);

		for_each_item(source, process->sources, process->nr_sources) {
			const struct source *old = earlier ? same_source(earlier, source) : NULL;

			for (int i = 0; i < NR_METRICS; i++) {
				double rate = (double)growth(source, old, i) / elapsed;

				process->sums.rates[i] += rate;
				sample->total.rates[i] += rate;
			}
		}
	}
}

/* The kernel's count lags by up to a second, so it can be the smaller. */
int64_t sample_other_pinned(const struct sample *sample)
{
	int64_t ours = sample->total.values[PINNED];

	if (sample->pid || sample->kernel_pinned < 0)
		return -1;
	return sample->kernel_pinned > ours ? sample->kernel_pinned - ours : 0;
}

void sample_free(struct sample *sample)
{
	for_each_item(process, sample->processes, sample->nr_processes) {
		free(process->cgroup);
		free(process->sources);
		free(process->devices);
	}
	for_each_item(other, sample->others, sample->nr_others)
		free(other->process.cgroup);
	for_each_item(entry, sample->entries, sample->nr_entries)
		entry_free(entry);
	free(sample->processes);
	free(sample->others);
	free(sample->entries);
	free(sample->ranges);
}
