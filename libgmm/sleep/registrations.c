// SPDX-License-Identifier: MIT
/* The caller's registrations of an arena's memory, which each sleep ends and each wake renews. */
#include "sleep/sleep.h"
#include "storage/id.h"

struct arena_registration {
	struct gmm_registration public;
	struct list link;
	gmm_id id;
	gmm_register_fn reg;
	gmm_deregister_fn dereg;
	void *arg;
	bool active;
};

static int activate(struct gmm *gmm, struct arena_registration *r)
{
	int ret = r->reg(r->arg, &r->public);

	r->active = !ret;
	if (!ret)
		return 0;
	errno = ret < 0 ? -ret : EIO;
	return fail(-errno, "cannot register %s: %m", name_of(gmm, r->id));
}

static void deactivate(struct arena_registration *r)
{
	if (r->active)
		r->dereg(r->arg, &r->public);
	r->active = false;
}

int sleep_register_all(struct gmm_arena *arena)
{
	struct arena_registration *r;
	int ret = 0;

	list_for_each_entry(r, &arena->sleep->registrations, link)
		if (!ret && !gmm_check(arena->gmm, r->id))
			ret = activate(arena->gmm, r);
	return ret;
}

void sleep_deregister_all(struct gmm_arena *arena)
{
	struct arena_registration *r;

	list_for_each_entry(r, &arena->sleep->registrations, link)
		deactivate(r);
}

void sleep_free_registrations(struct gmm_arena *arena)
{
	struct arena_registration *r;

	while ((r = list_pop(&arena->sleep->registrations, struct arena_registration, link))) {
		deactivate(r);
		free(r);
	}
}

static int locate(struct gmm_arena *arena, struct arena_registration *r)
{
	struct storage *s;
	int ret = storage_get(arena->gmm, r->id, &s);

	if (ret)
		return ret;
	r->public = (struct gmm_registration){ s->addr, s->size };
	if (unwritten_arena_of(s) != arena)
		ret = fail(-EINVAL, "%s is not in the arena", name_of(arena->gmm, r->id));
	storage_put(s);
	return ret;
}

int gmm_arena_register(struct gmm_arena *arena, gmm_id id, gmm_register_fn reg,
		       gmm_deregister_fn dereg, void *arg, const struct gmm_registration **out)
{
	int ret = reg && dereg && out ? sleep_begin(arena) : fail_null();
	struct arena_registration *r;

	if (ret)
		return ret;
	r = malloc(sizeof(*r));
	if (!r)
		return sleep_end(arena, no_memory());
	*r = (struct arena_registration){ .id = id, reg, dereg, arg };
	ret = sleep_check_awake(arena) ?: locate(arena, r) ?: activate(arena->gmm, r);
	if (ret) {
		free(r);
	} else {
		list_add_tail(&r->link, &arena->sleep->registrations);
		*out = &r->public;
	}
	return sleep_end(arena, ret);
}

void gmm_arena_deregister(struct gmm_arena *arena, const struct gmm_registration *registration)
{
	struct arena_registration *r;

	if (!registration || sleep_begin(arena))
		return;
	r = container_of(registration, struct arena_registration, public);
	deactivate(r);
	list_del(&r->link);
	free(r);
	sleep_end(arena, 0);
}
