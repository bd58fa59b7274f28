// SPDX-License-Identifier: GPL-2.0
/* Every hazard through gmm_check(), on pinned and on watched storage. */
#include <kselftest.h>

#include "../kmod/hazards.h"
#include "../kmod/util.h"
#include "support.h"

struct trial {
	const struct hazard *hazard;
	bool watched, storm;
	const char *skipped; /* the child's, for the parent */
	struct rig rig;
	struct gmm_tensor tensor, on_device;
};

static int check(void *arg)
{
	struct trial *t = arg;

	return gmm_check(t->rig.gmm, t->tensor.id);
}

static bool delivers_todays_bytes(struct trial *t, struct scene *scene)
{
	MUST(!mprotect(scene->addr, scene->length, PROT_RW));
	pattern_set(scene->addr, scene->length, 42);
	must(gmm_copy(t->rig.stream, &t->on_device, &t->tensor));
	return holds_pattern(&t->rig, &t->on_device, 42);
}

/* A watched id may live on, but then as new contents under a new registration. */
static bool change_is_seen(struct trial *t, struct scene *scene)
{
	uint64_t version = query(&t->rig, t->tensor.id).version;
	uint64_t registrations = double_stats().register_calls;
	int ret;

	t->hazard->event(scene);
	ret = check(t);
	if (ret || !t->watched)
		return ret == -ESTALE;
	return query(&t->rig, t->tensor.id).version > version && delivers_todays_bytes(t, scene) &&
	       (!t->rig.gpu || !on_double() || double_stats().register_calls > registrations);
}

static bool stays_alive(struct trial *t, struct scene *scene)
{
	if (t->storm && hazard_storm(t->hazard, scene, check, t))
		return false;
	if (!t->storm)
		t->hazard->event(scene);
	return !check(t) && delivers_todays_bytes(t, scene);
}

static bool run_trial(struct trial *t)
{
	struct scene scene = {};
	bool passed;

	rig_open(&t->rig, NULL);
	t->skipped = t->hazard->set_up(&scene);
	if (t->skipped)
		return true;

	/* This also makes the pools, so that the one registration to come is the scene's. */
	t->on_device = patterned(&t->rig, scene.length, GMM_DEVICE, 0);
	if (t->watched)
		limit_pins(0);
	t->tensor = adopted(&t->rig, scene.addr, scene.length, 0);
	MUST(query(&t->rig, t->tensor.id).guarantee == (t->watched ? GMM_WATCHED : GMM_PINNED));

	passed = t->hazard->real ? change_is_seen(t, &scene) : stays_alive(t, &scene);
	must(gmm_free(t->rig.gmm, t->tensor.id));
	scene_tear_down(&scene);
	rig_close(&t->rig);
	return passed;
}

static void report(const struct hazard *hazard, bool watched, bool storm)
{
	struct trial *t = mmap(NULL, PAGE, PROT_RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	char name[160];
	pid_t child;
	int status;

	MUST(t != MAP_FAILED);
	*t = (struct trial){ hazard, watched, storm };
	snprintf(name, sizeof(name), "%s (%s%s)", hazard->name, watched ? "watched" : "pinned",
		 storm ? ", storm" : "");
	fflush(stdout);
	child = fork();
	if (!child) {
		alarm(60);
		_exit(!run_trial(t));
	}
	status = wait_for(child);
	if (t->skipped)
		ksft_test_result_skip("%s: %s\n", name, t->skipped);
	else
		ksft_test_result(!status, "%s\n", name);
}

int main(void)
{
	unsigned int plan = 0;

	ksft_print_header();
	if (access("/dev/gmm", R_OK))
		ksft_exit_skip("needs the module\n");
	for (size_t i = 0; i < nr_hazards; i++)
		plan += hazards[i].real ? 2 : 4;
	ksft_set_plan(plan);

	for (size_t i = 0; i < nr_hazards; i++)
		for (int mode = 0; mode < (hazards[i].real ? 2 : 4); mode++)
			report(&hazards[i], mode & 1, mode & 2);
	ksft_exit(!ksft_get_fail_cnt());
}
