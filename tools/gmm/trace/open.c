// SPDX-License-Identifier: MIT
/* Opens a trace for a command, and queries it. */
#include "trace.h"

int open_trace(const char *path, uint32_t flags, struct gmm_trace **out)
{
	const char *warning;

	if (gmm_trace_open(path, GMM_OPTS(gmm_trace_opts, .flags = flags), out))
		return report_failure();
	for (size_t i = 0; (warning = gmm_trace_warning(*out, i)); i++)
		complain("%s: warning: %s", path, warning);
	return EXIT_SUCCESS;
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
