// SPDX-License-Identifier: GPL-2.0
/* The hazards are a table, so this does not use the kselftest harness. */
#include <kselftest.h>

#include "trials.h"
#include "util.h"

static int nr_variants(const struct hazard *hazard)
{
	return hazard->real ? 2 : 4;
}

static bool attempt(struct trial *t, bool (*passes)(struct trial *trial), const char **skipped)
{
	bool passed;

	alarm(60);
	*skipped = t->hazard->set_up(&t->scene);
	if (*skipped)
		return true;
	passed = passes(t);
	scene_tear_down(&t->scene);
	return passed;
}

static void report(struct trial *t, bool (*passes)(struct trial *trial), const char **skipped)
{
	const char *kind = t->watched ? "watched" : "pinned";
	const char *storm = t->storm ? ", storm" : "";
	pid_t child;
	int status;

	*skipped = NULL;
	fflush(stdout);
	child = fork();
	if (!child)
		_exit(!attempt(t, passes, skipped));
	status = wait_for(child);
	if (*skipped)
		ksft_test_result_skip("%s (%s%s): %s\n", t->hazard->name, kind, storm, *skipped);
	else
		ksft_test_result(!status, "%s (%s%s)\n", t->hazard->name, kind, storm);
}

void run_trials(bool (*passes)(struct trial *trial))
{
	const char **skipped = mmap(NULL, PAGE, PROT_RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	unsigned int plan = 0;

	MUST(skipped != MAP_FAILED);
	ksft_print_header();
	if (access("/dev/gmm", R_OK))
		ksft_exit_skip("needs the module\n");
	for (size_t i = 0; i < nr_hazards; i++)
		plan += nr_variants(&hazards[i]);
	ksft_set_plan(plan);

	for (size_t i = 0; i < nr_hazards; i++)
		for (int variant = 0; variant < nr_variants(&hazards[i]); variant++)
			report(&(struct trial){ &hazards[i], variant & 1, variant & 2 }, passes,
			       skipped);
	ksft_print_cnts();
	exit(ksft_get_fail_cnt() ? KSFT_FAIL : KSFT_PASS);
}
