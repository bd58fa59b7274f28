// SPDX-License-Identifier: MIT
/* Writes trace_plot.html, a trace's storages as JSON, and trace_plot.js, which draws them. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli.h"

#define EMBED(name, path)                                                          \
	__asm__(".pushsection .rodata\n" #name ": .incbin \"" path "\"\n.byte 0\n" \
		".popsection");                                                    \
	extern const char(name)[] __attribute__((visibility("hidden")))

EMBED(plot_markup, "tools/gmm/trace/plot.html");
EMBED(plot_script, "tools/gmm/trace/plot.js");

struct page {
	const struct gmm_trace *trace;
	json_t *names; /* an array */
	json_t *numbers; /* where each name is in that */
	bool failed; /* for want of memory */
};

/* As a terminal would show it, which is also valid UTF-8. */
static json_t *text_json(const char *text)
{
	size_t size = gmm_escape(NULL, 0, text) + 1;
	char *escaped = malloc(size);
	json_t *json;

	if (!escaped)
		return NULL;
	gmm_escape(escaped, size, text);
	json = json_string(escaped);
	free(escaped);
	return json;
}

static void append(struct page *page, json_t *array, json_t *value)
{
	page->failed |= json_array_append_new(array, value);
}

/* -1 stands for NULL. */
static json_int_t name_number(struct page *page, const char *name)
{
	json_int_t number = json_array_size(page->names);
	json_t *known = name ? json_object_get(page->numbers, name) : NULL;

	if (!name || known)
		return name ? json_integer_value(known) : -1;
	append(page, page->names, text_json(name));
	page->failed |= json_object_set_new_nocheck(page->numbers, name, json_integer(number));
	return number;
}

/* A string, since JavaScript's numbers cannot hold every id. */
static json_t *id_json(uint64_t id)
{
	return json_sprintf("%llu", (unsigned long long)id);
}

static json_t *storage_json(struct page *page, const struct gmm_traced_storage *s)
{
	return json_pack("[I, I, I, I, I, I, I, o, o]", (json_int_t)s->first, (json_int_t)s->last,
			 (json_int_t)s->offset, (json_int_t)s->bytes, name_number(page, s->made_by),
			 name_number(page, s->first_used_by), name_number(page, s->last_used_by),
			 id_json(s->id), id_json(s->id_in_file));
}

static json_t *devices_json(struct page *page)
{
	struct gmm_traced_figures f = { .size = sizeof(f) };
	struct gmm_traced_storage s = { .size = sizeof(s) };
	json_t *devices = json_array();

	for (size_t i = 0; !gmm_trace_figures(page->trace, i, &f); i++)
		append(page, devices,
		       json_pack("{s:o, s:I, s:I, s:I, s:I, s:I, s:I, s:s?, s:[]}", "name",
				 text_json(f.device), "ids", (json_int_t)f.ids_in_file, "peak",
				 (json_int_t)f.peak_bytes, "peakMoment", (json_int_t)f.peak_moment,
				 "believed", (json_int_t)f.believed_peak_bytes, "planned",
				 (json_int_t)f.planned_bytes, "resident",
				 (json_int_t)f.resident_peak_bytes, "phase", f.resident_peak_phase,
				 "storages"));
	for (size_t i = 0; !gmm_trace_storage(page->trace, i, &s); i++)
		append(page, json_object_get(json_array_get(devices, s.device), "storages"),
		       storage_json(page, &s));
	return devices;
}

/* NULL without memory. */
static char *describe(const struct gmm_trace *trace, const char *path)
{
	struct gmm_trace_info info = { .size = sizeof(info) };
	struct page page = { trace, json_array(), json_object() };
	json_t *warnings = json_array(), *json;
	const char *warning;
	char *text;

	gmm_trace_query(trace, &info);
	for (size_t i = 0; (warning = gmm_trace_warning(trace, i)); i++)
		append(&page, warnings, text_json(warning));
	json = json_pack("{s:o, s:I, s:I, s:o, s:o, s:o}", "file", text_json(basename(path)),
			 "nodes", (json_int_t)info.nodes, "moments", (json_int_t)info.moments,
			 "warnings", warnings, "devices", devices_json(&page), "names", page.names);
	text = page.failed ? NULL : json_dumps(json, JSON_COMPACT | JSON_ENSURE_ASCII);
	json_decref(json);
	json_decref(page.numbers);
	return text;
}

/* Without a "<", no name can end the script element or begin a comment in it. */
static void print_page(FILE *to, const char *data)
{
	fprintf(to, "%s<script type=\"application/json\" id=\"trace\">", plot_markup);
	for (; *data; data++) {
		if (*data == '<')
			fputs("\\u003c", to);
		else
			putc(*data, to);
	}
	fprintf(to, "</script>\n<script>\n%s</script>\n", plot_script);
}

/* Closes @to, which is NULL if it could not be opened for @path. */
static int fill_file(FILE *to, const char *path, const char *data)
{
	bool failed;

	if (!to)
		return complain("%s: cannot create it: %m", path);
	print_page(to, data);
	failed = ferror(to);
	return fclose(to) || failed ? complain("%s: cannot write it: %m", path) : EXIT_SUCCESS;
}

/* An old page goes only once the new one is whole. A link stays. */
static int write_page(const char *path, const char *data)
{
	char target[PATH_MAX], temporary[PATH_MAX + 32];
	struct stat old;
	int status;
	FILE *to;

	if (!realpath(path, target) || stat(target, &old) || !S_ISREG(old.st_mode))
		return fill_file(fopen(path, "we"), path, data);
	if (access(target, W_OK))
		return complain("%s: cannot write it: %m", path);
	snprintf(temporary, sizeof(temporary), "%s.%d.tmp", target, getpid());
	to = fopen(temporary, "wxe");
	if (!to)
		return complain("%s: cannot create a file in its folder: %m", path);
	/* Some mounts have no modes to set. */
	fchmod(fileno(to), old.st_mode & ACCESSPERMS);
	status = fill_file(to, path, data);
	if (!status && rename(temporary, target))
		status = complain("%s: cannot replace it: %m", path);
	if (status)
		unlink(temporary);
	return status;
}

int cmd_trace_plot(const struct args *args)
{
	const char *in = args->operands[0], *out = args->operands[1];
	int status = EXIT_SUCCESS;
	struct gmm_trace *trace;
	char *data;

	if (!out && isatty(STDOUT_FILENO)) {
		complain("the page is HTML; name a file for it after the trace");
		return EXIT_USAGE;
	}
	if (out && same_file(in, out))
		return complain("%s: this is the trace itself; name another file for the page",
				out);
	if (open_trace(in, 0, &trace))
		return EXIT_FAILURE;
	data = describe(trace, in);
	gmm_trace_close(trace);
	if (!data)
		return out_of_memory();
	if (out)
		status = write_page(out, data);
	else
		print_page(stdout, data);
	free(data);
	return status;
}
