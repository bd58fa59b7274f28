// SPDX-License-Identifier: GPL-2.0
/* How a save replaces what was there: through kills, full disks and awkward mounts. */
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>

#include "fixture.h"
#include "saved.h"

/* The children open contexts too, which CUDA does not allow. */
SAVE_FIXTURE(commit, GMM_OPTS(gmm_opts, .device = "host", .threads = 2))

#define SINGLE "model.safetensors"
#define INDEX SINGLE ".index.json"
#define SHARD(mark, n) "model" mark "-0000" #n "-of-00003.safetensors"
#define SHARDS(mark) SHARD(mark, 1) " " SHARD(mark, 2) " " SHARD(mark, 3) " " INDEX " "
#define SHARDED SAVE_OPTS(.shard_size = MODEL_SHARD)

enum form {
	NOTHING,
	A_FILE,
	ONE_IN_FOLDER,
	IN_SHARDS,
};

struct trial {
	enum form from, to;
	unsigned int lacks;
	bool writer;
};

static const char *path_of(const struct trial *t)
{
	return scratch(t->to == A_FILE ? "m/file" : "m");
}

static int save_as(struct rig *rig, const struct trial *t, enum form form,
		   const struct model *model)
{
	const struct gmm_save_opts *opts = form == IN_SHARDS ? SHARDED : NULL;

	return t->writer ? model_write(rig, path_of(t), model, opts) :
			   gmm_save(rig->gmm, path_of(t), &model->list, opts);
}

static void set_scene(struct rig *rig, const struct trial *t, const struct model *old)
{
	disk_reset();
	remove_tree(scratch("m"));
	if (t->from || t->to != IN_SHARDS) {
		must(mkdir(scratch("m"), 0777));
		write_file(scratch("m/config.json"), "{}", 2);
	}
	if (t->from)
		must(save_as(rig, t, t->from, old));
	disk_reset();
	disk.lacks = t->lacks;
}

/* Returns whether a child, which starts no thread, has lived to see its save succeed. */
static bool survives(struct rig *rig, const struct trial *t, const struct model *new,
		     unsigned int step)
{
	struct model model = *new;
	void *addrs[MODEL_TENSORS];
	struct rig own = {};
	int status;

	for (size_t i = 0; i < MODEL_TENSORS; i++)
		addrs[i] = address(rig, model.tensors[i].id);
	if (!fork()) {
		must(gmm_open(GMM_OPTS(gmm_opts, .device = "host", .threads = 1), &own.gmm));
		for (size_t i = 0; i < MODEL_TENSORS; i++)
			model.tensors[i] =
				adopted(&own, addrs[i], model.tensors[i].shape[0] * 4, 0);
		model.list.tensors = model.tensors;
		disk.accident = DISK_KILL;
		disk.accident_at = step;
		must(save_as(&own, t, t->to, &model));
		_exit(0);
	}
	wait(&status);
	must(status && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
	return !status;
}

/* Without an old checkpoint there is an error, never a part of the new one. */
static bool is_old(const struct trial *t, int version)
{
	return t->from ? version == 1 : version < 0;
}

static bool is_tidy(const struct trial *t)
{
	const char *names = listing(scratch("m"));
	size_t count = 0;

	for (const char *at = names; (at = strstr(at, "-of-")); at++)
		count++;
	return !strstr(names, ".gmm-") && count == (t->to == IN_SHARDS ? MODEL_TENSORS : 0);
}

static void kill_at_each_step(struct __test_metadata *_metadata, struct rig *rig,
			      const struct trial *t, const struct model models[2])
{
	unsigned int step = 0;
	bool done, committed = false;

	do {
		int version;

		set_scene(rig, t, &models[0]);
		done = survives(rig, t, &models[1], ++step);
		version = version_at(rig, path_of(t));
		committed |= version == 2 || done;
		ASSERT_TRUE(committed ? version == 2 : is_old(t, version))
		TH_LOG("step %u gives %d: %s", step, version, listing(scratch("m")));

		/* What the kill has left is in nobody's way, and goes. */
		if (!(t->lacks & NO_RENAME)) {
			OK(save_as(rig, t, t->to, &models[0]));
			ASSERT_EQ(1, version_at(rig, path_of(t)));
			ASSERT_TRUE(is_tidy(t)) TH_LOG("step %u: %s", step, listing(scratch("m")));
		}
	} while (!done);
	EXPECT_LT(6, step);
}

static const char *_Atomic last_call;

static void note_call(const char *call, size_t size)
{
	if (disk.steps + 1 == disk.accident_at)
		last_call = call;
}

static void fail_at_each_step(struct __test_metadata *_metadata, struct rig *rig,
			      const struct trial *t, const struct model models[2],
			      enum accident how)
{
	unsigned int step = 0, failures = 0;
	char before[1024];

	do {
		int ret, version;

		set_scene(rig, t, &models[0]);
		snprintf(before, sizeof(before), "%s", listing(scratch("m")));
		disk.accident = how;
		disk.accident_at = ++step;
		disk.hook = note_call;
		last_call = "";
		ret = save_as(rig, t, t->to, &models[1]);
		failures += !!ret;
		if (ret && how == DISK_FULL) {
			ASSERT_EQ(-ENOSPC, ret) TH_LOG("step %u: %s", step, gmm_last_error());
			EXPECT_MESSAGE("No space left");
		}
		/* Once the old index has gone, the commit is durable and the rest is tidying. */
		if (!strcmp(last_call, "fsync") &&
		    (t->to != ONE_IN_FOLDER || !access(scratch("m/" INDEX), F_OK)))
			ASSERT_NE(0, ret) TH_LOG("step %u", step);
		/* Past these points the new files stay. */
		if (ret && how == DISK_FULL && !strstr(gmm_last_error(), "are in place") &&
		    !strstr(gmm_last_error(), "hides the new"))
			ASSERT_STREQ(before, listing(scratch("m"))) TH_LOG("step %u", step);

		version = version_at(rig, path_of(t));
		ASSERT_TRUE(version == 2 || (ret && is_old(t, version)))
		TH_LOG("step %u gives %d and %d: %s", step, ret, version, listing(scratch("m")));
	} while (disk.steps >= step);
	EXPECT_LT(3, failures);
	EXPECT_TRUE(t->lacks & NO_RENAME || disk_is_durable()) TH_LOG("%s", disk.hazard ?: "dirty");
}

static void try_all(struct __test_metadata *_metadata, struct rig *rig, enum form from,
		    enum form to)
{
	const struct trial trials[] = {
		{ from, to },
		{ from, to, NO_TMPFILE | NO_FALLOCATE, true },
		{ from, to, from ? NO_SEEKING : OBJECT_STORE, to == ONE_IN_FOLDER },
	};
	struct model models[2];

	model_init(rig, &models[0], 1);
	model_init(rig, &models[1], 2);
	for (const struct trial *t = trials; t < trials + ARRAY_SIZE(trials); t++) {
		kill_at_each_step(_metadata, rig, t, models);
		fail_at_each_step(_metadata, rig, t, models, DISK_FULL);
	}
	fail_at_each_step(_metadata, rig, trials, models, DISK_LOST_REPLY);
}

#define OLD_OR_NEW(name, from, to)                     \
	TEST_F_TIMEOUT(commit, old_or_new_##name, 300) \
	{                                              \
		try_all(_metadata, RIG, from, to);     \
	}

OLD_OR_NEW(from_nothing_to_a_file, NOTHING, A_FILE)
OLD_OR_NEW(from_nothing_to_shards, NOTHING, IN_SHARDS)
OLD_OR_NEW(from_file_to_file, A_FILE, A_FILE)
OLD_OR_NEW(from_one_file_to_shards, ONE_IN_FOLDER, IN_SHARDS)
OLD_OR_NEW(from_shards_to_shards, IN_SHARDS, IN_SHARDS)
OLD_OR_NEW(from_shards_to_one_file, IN_SHARDS, ONE_IN_FOLDER)

static void die_at_the_first_sync(const char *call, size_t size)
{
	if (!strcmp(call, "fsync"))
		raise(SIGKILL);
}

TEST_F(commit, a_kill_while_writing_leaves_no_litter)
{
	const struct trial t = { IN_SHARDS, IN_SHARDS };
	struct model model;
	int fd = open(scratch(""), O_TMPFILE | O_WRONLY, 0600);

	if (fd < 0)
		SKIP(return, "the scratch folder's file system has no O_TMPFILE");
	close(fd);
	model_init(RIG, &model, 1);
	set_scene(RIG, &t, &model);
	disk.hook = die_at_the_first_sync;
	EXPECT_FALSE(survives(RIG, &t, &model, 0));
	EXPECT_STREQ("config.json " SHARDS(""), listing(scratch("m")));
}

static void write_text(const char *name, const char *text)
{
	write_file(scratch(name), text, strlen(text));
}

TEST_F(commit, only_the_old_checkpoint_is_removed)
{
	struct model model;

	model_init(RIG, &model, 1);
	write_text("adapter.safetensors", "other");
	write_text("config.json", "{}");
#define OTHERS "adapter.safetensors config.json "
	OK(gmm_save(GMM, scratch(""), &model.list, NULL));
	EXPECT_STREQ(OTHERS SINGLE " ", listing(scratch("")));
	OK(gmm_save(GMM, scratch(""), &model.list, SHARDED));
	EXPECT_STREQ(OTHERS SHARDS(""), listing(scratch("")));
	OK(gmm_save(GMM, scratch(""), &model.list, SHARDED));
	EXPECT_STREQ(OTHERS SHARDS("-g1"), listing(scratch("")));
	OK(gmm_save(GMM, scratch(""), &model.list, SHARDED));
	EXPECT_STREQ(OTHERS SHARDS(""), listing(scratch("")));
	OK(gmm_save(GMM, scratch(""), &model.list, NULL));
	EXPECT_STREQ(OTHERS SINGLE " ", listing(scratch("")));

	/* A file that merely has a shard's name is somebody else's. */
	write_text(SHARD("", 2), "stray");
	OK(gmm_save(GMM, scratch(""), &model.list, SHARDED));
	EXPECT_STREQ(OTHERS SHARD("", 2) " " SHARDS("-g1"), listing(scratch("")));
}

TEST_F(commit, an_odd_index_costs_no_other_file)
{
	struct model model;

	model_init(RIG, &model, 1);
	ASSERT_EQ(0, mkdir(scratch("m"), 0777));
	write_text("above.safetensors", "other");
	write_text("m/config.json", "{}");
	write_text("m/old.safetensors", "old");
	write_text("m/" INDEX, "\xef\xbb\xbf{\"weight_map\": {\"a\": \"../above.safetensors\",\r\n"
			       "\"b\": \"config.json\", \"c\": \"" SINGLE "\", \"d\": 1,\r\n"
			       "\"e\": \"old.safetensors\"}}");
	FAILS(EEXIST, "one of several shards", gmm_save(GMM, scratch("m"), &model.list, NULL));
	EXPECT_STREQ("config.json " INDEX " old.safetensors ", listing(scratch("m")));

	write_text("m/" INDEX, "\xef\xbb\xbf{\"weight_map\": {\"a\": \"../above.safetensors\",\r\n"
			       "\"b\": \"config.json\", \"d\": 1, \"e\": \"old.safetensors\"}}");
	OK(gmm_save(GMM, scratch("m"), &model.list, NULL));
	EXPECT_STREQ("above.safetensors m ", listing(scratch("")));
	EXPECT_STREQ("config.json " SINGLE " ", listing(scratch("m")));

	/* New shards must not make an index whole that lacks its own. */
	write_text("m/" INDEX, "{\"weight_map\": {\"a\": \"" SHARD("", 1) "\"}}");
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	EXPECT_STREQ("config.json " SHARDS("-g1"), listing(scratch("m")));

	write_text("m/" INDEX, "{\"weight_m");
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	EXPECT_EQ(1, version_at(RIG, scratch("m")));
}

static mode_t mode_of(const char *name)
{
	struct stat st;

	must(lstat(scratch(name), &st));
	return st.st_mode & 0777;
}

TEST_F(commit, the_umask_and_an_existing_mode_are_respected)
{
	struct model model;

	model_init(RIG, &model, 1);
	umask(022);
	for (disk.lacks = 0; disk.lacks <= NO_TMPFILE; disk.lacks++) {
		OK(gmm_save(GMM, scratch("a"), &model.list, NULL));
		EXPECT_EQ(0644, mode_of("a"));
		ASSERT_EQ(0, chmod(scratch("a"), 0660));
		OK(gmm_save(GMM, scratch("a"), &model.list, NULL));
		EXPECT_EQ(0660, mode_of("a"));
		remove_tree(scratch("a"));
	}

	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	EXPECT_EQ(0755, mode_of("m"));
	EXPECT_EQ(0644, mode_of("m/" INDEX));
	ASSERT_EQ(0, chmod(scratch("m/" SHARD("", 1)), 0640));
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	EXPECT_EQ(0640, mode_of("m/" SHARD("-g1", 3)));
	EXPECT_EQ(0644, mode_of("m/" INDEX));
	OK(gmm_save(GMM, scratch("m"), &model.list, NULL));
	EXPECT_EQ(0640, mode_of("m/" SINGLE));
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	EXPECT_EQ(0640, mode_of("m/" INDEX));
}

TEST_F(commit, owners_are_kept_or_the_group_gains_nothing)
{
	struct stat st;
	int ret;

	OK(gmm_save(GMM, scratch("a"), &(struct gmm_list){}, NULL));
	if (chown(scratch("a"), 1234, 5678))
		SKIP(return, "needs the right to give files away");
	ASSERT_EQ(0, chmod(scratch("a"), 0664) || chmod(scratch(""), 0777));
	OK(gmm_save(GMM, scratch("a"), &(struct gmm_list){}, NULL));
	ASSERT_EQ(0, stat(scratch("a"), &st));
	EXPECT_TRUE(st.st_uid == 1234 && st.st_gid == 5678);
	EXPECT_EQ(0664, mode_of("a"));

	/* The folders above may be closed to that user. */
	ASSERT_EQ(0, chdir(scratch("")) || seteuid(4321));
	ret = gmm_save(GMM, "a", &(struct gmm_list){}, NULL);
	ASSERT_EQ(0, seteuid(0));
	OK(ret);
	EXPECT_EQ(0644, mode_of("a"));
}

TEST_F(commit, a_link_is_replaced_and_not_followed)
{
	struct model old, new;

	model_init(RIG, &old, 1);
	model_init(RIG, &new, 2);
	OK(gmm_save(GMM, scratch("blob"), &old.list, NULL));
	ASSERT_EQ(0, symlink("blob", scratch("a")));
	OK(gmm_save(GMM, scratch("a"), &new.list, NULL));
	EXPECT_EQ(2, version_at(RIG, scratch("a")));
	EXPECT_EQ(1, version_at(RIG, scratch("blob")));
}

TEST_F(commit, every_mount_gets_the_same_files)
{
	static const unsigned int mounts[] = { NO_FALLOCATE, NO_SEEKING, NO_RENAME, OBJECT_STORE };
	uint32_t caveats;
	struct model model;

	model_init(RIG, &model, 1);
	for (size_t i = 0; i < 2 * ARRAY_SIZE(mounts); i++) {
		const struct gmm_save_opts *opts =
			SAVE_OPTS(.shard_size = i % 2, .caveats = &caveats);

		disk.lacks = 0;
		OK(gmm_save(GMM, scratch("usual"), &model.list, opts));
		disk.lacks = mounts[i / 2];
		OK(gmm_save(GMM, scratch("odd"), &model.list, opts));
		EXPECT_EQ(disk.lacks & NO_RENAME ? GMM_SAVED_NOT_ATOMIC : 0, caveats);
		if (caveats)
			FAILS(EEXIST, "cannot rename",
			      gmm_save(GMM, scratch("odd"), &model.list, opts));
		EXPECT_TRUE(same_contents(scratch("usual"), scratch("odd"))) TH_LOG("case %zu", i);
		remove_tree(scratch("usual"));
		remove_tree(scratch("odd"));
	}
}

static char *scribbled;

static void scribble(const char *call, size_t size)
{
	if (size > 1)
		scribbled[0]++;
}

TEST_F(commit, checksums_fit_the_file_or_the_save_fails)
{
	struct model model;

	model_init(RIG, &model, 1);
	scribbled = address(RIG, model.tensors[2].id);
	disk.hook = scribble;
	disk.lacks = NO_SEEKING;
	FAILS(EIO, "was written to", gmm_save(GMM, scratch("a"), &model.list, NULL));
	EXPECT_EQ(0, scratch_files());

	disk.lacks = 0;
	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("c"), model.tensors[2]), NULL));
	EXPECT_EQ(0, version_at(RIG, scratch("a")));
}

TEST_F(commit, syncing_can_be_declined)
{
	struct model model;

	model_init(RIG, &model, 1);
	OK(gmm_save(GMM, scratch("m"), &model.list,
		    SAVE_OPTS(.flags = GMM_SAVE_NO_SYNC, .shard_size = MODEL_SHARD)));
	EXPECT_EQ(0, (unsigned int)disk.syncs);
	EXPECT_EQ(1, version_at(RIG, scratch("m")));
}

TEST_F(commit, there_may_be_more_shards_than_descriptors)
{
	enum {
		COUNT = 200
	};
	static struct gmm_tensor tensors[COUNT];
	static char text[COUNT][8];
	const char *names[COUNT];
	struct rlimit limit;

	for (int i = 0; i < COUNT; i++) {
		snprintf(text[i], sizeof(text[i]), "%d", i);
		names[i] = text[i];
		tensors[i] = patterned(RIG, 4, GMM_HOST, i);
	}
	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = COUNT / 2;
	ASSERT_EQ(0, setrlimit(RLIMIT_NOFILE, &limit));
	OK(gmm_save(GMM, scratch(""), &(struct gmm_list){ COUNT, tensors, names }, SHARDED));
	EXPECT_EQ(COUNT + 1, scratch_files());
}

static int rival;
static unsigned int unlocked_steps;

/* Tries to come between the steps of a commit, as another save would. */
static void intrude(const char *call, size_t size)
{
	if (strstr(listing(scratch("m")), "-g1") && !flock(rival, LOCK_EX | LOCK_NB))
		unlocked_steps += !flock(rival, LOCK_UN);
}

TEST_F(commit, commits_to_a_folder_take_turns)
{
	struct model model;

	model_init(RIG, &model, 1);
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	rival = open(scratch("m"), O_RDONLY);
	disk.hook = intrude;
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	EXPECT_EQ(0, unlocked_steps);

	/* A lock that is never released, as that of flock(1), only delays it. */
	disk = (struct disk){ .hurried = true };
	ASSERT_EQ(0, flock(rival, LOCK_EX | LOCK_NB));
	OK(gmm_save(GMM, scratch("m"), &model.list, NULL));
	EXPECT_LT(1000, (unsigned int)disk.naps);
}

static int cancel_while_waiting(void *arg, uint64_t done, uint64_t total)
{
	return disk.naps > 3;
}

TEST_F(commit, the_wait_for_the_lock_can_be_cancelled)
{
	struct model model;

	model_init(RIG, &model, 1);
	OK(gmm_save(GMM, scratch("m"), &model.list, SHARDED));
	ASSERT_EQ(0, flock(open(scratch("m"), O_RDONLY), LOCK_EX));
	disk.hurried = true;
	FAILS(ECANCELED, "cancelled",
	      gmm_save(GMM, scratch("m"), &model.list,
		       SAVE_OPTS(.progress = cancel_while_waiting)));
	EXPECT_STREQ(SHARDS(""), listing(scratch("m")));
}

static void die_at_the_second_shard(const char *call, size_t size)
{
	if (!access(scratch("m/" SHARD("-g1", 2)), F_OK))
		raise(SIGKILL);
}

TEST_F(commit, a_file_in_the_place_of_a_killed_saves_shard_stays)
{
	const struct trial t = { IN_SHARDS, IN_SHARDS };
	struct gmm_writer *writer;
	struct model model;

	model_init(RIG, &model, 1);
	set_scene(RIG, &t, &model);
	disk.hook = die_at_the_second_shard;
	EXPECT_FALSE(survives(RIG, &t, &model, 0));
	disk_reset();
	write_text("m/" SHARD("-g1", 2), "somebody else's");

	/* The room is back before the next save writes. */
	OK(gmm_writer_create(GMM, scratch("m"), model.entries, MODEL_TENSORS, NULL, &writer));
	gmm_writer_abort(writer);
	EXPECT_STREQ("config.json " SHARD("", 1) " " SHARD("", 2) " " SHARD("", 3) " " SHARD(
			     "-g1", 2) " " INDEX " ",
		     listing(scratch("m")));
}

static void set_age(const char *name, time_t seconds)
{
	const struct timespec then = { time(NULL) - seconds };

	must(utimensat(AT_FDCWD, scratch(name), (struct timespec[]){ then, then }, 0));
}

/* A token of 0 says nothing about its owner, just as that of another machine. */
#define REMOTE(suffix) ".gmm-12345678-000000000000-0123456789abcdef" suffix

TEST_F(commit, the_files_of_an_unknown_owner_stay_for_a_day)
{
	static const char *const names[] = { ".gmm-0123456789abcdef.tmp", REMOTE(".commit"),
					     REMOTE(".tmp"), ".gmm-notes.tmp" };
	struct model model;
	int holder;

	model_init(RIG, &model, 1);
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		write_text(names[i], "");
	disk.hurried = true;
	set_age(REMOTE(".commit"), -1000);
	FAILS(EEXIST, "another save", gmm_save(GMM, scratch(""), &model.list, NULL));

	set_age(REMOTE(".commit"), 60);
	holder = open(scratch(REMOTE(".commit")), O_WRONLY);
	ASSERT_EQ(0, flock(holder, LOCK_EX));
	FAILS(EEXIST, "another save", gmm_save(GMM, scratch(""), &model.list, NULL));
	close(holder);
	OK(gmm_save(GMM, scratch(""), &model.list, NULL));
	EXPECT_EQ(ARRAY_SIZE(names) + 1, scratch_files());

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		set_age(names[i], 25 * 60 * 60);
	OK(gmm_save(GMM, scratch(""), &model.list, NULL));
	EXPECT_STREQ(".gmm-notes.tmp " SINGLE " ", listing(scratch("")));
}

TEST_HARNESS_MAIN
