// SPDX-License-Identifier: GPL-2.0
/* Every hazard, through gmm_check(). */
#include "../kmod/trials.h"
#include "../kmod/util.h"
#include "support.h"

static struct rig rig;
static struct gmm_tensor tensor, on_device;

static int check(void *arg)
{
	return gmm_check(rig.gmm, tensor.id);
}

static bool delivers_todays_bytes(const struct scene *scene)
{
	MUST(!mprotect(scene->addr, scene->length, PROT_RW));
	pattern_set(scene->addr, scene->length, 42);
	must(gmm_copy(rig.stream, &on_device, &tensor));
	return holds_pattern(&rig, &on_device, 42);
}

/* A watched id may live on, but then as new contents under a new registration. */
static bool change_is_seen(struct trial *t)
{
	uint64_t version = query(&rig, tensor.id).version;
	uint64_t registrations = double_stats().register_calls;
	int ret;

	t->hazard->event(&t->scene);
	ret = check(NULL);
	if (ret || !t->watched)
		return ret == -ESTALE;
	return query(&rig, tensor.id).version > version && delivers_todays_bytes(&t->scene) &&
	       (!rig.gpu || !on_double() || double_stats().register_calls > registrations);
}

static bool stays_alive(struct trial *t)
{
	if (t->storm && hazard_storm(t->hazard, &t->scene, check, NULL))
		return false;
	if (!t->storm)
		t->hazard->event(&t->scene);
	return !check(NULL) && delivers_todays_bytes(&t->scene);
}

static bool passes(struct trial *t)
{
	bool passed;

	/* This also makes the pools, so that the one registration to come is the scene's. */
	rig_open(&rig, NULL);
	on_device = patterned(&rig, t->scene.length, GMM_DEVICE, 0);
	if (t->watched)
		limit_pins(0);
	tensor = adopted(&rig, t->scene.addr, t->scene.length, 0);
	MUST(query(&rig, tensor.id).guarantee == (t->watched ? GMM_WATCHED : GMM_PINNED));

	passed = t->hazard->real ? change_is_seen(t) : stays_alive(t);
	must(gmm_free(rig.gmm, tensor.id));
	rig_close(&rig);
	return passed;
}

int main(void)
{
	run_trials(passes);
}
