// SPDX-License-Identifier: GPL-2.0
/* The shared cache, in a folder of each test's own. */
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

#include "fixture.h"

#define BYTES MIB
/* Has room for so many entries of BYTES, and their tables. */
#define ROOM_FOR(count) ((count) * (BYTES + BYTES / 4))
#define BUDGET(bytes) GMM_OPTS(gmm_shared_opts, .budget = (bytes))
#define REQUIRED GMM_OPTS(gmm_shared_opts, .flags = GMM_SHARED_REQUIRE)

static char cache[PATH_MAX];

/* These stand in front of libc's: for files' times that move in ticks, fallocate() and sleeps. */
static long tick;
static _Atomic int fallocate_error;
static bool fallocate_pretends;
static _Atomic bool hurried;

int usleep(useconds_t us)
{
	return hurried ? 0 :
			 nanosleep(&(struct timespec){ us / 1000000, us % 1000000 * 1000L }, NULL);
}

static int in_ticks(int ret, struct stat *st)
{
	if (!ret && tick) {
		st->st_mtim.tv_nsec = st->st_mtim.tv_nsec / tick * tick + 1;
		st->st_ctim.tv_nsec = st->st_ctim.tv_nsec / tick * tick + 1;
	}
	return ret;
}

int stat(const char *path, struct stat *st)
{
	return in_ticks(fstatat(AT_FDCWD, path, st, 0), st);
}

int fstat(int fd, struct stat *st)
{
	return in_ticks(fstatat(fd, "", st, AT_EMPTY_PATH), st);
}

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

/* How many files of the cache match, and the last of them. */
static size_t files_like(const char *pattern, char last[PATH_MAX])
{
	char path[2 * PATH_MAX];
	glob_t found = {};
	size_t count;

	snprintf(path, sizeof(path), "%s/%s", cache, pattern);
	glob(path, 0, NULL, &found);
	count = found.gl_pathc;
	if (count && last)
		snprintf(last, PATH_MAX, "%s", found.gl_pathv[count - 1]);
	globfree(&found);
	return count;
}

static void cache_choose(void)
{
	snprintf(cache, sizeof(cache), "%s", scratch("cache"));
	setenv("GMM_SHARED_DIR", cache, 1);
	unsetenv("GMM_SHARED_BUDGET");
}

FIXTURE(shared)
{
	struct rig rig;
};

FIXTURE_SETUP(shared)
{
	cache_choose();
	rig_open(RIG, GMM_OPTS(gmm_opts, .threads = 2));
}

FIXTURE_TEARDOWN(shared)
{
	char path[PATH_MAX];

	rig_close(RIG);
	while (files_like("*", path) && !unlink(path))
		;
	rmdir(cache);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

static const char *model_as(struct rig *rig, const char *name, uint32_t pattern, uint32_t flags)
{
	struct gmm_tensor w = patterned(rig, BYTES, GMM_HOST, pattern);

	must(gmm_save(rig->gmm, scratch(name), LIST(NAMES("w"), w),
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC | flags)));
	must(gmm_free(rig->gmm, w.id));
	return scratch(name);
}

/* A checkpoint with one tensor. */
static const char *model(struct rig *rig, const char *name, uint32_t pattern)
{
	return model_as(rig, name, pattern, GMM_SAVE_NO_CHECKSUMS);
}

/* Gives its last tensor another pattern in place, and puts the mtime back. */
static void overwrite(const char *path, uint32_t pattern)
{
	static uint32_t data[BYTES / 4];
	int fd = open(path, O_WRONLY);
	struct stat st;

	pattern_set(data, BYTES, pattern);
	if (fstat(fd, &st) || pwrite(fd, data, BYTES, st.st_size - BYTES) != BYTES ||
	    futimens(fd, (struct timespec[]){ st.st_atim, st.st_mtim }) || close(fd))
		abort();
}

static struct gmm_shared_info info_of(const struct gmm_list *list)
{
	struct gmm_shared_info info = { .size = sizeof(info) };

	must(gmm_shared_query(list, &info));
	return info;
}

static char reason[1024];

enum {
	HIT = GMM_SHARED_HIT,
	ADDED = GMM_SHARED_ADDED,
	BYPASSED = GMM_SHARED_BYPASSED,
	WRONG_DATA,
};

/* Loads a model and releases it. Returns the outcome, or the errno. */
static int visit_with(struct rig *rig, const char *name, uint32_t pattern,
		      const struct gmm_load_opts *load, const struct gmm_shared_opts *opts)
{
	struct gmm_list *list;
	int ret = gmm_shared_load(rig->gmm, scratch(name), load, opts, &list);
	struct gmm_shared_info info;

	if (ret)
		return ret;
	info = info_of(list);
	snprintf(reason, sizeof(reason), "%s", info.reason ? info.reason : "");
	ret = holds_pattern(rig, gmm_list_find(list, "w"), pattern) ? info.outcome : WRONG_DATA;
	gmm_list_release(list);
	return ret;
}

static int visit(struct rig *rig, const char *name, uint32_t pattern)
{
	return visit_with(rig, name, pattern, NULL, NULL);
}

#define BYPASSES(text, call)                                                       \
	do {                                                                       \
		EXPECT_EQ(BYPASSED, call);                                         \
		EXPECT_NE(NULL, strstr(reason, text)) TH_LOG("it is: %s", reason); \
		EXPECT_EQ(0, files_like("*.draft", NULL));                         \
	} while (0)

/* The sources' file names, with "*" for attached and "!" for stale. */
static void note_entry(void *text, const struct gmm_shared_entry *entry)
{
	const char *slash = strrchr(entry->source, '/');

	sprintf(strchr(text, '\0'), "%s%s%s%s", *(char *)text ? " " : "", slash ? slash + 1 : "?",
		entry->attached ? "*" : "", entry->stale ? "!" : "");
}

static const char *listing(void)
{
	static char text[256];

	*text = '\0';
	must(gmm_shared_list(NULL, note_entry, text));
	return text;
}

/* Another process, which exits with the outcome. ThreadSanitizer would allow it no threads. */
static pid_t visitor(const char *name, uint32_t pattern, gmm_progress_fn progress)
{
	struct gmm_list *list;
	pid_t pid = fork();
	struct gmm *gmm;
	char *data;

	if (pid)
		return pid;
	must(gmm_open(GMM_OPTS(gmm_opts, .device = "host", .threads = 1), &gmm));
	must(gmm_shared_load(gmm, scratch(name), GMM_OPTS(gmm_load_opts, .progress = progress),
			     NULL, &list));
	must(gmm_address(gmm, list->tensors->id, (void **)&data));
	_exit(pattern_is(data, BYTES, pattern) ? info_of(list).outcome : WRONG_DATA);
}

static int outcome_of(pid_t pid)
{
	int status;

	return waitpid(pid, &status, 0) == pid && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST_F(shared, an_entry_outlives_its_maker_and_is_attached_read_only)
{
	char path[PATH_MAX], *data;
	struct gmm_list *list;
	struct stat st;
	int fd;

	EXPECT_STREQ("", listing());
	model(RIG, "a", 1);
	ASSERT_EQ(ADDED, outcome_of(visitor("a", 1, NULL)));
	EXPECT_STREQ("a", listing());

	OK(gmm_shared_load(GMM, scratch("./a"), NULL, NULL, &list));
	EXPECT_EQ(HIT, info_of(list).outcome);
	EXPECT_STREQ("a*", listing());
	EXPECT_TRUE(holds_pattern(RIG, list->tensors, 1));
	FAILS(EROFS, "read-only", gmm_touch(GMM, list->tensors->id));

	/* It is no copy: a write to the file shows. */
	ASSERT_EQ(1, files_like("*", path));
	ASSERT_EQ(0, chmod(path, 0600));
	fd = open(path, O_RDWR);
	ASSERT_EQ(0, fstat(fd, &st));
	EXPECT_EQ((uint64_t)st.st_size, info_of(list).bytes);
	data = address(RIG, list->tensors->id);
	ASSERT_EQ(4, pwrite(fd, "seen", 4, st.st_size - BYTES));
	EXPECT_EQ(0, memcmp(data, "seen", 4));
	EXPECT_EQ(-1, pread(fd, data, 1, 0));
	close(fd);

	gmm_list_release(list);
	EXPECT_STREQ("a", listing());
	EXPECT_FALSE(is_readable(data));
}

TEST_F(shared, its_maker_cannot_write_an_entry_either)
{
	int zero = open("/dev/zero", O_RDONLY);
	struct gmm_list *list;

	OK(gmm_shared_load(GMM, model(RIG, "a", 1), NULL, NULL, &list));
	EXPECT_EQ(ADDED, info_of(list).outcome);
	EXPECT_EQ(-1, read(zero, address(RIG, list->tensors->id), 1));
	EXPECT_STREQ("a*", listing());
	close(zero);

	rig_close(RIG);
	EXPECT_STREQ("a", listing());
	rig_open(RIG, NULL);
}

static bool same_tensor(struct rig *rig, struct gmm_tensor a, struct gmm_tensor b)
{
	static char left[BYTES * 2], right[BYTES * 2];
	int64_t span = !!gmm_tensor_count(&a);

	if (a.dtype != b.dtype || a.ndim != b.ndim ||
	    memcmp(a.shape, b.shape, a.ndim * sizeof(*a.shape)) != 0 ||
	    memcmp(a.strides, b.strides, a.ndim * sizeof(*a.strides)) != 0)
		return false;
	for (uint32_t i = 0; i < a.ndim && span; i++)
		span += (a.shape[i] - 1) * a.strides[i];
	a.ndim = b.ndim = 1;
	a.shape[0] = b.shape[0] = span;
	a.strides[0] = b.strides[0] = 1;
	if (span) {
		download(rig, &a, left);
		download(rig, &b, right);
	}
	return !memcmp(left, right, span * gmm_dtype_bits(a.dtype) / 8);
}

TEST_F(shared, gives_what_an_ordinary_load_does)
{
	static const struct gmm_load_opts casts[] = {
		{},
		{ .dtype = GMM_BF16, .flags = GMM_LOAD_SATURATE },
		{ .dtype = GMM_F64 },
		{ .dtype = GMM_F64, .flags = GMM_LOAD_SATURATE },
		{ .dtype = GMM_F8_E5M2, .flags = GMM_LOAD_SATURATE },
	};
	gmm_id id = patterned(RIG, BYTES, GMM_HOST, 1).id;
	struct gmm_tensor w = { id, 0, GMM_F32, 2, { 512, 511 }, { 511, 1 } };
	struct gmm_tensor view = { id, 40, GMM_F32, 2, { 3, 4 }, { 1, 511 } };
	struct gmm_tensor odd = { id, 1, GMM_U8, 1, { 3 }, { 1 } };
	struct gmm_tensor none = { id, 0, GMM_F16, 2, { 0, 2 }, { 2, 1 } };

	OK(gmm_save(GMM, scratch("a"),
		    LIST(NAMES("w", "x", "view", "odd", "none", ""), w, w, view, odd, none,
			 (struct gmm_tensor){ id, 8, GMM_I64 }),
		    GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_KEEP_VIEWS | GMM_SAVE_NO_SYNC)));

	/* Each cast is made for one place, and then hit from the other. */
	for (size_t turn = 0; turn < 2 * ARRAY_SIZE(casts); turn++) {
		struct gmm_load_opts opts = casts[turn / 2];
		struct gmm_list *want, *got;

		opts.size = sizeof(opts);
		opts.place = (turn + turn / 2) % 2;
		OK(gmm_load(GMM, scratch("a"), &opts, &want));
		OK(gmm_shared_load(GMM, scratch("a"), &opts, NULL, &got));
		EXPECT_EQ(turn % 2 ? HIT : ADDED, info_of(got).outcome);
		EXPECT_EQ(opts.place, query(RIG, got->tensors->id).place);
		ASSERT_EQ(6, got->count);
		for (size_t i = 0; i < got->count; i++) {
			EXPECT_STREQ(want->names[i], got->names[i]);
			EXPECT_TRUE(same_tensor(RIG, want->tensors[i], got->tensors[i]))
			TH_LOG("%s, turn %zu", got->names[i], turn);
		}
		EXPECT_EQ(gmm_list_find(got, "w")->offset, gmm_list_find(got, "x")->offset);
		EXPECT_EQ(opts.place == GMM_HOST ? -EROFS : 0, gmm_touch(GMM, got->tensors->id));
		gmm_list_release(got);
		gmm_list_release(want);
	}
	EXPECT_STREQ("a a a a a", listing());
}

TEST_F(shared, holds_a_checkpoint_without_tensors)
{
	struct gmm_list *list;

	write_safetensors("{}", 0);
	for (int place = GMM_HOST; place <= GMM_DEVICE; place++) {
		OK(gmm_shared_load(GMM, scratch("made.safetensors"),
				   GMM_OPTS(gmm_load_opts, .place = place), REQUIRED, &list));
		EXPECT_EQ(0, list->count);
		gmm_list_release(list);
	}
}

TEST_F(shared, a_changed_or_replaced_file_is_a_miss)
{
	struct gmm_list *old;

	OK(gmm_shared_load(GMM, model(RIG, "a", 1), NULL, NULL, &old));
	overwrite(scratch("a"), 2);
	EXPECT_STREQ("a*!", listing());
	EXPECT_EQ(ADDED, visit(RIG, "a", 2));
	model(RIG, "a", 3);
	EXPECT_EQ(ADDED, visit(RIG, "a", 3));
	EXPECT_EQ(HIT, visit(RIG, "a", 3));
	EXPECT_STREQ("a", listing());

	unlink(scratch("a"));
	FAILS(ENOENT, "No such file", visit(RIG, "a", 3));
	EXPECT_TRUE(holds_pattern(RIG, old->tensors, 1));
}

static void write_index(const char *shard)
{
	char text[64];

	write_file(scratch("model.safetensors.index.json"), text,
		   sprintf(text, "{\"weight_map\": {\"w\": \"%s\"}}", shard));
}

TEST_F(shared, so_is_a_changed_shard_or_index_or_link)
{
	model(RIG, "a", 1);
	model(RIG, "b", 2);
	write_index("a");
	EXPECT_EQ(ADDED, visit(RIG, "", 1));
	EXPECT_EQ(HIT, visit(RIG, "model.safetensors.index.json", 1));
	overwrite(scratch("a"), 3);
	EXPECT_EQ(ADDED, visit(RIG, "", 3));
	write_index("b");
	EXPECT_EQ(ADDED, visit(RIG, "", 2));

	ASSERT_EQ(0, symlink("a", scratch("model.safetensors")));
	EXPECT_EQ(ADDED, visit(RIG, "", 3));
	unlink(scratch("model.safetensors"));
	ASSERT_EQ(0, symlink("b", scratch("model.safetensors")));
	EXPECT_EQ(ADDED, visit(RIG, "", 2));
}

TEST_F(shared, so_is_a_write_in_the_same_tick_as_the_last)
{
	tick = 20000000;
	model(RIG, "a", 0);
	for (int i = 1; i <= 10; i++) {
		overwrite(scratch("a"), i);
		ASSERT_EQ(ADDED, visit(RIG, "a", i));
	}
}

TEST_F(shared, what_was_not_verified_is_only_for_those_who_do_not_verify)
{
	const struct gmm_load_opts *trusting = GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_NO_VERIFY);

	overwrite(model_as(RIG, "a", 1, 0), 2);
	FAILS(EBADMSG, "\"w\"", visit(RIG, "a", 2));
	EXPECT_EQ(0, files_like("*", NULL));
	EXPECT_EQ(ADDED, visit_with(RIG, "a", 2, trusting, NULL));
	EXPECT_EQ(HIT, visit_with(RIG, "a", 2, trusting, NULL));
	FAILS(EBADMSG, "\"w\"", visit(RIG, "a", 2));

	model(RIG, "plain", 1);
	EXPECT_EQ(ADDED, visit_with(RIG, "plain", 1, trusting, NULL));
	EXPECT_EQ(HIT, visit(RIG, "plain", 1));
}

TEST_F(shared, a_damaged_entry_is_made_anew)
{
	char path[PATH_MAX];

	model(RIG, "a", 1);
	for (int turn = 0; turn < 12; turn++) {
		int fd;

		ASSERT_EQ(ADDED, visit(RIG, "a", 1)) TH_LOG("turn %d", turn);
		ASSERT_EQ(1, files_like("*", path));
		chmod(path, 0600);
		fd = open(path, O_WRONLY);
		EXPECT_TRUE(turn < 2 ? !ftruncate(fd, turn * BYTES) :
				       pwrite(fd, "\x7f", 1, 9 * (turn - 2)) == 1);
		close(fd);
		EXPECT_STREQ("?!", listing());
	}
	EXPECT_EQ(ADDED, visit(RIG, "a", 1));
}

TEST_F(shared, the_budget_evicts_the_stale_then_the_idle_then_the_attached)
{
	const struct gmm_shared_opts *three = BUDGET(ROOM_FOR(3));
	struct gmm_list *held;

	for (const char *name = "abcde"; *name; name++)
		model(RIG, (char[]){ *name, 0 }, *name);
	OK(gmm_shared_load(GMM, scratch("a"), NULL, three, &held));
	EXPECT_EQ(ADDED, visit_with(RIG, "b", 'b', NULL, three));
	EXPECT_EQ(ADDED, visit_with(RIG, "c", 'c', NULL, three));
	EXPECT_EQ(HIT, visit_with(RIG, "b", 'b', NULL, three));
	EXPECT_EQ(ADDED, visit_with(RIG, "d", 'd', NULL, three));
	EXPECT_STREQ("b d a*", listing());

	overwrite(scratch("d"), 0);
	EXPECT_EQ(ADDED, visit_with(RIG, "e", 'e', NULL, three));
	EXPECT_STREQ("b e a*", listing());

	BYPASSES("the budget is 1000", visit_with(RIG, "c", 'c', NULL, BUDGET(1000)));
	EXPECT_STREQ("b e a*", listing());

	setenv("GMM_SHARED_BUDGET", "1.25MiB", 1);
	EXPECT_EQ(ADDED, visit(RIG, "c", 'c'));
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
		EXPECT_EQ(ADDED, visit(RIG, (char[]){ *name, 0 }, 1));
	}
	EXPECT_EQ(ADDED, visit_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .dtype = GMM_F16), NULL));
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

static int dawdle(void *arg, uint64_t done, uint64_t total)
{
	return usleep(30000);
}

TEST_F(shared, of_those_who_miss_at_once_one_makes_the_entry)
{
	int outcomes[WRONG_DATA + 1] = {};
	pid_t pids[4];

	model(RIG, "a", 1);
	for (size_t i = 0; i < ARRAY_SIZE(pids); i++)
		pids[i] = visitor("a", 1, dawdle);
	for (size_t i = 0; i < ARRAY_SIZE(pids); i++) {
		unsigned int outcome = outcome_of(pids[i]);

		ASSERT_LT(outcome, ARRAY_SIZE(outcomes));
		outcomes[outcome]++;
	}
	EXPECT_EQ(1, outcomes[ADDED]);
	EXPECT_EQ(3, outcomes[HIT]);
}

static int stop_when_sized(void *arg, uint64_t done, uint64_t total)
{
	return done ? 0 : raise(SIGSTOP);
}

/* Its draft has its full length, and no data. */
static pid_t stopped_maker(const char *name)
{
	pid_t pid = visitor(name, 1, stop_when_sized);
	int status;

	if (waitpid(pid, &status, WUNTRACED) != pid || !WIFSTOPPED(status))
		abort();
	return pid;
}

static int kill_maker(void *pid, uint64_t done, uint64_t total)
{
	if (*(pid_t *)pid && !kill(*(pid_t *)pid, SIGKILL))
		waitpid(*(pid_t *)pid, NULL, 0);
	*(pid_t *)pid = 0;
	return 0;
}

static int cancel(void *arg, uint64_t done, uint64_t total)
{
	return 1;
}

TEST_F(shared, a_draft_is_never_attached_and_counts_against_the_budget)
{
	char draft[PATH_MAX];
	pid_t maker;

	model(RIG, "a", 1);
	model(RIG, "b", 2);
	maker = stopped_maker("a");
	EXPECT_STREQ("", listing());
	EXPECT_EQ(BYPASSED, visit_with(RIG, "b", 2, NULL, BUDGET(ROOM_FOR(1))));
	EXPECT_NE(NULL, strstr(reason, "are being made"));
	FAILS(ECANCELED, "cancelled",
	      visit_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .progress = cancel), NULL));

	EXPECT_EQ(1, files_like("*", draft));
	EXPECT_EQ(0, utimensat(AT_FDCWD, draft, (struct timespec[]){ { 1 }, { 1 } }, 0));
	EXPECT_EQ(BYPASSED, visit(RIG, "a", 1));
	EXPECT_NE(NULL, strstr(reason, "stalled"));

	kill(maker, SIGCONT);
	EXPECT_EQ(ADDED, outcome_of(maker));
	EXPECT_EQ(HIT, visit(RIG, "a", 1));
}

TEST_F(shared, a_killed_maker_leaves_nothing_in_the_way)
{
	pid_t maker;

	model(RIG, "a", 1);
	maker = stopped_maker("a");
	kill_maker(&maker, 0, 0);
	EXPECT_EQ(1, files_like("*.draft", NULL));
	OK(gmm_shared_prune(NULL, NULL, NULL));
	EXPECT_EQ(0, files_like("*", NULL));

	/* Whoever is waiting for it takes over. */
	maker = stopped_maker("a");
	EXPECT_EQ(ADDED, visit_with(RIG, "a", 1,
				    GMM_OPTS(gmm_load_opts, .progress = kill_maker,
					     .progress_arg = &maker),
				    NULL));
	kill_maker(&maker, 0, 0);
	EXPECT_EQ(1, files_like("*", NULL));
}

static int cancel_soon(void *calls, uint64_t done, uint64_t total)
{
	return ++*(int *)calls > 3;
}

/* These are the locks that a process can hold when it is stopped. */
TEST_F(shared, a_lock_that_is_never_released_hangs_nobody)
{
	int calls = 0, folder, entry;
	char path[PATH_MAX];

	model(RIG, "a", 1);
	model(RIG, "b", 2);
	EXPECT_EQ(ADDED, visit(RIG, "a", 1));
	ASSERT_EQ(1, files_like("*", path));
	entry = open(path, O_RDONLY);
	folder = open(cache, O_RDONLY);
	ASSERT_EQ(0, flock(entry, LOCK_EX) || flock(folder, LOCK_EX));

	hurried = true;
	EXPECT_EQ(HIT, visit(RIG, "a", 1));
	BYPASSES("locked the folder has stalled", visit(RIG, "b", 2));
	FAILS(ECANCELED, "cancelled",
	      visit_with(RIG, "b", 2,
			 GMM_OPTS(gmm_load_opts, .progress = cancel_soon, .progress_arg = &calls),
			 NULL));
	EXPECT_STREQ("a*", listing());
	OK(gmm_shared_remove(NULL, NULL, NULL, NULL));
	EXPECT_EQ(0, files_like("*", NULL));
	close(entry);
	close(folder);
}

static int overwrite_once(void *done_already, uint64_t done, uint64_t total)
{
	if (!done && !(*(int *)done_already)++) {
		overwrite(scratch("a"), 2);
		utimensat(AT_FDCWD, scratch("a"), (struct timespec[]){ { 1 }, { 1 } }, 0);
	}
	return 0;
}

TEST_F(shared, a_file_that_is_written_meanwhile_gives_an_ordinary_load)
{
	model(RIG, "a", 1);
	BYPASSES("written to", visit_with(RIG, "a", 2,
					  GMM_OPTS(gmm_load_opts, .progress = overwrite_once,
						   .progress_arg = &(int){ 0 }),
					  NULL));
}

static int follow(void *arg, uint64_t done, uint64_t total)
{
	uint64_t *last = arg;
	bool fell = done < *last || total != BYTES;

	*last = done;
	return fell;
}

TEST_F(shared, progress_rises_to_the_end_and_can_cancel)
{
	model(RIG, "a", 1);
	FAILS(ECANCELED, "cancelled",
	      visit_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .progress = cancel), NULL));
	EXPECT_EQ(0, files_like("*", NULL));

	for (int turn = 0; turn < 4; turn++) {
		uint64_t last = 0;

		if (turn == 2)
			OK(gmm_shared_remove(NULL, NULL, NULL, NULL));
		EXPECT_EQ(turn % 2 ? HIT : ADDED,
			  visit_with(RIG, "a", 1,
				     GMM_OPTS(gmm_load_opts, .place = turn / 2, .progress = follow,
					      .progress_arg = &last),
				     NULL));
		EXPECT_EQ(BYTES, last);
	}
}

TEST_F(shared, a_release_waits_for_the_work_on_the_entry)
{
	struct gmm_tensor copy = words(RIG, BYTES, GMM_DEVICE);
	struct gmm_list *list;

	OK(gmm_shared_load(GMM, model(RIG, "a", 1), NULL, NULL, &list));
	gate_close(RIG, 50);
	OK(gmm_copy(STREAM, &copy, list->tensors));
	gmm_list_release(list);
	EXPECT_TRUE(holds_pattern(RIG, &copy, 1));
}

TEST_F(shared, only_a_private_folder_is_used)
{
	char path[PATH_MAX];
	struct stat st;

	umask(0);
	model(RIG, "a", 1);
	EXPECT_EQ(ADDED, visit(RIG, "a", 1));
	ASSERT_EQ(1, files_like("*", path));
	ASSERT_EQ(0, stat(path, &st));
	EXPECT_EQ(0400, st.st_mode & ALLPERMS);

	ASSERT_EQ(0, symlink(cache, scratch("link")));
	snprintf(path, sizeof(path), "%s", scratch("link/"));
	BYPASSES("a link",
		 visit_with(RIG, "a", 1, NULL, GMM_OPTS(gmm_shared_opts, .folder = path)));
	snprintf(path, sizeof(path), "%s", scratch("missing/cache"));
	BYPASSES("cannot make the folder",
		 visit_with(RIG, "a", 1, NULL, GMM_OPTS(gmm_shared_opts, .folder = path)));

	chmod(cache, 0750);
	BYPASSES("open to others, with mode 750", visit(RIG, "a", 1));
	FAILS(EACCES, "open to others", visit_with(RIG, "a", 1, NULL, REQUIRED));
	FAILS(EACCES, "open to others", gmm_shared_remove(NULL, NULL, NULL, NULL));
	chmod(cache, 0700);
	EXPECT_EQ(HIT, visit(RIG, "a", 1));
}

TEST_F(shared, nor_is_that_of_another_user)
{
	model(RIG, "a", 1);
	EXPECT_EQ(ADDED, visit(RIG, "a", 1));
	if (chown(cache, geteuid() + 1, -1))
		SKIP(return, "only root can give a folder away");
	BYPASSES("belongs to user", visit(RIG, "a", 1));
}

TEST_F(shared, a_reservation_that_is_refused_gives_an_ordinary_load)
{
	struct rlimit limit;

	model(RIG, "a", 1);
	fallocate_error = ENOSPC;
	BYPASSES("No space left", visit(RIG, "a", 1));
	FAILS(ENOSPC, "No space left", visit_with(RIG, "a", 1, NULL, REQUIRED));
	fallocate_error = EOPNOTSUPP;
	BYPASSES("not supported", visit(RIG, "a", 1));

	fallocate_error = EINTR;
	getrlimit(RLIMIT_FSIZE, &limit);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ BYTES, limit.rlim_max });
	BYPASSES("ulimit -f", visit(RIG, "a", 1));
	setrlimit(RLIMIT_FSIZE, &limit);
	EXPECT_EQ(ADDED, visit(RIG, "a", 1));
}

TEST_F(shared, bad_arguments_are_errors_and_no_bypass)
{
	struct gmm_list *list;

	model(RIG, "a", 1);
	EXPECT_EQ(ADDED, visit(RIG, "a", 1));
	FAILS(EINVAL, "NULL", gmm_shared_load(GMM, NULL, NULL, NULL, &list));
	FAILS(EINVAL, "NULL", gmm_shared_load(NULL, scratch("a"), NULL, NULL, &list));
	FAILS(EINVAL, "no place",
	      visit_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .place = 7), NULL));
	FAILS(EINVAL, "no parts",
	      visit_with(RIG, "a", 1,
			 GMM_OPTS(gmm_load_opts, .parts = &(struct gmm_part){ "w" }, .nr_parts = 1),
			 NULL));
	FAILS(EINVAL, "unknown flags",
	      visit_with(RIG, "a", 1, NULL, GMM_OPTS(gmm_shared_opts, .flags = 2)));
	setenv("GMM_SHARED_BUDGET", "lots", 1);
	FAILS(EINVAL, "GMM_SHARED_BUDGET: \"lots\" is no size", visit(RIG, "a", 1));
}

TEST(sizes)
{
	static const char *const bad[] = { "",	  "0",	 ".",  "G",   "-1",    "1e3",	   "0x10",
					   "1 G", "1iB", "1X", "1GG", "1.2.3", "99999999T" };
	static const struct {
		const char *text;
		uint64_t bytes;
	} good[] = { { "1", 1 },
		     { "12B", 12 },
		     { "100M", 100000000 },
		     { "4.1gb", 4100000000 },
		     { ".5KiB", 512 },
		     { "2Ti", 2ULL << 40 } };
	uint64_t bytes;

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		FAILS(EINVAL, "is no size", gmm_parse_size(bad[i], &bytes));
	for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
		OK(gmm_parse_size(good[i].text, &bytes));
		EXPECT_EQ(good[i].bytes, bytes);
	}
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
	EXPECT_EQ(ADDED, visit(RIG, "b", 2));
	OK(gmm_shared_load(GMM, model(RIG, "c", 3), NULL, REQUIRED, &c));
	EXPECT_STREQ("a* c*", listing());
	BYPASSES("--shm-size", visit(RIG, "b", 2));
	EXPECT_STREQ("a* c*", listing());
}

/* Another program takes the room between the check and the reservation. */
static int crowd_in(void *arg, uint64_t done, uint64_t total)
{
	static const char filler[2 * BYTES];

	if (!files_like("filler", NULL))
		write_file(scratch("cache/filler"), filler, sizeof(filler));
	return 0;
}

TEST_F(tiny, room_that_goes_at_the_last_moment_is_no_sigbus)
{
	const struct gmm_load_opts *crowded = GMM_OPTS(gmm_load_opts, .progress = crowd_in);

	if (!self->mounted)
		SKIP(return, "only root can mount a tmpfs");
	model(RIG, "a", 1);
	BYPASSES("No space left", visit_with(RIG, "a", 1, crowded, NULL));
	unlink(scratch("cache/filler"));
	fallocate_pretends = true;
	BYPASSES("no room", visit_with(RIG, "a", 1, crowded, NULL));
}

TEST_HARNESS_MAIN
