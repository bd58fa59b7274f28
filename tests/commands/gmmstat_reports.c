// SPDX-License-Identifier: GPL-2.0
/* Has gmmstat's printers report what only a machine with gmm.ko could show. */
#include <string.h>

#include "../../tools/gmmstat/gmmstat.h"

const char *range_state(const struct range *range)
{
	return "valid";
}

int64_t sample_other_pinned(const struct sample *sample)
{
	return sample->kernel_pinned;
}

int main(int argc, char **argv)
{
	struct source sources[] = { { 1, "host" }, { 2 } };
	struct range range = { .addr = 0x7f0000000000 };
	struct process processes[] = {
		{ 1, 0, "seen", "/", 0, sources, 2, sources, 1 },
		{ 2, 0, "hidden", NULL, -1 },
	};
	struct other_pins others[] = { { processes[0], 1, 1 },
				       { { 3, 0, "ring", NULL, 1 }, -1, 1 } };
	struct shared_entry entries[] = {
		{ 1, 1, 1, 0, "path", "source", "F16", "GPU-0", false,
		  &(struct attachment){ 1, "seen" }, 1 },
		{ 1, 2, 1, -1, "path", NULL, NULL, NULL, true },
	};
	struct sample sample = { .pid = 1,
				 .others = others,
				 .nr_others = 2,
				 .has_entries = true,
				 .entries = entries,
				 .nr_entries = 2,
				 .processes = processes,
				 .nr_processes = 2,
				 .ranges = &range,
				 .nr_ranges = 1 };

	if (!strcmp(argv[1], "metrics")) {
		print_prometheus(&sample);
	} else if (!strcmp(argv[1], "events")) {
		for (int kind = EVENT_STALE; kind <= EVENT_OVERFLOW; kind++)
			print_json_event(&(struct event){ kind, .cause = "unmap", .range = range });
	} else {
		print_json(&sample);
		sample.has_rates = true;
		sample.kernel_pinned = -1;
		print_json(&sample);
	}
	return 0;
}
