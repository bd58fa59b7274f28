// SPDX-License-Identifier: GPL-2.0
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "gmmstat.h"

static char *output;
static size_t room;

/* Opens the library's directory by descriptor too, since another user may not reach the build. */
static _Noreturn void execute(uid_t uid, const char *const *args)
{
	char self[PATH_MAX] = "", path[32];
	int program;

	MUST(readlink("/proc/self/exe", self, sizeof(self) - 1) > 0 && !chdir(dirname(self)));
	/* The installed layout and the build tree differ by one level. */
	MUST(!chdir(access("../bin/gmmstat", F_OK) ? "../.." : ".."));
	program = open("bin/gmmstat", O_PATH);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", open("lib", O_PATH));
	if (uid) {
		setenv("LD_LIBRARY_PATH", path, 1);
		become(uid);
	}
	fexecve(program, (char *const *)args, environ);
	err(127, "gmmstat");
}

struct gmmstat gmmstat_start(uid_t uid, const char *const *args)
{
	struct gmmstat run;
	int channel[2];

	MUST(!pipe2(channel, O_CLOEXEC));
	run.pid = fork();
	if (!run.pid) {
		MUST(dup2(channel[1], 1) == 1 && dup2(channel[1], 2) == 2);
		execute(uid, args);
	}
	close(channel[1]);
	MUST(run.out = fdopen(channel[0], "r"));
	return run;
}

const char *gmmstat_line(struct gmmstat run)
{
	MUST(getline(&output, &room, run.out) > 0);
	return output;
}

const char *gmmstat_finish(struct gmmstat run, int status)
{
	const char *rest = getdelim(&output, &room, '\0', run.out) > 0 ? output : "";
	int got = wait_for(run.pid);

	fclose(run.out);
	if (got != status)
		errx(1, "gmmstat exited with %d: %.1000s", got, rest);
	return rest;
}

const char *gmmstat_text(const char *const *args)
{
	return gmmstat_finish(gmmstat_start(0, args), 0);
}

json_t *gmmstat_json(uid_t uid, const char *const *args)
{
	const char *text = gmmstat_finish(gmmstat_start(uid, args), 0);
	static json_t *sample;

	json_decref(sample);
	sample = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
	if (!sample)
		errx(1, "this is not JSON: %.1000s", text);
	return sample;
}

const char *pid_option(pid_t pid)
{
	static char option[32];

	snprintf(option, sizeof(option), "--pid=%d", pid);
	return option;
}

json_t *process_in(json_t *sample, pid_t pid)
{
	json_t *process;
	size_t i;

	json_array_foreach(json_object_get(sample, "processes"), i, process)
		if (number(process, "pid") == pid)
			return process;
	return NULL;
}

size_t processes_in(json_t *sample)
{
	return json_array_size(json_object_get(sample, "processes"));
}

json_int_t number(json_t *object, const char *key)
{
	if (!json_is_integer(json_object_get(object, key)))
		errx(1, "there is no number \"%s\"", key);
	return json_integer_value(json_object_get(object, key));
}

const char *string(json_t *object, const char *key)
{
	if (!json_is_string(json_object_get(object, key)))
		errx(1, "there is no string \"%s\"", key);
	return json_string_value(json_object_get(object, key));
}

size_t widest_line(const char *text)
{
	size_t widest = 0;

	for (size_t width; *text; text += width + !!text[width]) {
		width = strcspn(text, "\n");
		widest = width > widest ? width : widest;
	}
	return widest;
}
