/* SPDX-License-Identifier: MIT */
/* Replaces a file whole and durably: through a temporary one beside it, and a rename. */
#ifndef FILE_REPLACE_H
#define FILE_REPLACE_H

struct replacement {
	int fd; /* write the new contents here */
	int folder;
	const char *name; /* in the caller's path */
	char temporary[32];
};

int replace_begin(struct replacement *r, const char *path);
/* Commits, unless @err is a failure. Returns the first failure of the two. */
int replace_end(struct replacement *r, int err);

#endif /* FILE_REPLACE_H */
