// SPDX-License-Identifier: MIT
#include "core/error.h"
#include "json/jansson.h"
#include "json/tokenizer.h"
#include "json/writer.h"

int json_parse(const char *what, const char *text, size_t size, size_t flags, json_t **out)
{
	json_error_t error = {};

	errno = 0;
	*out = json_loadb(text, size, flags | JSON_DECODE_ANY, &error);
	if (json_is_object(*out))
		return 0;
	if (*out) {
		json_decrefp(out);
		return fail(-EBADMSG, "its %s is not a JSON object", what);
	}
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

static int append(const char *bytes, size_t size, void *writer)
{
	json_write_bytes(writer, bytes, size);
	return 0;
}

char *json_to_text(const json_t *json)
{
	struct json_writer w = {};

	if (!json_dump_callback(json, append, &w, JSON_COMPACT | JSON_ENCODE_ANY) && !w.failed)
		return w.text;
	free(w.text);
	return NULL;
}

int json_check_utf8(const char *what, const char *text)
{
	const char *end = text + strlen(text);

	if (tokenizer_find_invalid_utf8(text, end) < end)
		return fail(-EINVAL, "%s \"%.200s\" is not UTF-8", what, text);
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
