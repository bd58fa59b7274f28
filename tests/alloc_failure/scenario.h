/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A *scenario* is a job that runs once for each allocation inside its TRY()s, with that one
 * failing. It runs in a process of its own, in a folder with the *inputs* in in/. What it leaves
 * in out/ must be the same each time.
 */
#ifndef SCENARIO_H
#define SCENARIO_H

#include <err.h>

#include "../lib/support.h"

struct scenario {
	const char *name;
	void (*run)(struct rig *rig);
	/* Makes inputs, once for each backend. */
	void (*prepare)(struct rig *rig);
	enum {
		OPENS_ITS_OWN = 1 << 0, /* it gets an empty rig */
		CUDA_ONLY = 1 << 1,
		HOST_ONLY = 1 << 2, /* it uses no device */
	} flags;
};

#define SCENARIO(fn, ...)                                                                  \
	static void fn(struct rig *rig);                                                   \
	static const struct scenario *const fn##_scenario                                  \
		__attribute__((used, section("scenarios"))) =                              \
			&(const struct scenario){ .name = #fn, .run = fn, ##__VA_ARGS__ }; \
	static void fn(struct rig *rig)

#define CHECK(condition) \
	((condition) ? (void)0 : errx(1, "%s:%d: not so: %s", __FILE__, __LINE__, #condition))

void attempt_begin(void);
/* Ends the process unless @ret is 0 or owns up to the shortage. True if it must be tried again. */
bool attempt_failed(int ret, const char *file, int line);
/* Of the names and bytes in out/. */
unsigned long outputs_digest(void);

/* The call succeeds; or it gives -ENOMEM, leaves @intact true, and succeeds when it is repeated. */
#define TRY_KEEPING(intact, call)                                                 \
	do {                                                                      \
		while (attempt_begin(), attempt_failed(call, __FILE__, __LINE__)) \
			CHECK(intact);                                            \
	} while (0)

#define TRY(call) TRY_KEEPING(true, call)
/* For a call that cannot fail. */
#define DO(call) TRY(((call), 0))

/* A failure leaves the old files as they were, and no new one. */
#define TRY_WRITING(call)                                       \
	do {                                                    \
		unsigned long before_ = outputs_digest();       \
                                                                \
		TRY_KEEPING(outputs_digest() == before_, call); \
	} while (0)

#define INFO(type) (&(struct type){ .size = sizeof(struct type) })
#define ON_DEVICE(type, ...) GMM_OPTS(type, .place = GMM_DEVICE, ##__VA_ARGS__)

#define BYTES 256

#endif /* SCENARIO_H */
