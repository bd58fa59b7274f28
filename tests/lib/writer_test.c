// SPDX-License-Identifier: GPL-2.0
/* Saving tensor by tensor. */
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "fixture.h"
#include "saved.h"

SAVE_FIXTURE(writer, GMM_OPTS(gmm_opts, .threads = 3))

#define SHAPE(...) ((int64_t[]){ __VA_ARGS__ })
#define ENTRIES(...)                                                 \
	(struct gmm_writer_entry[]){ __VA_ARGS__ },                  \
		sizeof((struct gmm_writer_entry[]){ __VA_ARGS__ }) / \
			sizeof(struct gmm_writer_entry)

#define ROWS 700
#define COLUMNS 523
#define BYTES ((size_t)ROWS * COLUMNS * 4)

/* Gives one entry bytes and another a transposed tensor, in pieces of about @piece bytes. */
static int write_in_pieces(struct rig *rig, const char *path, const struct gmm_save_opts *opts,
			   const char *bytes, struct gmm_tensor turned, size_t piece)
{
	const int64_t rows = piece / 4 / COLUMNS + 1;
	struct gmm_writer *writer;

	must(gmm_writer_create(rig->gmm, path,
			       ENTRIES({ "bytes", GMM_U32, 1, SHAPE(BYTES / 4) },
				       { "turned", GMM_U32, 2, SHAPE(ROWS, COLUMNS) },
				       { "empty", GMM_U32, 1, SHAPE(0) },
				       { "tie", GMM_U32, 1, SHAPE(BYTES / 4), "bytes" }),
			       opts, &writer));
	for (int64_t row = 0; row < ROWS; row += rows) {
		turned.offset = row * 4;
		turned.shape[0] = row + rows < ROWS ? rows : ROWS - row;
		must(gmm_writer_write_tensor(writer, 1, &turned));
	}
	for (size_t at = 0; at < BYTES; at += piece)
		must(gmm_writer_write(writer, 0, bytes + at,
				      at + piece < BYTES ? piece : BYTES - at));
	return gmm_writer_commit(writer);
}

TEST_F(writer, pieces_of_any_size_give_the_files_of_a_save)
{
	static const size_t pieces[] = { 50001, 256 * KIB, 600 * KIB + 1, BYTES };
	struct gmm_tensor flat = patterned(RIG, BYTES, GMM_HOST, 1);
	struct gmm_tensor turned = { patterned(RIG, BYTES, GMM_DEVICE, 2).id,
				     0,
				     GMM_U32,
				     2,
				     { ROWS, COLUMNS },
				     { 1, ROWS } };
	const struct gmm_list *list = LIST(NAMES("bytes", "turned", "empty", "tie"), flat, turned,
					   words(RIG, 0, GMM_HOST), flat);

	for (size_t i = 0; i < 2 * ARRAY_SIZE(pieces); i++) {
		const struct gmm_save_opts *opts = SAVE_OPTS(.shard_size = i % 2);

		disk.lacks = 0;
		OK(gmm_save(GMM, scratch("saved"), list, opts));
		disk.lacks = i / 2 == 2 ? OBJECT_STORE : 0;
		OK(write_in_pieces(RIG, scratch("written"), opts, address(RIG, flat.id), turned,
				   pieces[i / 2]));
		EXPECT_TRUE(same_contents(scratch("saved"), scratch("written")))
		TH_LOG("case %zu", i);
		remove_tree(scratch("saved"));
		remove_tree(scratch("written"));
	}
}

/* Whether any process holds a lock on a byte of the folder, as a running save does. */
static bool has_running_save(const char *folder)
{
	struct flock lock = { .l_type = F_WRLCK };
	int fd = open(folder, O_RDONLY | O_CLOEXEC);
	bool locked = !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;

	close(fd);
	return locked;
}

/* Dies with an open writer, and leaves a child that lives until @pipe is closed. */
static void die_with_a_child(const char *folder, const int pipe[2])
{
	struct gmm_writer *writer;
	struct gmm *gmm;
	char byte;

	close(pipe[1]);
	if (gmm_open(GMM_OPTS(gmm_opts, .device = "host"), &gmm) ||
	    gmm_writer_create(gmm, folder, ENTRIES({ "a", GMM_U8, 1, SHAPE(1) }), NULL, &writer) ||
	    !has_running_save(folder))
		_exit(1);
	if (fork())
		_exit(0);
	_exit(read(pipe[0], &byte, 1) != 0);
}

TEST(a_child_does_not_keep_a_dead_writer_running)
{
	const char *folder = scratch("model");
	int ends[2], status;
	pid_t pid;

	ASSERT_EQ(0, mkdir(folder, 0700));
	ASSERT_EQ(0, pipe(ends));
	pid = fork();
	if (!pid)
		die_with_a_child(folder, ends);
	ASSERT_EQ(pid, waitpid(pid, &status, 0));
	EXPECT_EQ(0, status);
	for (int tries = 0; tries < 1000 && has_running_save(folder); tries++)
		usleep(10000);
	EXPECT_FALSE(has_running_save(folder));
	close(ends[1]);
	scratch_remove();
}

TEST_F(writer, it_takes_any_rank_and_views)
{
	struct gmm_writer *writer;
	struct gmm_list *loaded;
	struct gmm_tensor *view;

	OK(gmm_writer_create(GMM, scratch("a"),
			     ENTRIES({ "deep", GMM_U8, 10, SHAPE(2, 1, 1, 1, 1, 1, 1, 1, 1, 3) },
				     { "odd", GMM_U8, 1, SHAPE(3), "deep", 1, SHAPE(2) }),
			     NULL, &writer));
	OK(gmm_writer_write(writer, 0, "abcdef", 6));
	OK(gmm_writer_commit(writer));
	OK(gmm_load(GMM, scratch("a"), NULL, &loaded));
	view = gmm_list_find(loaded, "odd");
	EXPECT_TRUE(view->offset == 1 && view->strides[0] == 2);
	EXPECT_EQ(0, memcmp("abcdef", address(RIG, view->id), 6));
	gmm_list_release(loaded);
}

TEST_F(writer, entries_that_would_not_load_are_refused)
{
	const struct {
		struct gmm_writer_entry entry;
		const char *message;
	} cases[] = {
		{ { NULL, GMM_U8 }, "entry 1 has no name" },
		{ { "v", 99 }, "dtype" },
		{ { "v", GMM_U8, 1 }, "shape is NULL" },
		{ { "v", GMM_U8, 1, SHAPE(-1) }, "negative" },
		{ { "v", GMM_U8, 1, SHAPE(4), "nobody" }, "no tensor with data" },
		{ { "v", GMM_U8, 1, SHAPE(4), "v" }, "no tensor with data" },
		{ { "v", GMM_I8, 1, SHAPE(4), "t" }, "another dtype" },
		{ { "v", GMM_U8, 1, SHAPE(4), "t", 1 }, "inside" },
		{ { "v", GMM_U8, 1, SHAPE(3), "t", 0, SHAPE(2) }, "inside" },
		{ { "v", GMM_U8, 1, SHAPE(2), "t", 3, SHAPE(-1) }, "inside" },
		{ { "v", GMM_U8, 9, SHAPE(1, 1, 1, 1, 1, 1, 1, 1, 4), "t" }, "dimensions" },
	};
	struct gmm_writer *writer;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		FAILS(EINVAL, cases[i].message,
		      gmm_writer_create(GMM, scratch("a"),
					ENTRIES({ "t", GMM_U8, 1, SHAPE(4) }, cases[i].entry), NULL,
					&writer));
	EXPECT_EQ(0, scratch_files());
}

static struct gmm_writer *begin(struct rig *rig, const char *path)
{
	struct gmm_writer *writer;

	must(gmm_writer_create(rig->gmm, path,
			       ENTRIES({ "x", GMM_U32, 1, SHAPE(2) }, { "y", GMM_U32, 0 },
				       { "v", GMM_U32, 0, NULL, "y" }),
			       SAVE_OPTS(.shard_size = 1), &writer));
	must(gmm_writer_write(writer, 0, "12", 2));
	return writer;
}

/* The writer remembers it, whatever the caller does next. */
#define RUINS(text, call)                                                 \
	do {                                                              \
		struct gmm_writer *w = begin(RIG, scratch(""));           \
                                                                          \
		FAILS(EINVAL, text, call);                                \
		FAILS(EINVAL, text, gmm_writer_write(w, 0, "345678", 6)); \
		FAILS(EINVAL, text, gmm_writer_commit(w));                \
	} while (0)

TEST_F(writer, misuse_is_named_and_commits_nothing)
{
	struct gmm_tensor word = words(RIG, 4, GMM_HOST), other = word;
	struct gmm_writer *writer;
	struct model model;

	other.dtype = GMM_F32;
	model_init(RIG, &model, 1);
	OK(gmm_save(GMM, scratch(""), &model.list, NULL));

	RUINS("room for 6 more bytes", gmm_writer_write(w, 0, "3456789", 7));
	RUINS("\"x\" must get the rest", gmm_writer_write(w, 1, "1234", 4));
	RUINS("is a view", gmm_writer_write(w, 2, "1234", 4));
	RUINS("no entry 3", gmm_writer_write(w, 3, "1234", 4));
	RUINS("NULL", gmm_writer_write(w, 0, NULL, 4));
	RUINS("was given F32", gmm_writer_write_tensor(w, 0, &other));
	RUINS("inside an element", gmm_writer_write_tensor(w, 0, &word));

	writer = begin(RIG, scratch(""));
	OK(gmm_writer_write(writer, 0, "345678", 6));
	FAILS(EINVAL, "\"y\" has received 0 of its 4 bytes", gmm_writer_commit(writer));
	EXPECT_STREQ("model.safetensors ", listing(scratch("")));
	EXPECT_EQ(1, version_at(RIG, scratch("")));
}

TEST_F(writer, aborting_or_closing_leaves_nothing)
{
	struct gmm_writer *writer;

	disk.lacks = NO_TMPFILE;
	for (int closing = 0; closing < 2; closing++) {
		writer = begin(RIG, scratch("new"));
		OK(gmm_writer_write(writer, 0, "345678", 6));
		EXPECT_STRNE("", listing(scratch("new")));
		if (closing)
			rig_close(RIG);
		else
			gmm_writer_abort(writer);
		EXPECT_EQ(0, scratch_files());
	}
}

TEST_F(writer, a_forked_child_leaves_it_alone)
{
	struct gmm_writer *writer;
	int status;

	disk.lacks = NO_TMPFILE;
	writer = begin(RIG, scratch(""));
	OK(gmm_writer_write(writer, 0, "345678", 6));
	if (!fork())
		_exit(gmm_writer_commit(writer) != -ECHILD);
	wait(&status);
	EXPECT_EQ(0, status);
	OK(gmm_writer_write(writer, 1, "1234", 4));
	OK(gmm_writer_commit(writer));
}

TEST_HARNESS_MAIN
