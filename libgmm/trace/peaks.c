// SPDX-License-Identifier: MIT
/* Computes a trace's live and resident peaks, for each device and for all together. */
#include "core/error.h"
#include "trace/trace.h"

struct memory_usage {
	uint64_t bytes, storages; /* at the current moment */
	uint64_t seen;
	uint64_t peak_bytes, peak_moment, peak_storages;
	const struct gmm_traced_storage *peak_storage; /* the storage that completed the peak */
};

/* The start or the end of a storage's lifetime. */
struct lifetime_event {
	uint64_t moment;
	const struct gmm_traced_storage *storage;
};

static void usage_add(struct memory_usage *usage, const struct lifetime_event *event)
{
	usage->bytes += event->storage->bytes;
	usage->storages++;
	usage->seen++;
	if (usage->bytes <= usage->peak_bytes)
		return;
	usage->peak_bytes = usage->bytes;
	usage->peak_moment = event->moment;
	usage->peak_storages = usage->storages;
	usage->peak_storage = event->storage;
}

static void usage_remove(struct memory_usage *usage, const struct lifetime_event *event)
{
	usage->bytes -= event->storage->bytes;
	usage->storages--;
}

static int by_moment(const void *left, const void *right)
{
	const struct lifetime_event *a = left, *b = right;

	return compare(a->moment, b->moment) ?: compare(a->storage, b->storage);
}

/* Fills @usages, one for each device and then the total, with the live or @resident bytes. */
static int sweep(const storage_list *list, bool resident, struct memory_usage *usages,
		 size_t devices)
{
	struct lifetime_event *starts = new_array(list->count, 2 * sizeof(*starts)), *end;
	struct memory_usage *all = &usages[devices];
	int ret = 0;

	if (!starts)
		return no_memory();
	end = starts + list->count;
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_traced_storage *s = &list->at[i];

		starts[i] = (struct lifetime_event){ resident ? s->resident_first : s->first, s };
		end[i] = (struct lifetime_event){ resident ? s->resident_last : s->last, s };
	}
	qsort(starts, list->count, sizeof(*starts), by_moment);
	qsort(end, list->count, sizeof(*end), by_moment);
	for (const struct lifetime_event *start = starts; start < starts + list->count && !ret;
	     start++) {
		for (; end->moment < start->moment; end++) {
			usage_remove(&usages[end->storage->device], end);
			usage_remove(all, end);
		}
		usage_add(&usages[start->storage->device], start);
		usage_add(all, start);
		if (all->bytes > INT64_MAX)
			ret = fail(-EBADMSG, "no address space can hold its storages");
	}
	free(starts);
	return ret;
}

int trace_compute_peaks(struct gmm_trace *trace, const storage_list *believed)
{
	const size_t count = trace->devices.count;
	struct memory_usage *live = new_array(count + 1, 3 * sizeof(*live)), *by_file_id, *resident;
	int ret;

	if (!live)
		return no_memory();
	by_file_id = live + count + 1;
	resident = by_file_id + count + 1;
	ret = sweep(&trace->storages, false, live, count)	?:
		      sweep(believed, false, by_file_id, count) ?:
		      sweep(&trace->storages, true, resident, count);
	for (size_t i = 0; i <= count && !ret; i++) {
		struct gmm_traced_figures *figures =
			i < count ? &trace->devices.at[i] : &trace->all;

		figures->ids_in_file = by_file_id[i].seen;
		figures->storages = live[i].seen;
		figures->peak_bytes = live[i].peak_bytes;
		figures->peak_moment = live[i].peak_moment;
		figures->peak_storages = live[i].peak_storages;
		figures->believed_peak_bytes = by_file_id[i].peak_bytes;
		figures->resident_peak_bytes = resident[i].peak_bytes;
		figures->resident_peak_moment = resident[i].peak_moment;
		if (resident[i].peak_storage) {
			figures->resident_peak_phase = resident[i].peak_storage->phase;
			figures->resident_peak_operator = resident[i].peak_storage->made_by;
		}
	}
	free(live);
	return ret;
}
