// SPDX-License-Identifier: MIT
/* Builds findings, and formats them for a terminal. */
#include <ctype.h>
#include <stdarg.h>

#include "doctor.h"

#define COLUMNS 80
#define CHECK_WIDTH 14
#define STATUS_WIDTH 9
#define INDENT 4

static const char *const status_names[] = { "ok", "absent", "limited", "failed" };

/* The result is escaped, so that a finding's text is safe to print anywhere. */
__attribute__((format(printf, 1, 0))) static json_t *format_json(const char *format, va_list list)
{
	char text[3 * PATH_MAX];

	vsnprintf(text, sizeof(text), format, list);
	return escaped_json(text);
}

json_t *finding(const char *check, enum status status, const char *cause, const char *summary, ...)
{
	json_t *made;
	va_list list;

	va_start(list, summary);
	made = json_pack("{s:s, s:s, s:s?, s:o, s:n, s:[], s:{}}", "check", check, "status",
			 status_names[status], "cause", cause, "summary",
			 format_json(summary, list), "consequence", "remedy", "facts");
	va_end(list);
	return or_exit(made);
}

void set_consequence(json_t *finding, const char *text)
{
	set_json(finding, "consequence", json_string(text));
}

void add_remedy(json_t *finding, const char *advice, const char *command, ...)
{
	json_t *step;
	va_list list;

	va_start(list, command);
	step = json_pack("{s:s, s:o}", "advice", advice, "command",
			 command ? format_json(command, list) : json_null());
	va_end(list);
	append_json(json_object_get(finding, "remedy"), step);
}

void set_fact(json_t *finding, const char *name, json_t *value)
{
	set_json(json_object_get(finding, "facts"), name, value);
}

json_t *bytes_json(uint64_t bytes)
{
	return bytes > INT64_MAX ? json_null() : json_integer(bytes);
}

static const char *text_of(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

bool has_failed(const json_t *finding)
{
	return !strcmp(text_of(finding, "status"), status_names[FAILED]);
}

const char *shell_quote(const char *word)
{
	static char buf[4 * PATH_MAX + 8];
	bool plain = *word;
	char *at = stpcpy(buf, "$'");

	for (const char *c = word; *c && c < word + PATH_MAX; c++) {
		unsigned char byte = *c;

		plain &= isalnum(byte) || strchr("+,-./:=@_", byte);
		if (isprint(byte) && !strchr("'\\", byte))
			*at++ = *c;
		else
			at += sprintf(at, "\\x%02x", byte);
	}
	memcpy(at, "'", sizeof("'"));
	if (plain)
		return word;
	return strchr(buf, '\\') ? buf : buf + 1;
}

/* In a command, a quoted string or a substitution is never split. */
static int word_length(const char *text, bool command)
{
	const char *at = text;

	for (; *at && *at != ' '; at++) {
		const char *end = command && strchr("'\"(", *at) ?
					  strchr(at + 1, *at == '(' ? ')' : *at) :
					  NULL;

		if (end)
			at = end;
	}
	return at - text;
}

/* Continues from column @indent, and wraps between words. A wrapped command can be pasted. */
static void print_wrapped(const char *text, int indent, bool command)
{
	const char *line_break = command ? " \\\n  " : "\n";
	int column = indent, spare = command ? 2 : 0;

	for (bool first = true; *text; first = false) {
		int length = word_length(text, command);

		if (!first && column + 1 + length + (text[length] ? spare : 0) > COLUMNS) {
			printf("%s%*s", line_break, indent, "");
			column = indent + spare;
		} else if (!first) {
			column += printf(" ");
		}
		column += printf("%.*s", length, text);
		text += length + !!text[length];
	}
	putchar('\n');
}

static void print_indented(const char *text, bool command)
{
	print_wrapped(text, printf("%*s", command ? INDENT + 2 : INDENT, ""), command);
}

void print_finding(const json_t *finding)
{
	int column = printf("%-*s%-*s", CHECK_WIDTH, text_of(finding, "check"), STATUS_WIDTH,
			    text_of(finding, "status"));
	json_t *step;
	size_t i;

	print_wrapped(text_of(finding, "summary"), column, false);
	if (!text_of(finding, "consequence"))
		return;
	print_indented(text_of(finding, "consequence"), false);
	json_array_foreach(json_object_get(finding, "remedy"), i, step) {
		print_indented(text_of(step, "advice"), false);
		if (text_of(step, "command"))
			print_indented(text_of(step, "command"), true);
	}
	putchar('\n');
}
