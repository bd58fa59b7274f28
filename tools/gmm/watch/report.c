// SPDX-License-Identifier: MIT
/* The report of a fault, and the summary as text and as JSON. */
#include <stdarg.h>
#include <sys/wait.h>

#include "watch.h"

/* In the text. The JSON has all of them. */
#define FAULT_FRAMES 16
#define SUMMARY_FRAMES 6
#define SUMMARY_SITES 10

static void __attribute__((format(printf, 2, 3))) line(FILE *to, const char *format, ...)
{
	char text[4096];
	va_list list;

	va_start(list, format);
	vsnprintf(text, sizeof(text), format, list);
	va_end(list);
	print_escaped(to, text);
	fputc('\n', to);
}

static void print_stack(FILE *to, json_t *stack, size_t most)
{
	for (size_t i = 0; i < most && i < json_array_size(stack); i++) {
		json_t *frame = json_array_get(stack, i);
		const char *function = get_string(frame, "function") ?: "??";

		if (get_string(frame, "file"))
			line(to, "    #%-2zu %.200s at %s:%d", i, function,
			     get_string(frame, "file"), (int)get_integer(frame, "line"));
		else
			line(to, "    #%-2zu %.200s in %s+%s", i, function,
			     basename(get_string(frame, "object") ?: "??"),
			     get_string(frame, "address"));
		if (!strcmp(function, "main"))
			break;
	}
}

static void print_range(FILE *to, const char *verb, json_t *call)
{
	line(to, "  %s %s at %s, by %s from", verb, size_of(get_integer(call, "bytes")),
	     get_string(call, "address"), get_string(call, "call"));
	print_stack(to, json_object_get(call, "stack"), FAULT_FRAMES);
}

void print_fault(FILE *to, json_t *fault)
{
	const bool use = !strcmp(get_string(fault, "kind"), "use");
	json_t *pin = json_object_get(fault, "pin");

	line(to, "gmm watch: process %d: %s %s a pinned range in which pages were %s",
	     (int)get_integer(fault, "pid"), get_string(fault, "call"),
	     use ? "uses" : "fails because of", get_string(fault, "cause"));
	print_range(to, use ? "Uses" : "Pins", fault);
	if (json_is_object(pin))
		print_range(to, "Pinned", pin);
	line(to, "  %s. Unregister or free pinned memory through CUDA before its pages change.",
	     json_is_true(json_object_get(fault, "repaired")) ? "Repairing it" : "The call fails");
	fflush(to);
}

static int by_bytes(const void *left, const void *right)
{
	return compare(get_integer(*(json_t *const *)right, "bytes"),
		       get_integer(*(json_t *const *)left, "bytes"));
}

/* Returns the sites that still have pins, the largest first. Only the first @most get a stack. */
static json_t *leftovers(const struct watch *watch, size_t most)
{
	json_t **order = or_exit(calloc(json_object_size(watch->sites) + 1, sizeof(json_t *)));
	json_t *list = or_exit(json_array()), *site;
	size_t count = 0;
	const char *key;

	json_object_foreach(watch->sites, key, site)
		if (get_integer(site, "count"))
			order[count++] = site;
	qsort(order, count, sizeof(json_t *), by_bytes);
	for (size_t i = 0; i < count; i++) {
		site = or_exit(json_copy(order[i]));
		json_object_del(site, "packed");
		if (i < most)
			set_json(site, "stack", site_stack(order[i]));
		append_json(list, site);
	}
	free(order);
	return list;
}

static size_t total_count(json_t *faults)
{
	size_t total = 0;
	const char *key;
	json_t *fault;

	json_object_foreach(faults, key, fault)
		total += get_integer(fault, "count");
	return total;
}

static void print_leftovers(const struct watch *watch)
{
	json_t *list = leftovers(watch, SUMMARY_SITES);
	const size_t count = json_array_size(list);

	for (size_t i = 0; i < count && i < SUMMARY_SITES; i++) {
		json_t *site = json_array_get(list, i);

		line(watch->out, "  Never unregistered or freed: %s in %d range%s, by %s from",
		     size_of(get_integer(site, "bytes")), (int)get_integer(site, "count"),
		     plural(get_integer(site, "count")), get_string(site, "call"));
		print_stack(watch->out, json_object_get(site, "stack"), SUMMARY_FRAMES);
	}
	if (count > SUMMARY_SITES)
		line(watch->out, "  --json lists %zu more such call sites.", count - SUMMARY_SITES);
	json_decref(list);
}

void print_summary(const struct watch *watch)
{
	const size_t faults = total_count(watch->faults), uncertain = total_count(watch->uncertain);
	const char *warning;
	json_t *unused;

	if (watch->pins)
		line(watch->out,
		     "gmm watch: %" PRIu64 " range%s pinned by %" PRIu64
		     " process%s, with a peak of %s",
		     watch->pins, plural(watch->pins), watch->processes,
		     watch->processes == 1 ? "" : "es", size_of(watch->peak));
	else
		line(watch->out, "gmm watch: no process was seen to pin memory through CUDA");
	print_leftovers(watch);
	json_object_foreach(watch->warnings, warning, unused)
		line(watch->out, "gmm watch: warning: %s", warning);
	if (uncertain)
		line(watch->out,
		     "gmm watch: warning: %zu call%s used pages that may have been replaced; "
		     "gmm.ko has no pin to tell by, and --json lists them",
		     uncertain, plural(uncertain));
	if (faults)
		line(watch->out, "gmm watch: %zu fault%s, at %zu place%s", faults, plural(faults),
		     json_object_size(watch->faults), plural(json_object_size(watch->faults)));
	else
		line(watch->out, "gmm watch: no fault was found");
}

static json_t *to_array(json_t *object, bool keys)
{
	json_t *array = or_exit(json_array()), *value;
	const char *key;

	json_object_foreach(object, key, value)
		append_json(array, keys ? path_json(key) : json_incref(value));
	return array;
}

json_t *summary_json(const struct watch *watch, int status)
{
	return json_pack(
		"{s:o, s:o, s:I, s:I, s:I, s:o, s:o, s:o, s:o}", "status",
		WIFEXITED(status) ? json_integer(WEXITSTATUS(status)) : json_null(), "signal",
		WIFSIGNALED(status) ? json_integer(WTERMSIG(status)) : json_null(), "processes",
		(json_int_t)watch->processes, "pins", (json_int_t)watch->pins, "peak_pinned_bytes",
		(json_int_t)watch->peak, "faults", to_array(watch->faults, false), "uncertain",
		to_array(watch->uncertain, false), "never_unregistered", leftovers(watch, SIZE_MAX),
		"warnings", to_array(watch->warnings, true));
}
