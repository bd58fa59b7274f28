// SPDX-License-Identifier: MIT
/* Asks /proc/self/maps, whose lines are "START-END PERMS OFFSET MAJOR:MINOR INODE PATH". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/maps.h"

bool maps_private_file(uint64_t start, uint64_t end)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	bool found = !maps;
	char *line = NULL;
	size_t size = 0;

	/* They rise by address, so the kernel need not write out those behind @end. */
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
