// SPDX-License-Identifier: MIT
/* Opens and closes a GPU: retains its primary context and reads its properties. */
#include <stdio.h>
#include <string.h>

#include "device/cuda/driver.h"

static int cuda_synchronize(struct device *device)
{
	return cuda_do(to_cuda(device), CtxSynchronize);
}

static void cuda_close(struct device *device)
{
	struct cuda_device *dev = to_cuda(device);

	if (dev->module)
		cuda_release(dev, ModuleUnload, dev->module);
	if (dev->context)
		(void)cuda_retry_once(
			cuda_call_in(dev, false, DevicePrimaryCtxRelease, dev->device));
	free(dev);
}

static const struct device_ops cuda_ops = {
	.close = cuda_close,
	.fault = cuda_fault,
	.synchronize = cuda_synchronize,
};

#define without_context(dev, name, ...) \
	cuda_errno(dev, "cu" #name, cuda_call_in(dev, false, name, __VA_ARGS__))

static int read_arch(struct cuda_device *dev)
{
	int major, minor;
	int ret = without_context(dev, DeviceGetAttribute, &major,
				  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, dev->device);

	if (!ret)
		ret = without_context(dev, DeviceGetAttribute, &minor,
				      CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, dev->device);
	if (!ret)
		ret = without_context(dev, DeviceGetAttribute, &dev->base.processors,
				      CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, dev->device);
	if (!ret)
		ret = without_context(dev, DriverGetVersion, &dev->base.driver_version);
	if (!ret)
		snprintf(dev->base.arch, sizeof(dev->base.arch), "sm_%d%d", major, minor);
	return ret;
}

/* As nvidia-smi prints it. */
static int read_uuid(struct cuda_device *dev)
{
	char *at = stpcpy(dev->base.uuid, "GPU");
	CUuuid uuid = {};
	int ret = without_context(dev, DeviceGetUuid, &uuid, dev->device);

	for (size_t i = 0; i < sizeof(uuid.bytes); i++)
		at += sprintf(at, "%s%02x", !i || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
			      (uint8_t)uuid.bytes[i]);
	return ret;
}

static int retain_context(struct cuda_device *dev)
{
	CUcontext context;
	int count, ret;

	ret = without_context(dev, DeviceGetCount, &count);
	if (ret)
		return ret;
	if (dev->ordinal >= count)
		return fail(-ENODEV, "the driver finds %d GPU%s", count, count == 1 ? "" : "s");

	ret = without_context(dev, DeviceGet, &dev->device, dev->ordinal);
	if (!ret)
		ret = without_context(dev, DeviceGetName, dev->base.model,
				      sizeof(dev->base.model) - 1, dev->device);
	if (!ret)
		ret = read_arch(dev) ?: read_uuid(dev);
	if (!ret)
		ret = without_context(dev, DevicePrimaryCtxRetain, &context, dev->device);
	if (ret)
		return ret;
	dev->context = context;
	return without_context(dev, CtxGetId, context, &dev->context_id);
}

int cuda_open(void *driver, int ordinal, struct workers *workers, struct device **out)
{
	struct cuda_device *dev = calloc(1, sizeof(*dev));
	int ret;

	if (!dev)
		return no_memory();
	dev->base.ops = &cuda_ops;
	dev->base.queues = &cuda_queue_ops;
	dev->base.memory = &cuda_memory_ops;
	dev->base.modules = &cuda_module_ops;
	dev->base.graphs = &cuda_graph_ops;
	dev->base.is_gpu = true;
	dev->base.workers = workers;
	dev->ordinal = ordinal;
	snprintf(dev->base.name, sizeof(dev->base.name), "cuda:%d", ordinal);

	ret = driver_resolve(driver, &dev->cu);
	if (!ret)
		ret = retain_context(dev);
	if (!ret)
		ret = cuda_query_memory(dev);
	if (!ret)
		ret = cuda_load_builtin_kernels(dev);
	if (ret) {
		cuda_close(&dev->base);
		return ret;
	}
	*out = &dev->base;
	return 0;
}
