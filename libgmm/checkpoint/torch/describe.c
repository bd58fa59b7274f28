// SPDX-License-Identifier: MIT
/* Turns the simple values of a pickle into text. Numbers and constants are spelt as in JSON. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "checkpoint/torch/torch_file.h"

#define NAME_PART_MAX 120

/* Uses the fewest digits from 15 on that give the same number back. */
static void print_float(double number, char *text)
{
	char *point;

	if (isnan(number) || isinf(number)) {
		sprintf(text, "%s%s", number < 0 ? "-" : "", isnan(number) ? "NaN" : "Infinity");
		return;
	}
	for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
		snprintf(text, TORCH_TEXT_MAX, "%.*g", digits, number);
		if (strtod(text, NULL) == number)
			break;
	}
	point = text + strspn(text, "-0123456789");
	if (!*point)
		memcpy(point, ".0", sizeof(".0"));
	else if (*point == ',') /* the program's locale */
		*point = '.';
}

static void print_global(const struct pickle *p, const struct pickle_value *global, char *text,
			 const char *before, const char *after)
{
	const struct pickle_value *module = pickle_at(p, global->module);
	const struct pickle_value *name = pickle_at(p, global->name);

	snprintf(text, TORCH_TEXT_MAX, "%s%.*s.%.*s%s", before,
		 (int)min_u64(module->length, NAME_PART_MAX), p->bytes + module->at,
		 (int)min_u64(name->length, NAME_PART_MAX), p->bytes + name->at, after);
}

const struct pickle_value *torch_class_of(const struct pickle *p, const struct pickle_value *object)
{
	const struct pickle_value *class = pickle_at(p, object->callable);
	struct pickle_value *id[2];

	if (class->type != PICKLE_PERSISTENT)
		return class;
	pickle_unpack(p, pickle_at(p, class->args), id, ARRAY_SIZE(id));
	return id[1];
}

const char *torch_describe(const struct pickle *p, const struct pickle_value *value,
			   char text[TORCH_TEXT_MAX])
{
	switch (value->type) {
	case PICKLE_NONE:
		return "null";
	case PICKLE_BOOL:
		return value->integer ? "true" : "false";
	case PICKLE_INT:
		snprintf(text, TORCH_TEXT_MAX, "%" PRId64, value->integer);
		return text;
	case PICKLE_BIG_INT:
		return "<an integer of more than 64 bits>";
	case PICKLE_FLOAT:
		print_float(value->real, text);
		return text;
	case PICKLE_BYTES:
		return "<bytes>";
	case PICKLE_GLOBAL:
		print_global(p, value, text, "", "");
		return text;
	case PICKLE_OBJECT:
		value = torch_class_of(p, value);
		/* Protocol 2 has no opcode for bytes. */
		if (pickle_is_global(p, value, "_codecs", "encode"))
			return "<bytes>";
		if (value->type != PICKLE_GLOBAL)
			break;
		print_global(p, value, text, "<", ">");
		return text;
	}
	return "<an object>";
}
