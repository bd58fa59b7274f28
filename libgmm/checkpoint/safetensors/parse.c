// SPDX-License-Identifier: MIT
#include "checkpoint/safetensors/parse.h"
#include "tensor/tensor.h"

enum entry_field {
	FIELD_DTYPE,
	FIELD_SHAPE,
	FIELD_OFFSETS,
	NR_FIELDS,
};

/* Returns NULL if the string has a NUL in it. */
static const char *decode_name(const struct token *token)
{
	size_t length;
	const char *name = tokenizer_decode_in_place(token, &length);

	return strlen(name) == length ? name : NULL;
}

const char *safetensors_parse_name(struct tokenizer *t)
{
	struct token token;

	return tokenizer_take(t, &token) && token.type == TOKEN_STRING ? decode_name(&token) : NULL;
}

/* Returns NULL with a message, or after a syntax error. */
static const char *parse_key(struct tokenizer *t)
{
	struct token key;
	const char *name = tokenizer_key(t, &key) ? decode_name(&key) : NULL;

	if (!name && !t->problem)
		error_set("the name that starts \"%.200s\" has a NUL character in it", key.at + 1);
	return name;
}

ssize_t safetensors_parse_sizes(struct tokenizer *t, int64_t *sizes, size_t capacity)
{
	struct token token;
	size_t count = 0;
	bool valid = *t->at == '[';
	uint64_t size;

	if (!valid)
		tokenizer_take(t, &token);
	else
		for (; tokenizer_next(t, ']', count); count++) {
			valid &= tokenizer_take(t, &token) && tokenizer_u64(&token, &size) &&
				 size <= INT64_MAX;
			if (valid && count < capacity)
				sizes[count] = (int64_t)size;
		}
	return valid && !t->problem ? (ssize_t)count : -1;
}

/* The reference implementation also accepts a dtype as {"U8": null}. */
static const char *parse_dtype(struct tokenizer *t)
{
	const char *name = NULL;
	struct token key, value;

	if (*t->at != '{')
		return safetensors_parse_name(t);
	tokenizer_for_each(i, t, '}')
		if (tokenizer_key(t, &key) && tokenizer_take(t, &value))
			name = !i && *value.at == 'n' ? decode_name(&key) : NULL;
	return name;
}

/* Puts the sizes after the shard's dims, without counting them in. Sets *@ndim to -1 if invalid. */
static int parse_shape(struct tokenizer *t, struct shard *shard, ssize_t *ndim)
{
	const char *start = t->at;

	for (size_t capacity = GMM_MAX_DIMS;; capacity = *ndim, t->at = start) {
		if (vec_reserve(&shard->dims, shard->dims.count + capacity))
			return -ENOMEM;
		*ndim = safetensors_parse_sizes(t, shard->dims.at + shard->dims.count, capacity);
		if (*ndim <= (ssize_t)capacity)
			return 0;
	}
}

size_t safetensors_parse_field(struct tokenizer *t, const char *const *names)
{
	struct token key;
	const char *name = tokenizer_key(t, &key) ? decode_name(&key) : NULL;
	size_t field = 0;

	while (names[field] && (!name || strcmp(name, names[field]) != 0))
		field++;
	return field;
}

/* The reference implementation also accepts an entry as an array of its three fields. */
static int parse_entry(struct tokenizer *t, struct shard *shard, const char *name)
{
	static const char *const fields[] = { "dtype", "shape", "data_offsets", NULL };
	const bool is_array = *t->at == '[', has_fields = is_array || *t->at == '{';
	ssize_t ndim = -1, nr_offsets = -1;
	const char *dtype = NULL;
	int64_t offsets[2] = {};
	struct token ignored;
	struct entry entry;

	if (!has_fields)
		tokenizer_take(t, &ignored);
	for (size_t i = 0; has_fields && tokenizer_next(t, is_array ? ']' : '}', i); i++) {
		enum entry_field field =
			is_array ? min_u64(i, NR_FIELDS) : safetensors_parse_field(t, fields);

		if (field == FIELD_DTYPE)
			dtype = parse_dtype(t);
		else if (field == FIELD_OFFSETS)
			nr_offsets = safetensors_parse_sizes(t, offsets, 2);
		else if (field == NR_FIELDS && tokenizer_take(t, &ignored) && is_array)
			dtype = NULL;
		else if (field == FIELD_SHAPE && parse_shape(t, shard, &ndim))
			return -ENOMEM;
	}

	if (!dtype)
		return fail(-EBADMSG, "it has no dtype");
	entry = (struct entry){ name, .dtype = dtype_from_name(dtype), .shard = shard };
	if (!entry.dtype)
		return fail(-EBADMSG, "its dtype \"%.40s\" is unknown", dtype);
	if (ndim < 0)
		return fail(-EBADMSG, "its shape is not a list of sizes from 0 to 2^63 - 1");
	if (nr_offsets != 2)
		return fail(-EBADMSG, "its data_offsets are not a start and an end");
	entry.ndim = ndim;
	entry.offset = offsets[0];
	entry.size = offsets[1] - offsets[0];
	shard->dims.count += ndim;
	return vec_push(&shard->entries, entry);
}

static int parse_map(struct tokenizer *t, const char *what, bool strings, struct metadata *map)
{
	tokenizer_for_each(i, t, '}') {
		struct metadata_pair pair = { parse_key(t) };
		struct token value;

		if (!pair.key || !tokenizer_take(t, &value))
			return -EBADMSG;
		if (strings && value.type != TOKEN_STRING)
			return fail(-EBADMSG, "%s \"%.200s\" is not a string", what, pair.key);
		pair.value = strings ? tokenizer_decode_in_place(&value, &pair.length) : value.at;
		if (vec_push(&map->pairs, pair))
			return -ENOMEM;
	}
	return 0;
}

static int parse_metadata(struct tokenizer *t, struct shard *shard)
{
	struct token value;

	metadata_clear(&shard->metadata);
	if (*t->at == '{')
		return parse_map(t, "metadata", true, &shard->metadata) ?:
			       metadata_index(&shard->metadata, true);
	if (tokenizer_take(t, &value) && *value.at == 'n')
		return 0;
	return fail(-EBADMSG, METADATA_KEY " is not a JSON object");
}

static int begin_object(struct tokenizer *t, const char *what, const char *text)
{
	*t = (struct tokenizer){ skip_space(text), .strict = true };
	return *t->at == '{' ? 0 : fail(-EBADMSG, "its %s is not a JSON object", what);
}

/* A syntax error takes precedence over @err, which may be its consequence. */
static int end_object(struct tokenizer *t, const char *what, const char *text, size_t length,
		      int err)
{
	if (!err && !t->problem && (t->at = skip_space(t->at)) != text + length)
		t->problem = "expected the end of the text";
	if (t->problem && err != -ENOMEM)
		return fail(-EBADMSG, "its %s cannot be read as JSON: %s, at byte %td of it", what,
			    t->problem, t->at - text);
	return err;
}

int safetensors_parse_header(struct shard *shard, char *text, size_t length)
{
	struct tokenizer t;
	int ret = begin_object(&t, "header", text);

	for (size_t i = 0; !ret && tokenizer_next(&t, '}', i); i++) {
		const char *name = parse_key(&t);

		if (!name)
			ret = -EBADMSG;
		else if (!strcmp(name, METADATA_KEY))
			ret = parse_metadata(&t, shard);
		else if ((ret = parse_entry(&t, shard, name)))
			error_prefix("tensor \"%.200s\"", name);
	}
	return end_object(&t, "header", text, length, ret);
}

int safetensors_parse_value(const struct shard *shard, const char *key, bool strings, char **text,
			    struct metadata *map)
{
	const struct metadata_pair *pair = metadata_find(&shard->metadata, key);
	struct tokenizer t;
	size_t count;
	int ret;

	if (!pair)
		return 0;
	*text = malloc(pair->length + 1);
	if (!*text)
		return no_memory();
	memcpy(*text, pair->value, pair->length + 1);
	ret = begin_object(&t, key, *text) ?: parse_map(&t, key, strings, map);
	count = map->pairs.count;
	ret = end_object(&t, key, *text, pair->length, ret) ?: metadata_index(map, true);
	if (!ret && map->pairs.count < count)
		ret = fail(-EBADMSG, "its %s has a name twice", key);
	if (ret)
		metadata_clear(map);
	return ret;
}
