// SPDX-License-Identifier: MIT
/* Parses a counter page. Another process may be writing to it, and may be malicious. */
#include <string.h>

#include "core/counters.h"
#include "core/error.h"
#include "core/opts.h"

#define WORD sizeof(uint64_t)

static int check_header(const struct counters_header *h, size_t size)
{
	size_t length = strnlen(h->device, sizeof(h->device));

	if (memcmp(h->magic, COUNTERS_MAGIC, sizeof(h->magic)) != 0)
		return fail(-EBADMSG, "it is not a counter page");
	if (h->version != COUNTERS_VERSION)
		return fail(-EOPNOTSUPP,
			    "the counter page has version %u, and this libgmm reads %d", h->version,
			    COUNTERS_VERSION);
	if (h->header_size < sizeof(*h) || h->header_size % WORD || !h->lane_size ||
	    h->lane_size % WORD || h->header_size + (uint64_t)h->nr_lanes * h->lane_size > size)
		return fail(-EBADMSG, "the counter page's lanes do not fit its %zu bytes", size);
	if (!length || length == sizeof(h->device) ||
	    strspn(h->device, "abcdefghijklmnopqrstuvwxyz0123456789:") != length)
		return fail(-EBADMSG, "the counter page has no valid device name");
	return 0;
}

static void sum_lanes(const struct counters_header *h, const _Atomic uint64_t *words,
		      uint64_t values[GMM_NR_COUNTERS])
{
	size_t known = min_u64(h->lane_size / WORD, GMM_NR_COUNTERS);

	words += h->header_size / WORD;
	for (uint32_t lane = 0; lane < h->nr_lanes; lane++, words += h->lane_size / WORD)
		for (size_t i = 0; i < known; i++)
			values[i] += load_relaxed(&words[i]);

	for (size_t i = 0; i < known; i++)
		if (values[i] > INT64_MAX)
			values[i] = 0;
}

static uint64_t median(uint64_t a, uint64_t b, uint64_t c)
{
	return max_u64(min_u64(a, b), min_u64(max_u64(a, b), c));
}

/*
 * Lanes are not read atomically, so a pass may see one lane's decrements without another's
 * increments. A pass that is preempted is wrong by all that happened meanwhile, so take the median
 * of three.
 */
static void read_values(const struct counters_header *h, const _Atomic uint64_t *words,
			uint64_t values[GMM_NR_COUNTERS])
{
	uint64_t sums[3][GMM_NR_COUNTERS] = {};

	for (size_t pass = 0; pass < ARRAY_SIZE(sums); pass++)
		sum_lanes(h, words, sums[pass]);
	for (size_t i = 0; i < GMM_NR_COUNTERS; i++)
		values[i] = median(sums[0][i], sums[1][i], sums[2][i]);
	values[GMM_COUNTER_HOST_USED] =
		min_u64(values[GMM_COUNTER_HOST_USED], values[GMM_COUNTER_HOST_RESERVED]);
	values[GMM_COUNTER_DEVICE_USED] =
		min_u64(values[GMM_COUNTER_DEVICE_USED], values[GMM_COUNTER_DEVICE_RESERVED]);
}

int gmm_counters_parse(const void *bytes, size_t size, struct gmm_counters *theirs)
{
	const _Atomic uint64_t *words = bytes;
	struct gmm_counters counters = {};
	union {
		struct counters_header header;
		uint64_t words[sizeof(struct counters_header) / WORD];
	} copy;
	int ret;

	if (!bytes)
		return fail_null();
	if ((uintptr_t)bytes % WORD)
		return fail(-EINVAL, "the counter page is not aligned to %zu bytes", WORD);
	if (size < sizeof(copy) || size > GMM_COUNTERS_MAX_SIZE)
		return fail(-EBADMSG, "%zu bytes is not a valid size for a counter page", size);

	/* Each word of the header is read once, so what was checked is what is used. */
	for (size_t i = 0; i < ARRAY_SIZE(copy.words); i++)
		copy.words[i] = load_relaxed(&words[i]);
	ret = check_header(&copy.header, size);
	if (ret)
		return ret;

	counters.pid = copy.header.pid;
	counters.pid_ns = copy.header.pid_ns;
	memcpy(counters.device, copy.header.device, strlen(copy.header.device));
	read_values(&copy.header, words, counters.values);
	return info_write(theirs, &counters);
}
