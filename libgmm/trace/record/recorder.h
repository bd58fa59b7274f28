/* SPDX-License-Identifier: MIT */
#ifndef TRACE_RECORD_RECORDER_H
#define TRACE_RECORD_RECORDER_H

/* Starts the recording that $GMM_TRACE asks for, once in a process. gmm_open() calls it. */
int trace_record_from_env(void);

#endif /* TRACE_RECORD_RECORDER_H */
