// SPDX-License-Identifier: MIT
#include <string.h>
#include <strings.h>

#include <libgmm.h>

#include "core/error.h"

/* strtod() would follow the application's locale, and accept signs, exponents and "inf". */
static const char *read_decimal(const char *at, long double *number)
{
	long double scale = 1;

	for (*number = 0; *at >= '0' && *at <= '9'; at++)
		*number = *number * 10 + (*at - '0');
	if (*at == '.')
		for (at++; *at >= '0' && *at <= '9'; at++, scale *= 10)
			*number = *number * 10 + (*at - '0');
	*number /= scale;
	return at;
}

int gmm_parse_size(const char *text, uint64_t *bytes)
{
	static const char units[] = "kKmMgGtT";
	const char *rest, *unit;
	long double size;

	if (!text || !bytes)
		return fail_null();
	rest = read_decimal(text, &size);
	unit = *rest ? strchr(units, *rest) : NULL;
	if (unit) {
		bool binary = rest[1] == 'i' || rest[1] == 'I';

		for (const char *u = units; u <= unit; u += 2)
			size *= binary ? 1024 : 1000;
		rest += 1 + binary;
	}
	if ((*rest && strcasecmp(rest, "B") != 0) || !(size >= 1 && size < 0x1p63))
		return fail(-EINVAL, "\"%.100s\" is not a size; write one like 5G, 100MB or 512MiB",
			    text);
	*bytes = (uint64_t)(2 * size + 1) / 2;
	return 0;
}
