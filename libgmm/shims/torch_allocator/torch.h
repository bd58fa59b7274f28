/* SPDX-License-Identifier: MIT */
/*
 * libgmm_torch.so: gmm's device pool as PyTorch's CUDAPluggableAllocator.
 *
 * PyTorch's callbacks carry no context, so each device has a few *slots*. Slot N
 * has the entry points gmm_torch_alloc_N and gmm_torch_free_N. They see whole
 * segments of PyTorch's caching allocator, and may be called during a capture.
 */
#ifndef LIBGMM_SHIMS_TORCH_H
#define LIBGMM_SHIMS_TORCH_H

#include <libgmm.h>

#define GMM_TORCH_SLOTS 8
#define GMM_TORCH_EACH_SLOT(x) x(0) x(1) x(2) x(3) x(4) x(5) x(6) x(7)

#define GMM_TORCH_DECLARE(n)                                                \
	void *gmm_torch_alloc_##n(size_t size, int device, void *custream); \
	void gmm_torch_free_##n(void *addr, size_t size, int device, void *custream);

GMM_TORCH_EACH_SLOT(GMM_TORCH_DECLARE)

/**
 * gmm_torch_open() - reserve a slot on a context's GPU
 * @gmm: The context, which must stay open until gmm_torch_close() has succeeded
 * @opts: How to allocate, or NULL; copied with its strings. The place is always
 *	GMM_DEVICE, and the stream is not used.
 *
 * Like the calls below, it does not set gmm_last_error().
 *
 * Return: The slot, -EBUSY if all are taken, -ENODEV if the context has no GPU,
 * -E2BIG or -EINVAL for the size of @opts, or another negative errno.
 */
int gmm_torch_open(struct gmm *gmm, const struct gmm_alloc_opts *opts);

/**
 * gmm_torch_retire() - make a slot refuse further allocations
 * @slot: The slot
 * @device: The GPU's ordinal
 *
 * It no longer uses its arena, which may be destroyed. Any stream may be using an
 * arena, and it is unmapped with its last segment. So the free of the slot's last
 * segment waits for the whole GPU, as cudaFree() would.
 */
void gmm_torch_retire(int slot, int device);

/**
 * gmm_torch_count_captures() - report a capture, which a device sync would invalidate
 * @change: 1 before it begins, and -1 after it has ended
 *
 * While any capture is in progress, the waits that gmm_torch_retire() describes,
 * and the frees that follow them, are deferred.
 */
void gmm_torch_count_captures(int change);

/**
 * gmm_torch_close() - release a slot, once the work on its freed segments is done
 * @slot: The slot, from which nothing more will be allocated
 * @device: The GPU's ordinal
 *
 * Return: 0; -EBUSY, and the slot stays, while it has segments or one of their
 * streams is capturing; or -ENOENT.
 */
int gmm_torch_close(int slot, int device);

/**
 * gmm_torch_error() - why a slot last returned NULL, or could not free a segment
 * @slot: The slot
 * @device: The GPU's ordinal
 * @buf: Receives the library's message, or "" if nothing has failed
 * @size: The size of @buf
 *
 * Return: 0 or -ENOENT.
 */
int gmm_torch_error(int slot, int device, char *buf, size_t size);

#endif /* LIBGMM_SHIMS_TORCH_H */
