/* SPDX-License-Identifier: MIT */
/* Checks the CRC-32s of a checkpoint's shards. */
#ifndef LOAD_VERIFY_CRCS_H
#define LOAD_VERIFY_CRCS_H

#include "checkpoint/checkpoint.h"
#include "core/workers.h"

uint64_t load_crc_bytes(const struct gmm_checkpoint *checkpoint);
/* Reports progress from @before, to that plus load_crc_bytes(). */
int load_verify_crcs(struct workers *workers, const struct gmm_checkpoint *checkpoint,
		     const struct gmm_load_opts *opts, uint64_t before);

#endif /* LOAD_VERIFY_CRCS_H */
