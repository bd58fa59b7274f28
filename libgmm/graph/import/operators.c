// SPDX-License-Identifier: MIT
/*
 * A framework leaves some bytes of its kernels' arguments uninitialised, and they may hold old
 * pointers from the stack. If it reports the tensors of each call, those can be told from real
 * pointers.
 *
 * A word that looks like a pointer is a reason to check, copy or refuse, but never to patch, since
 * padding and integers look the same. Only the caller can rule one out. The Python package does so
 * for PyTorch's kernels, but not for cuBLAS's, whose workspace no operator receives.
 */
#include <string.h>

#include "graph/import/import.h"

int gmm_import_position(struct gmm *gmm, void *custream, void *const **nodes, size_t *count)
{
	int ret = nodes && count ? context_check(gmm) : fail_null();

	if (!ret && !gmm->device->is_gpu)
		ret = fail(-EOPNOTSUPP, "the host backend has no CUDA graphs");
	return ret ? ret :
		     gmm->device->graphs->capture_position(gmm->device, custream, nodes, count);
}

int import_check_operators(const struct gmm_operators *operators)
{
	if (!operators)
		return 0;
	if (!operators->kernels || (operators->count && !operators->each) ||
	    (operators->nr_temporaries && !operators->temporaries))
		return fail(-EINVAL, "an array of the operators is NULL");
	for (size_t i = 0; i < operators->count; i++) {
		const struct gmm_operator *call = &operators->each[i];

		if (!call->last || (call->nr_before && !call->before) ||
		    (call->nr_memory && !call->memory))
			return fail(-EINVAL, "operator %zu has NULL for a node or an array", i);
	}
	return 0;
}

static int by_original(const void *a, const void *b)
{
	return compare((uintptr_t)(*(const struct foreign_node *const *)a)->original,
		       (uintptr_t)(*(const struct foreign_node *const *)b)->original);
}

static bool came_before(const struct gmm_operator *call, const struct foreign_node *node)
{
	for (size_t i = 0; i < call->nr_before; i++)
		if (call->before[i] == node->original)
			return true;
	return false;
}

static bool is_bounded(const struct gmm_operators *operators, const struct foreign *foreign,
		       const struct foreign_node *node)
{
	if (node->kind != FOREIGN_KERNEL)
		return false;
	for (const char *const *part = operators->kernels; *part; part++)
		if (strstr(foreign->functions.at[node->function].name, *part))
			return true;
	return false;
}

/* Walks back from the call's last node. It stops at a join, where a path may be another call's. */
static void assign_nodes(const struct gmm_operators *operators, const struct gmm_operator *call,
			 const struct foreign *foreign, const struct foreign_node *node,
			 const struct gmm_operator **of_node)
{
	while (node->original && !came_before(call, node)) {
		if (is_bounded(operators, foreign, node))
			of_node[node - foreign->nodes.at] = call;
		if (node->after.count != 1)
			return;
		node = &foreign->nodes.at[node->after.at[0].from];
	}
}

int import_assign_operators(const struct gmm_operators *operators, const struct foreign *foreign,
			    const struct gmm_operator ***out)
{
	const size_t count = foreign->nodes.count, size = sizeof(struct foreign_node *);
	const struct foreign_node **sorted = new_array(count, size);

	*out = new_array(count, sizeof(struct gmm_operator *));
	if (!sorted || !*out) {
		free(sorted);
		return no_memory();
	}
	for (size_t i = 0; i < count; i++)
		sorted[i] = &foreign->nodes.at[i];
	qsort(sorted, count, size, by_original);

	for (size_t i = 0; i < operators->count; i++) {
		const struct gmm_operator *call = &operators->each[i];
		const struct foreign_node *key = &(struct foreign_node){ .original = call->last };
		const struct foreign_node **last = bsearch(&key, sorted, count, size, by_original);

		if (last)
			assign_nodes(operators, call, foreign, *last, *out);
	}
	free(sorted);
	return 0;
}

static bool ranges_contain(const struct gmm_extent *ranges, size_t count, uint64_t addr)
{
	for (size_t i = 0; i < count; i++)
		if (addr - ranges[i].start < ranges[i].bytes)
			return true;
	return false;
}

bool import_operator_may_access(const struct gmm_operators *operators,
				const struct gmm_operator *call, uint64_t addr)
{
	return ranges_contain(call->memory, call->nr_memory, addr) ||
	       ranges_contain(operators->temporaries, operators->nr_temporaries, addr);
}
