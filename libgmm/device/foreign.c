// SPDX-License-Identifier: MIT
/* Helpers for the description of a foreign graph. They do not call the driver themselves. */
#include <stdio.h>

#include "device/device.h"
#include "device/foreign.h"

uint64_t foreign_extent(const struct foreign_node *node, const struct foreign_operand *operand)
{
	uint64_t bytes;

	if (!node->width || !node->height || !node->depth)
		return 0;
	if (__builtin_mul_overflow(node->depth - 1, operand->rows, &bytes) ||
	    __builtin_add_overflow(bytes, node->height - 1, &bytes) ||
	    __builtin_mul_overflow(bytes, operand->pitch, &bytes) ||
	    __builtin_add_overflow(bytes, node->width, &bytes))
		return UINT64_MAX;
	return bytes;
}

bool foreign_copies_onto_itself(const struct foreign_node *node)
{
	uint64_t dst = node->operands[0].captured.addr, src = node->operands[1].captured.addr;

	return node->kind == FOREIGN_COPY && (dst - src < node->width || src - dst < node->width);
}

const struct foreign_attribute *foreign_find_attribute(const attribute_vec *attributes, uint32_t id)
{
	for (size_t i = 0; i < attributes->count; i++)
		if (attributes->at[i].id == id)
			return &attributes->at[i];
	return NULL;
}

const char *foreign_node_name(const struct foreign *foreign, size_t index, char buf[NODE_NAME_MAX])
{
	static const char *const kinds[] = {
		[FOREIGN_EMPTY] = "empty",
		[FOREIGN_COPY] = "a copy",
		[FOREIGN_MEMSET] = "a memset",
	};
	const struct foreign_node *node = &foreign->nodes.at[index];

	if (node->kind == FOREIGN_KERNEL)
		snprintf(buf, NODE_NAME_MAX, "node %zu (kernel \"%.*s\")", index,
			 KERNEL_NAME_QUOTED, foreign->functions.at[node->function].name);
	else
		snprintf(buf, NODE_NAME_MAX, "node %zu (%s)", index,
			 node->kind == FOREIGN_OTHER ? node->unsupported : kinds[node->kind]);
	return buf;
}

void foreign_release(struct device *device, struct foreign *foreign)
{
	if (foreign->graph && !foreign->borrowed)
		device->graphs->drop_graph(device, foreign->graph);
	for (size_t i = 0; i < foreign->functions.count; i++) {
		free(foreign->functions.at[i].name);
		free(foreign->functions.at[i].params.at);
		free(foreign->functions.at[i].attributes.at);
		free(foreign->functions.at[i].node_defaults.at);
	}
	for (size_t i = 0; i < foreign->nodes.count; i++) {
		free(foreign->nodes.at[i].after.at);
		free(foreign->nodes.at[i].args);
		free(foreign->nodes.at[i].attributes.at);
	}
	free(foreign->functions.at);
	free(foreign->nodes.at);
	*foreign = (struct foreign){};
}
