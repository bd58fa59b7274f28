// SPDX-License-Identifier: MIT
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

int report_failure(void)
{
	fprintf(stderr, "gmm: %s\n", gmm_last_error());
	return EXIT_FAILURE;
}

int print_json(json_t *json)
{
	char *text = json_dumps(json, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));

	json_decref(json);
	if (!text) {
		fprintf(stderr, "gmm: out of memory\n");
		return EXIT_FAILURE;
	}
	puts(text);
	free(text);
	return EXIT_SUCCESS;
}

void print_escaped(FILE *to, const char *text)
{
	char small[256], *large;
	size_t length = gmm_escape(small, sizeof(small), text);

	large = length < sizeof(small) ? NULL : malloc(length + 1);
	if (large)
		gmm_escape(large, length + 1, text);
	fputs(large ? large : small, to);
	free(large);
}

const char *size_text(uint64_t bytes, char buf[SIZE_TEXT_MAX])
{
	const char *unit = "KMGTPE";
	double size = bytes / 1024.0;

	for (; size >= 1023.95; unit++)
		size /= 1024;
	if (bytes < 1024)
		snprintf(buf, SIZE_TEXT_MAX, "%" PRIu64 " B", bytes);
	else
		snprintf(buf, SIZE_TEXT_MAX, "%.1f %ciB", size, *unit);
	return buf;
}
