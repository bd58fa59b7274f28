// SPDX-License-Identifier: GPL-2.0
#include <libgen.h>
#include <limits.h>
#include <sys/prctl.h>

#include <jansson.h>

#include "harness.h"

static char output[65536];

/* Runs the gmmstat of the same build. Returns its status; both of its streams go to @output. */
static int gmmstat(const char *first, const char *second)
{
	char self[PATH_MAX] = "";
	size_t length = 0;
	int channel[2];
	ssize_t got;
	pid_t child;

	MUST(readlink("/proc/self/exe", self, sizeof(self) - 1) > 0 && !pipe(channel));
	child = fork();
	if (!child) {
		MUST(!chdir(dirname(self)) && dup2(channel[1], 1) == 1 && dup2(channel[1], 2) == 2);
		/* Where it is installed, and where it is built. */
		execl("../bin/gmmstat", "gmmstat", first, second, NULL);
		_exit(execl("../../bin/gmmstat", "gmmstat", first, second, NULL));
	}
	close(channel[1]);
	while ((got = read(channel[0], output + length, sizeof(output) - 1 - length)) > 0)
		length += got;
	output[length] = '\0';
	close(channel[0]);
	return wait_for(child);
}

static const char *own_pid_option(void)
{
	static char option[32];

	snprintf(option, sizeof(option), "--pid=%d", getpid());
	return option;
}

static size_t widest_line(const char *text)
{
	size_t widest = 0;

	for (size_t width; *text; text += width + !!text[width]) {
		width = strcspn(text, "\n");
		widest = width > widest ? width : widest;
	}
	return widest;
}

static void pin_labelled(const struct client *c, char *memory, const char *label)
{
	struct gmm_ioc_track cmd = { sizeof(cmd), 0, (uintptr_t)memory, PAGE };

	snprintf(cmd.label, sizeof(cmd.label), "%s", label);
	MUST(!client_ioctl(c, GMM_IOC_TRACK, &cmd));
}

TEST(json_lists_a_process_once_with_all_its_contexts)
{
	struct client first = client_open(), second = client_open();
	json_int_t pid, pinned, found = 0;
	json_t *root, *process;
	size_t i;

	client_pin(&first, map_private(NULL, PAGE), PAGE);
	client_pin(&second, map_private(NULL, 2 * PAGE), 2 * PAGE);
	ASSERT_EQ(0, gmmstat("--json", NULL));
	root = json_loads(output, 0, NULL);
	json_array_foreach(json_object_get(root, "processes"), i, process) {
		ASSERT_EQ(0, json_unpack(process, "{sI sI}", "pid", &pid, "pinned_bytes", &pinned));
		if (pid == getpid()) {
			EXPECT_EQ(vm_pin(), pinned);
			found++;
		}
	}
	EXPECT_EQ(1, found);
	json_decref(root);
}

TEST(the_tables_show_each_range_within_80_columns)
{
	char *memory = map_private(NULL, 2 * PAGE);
	struct client c = client_open();

	pin_labelled(&c, memory, "a-label-of-the-greatest-length.");
	pin_labelled(&c, memory + PAGE, "gone");
	ASSERT_EQ(0, munmap(memory + PAGE, PAGE));
	ASSERT_EQ(0, gmmstat(own_pid_option(), NULL));
	EXPECT_NE(NULL,
		  strstr(output, "pinned  valid        1  a-label-of-the-greatest-length.\n"));
	EXPECT_NE(NULL, strstr(output, "pinned  stale        2  gone\n"));
	EXPECT_LE(widest_line(output), 80);
	ASSERT_EQ(0, gmmstat("--help", NULL));
	EXPECT_LE(widest_line(output), 80);
}

TEST(names_and_labels_stay_text)
{
	const char *name, *label;
	struct client c;
	json_t *root;

	ASSERT_EQ(0, prctl(PR_SET_NAME, "a\033[2J\xff"));
	c = client_open();
	pin_labelled(&c, map_private(NULL, PAGE), "\"\n\xc3(");
	ASSERT_EQ(0, gmmstat(own_pid_option(), NULL));
	EXPECT_EQ(NULL, strpbrk(output, "\033\xff\xc3"));

	ASSERT_EQ(0, gmmstat(own_pid_option(), "--json"));
	root = json_loads(output, 0, NULL);
	ASSERT_EQ(0, json_unpack(root, "{s[{ss}] s[{ss}]}", "processes", "name", &name, "ranges",
				 "label", &label));
	EXPECT_STREQ("a\\x1b[2J\\xff", name);
	EXPECT_STREQ("\"\\x0a\\xc3(", label);
	json_decref(root);
}

TEST(bad_usage_is_2_and_a_missing_process_is_1)
{
	EXPECT_EQ(2, gmmstat("--frobnicate", NULL));
	EXPECT_EQ(2, gmmstat("--pid", "12x"));
	EXPECT_EQ(2, gmmstat("--pid", "-1"));
	EXPECT_EQ(2, gmmstat("stray", NULL));
	EXPECT_EQ(1, gmmstat(own_pid_option(), NULL));
	EXPECT_NE(NULL, strstr(output, "does not have /dev/gmm open"));
}

TEST_HARNESS_MAIN
