// SPDX-License-Identifier: MIT
/* Walks the structure of a training state. jansson would refuse its integers of over 64 bits. */
#include <inttypes.h>

#include "checkpoint/distributed/internal.h"

int distributed_read_structure(const struct entry *entry, char **text)
{
	if (entry->size > HEADERS_MAX)
		return fail(-EBADMSG, "its structure has %" PRIu64 " bytes; the limit is %d",
			    entry->size, HEADERS_MAX);
	*text = malloc(entry->size + 1);
	if (!*text)
		return no_memory();
	(*text)[entry->size] = '\0';
	return source_read(entry->shard->source, *text, entry->size, entry->offset);
}

int distributed_verify_structure(const struct entry *entry, const char *text)
{
	for (uint64_t at = 0; at < entry->size; at += CHUNK_SIZE)
		if (entry_verify(entry, at, text + at, min_u64(CHUNK_SIZE, entry->size - at)))
			return fail(-EBADMSG, "its structure does not match its checksum: the file "
					      "is damaged; copy it again");
	return 0;
}

struct tokenizer distributed_find_state(const char *text, uint64_t *version)
{
	struct tokenizer t = { skip_space(text), .strict = true };
	const char *state = NULL;
	bool has_version = false;
	struct token key, value;

	distributed_expect(&t, *t.at == '{');
	tokenizer_for_each(i, &t, '}') {
		if (!tokenizer_key(&t, &key) || !tokenizer_take(&t, &value))
			break;
		if (token_is(&key, "state"))
			state = value.at;
		else if (token_is(&key, "version"))
			has_version = tokenizer_u64(&value, version);
	}
	if (distributed_expect(&t, state && has_version))
		t.at = state;
	return t;
}

int distributed_check_version(uint64_t version, uint64_t latest)
{
	if (version && version <= latest)
		return 0;
	return fail(-EOPNOTSUPP, "its version is %" PRIu64 ", which needs a newer libgmm", version);
}

/* Moves to element @index of an array, which has to have one. */
static bool next_element(struct tokenizer *t, size_t index)
{
	return distributed_expect(t, (index || *t->at == '[') && tokenizer_next(t, ']', index));
}

bool distributed_enter(struct tokenizer *t, const char *tag)
{
	struct token token;

	return next_element(t, 0) && tokenizer_take(t, &token) &&
	       distributed_expect(t, token_is(&token, tag)) && next_element(t, 1);
}

void distributed_leave(struct tokenizer *t)
{
	struct token token;

	while (tokenizer_next(t, ']', 1))
		tokenizer_take(t, &token);
}

static bool next_in(struct tokenizer *t, const char *tag, size_t index)
{
	if (!index && !distributed_expect(t, distributed_enter(t, tag) && *t->at == '['))
		return false;
	if (tokenizer_next(t, ']', index))
		return true;
	distributed_leave(t);
	return false;
}

bool distributed_next_item(struct tokenizer *t, size_t index)
{
	return next_in(t, "list", index);
}

bool distributed_next_pair(struct tokenizer *t, size_t index, struct token *key)
{
	if (index)
		distributed_leave(t);
	return next_in(t, "dict", index) && next_element(t, 0) && tokenizer_take(t, key) &&
	       next_element(t, 1);
}

void distributed_find_keys(struct tokenizer *t, const char *const *keys, const char **values)
{
	struct token key, value;

	for (size_t k = 0; keys[k]; k++)
		values[k] = NULL;
	for (size_t i = 0; distributed_next_pair(t, i, &key) && tokenizer_take(t, &value); i++)
		for (size_t k = 0; keys[k]; k++)
			if (token_is(&key, keys[k]))
				values[k] = value.at;
}
