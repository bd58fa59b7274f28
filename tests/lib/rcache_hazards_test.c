// SPDX-License-Identifier: GPL-2.0
/* Every hazard, through gmm_rcache_get(). */
#include "../kmod/trials.h"
#include "../kmod/util.h"
#include "support.h"

static struct gmm_rcache *cache;
static int registered;

static int reg(void *arg, struct gmm_registration *r)
{
	registered++;
	return 0;
}

static void dereg(void *arg, const struct gmm_registration *r)
{
}

static int use(void *arg)
{
	const struct scene *scene = arg;
	const struct gmm_registration *r;
	int ret = gmm_rcache_get(cache, scene->addr, scene->length, 0, &r);

	if (!ret)
		gmm_rcache_put(cache, r);
	return ret;
}

/* Without a pin, a harmless event may cost a registration. */
static bool passes(struct trial *t)
{
	struct gmm_rcache_info info = { .size = sizeof(info) };

	if (t->watched)
		limit_pins(0);
	must(gmm_rcache_create(GMM_OPTS(gmm_rcache_opts, .reg = reg, .dereg = dereg), &cache));
	must(use(&t->scene) ?: use(&t->scene) ?: gmm_rcache_query(cache, &info));
	MUST(registered == 1 && info.pins == !t->watched);
	if (t->storm)
		must(hazard_storm(t->hazard, &t->scene, use, &t->scene));
	else
		t->hazard->event(&t->scene);
	must(use(&t->scene));
	gmm_rcache_destroy(cache);
	return t->hazard->real ? registered == 2 : registered == 1 || t->watched;
}

int main(void)
{
	run_trials(passes);
}
