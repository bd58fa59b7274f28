/* SPDX-License-Identifier: MIT */
/* Names in a graph file. Documentation/formats.rst describes it. */
#ifndef GRAPH_FILE_H
#define GRAPH_FILE_H

#define KIND_KEY "gmm.kind"
#define KIND_GRAPH "graph"
#define MANIFEST_NAME "manifest"
#define IMAGE_NAME "image.%zu"
#define IMAGE_NAME_MAX 32

#endif /* GRAPH_FILE_H */
