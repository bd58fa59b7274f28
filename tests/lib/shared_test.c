// SPDX-License-Identifier: GPL-2.0
/* Attaching to the shared cache: what is a hit, and what it returns. */
#include "shared_fixture.h"

/* stat() and fstat() replace libc's, so that files' times advance in steps of this many ns. */
static long tick;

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

TEST_F(shared, an_entry_outlives_its_builder_and_is_attached_read_only)
{
	char path[PATH_MAX], *data;
	struct gmm_list *list;
	struct stat st;
	int fd;

	EXPECT_STREQ("", listing());
	model(RIG, "a", 1);
	ASSERT_EQ(ADDED, outcome_of(fork_loader("a", 1, NULL)));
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

TEST_F(shared, its_builder_cannot_write_an_entry_either)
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

TEST_F(shared, returns_what_an_ordinary_load_does)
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
	EXPECT_EQ(ADDED, load(RIG, "a", 2));
	model(RIG, "a", 3);
	EXPECT_EQ(ADDED, load(RIG, "a", 3));
	EXPECT_EQ(HIT, load(RIG, "a", 3));
	EXPECT_STREQ("a", listing());

	unlink(scratch("a"));
	FAILS(ENOENT, "No such file", load(RIG, "a", 3));
	EXPECT_TRUE(holds_pattern(RIG, old->tensors, 1));
}

static void write_index(const char *shard)
{
	char text[64];

	write_file(scratch("model.safetensors.index.json"), text,
		   sprintf(text, "{\"weight_map\": {\"w\": \"%s\"}}", shard));
}

TEST_F(shared, a_changed_shard_or_index_or_link_is_a_miss)
{
	model(RIG, "a", 1);
	model(RIG, "b", 2);
	write_index("a");
	EXPECT_EQ(ADDED, load(RIG, "", 1));
	EXPECT_EQ(HIT, load(RIG, "model.safetensors.index.json", 1));
	overwrite(scratch("a"), 3);
	EXPECT_EQ(ADDED, load(RIG, "", 3));
	write_index("b");
	EXPECT_EQ(ADDED, load(RIG, "", 2));

	ASSERT_EQ(0, symlink("a", scratch("model.safetensors")));
	EXPECT_EQ(ADDED, load(RIG, "", 3));
	unlink(scratch("model.safetensors"));
	ASSERT_EQ(0, symlink("b", scratch("model.safetensors")));
	EXPECT_EQ(ADDED, load(RIG, "", 2));
}

TEST_F(shared, a_write_in_the_same_tick_as_the_last_is_a_miss)
{
	tick = 20000000;
	model(RIG, "a", 0);
	for (int i = 1; i <= 10; i++) {
		overwrite(scratch("a"), i);
		ASSERT_EQ(ADDED, load(RIG, "a", i));
	}
}

TEST_F(shared, what_was_not_verified_is_only_for_those_who_do_not_verify)
{
	const struct gmm_load_opts *trusting = GMM_OPTS(gmm_load_opts, .flags = GMM_LOAD_NO_VERIFY);

	overwrite(model_as(RIG, "a", 1, 0), 2);
	FAILS(EBADMSG, "\"w\"", load(RIG, "a", 2));
	EXPECT_EQ(0, files_like("*", NULL));
	EXPECT_EQ(ADDED, load_with(RIG, "a", 2, trusting, NULL));
	EXPECT_EQ(HIT, load_with(RIG, "a", 2, trusting, NULL));
	FAILS(EBADMSG, "\"w\"", load(RIG, "a", 2));

	model(RIG, "plain", 1);
	EXPECT_EQ(ADDED, load_with(RIG, "plain", 1, trusting, NULL));
	EXPECT_EQ(HIT, load(RIG, "plain", 1));
}

TEST_F(shared, a_damaged_entry_is_rebuilt)
{
	char path[PATH_MAX];

	model(RIG, "a", 1);
	for (int turn = 0; turn < 12; turn++) {
		int fd;

		ASSERT_EQ(ADDED, load(RIG, "a", 1)) TH_LOG("turn %d", turn);
		ASSERT_EQ(1, files_like("*", path));
		chmod(path, 0600);
		fd = open(path, O_WRONLY);
		EXPECT_TRUE(turn < 2 ? !ftruncate(fd, turn * BYTES) :
				       pwrite(fd, "\x7f", 1, 9 * (turn - 2)) == 1);
		close(fd);
		EXPECT_STREQ("?!", listing());
	}
	EXPECT_EQ(ADDED, load(RIG, "a", 1));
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

TEST_F(shared, only_a_private_directory_is_used)
{
	char path[PATH_MAX];
	struct stat st;

	umask(0);
	model(RIG, "a", 1);
	EXPECT_EQ(ADDED, load(RIG, "a", 1));
	ASSERT_EQ(1, files_like("*", path));
	ASSERT_EQ(0, stat(path, &st));
	EXPECT_EQ(0400, st.st_mode & ALLPERMS);

	ASSERT_EQ(0, symlink(cache, scratch("link")));
	snprintf(path, sizeof(path), "%s", scratch("link/"));
	BYPASSES("a link", load_with(RIG, "a", 1, NULL, GMM_OPTS(gmm_shared_opts, .folder = path)));
	snprintf(path, sizeof(path), "%s", scratch("missing/cache"));
	BYPASSES("cannot make the directory",
		 load_with(RIG, "a", 1, NULL, GMM_OPTS(gmm_shared_opts, .folder = path)));

	chmod(cache, 0750);
	BYPASSES("open to others, with mode 750", load(RIG, "a", 1));
	FAILS(EACCES, "open to others", load_with(RIG, "a", 1, NULL, REQUIRED));
	FAILS(EACCES, "open to others", gmm_shared_remove(NULL, NULL, NULL, NULL));
	chmod(cache, 0700);
	EXPECT_EQ(HIT, load(RIG, "a", 1));
}

TEST_F(shared, the_directory_of_another_user_is_not_used)
{
	model(RIG, "a", 1);
	EXPECT_EQ(ADDED, load(RIG, "a", 1));
	if (chown(cache, geteuid() + 1, -1))
		SKIP(return, "only root can change the owner of a directory");
	BYPASSES("belongs to user", load(RIG, "a", 1));
}

TEST_F(shared, bad_arguments_are_errors_and_no_bypass)
{
	struct gmm_list *list;

	model(RIG, "a", 1);
	EXPECT_EQ(ADDED, load(RIG, "a", 1));
	FAILS(EINVAL, "NULL", gmm_shared_load(GMM, NULL, NULL, NULL, &list));
	FAILS(EINVAL, "NULL", gmm_shared_load(NULL, scratch("a"), NULL, NULL, &list));
	FAILS(EINVAL, "invalid place",
	      load_with(RIG, "a", 1, GMM_OPTS(gmm_load_opts, .place = 7), NULL));
	FAILS(EINVAL, "no parts",
	      load_with(RIG, "a", 1,
			GMM_OPTS(gmm_load_opts, .parts = &(struct gmm_part){ "w" }, .nr_parts = 1),
			NULL));
	FAILS(EINVAL, "unknown flags",
	      load_with(RIG, "a", 1, NULL, GMM_OPTS(gmm_shared_opts, .flags = 4)));
	setenv("GMM_SHARED_BUDGET", "lots", 1);
	FAILS(EINVAL, "GMM_SHARED_BUDGET: \"lots\" is not a size", load(RIG, "a", 1));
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
		FAILS(EINVAL, "is not a size", gmm_parse_size(bad[i], &bytes));
	for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
		OK(gmm_parse_size(good[i].text, &bytes));
		EXPECT_EQ(good[i].bytes, bytes);
	}
}

TEST_HARNESS_MAIN
