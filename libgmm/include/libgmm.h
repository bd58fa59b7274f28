/* SPDX-License-Identifier: MIT */
/*
 * libgmm: tensor storage and graphs that refer to memory by id, never by address.
 *
 * Every call is thread-safe unless its comment says otherwise, but none may be made from a
 * kernel or a CUDA host function. A call that returns int returns 0 or a negative errno,
 * and gmm_last_error() then has the details:
 *
 *  - E2BIG:      an option struct sets a field that this library does not know
 *  - EACCES:     the file system or the server denies access
 *  - EADDRNOTAVAIL: the driver cannot reserve an arena's base address
 *  - EAGAIN:     the event has not completed, or the save has not finished
 *  - EBADMSG:    a file is damaged, or is not of the kind asked for
 *  - EBUSY:      the stream is capturing, or a conflicting registration is held
 *  - ECANCELED:  the progress callback cancelled the call
 *  - ECHILD:     the context belongs to the process that forked this one
 *  - EEXIST:     a name is used twice, or a file cannot be replaced now
 *  - EFAULT:     the memory is not mapped
 *  - EILSEQ:     a graph file's self-test did not reproduce its recorded results
 *  - EINTR:      a signal ended the wait for a file lease
 *  - EINVAL:     an argument is wrong, or sets a flag that this library does not know
 *  - EIO:        the device failed, or the file system or a server for a reason not
 *                listed here
 *  - EMFILE:     a checkpoint has more shards than the process may have open
 *  - ENODATA:    a sleep has discarded the contents, and they have not been written since
 *  - ENODEV:     the device or the module that was asked for cannot be used
 *  - ENOENT:     there is no such file, tensor, kernel or storage
 *  - ENOMEM:     out of memory, threads or ids
 *  - ENOSPC:     the disk, the quota, the shared cache or the caller's buffer is full
 *  - ENXIO:      the arena is asleep
 *  - EOPNOTSUPP: the request is well formed, but gmm does not support it; or a file
 *                is of a newer version
 *  - ERANGE:     a checkpoint's value is too large for the dtype that it is cast to
 *  - EROFS:      the storage is read-only
 *  - ESTALE:     an id is stale, or a graph's output has been overwritten
 *  - EUCLEAN:    GMM_DEBUG=verify has found a write without gmm_touch()
 *  - EXDEV:      the storage or stream is in a place that the call cannot access,
 *                an id is another context's, or a graph file is for another device
 *                or driver
 */
#ifndef LIBGMM_H
#define LIBGMM_H

#include <libgmm/version.h>
#include <libgmm/context.h>
#include <libgmm/storage.h>
#include <libgmm/pool.h>
#include <libgmm/arena.h>
#include <libgmm/tensor.h>
#include <libgmm/stream.h>
#include <libgmm/order.h>
#include <libgmm/cast.h>
#include <libgmm/checkpoint.h>
#include <libgmm/store.h>
#include <libgmm/load.h>
#include <libgmm/loader.h>
#include <libgmm/machine.h>
#include <libgmm/save.h>
#include <libgmm/shared.h>
#include <libgmm/sleep.h>
#include <libgmm/capture.h>
#include <libgmm/graph.h>
#include <libgmm/graph_cache.h>
#include <libgmm/graph_file.h>
#include <libgmm/import.h>
#include <libgmm/trace.h>
#include <libgmm/trace_record.h>
#include <libgmm/counters.h>
#include <libgmm/rcache.h>

#endif /* LIBGMM_H */
