// SPDX-License-Identifier: MIT
/* What a trace's storages add up to, and where each would lie in its device's arena. */
#include "core/error.h"
#include "storage/pack.h"
#include "trace/trace.h"

struct level {
	uint64_t bytes, storages; /* live now */
	uint64_t seen;
	uint64_t peak_bytes, peak_moment, peak_storages;
};

static void level_raise(struct level *level, const struct gmm_traced_storage *storage)
{
	level->bytes += storage->bytes;
	level->storages++;
	level->seen++;
	if (level->bytes <= level->peak_bytes)
		return;
	level->peak_bytes = level->bytes;
	level->peak_moment = storage->first;
	level->peak_storages = level->storages;
}

static void level_lower(struct level *level, const struct gmm_traced_storage *storage)
{
	level->bytes -= storage->bytes;
	level->storages--;
}

static int by_last(const void *left, const void *right)
{
	const struct gmm_traced_storage *const *a = left, *const *b = right;

	return compare((*a)->last, (*b)->last);
}

/* Fills a level for each device, and @all. */
static int sweep(const storage_list *list, struct level *levels, struct level *all)
{
	const struct gmm_traced_storage **ends = new_array(list->count, sizeof(*ends)),
					**end = ends;
	int ret = 0;

	if (!ends)
		return no_memory();
	for (size_t i = 0; i < list->count; i++)
		ends[i] = &list->at[i];
	qsort(ends, list->count, sizeof(*ends), by_last);
	for (size_t i = 0; i < list->count && !ret; i++) {
		const struct gmm_traced_storage *storage = &list->at[i];

		for (; (*end)->last < storage->first; end++) {
			level_lower(&levels[(*end)->device], *end);
			level_lower(all, *end);
		}
		level_raise(&levels[storage->device], storage);
		level_raise(all, storage);
		if (all->bytes > INT64_MAX)
			ret = fail(-EBADMSG, "no address space can hold its storages");
	}
	free(ends);
	return ret;
}

int trace_add_up(struct gmm_trace *trace, const storage_list *believed)
{
	const size_t count = trace->devices.count;
	struct level *truth = new_array(count + 1, sizeof(*truth));
	struct level *belief = new_array(count + 1, sizeof(*belief));
	int ret = truth && belief ? sweep(&trace->storages, truth, &truth[count]) : no_memory();

	if (!ret)
		ret = sweep(believed, belief, &belief[count]);
	for (size_t i = 0; i <= count && !ret; i++) {
		struct gmm_traced_figures *figures =
			i < count ? &trace->devices.at[i] : &trace->all;

		figures->ids_in_file = belief[i].seen;
		figures->storages = truth[i].seen;
		figures->peak_bytes = truth[i].peak_bytes;
		figures->peak_moment = truth[i].peak_moment;
		figures->peak_storages = truth[i].peak_storages;
		figures->believed_peak_bytes = belief[i].peak_bytes;
	}
	free(truth);
	free(belief);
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
