// SPDX-License-Identifier: MIT
/* Assigns each storage of a trace an offset in its device's arena. */
#include "core/error.h"
#include "pool/planner.h"
#include "trace/trace.h"

static int plan_device(struct gmm_trace *trace, size_t device, struct planned_buffer *parcels)
{
	uint64_t *total = &trace->devices.at[device].planned_bytes;
	size_t count = 0;
	int ret;

	for (size_t i = 0; i < trace->storages.count; i++) {
		const struct gmm_traced_storage *s = &trace->storages.at[i];

		if (s->device == device)
			parcels[count++] = (struct planned_buffer){ { s->first, s->last + 1 },
								    s->bytes,
								    .index = i };
	}
	ret = planner_place(parcels, count, NULL, NULL, total);
	if (ret == PLANNER_USED_LAYERS)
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
	struct planned_buffer *parcels = new_array(trace->storages.count, sizeof(*parcels));
	int ret = parcels ? 0 : no_memory();

	for (size_t device = 0; device < trace->devices.count && !ret; device++)
		ret = plan_device(trace, device, parcels);
	free(parcels);
	return ret;
}
