// SPDX-License-Identifier: MIT
/*
 * Walks a pickle's values, and gives each tensor and each simple value its dotted name.
 *
 * A shared value has a name for each path to it, so a small pickle can have very many. The values
 * that lead to an array are marked first. Those are all visited, or else the file is refused. The
 * others only become metadata, and are visited as far as a budget goes.
 */
#include <stdio.h>
#include <string.h>

#include "checkpoint/torch/torch_file.h"
#include "json/tokenizer.h"

#define DEPTH_MAX 100
#define NAME_SIZE 4096
#define TENSORS_MAX 500000
#define TEXT_MAX 100000000
/* A step is a visit, or this many bytes of a name. */
#define STEP_BYTES 64
#define STEPS_MAX (1 << 22)

#define NOTE_STEPS_MAX (1 << 17)
#define NOTE_STRING_MAX 65536
#define NOTE_ITEMS_MAX 1024

#define WHOLE_TENSOR "tensor"
#define WHOLE_VALUE "value"
#define CUT_KEY "gmm.metadata_cut"
#define RESERVED_PREFIX "gmm."

struct torch_walk {
	struct torch_file *file;
	const struct pickle *pickle;
	size_t nr_arrays;
	uint64_t note_steps;
	bool cut; /* some metadata is left out */
	unsigned int depth, components;
	size_t length; /* of the name; NAME_SIZE if it does not fit */
	char name[NAME_SIZE];
	/* These are not on the stack, since the walk is recursive. */
	char scratch[TORCH_TEXT_MAX];
	struct torch_rebuilt rebuilt;
};

/* What a dict's keys are. */
enum key_kind {
	KEYS_PLAIN,
	KEYS_OF_MODULE, /* the attributes of a torch.nn.Module */
};

static int add_text(struct torch_file *file, const char *text, size_t length)
{
	char *to;

	if (length >= TEXT_MAX - file->text.count)
		return fail(-EBADMSG, "its names take more than %d bytes, which is the limit",
			    TEXT_MAX);
	if (vec_reserve(&file->text, file->text.count + length + 1))
		return -ENOMEM;
	to = memcpy(file->text.at + file->text.count, text, length);
	to[length] = '\0';
	tokenizer_replace_invalid_utf8(to, to + length);
	file->text.count += length;
	return 0;
}

static int add_string(struct torch_file *file, const char *text, size_t length)
{
	int ret = add_text(file, text, length);

	file->text.count += !ret;
	return ret;
}

static int add_name(struct torch_walk *w, const char *whole)
{
	return w->components ? add_string(w->file, w->name, w->length) :
			       add_string(w->file, whole, strlen(whole));
}

/* The caller adds the text of the value, and then calls end_note(). */
static int begin_note(struct torch_walk *w, bool unsupported)
{
	struct torch_file *file = w->file;
	struct torch_note note = { file->text.count, .unsupported = unsupported };
	const size_t prefix = strlen(RESERVED_PREFIX);
	int ret = 0;

	/* Such keys would pass for gmm's own, as those of a graph file, or for safetensors'. */
	if ((w->length >= prefix && !memcmp(w->name, RESERVED_PREFIX, prefix)) ||
	    (!unsupported && w->length == strlen("format") &&
	     !memcmp(w->name, "format", w->length)))
		ret = add_text(file, "_", 1);
	if (!ret)
		ret = add_name(w, unsupported ? WHOLE_TENSOR : WHOLE_VALUE);
	note.value = file->text.count;
	return ret ?: vec_push(&file->notes, note);
}

static int end_note(struct torch_walk *w, const char *text, size_t length)
{
	struct torch_note *note = &w->file->notes.at[w->file->notes.count - 1];
	int ret = add_string(w->file, text, length);

	note->length = w->file->text.count - 1 - note->value;
	w->note_steps += (w->file->text.count - note->name) / STEP_BYTES;
	return ret;
}

static int add_note(struct torch_walk *w, const char *text)
{
	return begin_note(w, false) ?: end_note(w, text, strlen(text));
}

static int note_string(struct torch_walk *w, const struct pickle_value *string)
{
	if (string->length <= NOTE_STRING_MAX)
		return begin_note(w, false) ?:
			       end_note(w, w->pickle->bytes + string->at, string->length);
	snprintf(w->scratch, sizeof(w->scratch), "<a string of %u bytes>", string->length);
	return add_note(w, w->scratch);
}

static bool is_number(const struct pickle_value *value)
{
	return value->type == PICKLE_NONE || value->type == PICKLE_BOOL ||
	       value->type == PICKLE_INT || value->type == PICKLE_FLOAT;
}

/* Makes one note of a list of numbers or of a long list. Returns 1 for any other. */
static int note_list(struct torch_walk *w, const struct pickle_value *list)
{
	int ret;

	if (list->count > NOTE_ITEMS_MAX) {
		snprintf(w->scratch, sizeof(w->scratch), "<a list of %u items>", list->count);
		return add_note(w, w->scratch);
	}
	w->note_steps += list->count / 8;
	for (uint32_t cell = list->first; cell;)
		if (!is_number(pickle_next(w->pickle, &cell)))
			return 1;
	ret = begin_note(w, false) ?: add_text(w->file, "[", 1);
	for (uint32_t cell = list->first; cell && !ret;) {
		const char *text =
			torch_describe(w->pickle, pickle_next(w->pickle, &cell), w->scratch);

		ret = add_text(w->file, text, strlen(text)) ?:
							      add_text(w->file, ", ", cell ? 2 : 0);
	}
	return ret ?: end_note(w, "]", 1);
}

static int visit(struct torch_walk *w, struct pickle_value *value);

/* NOLINTBEGIN(misc-no-recursion): visit() limits the depth */
static int visit_as(struct torch_walk *w, const char *text, size_t size, struct pickle_value *value)
{
	const size_t length = w->length, start = length + !!w->components;
	int ret;

	w->length = min_u64(start + size, NAME_SIZE);
	if (w->length < NAME_SIZE) {
		if (w->components)
			w->name[length] = '.';
		for (size_t i = 0; i < size; i++)
			w->name[start + i] = text[i] ?: '?';
		w->file->steps += size / STEP_BYTES;
	}
	w->components++;
	ret = visit(w, value);
	w->components--;
	w->length = length;
	return ret;
}

static int visit_numbered(struct torch_walk *w, const char *before, uint32_t number,
			  const char *after, struct pickle_value *value)
{
	return visit_as(w, w->scratch, sprintf(w->scratch, "%s%u%s", before, number, after), value);
}

static int visit_pair(struct torch_walk *w, uint32_t position, struct pickle_value *key,
		      struct pickle_value *value)
{
	const char *text;

	if (key->type == PICKLE_STRING)
		return visit_as(w, w->pickle->bytes + key->at, key->length, value);
	if (!is_number(key) && key->type != PICKLE_GLOBAL)
		return visit_numbered(w, "#", position, ".key", key) ?:
			       visit_numbered(w, "#", position, "", value);
	text = torch_describe(w->pickle, key, w->scratch);
	return visit_as(w, text, strlen(text), value);
}

/* Once the budget is spent, the rest of a container without arrays costs nothing. */
static bool is_skipped(struct torch_walk *w, const struct pickle_value *value)
{
	if (value->marked ||
	    (w->note_steps < NOTE_STEPS_MAX && w->depth < DEPTH_MAX && w->length < NAME_SIZE))
		return false;
	w->cut = true;
	return true;
}

static bool holds_members(const struct pickle *p, const struct pickle_value *key)
{
	return pickle_is_string(p, key, "_parameters") || pickle_is_string(p, key, "_buffers") ||
	       pickle_is_string(p, key, "_modules");
}

static int visit_items(struct torch_walk *w, const struct pickle_value *container,
		       enum key_kind keys)
{
	const struct pickle *p = w->pickle;
	int ret = 0;

	for (uint32_t cell = container->first, i = 0; cell && !ret && !is_skipped(w, container);
	     i++) {
		struct pickle_value *item = pickle_next(p, &cell), *value;

		if (!container->keyed) {
			ret = visit_numbered(w, "", i, "", item);
			continue;
		}
		value = pickle_next(p, &cell);
		w->file->steps++;
		/* This gives a module's tensors the names that state_dict() does. */
		if (keys == KEYS_OF_MODULE && holds_members(p, item))
			ret = visit(w, value);
		else if (keys != KEYS_OF_MODULE || value->marked || item->type != PICKLE_STRING ||
			 !item->length || p->bytes[item->at] != '_')
			ret = visit_pair(w, i, item, value);
		else
			w->note_steps++;
	}
	return ret;
}

/* Python 2 passes an OrderedDict its items as a list of pairs. Returns 1 if @list is none. */
static int visit_pairs(struct torch_walk *w, const struct pickle_value *list)
{
	int ret = list->type != PICKLE_LIST;

	for (uint32_t cell = list->first, i = 0; cell && !ret && !is_skipped(w, list); i++) {
		struct pickle_value *item = pickle_next(w->pickle, &cell), *pair[2];

		pickle_unpack(w->pickle, item, pair, ARRAY_SIZE(pair));
		if (item->count != 2 || (item->type != PICKLE_LIST && item->type != PICKLE_TUPLE))
			return fail(-EBADMSG, "an OrderedDict in its pickle is damaged");
		ret = visit_pair(w, i, pair[0], pair[1]);
	}
	return ret;
}

static enum key_kind keys_of(struct torch_walk *w, const struct pickle_value *attributes)
{
	uint32_t cell = attributes->first;

	/* They are among the first that torch.nn.Module sets. */
	for (int i = 0; cell && i < 16; i++, pickle_next(w->pickle, &cell))
		if (pickle_is_string(w->pickle, pickle_next(w->pickle, &cell), "_parameters"))
			return KEYS_OF_MODULE;
	return KEYS_PLAIN;
}

/* A state is usually a dict of attributes, or a pair of those if there are slots. */
static int visit_state(struct torch_walk *w, struct pickle_value *state)
{
	struct pickle_value *parts[2];

	pickle_unpack(w->pickle, state, parts, ARRAY_SIZE(parts));
	if (state->type == PICKLE_DICT)
		return visit_items(w, state, keys_of(w, state));
	if (state->count == 2 && parts[1]->type == PICKLE_DICT &&
	    (parts[0]->type == PICKLE_DICT || parts[0]->type == PICKLE_NONE))
		return visit_items(w, parts[0], keys_of(w, parts[0])) ?:
			       visit_items(w, parts[1], KEYS_PLAIN);
	return state->type == PICKLE_NONE ? 0 : visit_as(w, "state", strlen("state"), state);
}

/* Their arguments are encoded bytes. */
static bool is_opaque(const struct pickle *p, const struct pickle_value *class)
{
	return pickle_is_global(p, class, "_codecs", "encode") ||
	       pickle_is_global(p, class, "numpy.core.multiarray", "scalar") ||
	       pickle_is_global(p, class, "numpy._core.multiarray", "scalar");
}

static int visit_object(struct torch_walk *w, struct pickle_value *object)
{
	const struct pickle *p = w->pickle;
	const struct pickle_value *class = torch_class_of(p, object);
	struct pickle_value *args = pickle_at(p, object->args), *first;
	struct pickle_value *state = pickle_at(p, object->state);
	int ret = 0;

	pickle_unpack(p, args, &first, 1);
	if (!object->marked && is_opaque(p, class))
		return add_note(w, torch_describe(p, object, w->scratch));
	if (pickle_is_global(p, class, "collections", "OrderedDict") && args->count <= 1 &&
	    (!args->count || first->type == PICKLE_LIST)) {
		/* A state dict's only attribute has the versions of its modules. */
		ret = args->count ? visit_pairs(w, first) : 0;
		if (!ret && state->marked)
			ret = visit_state(w, state);
		return ret ?: visit_items(w, object, KEYS_PLAIN);
	}
	/* Such as a torch.Size, a device, a set or a member of an enum. */
	if (!object->marked && args->count == 1 && !object->state && !object->count)
		return visit(w, first);

	if (!is_skipped(w, pickle_at(p, 0)))
		ret = add_note(w, torch_describe(p, object, w->scratch));
	if (!ret && pickle_at(p, object->callable)->marked)
		ret = visit_as(w, "class", strlen("class"), pickle_at(p, object->callable));
	/* The arguments' numbers would collide with the keys or the numbers of the items. */
	if (!ret && !object->count)
		ret = visit_items(w, args, KEYS_PLAIN);
	else if (!ret && args->marked)
		ret = visit_as(w, "args", strlen("args"), args);
	return (ret ?: visit_items(w, object, KEYS_PLAIN)) ?: visit_state(w, state);
}

static int visit_array(struct torch_walk *w, const struct pickle_value *array)
{
	struct torch_file *file = w->file;
	struct torch_rebuilt *rebuilt = &w->rebuilt;
	int ret;

	if (++w->nr_arrays > TENSORS_MAX)
		return fail(-EBADMSG, "it has more than %d tensors, which is the limit",
			    TENSORS_MAX);
	ret = torch_rebuild(file, array, rebuilt);
	if (ret == -EBADMSG)
		error_prefix("tensor \"%.*s\"", (int)min_u64(w->length, 200), w->name);
	if (ret)
		return ret;
	if (*rebuilt->unsupported)
		return begin_note(w, true) ?:
			       end_note(w, rebuilt->unsupported, strlen(rebuilt->unsupported));

	rebuilt->tensor.name = file->text.count;
	ret = add_name(w, WHOLE_TENSOR) ?: vec_push(&file->tensors, rebuilt->tensor);
	if (!ret && rebuilt->attributes && rebuilt->attributes->marked)
		ret = visit_state(w, rebuilt->attributes);
	return ret;
}

static int visit_by_type(struct torch_walk *w, struct pickle_value *value)
{
	int ret;

	if (value->marked && torch_is_array(w->pickle, value))
		return visit_array(w, value);
	switch (value->type) {
	case PICKLE_STRING:
		return note_string(w, value);
	case PICKLE_TUPLE:
	case PICKLE_LIST:
		ret = value->marked ? 1 : note_list(w, value);
		return ret > 0 ? visit_items(w, value, KEYS_PLAIN) : ret;
	case PICKLE_DICT:
		return visit_items(w, value, KEYS_PLAIN);
	case PICKLE_OBJECT:
		return visit_object(w, value);
	default:
		return add_note(w, torch_describe(w->pickle, value, w->scratch));
	}
}

static int visit(struct torch_walk *w, struct pickle_value *value)
{
	int ret;

	if (++w->file->steps > STEPS_MAX)
		return fail(-EBADMSG,
			    "its pickle shares values so often that listing them takes more than "
			    "%d steps, which is the limit",
			    STEPS_MAX);
	w->note_steps += !value->marked;
	/* A value that contains itself has been named already. */
	if (value->visiting || is_skipped(w, value))
		return 0;
	if (w->depth >= DEPTH_MAX)
		return fail(-EBADMSG,
			    "it has a tensor more than %d levels deep, which is the limit",
			    DEPTH_MAX);
	if (w->length >= NAME_SIZE)
		return fail(-EBADMSG, "a tensor's name has more than %d bytes, which is the limit",
			    NAME_SIZE - 1);
	value->visiting = true;
	w->depth++;
	ret = visit_by_type(w, value);
	w->depth--;
	value->visiting = false;
	return ret;
}
/* NOLINTEND(misc-no-recursion) */

static int note_cut(struct torch_file *file)
{
	static const char why[] = "the file has more values than gmm lists";
	const struct torch_note note = { file->text.count, file->text.count + sizeof(CUT_KEY),
					 strlen(why) };
	int ret = add_string(file, CUT_KEY, strlen(CUT_KEY)) ?: add_string(file, why, strlen(why));

	return ret ?: vec_push(&file->notes, note);
}

int torch_list_names(struct torch_file *file)
{
	struct pickle *p = &file->pickle;
	struct torch_walk *w = calloc(1, sizeof(*w));
	int ret;

	if (!w)
		return no_memory();
	w->file = file;
	w->pickle = p;
	for (uint32_t i = 0; i < p->values.count; i++)
		pickle_at(p, i)->marked = torch_is_array(p, pickle_at(p, i));
	ret = pickle_mark_holders(p) ?: visit(w, pickle_at(p, file->root));
	if (!ret && w->cut)
		ret = note_cut(file);
	free(w);
	return ret;
}
