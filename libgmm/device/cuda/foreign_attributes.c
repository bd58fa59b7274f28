// SPDX-License-Identifier: MIT
/* Reads and restores a kernel node's attributes. No call lists them, so each is queried in turn. */
#include <string.h>

#include "device/cuda/foreign_graph.h"

/* By number, since older toolkits lack the later names. */
#define ATTRIBUTE_DEVICE_UPDATABLE 13

static const struct known_attribute {
	uint32_t id;
	size_t size; /* the bytes of the value that are significant */
} known[] = {
	{ ATTRIBUTE_WINDOW, offsetof(CUaccessPolicyWindow, missProp) + sizeof(CUaccessProperty) },
	{ 2, sizeof(int) }, /* cooperative */
	{ 4, 3 * sizeof(int) }, /* cluster dimensions */
	{ 5, sizeof(int) }, /* cluster scheduling */
	{ 8, sizeof(int) }, /* priority */
	{ 9, sizeof(CUlaunchMemSyncDomainMap) },
	{ 10, sizeof(int) }, /* memory sync domain */
	{ 11, 3 * sizeof(int) }, /* preferred cluster dimensions */
	{ ATTRIBUTE_DEVICE_UPDATABLE, sizeof(int) },
	{ 14, sizeof(int) }, /* shared memory carveout */
	{ 16, sizeof(int) }, /* NVLink scheduling */
};

_Static_assert(sizeof(CUkernelNodeAttrValue) == ATTRIBUTE_SIZE, "the driver pads it");

static const struct foreign_attribute zero;

/* An attribute that the driver or the GPU does not support reads as zero. */
static int get_attribute(struct cuda_device *dev, CUgraphNode node, const struct known_attribute *k,
			 struct foreign_attribute *out)
{
	CUkernelNodeAttrValue value = {};
	CUresult result = cuda_call(dev, GraphKernelNodeGetAttribute, node, k->id, &value);

	*out = (struct foreign_attribute){ k->id };
	if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED)
		return 0;
	memcpy(out->value, &value, k->size);
	return cuda_errno(dev, "cuGraphKernelNodeGetAttribute", result);
}

int cuda_read_attributes(struct cuda_device *dev, struct foreign_node *node)
{
	int ret = 0;

	for (const struct known_attribute *k = known; k < known + ARRAY_SIZE(known) && !ret; k++) {
		struct foreign_attribute attribute;

		ret = get_attribute(dev, node->handle, k, &attribute);
		if (ret || !memcmp(attribute.value, zero.value, k->size))
			continue;
		if (k->id == ATTRIBUTE_DEVICE_UPDATABLE)
			node->unsupported = "a kernel that the device may update";
		ret = vec_push(&node->attributes, attribute);
	}
	return ret;
}

/*
 * A driver may refuse to set the value that it reports as the default, so only other values are
 * set. Querying takes longer than creating the node, so the defaults are read once, from a
 * function's first node.
 */
int cuda_restore_attributes(struct cuda_device *dev, struct foreign_function *f,
			    const struct foreign_node *node)
{
	size_t used = 0;

	for (const struct known_attribute *k = known; k < known + ARRAY_SIZE(known); k++) {
		const struct foreign_attribute *saved =
			foreign_find_attribute(&node->attributes, k->id);
		size_t index = k - known;
		CUkernelNodeAttrValue value;
		int ret = 0;

		if (index == f->node_defaults.count)
			ret = vec_push(&f->node_defaults, zero) ?:
								  get_attribute(dev, node->handle, k,
										&f->node_defaults.at[index]);
		used += !!saved;
		memcpy(&value, saved ? saved->value : zero.value, sizeof(value));
		if (!ret && memcmp(&value, f->node_defaults.at[index].value, k->size) != 0)
			ret = cuda_do(dev, GraphKernelNodeSetAttribute, node->handle, k->id,
				      &value);
		if (ret)
			return fail_in(ret, "attribute %u", k->id);
	}
	if (used < node->attributes.count)
		return fail(-EOPNOTSUPP, "it has an attribute that needs a newer libgmm");
	return 0;
}
