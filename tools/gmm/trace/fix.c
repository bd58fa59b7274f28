// SPDX-License-Identifier: MIT
/* gmm trace fix: rewrites a trace with a distinct id for each storage. */
#include "trace.h"

static int fix(const struct args *args, const struct gmm_trace *trace)
{
	const struct gmm_traced_figures f = figures_of(trace, GMM_TRACE_ALL_DEVICES);
	struct gmm_traced_storage s = { sizeof(s) };
	const struct gmm_trace_info info = info_of(trace);
	uint64_t renamed = 0;

	if (gmm_trace_fix(trace, args->operands[1]))
		return report_failure();
	for (size_t i = 0; !gmm_trace_storage(trace, i, &s); i++)
		renamed += s.id != s.id_in_file;
	if (args->json)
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
	return with_trace(args, GMM_TRACE_NO_PLAN, fix);
}
