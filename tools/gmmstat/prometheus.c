// SPDX-License-Identifier: MIT
/*
 * Prints Prometheus's text format, without timestamps, which node_exporter refuses. Each page and
 * context is a series: a sum would fall when one ends, and be mistaken for a counter reset.
 */
#include "gmmstat.h"

static void print_heading(const char *name, bool cumulative, const char *help)
{
	printf("# HELP %s %s\n# TYPE %s %s\n", name, help, name, cumulative ? "counter" : "gauge");
}

/* A value that is not known has no series. */
static void print_gauge(const char *name, int64_t value, const char *help)
{
	if (value < 0)
		return;
	print_heading(name, false, help);
	printf("%s %" PRId64 "\n", name, value);
}

/* Leaves the braces open. */
static void print_labels(const char *name, const struct process *process)
{
	printf("%s{pid=\"%u\",uid=\"%u\",name=", name, process->pid, process->uid);
	print_quoted(process->name);
	fputs(",cgroup=", stdout);
	print_quoted(process->cgroup ? process->cgroup : "");
}

static void print_source(const char *name, const struct process *process,
			 const struct source *source, int index)
{
	print_labels(name, process);
	if (is_page(source))
		printf(",page=\"%" PRIu64 "\",device=\"%s\"", source->id, source->device);
	else
		printf(",context=\"%" PRIu64 "\"", source->id);
	printf("} %" PRIu64 "\n", source->values[index]);
}

static void print_metric(const struct sample *sample, int index)
{
	const struct metric *metric = &metrics[index];
	char name[64];

	snprintf(name, sizeof(name), "gmm_%s%s", metric->key, metric->cumulative ? "_total" : "");
	print_heading(name, metric->cumulative, metric->help);
	for_each_item(process, sample->processes, sample->nr_processes) {
		for_each_item(source, process->sources, process->nr_sources)
			if (is_page(source) == (index < GMM_NR_COUNTERS))
				print_source(name, process, source, index);
	}
}

static void print_for_process(const char *name, const struct process *process, int64_t value)
{
	if (value < 0)
		return;
	print_labels(name, process);
	printf("} %" PRId64 "\n", value);
}

static void print_pins(const struct sample *sample)
{
	const char *name = "gmm_vm_pin_bytes";

	print_heading(name, false, "The process's VmPin.");
	for_each_item(process, sample->processes, sample->nr_processes)
		print_for_process(name, process, process->vm_pin);

	name = "gmm_other_vm_pin_bytes";
	print_heading(name, false, "The part of the process's VmPin that is not gmm.ko's.");
	for_each_item(other, sample->others, sample->nr_others)
		print_for_process(name, &other->process, other->vm_pin);

	name = "gmm_cuda_pinned_bytes";
	print_heading(name, false, "What a process under gmm watch pins through CUDA.");
	for_each_item(other, sample->others, sample->nr_others)
		print_for_process(name, &other->process, other->cuda);
}

/* Two containers can have an entry at the same path, so the file's identity is a label too. */
static void print_for_entry(const char *name, const struct shared_entry *entry, uint64_t value)
{
	printf("%s{file=\"%" PRIu64 ":%" PRIu64 "\",path=", name, entry->device, entry->inode);
	print_quoted(entry->path);
	fputs(",source=", stdout);
	print_quoted(entry->source ?: "");
	fputs(",device=", stdout);
	print_quoted(entry->gpu ?: "host");
	printf("} %" PRIu64 "\n", value);
}

static void print_entries(const struct sample *sample)
{
	const char *name = "gmm_shared_entry_bytes";

	print_heading(name, false, "The size of an entry of the shared cache.");
	for_each_item(entry, sample->entries, sample->nr_entries)
		print_for_entry(name, entry, entry->bytes);

	name = "gmm_shared_entry_attachments";
	print_heading(name, false, "Processes that have the entry attached.");
	for_each_item(entry, sample->entries, sample->nr_entries)
		print_for_entry(name, entry, entry->nr_attached);
}

void print_prometheus(const struct sample *sample)
{
	print_gauge("gmm_module_loaded", sample->module, "Whether gmm.ko responded.");
	print_gauge("gmm_processes", sample->nr_processes, "Processes that use gmm.");
	print_gauge("gmm_kernel_pinned_bytes", sample->kernel_pinned,
		    "Memory that is pinned on the whole machine, by the kernel's count.");
	print_gauge("gmm_other_pinned_bytes", sample_other_pinned(sample),
		    "The kernel's count less gmm.ko's.");
	print_gauge("gmm_bad_pages", sample->bad_pages,
		    "Counter pages left out as damaged or of another version.");
	print_pins(sample);
	print_entries(sample);
	for (int i = 0; i < NR_METRICS; i++)
		print_metric(sample, i);
}
