// SPDX-License-Identifier: MIT
/* PyTorch does not escape a node's name, so only the text after it shows where the name ends. */
#include "core/error.h"
#include "json/jansson.h"
#include "trace/read.h"

#define ENDS_TRIED_MAX 16

/* In a pattern, '#' matches digits, and '\n' white space that starts with a line break. */
#define BEFORE_NAME "{\n\"id\": #, \"name\": "
#define NAME_TOKEN 4 /* after the object, "id", its value and "name" */
#define AFTER_NAME "\", \"ctrl_deps\": #,\n\"inputs\": {\"values\": ["
#define LAST_LINE "\n\"attrs\": [{\""

/* Returns the end of the text that matches @pattern, or NULL. */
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

static bool is_whole_node(const struct tokenizer *scan, int ret)
{
	return !ret && tokenizer_member(scan->tokens.at, "inputs");
}

/* A wrong guess leaves the text as it was, since the node is scanned again in a longer window. */
static int try_name(struct trace_reader *r, const char *name, const char *end)
{
	char *text = r->in.buffer + (name - r->in.buffer), *original = strndup(name, end - name);
	int ret;

	if (!original)
		return no_memory();
	tokenizer_replace_invalid_utf8(text, end);
	r->scan.raw = name;
	r->scan.raw_end = end;
	ret = tokenizer_scan(&r->scan, r->in.at);
	if (ret)
		memcpy(text, original, end - name);
	free(original);
	return ret;
}

/* Scans a node in the observer's own layout, which shows the end of any name. */
static int scan_observer_layout(struct trace_reader *r, const char *name, int ret)
{
	const char *stop = is_whole_node(&r->scan, ret) ? r->scan.at : r->in.end;
	const char *at = name + 1;
	int tries = 0;

	if (!ret && match(name + r->scan.tokens.at[NAME_TOKEN].length - 1, AFTER_NAME))
		return 0;
	for (; *at && at < stop && tries < ENDS_TRIED_MAX; at++) {
		if (*at == '\n' && match(at, LAST_LINE))
			return ret;
		/* A run of line breaks is matched once. */
		if (*at == '\n')
			at = skip_space(at) - 1;
		if (!match(at, AFTER_NAME))
			continue;
		tries++;
		ret = try_name(r, name, at);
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

/* Returns the name's opening quote in a node that failed to scan, if the scan got that far. */
static const char *find_name(const struct tokenizer *scan)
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
 * In any other layout, the name ends before the key that follows it in its schema. The search stays
 * inside the node, so that a node with other damage is not swallowed.
 */
static int scan_other_layout(struct trace_reader *r, int ret)
{
	const char *name = find_name(&r->scan), *at;

	if (!name)
		return ret;
	for (at = name + 1; *at && !starts_with(at, "\"inputs\":"); at++) {
		if (starts_with(at, "\", \"ctrl_deps\":") || starts_with(at, "\", \"id\":")) {
			r->scan.raw = name;
			r->scan.raw_end = at;
			return tokenizer_scan(&r->scan, r->in.at);
		}
	}
	/* Either the window is too short to tell, or the text may end inside the name. */
	if (!*at && ((at == r->in.end && !r->in.ended) || !strchr(name, '}')) && at > r->scan.at)
		r->scan.at = at;
	return ret;
}

int trace_scan_node(struct trace_reader *r)
{
	const char *name = r->by_observer ? match(r->in.at, BEFORE_NAME) : NULL;
	int ret = tokenizer_scan(&r->scan, r->in.at);

	if (ret == -ENOMEM)
		return ret;
	if (name && *name == '"')
		return scan_observer_layout(r, name, ret);
	/* A name with "} in it ends the node early. */
	return is_whole_node(&r->scan, ret) ? 0 : scan_other_layout(r, ret);
}

int trace_escape_name(struct trace_reader *r)
{
	struct text_pos at = trace_input_pos(&r->in, r->scan.raw);
	struct trace_edit edit = { at.byte, r->scan.raw_end + 1 - r->scan.raw };
	json_t *name = json_stringn(r->scan.raw + 1, edit.length - 2);
	char *escaped = json_to_text(name);

	edit.text = escaped ? trace_intern(r->trace, escaped) : NULL;
	json_decref(name);
	free(escaped);
	if (!edit.text || vec_push(&r->trace->edits, edit))
		return no_memory();
	if (++r->unescaped_names > NAME_WARNINGS_MAX)
		return 0;
	return trace_warn(r, POS_FORMAT ": a node's name is not escaped, and is read literally",
			  POS_ARGS(at));
}
