// SPDX-License-Identifier: MIT
/* Opens a trace for a command, and queries it. */
#include "trace.h"

int with_trace(const struct args *args, uint32_t flags,
	       int (*action)(const struct args *args, const struct gmm_trace *trace))
{
	const char *path = args->operands[0], *warning;
	struct gmm_trace *trace;
	int status;

	if (gmm_trace_open(path, GMM_OPTS(gmm_trace_opts, .flags = flags), &trace))
		return report_failure();
	for (size_t i = 0; (warning = gmm_trace_warning(trace, i)); i++)
		complain("%s: warning: %s", path, warning);
	status = action(args, trace);
	gmm_trace_close(trace);
	return status;
}

struct gmm_trace_info info_of(const struct gmm_trace *trace)
{
	struct gmm_trace_info info = { sizeof(info) };

	gmm_trace_query(trace, &info);
	return info;
}

struct gmm_traced_figures figures_of(const struct gmm_trace *trace, size_t device)
{
	struct gmm_traced_figures figures = { sizeof(figures) };

	gmm_trace_figures(trace, device, &figures);
	return figures;
}

json_t *warnings_json(const struct gmm_trace *trace)
{
	json_t *list = json_array();
	const char *warning;

	for (size_t i = 0; (warning = gmm_trace_warning(trace, i)); i++)
		append_json(list, json_string(warning));
	return list;
}
