// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trace.h"

#define OPERATORS_SHOWN 8

/* The storages of the peak that one operator, or one phase, has made. */
struct total {
	const char *name; /* NULL for those that none made */
	uint64_t bytes, storages;
};

struct totals {
	struct total *at; /* the largest first; NULL if memory is short */
	size_t count;
};

struct peak {
	struct gmm_traced_figures figures;
	struct totals by_phase, by_operator;
};

static int by_name(const void *left, const void *right)
{
	const struct total *a = left, *b = right;

	return a->name && b->name ? strcmp(a->name, b->name) : !b->name - !a->name;
}

static int by_falling_bytes(const void *left, const void *right)
{
	const struct total *a = left, *b = right;

	if (a->bytes != b->bytes)
		return a->bytes < b->bytes ? 1 : -1;
	return by_name(a, b);
}

/* Makes one total of all that have the same name. */
static void merge(struct totals *totals)
{
	size_t count = 0;

	qsort(totals->at, totals->count, sizeof(*totals->at), by_name);
	for (size_t i = 0; i < totals->count; i++) {
		if (count && !by_name(&totals->at[count - 1], &totals->at[i])) {
			totals->at[count - 1].bytes += totals->at[i].bytes;
			totals->at[count - 1].storages++;
		} else {
			totals->at[count++] = totals->at[i];
		}
	}
	totals->count = count;
	qsort(totals->at, count, sizeof(*totals->at), by_falling_bytes);
}

/* release_peak() follows, also if this fails for want of memory. */
static bool add_up_peak(const struct gmm_trace *trace, size_t device, struct peak *peak)
{
	struct gmm_traced_figures *f = &peak->figures;
	struct gmm_traced_storage s = { sizeof(s) };

	*peak = (struct peak){ { sizeof(*f) } };
	gmm_trace_figures(trace, device, f);
	peak->by_phase.at = calloc(f->storages + 1, sizeof(struct total));
	peak->by_operator.at = calloc(f->storages + 1, sizeof(struct total));
	if (!peak->by_phase.at || !peak->by_operator.at)
		return false;
	for (size_t i = 0; !gmm_trace_storage(trace, i, &s); i++) {
		if ((f->device && s.device != device) ||
		    s.resident_first > f->resident_peak_moment ||
		    s.resident_last < f->resident_peak_moment)
			continue;
		peak->by_phase.at[peak->by_phase.count++] = (struct total){ s.phase, s.bytes, 1 };
		peak->by_operator.at[peak->by_operator.count++] =
			(struct total){ s.made_by, s.bytes, 1 };
	}
	merge(&peak->by_phase);
	merge(&peak->by_operator);
	return true;
}

static void release_peak(struct peak *peak)
{
	free(peak->by_phase.at);
	free(peak->by_operator.at);
}

static json_t *totals_json(const struct totals *totals, const char *key)
{
	json_t *list = json_array();

	for (const struct total *t = totals->at; t < totals->at + totals->count; t++) {
		if (json_array_append_new(list, json_pack("{s:s?, s:I, s:I}", key, t->name, "bytes",
							  (json_int_t)t->bytes, "storages",
							  (json_int_t)t->storages))) {
			json_decref(list);
			return NULL;
		}
	}
	return list;
}

json_t *resident_json(const struct gmm_trace *trace, size_t device)
{
	struct peak peak;
	const struct gmm_traced_figures *f = &peak.figures;
	json_t *json = NULL;

	if (add_up_peak(trace, device, &peak))
		json = json_pack("{s:I, s:I, s:s?, s:s?, s:o, s:o}", "resident_peak_bytes",
				 (json_int_t)f->resident_peak_bytes, "resident_peak_moment",
				 (json_int_t)f->resident_peak_moment, "resident_peak_phase",
				 f->resident_peak_phase, "resident_peak_operator",
				 f->resident_peak_operator, "resident_by_phase",
				 totals_json(&peak.by_phase, "phase"), "resident_by_operator",
				 totals_json(&peak.by_operator, "operator"));
	release_peak(&peak);
	return json;
}

static void print_totals(const struct totals *totals, size_t most, const char *unnamed)
{
	uint64_t rest = 0;

	for (size_t i = 0; i < totals->count; i++) {
		const struct total *t = &totals->at[i];

		if (i >= most) {
			rest += t->bytes;
			continue;
		}
		printf("%11s  ", size_of(t->bytes));
		print_escaped(stdout, t->name ? t->name : unnamed);
		printf(", in %" PRIu64 " storage%s\n", t->storages, plural(t->storages));
	}
	if (rest)
		printf("%11s  %zu more, which --all lists\n", size_of(rest), totals->count - most);
}

static void print_peak(const struct peak *peak, bool recorded, bool all)
{
	const struct gmm_traced_figures *f = &peak->figures;

	fputs("resident peak of ", stdout);
	print_escaped(stdout, f->device ? f->device : "all devices");
	printf(": %s", size_of(f->resident_peak_bytes));
	if (f->resident_peak_phase)
		printf(", in the %s phase", f->resident_peak_phase);
	if (f->resident_peak_operator) {
		fputs(", at ", stdout);
		print_escaped(stdout, f->resident_peak_operator);
	}
	printf(" (moment %" PRIu64 ")\n", f->resident_peak_moment);
	if (!recorded) {
		puts("by the phase that made it:");
		print_totals(&peak->by_phase, SIZE_MAX, "before the trace, such as weights");
	}
	puts("by the operator that made it:");
	print_totals(&peak->by_operator, all ? SIZE_MAX : OPERATORS_SHOWN, "none in the trace");
	putchar('\n');
}

int print_resident(const struct gmm_trace *trace, size_t device, bool all)
{
	struct gmm_trace_info info = { sizeof(info) };
	struct peak peak;
	const bool added = add_up_peak(trace, device, &peak);

	gmm_trace_query(trace, &info);
	if (added)
		print_peak(&peak, info.recorded, all);
	release_peak(&peak);
	return added ? EXIT_SUCCESS : out_of_memory();
}
