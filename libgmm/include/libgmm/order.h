/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_ORDER_H
#define LIBGMM_ORDER_H

#include <libgmm/stream.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Order between streams, and between gmm's work and the caller's own.
 *
 * The caller may capture a CUstream that gmm shares with CUDA's own calls. gmm
 * then leaves it alone: calls that would queue on it or wait for it fail with
 * -EBUSY. Do not begin such a capture during one of those calls, nor leave one
 * open at gmm_close().
 */

/**
 * gmm_stream_adopt() - make a stream of the caller's CUstream
 * @gmm: The context, which has a GPU
 * @custream: A CUstream or cudaStream_t of the device's primary context. NULL
 *	is the legacy default stream. It must outlive the result.
 * @out: The stream. gmm_stream_destroy() leaves @custream to the caller.
 *
 * gmm's operations and the caller's own work run in the order of their queueing.
 *
 * Return: 0, -EXDEV for another device's stream, -EOPNOTSUPP on the host
 * backend, or another negative errno.
 */
int gmm_stream_adopt(struct gmm *gmm, void *custream, struct gmm_stream **out);

/**
 * gmm_stream_handle() - share a stream's CUstream with the caller
 * @stream: The stream
 * @custream: Its CUstream, which is the caller's to use until gmm_stream_destroy()
 *
 * From here on each operation on the stream records an event too.
 *
 * Return: 0, or -EOPNOTSUPP on the host backend.
 */
int gmm_stream_handle(struct gmm_stream *stream, void **custream);

/**
 * gmm_stream_use() - declare that the caller's own work on a stream uses a storage
 * @stream: The stream
 * @id: The storage, of the same context
 *
 * Call it once, before queueing that work. gmm_free() then treats all that is on
 * the stream by then as using the storage. gmm's own operations need no
 * declaration. To report a write, call gmm_touch().
 *
 * Return: 0 or a negative errno.
 */
int gmm_stream_use(struct gmm_stream *stream, gmm_id id);

/**
 * gmm_device_sync() - wait for all work on a context's device
 * @gmm: The context
 *
 * On a GPU that includes other code's work, on any stream. As cuCtxSynchronize()
 * does, it then ruins any CUDA capture that is in progress.
 *
 * Return: 0 or a negative errno. Each stream keeps its own errors for its next sync.
 */
int gmm_device_sync(struct gmm *gmm);

/**
 * struct gmm_event - a point in a stream's work
 * @stream: The stream. In an event of all zeroes, which counts as passed, NULL.
 * @point: Opaque
 *
 * A plain value that needs no release, and is valid as long as its stream is.
 */
struct gmm_event {
	struct gmm_stream *stream;
	uint64_t point;
};

/**
 * gmm_event_record() - mark the end of what is on a stream now
 * @stream: The stream. If it is shared, the caller's own work counts too.
 * @out: The event
 *
 * Return: 0 or a negative errno.
 */
int gmm_event_record(struct gmm_stream *stream, struct gmm_event *out);

/**
 * gmm_stream_wait() - hold back a stream's later work until an event has passed
 * @stream: The stream
 * @event: The event, of any context
 *
 * The call itself waits only if the contexts differ and one of them has no GPU.
 *
 * Return: 0 or a negative errno.
 */
int gmm_stream_wait(struct gmm_stream *stream, const struct gmm_event *event);

/**
 * gmm_event_poll() - has an event passed?
 * @event: The event
 *
 * Return: -EAGAIN if not yet, else as gmm_event_sync().
 */
int gmm_event_poll(const struct gmm_event *event);

/**
 * gmm_event_sync() - wait until an event has passed
 * @event: The event
 *
 * Return: 0, or the error that its stream has for the next gmm_stream_sync().
 */
int gmm_event_sync(const struct gmm_event *event);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_ORDER_H */
