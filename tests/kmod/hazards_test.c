// SPDX-License-Identifier: GPL-2.0
/* Every hazard, on a pinned and on a watched range. The rows are data, so this has no harness. */
#include <kselftest.h>

#include "client.h"
#include "hazards.h"

struct trial {
	const struct hazard *hazard;
	bool watched;
	bool storm;
	struct client client;
	uint64_t handle;
	/* What the child tells the parent. */
	const char *skipped;
	uint64_t alarms;
};

/* A watched range may be renewed, but neither kind may die. */
static int check_alive(void *arg)
{
	struct trial *t = arg;
	int verdict = client_check(&t->client, &t->handle);

	return t->watched && verdict == GMM_VERDICT_UNKNOWN ? 0 : verdict;
}

static bool change_is_seen(struct trial *t)
{
	uint64_t old = t->handle;
	int verdict = client_check(&t->client, &t->handle);

	if (GMM_SLOT_GENERATION(client_word(&t->client, old)) <= GMM_SLOT_GENERATION(old))
		return false;
	if (verdict == GMM_VERDICT_UNKNOWN)
		return t->watched && t->handle != old;
	return (verdict == GMM_VERDICT_UNMAPPED || verdict == GMM_VERDICT_REPLACED) &&
	       client_state(&t->client, old) == GMM_SLOT_STALE && EVENTUALLY(!vm_pin());
}

static bool run_trial(struct trial *t)
{
	const struct hazard *hazard = t->hazard;
	struct scene scene = {};
	uint64_t epoch;
	bool passed;

	t->client = client_open();
	t->skipped = hazard->set_up(&scene);
	if (t->skipped)
		return true;
	t->handle = (t->watched ? client_watch : client_pin)(&t->client, scene.addr, scene.length);
	epoch = client_epoch(&t->client);

	if (t->storm) {
		passed = !hazard_storm(hazard, &scene, check_alive, t);
	} else {
		hazard->event(&scene);
		passed = hazard->real ? change_is_seen(t) : !check_alive(t);
	}
	t->alarms = client_epoch(&t->client) - epoch;

	scene_tear_down(&scene);
	client_close(&t->client);
	return passed && (t->alarms || !hazard->alarms);
}

static void report(struct trial *t)
{
	const char *kind = t->watched ? "watched" : "pinned";
	const char *storm = t->storm ? ", storm" : "";
	pid_t child;
	int status;

	fflush(stdout);
	child = fork();
	if (!child) {
		alarm(60);
		_exit(!run_trial(t));
	}
	status = wait_for(child);
	if (t->skipped)
		ksft_test_result_skip("%s (%s%s): %s\n", t->hazard->name, kind, storm, t->skipped);
	else
		ksft_test_result(!status, "%s (%s%s; changes announced: %lu)\n", t->hazard->name,
				 kind, storm, (unsigned long)t->alarms);
}

int main(void)
{
	struct trial *t = mmap(NULL, PAGE, PROT_RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	unsigned int plan = 0;

	MUST(t != MAP_FAILED);
	for (size_t i = 0; i < nr_hazards; i++)
		plan += hazards[i].real ? 2 : 4;
	ksft_print_header();
	ksft_set_plan(plan);

	for (size_t i = 0; i < nr_hazards; i++) {
		for (int mode = 0; mode < (hazards[i].real ? 2 : 4); mode++) {
			*t = (struct trial){ &hazards[i], .watched = mode & 1, .storm = mode & 2 };
			report(t);
		}
	}
	ksft_exit(!ksft_get_fail_cnt());
}
