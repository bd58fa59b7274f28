// SPDX-License-Identifier: MIT
/* gmm_trace_open(), and the calls that query an open trace. */
#include "core/error.h"
#include "core/opts.h"
#include "trace/trace.h"

const char *trace_intern(struct gmm_trace *trace, const char *string)
{
	void *entry = json_object_iter_at(trace->strings, string);

	if (!entry && !json_object_set_new_nocheck(trace->strings, string, json_null()))
		entry = json_object_iter_at(trace->strings, string);
	return json_object_iter_key(entry);
}

/* Added nodes precede the closing brackets, which truncation can put at the same offset. */
static int by_byte(const void *left, const void *right)
{
	const struct trace_edit *a = left, *b = right;

	return compare(a->byte, b->byte) ?: compare(b->adds_nodes, a->adds_nodes);
}

static int analyse(struct gmm_trace *trace, const char *path, uint32_t flags)
{
	struct parsed_trace parsed = {};
	storage_list believed = {};
	int ret = trace_read(trace, path, &parsed);

	if (!ret)
		ret = trace_assign_storage_ids(trace, &parsed, &believed);
	free(parsed.nodes.at);
	free(parsed.refs.at);
	free(parsed.devices.at);
	if (!ret)
		ret = trace_compute_peaks(trace, &believed);
	free(believed.at);
	if (!ret)
		vec_sort(&trace->edits, by_byte);
	return ret || (flags & GMM_TRACE_NO_PLAN) ? ret : trace_plan(trace);
}

int gmm_trace_open(const char *path, const struct gmm_trace_opts *theirs, struct gmm_trace **out)
{
	struct gmm_trace_opts opts = {};
	struct gmm_trace *trace;
	int ret;

	if (!path || !out)
		return fail_null();
	ret = opts_read(&opts, theirs);
	if (!ret)
		ret = check_flags(opts.flags, GMM_TRACE_NO_PLAN) ?: check_flags(opts.reserved, 0);
	if (ret)
		return ret;
	trace = calloc(1, sizeof(*trace));
	if (!trace)
		return no_memory();
	trace->strings = json_object();
	ret = trace->strings ? analyse(trace, path, opts.flags) : no_memory();
	if (ret) {
		gmm_trace_close(trace);
		return fail_in(ret, "%s", path);
	}
	*out = trace;
	return 0;
}

void gmm_trace_close(struct gmm_trace *trace)
{
	if (!trace)
		return;
	free(trace->devices.at);
	free(trace->storages.at);
	free(trace->warnings.at);
	free(trace->edits.at);
	free(trace->placeholders.at);
	free(trace->path);
	json_decref(trace->strings);
	free(trace);
}

const char *gmm_trace_warning(const struct gmm_trace *trace, size_t index)
{
	return trace && index < trace->warnings.count ? trace->warnings.at[index] : NULL;
}

int gmm_trace_query(const struct gmm_trace *trace, struct gmm_trace_info *info)
{
	return trace && info ? info_write(info, &trace->info) : fail_null();
}

int gmm_trace_figures(const struct gmm_trace *trace, size_t device,
		      struct gmm_traced_figures *figures)
{
	if (!trace || !figures)
		return fail_null();
	if (device == GMM_TRACE_ALL_DEVICES)
		return info_write(figures, &trace->all);
	if (device >= trace->devices.count)
		return fail(-ENOENT, "the trace has no device %zu", device);
	return info_write(figures, &trace->devices.at[device]);
}

int gmm_trace_storage(const struct gmm_trace *trace, size_t index,
		      struct gmm_traced_storage *storage)
{
	if (!trace || !storage)
		return fail_null();
	if (index >= trace->storages.count)
		return fail(-ENOENT, "the trace has no storage %zu", index);
	return info_write(storage, &trace->storages.at[index]);
}
