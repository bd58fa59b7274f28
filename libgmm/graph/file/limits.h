/* SPDX-License-Identifier: MIT */
/* What a graph file may hold. A save keeps to it too, so that what is saved can be loaded. */
#ifndef GRAPH_FILE_LIMITS_H
#define GRAPH_FILE_LIMITS_H

#include "json/jansson.h"

/* Both are for the manifest or a graph, and fail with @err. */
int check_json_size(const char *name, uint64_t size, int err);
int check_json_counts(const char *name, const json_t *json, int err);

#endif /* GRAPH_FILE_LIMITS_H */
