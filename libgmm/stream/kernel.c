// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/opts.h"
#include "stream/kernel.h"
#include "pool/reclaim.h"

static int check_params(const struct gmm_kernel_def *def)
{
	size_t end = 0;

	if (def->nr_params && !def->params)
		return fail(-EINVAL, "its params are NULL");
	for (size_t i = 0; i < def->nr_params; i++) {
		const struct gmm_param *param = &def->params[i];

		if (param->offset < end || param->offset % sizeof(void *) ||
		    param->offset + sizeof(void *) > def->args_size)
			return fail(
				-EINVAL,
				"param %zu is at offset %u: each must be an aligned pointer in the struct, after the previous one",
				i, param->offset);
		if (param->access > GMM_READ || param->dtype > GMM_U64)
			return fail(-EINVAL, "param %zu has an unknown access or dtype", i);
		end = param->offset + sizeof(void *);
	}
	return 0;
}

static bool is_host_call(const struct gmm_kernel_def *def)
{
	return def->flags & GMM_KERNEL_HOST_CALL;
}

int kernel_check_def(const struct gmm_kernel_def *def)
{
	if (!def->args_size || def->args_size > KERNEL_ARGS_MAX)
		return fail(-EINVAL, "its arguments take %zu bytes; 1 to %d are allowed",
			    def->args_size, KERNEL_ARGS_MAX);
	if (!def->image != !def->image_size)
		return fail(-EINVAL, "it needs both an image and its size, or neither");
	if (is_host_call(def) && def->image)
		return fail(-EINVAL, "a host call has no image");
	return check_flags(def->flags, GMM_KERNEL_HOST_CALL) ?: check_params(def);
}

static bool same_signature(const struct gmm_kernel *kernel, const struct gmm_kernel_def *def)
{
	return kernel->host_call == is_host_call(def) && kernel->args_size == def->args_size &&
	       kernel->nr_params == def->nr_params &&
	       (!def->nr_params ||
		!memcmp(kernel->params, def->params, def->nr_params * sizeof(*def->params)));
}

static bool same_image(const struct image *image, const struct gmm_kernel_def *def)
{
	return image && def->image && image->size == def->image_size &&
	       !memcmp(image->bytes, def->image, image->size);
}

/* Finds or loads the image. Caller holds gmm.lock, as for all down to import_kernel(). */
static int get_image(struct gmm *gmm, const struct gmm_kernel_def *def, struct image **out)
{
	struct device *device = gmm->device;
	struct image *image;
	int ret;

	list_for_each_entry(image, &gmm->images, link) {
		if (same_image(image, def)) {
			*out = image;
			return 0;
		}
	}

	image = def->image_size < SIZE_MAX / 2 ? calloc(1, sizeof(*image) + def->image_size + 1) :
						 NULL;
	if (!image)
		return no_memory();
	image->size = def->image_size;
	memcpy(image->bytes, def->image, image->size);

	ret = device->is_gpu ? device->modules->load_image(device, image->bytes, &image->module) :
			       0;
	if (ret) {
		free(image);
		return ret;
	}
	list_add(&image->link, &gmm->images);
	*out = image;
	return 0;
}

static int resolve(struct gmm *gmm, struct gmm_kernel *kernel, const struct gmm_kernel_def *def)
{
	struct device *device = gmm->device;
	int ret = def->image ? get_image(gmm, def, &kernel->image) : 0;

	if (ret)
		return ret;
	if (!device->is_gpu || kernel->host_call)
		return def->host ? 0 : fail(-EINVAL, "the CPU needs its host function");
	if (!kernel->image)
		return fail(-EINVAL, "%s needs its image, which nvcc builds", device->name);
	return device->modules->find_kernel(device, kernel->image->module, def->name,
					    def->args_size, &kernel->function);
}

static int add_kernel(struct gmm *gmm, const struct gmm_kernel_def *def, bool registered,
		      struct gmm_kernel **out)
{
	size_t params_size = def->nr_params * sizeof(*def->params);
	struct gmm_kernel *kernel = calloc(1, sizeof(*kernel) + params_size);
	int ret;

	if (!kernel)
		return no_memory();
	kernel->gmm = gmm;
	kernel->name = strdup(def->name);
	kernel->registered = registered;
	kernel->host_call = is_host_call(def);
	kernel->grain = def->grain;
	kernel->host = def->host;
	kernel->args_size = def->args_size;
	kernel->nr_params = def->nr_params;
	if (params_size)
		memcpy(kernel->params, def->params, params_size);

	ret = kernel->name ? resolve(gmm, kernel, def) : no_memory();
	if (ret) {
		free(kernel->name);
		free(kernel);
		return ret;
	}
	list_add(&kernel->link, &gmm->kernels);
	if (out)
		*out = kernel;
	return 0;
}

static struct gmm_kernel *find_registered(struct gmm *gmm, const char *name)
{
	struct gmm_kernel *kernel;

	list_for_each_entry(kernel, &gmm->kernels, link)
		if (kernel->registered && !strcmp(kernel->name, name))
			return kernel;
	return NULL;
}

static int register_kernel(struct gmm *gmm, const struct gmm_kernel_def *def,
			   struct gmm_kernel **out)
{
	if (find_registered(gmm, def->name))
		return fail(-EEXIST, "it is registered already");
	return add_kernel(gmm, def, true, out);
}

/* A host function is identified by its name; a GPU's kernel by its image as well. */
static int import_kernel(struct gmm *gmm, const struct gmm_kernel_def *def, struct gmm_kernel **out)
{
	struct gmm_kernel *kernel;

	if (!gmm->device->is_gpu || !def->image) {
		*out = find_registered(gmm, def->name);
		if (!*out)
			return fail(
				-ENOENT,
				"it is not registered in this context; call gmm_kernel_register() first");
		if (!same_signature(*out, def))
			return fail(-EINVAL, "the registered kernel takes different arguments");
		return 0;
	}

	list_for_each_entry(kernel, &gmm->kernels, link) {
		if (!strcmp(kernel->name, def->name) && same_signature(kernel, def) &&
		    same_image(kernel->image, def)) {
			*out = kernel;
			return 0;
		}
	}
	return add_kernel(gmm, def, false, out);
}

static int with_def(struct gmm *gmm, const struct gmm_kernel_def *def, struct gmm_kernel **out,
		    typeof(import_kernel) *fn)
{
	int ret = kernel_check_def(def) ?:
			  with_device_reclaim(gmm, with_lock(&gmm->lock, fn(gmm, def, out)));

	return ret ? fail_in(ret, "kernel \"%s\"", def->name) : 0;
}

int kernel_import(struct gmm *gmm, const struct gmm_kernel_def *def, struct gmm_kernel **out)
{
	return with_def(gmm, def, out, import_kernel);
}

int kernel_import_image(struct gmm *gmm, const void *bytes, size_t size, struct image **out)
{
	const struct gmm_kernel_def def = { .image = bytes, .image_size = size };

	if (!bytes)
		return fail_null();
	return with_device_reclaim(gmm, with_lock(&gmm->lock, get_image(gmm, &def, out)));
}

int gmm_kernel_register(struct gmm *gmm, const struct gmm_kernel_def *theirs,
			struct gmm_kernel **out)
{
	struct gmm_kernel_def def = {};
	int ret = context_check(gmm) ?: opts_read(&def, theirs);

	if (ret)
		return ret;
	if (!def.name || !*def.name)
		return fail(-EINVAL, "a kernel needs a name");
	return with_def(gmm, &def, out, register_kernel);
}

void kernel_destroy_all(struct gmm *gmm)
{
	struct gmm_kernel *kernel;
	struct image *image;

	while ((kernel = list_pop(&gmm->kernels, struct gmm_kernel, link))) {
		free(kernel->name);
		free(kernel);
	}
	while ((image = list_pop(&gmm->images, struct image, link))) {
		if (image->module)
			gmm->device->modules->unload_image(gmm->device, image->module);
		free(image);
	}
}
