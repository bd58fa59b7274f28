// SPDX-License-Identifier: MIT
/* The progress bar. */
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "cli.h"

#define BAR_CELLS 24
#define REDRAW_SECONDS 0.1
#define ERASE_LINE "\r\033[K"

static struct {
	const char *label; /* NULL if no bar is shown */
	double start_time, draw_time;
} bar;

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

void progress_begin(const char *label)
{
	const char *term = getenv("TERM");

	bar.label = isatty(STDERR_FILENO) && !(term && !strcmp(term, "dumb")) ? label : NULL;
	bar.start_time = now();
	bar.draw_time = 0;
}

/* A line that wraps could not be redrawn in place. */
static int usable_columns(void)
{
	struct winsize window;

	return !ioctl(STDERR_FILENO, TIOCGWINSZ, &window) && window.ws_col ? window.ws_col - 1 : 79;
}

int progress_show(void *unused, uint64_t done, uint64_t total)
{
	char cells[BAR_CELLS + 1] = {}, line[128];
	double time, fraction;

	if (caught_signal())
		return 1;
	if (!bar.label || !total)
		return 0;
	time = now();
	if (done < total && time - bar.draw_time < REDRAW_SECONDS)
		return 0;
	bar.draw_time = time;

	fraction = (double)done / total;
	for (int i = 0; i < BAR_CELLS; i++)
		cells[i] = i + 1 <= fraction * BAR_CELLS ? '#' : '.';
	snprintf(line, sizeof(line), "%s %3d%% [%s] %s of %s, %.2f GB/s", bar.label,
		 (int)(fraction * 100), cells, size_of(done), size_of(total),
		 done / (time - bar.start_time) / 1e9);
	fprintf(stderr, ERASE_LINE "%.*s", usable_columns(), line);
	return 0;
}

void progress_end(void)
{
	if (bar.draw_time)
		fputs(ERASE_LINE, stderr);
	bar.draw_time = 0;
	bar.label = NULL;
}
