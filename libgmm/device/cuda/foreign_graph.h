/* SPDX-License-Identifier: MIT */
#ifndef DEVICE_CUDA_FOREIGN_H
#define DEVICE_CUDA_FOREIGN_H

#include "device/cuda/driver.h"
#include "device/foreign.h"

static inline int check_inspectable(const struct cuda_device *dev)
{
	if (dev->cu.lacks)
		return fail(-EOPNOTSUPP, "the driver lacks %s; upgrade it to 12.4 or later",
			    dev->cu.lacks);
	return 0;
}

/* inspect.c */
int cuda_read_graph(struct device *device, void *graph, struct foreign *foreign);

/* original.c */
int cuda_capture_position(struct device *device, void *native, void *const **nodes, size_t *count);
int cuda_find_originals(struct device *device, void *graph, struct foreign *foreign);

/* function.c. The first takes a node's handles, and gives an index among the functions. */
int function_intern(struct cuda_device *dev, struct foreign *foreign, CUfunction function,
		    CUkernel kernel, size_t *index);
void function_allow_shared(struct foreign_function *function, int bytes);
int cuda_find_image(struct device *device, const struct foreign_function *function,
		    struct foreign_image *image);
int cuda_restore_function(struct device *device, void *module, struct foreign_function *function);

/* attributes.c: those of a kernel's node. */
int attributes_read(struct cuda_device *dev, struct foreign_node *node);
int attributes_restore(struct cuda_device *dev, struct foreign_function *function,
		       const struct foreign_node *node);

/* rebuild.c */
int cuda_build_graph(struct device *device, struct foreign *foreign);
void cuda_drop_graph(struct device *device, void *graph);
/* Points the operands where they are wanted, and brings the executable up to date. */
int foreign_instantiate(struct cuda_device *dev, struct replay *replay);

#endif /* DEVICE_CUDA_FOREIGN_H */
