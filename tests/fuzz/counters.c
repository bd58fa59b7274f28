// SPDX-License-Identifier: GPL-2.0
/* An input is a counter page. What it says must keep the promises of struct gmm_counters. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct gmm_counters c = { .size = sizeof(c) };
	size_t length;

	/* libFuzzer's copy comes from malloc(), so it is aligned and has no room to spare. */
	if (refused(gmm_counters_parse(data, size, &c)))
		return 0;
	length = strnlen(c.device, sizeof(c.device));
	CHECK(length && length < sizeof(c.device));
	CHECK(strspn(c.device, "abcdefghijklmnopqrstuvwxyz0123456789:") == length);
	for (size_t i = 0; i < GMM_NR_COUNTERS; i++)
		CHECK(c.values[i] <= INT64_MAX);
	CHECK(c.values[GMM_COUNTER_HOST_USED] <= c.values[GMM_COUNTER_HOST_RESERVED]);
	CHECK(c.values[GMM_COUNTER_DEVICE_USED] <= c.values[GMM_COUNTER_DEVICE_RESERVED]);
	return 0;
}
