/* SPDX-License-Identifier: MIT */
/* The resident peak of a trace's device, or of GMM_TRACE_ALL_DEVICES, and what makes it up. */
#ifndef GMM_TRACE_RESIDENT_H
#define GMM_TRACE_RESIDENT_H

#include "cli.h"

/* An object with the keys that start with "resident_", or NULL if memory is short. */
json_t *resident_json(const struct gmm_trace *trace, size_t device);
/* Lists only the largest operators unless @all. Returns the exit status. */
int print_resident(const struct gmm_trace *trace, size_t device, bool all);

#endif /* GMM_TRACE_RESIDENT_H */
