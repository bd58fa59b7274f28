// SPDX-License-Identifier: MIT
/* Checks that transparent huge pages are available. */
#include <sys/prctl.h>

#include "doctor.h"

#define THP "/sys/kernel/mm/transparent_hugepage"

/* Returns the selected word of a file such as "always [madvise] never", or "". */
static const char *read_choice(const char *path, char *buf, size_t size)
{
	char *choice;

	read_line(path, buf, size);
	choice = strchr(buf, '[');
	if (!choice)
		return "";
	choice[strcspn(choice, "]")] = '\0';
	return choice + 1;
}

json_t *check_huge_pages(void)
{
	uint64_t size = strtoull(line_of(THP "/hpage_pmd_size"), NULL, 10);
	char path[128], buf[128];
	const char *mode;
	json_t *f;

	/* From Linux 6.8 each size has a setting of its own. */
	snprintf(path, sizeof(path), THP "/hugepages-%llukB/enabled", size / 1024ULL);
	mode = read_choice(path, buf, sizeof(buf));
	if (!*mode || !strcmp(mode, "inherit"))
		mode = read_choice(strcpy(path, THP "/enabled"), buf, sizeof(buf));

	if (!*mode) {
		f = finding("huge-pages", ABSENT, "unsupported", "the kernel shows none in /sys");
		add_remedy(f, "Mount /sys, or boot a kernel with CONFIG_TRANSPARENT_HUGEPAGE.",
			   NULL);
	} else if (!strcmp(mode, "never")) {
		f = finding("huge-pages", LIMITED, "never", "transparent huge pages are off");
		add_remedy(f, "On the host, enable them for programs that request them:",
			   "echo madvise | sudo tee %s", path);
	} else if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) {
		f = finding("huge-pages", LIMITED, "prctl",
			    "a parent process has turned them off, with PR_SET_THP_DISABLE");
		add_remedy(f, "Start from another parent:", "sudo systemd-run --uid $UID --shell");
	} else {
		f = finding("huge-pages", OK, NULL, "%s, transparent (%s)", size_of(size), mode);
	}
	if (json_array_size(json_object_get(f, "remedy")))
		set_consequence(f, "New host memory faults in one small page at a time, which "
				   "slows loads.");
	set_fact(f, "mode", *mode ? path_json(mode) : json_null());
	set_fact(f, "bytes", json_integer(size));
	return f;
}
