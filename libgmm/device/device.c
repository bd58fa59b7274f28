// SPDX-License-Identifier: MIT
/* Selects the backend. */
#include <ctype.h>
#include <limits.h>
#include <string.h>

#include "core/error.h"
#include "device/device.h"

static int parse_cuda(const char *name, int *ordinal)
{
	const size_t prefix = strlen("cuda:");
	char *end;

	*ordinal = 0;
	if (!strcmp(name, "cuda"))
		return 0;
	if (!strncmp(name, "cuda:", prefix) && isdigit((unsigned char)name[prefix])) {
		unsigned long number = strtoul(name + prefix, &end, 10);

		*ordinal = number;
		if (!*end && number <= INT_MAX)
			return 0;
	}
	return fail(-EINVAL, "unknown device \"%s\"; choose host, cuda or cuda:N", name);
}

int device_open(const char *name, struct workers *workers, struct device **out)
{
	int ordinal = 0, ret;
	void *driver;
	bool named;

	if (!name)
		name = getenv("GMM_DEVICE");
	named = name && *name;
	if (named) {
		if (!strcmp(name, "host"))
			return host_open(workers, out);
		ret = parse_cuda(name, &ordinal);
		if (ret)
			return ret;
	}

	ret = cuda_probe(&driver, &(uint32_t){ 0 });
	if (ret == -ENOENT && !named)
		return host_open(workers, out);
	if (!ret)
		ret = cuda_open(driver, ordinal, workers, out);
	if (!ret)
		return 0;

	error_prefix("cannot use %s", named ? name : "the GPU");
	if (!named)
		error_append("; to do without it, set GMM_DEVICE=host");
	return ret == -ENOMEM ? ret : -ENODEV;
}

int device_run(struct device *device, struct command *commands, size_t count)
{
	struct batch batch = { commands, count };
	uint64_t ticket = 0;
	struct queue *queue;
	int ret, waited;

	if (!count)
		return 0;
	ret = device->queues->create(device, &queue);
	if (ret)
		return ret;
	ret = device_prepare(device, &batch, queue) ?:
						      device->queues->submit(queue, &batch, &ticket);
	waited = ticket ? device->queues->wait(queue, ticket) : 0;
	device_unprepare(device, &batch);
	device->queues->destroy(queue);
	return ret ?: waited;
}
