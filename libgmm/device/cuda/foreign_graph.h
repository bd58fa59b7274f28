/* SPDX-License-Identifier: MIT */
/* Reading and rebuilding the CUDA graphs that other code captured; see device/foreign.h. */
#ifndef DEVICE_CUDA_FOREIGN_GRAPH_H
#define DEVICE_CUDA_FOREIGN_GRAPH_H

#include "device/cuda/driver.h"
#include "device/foreign.h"

static inline int check_foreign_calls(const struct cuda_device *dev)
{
	if (dev->cu.missing)
		return fail(-EOPNOTSUPP, "the driver lacks %s; upgrade it to 12.4 or later",
			    dev->cu.missing);
	return 0;
}

/* Finds a kernel node's function in foreign->functions, or adds it, and sets *@index. */
int cuda_function_intern(struct cuda_device *dev, struct foreign *foreign, CUfunction function,
			 CUkernel kernel, size_t *index);
void cuda_function_allow_shared(struct foreign_function *function, int bytes);
int cuda_find_image(struct device *device, const struct foreign_function *function,
		    struct foreign_image *image);
int cuda_restore_function(struct device *device, void *module, struct foreign_function *function);

int cuda_read_attributes(struct cuda_device *dev, struct foreign_node *node);
int cuda_restore_attributes(struct cuda_device *dev, struct foreign_function *function,
			    const struct foreign_node *node);

int cuda_build_graph(struct device *device, struct foreign *foreign);
/* Sets each operand to its wanted address, and updates the replay's executable graph. */
int cuda_foreign_instantiate(struct cuda_device *dev, struct replay *replay);

#endif /* DEVICE_CUDA_FOREIGN_GRAPH_H */
