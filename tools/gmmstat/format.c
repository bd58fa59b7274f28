// SPDX-License-Identifier: MIT
/* Formats numbers and untrusted text for a fixed width. */
#include <errno.h>

#include "gmmstat.h"

static struct cell scaled(uint64_t value, double base, const char *unit)
{
	double amount = (double)value / base;
	struct cell cell;

	for (; amount >= 999.5; unit++)
		amount /= base;
	snprintf(cell.text, sizeof(cell.text), "%.*f%c", amount < 9.95, amount, *unit);
	return cell;
}

struct cell format_count(uint64_t value, int width)
{
	struct cell cell;

	if (snprintf(cell.text, sizeof(cell.text), "%" PRIu64, value) > width)
		return scaled(value, 1000, "kMGTPE");
	return cell;
}

struct cell format_size(uint64_t value)
{
	return value < 1000 ? format_count(value, 4) : scaled(value, 1024, "KMGTPE");
}

static char *escaped(const char *text)
{
	size_t size = gmm_escape(NULL, 0, text) + 1;
	char *copy = malloc(size);

	if (!copy)
		errx(EXIT_FAILURE, "out of memory");
	gmm_escape(copy, size, text);
	return copy;
}

/* No character takes more columns than bytes, so this and tail_of() count bytes. */
struct cell head_of(const char *text, size_t width)
{
	struct cell cell;

	if (gmm_escape(cell.text, width + 1, text) > width) {
		gmm_escape(cell.text, width, text);
		memcpy(cell.text + strlen(cell.text), "+", sizeof("+"));
	}
	return cell;
}

struct cell tail_of(const char *text, size_t width)
{
	char *whole = escaped(text);
	size_t length = strlen(whole), start = length > width ? length - width + 1 : 0;
	struct cell cell;

	while ((whole[start] & 0xc0) == 0x80)
		start++;
	snprintf(cell.text, sizeof(cell.text), "%s%s", start ? "+" : "", whole + start);
	free(whole);
	return cell;
}

/* Escaped text is valid UTF-8 without control characters, so only '"' and '\' need quoting. */
void print_quoted(const char *text)
{
	char *safe = escaped(text);

	putchar('"');
	for (const char *c = safe; *c; c++) {
		if (*c == '"' || *c == '\\')
			putchar('\\');
		putchar(*c);
	}
	putchar('"');
	free(safe);
}

void flush_output(void)
{
	if (!fflush(stdout) && !ferror(stdout))
		return;
	if (errno == EPIPE)
		exit(EXIT_SUCCESS);
	err(EXIT_FAILURE, "cannot write the report");
}
