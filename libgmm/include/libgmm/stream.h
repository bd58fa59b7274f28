/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_STREAM_H
#define LIBGMM_STREAM_H

#include <libgmm/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A stream runs operations in the order in which they were queued, asynchronously to the
 * caller. Ids are checked when an operation is queued, and adopted ones again around its
 * execution. While the stream is capturing (see <libgmm/capture.h>), the same calls record
 * the operation instead.
 */
struct gmm_kernel;

/**
 * struct gmm_stream_opts - options of gmm_stream_create()
 * @size: sizeof(struct gmm_stream_opts)
 */
struct gmm_stream_opts {
	size_t size;
};

/**
 * gmm_stream_create() - create a stream on the context's device
 * @gmm: The context
 * @opts: Options, or NULL
 * @out: The stream
 *
 * Return: 0 or a negative errno.
 */
int gmm_stream_create(struct gmm *gmm, const struct gmm_stream_opts *opts, struct gmm_stream **out);

/**
 * gmm_stream_destroy() - wait for a stream's work and release the stream
 * @stream: The stream, or NULL. No other call on it may be in progress.
 *
 * A capture in progress, and an error not yet reported, are dropped.
 *
 * Return: 0; or -EBUSY, and the stream is not destroyed, while the caller captures its
 * CUstream (see <libgmm/order.h>).
 */
int gmm_stream_destroy(struct gmm_stream *stream);

/**
 * gmm_stream_sync() - wait for everything queued so far
 * @stream: The stream
 *
 * Return: 0, or the first error since the last call: -ESTALE if adopted memory went stale under an
 * operation, whose results are then undefined, or -EIO. Watched memory goes stale only when it is
 * unmapped, unless it is strict. Once work on a GPU has faulted, all waiting calls return, and
 * every operation, sync and save returns -EIO with the original error.
 */
int gmm_stream_sync(struct gmm_stream *stream);

/**
 * gmm_copy() - queue a copy between any two places
 * @stream: The stream
 * @dst: A dense tensor
 * @src: A dense tensor of the same dtype and shape that does not overlap @dst
 *
 * Return: 0 or a negative errno.
 */
int gmm_copy(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src);

/**
 * gmm_copy_peer() - queue a copy between tensors of any contexts, such as from one GPU to another
 * @stream: The stream. Between two GPUs, it is on one of them.
 * @dst: As for gmm_copy(), but its id may be another context's
 * @src: Likewise
 *
 * It uses peer access where the GPUs have it. Otherwise the driver copies through the host. Order
 * it with the other context's work by events. If that context has adopted the memory, and so does
 * not own it, the call waits for the copy.
 *
 * Return: 0, -EBUSY if the stream is capturing, or another negative errno.
 */
int gmm_copy_peer(struct gmm_stream *stream, const struct gmm_tensor *dst,
		  const struct gmm_tensor *src);

/* The most bytes that gmm_put() takes. */
#define GMM_PUT_MAX 4096

/**
 * gmm_put() - queue writing a few bytes that are passed by value
 * @stream: The stream
 * @dst: A dense tensor in any place, of at most GMM_PUT_MAX bytes
 * @bytes: The data, in any memory. They are copied at once, and a graph keeps them.
 *
 * Return: 0 or a negative errno.
 */
int gmm_put(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *bytes);

/**
 * gmm_fill() - queue setting every element to one value
 * @stream: The stream
 * @dst: A dense tensor on the stream's device, with elements of whole bytes
 * @element: The value, in @dst's dtype; copied
 *
 * Return: 0 or a negative errno.
 */
int gmm_fill(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *element);

/**
 * enum gmm_access - what a kernel does with a tensor
 * @GMM_WRITE: It may write, and read.
 * @GMM_READ: It only reads.
 */
enum gmm_access {
	GMM_WRITE = 0,
	GMM_READ = 1,
};

/**
 * struct gmm_param - a pointer in a kernel's argument struct
 * @offset: Its offsetof()
 * @access: enum gmm_access
 * @dtype: The dtype that the tensor must have, or 0 for any
 */
struct gmm_param {
	uint32_t offset;
	uint32_t access;
	uint32_t dtype;
};

/**
 * enum gmm_kernel_flags - what kind of kernel it is
 * @GMM_KERNEL_HOST_CALL: A *host call*: on every backend its host function is called
 *	once, in stream order, with 0 and the launch's count. It has no image, and its
 *	tensors are in host memory. It must call neither libgmm nor CUDA.
 */
enum gmm_kernel_flags {
	GMM_KERNEL_HOST_CALL = 1 << 0,
};

/**
 * struct gmm_kernel_def - a kernel written with GMM_KERNEL()
 * @size: sizeof(struct gmm_kernel_def)
 * @name: Its name, which is also its entry point in @image
 * @host: The host function; the host backend needs it
 * @image: A fatbin, cubin or PTX; the CUDA backend needs it, and graph files
 *	carry it
 * @image_size: The image's length in bytes
 * @args_size: The size of its argument struct, at most 4000. From driver 12.4
 *	on, it is checked against @image.
 * @params: Every pointer to storage in that struct, by increasing offset
 * @nr_params: How many
 * @flags: enum gmm_kernel_flags
 * @grain: The fewest indices per host thread; 0 for 16,384
 */
struct gmm_kernel_def {
	size_t size;
	const char *name;
	void (*host)(const void *args, uint64_t begin, uint64_t end);
	const void *image;
	size_t image_size;
	size_t args_size;
	const struct gmm_param *params;
	size_t nr_params;
	uint32_t flags;
	uint32_t grain;
};

/**
 * gmm_kernel_register() - register a kernel with a context
 * @gmm: The context
 * @def: The kernel; all that it points to is copied
 * @out: The kernel, which lives as long as the context; may be NULL
 *
 * Return: 0, -EEXIST if the name is taken, or another negative errno.
 */
int gmm_kernel_register(struct gmm *gmm, const struct gmm_kernel_def *def, struct gmm_kernel **out);

/**
 * gmm_launch() - queue a kernel
 * @stream: The stream
 * @kernel: The kernel
 * @count: Its body runs for each index below this. The caller must ensure that it stays
 *	inside the tensors.
 * @args: Its argument struct, copied; NULL for all zeros
 * @tensors: One for each of its params, on the stream's device. gmm stores the
 *	address of each first element in the copy of @args.
 *
 * Return: 0 or a negative errno.
 */
int gmm_launch(struct gmm_stream *stream, struct gmm_kernel *kernel, uint64_t count,
	       const void *args, const struct gmm_list *tensors);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_STREAM_H */
