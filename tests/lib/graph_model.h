/* SPDX-License-Identifier: GPL-2.0 */
/* A small graph for the tests that need just any. */
#ifndef GRAPH_MODEL_H
#define GRAPH_MODEL_H

#include "fixture.h"

#define SIZE 4096

/* out = in, by way of every kind of node: a fill, a kernel on each half, and a copy. */
struct model {
	struct gmm_tensor in, work, out;
	struct gmm_graph *graph;
};

static inline struct gmm_tensor half(struct gmm_tensor whole, int which)
{
	return words_at(whole.id, whole.offset + which * SIZE / 2, SIZE / 2);
}

static inline struct model capture(struct rig *rig, uint32_t pattern)
{
	struct model m = { patterned(rig, SIZE, GMM_DEVICE, pattern), words(rig, SIZE, GMM_DEVICE),
			   patterned(rig, SIZE, GMM_HOST, 0) };

	must(gmm_capture_begin(rig->stream));
	must(gmm_fill(rig->stream, &m.work, &(uint32_t){ 0 }));
	for (int i = 0; i < 2; i++) {
		must(launch_axpy(rig, half(m.work, i), 3, half(m.in, i)));
		must(launch_axpy(rig, half(m.work, i), -2, half(m.in, i)));
	}
	must(gmm_copy(rig->stream, &m.out, &m.work));
	must(gmm_capture_end(rig->stream, LIST(NAMES("in", "work", "out"), m.in, m.work, m.out),
			     NULL, &m.graph));
	return m;
}

static inline struct gmm_graph_info graph_info(struct gmm_graph *graph)
{
	struct gmm_graph_info info = { .size = sizeof(info) };

	must(gmm_graph_query(graph, &info));
	return info;
}

static inline struct gmm_tensor scratch_words(struct gmm_stream *stream, size_t bytes,
					      enum gmm_place place)
{
	struct gmm_tensor tensor;

	must(gmm_capture_scratch(stream, place, GMM_U32, 1, (int64_t[]){ bytes / 4 }, &tensor));
	return tensor;
}

/* out = in, by way of scratch. */
static inline int through_scratch(void *arg, struct gmm_stream *stream, const struct gmm_list *list)
{
	struct gmm_tensor between =
		scratch_words(stream, gmm_tensor_count(list->tensors) * 4, GMM_DEVICE);

	return gmm_copy(stream, &between, &list->tensors[0]) ?:
		       gmm_copy(stream, &list->tensors[1], &between);
}

#endif /* GRAPH_MODEL_H */
