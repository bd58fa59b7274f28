// SPDX-License-Identifier: GPL-2.0
/* The attributes of a launch, which a kernel node keeps. */
#include <string.h>
#include <sys/param.h>

#include "work.h"

#define MAX_PORTABLE_CLUSTER 8
#define MAX_CLUSTER 16
#define HIGHEST_PRIORITY (-5)
#define SYNC_DOMAINS 4

#define FIELD(id, member, version)                                             \
	{                                                                      \
		CU_LAUNCH_ATTRIBUTE_##id, offsetof(struct attributes, member), \
			sizeof(default_attributes.member), version             \
	}

const struct attributes default_attributes = { .domain_map = { 0, 1 }, .carveout = -1U };

/* Each is laid out as the start of a CUlaunchAttributeValue. */
static const struct field {
	CUlaunchAttributeID id;
	size_t offset;
	size_t size;
	unsigned long version;
} fields[] = {
	FIELD(ACCESS_POLICY_WINDOW, window, 11000),
	FIELD(COOPERATIVE, cooperative, 11000),
	FIELD(CLUSTER_DIMENSION, cluster, 11080),
	FIELD(CLUSTER_SCHEDULING_POLICY_PREFERENCE, cluster_policy, 11080),
	FIELD(PRIORITY, priority, 11070),
	FIELD(MEM_SYNC_DOMAIN_MAP, domain_map, 12000),
	FIELD(MEM_SYNC_DOMAIN, domain, 12000),
	FIELD(DEVICE_UPDATABLE_KERNEL_NODE, device_updatable, 12040),
#if CUDA_VERSION >= 12080
	FIELD(PREFERRED_SHARED_MEMORY_CARVEOUT, carveout, 12050),
	FIELD(PREFERRED_CLUSTER_DIMENSION, preferred_cluster, 12080),
#endif
#if CUDA_VERSION >= 13000
	FIELD(NVLINK_UTIL_CENTRIC_SCHEDULING, nvlink, 13000),
#endif
};

static const struct field *field_of(CUlaunchAttributeID id)
{
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		if (fields[i].id == id && fields[i].version <= config.driver)
			return &fields[i];
	return NULL;
}

static bool values_valid(const struct attributes *a)
{
	return a->window.hitRatio >= 0 && a->window.hitRatio <= 1 &&
	       a->window.hitProp <= CU_ACCESS_PROPERTY_PERSISTING &&
	       a->window.missProp <= CU_ACCESS_PROPERTY_STREAMING &&
	       a->cluster_policy <= CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING &&
	       a->domain_map.default_ < SYNC_DOMAINS && a->domain_map.remote < SYNC_DOMAINS &&
	       a->domain <= CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE && a->device_updatable <= 1 &&
	       (a->carveout <= 100 || a->carveout == default_attributes.carveout) && a->nvlink <= 1;
}

/* Caller must then call attributes_check(). */
CUresult attribute_set(struct launch *launch, CUlaunchAttributeID id,
		       const CUlaunchAttributeValue *value)
{
	struct attributes next = launch->attributes;
	const struct field *field = field_of(id);

	if (!field || !value)
		return CUDA_ERROR_INVALID_VALUE;
	memcpy((char *)&next + field->offset, value, field->size);
	if (!values_valid(&next) || next.device_updatable < launch->attributes.device_updatable)
		return CUDA_ERROR_INVALID_VALUE;
	/* An unset cluster dimension reads as zeros, which cannot be written back. */
	if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && !next.cluster.x)
		return CUDA_ERROR_INVALID_CLUSTER_SIZE;
	next.priority = MAX(HIGHEST_PRIORITY, MIN(next.priority, 0));
	launch->attributes = next;
	return CUDA_SUCCESS;
}

/* The rest of @value is left as it was. */
CUresult attribute_get(const struct launch *launch, CUlaunchAttributeID id,
		       CUlaunchAttributeValue *value)
{
	const struct field *field = field_of(id);

	if (!field || !value)
		return CUDA_ERROR_INVALID_VALUE;
	memcpy(value, (const char *)&launch->attributes + field->offset, field->size);
	return CUDA_SUCCESS;
}

static bool cluster_fits(const struct launch *launch)
{
	const struct function *function = launch->function;
	struct launch_dim cluster = launch->attributes.cluster, grid = launch->grid;
	struct launch_dim required = {
		function_attribute(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH),
		function_attribute(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT),
		function_attribute(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH),
	};
	bool large =
		function_attribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);

	if (required.x || required.y || required.z) {
		if (cluster.x && memcmp(&cluster, &required, sizeof(cluster)) != 0)
			return false;
		cluster = required;
	} else if (!cluster.x) {
		return true;
	}
	return cluster.x && cluster.y && cluster.z && !(grid.x % cluster.x) &&
	       !(grid.y % cluster.y) && !(grid.z % cluster.z) &&
	       (uint64_t)cluster.x * cluster.y * cluster.z <=
		       (large ? MAX_CLUSTER : MAX_PORTABLE_CLUSTER);
}

/* Checks the attributes against the rest of the launch. */
CUresult attributes_check(const struct launch *launch)
{
	if (launch->attributes.cooperative && launch->packed)
		return CUDA_ERROR_INVALID_VALUE;
	return cluster_fits(launch) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CLUSTER_SIZE;
}
