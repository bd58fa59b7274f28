// SPDX-License-Identifier: MIT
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

/* @separator is one character, or 0 for none. */
static void put_number(struct json_writer *w, uint64_t number, char separator)
{
	json_write_number(w, number);
	if (separator)
		json_write_bytes(w, &separator, 1);
}

/* A label can be any bytes, and gmm_escape() makes UTF-8 of them. */
static void put_escaped(struct json_writer *w, const char *label)
{
	size_t size = 4 * strlen(label) + 1;
	char small[256], *utf8 = size <= sizeof(small) ? small : malloc(size);

	w->failed |= !utf8;
	if (utf8) {
		gmm_escape(utf8, size, label);
		json_write_escaped(w, utf8);
	}
	if (utf8 != small)
		free(utf8);
}

/* Every item of a list is followed by a comma. This removes the last one. */
static void end_list(struct json_writer *w)
{
	if (!w->failed && w->text[w->length - 1] == ',')
		w->length--;
	json_write(w, "],");
}

/* The schema counts whole elements, also in an offset. */
static const struct gmm_tensor *expressible(const struct recorded_operand *m,
					    struct gmm_tensor *bytes)
{
	const struct gmm_tensor *t = &m->tensor;

	if (t->dtype < ARRAY_SIZE(type_names) && type_names[t->dtype] &&
	    !(t->offset & (gmm_dtype_bits(t->dtype) / 8 - 1)))
		return t;
	*bytes = (struct gmm_tensor){ t->id, t->offset, GMM_U8, 1, { m->extent }, { 1 } };
	return bytes;
}

static void put_value(struct json_writer *w, const struct recorded_operand *m,
		      const struct gmm_tensor *t)
{
	uint32_t itemsize = gmm_dtype_bits(t->dtype) / 8;

	json_write(w, "[");
	put_number(w, t->id, ',');
	if (!m->storage) {
		json_write(w, "0,0,0,0,\"\"],");
		return;
	}
	put_number(w, m->storage, ',');
	put_number(w, t->offset / itemsize, ',');
	put_number(w, gmm_tensor_count(t), ',');
	put_number(w, itemsize, ',');
	json_write(w, "\"");
	json_write(w, m->device);
	json_write(w, "\"],");
}

enum column {
	VALUES,
	SHAPES,
	TYPES,
	STRIDES,
};

static void put_operand(struct json_writer *w, const struct recorded_operand *m, enum column column)
{
	struct gmm_tensor bytes;
	const struct gmm_tensor *t = expressible(m, &bytes);

	if (column == VALUES) {
		put_value(w, m, t);
	} else if (column == TYPES) {
		json_write(w, "\"Tensor(");
		json_write(w, m->storage ? type_names[t->dtype] : "nullptr (uninitialized)");
		json_write(w, ")\",");
	} else {
		json_write_dims(w, m->storage ? t->ndim : 0,
				column == SHAPES ? t->shape : t->strides);
		json_write(w, ",");
	}
}

static void put_label(struct json_writer *w, const char *label, enum column column)
{
	if (column != VALUES) {
		json_write(w, column == TYPES ? "\"String\"," : "[],");
		return;
	}
	json_write(w, "\"");
	put_escaped(w, label);
	json_write(w, "\",");
}

static void put_side(struct json_writer *w, const struct recorded_call *call, bool outputs)
{
	static const char *const keys[] = { "{\"values\":[", "\"shapes\":[", "\"types\":[",
					    "\"strides\":[" };

	for (enum column column = VALUES; column <= STRIDES; column++) {
		json_write(w, keys[column]);
		for (size_t i = 0; i < call->count; i++)
			if (outputs ? call->operands[i].output : call->operands[i].input)
				put_operand(w, &call->operands[i], column);
		if (call->label && !outputs)
			put_label(w, call->label, column);
		end_list(w);
	}
	w->length -= !w->failed;
	json_write(w, "}");
}

#define ATTR(name, type) "{\"name\":\"" name "\",\"type\":\"" type "\",\"value\":"

static void begin_node(struct json_writer *w, uint64_t node)
{
	json_write(w, node == PROCESS_NODE ? "\n{\"id\":" : ",\n{\"id\":");
	put_number(w, node, ',');
	json_write(w, "\"name\":\"");
}

/* Readers treat a node without an op_schema as an annotation. */
static void end_node(struct json_writer *w, uint64_t parent, uint64_t tid,
		     const struct recorded_call *call)
{
	json_write(w, "\",\"ctrl_deps\":");
	put_number(w, parent, ',');
	json_write(w, "\"inputs\":");
	put_side(w, call, false);
	json_write(w, ",\"outputs\":");
	put_side(w, call, true);
	json_write(w, ",\"attrs\":[" ATTR("rf_id", "uint64") "0},");
	json_write(w, ATTR("fw_parent", "uint64") "0}," ATTR("seq_id", "int64") "-1},");
	json_write(w, ATTR("scope", "uint64"));
	put_number(w, call->name ? SCOPE_FUNCTION : SCOPE_USER, '}');
	json_write(w, "," ATTR("tid", "uint64"));
	put_number(w, tid, '}');
	json_write(w, "," ATTR("fw_tid", "uint64") "0}," ATTR("op_schema", "string") "\"");
	if (call->name) {
		json_write(w, "gmm::");
		json_write(w, call->name);
		json_write(w, "(...) -> ...");
	}
	json_write(w, "\"}," ATTR("kernel_backend", "string") "\"\"},");
	json_write(w, ATTR("kernel_file", "string") "\"\"}]}");
}

static void put_milliseconds(struct json_writer *w, char separator)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	put_number(w, now.tv_sec * 1000 + now.tv_nsec / 1000000, separator);
}

void record_format_head(struct json_writer *w)
{
	time_t now = time(NULL);
	char date[32] = "";
	struct tm local;

	if (localtime_r(&now, &local))
		strftime(date, sizeof(date), "%F %T", &local);
	json_write(w, "{\"schema\":\"1.1.1-chakra.0.0.4\",\"gmm.format\":\"1\",\"pid\":");
	put_number(w, getpid(), ',');
	json_write(w, "\"time\":\"");
	json_write(w, date);
	json_write(w, "\",\"start_ts\":");
	put_milliseconds(w, ',');
	json_write(w, "\"nodes\":[");

	/* PyTorch writes the root last. Writing it first keeps it in a truncated trace too. */
	begin_node(w, PROCESS_NODE);
	json_write(w, "[pytorch|profiler|execution_trace|process]");
	end_node(w, PROCESS_NODE, 0, &(struct recorded_call){});
}

void record_format_thread(struct json_writer *w, struct recorded_thread thread)
{
	begin_node(w, thread.node);
	json_write(w, "[pytorch|profiler|execution_trace|thread]");
	end_node(w, PROCESS_NODE, thread.number, &(struct recorded_call){});
}

void record_format_call(struct json_writer *w, uint64_t node, struct recorded_thread thread,
			const struct recorded_call *call)
{
	begin_node(w, node);
	json_write(w, "gmm::");
	json_write(w, call->name);
	if (call->kernel) {
		json_write(w, "::");
		put_escaped(w, call->kernel);
	}
	end_node(w, thread.node, thread.number, call);
}

void record_format_tail(struct json_writer *w)
{
	json_write(w, "\n],\"finish_ts\":");
	put_milliseconds(w, '}');
	json_write(w, "\n");
}
