// SPDX-License-Identifier: GPL-2.0
/* Every hazard, through the raw uapi. */
#include "client.h"
#include "trials.h"

static struct client client;
static uint64_t handle;

/* A watched range may be renewed, but neither kind may die. */
static int check_alive(void *arg)
{
	const struct trial *t = arg;
	int verdict = client_check(&client, &handle);

	return t->watched && verdict == GMM_VERDICT_UNKNOWN ? 0 : verdict;
}

static bool change_is_seen(const struct trial *t)
{
	uint64_t old = handle;
	int verdict = client_check(&client, &handle);

	if (GMM_SLOT_GENERATION(client_word(&client, old)) <= GMM_SLOT_GENERATION(old))
		return false;
	if (verdict == GMM_VERDICT_UNKNOWN)
		return t->watched && handle != old;
	return (verdict == GMM_VERDICT_UNMAPPED || verdict == GMM_VERDICT_REPLACED) &&
	       client_state(&client, old) == GMM_SLOT_STALE && EVENTUALLY(!vm_pin());
}

static bool passes(struct trial *t)
{
	const struct hazard *hazard = t->hazard;
	uint64_t epoch;
	bool passed;

	client = client_open();
	handle = (t->watched ? client_watch : client_pin)(&client, t->scene.addr, t->scene.length);
	epoch = client_epoch(&client);

	if (t->storm) {
		passed = !hazard_storm(hazard, &t->scene, check_alive, t);
	} else {
		hazard->event(&t->scene);
		passed = hazard->real ? change_is_seen(t) : !check_alive(t);
	}
	passed = passed && (client_epoch(&client) != epoch || !hazard->invalidates);
	client_close(&client);
	return passed;
}

int main(void)
{
	run_trials(passes);
}
