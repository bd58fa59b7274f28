/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_TRACE_RECORD_H
#define LIBGMM_TRACE_RECORD_H

#ifdef __cplusplus
extern "C" {
#endif

/**
 * gmm_trace_start() - record this process's work as a PyTorch execution trace
 * @path: A regular file, which is created or emptied
 *
 * The trace covers every context and thread. It starts with the storages that exist already, and
 * then has a node for each allocation, adoption, free, operation and graph launch. A forked child
 * does not add to it.
 *
 * A node is in the file before its call returns. So after a crash, ``kill -9``, ``_exit()`` or
 * ``exec()``, the file is truncated, but has every call that had returned and at most part of one
 * more. It is not synced, so a crash of the machine may lose more.
 *
 * If $GMM_TRACE names a file, the first gmm_open() starts a recording, and fails if the file cannot
 * be created. In that recording, a failed write prints one line to standard error.
 *
 * A tensor's offset counts elements. A tensor that does not start at a whole element, or has
 * elements smaller than a byte, is recorded as bytes. Control characters and invalid UTF-8 in
 * labels and names become ``\xNN``.
 *
 * Return: 0 or a negative errno; -EEXIST if this process is recording already, or
 * another is recording to @path.
 */
int gmm_trace_start(const char *path);

/**
 * gmm_trace_stop() - finish the trace
 *
 * exit() does this too. A node that cannot be written does not fail its call: the trace
 * ends there, and this call reports why.
 *
 * Return: 0 if the trace is complete, or a negative errno; -EINVAL if there is none.
 */
int gmm_trace_stop(void);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_TRACE_RECORD_H */
