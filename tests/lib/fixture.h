/* SPDX-License-Identifier: GPL-2.0 */
#ifndef FIXTURE_H
#define FIXTURE_H

#include <kselftest_harness.h>

#include "support.h"

/* A timeout is for a hang. The harness's 30 seconds are too few for an emulator on a busy host. */
#undef TEST_TIMEOUT_DEFAULT
#define TEST_TIMEOUT_DEFAULT 180

#define OK(call) ASSERT_EQ(0, call) TH_LOG("%s", gmm_last_error())

#define EXPECT_MESSAGE(text) \
	EXPECT_NE(NULL, strstr(gmm_last_error(), text)) TH_LOG("the message: %s", gmm_last_error())

/* Expects the call to return -@err, with @text in its message. */
#define FAILS(err, text, call)                                          \
	do {                                                            \
		EXPECT_EQ(-(err), call) TH_LOG("%s", gmm_last_error()); \
		EXPECT_MESSAGE(text);                                   \
	} while (0)

/* Defines a fixture whose self->rig is open with these options. */
#define RIG_FIXTURE(name, opts) RIG_FIXTURE_WITH(name, opts, rig_finish)

/* @finish closes the rig, and returns false if something has leaked. */
#define RIG_FIXTURE_WITH(name, opts, finish)     \
	FIXTURE(name)                            \
	{                                        \
		struct rig rig;                  \
	};                                       \
	FIXTURE_SETUP(name)                      \
	{                                        \
		rig_open(&self->rig, opts);      \
	}                                        \
	FIXTURE_TEARDOWN(name)                   \
	{                                        \
		EXPECT_TRUE(finish(&self->rig)); \
	}

static inline bool rig_finish(struct rig *rig)
{
	rig_close(rig);
	scratch_remove();
	return !leaked();
}

/* After a return, Linux 6.1's harness would run the test. XFAIL_ADD marks one of 6.9 or later. */
#ifdef XFAIL_ADD
#define SKIP_IN_SETUP(reason) SKIP(scratch_remove(); return, reason)
#else
#define SKIP_IN_SETUP(reason) SKIP(scratch_remove(); longjmp(_metadata->env, 1), reason)
#endif

/* Skips the whole program unless the machine has what its tests need. */
#define NEEDS(condition, what)                                      \
	static void __attribute__((constructor)) needs_##what(void) \
	{                                                           \
		if (!(condition))                                   \
			ksft_exit_skip("needs the " #what "\n");    \
	}

#define NEEDS_MODULE NEEDS(!access("/dev/gmm", R_OK), module)
#define NEEDS_DRIVER NEEDS(driver_symbol("cuInit"), driver)
#define NEEDS_DOUBLE NEEDS(on_double(), double)

#define RIG (&self->rig)
#define GMM (self->rig.gmm)
#define STREAM (self->rig.stream)

#endif /* FIXTURE_H */
