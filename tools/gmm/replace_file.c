// SPDX-License-Identifier: MIT
/* Replaces a file so that a crash leaves either the old one or the whole new one. */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli.h"

int write_temporary(const char *temporary, const char *target, bool (*fill)(FILE *to, void *arg),
		    void *arg)
{
	FILE *file = fopen(temporary, "wxe");
	int status = EXIT_SUCCESS;
	struct stat st;

	if (!file)
		return complain("%s: cannot create it: %m", temporary);
	/* Some mounts do not support modes. */
	if (!stat(target, &st))
		fchmod(fileno(file), st.st_mode & ACCESSPERMS);
	if (!fill(file, arg) || fflush(file) || fsync(fileno(file)))
		status = complain("%s: cannot write it: %m", target);
	if (fclose(file) && !status)
		status = complain("%s: cannot write it: %m", target);
	return status;
}

int rename_synced(const char *from, const char *to)
{
	int fd, status = EXIT_SUCCESS;
	char dir[PATH_MAX];

	if (rename(from, to))
		return complain("%s: cannot replace it: %m", to);
	fd = open(dir_of(to, dir), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	/* Some mounts cannot sync a directory, and one that is not readable cannot be opened. */
	if (fd < 0 ? errno != EACCES : fsync(fd) && errno == EIO)
		status = complain("%s: cannot sync its directory: %m", to);
	if (fd >= 0)
		close(fd);
	return status;
}
