// SPDX-License-Identifier: GPL-2.0
/* Damage is refused or harmless, and the shards of two saves never open as one checkpoint. */
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "fixture.h"
#include "saved.h"

#define KEPT "tests/formats/1.0/"
#define INDEX "model.safetensors.index.json"
#define SHARD(number) "model-0000" #number "-of-00003.safetensors"

SAVE_FIXTURE(damage, NULL)

/* All that a reader gets from @path, to be freed; or NULL if that is refused. */
static char *contents(const char *path, bool with_metadata)
{
	struct gmm_entry e = { .size = sizeof(e) };
	struct gmm_checkpoint *file;
	const char *key, *value;
	unsigned char data[64];
	size_t size;
	char *text;
	FILE *to;
	int ret = 0;

	if (gmm_checkpoint_open(path, &file))
		return NULL;
	to = open_memstream(&text, &size);
	for (size_t i = 0; !ret && !gmm_checkpoint_entry(file, i, &e); i++) {
		ret = gmm_checkpoint_read(file, i, 0, data, e.bytes, 0);
		/* Nothing in a file of release 1.0 covers an empty tensor, or the metadata. */
		if (!e.bytes && !with_metadata)
			continue;
		fprintf(to, "\n%s %u %x %s", e.name, e.dtype, e.flags, e.view_of ?: "");
		for (uint32_t d = 0; d < e.ndim; d++)
			fprintf(to, " %lld", (long long)e.shape[d]);
		for (size_t at = 0; !ret && at < e.bytes; at++)
			fprintf(to, ":%x", data[at]);
	}
	for (size_t i = 0; with_metadata && !gmm_checkpoint_metadata(file, i, &key, &value, NULL);
	     i++)
		fprintf(to, "\n%s=%s", key, value);
	fclose(to);
	gmm_checkpoint_close(file);
	if (!ret)
		return text;
	free(text);
	return NULL;
}

/* Flips each bit of @victim, but for its last @spared bytes. Counts those that change @path. */
static size_t silent_flips(const char *path, const char *victim, size_t spared, bool with_metadata)
{
	char *sound = contents(path, with_metadata);
	size_t size, silent = 0;
	char *bytes = read_file(victim, &size);
	int fd = open(victim, O_WRONLY);

	if (!sound || fd < 0)
		errx(1, "%s: %s", path, gmm_last_error());
	for (size_t bit = 0; bit < 8 * (size - spared); bit++) {
		const char flipped = (char)(bytes[bit / 8] ^ 1 << bit % 8);
		char *got;

		if (pwrite(fd, &flipped, 1, bit / 8) != 1)
			err(1, "%s", victim);
		got = contents(path, with_metadata);
		if (got && strcmp(got, sound) != 0 && !silent++)
			printf("# bit %zu of %s gives%s\n", bit, victim, got);
		free(got);
		if (pwrite(fd, bytes + bit / 8, 1, bit / 8) != 1)
			err(1, "%s", victim);
	}
	close(fd);
	free(bytes);
	free(sound);
	return silent;
}

static void copy_file(const char *from, const char *to)
{
	size_t size;
	char *bytes = read_file(from, &size);

	write_file(to, bytes, size);
	free(bytes);
}

/* With GMM_SAVE_KEEP_VIEWS it has 16 bytes of data. */
static void save_small(struct rig *rig, const char *path, uint32_t flags, uint64_t shard_size)
{
	struct gmm_tensor a = patterned(rig, 8, GMM_HOST, 1), b = patterned(rig, 8, GMM_HOST, 2);

	must(gmm_save(rig->gmm, path,
		      LIST(NAMES("w0", "w1", "tie", "view", "empty"), a, b, a, words_at(a.id, 4, 4),
			   words_at(a.id, 0, 0)),
		      SAVE_OPTS(.flags = flags | GMM_SAVE_NO_SYNC, .shard_size = shard_size,
				.metadata = NAMES("step", "7", NULL))));
}

TEST_F(damage, each_flipped_bit_of_a_file_is_refused_or_harmless)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s", scratch("a"));
	save_small(RIG, path, 0, 0);
	EXPECT_EQ(0, silent_flips(path, path, 0, true));
	save_small(RIG, path, GMM_SAVE_KEEP_VIEWS, 0);
	EXPECT_EQ(0, silent_flips(path, path, 0, true));
}

TEST_F(damage, without_checksums_the_header_is_still_covered)
{
	const size_t data = 16;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s", scratch("a"));
	save_small(RIG, path, GMM_SAVE_KEEP_VIEWS | GMM_SAVE_NO_CHECKSUMS, 0);
	EXPECT_EQ(0, silent_flips(path, path, data, true));
	EXPECT_EQ(8 * data, silent_flips(path, path, 0, true));
}

TEST_F(damage, each_flipped_bit_of_shards_and_their_index_is_refused_or_harmless)
{
	static const char *const names[] = { INDEX, SHARD(1), SHARD(3) };
	char path[PATH_MAX], victim[PATH_MAX];

	snprintf(path, sizeof(path), "%s", scratch(""));
	save_small(RIG, path, 0, 12);
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		snprintf(victim, sizeof(victim), "%s", scratch(names[i]));
		EXPECT_EQ(0, silent_flips(path, victim, 0, true));
	}
}

TEST_F(damage, no_flipped_bit_of_a_file_from_1_0_changes_its_tensors)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s", scratch("a"));
	copy_file(KEPT "checkpoint.safetensors", path);
	EXPECT_EQ(0, silent_flips(path, path, 0, false));
}

TEST_F(damage, verification_reads_the_copy_of_a_tie)
{
	struct gmm_tensor a = patterned(RIG, 8, GMM_HOST, 1);
	struct gmm_checkpoint *file;
	size_t size;
	char *bytes;

	OK(gmm_save(GMM, scratch("a"), LIST(NAMES("a", "z"), a, a), NULL));
	bytes = read_file(scratch("a"), &size);
	bytes[size - 1] ^= 1;
	OK(gmm_checkpoint_open_memory(bytes, size, &file));
	FAILS(EBADMSG, "\"z\" does not match", gmm_checkpoint_verify(GMM, file, NULL));
	gmm_checkpoint_close(file);
	free(bytes);
}

TEST_F(damage, shards_of_two_saves_are_refused)
{
	static const char *const mine[] = { "a/" SHARD(1), "a/" SHARD(2), "a/" SHARD(3) };
	static const char *const theirs[] = { "b/" SHARD(1), "b/" SHARD(2), "b/" SHARD(3) };
	static const uint32_t flags[] = { 0, GMM_SAVE_NO_CHECKSUMS };
	struct gmm_checkpoint *file;
	struct model one, two;
	char from[PATH_MAX];

	model_init(RIG, &one, 1);
	model_init(RIG, &two, 2);
	for (size_t f = 0; f < ARRAY_SIZE(flags); f++) {
		const struct gmm_save_opts *opts =
			SAVE_OPTS(.flags = flags[f] | GMM_SAVE_NO_SYNC, .shard_size = MODEL_SHARD);

		OK(model_write(RIG, scratch("b"), &two, opts));
		/* Each bit says that one shard is the other save's. */
		for (unsigned int mix = 0; mix < 8; mix++) {
			OK(gmm_save(GMM, scratch("a"), &one.list, opts));
			for (size_t i = 0; i < 3; i++) {
				snprintf(from, sizeof(from), "%s", scratch(theirs[i]));
				if (mix >> i & 1)
					copy_file(from, scratch(mine[i]));
			}
			if (mix == 0 || mix == 7) {
				EXPECT_EQ(mix ? 2 : 1, version_at(RIG, scratch("a")));
			} else {
				FAILS(EBADMSG, "different saves",
				      gmm_checkpoint_open(scratch("a"), &file));
			}
			remove_tree(scratch("a"));
		}
		remove_tree(scratch("b"));
	}
}

TEST_HARNESS_MAIN
