// SPDX-License-Identifier: MIT
/* gmm trace stats: reports a trace's storages, live peak and plan. */
#include "trace.h"

#define LARGEST_SHOWN 5

/* The storages that are live at a peak, the largest first. */
struct live_set {
	struct gmm_traced_storage *at;
	size_t count;
};

static int by_size_descending(const void *left, const void *right)
{
	const struct gmm_traced_storage *a = left, *b = right;

	return compare(b->bytes, a->bytes) ?: compare(a->id, b->id);
}

/* Caller frees the result's @at. */
static struct live_set live_at_peak(const struct gmm_trace *trace, size_t device)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	struct gmm_traced_storage s = { sizeof(s) };
	struct live_set live = { or_exit(calloc(f.peak_storages + 1, sizeof(s))) };

	for (size_t i = 0; !gmm_trace_storage(trace, i, &s) && s.first <= f.peak_moment; i++)
		if (s.last >= f.peak_moment && (!f.device || s.device == device))
			live.at[live.count++] = s;
	qsort(live.at, live.count, sizeof(s), by_size_descending);
	return live;
}

static json_t *storage_json(const struct gmm_trace *trace, const struct gmm_traced_storage *s)
{
	return json_pack("{s:o, s:o, s:s, s:I, s:I, s:I, s:I, s:s?, s:s, s:s, s:I, s:I, s:s?}",
			 "id", id_json(s->id), "id_in_file", id_json(s->id_in_file), "device",
			 figures_of(trace, s->device).device, "bytes", (json_int_t)s->bytes,
			 "first", (json_int_t)s->first, "last", (json_int_t)s->last, "offset",
			 (json_int_t)s->offset, "made_by", s->made_by, "first_used_by",
			 s->first_used_by, "last_used_by", s->last_used_by, "resident_first",
			 (json_int_t)s->resident_first, "resident_last",
			 (json_int_t)s->resident_last, "phase", s->phase);
}

static json_t *peak_json(const struct gmm_trace *trace, size_t device)
{
	struct live_set live = live_at_peak(trace, device);
	json_t *list = json_array();

	for (size_t i = 0; i < live.count; i++)
		append_json(list, storage_json(trace, &live.at[i]));
	free(live.at);
	return list;
}

static json_t *figures_json(const struct gmm_trace *trace, size_t device)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	json_t *json = json_pack(
		"{s:s*, s:I, s:I, s:I, s:I, s:I, s:I, s:o}", "device", f.device, "ids_in_file",
		(json_int_t)f.ids_in_file, "storages", (json_int_t)f.storages, "peak_bytes",
		(json_int_t)f.peak_bytes, "believed_peak_bytes", (json_int_t)f.believed_peak_bytes,
		"planned_bytes", (json_int_t)f.planned_bytes, "peak_moment",
		(json_int_t)f.peak_moment, "live_at_peak", peak_json(trace, device));

	if (json_object_update_new(json, resident_json(trace, device)))
		exit(out_of_memory());
	return json;
}

static json_t *blind_spots(const struct gmm_trace_info *info)
{
	json_t *list = json_array();

	if (info->recorded)
		return list;
	append_json(list, json_string("frees: a tensor that a variable holds after its last use "
				      "is not counted from then on"));
	append_json(list, json_string("memory that no operator in the trace is given or returns, "
				      "such as workspaces and an earlier step's gradients"));
	append_json(list,
		    json_sprintf("storages made outside operators: one that takes over an id "
				 "is merged with its last owner (%" PRIu64 " have no creator)",
				 info->unborn));
	append_json(list, json_string("an operator that returns an old storage that it was not "
				      "given: that storage is split"));
	append_json(list, json_string("threads that pass an address to each other in the middle "
				      "of an operator"));
	if (info->unstrided)
		append_json(list, json_string("strides, which this trace lacks: the sizes of "
					      "sliced and expanded tensors are estimates"));
	return list;
}

static json_t *stats_json(const struct gmm_trace *trace, bool all)
{
	const struct gmm_trace_info info = info_of(trace);
	struct gmm_traced_storage s = { sizeof(s) };
	json_t *devices = json_array(), *storages = all ? json_array() : NULL;
	json_t *json;

	for (size_t i = 0; i < info.devices; i++)
		append_json(devices, figures_json(trace, i));
	for (size_t i = 0; all && !gmm_trace_storage(trace, i, &s); i++)
		append_json(storages, storage_json(trace, &s));
	json = json_pack("{s:s, s:I, s:I, s:I, s:o, s:o, s:o}", "schema", info.schema, "nodes",
			 (json_int_t)info.nodes, "moments", (json_int_t)info.moments, "unborn",
			 (json_int_t)info.unborn, "warnings", warnings_json(trace), "cannot_see",
			 blind_spots(&info), "devices", devices);
	if ((all && json_object_set_new(json, "plan", storages)) ||
	    json_object_update_new(json, figures_json(trace, GMM_TRACE_ALL_DEVICES)))
		exit(out_of_memory());
	return json;
}

static void print_figures(const struct gmm_trace *trace, size_t device)
{
	const struct gmm_traced_figures f = figures_of(trace, device);

	print_line("%11" PRIu64 " %9" PRIu64 " %11s %11s %16s  %s", f.ids_in_file, f.storages,
		   size_of(f.peak_bytes), size_of(f.planned_bytes), size_of(f.believed_peak_bytes),
		   f.device ?: "in all");
}

static void print_live_peak(const struct gmm_trace *trace, size_t device, bool all)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	struct live_set live = live_at_peak(trace, device);
	uint64_t rest = f.peak_bytes;
	size_t shown = 0;

	putchar('\n');
	print_line("the live peak of %s, at moment %" PRIu64
		   ", counts only what is still to be used:",
		   f.device ?: "all devices", f.peak_moment);
	for (; shown < live.count && (all || shown < LARGEST_SHOWN); shown++) {
		const struct gmm_traced_storage *s = &live.at[shown];

		print_line("%11s  id %" PRIu64 " on %s, %s %s, last used by %s", size_of(s->bytes),
			   s->id, figures_of(trace, s->device).device,
			   s->made_by ? "made by" : "first seen in", s->made_by ?: s->first_used_by,
			   s->last_used_by);
		rest -= s->bytes;
	}
	if (shown < live.count)
		printf("%11s  in %zu more, which --all lists\n", size_of(rest), live.count - shown);
	free(live.at);
}

static void print_blind_spots(const struct gmm_trace_info *info)
{
	json_t *list = or_exit(blind_spots(info));

	puts(json_array_size(list) ?
		     "\nthe repair cannot see:" :
		     "\ngmm recorded this trace, so its ids and lifetimes are exact");
	for (size_t i = 0; i < json_array_size(list); i++)
		printf("  - %s\n", json_string_value(json_array_get(list, i)));
	json_decref(list);
}

static int report(const struct args *args, const struct gmm_trace *trace)
{
	const struct gmm_trace_info info = info_of(trace);
	const bool all = args->all;

	if (args->json)
		return print_json(stats_json(trace, all));
	for (size_t i = 0; i < info.devices; i++)
		print_resident(trace, i, all);
	if (info.devices > 1)
		print_resident(trace, GMM_TRACE_ALL_DEVICES, all);
	print_line("%" PRIu64 " node%s, schema %s", info.nodes, plural(info.nodes), info.schema);
	puts("\nids in file  storages   live peak     planned  peak by the ids  device");
	for (size_t i = 0; i < info.devices; i++)
		print_figures(trace, i);
	if (info.devices != 1)
		print_figures(trace, GMM_TRACE_ALL_DEVICES);
	for (size_t i = 0; i < info.devices; i++)
		print_live_peak(trace, i, all);
	if (info.devices > 1)
		print_live_peak(trace, GMM_TRACE_ALL_DEVICES, all);
	print_blind_spots(&info);
	return EXIT_SUCCESS;
}

int cmd_trace_stats(const struct args *args)
{
	return with_trace(args, 0, report);
}
