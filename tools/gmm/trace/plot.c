// SPDX-License-Identifier: MIT
/* gmm trace plot: writes plot.html, a trace's storages as JSON, and plot.js, which draws them. */
#include <unistd.h>

#include "trace.h"

#define EMBED(name, path)                                                          \
	__asm__(".pushsection .rodata\n" #name ": .incbin \"" path "\"\n.byte 0\n" \
		".popsection");                                                    \
	extern const char(name)[] __attribute__((visibility("hidden")))

EMBED(plot_markup, "tools/gmm/trace/plot.html");
EMBED(plot_script, "tools/gmm/trace/plot.js");

struct page {
	const struct gmm_trace *trace;
	json_t *names; /* an array of the operators' names */
	json_t *indexes; /* an object that maps each name to its index in @names */
};

/* Returns the index of @name in @page->names, adding it if necessary, or -1 for NULL. */
static json_int_t name_index(struct page *page, const char *name)
{
	json_int_t index = json_array_size(page->names);
	json_t *known = name ? json_object_get(page->indexes, name) : NULL;

	if (!name || known)
		return name ? json_integer_value(known) : -1;
	append_json(page->names, escaped_json(name));
	if (json_object_set_new_nocheck(page->indexes, name, json_integer(index)))
		exit(out_of_memory());
	return index;
}

static json_t *storage_json(struct page *page, const struct gmm_traced_storage *s)
{
	return json_pack("[I, I, I, I, I, I, I, o, o]", (json_int_t)s->first, (json_int_t)s->last,
			 (json_int_t)s->offset, (json_int_t)s->bytes, name_index(page, s->made_by),
			 name_index(page, s->first_used_by), name_index(page, s->last_used_by),
			 id_json(s->id), id_json(s->id_in_file));
}

static json_t *devices_json(struct page *page)
{
	struct gmm_traced_figures f = { .size = sizeof(f) };
	struct gmm_traced_storage s = { .size = sizeof(s) };
	json_t *devices = json_array();

	for (size_t i = 0; !gmm_trace_figures(page->trace, i, &f); i++)
		append_json(devices,
			    json_pack("{s:o, s:I, s:I, s:I, s:I, s:I, s:I, s:s?, s:[]}", "name",
				      escaped_json(f.device), "ids", (json_int_t)f.ids_in_file,
				      "peak", (json_int_t)f.peak_bytes, "peakMoment",
				      (json_int_t)f.peak_moment, "believed",
				      (json_int_t)f.believed_peak_bytes, "planned",
				      (json_int_t)f.planned_bytes, "resident",
				      (json_int_t)f.resident_peak_bytes, "phase",
				      f.resident_peak_phase, "storages"));
	for (size_t i = 0; !gmm_trace_storage(page->trace, i, &s); i++)
		append_json(json_object_get(json_array_get(devices, s.device), "storages"),
			    storage_json(page, &s));
	return devices;
}

/* Returns the JSON text that plot.js reads. Caller frees it. */
static char *page_data(const struct gmm_trace *trace, const char *path)
{
	const struct gmm_trace_info info = info_of(trace);
	struct page page = { trace, json_array(), json_object() };
	json_t *json = json_pack(
		"{s:o, s:I, s:I, s:o, s:o, s:o}", "file", escaped_json(basename(path)), "nodes",
		(json_int_t)info.nodes, "moments", (json_int_t)info.moments, "warnings",
		warnings_json(trace), "devices", devices_json(&page), "names", page.names);
	char *text = or_exit(json_dumps(json, JSON_COMPACT | JSON_ENSURE_ASCII));

	json_decref(json);
	json_decref(page.indexes);
	return text;
}

/* Escapes "<", so that no name can end the script element or begin a comment in it. */
static bool print_page(FILE *to, void *json)
{
	fprintf(to, "%s<script type=\"application/json\" id=\"trace\">", plot_markup);
	for (const char *data = json; *data; data++) {
		if (*data == '<')
			fputs("\\u003c", to);
		else
			putc(*data, to);
	}
	fprintf(to, "</script>\n<script>\n%s</script>\n", plot_script);
	return !ferror(to);
}

static int write_directly(const char *path, char *data)
{
	FILE *to = fopen(path, "we");
	bool written;

	if (!to)
		return complain("%s: cannot create it: %m", path);
	written = print_page(to, data);
	return fclose(to) || !written ? complain("%s: cannot write it: %m", path) : EXIT_SUCCESS;
}

/* An existing regular file is replaced atomically. A symbolic link to it is kept. */
static int write_page(const char *path, char *data)
{
	char target[PATH_MAX], temporary[PATH_MAX + 32];

	if (!realpath(path, target) || !is_file(target))
		return write_directly(path, data);
	if (access(target, W_OK))
		return complain("%s: cannot write it: %m", path);
	snprintf(temporary, sizeof(temporary), "%s.%d.tmp", target, getpid());
	if (!write_temporary(temporary, target, print_page, data) &&
	    !rename_synced(temporary, target))
		return EXIT_SUCCESS;
	unlink(temporary);
	return EXIT_FAILURE;
}

static int plot(const struct args *args, const struct gmm_trace *trace)
{
	char *data = page_data(trace, args->operands[0]);
	int status = EXIT_SUCCESS;

	if (args->operands[1])
		status = write_page(args->operands[1], data);
	else
		print_page(stdout, data);
	free(data);
	return status;
}

int cmd_trace_plot(const struct args *args)
{
	const char *out = args->operands[1];

	if (!out && isatty(STDOUT_FILENO))
		return usage_error("the page is HTML; name a file for it after the trace");
	if (out && same_file(args->operands[0], out))
		return complain("%s: this is the trace itself; name another file for the page",
				out);
	return with_trace(args, 0, plot);
}
