// SPDX-License-Identifier: MIT
/*
 * Parses the document one element at a time: a node, or a top-level key or value. An element is
 * scanned once the window holds all of it. The text is truncated if it is valid as far as it goes.
 * Trailing spaces and NULs are ignored in that test, since a crash leaves those.
 */
#include <stdarg.h>
#include <stdio.h>

#include "core/error.h"
#include "trace/read.h"

#define TRUNCATED 1 /* propagated like an error */
#define WARNING_MAX 256
#define BLANK_MAX (256 * MIB)
#define KEYS_MAX 4096
#define HEADER_MAX 256
#define SEPARATORS_MAX 4096

#define CLOSE_NODES "\n  ]\n}\n"
#define CLOSE_DOCUMENT "\n}\n"

static int fail_at(struct text_pos position, const char *problem)
{
	return fail(-EBADMSG, POS_FORMAT ": %s", POS_ARGS(position), problem);
}

int trace_fail_at(const struct trace_reader *r, const char *at, const char *problem)
{
	return fail_at(trace_input_pos(&r->in, at), problem);
}

int trace_warn(struct trace_reader *r, const char *format, ...)
{
	char line[WARNING_MAX];
	const char *kept;
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	kept = trace_intern(r->trace, line);
	return kept ? vec_push(&r->trace->warnings, kept) : no_memory();
}

/* Skips white space, and NULs too if @nuls. */
static int skip(struct trace_input *in, bool nuls)
{
	const struct text_pos start = in->position;

	for (;;) {
		const char *at = skip_space(in->at);
		int ret;

		while (nuls && !*at && at < in->end)
			at = skip_space(at + 1);
		trace_input_advance(in, at);
		if (in->position.byte - start.byte > BLANK_MAX)
			return fail(-EBADMSG,
				    POS_FORMAT ": spaces or NULs go on past the limit of %zu MiB",
				    POS_ARGS(start), BLANK_MAX / MIB);
		if (at < in->end || in->ended)
			return 0;
		ret = trace_input_fill(in);
		if (ret)
			return ret;
	}
}

/* Handles an unexpected byte at @at. Returns TRUNCATED if only spaces and NULs remain. */
static int unexpected(struct trace_reader *r, const char *at, const char *problem)
{
	struct text_pos position = trace_input_pos(&r->in, at);
	int ret;

	trace_input_advance(&r->in, at);
	ret = skip(&r->in, true);
	if (ret)
		return ret;
	if (r->in.at < r->in.end)
		return fail_at(position, problem);
	r->truncated_at = position;
	return TRUNCATED;
}

/* Consumes the next byte, which must be one of @choices, and stores it in *@found. */
static int expect(struct trace_reader *r, const char *choices, const char *problem, char *found)
{
	int ret = skip(&r->in, false);

	if (ret)
		return ret;
	*found = *r->in.at;
	if (!*found || !strchr(choices, *found))
		return unexpected(r, r->in.at, problem);
	trace_input_advance(&r->in, r->in.at + 1);
	return 0;
}

static void mark_complete(struct trace_reader *r, const char *closing)
{
	r->doc_end.complete_to = r->in.position;
	r->doc_end.closing = closing;
}

static int scan_element(struct trace_reader *r, bool node)
{
	int ret = skip(&r->in, false);

	while (!ret) {
		r->scan.raw = NULL;
		ret = node ? trace_scan_node(r) : tokenizer_scan(&r->scan, r->in.at);
		if (ret == -ENOMEM)
			break;
		if (r->scan.at < r->in.end || r->in.ended)
			return ret ? unexpected(r, r->scan.at, r->scan.problem) : 0;
		ret = trace_input_fill(&r->in);
	}
	return ret;
}

/* A process that was forked before the observer flushed the header writes it again. */
static int skip_header(struct trace_input *in, bool *found)
{
	static const char last[] = "\"nodes\": [";
	const char *at = NULL;
	int ret = 0;

	while (!ret && in->end - in->at < HEADER_MAX && !in->ended)
		ret = trace_input_fill(in);
	if (!ret && *in->at == '{' && starts_with(skip_space(in->at + 1), "\"schema\":"))
		at = memmem(in->at, min_u64(in->end - in->at, HEADER_MAX), last, strlen(last));
	if (at)
		trace_input_advance(in, at + strlen(last));
	*found = at;
	return ret;
}

/*
 * The observer writes a node and its comma separately, so threads and processes that share the file
 * can leave any number of commas between two nodes.
 */
static int skip_separators(struct trace_reader *r)
{
	const struct text_pos start = r->in.position;
	size_t commas = 0;

	for (int i = 0; i < SEPARATORS_MAX; i++) {
		bool header = false;
		int ret = skip(&r->in, false) ?: skip_header(&r->in, &header);

		if (ret)
			return ret;
		r->bad_separator |= header;
		if (!header && *r->in.at != ',')
			break;
		commas += !header;
		trace_input_advance(&r->in, r->in.at + !header);
	}
	r->bad_separator |= commas != (*r->in.at != ']' && r->parsed->nodes.count);
	if (r->bad_separator && *r->in.at && !r->first_bad_separator.line)
		r->first_bad_separator = start;
	return 0;
}

/* Moves to the next node, or else to the array's ']' and sets @done. */
static int find_node(struct trace_reader *r, bool *done)
{
	char comma;
	int ret = r->by_observer ? skip_separators(r) : skip(&r->in, false);

	*done = !ret && *r->in.at == ']';
	if (ret || *done || r->by_observer || !r->parsed->nodes.count)
		return ret;
	return expect(r, ",", "expected ',' or ']' after a node", &comma);
}

static void mark_nodes_end(struct trace_reader *r)
{
	r->doc_end.nodes = r->parsed->nodes.count;
	r->doc_end.nodes_end = r->in.position.byte;
	r->doc_end.bad_separator = r->bad_separator;
	r->bad_separator = false;
}

/* Reads from after the array's '[' to after its ']'. */
static int read_nodes(struct trace_reader *r)
{
	bool done;
	int ret;

	while (!(ret = find_node(r, &done)) && !done) {
		ret = scan_element(r, true) ?: trace_read_node(r);
		if (!ret && r->scan.raw)
			ret = trace_escape_name(r);
		if (ret)
			return ret;
		trace_input_advance(&r->in, r->scan.at);
		r->bad_separator = false;
		mark_nodes_end(r);
		mark_complete(r, CLOSE_NODES);
	}
	if (ret)
		return ret;
	mark_nodes_end(r);
	trace_input_advance(&r->in, r->in.at + 1);
	mark_complete(r, CLOSE_DOCUMENT);
	return 0;
}

static int read_array(struct trace_reader *r)
{
	char bracket;
	int ret = expect(r, "[", "expected an array of nodes", &bracket);

	if (ret)
		return ret;
	r->has_nodes = true;
	r->nodes_start = r->in.position.byte;
	mark_nodes_end(r);
	mark_complete(r, CLOSE_NODES);
	return read_nodes(r);
}

static int read_schema(struct trace_reader *r)
{
	const struct token *token = r->scan.tokens.at;
	char version[16];
	int ret;

	if (token->type != TOKEN_STRING)
		return trace_fail_at(r, token->at, "expected the schema's version, in quotes");
	ret = trace_read_string(r, token, &r->trace->info.schema);
	if (ret)
		return ret;
	snprintf(version, sizeof(version), "%.*s", (int)strcspn(r->trace->info.schema, "-"),
		 r->trace->info.schema);
	if (!starts_with(version, "1.") || strverscmp(version, "1.0.1") < 0)
		return trace_fail_at(r, token->at, "gmm reads the schemas from 1.0.1 to 1.1.1");
	if (strverscmp(version, "1.1.1") <= 0)
		return 0;
	return trace_warn(r, POS_FORMAT ": this schema is newer than 1.1.1, and is read as 1.1.1",
			  POS_ARGS(r->in.position));
}

static int read_member(struct trace_reader *r)
{
	const struct token *key;
	bool nodes, schema, format;
	char colon;
	int ret = scan_element(r, false);

	if (ret)
		return ret;
	key = r->scan.tokens.at;
	nodes = token_is(key, "nodes");
	schema = token_is(key, "schema");
	format = token_is(key, "gmm.format");
	r->by_observer |= token_is(key, "start_ts") && r->trace->info.schema && !r->has_nodes;
	if (key->type != TOKEN_STRING)
		return trace_fail_at(r, key->at, "expected a key in quotes");
	if (++r->keys > KEYS_MAX)
		return trace_fail_at(r, key->at, "the trace has too many keys" LIMIT_IS(KEYS_MAX));
	if (token_is(key, "traceEvents"))
		return trace_fail_at(r, key->at,
				     "this is a profiler's timeline, not an execution trace; "
				     "torch.profiler.ExecutionTraceObserver records one");
	if (nodes && r->has_nodes)
		return trace_fail_at(r, key->at, "the trace has \"nodes\" twice");
	trace_input_advance(&r->in, r->scan.at);

	ret = expect(r, ":", "expected ':'", &colon);
	if (!ret)
		ret = nodes ? read_array(r) : scan_element(r, false);
	if (!ret && schema)
		ret = read_schema(r);
	if (!ret && format && !token_is(r->scan.tokens.at, "1"))
		ret = fail(-EOPNOTSUPP, "its gmm.format is not \"1\", and needs a newer libgmm");
	if (ret)
		return ret;
	if (nodes)
		return 0;
	trace_input_advance(&r->in, r->scan.at);
	/* A truncated number looks complete. */
	if (r->scan.tokens.at->type < TOKEN_INTEGER)
		mark_complete(r, CLOSE_DOCUMENT);
	return 0;
}

/* Reads from after a member to after the document's '}'. */
static int read_other_members(struct trace_reader *r)
{
	char next;
	int ret;

	do
		ret = expect(r, ",}", "expected ',' or '}'", &next);
	while (!ret && next == ',' && !(ret = read_member(r)));
	return ret;
}

/* A forked process can keep writing after the end, and can end the document too. */
static int read_end(struct trace_reader *r)
{
	struct document_end complete;
	int ret;

	for (;;) {
		mark_complete(r, "\n");
		ret = skip(&r->in, false);
		if (ret || (r->in.at == r->in.end && !r->in.gzip_truncated))
			return ret;
		if (!r->by_observer || !r->has_nodes || (*r->in.at != ',' && *r->in.at != '{'))
			return unexpected(r, r->in.at, "expected nothing after the trace");
		complete = r->doc_end;
		r->written_after_end = r->bad_separator = true;
		ret = read_nodes(r) ?: read_other_members(r);
		if (ret) {
			r->doc_end = complete;
			return ret;
		}
	}
}

static int read_document(struct trace_reader *r)
{
	char next;
	int ret;

	if (starts_with(r->in.at, "\xff\xfe") || starts_with(r->in.at, "\xfe\xff"))
		return trace_fail_at(r, r->in.at, "this is UTF-16; save the trace as UTF-8");
	if (starts_with(r->in.at, "\xef\xbb\xbf"))
		trace_input_advance(&r->in, r->in.at + 3);
	ret = expect(r, "{", "expected an execution trace, which starts with '{'", &next);
	return ret ?: read_member(r) ?: read_other_members(r) ?: read_end(r);
}

static int finish_reading(struct trace_reader *r, bool truncated)
{
	struct gmm_trace *trace = r->trace;

	if (truncated && !r->has_nodes)
		return fail_at(r->truncated_at, r->in.length ?
							"the file ends before its nodes begin" :
							"the file is empty");
	if (!r->has_nodes || !trace->info.schema)
		return fail_at(r->doc_end.complete_to,
			       "this is not an execution trace: it lacks \"schema\" or \"nodes\"");
	trace->length = r->in.length;
	trace->crc = r->in.crc;
	return trace_fix_damage(r, truncated);
}

int trace_read(struct gmm_trace *trace, const char *path, struct parsed_trace *parsed)
{
	struct trace_reader r = { trace, parsed };
	int ret = trace_input_open(&r.in, path);

	if (!ret)
		ret = read_document(&r);
	if (ret >= 0)
		ret = finish_reading(&r, ret == TRUNCATED);
	if (!ret && r.in.regular && !(trace->path = realpath(path, NULL)) && errno == ENOMEM)
		ret = no_memory();
	trace_input_close(&r.in);
	free(r.scan.tokens.at);
	free(r.decoded.at);
	return ret;
}
