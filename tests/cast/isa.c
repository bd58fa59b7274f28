// SPDX-License-Identifier: GPL-2.0
/*
 * The host's cast implementations, built alone so that an emulator can run this without any
 * library for its architecture. Prints TAP.
 *
 *   isa            each implementation against the exact reference
 *   isa sweep [N]  the vector one against the portable one, on every F32. With N,
 *                   on every Nth run of 4,096 values, and on 16 at both ends of all
 *                   the others. Each tie of a narrow type is the first of a run
 */
#include <err.h>
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "device/host/cast.h"
#include "exact.h"
#include "fp_mode.h"

#define COUNT 65536
#define RUN 4096
#define RUN_END (ISA_BLOCK / 2)
#define BATCH 256 /* runs that a thread takes at once */
#define GUARD 0xa5

static unsigned int tests, failures;

static void report(bool ok, const struct cast_isa *isa, const char *what)
{
	printf("%sok %u %s %s\n", ok ? "" : "not ", ++tests, isa->name, what);
	fflush(stdout);
	failures += !ok;
}

/* @claimed is the number of elements in the command that the cast pretends to be part of. */
static void cast_row(const struct cast_isa *isa, struct pair pair, void *dst, const void *src,
		     uint64_t count, uint64_t claimed)
{
	struct cast cast = { dst,	    src, count,	    pair.to, pair.from,
			     pair.saturate, 1,	 { count }, { 1 },   { 1 } };
	struct command command = { COMMAND_CAST, claimed, .cast = { &cast, 1, true } };

	host_cast(isa, &command, 0, count);
}

static bool log_failure(struct pair pair, const char *what, uint64_t value)
{
	printf("# dtype %u to %u%s: %s %#" PRIx64 "\n", pair.from, pair.to,
	       pair.saturate ? ", saturating" : "", what, value);
	return false;
}

static _Alignas(CACHE_LINE) char in[8 * COUNT], want[8 * COUNT], got[8 * COUNT];

static bool is_exact(const struct cast_isa *isa, struct pair pair)
{
	size_t wrong;

	cast_row(isa, pair, got, in, COUNT, COUNT);
	wrong = first_wrong(pair, got, in, COUNT);
	return wrong == COUNT || log_failure(pair, "wrong for", element_at(in, wrong, pair.from));
}

static bool ignores_the_mode(const struct cast_isa *isa, struct pair pair)
{
	for (size_t i = 0; i < NR_MODES; i++) {
		uint64_t usual = get_mode(), before, after;

		memset(got, GUARD, COUNT * width_of(pair.to));
		set_mode(hostile_modes[i]);
		before = get_mode();
		cast_row(isa, pair, got, in, COUNT, COUNT);
		after = get_mode();
		set_mode(usual);
		if (after != before || memcmp(got, want, COUNT * width_of(pair.to)) != 0)
			return log_failure(pair, "wrong in mode", hostile_modes[i]);
	}
	return true;
}

static bool is_guard(const char *at, size_t size)
{
	return !size || (*at == (char)GUARD && !memcmp(at, at + 1, size - 1));
}

static bool part_is_right(const struct cast_isa *isa, struct pair pair, size_t start, size_t count,
			  uint64_t claimed)
{
	const size_t width = width_of(pair.to), skip = start * 5 % 67, margin = 128;
	char *dst = got + margin + start * width;

	memset(got, GUARD, 2 * margin + (start + count) * width);
	cast_row(isa, pair, dst, in + skip * width_of(pair.from), count, claimed);
	return (!memcmp(dst, want + skip * width, count * width) && is_guard(got, dst - got) &&
		is_guard(dst + count * width, margin)) ||
	       log_failure(pair, "wrong at start << 32 | length", start << 32 | count);
}

static bool takes_any_part(const struct cast_isa *isa, struct pair pair)
{
	for (size_t count = 1; count <= 4 * ISA_BLOCK; count++)
		if (!part_is_right(isa, pair, count % 37, count, count))
			return false;
	/* As part of a huge list, these are streamed. */
	for (size_t start = 0; start <= CACHE_LINE; start++)
		if (!part_is_right(isa, pair, start, 4096 + 3 * start, UINT32_MAX))
			return false;
	return true;
}

static void check_isas(void)
{
	static const struct {
		bool (*check)(const struct cast_isa *isa, struct pair pair);
		const char *what;
	} checks[] = {
		{ is_exact, "rounds every pair exactly" },
		{ ignores_the_mode, "ignores the floating-point mode, and leaves it as it was" },
		{ takes_any_part, "takes any start and length" },
	};
	const struct cast_isa *isas[] = { &host_portable_isa, host_best_isa() };
	bool failed[ARRAY_SIZE(isas)][ARRAY_SIZE(checks)] = {};
	size_t nr_isas = isas[0] == isas[1] ? 1 : 2;

	for (unsigned int n = 0; n < NR_PAIRS; n++) {
		struct pair pair = nth_pair(n);

		hard_inputs(pair, in, COUNT);
		cast_row(&host_portable_isa, pair, want, in, COUNT, COUNT);
		for (size_t u = 0; u < nr_isas; u++)
			for (size_t c = 0; c < ARRAY_SIZE(checks); c++)
				failed[u][c] |= !checks[c].check(isas[u], pair);
	}
	for (size_t u = 0; u < nr_isas; u++)
		for (size_t c = 0; c < ARRAY_SIZE(checks); c++)
			report(!failed[u][c], isas[u], checks[c].what);
}

struct sweep {
	struct pair pair;
	uint64_t period;
	_Atomic uint64_t next, compared;
	atomic_bool failed;
};

static void compare_isas(struct sweep *sweep, const uint32_t *f32, size_t count)
{
	uint64_t ours[RUN], theirs[RUN];

	cast_row(&host_portable_isa, sweep->pair, theirs, f32, count, count);
	cast_row(host_best_isa(), sweep->pair, ours, f32, count, count);
	if (memcmp(ours, theirs, count * width_of(sweep->pair.to)) != 0 &&
	    !atomic_exchange(&sweep->failed, true))
		log_failure(sweep->pair, "a difference at or after", f32[0]);
}

/* Returns the number of inputs that it compared. */
static size_t sweep_run(struct sweep *sweep, uint32_t run)
{
	const uint32_t first = run * RUN, count = run % sweep->period ? 2 * RUN_END : RUN;
	uint32_t f32[RUN];

	for (uint32_t i = 0; i < count / 2; i++) {
		f32[i] = first + i;
		f32[count - 1 - i] = first + RUN - 1 - i;
	}
	compare_isas(sweep, f32, count);
	return count;
}

static void *sweep_thread(void *arg)
{
	struct sweep *sweep = arg;
	uint64_t first, compared = 0;

	while (!sweep->failed &&
	       (first = atomic_fetch_add(&sweep->next, BATCH)) <= UINT32_MAX / RUN)
		for (uint32_t run = first; run < first + BATCH; run++)
			compared += sweep_run(sweep, run);
	sweep->compared += compared;
	return NULL;
}

static void sweep_to(struct pair pair, uint64_t period, const char *name)
{
	struct sweep sweep = { pair, period };
	pthread_t threads[CPU_SETSIZE];
	char what[96];
	cpu_set_t cpus;
	int count = sched_getaffinity(0, sizeof(cpus), &cpus) ? 1 : CPU_COUNT(&cpus);

	for (int i = 0; i < count; i++)
		if (pthread_create(&threads[i], NULL, sweep_thread, &sweep))
			errx(1, "cannot start a thread");
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	snprintf(what, sizeof(what), "agrees on %" PRIu64 " F32 to %s", (uint64_t)sweep.compared,
		 name);
	report(!sweep.failed && sweep.compared > UINT32_MAX / period, host_best_isa(), what);
}

int main(int argc, char **argv)
{
	uint64_t period = argc > 2 ? strtoul(argv[2], NULL, 10) : 1;

	if (argc == 1) {
		check_isas();
		return !!failures;
	}
	if (strcmp(argv[1], "sweep") != 0 || !period)
		errx(2, "usage: isa [sweep [N]]");
	if (host_best_isa() == &host_portable_isa)
		errx(4, "this CPU has no vector implementation");
	sweep_to((struct pair){ GMM_F64, GMM_F32 }, period, "F64");
	sweep_to((struct pair){ GMM_F16, GMM_F32 }, period, "F16");
	sweep_to((struct pair){ GMM_BF16, GMM_F32 }, period, "BF16");
	sweep_to((struct pair){ GMM_F8_E5M2, GMM_F32 }, period, "F8_E5M2");
	sweep_to((struct pair){ GMM_F8_E4M3, GMM_F32 }, period, "F8_E4M3");
	sweep_to((struct pair){ GMM_F8_E4M3, GMM_F32, true }, period, "F8_E4M3, saturating");
	return !!failures;
}
