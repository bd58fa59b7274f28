/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Events that can happen to tracked memory: real changes, which must make it stale, and harmless
 * events, which must not. Nothing here depends on gmm.
 *
 * Run each hazard in a process of its own, in this order: set_up, track the scene's range, event or
 * storm, check, scene_tear_down(). A failed step exits with 1.
 */
#ifndef TESTS_KMOD_HAZARDS_H
#define TESTS_KMOD_HAZARDS_H

#include <stdbool.h>
#include <stddef.h>

/**
 * struct scene - the memory of one hazard. It starts zeroed.
 * @addr: The range to track, which has been written to
 * @length: Its length
 * @base: The mapping around it, if the scene owns one
 * @size: That mapping's length
 * @fd: Its backing file, if there is one
 */
struct scene {
	char *addr;
	size_t length;
	char *base;
	size_t size;
	int fd;
};

/**
 * struct hazard - one kind of event
 * @name: Its code, and what happens
 * @set_up: Returns NULL, or the reason why this machine cannot run it
 * @event: Triggers the event once. The range is mapped afterwards.
 * @storm: For a harmless event, one iteration of a loop that repeats it
 * @real: The range's pages change
 * @invalidates: The event is harmless, but raises an invalidation on every kernel
 */
struct hazard {
	const char *name;
	const char *(*set_up)(struct scene *scene);
	void (*event)(struct scene *scene);
	void (*storm)(struct scene *scene);
	bool real;
	bool invalidates;
};

extern const struct hazard hazards[];
extern const size_t nr_hazards;

void scene_tear_down(struct scene *scene);

/**
 * hazard_storm() - check a range repeatedly while another thread repeats the event
 * @hazard: A harmless event
 * @scene: Its scene
 * @check: Returns 0 if the range passes
 * @arg: For @check
 *
 * Return: 0, or the first other value that @check returned.
 */
int hazard_storm(const struct hazard *hazard, struct scene *scene, int (*check)(void *arg),
		 void *arg);

#endif /* TESTS_KMOD_HAZARDS_H */
