// SPDX-License-Identifier: MIT
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "cli.h"

#define BAR_CELLS 24
#define REDRAW_SECONDS 0.1
#define ERASE_LINE "\r\033[K"

static struct {
	const char *doing; /* NULL if there is to be no bar */
	double began, drawn;
} bar;

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void progress_begin(const char *doing)
{
	const char *term = getenv("TERM");

	bar.doing = isatty(STDERR_FILENO) && !(term && !strcmp(term, "dumb")) ? doing : NULL;
	bar.began = now();
	bar.drawn = 0;
}

/* A line that wraps could not be drawn over. */
static int usable_columns(void)
{
	struct winsize window;

	return !ioctl(STDERR_FILENO, TIOCGWINSZ, &window) && window.ws_col ? window.ws_col - 1 : 79;
}

int progress_show(void *unused, uint64_t done, uint64_t total)
{
	char cells[BAR_CELLS + 1] = {}, line[128];
	double time, share;

	if (caught_signal())
		return 1;
	if (!bar.doing || !total)
		return 0;
	time = now();
	if (done < total && time - bar.drawn < REDRAW_SECONDS)
		return 0;
	bar.drawn = time;

	share = (double)done / total;
	for (int i = 0; i < BAR_CELLS; i++)
		cells[i] = i + 1 <= share * BAR_CELLS ? '#' : '.';
	snprintf(line, sizeof(line), "%s %3d%% [%s] %s of %s, %.2f GB/s", bar.doing,
		 (int)(share * 100), cells, size_of(done), size_of(total),
		 done / (time - bar.began) / 1e9);
	fprintf(stderr, ERASE_LINE "%.*s", usable_columns(), line);
	return 0;
}

void progress_end(void)
{
	if (bar.drawn)
		fputs(ERASE_LINE, stderr);
	bar.drawn = 0;
	bar.doing = NULL;
}
