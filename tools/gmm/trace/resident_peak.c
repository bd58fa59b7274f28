// SPDX-License-Identifier: MIT
/* The part of gmm trace stats that breaks the resident peak down by phase and by operator. */
#include "trace.h"

#define OPERATORS_SHOWN 8

/* The storages in the peak that one operator, or one phase, created. */
struct total {
	const char *name; /* NULL for the storages that have none */
	uint64_t bytes, storages;
};

struct totals {
	struct total *at; /* the largest first */
	size_t count;
};

enum group_by {
	BY_PHASE,
	BY_OPERATOR
};

static int by_name(const void *left, const void *right)
{
	const struct total *a = left, *b = right;

	return a->name && b->name ? strcmp(a->name, b->name) : !b->name - !a->name;
}

static int by_bytes_descending(const void *left, const void *right)
{
	const struct total *a = left, *b = right;

	return compare(b->bytes, a->bytes) ?: by_name(a, b);
}

/* Merges the totals that have the same name, and sorts the result. */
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
	qsort(totals->at, count, sizeof(*totals->at), by_bytes_descending);
}

/* Caller frees the result's @at. */
static struct totals group_peak(const struct gmm_trace *trace, size_t device, enum group_by by)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	struct totals totals = { or_exit(calloc(f.storages + 1, sizeof(struct total))) };
	struct gmm_traced_storage s = { sizeof(s) };

	for (size_t i = 0; !gmm_trace_storage(trace, i, &s); i++)
		if ((!f.device || s.device == device) &&
		    s.resident_first <= f.resident_peak_moment &&
		    s.resident_last >= f.resident_peak_moment)
			totals.at[totals.count++] =
				(struct total){ by == BY_PHASE ? s.phase : s.made_by, s.bytes, 1 };
	merge(&totals);
	return totals;
}

/* Takes ownership of @totals. */
static json_t *totals_json(struct totals totals, const char *key)
{
	json_t *list = json_array();

	for (const struct total *t = totals.at; t < totals.at + totals.count; t++)
		append_json(list,
			    json_pack("{s:s?, s:I, s:I}", key, t->name, "bytes",
				      (json_int_t)t->bytes, "storages", (json_int_t)t->storages));
	free(totals.at);
	return list;
}

json_t *resident_json(const struct gmm_trace *trace, size_t device)
{
	const struct gmm_traced_figures f = figures_of(trace, device);

	return json_pack(
		"{s:I, s:I, s:s?, s:s?, s:o, s:o}", "resident_peak_bytes",
		(json_int_t)f.resident_peak_bytes, "resident_peak_moment",
		(json_int_t)f.resident_peak_moment, "resident_peak_phase", f.resident_peak_phase,
		"resident_peak_operator", f.resident_peak_operator, "resident_by_phase",
		totals_json(group_peak(trace, device, BY_PHASE), "phase"), "resident_by_operator",
		totals_json(group_peak(trace, device, BY_OPERATOR), "operator"));
}

/* Prints at most @limit rows, and the sum of the rest. Takes ownership of @totals. */
static void print_totals(struct totals totals, size_t limit, const char *unnamed)
{
	uint64_t rest = 0;

	for (size_t i = 0; i < totals.count; i++) {
		const struct total *t = &totals.at[i];

		if (i < limit)
			print_line("%11s  %s, in %" PRIu64 " storage%s", size_of(t->bytes),
				   t->name ?: unnamed, t->storages, plural(t->storages));
		else
			rest += t->bytes;
	}
	if (rest)
		printf("%11s  %zu more, which --all lists\n", size_of(rest), totals.count - limit);
	free(totals.at);
}

void print_resident(const struct gmm_trace *trace, size_t device, bool all)
{
	const struct gmm_traced_figures f = figures_of(trace, device);
	char phase[32] = "";

	if (f.resident_peak_phase)
		snprintf(phase, sizeof(phase), ", in the %s phase", f.resident_peak_phase);
	print_line("resident peak of %s: %s%s%s%s (moment %" PRIu64 ")", f.device ?: "all devices",
		   size_of(f.resident_peak_bytes), phase, f.resident_peak_operator ? ", at " : "",
		   f.resident_peak_operator ?: "", f.resident_peak_moment);
	if (!info_of(trace).recorded) {
		puts("by the phase that made it:");
		print_totals(group_peak(trace, device, BY_PHASE), SIZE_MAX,
			     "before the trace, such as weights");
	}
	puts("by the operator that made it:");
	print_totals(group_peak(trace, device, BY_OPERATOR), all ? SIZE_MAX : OPERATORS_SHOWN,
		     "none in the trace");
	putchar('\n');
}
