// SPDX-License-Identifier: MIT
/* This runs for every call that is recorded, and printf() or jansson would be most of its cost. */
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "trace/record/node.h"

#define SCOPE_FUNCTION 0
#define SCOPE_USER 7

/* As PyTorch spells them. A tensor of any other dtype is recorded as its bytes. */
static const char *const type_names[] = {
	[GMM_BOOL] = "bool",
	[GMM_U8] = "unsigned char",
	[GMM_I8] = "signed char",
	[GMM_F8_E5M2] = "c10::Float8_e5m2",
	[GMM_F8_E4M3] = "c10::Float8_e4m3fn",
	[GMM_F8_E8M0] = "c10::Float8_e8m0fnu",
	[GMM_F8_E4M3FNUZ] = "c10::Float8_e4m3fnuz",
	[GMM_F8_E5M2FNUZ] = "c10::Float8_e5m2fnuz",
	[GMM_I16] = "short int",
	[GMM_U16] = "short unsigned int",
	[GMM_F16] = "c10::Half",
	[GMM_BF16] = "c10::BFloat16",
	[GMM_I32] = "int",
	[GMM_U32] = "unsigned int",
	[GMM_F32] = "float",
	[GMM_C64] = "c10::complex<float>",
	[GMM_F64] = "double",
	[GMM_I64] = "long int",
	[GMM_U64] = "long unsigned int",
};

static noinline bool enlarge(struct draft_text *text, size_t more)
{
	size_t room = 2 * (text->length + more);
	char *at = realloc(text->at, room);

	if (!at) {
		text->failed = true;
		return false;
	}
	text->at = at;
	text->room = room;
	return true;
}

static inline bool make_room(struct draft_text *text, size_t more)
{
	return likely(more < text->room - text->length) || enlarge(text, more);
}

static inline __attribute__((always_inline)) void put(struct draft_text *text, const char *words)
{
	size_t length = strlen(words);

	if (!make_room(text, length))
		return;
	memcpy(text->at + text->length, words, length + 1);
	text->length += length;
}

/* @behind is one character, or 0 for none. */
static void put_number(struct draft_text *text, uint64_t number, char behind)
{
	size_t digits = 1;
	char *end;

	for (uint64_t rest = number; rest >= 10; rest /= 10)
		digits++;
	if (!make_room(text, digits + 1))
		return;
	end = text->at + text->length + digits;
	*end = behind;
	text->length += digits + !!behind;
	for (; digits--; number /= 10)
		*--end = '0' + number % 10;
}

/* What gmm_escape() gives is valid UTF-8 without controls, so JSON objects to two characters. */
static void put_escaped(struct draft_text *text, const char *words)
{
	size_t most = 4 * strlen(words) + 1;
	char *to, *from;

	if (!make_room(text, 2 * most))
		return;
	to = text->at + text->length;
	from = to + most;
	for (gmm_escape(from, most, words); *from; *to++ = *from++)
		if (*from == '"' || *from == '\\')
			*to++ = '\\';
	text->length = to - text->at;
}

/* Every item of a list is followed by a comma, and this takes the last one back. */
static void end_list(struct draft_text *text)
{
	if (!text->failed && text->at[text->length - 1] == ',')
		text->length--;
	put(text, "],");
}

static void put_dims(struct draft_text *text, uint32_t ndim, const int64_t *dims)
{
	put(text, "[");
	for (uint32_t i = 0; i < ndim; i++)
		put_number(text, dims[i], ',');
	end_list(text);
}

/* The schema counts whole elements, also in an offset. */
static const struct gmm_tensor *expressible(const struct mention *m, struct gmm_tensor *bytes)
{
	const struct gmm_tensor *t = &m->tensor;

	if (t->dtype < ARRAY_SIZE(type_names) && type_names[t->dtype] &&
	    !(t->offset & (gmm_dtype_bits(t->dtype) / 8 - 1)))
		return t;
	*bytes = (struct gmm_tensor){ t->id, t->offset, GMM_U8, 1, { m->extent }, { 1 } };
	return bytes;
}

static void put_value(struct draft_text *text, const struct mention *m, const struct gmm_tensor *t)
{
	uint32_t itemsize = gmm_dtype_bits(t->dtype) / 8;

	put(text, "[");
	put_number(text, t->id, ',');
	if (!m->storage) {
		put(text, "0,0,0,0,\"\"],");
		return;
	}
	put_number(text, m->storage, ',');
	put_number(text, t->offset / itemsize, ',');
	put_number(text, gmm_tensor_count(t), ',');
	put_number(text, itemsize, ',');
	put(text, "\"");
	put(text, m->device);
	put(text, "\"],");
}

enum column {
	VALUES,
	SHAPES,
	TYPES,
	STRIDES,
};

static void put_mention(struct draft_text *text, const struct mention *m, enum column column)
{
	struct gmm_tensor bytes;
	const struct gmm_tensor *t = expressible(m, &bytes);

	if (column == VALUES) {
		put_value(text, m, t);
	} else if (column == TYPES) {
		put(text, "\"Tensor(");
		put(text, m->storage ? type_names[t->dtype] : "nullptr (uninitialized)");
		put(text, ")\",");
	} else {
		put_dims(text, m->storage ? t->ndim : 0, column == SHAPES ? t->shape : t->strides);
	}
}

static void put_label(struct draft_text *text, const char *label, enum column column)
{
	if (column != VALUES) {
		put(text, column == TYPES ? "\"String\"," : "[],");
		return;
	}
	put(text, "\"");
	put_escaped(text, label);
	put(text, "\",");
}

static void put_side(struct draft_text *text, const struct recorded_call *call, bool outputs)
{
	static const char *const keys[] = { "{\"values\":[", "\"shapes\":[", "\"types\":[",
					    "\"strides\":[" };

	for (enum column column = VALUES; column <= STRIDES; column++) {
		put(text, keys[column]);
		for (size_t i = 0; i < call->count; i++)
			if (outputs ? call->mentions[i].output : call->mentions[i].input)
				put_mention(text, &call->mentions[i], column);
		if (call->label && !outputs)
			put_label(text, call->label, column);
		end_list(text);
	}
	text->length -= !text->failed;
	put(text, "}");
}

#define ATTR(name, type) "{\"name\":\"" name "\",\"type\":\"" type "\",\"value\":"

static void begin_node(struct draft_text *text, uint64_t node)
{
	put(text, node == PROCESS_NODE ? "\n{\"id\":" : ",\n{\"id\":");
	put_number(text, node, ',');
	put(text, "\"name\":\"");
}

/* Readers take a node without an op_schema for an annotation. */
static void end_node(struct draft_text *text, uint64_t parent, uint64_t tid,
		     const struct recorded_call *call)
{
	put(text, "\",\"ctrl_deps\":");
	put_number(text, parent, ',');
	put(text, "\"inputs\":");
	put_side(text, call, false);
	put(text, ",\"outputs\":");
	put_side(text, call, true);
	put(text, ",\"attrs\":[" ATTR("rf_id", "uint64") "0},");
	put(text, ATTR("fw_parent", "uint64") "0}," ATTR("seq_id", "int64") "-1},");
	put(text, ATTR("scope", "uint64"));
	put_number(text, call->name ? SCOPE_FUNCTION : SCOPE_USER, '}');
	put(text, "," ATTR("tid", "uint64"));
	put_number(text, tid, '}');
	put(text, "," ATTR("fw_tid", "uint64") "0}," ATTR("op_schema", "string") "\"");
	if (call->name) {
		put(text, "gmm::");
		put(text, call->name);
		put(text, "(...) -> ...");
	}
	put(text, "\"}," ATTR("kernel_backend", "string") "\"\"},");
	put(text, ATTR("kernel_file", "string") "\"\"}]}");
}

static void put_milliseconds(struct draft_text *text, char behind)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	put_number(text, now.tv_sec * 1000 + now.tv_nsec / 1000000, behind);
}

void word_head(struct draft_text *text)
{
	time_t now = time(NULL);
	char date[32] = "";
	struct tm local;

	if (localtime_r(&now, &local))
		strftime(date, sizeof(date), "%F %T", &local);
	put(text, "{\"schema\":\"1.1.1-chakra.0.0.4\",\"gmm.format\":\"1\",\"pid\":");
	put_number(text, getpid(), ',');
	put(text, "\"time\":\"");
	put(text, date);
	put(text, "\",\"start_ts\":");
	put_milliseconds(text, ',');
	put(text, "\"nodes\":[");

	/* PyTorch writes the root last. Here a trace that is cut off has it too. */
	begin_node(text, PROCESS_NODE);
	put(text, "[pytorch|profiler|execution_trace|process]");
	end_node(text, PROCESS_NODE, 0, &(struct recorded_call){});
}

void word_thread(struct draft_text *text, struct recorded_thread thread)
{
	begin_node(text, thread.node);
	put(text, "[pytorch|profiler|execution_trace|thread]");
	end_node(text, PROCESS_NODE, thread.number, &(struct recorded_call){});
}

void word_call(struct draft_text *text, uint64_t node, struct recorded_thread thread,
	       const struct recorded_call *call)
{
	begin_node(text, node);
	put(text, "gmm::");
	put(text, call->name);
	if (call->kernel) {
		put(text, "::");
		put_escaped(text, call->kernel);
	}
	end_node(text, thread.node, thread.number, call);
}

void word_tail(struct draft_text *text)
{
	put(text, "\n],\"finish_ts\":");
	put_milliseconds(text, '}');
	put(text, "\n");
}
