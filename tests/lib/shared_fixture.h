/* SPDX-License-Identifier: GPL-2.0 */
/* What the tests of the shared cache have in common. Each has a cache directory of its own. */
#ifndef SHARED_FIXTURE_H
#define SHARED_FIXTURE_H

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

#include "fixture.h"

#define BYTES MIB
/* Has room for so many entries of BYTES, and their tables. */
#define ROOM_FOR(count) ((count) * (BYTES + BYTES / 4))
#define BUDGET(bytes) GMM_OPTS(gmm_shared_opts, .budget = (bytes))
#define REQUIRED GMM_OPTS(gmm_shared_opts, .flags = GMM_SHARED_REQUIRE)

static char cache[PATH_MAX];

/* How many files of the cache match, and the last of them. */
static inline size_t files_like(const char *pattern, char last[PATH_MAX])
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

static inline void cache_choose(void)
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

static inline const char *model_as(struct rig *rig, const char *name, uint32_t pattern,
				   uint32_t flags)
{
	struct gmm_tensor w = patterned(rig, BYTES, GMM_HOST, pattern);

	must(gmm_save(rig->gmm, scratch(name), LIST(NAMES("w"), w),
		      GMM_OPTS(gmm_save_opts, .flags = GMM_SAVE_NO_SYNC | flags)));
	must(gmm_free(rig->gmm, w.id));
	return scratch(name);
}

/* A checkpoint with one tensor. */
static inline const char *model(struct rig *rig, const char *name, uint32_t pattern)
{
	return model_as(rig, name, pattern, GMM_SAVE_NO_CHECKSUMS);
}

/* Gives its last tensor another pattern in place, and puts the mtime back. */
static inline void overwrite(const char *path, uint32_t pattern)
{
	static uint32_t data[BYTES / 4];
	int fd = open(path, O_WRONLY);
	struct stat st;

	pattern_set(data, BYTES, pattern);
	if (fstat(fd, &st) || pwrite(fd, data, BYTES, st.st_size - BYTES) != BYTES ||
	    futimens(fd, (struct timespec[]){ st.st_atim, st.st_mtim }) || close(fd))
		abort();
}

static inline struct gmm_shared_info info_of(const struct gmm_list *list)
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
static inline int load_with(struct rig *rig, const char *name, uint32_t pattern,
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

static inline int load(struct rig *rig, const char *name, uint32_t pattern)
{
	return load_with(rig, name, pattern, NULL, NULL);
}

#define BYPASSES(text, call)                                                       \
	do {                                                                       \
		EXPECT_EQ(BYPASSED, call);                                         \
		EXPECT_NE(NULL, strstr(reason, text)) TH_LOG("it is: %s", reason); \
		EXPECT_EQ(0, files_like("*.draft", NULL));                         \
	} while (0)

/* The sources' file names, with "*" for attached and "!" for stale. */
static inline void note_entry(void *text, const struct gmm_shared_entry *entry)
{
	const char *slash = strrchr(entry->source, '/');

	sprintf(strchr(text, '\0'), "%s%s%s%s", *(char *)text ? " " : "", slash ? slash + 1 : "?",
		entry->attached ? "*" : "", entry->stale ? "!" : "");
}

static inline const char *listing(void)
{
	static char text[256];

	*text = '\0';
	must(gmm_shared_list(NULL, note_entry, text));
	return text;
}

/* Another process, which exits with the outcome. ThreadSanitizer would allow it no threads. */
static inline pid_t fork_loader(const char *name, uint32_t pattern, gmm_progress_fn progress)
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

static inline int outcome_of(pid_t pid)
{
	int status;

	return waitpid(pid, &status, 0) == pid && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

#endif /* SHARED_FIXTURE_H */
