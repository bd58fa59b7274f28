// SPDX-License-Identifier: MIT
/*
 * A treap. The key is the start, then the node's address; the priority is a hash of that address.
 */
#include "core/span.h"
#include "core/util.h"

static bool sorts_before(const struct span *a, const struct span *b)
{
	return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

static bool has_priority(const struct span *a, const struct span *b)
{
	return hash_u64((uintptr_t)a) > hash_u64((uintptr_t)b);
}

static struct span *update_max_end(struct span *span)
{
	span->max_end = span->end;
	for (int i = 0; i < 2; i++)
		if (span->child[i])
			span->max_end = max_u64(span->max_end, span->child[i]->max_end);
	return span;
}

void span_insert(struct span **root, struct span *span)
{
	struct span *top = *root, *child;
	int side;

	if (!top) {
		span->child[0] = span->child[1] = NULL;
		*root = update_max_end(span);
		return;
	}
	side = sorts_before(top, span);
	span_insert(&top->child[side], span);
	child = top->child[side];
	if (has_priority(child, top)) {
		top->child[side] = child->child[!side];
		child->child[!side] = update_max_end(top);
		top = child;
	}
	*root = update_max_end(top);
}

static struct span *join(struct span *left, struct span *right)
{
	if (!left || !right)
		return left ? left : right;
	if (has_priority(left, right)) {
		left->child[1] = join(left->child[1], right);
		return update_max_end(left);
	}
	right->child[0] = join(left, right->child[0]);
	return update_max_end(right);
}

void span_remove(struct span **root, struct span *span)
{
	struct span *top = *root;

	if (top == span) {
		*root = join(span->child[0], span->child[1]);
		return;
	}
	span_remove(&top->child[sorts_before(top, span)], span);
	update_max_end(top);
}

struct span *span_find(struct span *root, const struct span *after, uint64_t start, uint64_t end)
{
	for (; root && root->max_end > start; root = root->child[1]) {
		struct span *found;

		if (after && !sorts_before(after, root))
			continue;
		found = span_find(root->child[0], after, start, end);
		if (found || root->start >= end)
			return found;
		if (root->end > start)
			return root;
	}
	return NULL;
}
