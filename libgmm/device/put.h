/* SPDX-License-Identifier: MIT */
/* gmm_put() passes its bytes to the GPU as the arguments of a kernel, which stores them. */
#ifndef DEVICE_PUT_H
#define DEVICE_PUT_H

#define PUT_CHUNK 512

struct put_args {
	char *dst;
	char bytes[PUT_CHUNK];
};

#endif /* DEVICE_PUT_H */
