// SPDX-License-Identifier: MIT
/* The functions of a foreign graph. Their attributes and images are not part of the CUgraph. */
#include <dlfcn.h>
#include <string.h>

#include "device/cuda/foreign_graph.h"
#include "device/cuda/image_recorder.h"

/* Every settable attribute. Non-portable cluster sizes must be allowed before they are set. */
static const CUfunction_attribute settable[] = {
	CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
	CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
	CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
	CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
	CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
	CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
	CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
};

/* No call returns the number of parameters, so read until an index is invalid. */
static int read_params(struct cuda_device *dev, struct foreign_function *f)
{
	for (;;) {
		struct foreign_param param;
		CUresult result = cuda_call(dev, FuncGetParamInfo, f->function, f->params.count,
					    &param.offset, &param.size);
		int ret;

		if (result == CUDA_ERROR_INVALID_VALUE)
			return 0;
		ret = cuda_errno(dev, "cuFuncGetParamInfo", result) ?: vec_push(&f->params, param);
		if (ret)
			return ret;
	}
}

static int read_attributes(struct cuda_device *dev, struct foreign_function *f)
{
	int ret = 0;

	for (size_t i = 0; i < ARRAY_SIZE(settable) && !ret; i++) {
		struct foreign_attribute attribute = { settable[i] };
		int value;
		CUresult result =
			cuda_call(dev, FuncGetAttribute, &value, settable[i], f->function);

		if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED)
			continue;
		memcpy(attribute.value, &value, sizeof(value));
		ret = cuda_errno(dev, "cuFuncGetAttribute", result) ?:
			      vec_push(&f->attributes, attribute);
	}
	return ret;
}

/* A node may have a CUkernel instead of a CUfunction, and in either field. */
static int resolve(struct cuda_device *dev, CUfunction *function, CUkernel *kernel,
		   const char **name)
{
	if (*function) {
		CUresult result = cuda_call(dev, FuncGetName, name, *function);

		if (result != CUDA_ERROR_INVALID_HANDLE && result != CUDA_ERROR_INVALID_VALUE)
			return cuda_errno(dev, "cuFuncGetName", result);
		*kernel = (CUkernel)*function;
	}
	return cuda_do(dev, KernelGetFunction, function, *kernel) ?:
		       cuda_do(dev, FuncGetName, name, *function);
}

int cuda_function_intern(struct cuda_device *dev, struct foreign *foreign, CUfunction function,
			 CUkernel kernel, size_t *index)
{
	struct foreign_function *f;
	const char *name;
	int ret = resolve(dev, &function, &kernel, &name);

	if (ret)
		return ret;
	for (*index = 0; *index < foreign->functions.count; ++*index)
		if (foreign->functions.at[*index].function == function)
			return 0;

	ret = vec_push(&foreign->functions, (struct foreign_function){ NULL, function, kernel });
	if (ret)
		return ret;
	f = &foreign->functions.at[*index];
	f->name = strdup(name);
	return f->name ? read_params(dev, f) ?: read_attributes(dev, f) : no_memory();
}

/*
 * Raises the saved limit on dynamic shared memory to at least @bytes. A library may set the limit
 * before each launch, and leave it too low for an earlier one.
 */
void cuda_function_allow_shared(struct foreign_function *f, int bytes)
{
	for (size_t i = 0; i < f->attributes.count; i++) {
		struct foreign_attribute *attribute = &f->attributes.at[i];
		int allowed;

		memcpy(&allowed, attribute->value, sizeof(allowed));
		if (attribute->id == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
		    allowed < bytes)
			memcpy(attribute->value, &bytes, sizeof(bytes));
	}
}

int cuda_find_image(struct device *device, const struct foreign_function *f,
		    struct foreign_image *image)
{
	typeof(gmm_recorder_find_v1) *find = dlsym(RTLD_DEFAULT, "gmm_recorder_find_v1");
	typeof(gmm_recorder_globals_v1) *globals = dlsym(RTLD_DEFAULT, "gmm_recorder_globals_v1");
	struct cuda_device *dev = to_cuda(device);
	struct cuda_scope scope = { .in_context = true };
	CUfunction function;
	int ret;

	*image = f->image;
	if (image->bytes)
		return 0;
	if (!find || !globals)
		return fail(-ENOENT, "its image is unknown; start the process that saves with "
				     "LD_PRELOAD=libgmm_record.so");
	ret = cuda_errno(dev, "cuCtxPushCurrent", cuda_enter(dev, &scope));
	if (ret)
		return ret;
	/* A CUkernel leads directly to its library; a CUfunction needs a search of thousands. */
	if (f->kernel && !dev->cu.KernelGetFunction(&function, f->kernel) &&
	    function == f->function)
		function = NULL;
	else
		function = f->function;
	ret = find(function, f->kernel, &image->bytes, &image->size);
	image->has_globals = !ret && globals(function, f->kernel) > 0;
	cuda_leave(dev, &scope);
	if (ret)
		return fail(-ENOENT,
			    "its image is unknown: libgmm_record.so has not seen it loaded "
			    "in a way that can be repeated, or it has been unloaded");
	return 0;
}

static int check_params(struct cuda_device *dev, const struct foreign_function *f)
{
	struct foreign_function fresh = { .function = f->function };
	int ret = read_params(dev, &fresh);

	if (!ret && (fresh.params.count != f->params.count ||
		     (f->params.count && memcmp(fresh.params.at, f->params.at,
						f->params.count * sizeof(*f->params.at)) != 0)))
		ret = fail(-EBADMSG, "it takes different arguments from when it was saved");
	free(fresh.params.at);
	return ret;
}

static bool is_limit(uint32_t id)
{
	return id == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ||
	       id == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
}

/* Other graphs may use this module too, so a limit is never lowered. */
static int restore_attribute(struct cuda_device *dev, CUfunction function,
			     const struct foreign_attribute *attribute)
{
	int saved, fresh, ret = cuda_do(dev, FuncGetAttribute, &fresh, attribute->id, function);

	memcpy(&saved, attribute->value, sizeof(saved));
	if (ret || saved == fresh || (is_limit(attribute->id) && saved < fresh))
		return ret;
	return cuda_do(dev, FuncSetAttribute, function, attribute->id, saved);
}

int cuda_restore_function(struct device *device, void *module, struct foreign_function *f)
{
	struct cuda_device *dev = to_cuda(device);
	CUfunction function;
	int ret = check_foreign_calls(dev) ?:
			  cuda_do(dev, ModuleGetFunction, &function, module, f->name);

	if (ret)
		return ret;
	f->function = function;
	ret = check_params(dev, f);
	for (size_t i = 0; i < f->attributes.count && !ret; i++) {
		ret = restore_attribute(dev, function, &f->attributes.at[i]);
		if (ret)
			error_prefix("attribute %u", f->attributes.at[i].id);
	}
	return ret;
}
