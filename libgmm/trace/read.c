// SPDX-License-Identifier: MIT
/*
 * The document is taken in pieces: a node, or a key or a value at the top. A piece is scanned
 * once the window holds all of it. The text is *cut off* if it is sound as far as it goes, where
 * spaces and NULs at its end do not count: a crash leaves those.
 */
#include <stdarg.h>
#include <stdio.h>

#include "core/error.h"
#include "trace/read.h"

#define CUT_OFF 1 /* returned like a failure */
#define WARNING_MAX 256
#define BLANK_MAX (256 * MIB)
#define KEYS_MAX 4096
#define HEADER_MAX 256
#define SEPARATORS_MAX 4096

#define CLOSE_NODES "\n  ]\n}\n"
#define CLOSE_DOCUMENT "\n}\n"

static int fail_at(struct position position, const char *problem)
{
	return fail(-EBADMSG, POSITION ": %s", POSITION_OF(position), problem);
}

int read_fail(const struct trace_reader *r, const char *at, const char *problem)
{
	return fail_at(text_position(&r->text, at), problem);
}

int read_warn(struct trace_reader *r, const char *format, ...)
{
	char line[WARNING_MAX];
	const char *kept;
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	kept = trace_keep(r->trace, line);
	return kept ? vec_push(&r->trace->warnings, kept) : no_memory();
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
	r->ending.whole = r->text.position;
	r->ending.closing = closing;
}

static int scan_piece(struct trace_reader *r, bool node)
{
	int ret = skip(&r->text, false);

	while (!ret) {
		r->scan.raw = NULL;
		ret = node ? scan_node(r) : tokenizer_scan(&r->scan, r->text.at);
		if (ret == -ENOMEM)
			break;
		if (r->scan.at < r->text.end || r->text.ended)
			return ret ? stumble(r, r->scan.at, r->scan.problem) : 0;
		ret = text_more(&r->text);
	}
	return ret;
}

/* A process that was forked before the header left the observer's buffer writes it again. */
static int skip_header(struct text *text, bool *found)
{
	static const char last[] = "\"nodes\": [";
	const char *at = NULL;
	int ret = 0;

	while (!ret && text->end - text->at < HEADER_MAX && !text->ended)
		ret = text_more(text);
	if (!ret && *text->at == '{' && starts_with(skip_space(text->at + 1), "\"schema\":"))
		at = memmem(text->at, min_u64(text->end - text->at, HEADER_MAX), last,
			    strlen(last));
	if (at)
		text_advance(text, at + strlen(last));
	*found = at;
	return ret;
}

/*
 * The observer writes a node and its comma apart, so threads and processes that share the file
 * can leave any number of commas between two nodes.
 */
static int skip_separators(struct trace_reader *r)
{
	const struct position start = r->text.position;
	size_t commas = 0;

	for (int i = 0; i < SEPARATORS_MAX; i++) {
		bool header = false;
		int ret = skip(&r->text, false) ?: skip_header(&r->text, &header);

		if (ret)
			return ret;
		r->bad_separator |= header;
		if (!header && *r->text.at != ',')
			break;
		commas += !header;
		text_advance(&r->text, r->text.at + !header);
	}
	r->bad_separator |= commas != (*r->text.at != ']' && r->outline->nodes.count);
	if (r->bad_separator && *r->text.at && !r->first_bad_separator.line)
		r->first_bad_separator = start;
	return 0;
}

/* Moves to the next node, or else to the array's ']' and sets @done. */
static int find_node(struct trace_reader *r, bool *done)
{
	char comma;
	int ret = r->by_observer ? skip_separators(r) : skip(&r->text, false);

	*done = !ret && *r->text.at == ']';
	if (ret || *done || r->by_observer || !r->outline->nodes.count)
		return ret;
	return expect(r, ",", "expected ',' or ']' after a node", &comma);
}

static void mark_nodes_end(struct trace_reader *r)
{
	r->ending.nodes = r->outline->nodes.count;
	r->ending.nodes_end = r->text.position.byte;
	r->ending.bad_separator = r->bad_separator;
	r->bad_separator = false;
}

/* From behind the array's '[' to behind its ']'. */
static int read_nodes(struct trace_reader *r)
{
	bool done;
	int ret;

	while (!(ret = find_node(r, &done)) && !done) {
		ret = scan_piece(r, true) ?: read_node(r);
		if (!ret && r->scan.raw)
			ret = mend_name(r);
		if (ret)
			return ret;
		text_advance(&r->text, r->scan.at);
		r->bad_separator = false;
		mark_nodes_end(r);
		mark_whole(r, CLOSE_NODES);
	}
	if (ret)
		return ret;
	mark_nodes_end(r);
	text_advance(&r->text, r->text.at + 1);
	mark_whole(r, CLOSE_DOCUMENT);
	return 0;
}

static int read_array(struct trace_reader *r)
{
	char bracket;
	int ret = expect(r, "[", "expected an array of nodes", &bracket);

	if (ret)
		return ret;
	r->has_nodes = true;
	r->nodes_start = r->text.position.byte;
	mark_nodes_end(r);
	mark_whole(r, CLOSE_NODES);
	return read_nodes(r);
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
	return read_warn(r, POSITION ": this schema is newer than 1.1.1, and is read like that",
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
	r->by_observer |= token_is(key, "start_ts") && r->trace->info.schema && !r->has_nodes;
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
		ret = nodes ? read_array(r) : scan_piece(r, false);
	if (!ret && schema)
		ret = read_schema(r);
	if (!ret && format && !token_is(r->scan.tokens.at, "1"))
		ret = fail(-EOPNOTSUPP, "its gmm.format is not \"1\", and needs a newer libgmm");
	if (ret)
		return ret;
	if (nodes)
		return 0;
	text_advance(&r->text, r->scan.at);
	/* A number that is cut off looks whole. */
	if (r->scan.tokens.at->type < TOKEN_INTEGER)
		mark_whole(r, CLOSE_DOCUMENT);
	return 0;
}

/* From behind a member to behind the document's '}'. */
static int read_other_members(struct trace_reader *r)
{
	char next;
	int ret;

	do
		ret = expect(r, ",}", "expected ',' or '}'", &next);
	while (!ret && next == ',' && !(ret = read_member(r)));
	return ret;
}

/* A forked process can go on writing after the end, and can end the document too. */
static int read_end(struct trace_reader *r)
{
	struct ending complete;
	int ret;

	for (;;) {
		mark_whole(r, "\n");
		ret = skip(&r->text, false);
		if (ret || (r->text.at == r->text.end && !r->text.gzip_cut))
			return ret;
		if (!r->by_observer || !r->has_nodes || (*r->text.at != ',' && *r->text.at != '{'))
			return stumble(r, r->text.at, "expected nothing after the trace");
		complete = r->ending;
		r->overrun = r->bad_separator = true;
		ret = read_nodes(r) ?: read_other_members(r);
		if (ret) {
			r->ending = complete;
			return ret;
		}
	}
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
	return ret ?: read_member(r) ?: read_other_members(r) ?: read_end(r);
}

static int conclude(struct trace_reader *r, bool cut)
{
	struct gmm_trace *trace = r->trace;

	if (cut && !r->has_nodes)
		return fail_at(r->cut, r->text.length ? "the file ends before its nodes begin" :
							"the file is empty");
	if (!r->has_nodes || !trace->info.schema)
		return fail_at(r->ending.whole,
			       "this is no execution trace: it lacks \"schema\" or \"nodes\"");
	trace->length = r->text.length;
	trace->crc = r->text.crc;
	return mend_document(r, cut);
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
