// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli.h"

static int write_tensor(const struct gmm_checkpoint *checkpoint, const char *name, uint32_t flags)
{
	struct gmm_entry entry = { .size = sizeof(entry) };
	static char buf[1 << 20];
	size_t index, size;

	if (gmm_checkpoint_find(checkpoint, name, &index) ||
	    gmm_checkpoint_entry(checkpoint, index, &entry))
		return report_failure();
	if (isatty(STDOUT_FILENO)) {
		complain("raw bytes would garble the terminal; redirect or pipe them");
		return EXIT_USAGE;
	}

	for (uint64_t at = 0; at < entry.bytes && !ferror(stdout); at += size) {
		size = entry.bytes - at < sizeof(buf) ? entry.bytes - at : sizeof(buf);
		if (gmm_checkpoint_read(checkpoint, index, at, buf, size, flags))
			return report_failure();
		fwrite(buf, 1, size, stdout);
	}
	return EXIT_SUCCESS;
}

int cmd_cat(const struct args *args)
{
	struct gmm_checkpoint *checkpoint;
	int status;

	if (gmm_checkpoint_open(args->operands[0], &checkpoint))
		return report_failure();
	warn_if_rewritten(checkpoint);
	status = write_tensor(checkpoint, args->operands[1], args->load_flags);
	gmm_checkpoint_close(checkpoint);
	return status;
}
