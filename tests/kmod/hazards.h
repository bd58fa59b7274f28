/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Things that can happen to memory while it is tracked: real changes, which must
 * read stale, and harmless events, which must not. Nothing here knows gmm.
 *
 * Run each row in a process of its own, in this order: set_up, track the scene's
 * range, event or storm, check, scene_tear_down(). A failed step exits with 1.
 */
#ifndef TESTS_KMOD_HAZARDS_H
#define TESTS_KMOD_HAZARDS_H

#include <stdbool.h>
#include <stddef.h>

/**
 * struct scene - the memory of one row. It starts zeroed.
 * @addr: The range to track, which has been written to
 * @length: Its length
 * @base: The mapping around it, if the scene owns one
 * @size: That mapping's length
 * @fd: The file behind it, if there is one
 */
struct scene {
	char *addr;
	size_t length;
	char *base;
	size_t size;
	int fd;
};

/**
 * struct hazard - one row
 * @name: Its code, and what happens
 * @set_up: Returns NULL, or the reason why this machine cannot run the row
 * @event: Makes it happen once. The range is mapped afterwards.
 * @storm: For a harmless row, one step of making it happen again and again
 * @real: The range's pages change
 * @alarms: A harmless row that raises an invalidation on every kernel
 */
struct hazard {
	const char *name;
	const char *(*set_up)(struct scene *scene);
	void (*event)(struct scene *scene);
	void (*storm)(struct scene *scene);
	bool real;
	bool alarms;
};

extern const struct hazard hazards[];
extern const size_t nr_hazards;

void scene_tear_down(struct scene *scene);

/**
 * hazard_storm() - check a range over and over while another thread raises a storm
 * @hazard: A harmless row
 * @scene: Its scene
 * @check: Returns 0 if the range passes
 * @arg: For @check
 *
 * Return: 0, or the first other value that @check returned.
 */
int hazard_storm(const struct hazard *hazard, struct scene *scene, int (*check)(void *arg),
		 void *arg);

#endif /* TESTS_KMOD_HAZARDS_H */
