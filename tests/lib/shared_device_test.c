// SPDX-License-Identifier: GPL-2.0
/*
 * The shared cache's entries on a GPU. Each holder is a child, since CUDA does not survive a fork.
 */
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/prctl.h>

#include "driver.h"
#include "fixture.h"

NEEDS_DRIVER

#define BYTES (3 * MIB)
#define ON_DEVICE                                             \
	GMM_OPTS(gmm_shared_opts, .folder = scratch("cache"), \
		 .flags = GMM_SHARED_REQUIRE | GMM_SHARED_DEVICE)

enum {
	HIT = GMM_SHARED_HIT,
	ADDED = GMM_SHARED_ADDED,
	UNSUPPORTED = 9
};

struct child {
	pid_t pid;
	int outcome;
};

static void save_model(uint32_t pattern)
{
	struct rig rig;

	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "host"));
	must(gmm_save(rig.gmm, scratch("model"),
		      LIST(NAMES("w"), patterned(&rig, BYTES, GMM_HOST, pattern)), NULL));
	rig_close(&rig);
}

static struct gmm_shared_info info_of(const struct gmm_list *list)
{
	struct gmm_shared_info info = { .size = sizeof(info) };

	must(gmm_shared_query(list, &info));
	return info;
}

static _Noreturn void hold(int report, uint32_t pattern, bool forks)
{
	struct gmm_list *list;
	struct gmm *probe;
	struct rig rig;
	char outcome = UNSUPPORTED;
	int ret = gmm_open(ON_CUDA, &probe);

	if (!ret) {
		rig_open(&rig, ON_CUDA);
		ret = gmm_shared_load(rig.gmm, scratch("model"), NULL, ON_DEVICE, &list);
		must(ret == -EOPNOTSUPP ? 0 : ret);
	}
	if (!ret) {
		MUST(holds_pattern(&rig, list->tensors, pattern));
		outcome = (char)info_of(list).outcome;
	}
	/* The child reports, so that its fork handlers have run by then. */
	if (!forks || !fork()) {
		MUST(write(report, &outcome, 1) == 1);
		if (forks)
			_exit(sleep(20));
	}
	for (;;)
		pause();
}

static struct child start_holder(uint32_t pattern, bool forks)
{
	struct child child;
	uint8_t outcome = 0;
	int ends[2];

	MUST(!pipe(ends));
	child.pid = fork();
	if (!child.pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		hold(ends[1], pattern, forks);
	}
	close(ends[1]);
	MUST(read(ends[0], &outcome, 1) == 1 && !close(ends[0]));
	child.outcome = outcome;
	return child;
}

static void kill_holder(struct child child)
{
	MUST(!kill(child.pid, SIGKILL) && wait_for(child.pid));
}

static void count_holders(void *count, const struct gmm_shared_entry *entry)
{
	MUST(entry->device && entry->bytes == BYTES && entry->holders[0]);
	*(size_t *)count += entry->nr_holders;
}

static size_t holders(void)
{
	size_t count = 0;

	must(gmm_shared_list(ON_DEVICE, count_holders, &count));
	return count;
}

static int files_in(const char *path)
{
	DIR *dir = opendir(path);
	int count = -2;

	while (readdir(dir))
		count++;
	closedir(dir);
	return count;
}

FIXTURE(entry)
{
	struct child builder;
};

FIXTURE_SETUP(entry)
{
	save_model(1);
	self->builder = start_holder(1, true);
	if (self->builder.outcome == UNSUPPORTED)
		SKIP_IN_SETUP("needs a GPU that can export memory");
	ASSERT_EQ(ADDED, self->builder.outcome);
}

FIXTURE_TEARDOWN(entry)
{
	scratch_remove();
}

TEST_F(entry, it_lives_while_any_process_holds_it_and_no_longer)
{
	struct child second = start_holder(1, false), third;
	const char *settings = getenv("CUDA_DOUBLE") ?: "";

	EXPECT_EQ(HIT, second.outcome);
	EXPECT_EQ(2, holders());
	/* The builder's forked child is still there, and must not count. */
	kill_holder(self->builder);
	EXPECT_EQ(1, holders());
	third = start_holder(1, false);
	/* Such a driver leaves no way to pass the memory on, and a new copy must take its place. */
	EXPECT_EQ(strstr(settings, "no_reexport") && !strstr(settings, "export_outlives") ? ADDED :
											    HIT,
		  third.outcome);
	kill_holder(second);
	kill_holder(third);
	EXPECT_EQ(0, holders());
	EXPECT_EQ(0, files_in(scratch("cache")));
	EXPECT_EQ(ADDED, start_holder(1, false).outcome);
}

TEST_F(entry, it_is_not_removed_while_an_importer_has_yet_to_listen)
{
	glob_t entries;
	int fd;

	ASSERT_EQ(0, glob(scratch("cache/*.entry"), 0, NULL, &entries));
	fd = open(entries.gl_pathv[0], O_RDONLY);
	ASSERT_EQ(0, flock(fd, LOCK_SH));
	kill_holder(self->builder);
	EXPECT_EQ(0, holders());
	EXPECT_EQ(1, files_in(scratch("cache")));
	close(fd);
	globfree(&entries);
}

TEST_F(entry, a_fine_tune_with_the_same_header_is_a_miss)
{
	save_model(2);
	EXPECT_EQ(ADDED, start_holder(2, false).outcome);
	EXPECT_EQ(HIT, start_holder(2, false).outcome);
}

TEST_F(entry, a_stopped_holder_is_passed_over)
{
	struct child second = start_holder(1, false);

	ASSERT_EQ(0, kill(self->builder.pid, SIGSTOP));
	EXPECT_EQ(HIT, start_holder(1, false).outcome);
	EXPECT_EQ(3, holders());
	kill_holder(second);
}

TEST_F(entry, an_attachment_is_read_only_copies_nothing_and_learns_of_a_death)
{
	struct gmm_tensor whole, part;
	struct gmm_list *list;
	struct rig rig;
	uint64_t copies;

	rig_open(&rig, ON_CUDA);
	copies = on_double() ? double_stats().pinned_copies + double_stats().pageable_copies : 0;
	OK(gmm_shared_load(rig.gmm, scratch("model"), NULL, ON_DEVICE, &list));
	EXPECT_EQ(copies,
		  on_double() ? double_stats().pinned_copies + double_stats().pageable_copies : 0);
	whole = list->tensors[0];
	part = adopted(&rig, address(&rig, whole.id), MIB, 0);
	FAILS(EROFS, "read-only", gmm_fill(rig.stream, &whole, &(uint32_t){ 0 }));
	FAILS(EROFS, "read-only", gmm_fill(rig.stream, &part, &(uint32_t){ 0 }));

	EXPECT_TRUE(info_of(list).has_builder && info_of(list).holders == 2);
	kill_holder(self->builder);
	EXPECT_TRUE(!info_of(list).has_builder && info_of(list).holders == 1);
	EXPECT_TRUE(holds_pattern(&rig, &part, 1));
	gmm_list_release(list);
	FAILS(ESTALE, "contains it was freed", gmm_check(rig.gmm, part.id));
	EXPECT_EQ(0, files_in(scratch("cache")));
	rig_close(&rig);
	EXPECT_FALSE(leaked());
}

TEST_F(entry, attaching_again_and_again_leaks_nothing_whichever_call_fails)
{
	const int descriptors = files_in("/proc/self/fd");
	const char *call = NULL;
	struct gmm *gmm;

	if (!on_double())
		SKIP(return, "needs the test double");
	OK(gmm_open(ON_CUDA, &gmm));
	for (unsigned int n = 1; n == 1 || call; n++) {
		struct gmm_list *list = NULL;

		((typeof(cuda_double_fail_nth) *)driver_symbol("cuda_double_fail_nth"))(n,
											CU_UNKNOWN);
		gmm_shared_load(gmm, scratch("model"), NULL, ON_DEVICE, &list);
		gmm_list_release(list);
		call = ((typeof(cuda_double_failed) *)driver_symbol("cuda_double_failed"))();
		((typeof(cuda_double_fail_nth) *)driver_symbol("cuda_double_fail_nth"))(0, 0);
		OK(gmm_pool_reclaim(gmm, GMM_DEVICE));
		ASSERT_EQ(0, double_stats().device_bytes) TH_LOG("after call %u, %s", n, call);
	}
	gmm_close(gmm);
	EXPECT_FALSE(leaked());
	EXPECT_GE(descriptors + 1, files_in("/proc/self/fd"));
}

int cuMemRetainAllocationHandle(uint64_t *handle, void *addr);
int cuMemGetAllocationPropertiesFromHandle(struct cu_allocation *how, uint64_t handle);

static struct cu_allocation properties_of(struct rig *rig, struct gmm_arena *arena)
{
	struct cu_allocation how = {};
	uint64_t handle;
	gmm_id id;

	must(gmm_alloc(rig->gmm, 1, GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .arena = arena),
		       &id));
	must(arena ? gmm_arena_sleep(arena, NULL) ?: gmm_arena_wake(arena) : 0);
	CU(cuMemRetainAllocationHandle, &handle, address(rig, id));
	CU(cuMemGetAllocationPropertiesFromHandle, &how, handle);
	CU(cuMemRelease, handle);
	return how;
}

/* The second byte of allocFlags. */
static bool is_rdma_capable(struct cu_allocation how)
{
	return ((char *)&how.unused[1])[1];
}

TEST_F(entry, pools_and_arenas_can_be_exportable_and_rdma_capable)
{
	struct gmm_arena *arena;
	struct gmm *host;
	struct rig rig;

	FAILS(EOPNOTSUPP, "RDMA-capable",
	      gmm_open(GMM_OPTS(gmm_opts, .device = "host", .flags = GMM_OPEN_RDMA), &host));
	rig_open(&rig, GMM_OPTS(gmm_opts, .device = "cuda", .flags = GMM_OPEN_EXPORTABLE));
	EXPECT_TRUE(properties_of(&rig, NULL).handle_types == 1);
	if (gmm_arena_create(rig.gmm, GMM_OPTS(gmm_arena_opts, .flags = GMM_OPEN_RDMA), &arena))
		SKIP(return, "needs GPUDirect RDMA");
	EXPECT_TRUE(is_rdma_capable(properties_of(&rig, arena)) &&
		    properties_of(&rig, arena).handle_types == 1);
	rig_close(&rig);
}

TEST_HARNESS_MAIN
