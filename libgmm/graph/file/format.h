/* SPDX-License-Identifier: MIT */
/* Names in a graph file. Documentation/formats.rst describes it. */
#ifndef GRAPH_FILE_FORMAT_H
#define GRAPH_FILE_FORMAT_H

#include <stdarg.h>
#include <stdio.h>

#include "graph/graph.h"

#define KIND_KEY "gmm.kind"
#define KIND_GRAPH "graph"
#define MANIFEST_NAME "manifest"
#define GRAPH_NAME "graph.%zu"
#define IMAGE_NAME "image.%zu"
#define BLOB_NAME_MAX 48

#define blob_name(...) format_blob_name((char[BLOB_NAME_MAX]){}, __VA_ARGS__)

static inline __printf(2, 3) const char *format_blob_name(char *buf, const char *format, ...)
{
	va_list list;

	va_start(list, format);
	vsnprintf(buf, BLOB_NAME_MAX, format, list);
	va_end(list);
	return buf;
}

/* The most bytes of an operation's args. */
#define ARGS_MAX (GMM_PUT_MAX > KERNEL_ARGS_MAX ? GMM_PUT_MAX : KERNEL_ARGS_MAX)

static inline const char *place_name(enum gmm_place place)
{
	return place == GMM_HOST ? "host" : "device";
}

#endif /* GRAPH_FILE_FORMAT_H */
