/* SPDX-License-Identifier: MIT */
#ifndef GMM_CLI_H
#define GMM_CLI_H

#include <stdbool.h>

#include <jansson.h>
#include <libgmm.h>

#define EXIT_USAGE 2

struct args {
	char **operands;
	const char *device;
	bool json;
};

/* Each returns the exit status. */
int cmd_cat(const struct args *args);
int cmd_load(const struct args *args);
int cmd_ls(const struct args *args);

/* Prints the library's message, and returns EXIT_FAILURE. */
int report_failure(void);
/* Takes @json over; NULL means that building it ran out of memory. Returns the exit status. */
int print_json(json_t *json);
/* Prints text from a file or the command line so that it cannot steer a terminal. */
void print_escaped(FILE *to, const char *text);

#define SIZE_TEXT_MAX 16
const char *size_text(uint64_t bytes, char buf[SIZE_TEXT_MAX]);

#endif /* GMM_CLI_H */
