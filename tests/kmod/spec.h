/* SPDX-License-Identifier: GPL-2.0 */
#ifndef TESTS_KMOD_SPEC_H
#define TESTS_KMOD_SPEC_H

#include <stdint.h>

#include <linux/gmm_netlink.h>

/**
 * struct spec - kmod/gmm.yaml, as spec.py turns it into C
 * @size: Of each attribute's payload, or 0 if that varies
 * @sends: For each command, a bit for each attribute in its reply or event
 */
struct spec {
	int size[GMM_A_MAX + 1];
	uint64_t sends[GMM_CMD_MAX + 1];
};

/* Absent if the machine that built the tests had no PyYAML. */
extern const struct spec spec __attribute__((weak));

#endif /* TESTS_KMOD_SPEC_H */
