// SPDX-License-Identifier: MIT
/* What a trace's storages add up to, and where each would lie in its device's arena. */
#include "core/error.h"
#include "pool/planner.h"
#include "trace/trace.h"

struct level {
	uint64_t bytes, storages; /* now */
	uint64_t seen;
	uint64_t peak_bytes, peak_moment, peak_storages;
	const struct gmm_traced_storage *peak_storage; /* the one that completed the peak */
};

/* A storage begins or ends to count. */
struct event {
	uint64_t moment;
	const struct gmm_traced_storage *storage;
};

static void level_raise(struct level *level, const struct event *event)
{
	level->bytes += event->storage->bytes;
	level->storages++;
	level->seen++;
	if (level->bytes <= level->peak_bytes)
		return;
	level->peak_bytes = level->bytes;
	level->peak_moment = event->moment;
	level->peak_storages = level->storages;
	level->peak_storage = event->storage;
}

static void level_lower(struct level *level, const struct event *event)
{
	level->bytes -= event->storage->bytes;
	level->storages--;
}

static int by_moment(const void *left, const void *right)
{
	const struct event *a = left, *b = right;

	return compare(a->moment, b->moment) ?: compare(a->storage, b->storage);
}

/* Fills a level for each of @devices, and one more for all, with what is live or @resident. */
static int sweep(const storage_list *list, bool resident, struct level *levels, size_t devices)
{
	struct event *starts = new_array(list->count, 2 * sizeof(*starts)), *end;
	struct level *all = &levels[devices];
	int ret = 0;

	if (!starts)
		return no_memory();
	end = starts + list->count;
	for (size_t i = 0; i < list->count; i++) {
		const struct gmm_traced_storage *s = &list->at[i];

		starts[i] = (struct event){ resident ? s->resident_first : s->first, s };
		end[i] = (struct event){ resident ? s->resident_last : s->last, s };
	}
	qsort(starts, list->count, sizeof(*starts), by_moment);
	qsort(end, list->count, sizeof(*end), by_moment);
	for (const struct event *start = starts; start < starts + list->count && !ret; start++) {
		for (; end->moment < start->moment; end++) {
			level_lower(&levels[end->storage->device], end);
			level_lower(all, end);
		}
		level_raise(&levels[start->storage->device], start);
		level_raise(all, start);
		if (all->bytes > INT64_MAX)
			ret = fail(-EBADMSG, "no address space can hold its storages");
	}
	free(starts);
	return ret;
}

int trace_add_up(struct gmm_trace *trace, const storage_list *believed)
{
	const size_t count = trace->devices.count;
	struct level *live = new_array(count + 1, 3 * sizeof(*live)), *belief, *resident;
	int ret;

	if (!live)
		return no_memory();
	belief = live + count + 1;
	resident = belief + count + 1;
	ret = sweep(&trace->storages, false, live, count)   ?:
		      sweep(believed, false, belief, count) ?:
		      sweep(&trace->storages, true, resident, count);
	for (size_t i = 0; i <= count && !ret; i++) {
		struct gmm_traced_figures *figures =
			i < count ? &trace->devices.at[i] : &trace->all;

		figures->ids_in_file = belief[i].seen;
		figures->storages = live[i].seen;
		figures->peak_bytes = live[i].peak_bytes;
		figures->peak_moment = live[i].peak_moment;
		figures->peak_storages = live[i].peak_storages;
		figures->believed_peak_bytes = belief[i].peak_bytes;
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

static int plan_device(struct gmm_trace *trace, size_t device, struct parcel *parcels)
{
	uint64_t *total = &trace->devices.at[device].planned_bytes;
	size_t count = 0;
	int ret;

	for (size_t i = 0; i < trace->storages.count; i++) {
		const struct gmm_traced_storage *s = &trace->storages.at[i];

		if (s->device == device)
			parcels[count++] =
				(struct parcel){ { s->first, s->last + 1 }, s->bytes, .index = i };
	}
	ret = pack(parcels, count, NULL, NULL, total);
	if (ret == PACKED_IN_LAYERS)
		ret = vec_push(&trace->warnings,
			       "so many storages are live together that the plan leaves some gaps "
			       "unsearched, and may be larger than it need be");
	if (ret)
		return ret;
	for (size_t i = 0; i < count; i++)
		trace->storages.at[parcels[i].index].offset = parcels[i].offset;
	trace->all.planned_bytes += *total;
	if (trace->all.planned_bytes > INT64_MAX)
		return fail(-EBADMSG, "no address space can hold its arenas");
	return 0;
}

int trace_plan(struct gmm_trace *trace)
{
	struct parcel *parcels = new_array(trace->storages.count, sizeof(*parcels));
	int ret = parcels ? 0 : no_memory();

	for (size_t device = 0; device < trace->devices.count && !ret; device++)
		ret = plan_device(trace, device, parcels);
	free(parcels);
	return ret;
}
