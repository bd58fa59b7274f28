// SPDX-License-Identifier: MIT
/* Checks that the shared cache's directory is usable, and has room for its budget. */
#include <errno.h>
#include <sys/vfs.h>

#include "doctor.h"

static void advise_moving(json_t *f)
{
	add_remedy(f, "Put the cache in another directory, preferably on a tmpfs:",
		   "export GMM_SHARED_DIR=DIR/gmm-$UID");
}

static unsigned long long used_mib(const char *mount)
{
	struct statfs fs;

	return statfs(mount, &fs) ? 0 : (fs.f_blocks - fs.f_bfree) * fs.f_bsize >> 20;
}

static json_t *too_small(const char *dir, uint64_t budget, uint64_t fits)
{
	json_t *f =
		finding("shared-cache", LIMITED, "small", "%s has room for %s, of a budget of %s",
			dir, size_of(fits), size_of(budget));
	unsigned long long mib = (budget - 1) / (1 << 20) + 1;

	set_consequence(f, "A larger model bypasses the cache, and each process loads its own "
			   "copy.");
	if (strncmp(dir, "/dev/shm/", strlen("/dev/shm/")) != 0)
		advise_moving(f);
	else if (in_container())
		add_remedy(f, "Start the container with more:", "docker run --shm-size %llum ...",
			   mib);
	else
		add_remedy(f, "Remove what fills /dev/shm, or enlarge it:",
			   "sudo mount -o remount,size=%llum /dev/shm", mib + used_mib("/dev/shm"));
	return f;
}

json_t *check_shared_cache(const struct gmm_shared_opts *opts)
{
	struct gmm_shared_room room = { .size = sizeof(room) };
	char dir[PATH_MAX];
	int ret = gmm_shared_measure(opts, &room, dir, sizeof(dir));
	uint64_t fits = room.budget;
	json_t *f;

	if (ret == -EINVAL) {
		f = finding("shared-cache", FAILED, "setting", "%s", gmm_last_error());
		set_consequence(f, "A load through the cache fails.");
		add_remedy(f, "Go back to the defaults:", "unset GMM_SHARED_BUDGET GMM_SHARED_DIR");
		return f;
	}
	/* A new entry can evict the others. */
	if (room.available < fits && room.available + room.used < fits)
		fits = room.available + room.used;
	if (ret) {
		f = finding("shared-cache", LIMITED, "folder", "%s", gmm_last_error());
		set_consequence(f, "Loads bypass the cache, and each process has its own copy.");
		advise_moving(f);
	} else {
		/* By default the two sizes are about equal, and others use /dev/shm too. */
		f = fits < room.budget / 2 ?
			    too_small(dir, room.budget, fits) :
			    finding("shared-cache", OK, NULL, "%s has room for %s, and holds %s",
				    dir, size_of(fits), size_of(room.used));
		set_fact(f, "room_bytes", bytes_json(fits));
		set_fact(f, "used_bytes", bytes_json(room.used));
	}
	set_fact(f, "folder", path_json(dir));
	set_fact(f, "budget_bytes", bytes_json(room.budget));
	return f;
}
