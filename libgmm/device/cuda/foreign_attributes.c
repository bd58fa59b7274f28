// SPDX-License-Identifier: MIT
/* The attributes of a kernel's node. No call lists them, so each is asked for. */
#include <string.h>

#include "device/cuda/foreign.h"

/* By number, since older toolkits lack the later names. */
#define ATTRIBUTE_DEVICE_UPDATABLE 13

static const struct known {
	uint32_t id;
	size_t size; /* of the bytes that mean something */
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

/* One that the driver or the GPU does not know reads as zero. */
static int get(struct cuda_device *dev, CUgraphNode node, const struct known *k,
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

int attributes_read(struct cuda_device *dev, struct foreign_node *node)
{
	int ret = 0;

	for (const struct known *k = known; k < known + ARRAY_SIZE(known) && !ret; k++) {
		struct foreign_attribute attribute;

		ret = get(dev, node->handle, k, &attribute);
		if (ret || !memcmp(attribute.value, zero.value, k->size))
			continue;
		if (k->id == ATTRIBUTE_DEVICE_UPDATABLE)
			node->flaw = "a kernel that the device may update";
		ret = vec_push(&node->attributes, attribute);
	}
	return ret;
}

/*
 * A driver may refuse to set what it has just given as the default, so that is left alone.
 * Asking takes longer than making the node, so a function's first node speaks for the rest.
 */
int attributes_restore(struct cuda_device *dev, struct foreign_function *f,
		       const struct foreign_node *node)
{
	size_t used = 0;

	for (const struct known *k = known; k < known + ARRAY_SIZE(known); k++) {
		const struct foreign_attribute *saved = attribute_find(&node->attributes, k->id);
		size_t index = k - known;
		CUkernelNodeAttrValue value;
		int ret = 0;

		if (index == f->node_defaults.count)
			ret = vec_push(&f->node_defaults, zero) ?:
				      get(dev, node->handle, k, &f->node_defaults.at[index]);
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
