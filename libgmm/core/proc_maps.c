// SPDX-License-Identifier: MIT
/* Parses /proc/self/maps, whose lines are "START-END PERMS OFFSET MAJOR:MINOR INODE PATH". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/proc_maps.h"

bool proc_maps_has_private_file(uint64_t start, uint64_t end)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	bool found = !maps;
	char *line = NULL;
	size_t size = 0;

	/* Lines are sorted by address, so stop early and the kernel need not format the rest. */
	while (!found && start < end) {
		uint64_t from, to;
		char *at;

		if (getline(&line, &size, maps) < 0) {
			found = true;
			break;
		}
		from = strtoull(line, &at, 16);
		to = strtoull(at + 1, &at, 16);
		if (from >= end)
			break;
		if (to <= start)
			continue;
		found = at[strlen(" rwx")] == 'p' &&
			strtoull(strchr(strchr(at, ':'), ' '), NULL, 10);
		start = to;
	}
	free(line);
	if (maps)
		fclose(maps);
	return found;
}
