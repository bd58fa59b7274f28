/* SPDX-License-Identifier: MIT */
/* Bytes that are passed by value reach their place as the arguments of a kernel. */
#ifndef DEVICE_PUT_H
#define DEVICE_PUT_H

#define PUT_CHUNK 512

struct put_args {
	char *dst;
	char bytes[PUT_CHUNK];
};

#endif /* DEVICE_PUT_H */
