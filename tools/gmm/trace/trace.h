/* SPDX-License-Identifier: MIT */
/* What the gmm trace commands share. A device is an index, or GMM_TRACE_ALL_DEVICES. */
#ifndef GMM_TRACE_COMMANDS_H
#define GMM_TRACE_COMMANDS_H

#include "cli.h"

/* open.c */
/* Opens the trace that the first operand names, prints its warnings, and calls @action on it. */
int with_trace(const struct args *args, uint32_t flags,
	       int (*action)(const struct args *args, const struct gmm_trace *trace));
struct gmm_trace_info info_of(const struct gmm_trace *trace);
struct gmm_traced_figures figures_of(const struct gmm_trace *trace, size_t device);
json_t *warnings_json(const struct gmm_trace *trace);

/* An id is a JSON string, since few readers keep 64 bits in a number. */
#define id_json(id) json_sprintf("%" PRIu64, id)

/* resident_peak.c */
/* Returns an object with the keys that start with "resident_". */
json_t *resident_json(const struct gmm_trace *trace, size_t device);
/* Prints the resident peak and its breakdown, with only the largest operators unless @all. */
void print_resident(const struct gmm_trace *trace, size_t device, bool all);

#endif /* GMM_TRACE_COMMANDS_H */
