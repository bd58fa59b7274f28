// SPDX-License-Identifier: MIT
/* The values of --dtype, and their effect on a tensor. */
#include <strings.h>

#include "cli.h"

/* tests/commands/test_agrees_with_library.py checks this list against the library's. */
static bool dtype_has_casts(uint32_t dtype)
{
	return dtype == GMM_F64 || dtype == GMM_F32 || dtype == GMM_F16 || dtype == GMM_BF16 ||
	       dtype == GMM_F8_E4M3 || dtype == GMM_F8_E5M2;
}

uint32_t dtype_after_cast(const struct gmm_checkpoint *checkpoint, size_t index, uint32_t dtype)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	uint32_t exemption;

	if (dtype && !gmm_checkpoint_exemption(checkpoint, index, &exemption) && !exemption)
		return dtype;
	gmm_checkpoint_entry(checkpoint, index, &entry);
	return entry.dtype;
}

uint64_t bytes_after_cast(const struct gmm_entry *entry, uint32_t dtype)
{
	if (dtype == entry->dtype)
		return entry->bytes;
	return entry->bytes / (gmm_dtype_bits(entry->dtype) / 8) * (gmm_dtype_bits(dtype) / 8);
}

uint32_t parse_dtype(const char *text)
{
	for (uint32_t dtype = 1; gmm_dtype_name(dtype); dtype++)
		if (dtype_has_casts(dtype) && !strcasecmp(text, gmm_dtype_name(dtype)))
			return dtype;
	return 0;
}
