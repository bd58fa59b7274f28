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
#include "checkpoint/safetensors/format.h"
#include "io/tmpname.h"

#define PREFIX ".gmm-"
#define HEX "0123456789abcdef"
#define MOUNT_DIGITS 8
#define TOKEN_DIGITS 12
#define RANDOM_DIGITS 16
#define OWNER_LENGTH (MOUNT_DIGITS + 1 + TOKEN_DIGITS + 1)

#define ABANDONED_SECONDS (24 * 60 * 60)
/* The st_size of a directory with some hundreds of files. */
#define SMALL_FOLDER (32 * KIB)

static struct list open_folders = { &open_folders, &open_folders };
static pthread_mutex_t open_folders_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_list(void)
{
	pthread_mutex_lock(&open_folders_lock);
}

static void unlock_list(void)
{
	pthread_mutex_unlock(&open_folders_lock);
}

/* A child that shared these descriptors would keep the locks of a parent that was killed. */
static void drop_locks_in_child(void)
{
	struct folder *folder;

	while ((folder = list_pop(&open_folders, struct folder, link))) {
		close(folder->fd);
		folder->fd = -1;
	}
	unlock_list();
}

static void __attribute__((constructor)) watch_forks(void)
{
	pthread_atfork(lock_list, unlock_list, drop_locks_in_child);
}

static int draw(uint64_t *random)
{
	if (getrandom(random, sizeof(*random), 0) != sizeof(*random))
		return fail_errno("name a temporary file");
	return 0;
}

static int lock_token(const struct folder *folder, int command, short *type, uint64_t token)
{
	struct flock lock = { .l_type = *type, .l_start = token, .l_len = 1 };
	int ret = fcntl(folder->fd, command, &lock);

	*type = lock.l_type;
	return ret;
}

/* 0 if it is unknown. */
static uint32_t identify_mount(int folder)
{
	int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	uint64_t key[6] = {};
	struct stat st;
	bool known;

	if (fd < 0)
		return 0;
	known = read(fd, key + 1, sizeof(key) - sizeof(*key)) > 0 && !fstat(folder, &st);
	close(fd);
	if (!known)
		return 0;
	key[0] = st.st_dev;
	return checksum(key, sizeof(key));
}

int temporary_begin(struct folder *folder)
{
	int ret = draw(&folder->token);

	lock_list();
	list_add(&folder->link, &open_folders);
	unlock_list();
	if (ret)
		return ret;
	folder->mount = identify_mount(folder->fd);
	folder->token >>= 64 - 4 * TOKEN_DIGITS;
	if (lock_token(folder, F_OFD_SETLK, &(short){ F_RDLCK }, folder->token))
		folder->token = 0;
	return 0;
}

void temporary_end(struct folder *folder)
{
	lock_list();
	list_del(&folder->link);
	unlock_list();
	lock_token(folder, F_OFD_SETLK, &(short){ F_UNLCK }, folder->token);
}

int temporary_name(const struct folder *folder, const char *suffix, char name[NAME_MAX + 1])
{
	uint64_t random;
	int ret = draw(&random);

	if (!ret)
		snprintf(name, NAME_MAX + 1, PREFIX "%0*" PRIx32 "-%0*" PRIx64 "-%0*" PRIx64 "%s",
			 MOUNT_DIGITS, folder->mount, TOKEN_DIGITS, folder->token, RANDOM_DIGITS,
			 random, suffix);
	return ret;
}

/* @rest follows the prefix. */
static bool names_owner(const char *rest)
{
	return strspn(rest, HEX) == MOUNT_DIGITS && rest[MOUNT_DIGITS] == '-' &&
	       strspn(rest + MOUNT_DIGITS + 1, HEX) == TOKEN_DIGITS &&
	       rest[OWNER_LENGTH - 1] == '-';
}

bool is_temporary(const char *name, const char *suffix)
{
	if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
		return false;
	name += strlen(PREFIX);
	if (names_owner(name))
		name += OWNER_LENGTH;
	return strspn(name, HEX) == RANDOM_DIGITS && !strcmp(name + RANDOM_DIGITS, suffix);
}

/* On these, a file of another boot is from before a restart. */
static bool is_local(const struct folder *folder)
{
	struct statfs fs;

	if (fstatfs(folder->fd, &fs))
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

enum owner_state temporary_owner(const struct folder *folder, const char *name)
{
	const char *rest = name + strlen(PREFIX);
	short type = F_WRLCK;
	uint64_t token;

	if (!names_owner(rest))
		return OWNER_UNKNOWN;
	token = strtoull(rest + MOUNT_DIGITS + 1, NULL, 16);
	if (!token || lock_token(folder, F_OFD_GETLK, &type, token))
		return OWNER_UNKNOWN;
	if (type != F_UNLCK || token == folder->token)
		return OWNER_ALIVE;
	if ((folder->mount && strtoul(rest, NULL, 16) == folder->mount) || is_local(folder))
		return OWNER_DEAD;
	return OWNER_UNKNOWN;
}

bool temporary_is_abandoned(const struct folder *folder, const char *name)
{
	enum owner_state owner = temporary_owner(folder, name);
	struct stat st;

	if (owner != OWNER_UNKNOWN)
		return owner == OWNER_DEAD;
	return !fstatat(folder->fd, name, &st, AT_SYMLINK_NOFOLLOW) &&
	       st.st_mtime < time(NULL) - ABANDONED_SECONDS;
}

/*
 * Listing a folder for every file that is saved into it would take quadratic time. So a large one
 * is listed by a process's first save there, and then with a chance that falls as it grows.
 */
static bool sweep_is_due(const struct folder *folder)
{
	static _Atomic uint64_t swept[256];
	struct stat st;
	uint64_t key, random;

	if (fstat(folder->fd, &st) || (uint64_t)st.st_size <= SMALL_FOLDER)
		return true;
	key = hash_u64(hash_u64(st.st_ino) + st.st_dev) + getpid();
	return atomic_exchange(&swept[key % ARRAY_SIZE(swept)], key) != key ||
	       (!draw(&random) && random % st.st_size < SMALL_FOLDER);
}

static int is_draft_or_journal(const struct dirent *file)
{
	return is_temporary(file->d_name, DRAFT_SUFFIX) ||
	       is_temporary(file->d_name, JOURNAL_SUFFIX);
}

void temporary_sweep(struct folder *folder)
{
	struct dirent **files;
	int count = sweep_is_due(folder) ?
			    scandirat(folder->fd, ".", &files, is_draft_or_journal, NULL) :
			    -1;

	if (count < 0)
		return;
	for (int i = 0; i < count; i++) {
		const char *name = files[i]->d_name;

		if (is_temporary(name, JOURNAL_SUFFIX))
			folder->has_journals = true;
		else if (temporary_is_abandoned(folder, name))
			unlinkat(folder->fd, name, 0);
		free(files[i]);
	}
	free(files);
}
