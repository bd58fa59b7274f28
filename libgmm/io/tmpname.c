// SPDX-License-Identifier: MIT
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "core/error.h"
#include "core/checksum.h"
#include "io/tmpname.h"

#define PREFIX ".gmm-"
#define HEX "0123456789abcdef"
#define MOUNT_DIGITS 8
#define TOKEN_DIGITS 12
#define RANDOM_DIGITS 16
#define OWNER_LENGTH (MOUNT_DIGITS + 1 + TOKEN_DIGITS + 1)

#define ABANDONED_SECONDS (24 * 60 * 60)
/* The st_size of a directory with some hundreds of files. */
#define SMALL_DIR (32 * KIB)

static struct list open_dirs = { &open_dirs, &open_dirs };
static pthread_mutex_t open_dirs_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_list(void)
{
	pthread_mutex_lock(&open_dirs_lock);
}

static void unlock_list(void)
{
	pthread_mutex_unlock(&open_dirs_lock);
}

/* A child that shared these descriptors would keep the locks of a parent that was killed. */
static void drop_locks_in_child(void)
{
	struct dir *dir;

	while ((dir = list_pop(&open_dirs, struct dir, link))) {
		close(dir->fd);
		dir->fd = -1;
	}
	unlock_list();
}

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(lock_list, unlock_list, drop_locks_in_child);
}

static int get_random(uint64_t *random)
{
	if (getrandom(random, sizeof(*random), 0) != sizeof(*random))
		return fail_errno("name a temporary file");
	return 0;
}

static int lock_token(const struct dir *dir, int command, short *type, uint64_t token)
{
	struct flock lock = { .l_type = *type, .l_start = token, .l_len = 1 };
	int ret = fcntl(dir->fd, command, &lock);

	*type = lock.l_type;
	return ret;
}

/* Returns 0 if the mount cannot be identified. */
static uint32_t identify_mount(int dir)
{
	int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	uint64_t key[6] = {};
	struct stat st;
	bool known;

	if (fd < 0)
		return 0;
	known = read(fd, key + 1, sizeof(key) - sizeof(*key)) > 0 && !fstat(dir, &st);
	close(fd);
	if (!known)
		return 0;
	key[0] = st.st_dev;
	return checksum(key, sizeof(key));
}

int tmpname_begin(struct dir *dir)
{
	int ret = get_random(&dir->token);

	lock_list();
	list_add(&dir->link, &open_dirs);
	unlock_list();
	if (ret)
		return ret;
	dir->mount = identify_mount(dir->fd);
	dir->token >>= 64 - 4 * TOKEN_DIGITS;
	if (lock_token(dir, F_OFD_SETLK, &(short){ F_RDLCK }, dir->token))
		dir->token = 0;
	return 0;
}

void tmpname_end(struct dir *dir)
{
	lock_list();
	list_del(&dir->link);
	unlock_list();
	lock_token(dir, F_OFD_SETLK, &(short){ F_UNLCK }, dir->token);
}

int tmpname_create(const struct dir *dir, const char *suffix, char name[NAME_MAX + 1])
{
	uint64_t random;
	int ret = get_random(&random);

	if (!ret)
		snprintf(name, NAME_MAX + 1, PREFIX "%0*" PRIx32 "-%0*" PRIx64 "-%0*" PRIx64 "%s",
			 MOUNT_DIGITS, dir->mount, TOKEN_DIGITS, dir->token, RANDOM_DIGITS, random,
			 suffix);
	return ret;
}

/* @rest follows the prefix. */
static bool names_owner(const char *rest)
{
	return strspn(rest, HEX) == MOUNT_DIGITS && rest[MOUNT_DIGITS] == '-' &&
	       strspn(rest + MOUNT_DIGITS + 1, HEX) == TOKEN_DIGITS &&
	       rest[OWNER_LENGTH - 1] == '-';
}

bool tmpname_matches(const char *name, const char *suffix)
{
	if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
		return false;
	name += strlen(PREFIX);
	if (names_owner(name))
		name += OWNER_LENGTH;
	return strspn(name, HEX) == RANDOM_DIGITS && !strcmp(name + RANDOM_DIGITS, suffix);
}

/* On these file systems, a file with another boot id is from before a reboot. */
static bool is_local(const struct dir *dir)
{
	struct statfs fs;

	if (fstatfs(dir->fd, &fs))
		return false;
	switch ((uint32_t)fs.f_type) {
	case BTRFS_SUPER_MAGIC:
	case EXT4_SUPER_MAGIC:
	case F2FS_SUPER_MAGIC:
	case OVERLAYFS_SUPER_MAGIC:
	case TMPFS_MAGIC:
	case XFS_SUPER_MAGIC:
		return true;
	default:
		return false;
	}
}

enum owner_state tmpname_owner(const struct dir *dir, const char *name)
{
	const char *rest = name + strlen(PREFIX);
	short type = F_WRLCK;
	uint64_t token;

	if (!names_owner(rest))
		return OWNER_UNKNOWN;
	token = strtoull(rest + MOUNT_DIGITS + 1, NULL, 16);
	if (!token || lock_token(dir, F_OFD_GETLK, &type, token))
		return OWNER_UNKNOWN;
	if (type != F_UNLCK || token == dir->token)
		return OWNER_ALIVE;
	if ((dir->mount && strtoul(rest, NULL, 16) == dir->mount) || is_local(dir))
		return OWNER_DEAD;
	return OWNER_UNKNOWN;
}

bool tmpname_is_abandoned(const struct dir *dir, const char *name)
{
	enum owner_state owner = tmpname_owner(dir, name);
	struct stat st;

	if (owner != OWNER_UNKNOWN)
		return owner == OWNER_DEAD;
	return !fstatat(dir->fd, name, &st, AT_SYMLINK_NOFOLLOW) &&
	       st.st_mtime < time(NULL) - ABANDONED_SECONDS;
}

/*
 * Listing a directory for every file that is saved into it would take quadratic time. So a large
 * one is listed by the first save of each process, and then with a probability that falls as it
 * grows.
 */
static bool sweep_is_due(const struct dir *dir)
{
	static _Atomic uint64_t swept[256];
	struct stat st;
	uint64_t key, random;

	if (fstat(dir->fd, &st) || (uint64_t)st.st_size <= SMALL_DIR)
		return true;
	key = hash_u64(hash_u64(st.st_ino) + st.st_dev) + getpid();
	return atomic_exchange(&swept[key % ARRAY_SIZE(swept)], key) != key ||
	       (!get_random(&random) && random % st.st_size < SMALL_DIR);
}

static int is_tmp_or_journal(const struct dirent *file)
{
	return tmpname_matches(file->d_name, TMP_SUFFIX) ||
	       tmpname_matches(file->d_name, JOURNAL_SUFFIX);
}

void tmpname_sweep(struct dir *dir)
{
	struct dirent **files;
	int count =
		sweep_is_due(dir) ? scandirat(dir->fd, ".", &files, is_tmp_or_journal, NULL) : -1;

	if (count < 0)
		return;
	for (int i = 0; i < count; i++) {
		const char *name = files[i]->d_name;

		if (tmpname_matches(name, JOURNAL_SUFFIX))
			dir->has_journals = true;
		else if (tmpname_is_abandoned(dir, name))
			unlinkat(dir->fd, name, 0);
		free(files[i]);
	}
	free(files);
}
