/* SPDX-License-Identifier: GPL-2.0 */
/* Each test runs in a process of its own, whose exit releases what it opened and mapped. */
#ifndef TESTS_KMOD_HARNESS_H
#define TESTS_KMOD_HARNESS_H

#include <errno.h>

#include <kselftest_harness.h>

#include "client.h"

/* Uids that no account has, so that nothing else is charged to them or visible to them. */
#define ALICE 61001
#define BOB 61002

#define NEED_ROOT()                                 \
	do {                                        \
		if (geteuid())                      \
			SKIP(return, "needs root"); \
	} while (0)

#define NEED_GUEST()                                                                 \
	do {                                                                         \
		if (!in_guest())                                                     \
			SKIP(return, "needs the whole system, as in scripts/guest"); \
	} while (0)

/* A test that may take more than the harness's 30 seconds. Only a fixture's tests can. */
#define SLOW_TEST(name) TEST_F_TIMEOUT(slow, name, 300)

FIXTURE(slow){};

FIXTURE_SETUP(slow)
{
}

FIXTURE_TEARDOWN(slow)
{
}

#endif /* TESTS_KMOD_HARNESS_H */
