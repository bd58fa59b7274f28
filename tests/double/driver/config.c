// SPDX-License-Identifier: GPL-2.0
/* Reads CUDA_DOUBLE. A mistake aborts, or a test would pass on a driver that it did not mean. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

#define MODEL "model="

struct config config = {
	.devices = 1,
	.driver = 13000,
	.memory = 16384 * MIB,
	.granule = 2 * MIB,
	.numa = -1,
	.model = "CUDA test double",
};

static const struct {
	const char *name;
	bool *value;
} flags[] = { { "interleave", &config.interleave },
	      { "empty_kernels", &config.empty_kernels },
	      { "no_vmm", &config.no_vmm },
	      { "no_register", &config.no_register },
	      { "no_read_only", &config.no_read_only },
#define SWITCH(name, section, effect) { #name, &config.name },
	      CUDA_DOUBLE_SWITCHES(SWITCH)
#undef SWITCH
};

static bool take_number(const char *word, const char *name, long low, long high, long *out)
{
	size_t length = strlen(name);
	const char *digits;
	char *end;

	if (strncmp(word, name, length) != 0 || word[length] != '=')
		return false;
	digits = word + length + 1;
	*out = strtol(digits, &end, 10);
	if (end == digits || *end || *out < low || *out > high)
		die("CUDA_DOUBLE: \"%s\": %s takes a number from %ld to %ld", word, name, low,
		    high);
	return true;
}

static void take_word(const char *word)
{
	long number;

	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		if (!strcmp(word, flags[i].name)) {
			*flags[i].value = true;
			return;
		}
	}
	if (!strncmp(word, MODEL, strlen(MODEL)) && word[strlen(MODEL)])
		snprintf(config.model, sizeof(config.model), "%s", word + strlen(MODEL));
	else if (take_number(word, "devices", 0, MAX_DEVICES, &number))
		config.devices = number;
	else if (take_number(word, "driver", 12000, 13000, &number))
		config.driver = number;
	else if (take_number(word, "memory", 1, 256 << 10, &number))
		config.memory = number * MIB;
	else if (take_number(word, "granule", 1, 1024, &number))
		config.granule = number * MIB;
	else if (take_number(word, "numa", -1, 1023, &number))
		config.numa = number;
	else
		die("CUDA_DOUBLE: \"%s\" is unknown; see double.h and switches.h in tests/double",
		    word);
}

static void parse(void)
{
	char *list = xstrdup(getenv("CUDA_DOUBLE") ?: ""), *rest;

	for (char *word = strtok_r(list, ",", &rest); word; word = strtok_r(NULL, ",", &rest))
		take_word(word);
	free(list);
	if (config.granule & (config.granule - 1))
		die("CUDA_DOUBLE: granule takes a power of two");
}

void config_read(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, parse);
}
