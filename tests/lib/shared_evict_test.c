// SPDX-License-Identifier: GPL-2.0
/* The shared cache's budget, its evictions, and a full file system. */
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "shared_fixture.h"

/* fallocate() replaces libc's, and obeys these. */
static _Atomic int fallocate_error;
static bool fallocate_pretends;

int fallocate(int fd, int mode, off_t offset, off_t size)
{
	int err = fallocate_error;

	if (!err)
		return fallocate_pretends ? 0 : syscall(SYS_fallocate, fd, mode, offset, size);
	if (err == EINTR)
		fallocate_error = 0;
	errno = err;
	return -1;
}

TEST_F(shared, the_budget_evicts_the_stale_then_the_idle_then_the_attached)
{
	const struct gmm_shared_opts *three = BUDGET(ROOM_FOR(3));
	struct gmm_list *held;

	for (const char *name = "abcde"; *name; name++)
		model(RIG, (char[]){ *name, 0 }, *name);
	OK(gmm_shared_load(GMM, scratch("a"), NULL, three, &held));
	EXPECT_EQ(ADDED, load_with(RIG, "b", 'b', NULL, three));
	EXPECT_EQ(ADDED, load_with(RIG, "c", 'c', NULL, three));
	EXPECT_EQ(HIT, load_with(RIG, "b", 'b', NULL, three));
	EXPECT_EQ(ADDED, load_with(RIG, "d", 'd', NULL, three));
	EXPECT_STREQ("b d a*", listing());

	overwrite(scratch("d"), 0);
	EXPECT_EQ(ADDED, load_with(RIG, "e", 'e', NULL, three));
	EXPECT_STREQ("b e a*", listing());

	BYPASSES("the budget is 1000", load_with(RIG, "c", 'c', NULL, BUDGET(1000)));
	EXPECT_STREQ("b e a*", listing());

	setenv("GMM_SHARED_BUDGET", "1.25MiB", 1);
	EXPECT_EQ(ADDED, load(RIG, "c", 'c'));
	EXPECT_STREQ("c", listing());
	EXPECT_TRUE(holds_pattern(RIG, held->tensors, 'a'));
}

TEST_F(shared, remove_and_prune_take_only_what_is_asked_for)
{
	char gone[256] = "";

	OK(gmm_shared_prune(NULL, note_entry, gone));
	EXPECT_NE(0, access(cache, F_OK));
	for (const char *name = "abcde"; *name; name++) {
		model(RIG, (char[]){ *name, 0 }, 1);
		EXPECT_EQ(ADDED, load(RIG, (char[]){ *name, 0 }, 1));
	}
	EXPECT_EQ(ADDED, load_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .dtype = GMM_F16), NULL));
	write_file(scratch("cache/notes.entry"), "mine", 4);
	write_file(scratch("cache/0123456789abcdef.draft.txt"), "mine", 4);

	unlink(scratch("a"));
	OK(gmm_shared_remove(scratch("a"), NULL, note_entry, gone));
	FAILS(ENOENT, "no entry", gmm_shared_remove(scratch("a"), NULL, NULL, NULL));
	unlink(scratch("d"));
	OK(gmm_shared_prune(NULL, note_entry, gone));
	OK(gmm_shared_prune(BUDGET(ROOM_FOR(2)), note_entry, gone));
	EXPECT_STREQ("a! a! d! b", gone);
	EXPECT_STREQ("c e", listing());
	OK(gmm_shared_remove(NULL, NULL, NULL, NULL));
	EXPECT_STREQ("", listing());
	EXPECT_EQ(2, files_like("*", NULL));
}

TEST_F(shared, a_reservation_that_is_refused_gives_an_ordinary_load)
{
	struct rlimit limit;

	model(RIG, "a", 1);
	fallocate_error = ENOSPC;
	BYPASSES("No space left", load(RIG, "a", 1));
	FAILS(ENOSPC, "No space left", load_with(RIG, "a", 1, NULL, REQUIRED));
	fallocate_error = EOPNOTSUPP;
	BYPASSES("not supported", load(RIG, "a", 1));

	fallocate_error = EINTR;
	getrlimit(RLIMIT_FSIZE, &limit);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ BYTES, limit.rlim_max });
	BYPASSES("ulimit -f", load(RIG, "a", 1));
	setrlimit(RLIMIT_FSIZE, &limit);
	EXPECT_EQ(ADDED, load(RIG, "a", 1));
}

/* The cache on a real tmpfs with room for two entries, which no other process sees. */
FIXTURE(tiny)
{
	struct rig rig;
	bool mounted;
};

static bool mount_tiny(void)
{
	char options[32];

	sprintf(options, "size=%zu,mode=700", ROOM_FOR(2));
	return !mkdir(cache, 0700) && !unshare(CLONE_NEWNS) &&
	       !mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) &&
	       !mount("tiny", cache, "tmpfs", 0, options);
}

FIXTURE_SETUP(tiny)
{
	cache_choose();
	self->mounted = mount_tiny();
	rig_open(RIG, NULL);
}

FIXTURE_TEARDOWN(tiny)
{
	rig_close(RIG);
	umount(cache);
	rmdir(cache);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

TEST_F(tiny, idle_entries_make_room_and_attached_ones_cannot)
{
	struct gmm_list *a, *c;

	if (!self->mounted)
		SKIP(return, "only root can mount a tmpfs");
	OK(gmm_shared_load(GMM, model(RIG, "a", 1), NULL, REQUIRED, &a));
	model(RIG, "b", 2);
	EXPECT_EQ(ADDED, load(RIG, "b", 2));
	OK(gmm_shared_load(GMM, model(RIG, "c", 3), NULL, REQUIRED, &c));
	EXPECT_STREQ("a* c*", listing());
	BYPASSES("--shm-size", load(RIG, "b", 2));
	EXPECT_STREQ("a* c*", listing());
}

/* Another program takes the room between the check and the reservation. */
static int fill_the_tmpfs(void *arg, uint64_t done, uint64_t total)
{
	static const char filler[2 * BYTES];

	if (!files_like("filler", NULL))
		write_file(scratch("cache/filler"), filler, sizeof(filler));
	return 0;
}

TEST_F(tiny, room_that_goes_at_the_last_moment_is_no_sigbus)
{
	const struct gmm_load_opts *filling = GMM_OPTS(gmm_load_opts, .progress = fill_the_tmpfs);

	if (!self->mounted)
		SKIP(return, "only root can mount a tmpfs");
	model(RIG, "a", 1);
	BYPASSES("No space left", load_with(RIG, "a", 1, filling, NULL));
	unlink(scratch("cache/filler"));
	fallocate_pretends = true;
	BYPASSES("no room", load_with(RIG, "a", 1, filling, NULL));
}

TEST_HARNESS_MAIN
