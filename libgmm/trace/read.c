// SPDX-License-Identifier: MIT
/*
 * The document is taken in pieces: a node, or a key or a value at the top. A piece is scanned
 * once the window holds all of it. The text is *cut off* if it is sound as far as it goes, where
 * spaces and NULs at its end do not count: a crash leaves those.
 */
#include <stdarg.h>
#include <stdio.h>

#include "core/error.h"
#include "file/json.h"
#include "trace/read.h"

#define CUT_OFF 1 /* returned like a failure */
#define NAME_WARNINGS_MAX 10
#define WARNING_MAX 256
#define BLANK_MAX (256 * MIB)
#define KEYS_MAX 4096

static int fail_at(struct position position, const char *problem)
{
	return fail(-EBADMSG, POSITION ": %s", POSITION_OF(position), problem);
}

int read_fail(const struct trace_reader *r, const char *at, const char *problem)
{
	return fail_at(text_position(&r->text, at), problem);
}

static __printf(2, 3) int warn(struct gmm_trace *trace, const char *format, ...)
{
	char line[WARNING_MAX];
	const char *kept;
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	kept = trace_keep(trace, line);
	return kept ? vec_push(&trace->warnings, kept) : no_memory();
}

/* Moves to the next byte that is no space, nor a NUL if @nuls, or else to the end. */
static int skip(struct text *text, bool nuls)
{
	const struct position start = text->position;

	for (;;) {
		const char *at = skip_space(text->at);
		int ret;

		while (nuls && !*at && at < text->end)
			at = skip_space(at + 1);
		text_advance(text, at);
		if (text->position.byte - start.byte > BLANK_MAX)
			return fail(-EBADMSG,
				    POSITION ": spaces or NULs go on past the limit of %zu MiB",
				    POSITION_OF(start), BLANK_MAX / MIB);
		if (at < text->end || text->ended)
			return 0;
		ret = text_more(text);
		if (ret)
			return ret;
	}
}

/* The byte at @at does not belong there. */
static int stumble(struct trace_reader *r, const char *at, const char *problem)
{
	struct position position = text_position(&r->text, at);
	int ret;

	text_advance(&r->text, at);
	ret = skip(&r->text, true);
	if (ret)
		return ret;
	if (r->text.at < r->text.end)
		return fail_at(position, problem);
	r->cut = position;
	return CUT_OFF;
}

/* Takes the next byte if it is one of @choices, and says which. */
static int expect(struct trace_reader *r, const char *choices, const char *problem, char *found)
{
	int ret = skip(&r->text, false);

	if (ret)
		return ret;
	*found = *r->text.at;
	if (!*found || !strchr(choices, *found))
		return stumble(r, r->text.at, problem);
	text_advance(&r->text, r->text.at + 1);
	return 0;
}

static void mark_whole(struct trace_reader *r, const char *closing)
{
	r->whole = r->text.position;
	r->closing = closing;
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

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

/*
 * PyTorch writes a name as it is, so only the key that it writes next tells where the name ends.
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

static int scan_piece(struct trace_reader *r, bool node)
{
	int ret = skip(&r->text, false);

	while (!ret) {
		r->scan.raw = NULL;
		ret = scan_value(&r->scan, r->text.at);
		/* A name with "} in it ends the node early. */
		if (node && (ret ? ret == -EBADMSG : !token_member(r->scan.tokens.at, "inputs")))
			ret = scan_with_raw_name(r, ret);
		if (ret == -ENOMEM)
			break;
		if (r->scan.at < r->text.end || r->text.ended)
			return ret ? stumble(r, r->scan.at, r->scan.problem) : 0;
		ret = text_more(&r->text);
	}
	return ret;
}

static int mend_name(struct trace_reader *r)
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
	return warn(r->trace, POSITION ": a node's name is not escaped, and is taken as it stands",
		    POSITION_OF(at));
}

static int read_nodes(struct trace_reader *r)
{
	char next;
	int ret = expect(r, "[", "expected an array of nodes", &next);

	if (ret)
		return ret;
	r->has_nodes = true;
	mark_whole(r, "\n  ]\n}\n");
	ret = skip(&r->text, false);
	if (!ret && *r->text.at == ']')
		return expect(r, "]", NULL, &next);
	while (!ret && next != ']') {
		ret = scan_piece(r, true);
		if (!ret)
			ret = read_node(r);
		if (!ret && r->scan.raw)
			ret = mend_name(r);
		if (ret)
			break;
		text_advance(&r->text, r->scan.at);
		mark_whole(r, r->closing);
		ret = expect(r, ",]", "expected ',' or ']' after a node", &next);
	}
	return ret;
}

static int read_schema(struct trace_reader *r)
{
	const struct token *token = r->scan.tokens.at;
	char version[16];
	int ret;

	if (token->type != TOKEN_STRING)
		return read_fail(r, token->at, "expected the schema's version, in quotes");
	ret = read_string(r, token, &r->trace->info.schema);
	if (ret)
		return ret;
	snprintf(version, sizeof(version), "%.*s", (int)strcspn(r->trace->info.schema, "-"),
		 r->trace->info.schema);
	if (!starts_with(version, "1.") || strverscmp(version, "1.0.1") < 0)
		return read_fail(r, token->at, "gmm reads the schemas from 1.0.1 to 1.1.1");
	if (strverscmp(version, "1.1.1") <= 0)
		return 0;
	return warn(r->trace, POSITION ": this schema is newer than 1.1.1, and is read like that",
		    POSITION_OF(r->text.position));
}

static int read_member(struct trace_reader *r)
{
	const struct token *key;
	bool nodes, schema, format;
	char colon;
	int ret = scan_piece(r, false);

	if (ret)
		return ret;
	key = r->scan.tokens.at;
	nodes = token_is(key, "nodes");
	schema = token_is(key, "schema");
	format = token_is(key, "gmm.format");
	if (key->type != TOKEN_STRING)
		return read_fail(r, key->at, "expected a key in quotes");
	if (++r->keys > KEYS_MAX)
		return read_fail(r, key->at, "the trace has too many keys" LIMIT_IS(KEYS_MAX));
	if (token_is(key, "traceEvents"))
		return read_fail(r, key->at,
				 "this is a profiler's timeline, not an execution trace; "
				 "torch.profiler.ExecutionTraceObserver records one");
	if (nodes && r->has_nodes)
		return read_fail(r, key->at, "the trace has \"nodes\" twice");
	text_advance(&r->text, r->scan.at);

	ret = expect(r, ":", "expected ':'", &colon);
	if (!ret)
		ret = nodes ? read_nodes(r) : scan_piece(r, false);
	if (!ret && schema)
		ret = read_schema(r);
	if (!ret && format && !token_is(r->scan.tokens.at, "1"))
		ret = fail(-EOPNOTSUPP, "its gmm.format is not \"1\", and needs a newer libgmm");
	if (ret)
		return ret;
	if (!nodes)
		text_advance(&r->text, r->scan.at);
	/* A number that is cut off looks whole. */
	if (nodes || r->scan.tokens.at->type < TOKEN_INTEGER)
		mark_whole(r, "\n}\n");
	return 0;
}

static int read_end(struct trace_reader *r)
{
	int ret;

	mark_whole(r, "\n");
	ret = skip(&r->text, false);
	if (!ret && (r->text.at < r->text.end || r->text.gzip_cut))
		return stumble(r, r->text.at, "expected nothing after the trace");
	return ret;
}

static int read_document(struct trace_reader *r)
{
	char next;
	int ret;

	if (starts_with(r->text.at, "\xff\xfe") || starts_with(r->text.at, "\xfe\xff"))
		return read_fail(r, r->text.at, "this is UTF-16; save the trace as UTF-8");
	if (starts_with(r->text.at, "\xef\xbb\xbf"))
		text_advance(&r->text, r->text.at + 3);
	ret = expect(r, "{", "expected an execution trace, which starts with '{'", &next);
	while (!ret && next != '}') {
		ret = read_member(r);
		if (!ret)
			ret = expect(r, ",}", "expected ',' or '}'", &next);
	}
	return ret ? ret : read_end(r);
}

static int mend_end(struct trace_reader *r)
{
	const struct edit edit = { r->whole.byte, r->text.length - r->whole.byte, r->closing };
	const size_t count = r->outline->nodes.count;

	if (vec_push(&r->trace->edits, edit))
		return -ENOMEM;
	return warn(r->trace, POSITION ": the file is cut off after %zu whole node%s",
		    POSITION_OF(r->cut), count, count == 1 ? "" : "s");
}

static int conclude(struct trace_reader *r, bool cut)
{
	struct gmm_trace *trace = r->trace;
	int ret = 0;

	if (cut && !r->has_nodes)
		return fail_at(r->cut, r->text.length ? "the file ends before its nodes begin" :
							"the file is empty");
	if (!r->has_nodes || !trace->info.schema)
		return fail_at(r->whole,
			       "this is no execution trace: it lacks \"schema\" or \"nodes\"");
	if (r->raw_names > NAME_WARNINGS_MAX)
		ret = warn(trace, "in all, %" PRIu64 " names are not escaped", r->raw_names);
	trace->info.nodes = r->outline->nodes.count;
	trace->length = r->text.length;
	trace->crc = r->text.crc;
	return !ret && cut ? mend_end(r) : ret;
}

int trace_read(struct gmm_trace *trace, const char *path, struct outline *outline)
{
	struct trace_reader r = { trace, outline };
	int ret = text_open(&r.text, path);

	if (!ret)
		ret = read_document(&r);
	if (ret >= 0)
		ret = conclude(&r, ret == CUT_OFF);
	if (!ret && r.text.regular && !(trace->path = realpath(path, NULL)) && errno == ENOMEM)
		ret = no_memory();
	text_close(&r.text);
	free(r.scan.tokens.at);
	free(r.decoded.at);
	return ret;
}
