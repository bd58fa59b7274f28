/* SPDX-License-Identifier: MIT */
/* An intrusive interval tree. Spans may overlap or be equal. The caller provides the locking. */
#ifndef CORE_SPAN_H
#define CORE_SPAN_H

#include <stdint.h>

struct span {
	uint64_t start, end;
	uint64_t max_end; /* in this subtree */
	struct span *child[2];
};

void span_insert(struct span **root, struct span *span);
void span_remove(struct span **root, struct span *span);

/*
 * Returns the first span that overlaps [@start, @end) and sorts after @after, which may be NULL.
 * @after need not be in the tree any more.
 */
struct span *span_find(struct span *root, const struct span *after, uint64_t start, uint64_t end);

#define span_for_each(pos, root, start, end)                   \
	for ((pos) = span_find(root, NULL, start, end); (pos); \
	     (pos) = span_find(root, pos, start, end))

#endif /* CORE_SPAN_H */
