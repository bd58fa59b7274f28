// SPDX-License-Identifier: MIT
/* Lists the pointers of a graph that stays the framework's, which checks them itself. */
#include <string.h>

#include "graph/import/import.h"

/* Linux maps nothing below mmap_min_addr, and user addresses have at most 56 bits. */
#define LOWEST_ADDRESS (1ULL << 16)
#define ADDRESS_LIMIT (1ULL << 56)

static void list_arguments(const struct foreign_function *function, const struct foreign_node *node,
			   gmm_pointer_fn fn, void *arg)
{
	for (size_t i = 0; i < function->params.count; i++) {
		const struct foreign_param *param = &function->params.at[i];
		size_t end = min_u64(param->offset + param->size, node->args_size);
		uint64_t word;

		if (param->offset % sizeof(word))
			continue;
		for (size_t at = param->offset; at + sizeof(word) <= end; at += sizeof(word)) {
			memcpy(&word, node->args + at, sizeof(word));
			if (word >= LOWEST_ADDRESS && word < ADDRESS_LIMIT)
				fn(arg, function->name, word, param->size);
		}
	}
}

int gmm_import_list_pointers(struct gmm *gmm, void *cugraph, const struct gmm_operators *operators,
			     gmm_pointer_fn fn, void *arg)
{
	int ret = cugraph && fn ? context_check(gmm) : fail_null();
	const struct gmm_operator **operator_of = NULL;
	struct foreign foreign = {};

	if (!ret && !gmm->device->is_gpu)
		ret = fail(-EOPNOTSUPP, "the host backend has no CUDA graphs");
	if (!ret)
		ret = import_check_operators(operators);
	if (ret)
		return ret;

	ret = gmm->device->graphs->read_graph(gmm->device, cugraph, &foreign);
	if (!ret && operators)
		ret = gmm->device->graphs->find_originals(gmm->device, cugraph, &foreign) ?:
			      import_assign_operators(operators, &foreign, &operator_of);
	for (size_t i = 0; i < foreign.nodes.count && !ret; i++) {
		const struct foreign_node *node = &foreign.nodes.at[i];

		for (size_t j = 0; j < foreign_nr_operands(node); j++)
			fn(arg, NULL, node->operands[j].captured.addr, sizeof(uint64_t));
		if (node->kind == FOREIGN_KERNEL && !(operator_of && operator_of[i]))
			list_arguments(&foreign.functions.at[node->function], node, fn, arg);
	}
	free(operator_of);
	foreign_release(gmm->device, &foreign);
	return ret;
}
