// SPDX-License-Identifier: GPL-2.0
/* Parses CUDA_DOUBLE. An invalid setting aborts, so that no test passes on the wrong driver. */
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
	      { "peer_access", &config.peer_access },
	      { "empty_kernels", &config.empty_kernels },
	      { "no_vmm", &config.no_vmm },
	      { "no_register", &config.no_register },
	      { "no_read_only", &config.no_read_only },
#define SWITCH(name, section, effect) { #name, &config.name },
	      CUDA_DOUBLE_SWITCHES(SWITCH)
#undef SWITCH
};

static bool parse_number(const char *setting, const char *name, long low, long high, long *out)
{
	size_t length = strlen(name);
	const char *digits;
	char *end;

	if (strncmp(setting, name, length) != 0 || setting[length] != '=')
		return false;
	digits = setting + length + 1;
	*out = strtol(digits, &end, 10);
	if (end == digits || *end || *out < low || *out > high)
		die("CUDA_DOUBLE: \"%s\": %s takes a number from %ld to %ld", setting, name, low,
		    high);
	return true;
}

static void parse_setting(const char *setting)
{
	long number;

	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		if (!strcmp(setting, flags[i].name)) {
			*flags[i].value = true;
			return;
		}
	}
	if (!strncmp(setting, MODEL, strlen(MODEL)) && setting[strlen(MODEL)])
		snprintf(config.model, sizeof(config.model), "%s", setting + strlen(MODEL));
	else if (parse_number(setting, "devices", 0, MAX_DEVICES, &number))
		config.devices = number;
	else if (parse_number(setting, "driver", 12000, 13000, &number))
		config.driver = number;
	else if (parse_number(setting, "memory", 1, 256 << 10, &number))
		config.memory = number * MIB;
	else if (parse_number(setting, "granule", 1, 1024, &number))
		config.granule = number * MIB;
	else if (parse_number(setting, "numa", -1, 1023, &number))
		config.numa = number;
	else
		die("CUDA_DOUBLE: \"%s\" is unknown; see double.h and switches.h in tests/double",
		    setting);
}

static void parse(void)
{
	char *list = xstrdup(getenv("CUDA_DOUBLE") ?: ""), *rest;

	for (char *setting = strtok_r(list, ",", &rest); setting;
	     setting = strtok_r(NULL, ",", &rest))
		parse_setting(setting);
	free(list);
	if (config.granule & (config.granule - 1))
		die("CUDA_DOUBLE: granule takes a power of two");
}

void config_read(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, parse);
}
