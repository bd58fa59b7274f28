// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <stdio.h>

#include <jansson.h>

#include "gmmstat.h"

/* Without memory these return NULL, which fails the jansson call that it is passed to. */

static json_t *counters_json(const struct counters *c)
{
	return json_pack("{sI sI sI sI sI sI}", "ranges", (json_int_t)c->ranges, "pinned_bytes",
			 (json_int_t)c->pinned_bytes, "watched_bytes", (json_int_t)c->watched_bytes,
			 "revalidations", (json_int_t)c->revalidations, "stale_unmap",
			 (json_int_t)c->stale_unmap, "stale_replace", (json_int_t)c->stale_replace);
}

static json_t *process_json(const struct process *process)
{
	json_t *object = json_pack("{sI sI ss}", "pid", (json_int_t)process->pid, "uid",
				   (json_int_t)process->uid, "name", process->name);

	if (json_object_update_new(object, counters_json(&process->counters))) {
		json_decref(object);
		return NULL;
	}
	return object;
}

/* The address is a string, since many readers hold numbers as doubles. */
static json_t *range_json(const struct range *range)
{
	return json_pack("{sI sI so sI ss sI sb sb sb ss}", "context", (json_int_t)range->context,
			 "slot", (json_int_t)range->slot, "address",
			 json_sprintf("%#" PRIx64, range->addr), "bytes", (json_int_t)range->length,
			 "state", range_state(range), "generation", (json_int_t)range->generation,
			 "pinned", range->flags & GMM_RANGE_PINNED, "shared",
			 range->flags & GMM_RANGE_SHARED, "over_limit",
			 range->flags & GMM_RANGE_OVER_LIMIT, "label", range->label);
}

int print_json(const struct sample *sample)
{
	json_t *root = json_pack("{s[] so}", "processes", "total", counters_json(&sample->total));
	int ret = root ? 0 : -1;

	for (size_t i = 0; !ret && i < sample->nr_processes; i++)
		ret = json_array_append_new(json_object_get(root, "processes"),
					    process_json(&sample->processes[i]));
	if (!ret && sample->pid)
		ret = json_object_set_new(root, "ranges", json_array());
	for (size_t i = 0; !ret && i < sample->nr_ranges; i++)
		ret = json_array_append_new(json_object_get(root, "ranges"),
					    range_json(&sample->ranges[i]));

	if (!ret) {
		ret = json_dumpf(root, stdout, 0);
		putchar('\n');
	}
	json_decref(root);
	return ret;
}
