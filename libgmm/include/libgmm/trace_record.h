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
 * The trace covers every context and thread. It starts with the storages that exist
 * already, and then has a node for each allocation, adoption, free, operation and graph
 * launch. A node is in the file before its call returns, so it survives a crash of the
 * process. A forked child does not add to it.
 *
 * If $GMM_TRACE names a file, the first gmm_open() starts a recording.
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
