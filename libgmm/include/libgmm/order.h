/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_ORDER_H
#define LIBGMM_ORDER_H

#include <libgmm/stream.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Ordering between streams, and between gmm's work and the caller's own.
 *
 * The caller may use CUDA's own calls to capture a CUstream that it shares with gmm. gmm then does
 * not touch the stream: calls that would queue on it or wait for it fail with -EBUSY. Do not begin
 * such a capture during one of those calls, nor leave one open at gmm_close(). Owned storage can
 * still be freed, and other streams get its memory after the capture.
 */

/**
 * gmm_stream_adopt() - wrap the caller's CUstream in a stream
 * @gmm: The context, which has a GPU
 * @custream: A CUstream or cudaStream_t of the device's primary context. NULL
 *	is the legacy default stream. It must outlive the result.
 * @out: The stream. gmm_stream_destroy() does not destroy @custream.
 *
 * gmm's operations and the caller's own work run in the order in which they are queued.
 *
 * Return: 0, -EXDEV for another device's stream, -EOPNOTSUPP on the host
 * backend, or another negative errno.
 */
int gmm_stream_adopt(struct gmm *gmm, void *custream, struct gmm_stream **out);

/**
 * gmm_stream_handle() - share a stream's CUstream with the caller
 * @stream: The stream
 * @custream: Its CUstream, which the caller may use until gmm_stream_destroy()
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
 * Call it once, before queueing that work. gmm_free() then treats all work queued on the stream
 * before the free as using the storage. That does not cover later launches of the caller's own
 * graph, so keep what it uses allocated. gmm's own operations need no declaration. To report a
 * write, call gmm_touch().
 *
 * Return: 0 or a negative errno.
 */
int gmm_stream_use(struct gmm_stream *stream, gmm_id id);

/**
 * gmm_device_sync() - wait for all work on a context's device
 * @gmm: The context
 *
 * On a GPU that includes other code's work, on any stream. Like cuCtxSynchronize(), it then
 * invalidates any CUDA capture that is in progress.
 *
 * Return: 0 or a negative errno. Each stream keeps its own errors for its next sync.
 */
int gmm_device_sync(struct gmm *gmm);

/**
 * struct gmm_event - a point in a stream's work
 * @stream: The stream. NULL in an all-zero event, which counts as complete.
 * @point: Opaque
 *
 * A plain value that needs no release, and is valid as long as its stream is.
 */
struct gmm_event {
	struct gmm_stream *stream;
	uint64_t point;
};

/**
 * gmm_event_record() - record an event after the work queued on a stream so far
 * @stream: The stream. If it is shared, the caller's own work counts too.
 * @out: The event
 *
 * Return: 0 or a negative errno.
 */
int gmm_event_record(struct gmm_stream *stream, struct gmm_event *out);

/**
 * gmm_stream_wait() - make a stream's later work wait for an event
 * @stream: The stream
 * @event: The event, of any context
 *
 * The call itself waits only if the contexts differ and one of them has no GPU.
 *
 * Return: 0 or a negative errno.
 */
int gmm_stream_wait(struct gmm_stream *stream, const struct gmm_event *event);

/**
 * gmm_event_poll() - check whether an event has completed
 * @event: The event
 *
 * Return: -EAGAIN if not yet, else as gmm_event_sync().
 */
int gmm_event_poll(const struct gmm_event *event);

/**
 * gmm_event_sync() - wait until an event has completed
 * @event: The event
 *
 * Return: 0, or the error that the next gmm_stream_sync() on its stream will return.
 */
int gmm_event_sync(const struct gmm_event *event);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_ORDER_H */
