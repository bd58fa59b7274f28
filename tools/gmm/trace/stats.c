// SPDX-License-Identifier: MIT
/* gmm trace stats and gmm trace fix. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "trace.h"

#define LARGEST_SHOWN 5

/* The storages that are live at a peak, the largest first. */
struct crowd {
	struct gmm_traced_storage *at;
	size_t count;
};

int open_trace(const char *path, uint32_t flags, struct gmm_trace **out)
{
	const char *warning;

	if (gmm_trace_open(path, GMM_OPTS(gmm_trace_opts, .flags = flags), out))
		return report_failure();
	for (size_t i = 0; (warning = gmm_trace_warning(*out, i)); i++)
		complain("%s: warning: %s", path, warning);
	return EXIT_SUCCESS;
}

static struct gmm_trace_info info_of(const struct gmm_trace *trace)
{
	struct gmm_trace_info info = { sizeof(info) };

	gmm_trace_query(trace, &info);
	return info;
}

static struct gmm_traced_figures figures_of(const struct gmm_trace *trace, size_t device)
{
	struct gmm_traced_figures figures = { sizeof(figures) };

	gmm_trace_figures(trace, device, &figures);
	return figures;
}

static int by_falling_size(const void *left, const void *right)
{
	const struct gmm_traced_storage *a = left, *b = right;

	if (a->bytes != b->bytes)
		return a->bytes < b->bytes ? 1 : -1;
	return (a->id > b->id) - (a->id < b->id);
}

/* Its @at is NULL if memory is short. */
static struct crowd live_at_peak(const struct gmm_trace *trace, size_t device)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	struct gmm_traced_storage s = { sizeof(s) };
	struct crowd crowd = { calloc(f.peak_storages + 1, sizeof(s)) };

	if (!crowd.at)
		return crowd;
	for (size_t i = 0; !gmm_trace_storage(trace, i, &s) && s.first <= f.peak_moment; i++)
		if (s.last >= f.peak_moment && (!f.device || s.device == device))
			crowd.at[crowd.count++] = s;
	qsort(crowd.at, crowd.count, sizeof(s), by_falling_size);
	return crowd;
}

/* Gives @array back with @item at its end, or NULL. */
static json_t *append(json_t *array, json_t *item)
{
	if (!json_array_append_new(array, item))
		return array;
	json_decref(array);
	return NULL;
}

/* Ids have 64 bits, which few readers of JSON keep in a number. */
static json_t *storage_json(const struct gmm_trace *trace, const struct gmm_traced_storage *s)
{
	return json_pack("{s:o, s:o, s:s, s:I, s:I, s:I, s:I, s:s?, s:s, s:s, s:I, s:I, s:s?}",
			 "id", json_sprintf("%" PRIu64, s->id), "id_in_file",
			 json_sprintf("%" PRIu64, s->id_in_file), "device",
			 figures_of(trace, s->device).device, "bytes", (json_int_t)s->bytes,
			 "first", (json_int_t)s->first, "last", (json_int_t)s->last, "offset",
			 (json_int_t)s->offset, "made_by", s->made_by, "first_used_by",
			 s->first_used_by, "last_used_by", s->last_used_by, "resident_first",
			 (json_int_t)s->resident_first, "resident_last",
			 (json_int_t)s->resident_last, "phase", s->phase);
}

static json_t *peak_json(const struct gmm_trace *trace, size_t device)
{
	struct crowd crowd = live_at_peak(trace, device);
	json_t *list;

	if (!crowd.at)
		return NULL;
	list = json_array();
	for (size_t i = 0; i < crowd.count; i++)
		list = append(list, storage_json(trace, &crowd.at[i]));
	free(crowd.at);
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

	if (!json_object_update_new(json, resident_json(trace, device)))
		return json;
	json_decref(json);
	return NULL;
}

static json_t *warnings_json(const struct gmm_trace *trace)
{
	json_t *list = json_array();
	const char *warning;

	for (size_t i = 0; (warning = gmm_trace_warning(trace, i)); i++)
		list = append(list, json_string(warning));
	return list;
}

static json_t *blind_spots(const struct gmm_trace_info *info)
{
	json_t *list = json_array();

	if (info->recorded)
		return list;
	list = append(list, json_string("frees: a tensor that a variable holds after its last use "
					"is not counted from then on"));
	list = append(list, json_string("memory that no operator in the trace is given or returns, "
					"such as workspaces and an earlier step's gradients"));
	list = append(list,
		      json_sprintf("storages made outside operators: one that takes over an id "
				   "is merged with its last owner (%" PRIu64 " have no maker)",
				   info->unborn));
	list = append(list, json_string("an operator that returns an old storage that it was not "
					"given: that storage is split"));
	list = append(list, json_string("threads that pass an address to each other in the middle "
					"of an operator"));
	if (info->unstrided)
		list = append(list, json_string("strides, which this trace lacks: the sizes of "
						"sliced and expanded tensors are estimates"));
	return list;
}

static json_t *stats_json(const struct gmm_trace *trace, bool all)
{
	const struct gmm_trace_info info = info_of(trace);
	struct gmm_traced_storage s = { sizeof(s) };
	json_t *devices = json_array(), *storages = all ? json_array() : NULL;
	json_t *overall = figures_json(trace, GMM_TRACE_ALL_DEVICES), *json;

	for (size_t i = 0; i < info.devices; i++)
		devices = append(devices, figures_json(trace, i));
	for (size_t i = 0; all && !gmm_trace_storage(trace, i, &s); i++)
		storages = append(storages, storage_json(trace, &s));
	json = json_pack("{s:s, s:I, s:I, s:I, s:o, s:o, s:o}", "schema", info.schema, "nodes",
			 (json_int_t)info.nodes, "moments", (json_int_t)info.moments, "unborn",
			 (json_int_t)info.unborn, "warnings", warnings_json(trace), "cannot_see",
			 blind_spots(&info), "devices", devices);
	if ((all && json_object_set_new(json, "plan", storages)) ||
	    json_object_update(json, overall)) {
		json_decref(json);
		json = NULL;
	}
	json_decref(overall);
	return json;
}

static void print_figures(const struct gmm_trace *trace, size_t device)
{
	const struct gmm_traced_figures f = figures_of(trace, device);

	printf("%11" PRIu64 " %9" PRIu64 " %11s %11s %16s  ", f.ids_in_file, f.storages,
	       size_of(f.peak_bytes), size_of(f.planned_bytes), size_of(f.believed_peak_bytes));
	print_escaped(stdout, f.device ? f.device : "in all");
	putchar('\n');
}

static void print_storage(const struct gmm_trace *trace, const struct gmm_traced_storage *s)
{
	printf("%11s  id %" PRIu64 " on ", size_of(s->bytes), s->id);
	print_escaped(stdout, figures_of(trace, s->device).device);
	fputs(s->made_by ? ", made by " : ", first seen in ", stdout);
	print_escaped(stdout, s->made_by ? s->made_by : s->first_used_by);
	fputs(", last used by ", stdout);
	print_escaped(stdout, s->last_used_by);
	putchar('\n');
}

static int print_peak(const struct gmm_trace *trace, size_t device, bool all)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	struct crowd crowd = live_at_peak(trace, device);
	uint64_t rest = f.peak_bytes;
	size_t shown = 0;

	if (!crowd.at)
		return out_of_memory();
	fputs("\nthe live peak of ", stdout);
	print_escaped(stdout, f.device ? f.device : "all devices");
	printf(", at moment %" PRIu64 ", counts only what is still to be used:\n", f.peak_moment);
	for (; shown < crowd.count && (all || shown < LARGEST_SHOWN); shown++) {
		print_storage(trace, &crowd.at[shown]);
		rest -= crowd.at[shown].bytes;
	}
	if (shown < crowd.count)
		printf("%11s  in %zu more, which --all lists\n", size_of(rest),
		       crowd.count - shown);
	free(crowd.at);
	return EXIT_SUCCESS;
}

static int print_blind_spots(const struct gmm_trace_info *info)
{
	json_t *list = blind_spots(info);

	if (!list)
		return out_of_memory();
	puts(json_array_size(list) ?
		     "\nthe repair cannot see:" :
		     "\ngmm recorded this trace, so its ids and lifetimes are exact");
	for (size_t i = 0; i < json_array_size(list); i++)
		printf("  - %s\n", json_string_value(json_array_get(list, i)));
	json_decref(list);
	return EXIT_SUCCESS;
}

static int print_stats(const struct gmm_trace *trace, bool all)
{
	const struct gmm_trace_info info = info_of(trace);
	int status = EXIT_SUCCESS;

	for (size_t i = 0; i < info.devices && !status; i++)
		status = print_resident(trace, i, all);
	if (!status && info.devices > 1)
		status = print_resident(trace, GMM_TRACE_ALL_DEVICES, all);
	printf("%" PRIu64 " node%s, schema ", info.nodes, plural(info.nodes));
	print_escaped(stdout, info.schema);
	puts("\n\nids in file  storages   live peak     planned  peak by the ids  device");
	for (size_t i = 0; i < info.devices; i++)
		print_figures(trace, i);
	if (info.devices != 1)
		print_figures(trace, GMM_TRACE_ALL_DEVICES);
	for (size_t i = 0; i < info.devices && !status; i++)
		status = print_peak(trace, i, all);
	if (!status && info.devices > 1)
		status = print_peak(trace, GMM_TRACE_ALL_DEVICES, all);
	return status ? status : print_blind_spots(&info);
}

int cmd_trace_stats(const struct args *args)
{
	struct gmm_trace *trace;
	int status = open_trace(args->operands[0], 0, &trace);

	if (status)
		return status;
	status = args->json ? print_json(stats_json(trace, args->all)) :
			      print_stats(trace, args->all);
	gmm_trace_close(trace);
	return status;
}

static int report_fix(const struct gmm_trace *trace, bool json)
{
	const struct gmm_traced_figures f = figures_of(trace, GMM_TRACE_ALL_DEVICES);
	struct gmm_traced_storage s = { sizeof(s) };
	const struct gmm_trace_info info = info_of(trace);
	uint64_t renamed = 0;

	for (size_t i = 0; !gmm_trace_storage(trace, i, &s); i++)
		renamed += s.id != s.id_in_file;
	if (json)
		return print_json(json_pack(
			"{s:I, s:I, s:I, s:I, s:I, s:o}", "nodes", (json_int_t)info.nodes,
			"added_nodes", (json_int_t)info.added_nodes, "ids_in_file",
			(json_int_t)f.ids_in_file, "storages", (json_int_t)f.storages, "new_ids",
			(json_int_t)renamed, "warnings", warnings_json(trace)));
	printf("%" PRIu64 " storage%s, of which %" PRIu64 " got a new id\n", f.storages,
	       plural(f.storages), renamed);
	if (info.added_nodes)
		printf("%" PRIu64 " lost parent node%s added\n", info.added_nodes,
		       plural(info.added_nodes));
	return EXIT_SUCCESS;
}

int cmd_trace_fix(const struct args *args)
{
	struct gmm_trace *trace;
	int status = open_trace(args->operands[0], GMM_TRACE_NO_PLAN, &trace);

	if (status)
		return status;
	status = gmm_trace_fix(trace, args->operands[1]) ? report_failure() :
							   report_fix(trace, args->json);
	gmm_trace_close(trace);
	return status;
}
