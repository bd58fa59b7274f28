// SPDX-License-Identifier: MIT
#include "core/error.h"
#include "json/jansson.h"

int json_parse(const char *what, const char *text, size_t size, size_t flags, json_t **out)
{
	json_error_t error = {};

	*out = NULL;
	if (!json_starts_object(text, size))
		return fail(-EBADMSG, "its %s is not a JSON object", what);
	*out = json_read_object(text, size, flags, &error);
	if (*out)
		return 0;
	/* jansson reports some failed allocations as syntax errors. */
	if (errno == ENOMEM)
		return no_memory();
	if (json_error_code(&error) == json_error_stack_overflow)
		return fail(-EBADMSG,
			    "its %s is nested too deeply, at byte %d of it; the limit is %d", what,
			    error.position, JSON_PARSER_MAX_DEPTH);
	return fail(-EBADMSG, "its %s cannot be read as JSON: %s, at byte %d of it", what,
		    error.text, error.position);
}

int check_utf8(const char *what, const char *text)
{
	json_t *probe;

	errno = 0;
	probe = json_string(text);
	if (!probe)
		return errno == ENOMEM ? no_memory() :
					 fail(-EINVAL, "%s \"%.200s\" is not UTF-8", what, text);
	json_decref(probe);
	return 0;
}

json_t *json_dims(uint32_t ndim, const int64_t *dims)
{
	json_t *array = json_array();

	for (uint32_t i = 0; i < ndim; i++) {
		if (json_array_append_new(array, json_integer(dims[i]))) {
			json_decref(array);
			return NULL;
		}
	}
	return array;
}

bool json_read_dims(const json_t *array, int64_t *dims)
{
	const json_t *value;
	size_t i;

	json_array_foreach(array, i, value) {
		if (!json_is_integer(value))
			return false;
		dims[i] = json_integer_value(value);
	}
	return json_is_array(array);
}
