// SPDX-License-Identifier: MIT
/* PyTorch writes a node's name as it is, so only what it writes next tells where the name ends. */
#include "core/error.h"
#include "json/jansson.h"
#include "trace/read.h"

#define ENDS_TRIED_MAX 16

/* In these, '#' stands for digits, and a newline for white space that starts with a line break. */
#define BEFORE_NAME "{\n\"id\": #, \"name\": "
#define NAME_TOKEN 4 /* behind the object, "id", its value and "name" */
#define BEHIND_NAME "\", \"ctrl_deps\": #,\n\"inputs\": {\"values\": ["
#define LAST_LINE "\n\"attrs\": [{\""

/* What follows the text that matches @pattern, or NULL. */
static const char *match(const char *at, const char *pattern)
{
	for (; *pattern; pattern++) {
		if (*pattern == '#')
			at += strspn(at, "0123456789");
		else if (*pattern == '\n' && (*at == '\n' || *at == '\r'))
			at = skip_space(at);
		else if (*at++ != *pattern)
			return NULL;
	}
	return at;
}

static bool is_whole_node(const struct scan *scan, int ret)
{
	return !ret && token_member(scan->tokens.at, "inputs");
}

/* The layout is the observer's own, which tells the name's end whatever the name holds. */
static int scan_in_layout(struct trace_reader *r, const char *name, int ret)
{
	const char *stop = is_whole_node(&r->scan, ret) ? r->scan.at : r->text.end;
	const char *at = name + 1;
	int tries = 0;

	if (!ret && match(name + r->scan.tokens.at[NAME_TOKEN].length - 1, BEHIND_NAME))
		return 0;
	for (; *at && at < stop && tries < ENDS_TRIED_MAX; at++) {
		if (*at == '\n' && match(at, LAST_LINE))
			return ret;
		/* A run of line breaks is matched once. */
		if (*at == '\n')
			at = skip_space(at) - 1;
		if (!match(at, BEHIND_NAME))
			continue;
		tries++;
		replace_invalid_utf8(r->text.buffer + (name - r->text.buffer), at);
		r->scan.raw = name;
		r->scan.raw_end = at;
		ret = scan_value(&r->scan, r->text.at);
		if (ret != -EBADMSG)
			return ret;
	}
	if (*at || is_whole_node(&r->scan, ret))
		return ret;
	/* Either the window is too short to tell, or the text ends inside the node. */
	r->scan.at = at;
	r->scan.problem = "expected the rest of the node";
	return -EBADMSG;
}

/* The opening quote of the name in a node that did not scan well, if the scan came that far. */
static const char *find_name(const struct scan *scan)
{
	const struct token *t = scan->tokens.at, *end = t + scan->tokens.count;

	if (t->type != TOKEN_OBJECT)
		return NULL;
	for (t++; end - t >= 2; t = token_next(t + 1))
		if (token_is(t, "name"))
			return *t[1].at == '"' ? t[1].at : NULL;
	return NULL;
}

/*
 * In any other layout, the name ends before the key that follows it in its schema.
 * The search stays inside the node, lest damage of another kind swallow it.
 */
static int scan_with_raw_name(struct trace_reader *r, int ret)
{
	const char *name = find_name(&r->scan), *at;

	if (!name)
		return ret;
	for (at = name + 1; *at && !starts_with(at, "\"inputs\":"); at++) {
		if (starts_with(at, "\", \"ctrl_deps\":") || starts_with(at, "\", \"id\":")) {
			r->scan.raw = name;
			r->scan.raw_end = at;
			return scan_value(&r->scan, r->text.at);
		}
	}
	/* Either the window is too short to tell, or the text may end inside the name. */
	if (!*at && ((at == r->text.end && !r->text.ended) || !strchr(name, '}')) &&
	    at > r->scan.at)
		r->scan.at = at;
	return ret;
}

int scan_node(struct trace_reader *r)
{
	const char *name = r->by_observer ? match(r->text.at, BEFORE_NAME) : NULL;
	int ret = scan_value(&r->scan, r->text.at);

	if (ret == -ENOMEM)
		return ret;
	if (name && *name == '"')
		return scan_in_layout(r, name, ret);
	/* A name with "} in it ends the node early. */
	return is_whole_node(&r->scan, ret) ? 0 : scan_with_raw_name(r, ret);
}

int mend_name(struct trace_reader *r)
{
	struct position at = text_position(&r->text, r->scan.raw);
	struct edit edit = { at.byte, r->scan.raw_end + 1 - r->scan.raw };
	json_t *name = json_stringn(r->scan.raw + 1, edit.length - 2);
	char *escaped = json_to_text(name);

	edit.text = escaped ? trace_keep(r->trace, escaped) : NULL;
	json_decref(name);
	free(escaped);
	if (!edit.text || vec_push(&r->trace->edits, edit))
		return no_memory();
	if (++r->raw_names > NAME_WARNINGS_MAX)
		return 0;
	return read_warn(r, POSITION ": a node's name is not escaped, and is taken as it stands",
			 POSITION_OF(at));
}
