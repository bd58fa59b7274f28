// SPDX-License-Identifier: MIT
/* The pickle machine, for the opcodes that Python writes under protocols 2 to 5. */
#include <string.h>

#include "checkpoint/torch/pickle.h"

#define PROTOCOL_MIN 2
#define PROTOCOL_MAX 5
#define STACK_START 64

/* The names are those of Python's pickletools. */
enum pickle_opcode {
	OP_MARK = '(',
	OP_EMPTY_TUPLE = ')',
	OP_STOP = '.',
	OP_POP = '0',
	OP_POP_MARK = '1',
	OP_BINBYTES = 'B',
	OP_SHORT_BINBYTES = 'C',
	OP_BINFLOAT = 'G',
	OP_INT = 'I',
	OP_BININT = 'J',
	OP_BININT1 = 'K',
	OP_BININT2 = 'M',
	OP_NONE = 'N',
	OP_BINPERSID = 'Q',
	OP_REDUCE = 'R',
	OP_BINSTRING = 'T',
	OP_SHORT_BINSTRING = 'U',
	OP_BINUNICODE = 'X',
	OP_EMPTY_LIST = ']',
	OP_APPEND = 'a',
	OP_BUILD = 'b',
	OP_GLOBAL = 'c',
	OP_APPENDS = 'e',
	OP_BINGET = 'h',
	OP_LONG_BINGET = 'j',
	OP_OBJ = 'o',
	OP_BINPUT = 'q',
	OP_LONG_BINPUT = 'r',
	OP_SETITEM = 's',
	OP_TUPLE = 't',
	OP_SETITEMS = 'u',
	OP_EMPTY_DICT = '}',
	OP_PROTO = 0x80,
	OP_NEWOBJ = 0x81,
	OP_TUPLE1 = 0x85,
	OP_TUPLE2 = 0x86,
	OP_TUPLE3 = 0x87,
	OP_NEWTRUE = 0x88,
	OP_NEWFALSE = 0x89,
	OP_LONG1 = 0x8a,
	OP_LONG4 = 0x8b,
	OP_SHORT_BINUNICODE = 0x8c,
	OP_BINUNICODE8 = 0x8d,
	OP_BINBYTES8 = 0x8e,
	OP_EMPTY_SET = 0x8f,
	OP_ADDITEMS = 0x90,
	OP_FROZENSET = 0x91,
	OP_NEWOBJ_EX = 0x92,
	OP_STACK_GLOBAL = 0x93,
	OP_MEMOIZE = 0x94,
	OP_FRAME = 0x95,
	OP_BYTEARRAY8 = 0x96,
};

/* The bytes of the little-endian number that follows an opcode. */
static const uint8_t operand_sizes[256] = {
	[OP_PROTO] = 1,
	[OP_FRAME] = 8,
	[OP_BININT] = 4,
	[OP_BININT1] = 1,
	[OP_BININT2] = 2,
	[OP_LONG1] = 1,
	[OP_LONG4] = 4,
	[OP_BINFLOAT] = 8,
	[OP_SHORT_BINSTRING] = 1,
	[OP_BINSTRING] = 4,
	[OP_SHORT_BINUNICODE] = 1,
	[OP_BINUNICODE] = 4,
	[OP_BINUNICODE8] = 8,
	[OP_SHORT_BINBYTES] = 1,
	[OP_BINBYTES] = 4,
	[OP_BINBYTES8] = 8,
	[OP_BYTEARRAY8] = 8,
	[OP_BINGET] = 1,
	[OP_LONG_BINGET] = 4,
	[OP_BINPUT] = 1,
	[OP_LONG_BINPUT] = 4,
};

struct pickle_machine {
	struct pickle *pickle;
	size_t at;
	VEC(uint32_t) stack;
	VEC(uint32_t) marks; /* heights of the stack */
	VEC(uint32_t) memo; /* values plus 1; its count is that of the slots in use */
};

static int damaged(const char *why)
{
	return fail(-EBADMSG, "%s", why);
}

static uint64_t little_endian(const char *bytes, size_t size)
{
	uint64_t number = 0;

	while (size--)
		number = number << 8 | (uint8_t)bytes[size];
	return number;
}

static size_t above_mark(const struct pickle_machine *m)
{
	return m->stack.count - (m->marks.count ? m->marks.at[m->marks.count - 1] : 0);
}

static int need(const struct pickle_machine *m, size_t count)
{
	return above_mark(m) < count ? damaged("an opcode lacks its operands") : 0;
}

static uint32_t pop(struct pickle_machine *m)
{
	return m->stack.at[--m->stack.count];
}

/* Removes the last mark, and leaves the *@count values above it. */
static int pop_mark(struct pickle_machine *m, size_t *count)
{
	if (!m->marks.count)
		return damaged("an opcode lacks its mark");
	*count = above_mark(m);
	m->marks.count--;
	return 0;
}

static int push(struct pickle_machine *m, struct pickle_value value)
{
	return vec_push(&m->stack, m->pickle->values.count) ?: vec_push(&m->pickle->values, value);
}

static int push_int(struct pickle_machine *m, enum pickle_type type, int64_t integer)
{
	return push(m, (struct pickle_value){ type, .integer = integer });
}

static int push_float(struct pickle_machine *m, uint64_t swapped)
{
	struct pickle_value value = { PICKLE_FLOAT };

	memcpy(&value.real, &(uint64_t){ __builtin_bswap64(swapped) }, sizeof(value.real));
	return push(m, value);
}

static int push_text(struct pickle_machine *m, enum pickle_type type, uint64_t length)
{
	if (length > m->pickle->size - m->at)
		return PICKLE_TRUNCATED;
	m->at += length;
	return push(m, (struct pickle_value){ type, .at = m->at - length, .length = length });
}

static int push_long(struct pickle_machine *m, uint64_t length)
{
	const char *bytes = m->pickle->bytes + m->at;
	uint64_t number;

	if (length > sizeof(number) || length > m->pickle->size - m->at)
		return push_text(m, PICKLE_BIG_INT, length);
	m->at += length;
	number = little_endian(bytes, length);
	if (length && length < sizeof(number) && (bytes[length - 1] & 0x80))
		number |= UINT64_MAX << 8 * length;
	return push_int(m, PICKLE_INT, (int64_t)number);
}

static int push_line(struct pickle_machine *m)
{
	const char *start = m->pickle->bytes + m->at;
	const char *end = memchr(start, '\n', m->pickle->size - m->at);
	int ret = end ? push_text(m, PICKLE_STRING, end - start) : PICKLE_TRUNCATED;

	m->at += !ret;
	return ret;
}

/* Python 2 writes an int of more than 32 bits in decimal. */
static int push_decimal(struct pickle_machine *m)
{
	const size_t start = m->at;
	char digits[24] = "", *end;
	int ret = push_line(m);
	int64_t number;

	if (ret)
		return ret;
	pop(m);
	memcpy(digits, m->pickle->bytes + start, min_u64(m->at - start, sizeof(digits) - 1));
	number = strtoll(digits, &end, 10);
	return *end == '\n' ? push_int(m, PICKLE_INT, number) : damaged("an integer is invalid");
}

/* Moves the top @count values into the value @index. */
static int move_items(struct pickle_machine *m, uint32_t index, size_t count)
{
	struct pickle *p = m->pickle;
	struct pickle_value *to = pickle_at(p, index);

	if (vec_reserve(&p->cells, p->cells.count + count))
		return -ENOMEM;
	m->stack.count -= count;
	for (size_t i = 0; i < count; i++) {
		const uint32_t cell = p->cells.count++;

		p->cells.at[cell] = (struct pickle_cell){ m->stack.at[m->stack.count + i] };
		*(to->count++ ? &p->cells.at[to->last].next : &to->first) = cell;
		to->last = cell;
	}
	return 0;
}

static int pack(struct pickle_machine *m, enum pickle_type type, size_t count)
{
	const uint32_t index = m->pickle->values.count;
	int ret = need(m, count) ?: vec_push(&m->pickle->values, (struct pickle_value){ type });

	if (!ret)
		ret = move_items(m, index, count);
	return ret ?: vec_push(&m->stack, index);
}

/* Adds the top @count values to the one below them. */
static int extend(struct pickle_machine *m, size_t count, bool keyed)
{
	int ret = need(m, count + 1);
	struct pickle_value *to;
	uint32_t index;

	if (ret)
		return ret;
	index = m->stack.at[m->stack.count - count - 1];
	to = pickle_at(m->pickle, index);
	if (to->type == PICKLE_OBJECT && !to->count)
		to->keyed = keyed;
	if ((to->type != PICKLE_OBJECT && to->type != PICKLE_LIST && to->type != PICKLE_DICT) ||
	    to->keyed != keyed || (keyed && count % 2))
		return damaged("items are added to something that cannot take them");
	return move_items(m, index, count);
}

/* Joins the top two values: a module and a name, or a callable and its arguments. */
static int join(struct pickle_machine *m, enum pickle_type type)
{
	struct pickle_value value = { type };
	int ret = need(m, 2);
	bool valid;

	if (ret)
		return ret;
	value.args = pop(m);
	value.callable = pop(m);
	if (type == PICKLE_GLOBAL)
		valid = pickle_at(m->pickle, value.module)->type == PICKLE_STRING &&
			pickle_at(m->pickle, value.name)->type == PICKLE_STRING;
	else
		valid = pickle_at(m->pickle, value.args)->type == PICKLE_TUPLE;
	return valid ? push(m, value) : damaged("an opcode has operands of the wrong type");
}

static int build(struct pickle_machine *m)
{
	struct pickle_value *object;
	int ret = need(m, 2);

	if (ret)
		return ret;
	object = pickle_at(m->pickle, m->stack.at[m->stack.count - 2]);
	if (object->type != PICKLE_OBJECT || object->state)
		return damaged("a state is given to something that cannot take it");
	object->state = pop(m);
	return 0;
}

/* Picklers count up from 0 or 1, so an index needs no more memory than the opcodes before it. */
static int memo_put(struct pickle_machine *m, uint64_t index)
{
	int ret = index > m->pickle->opcodes + UINT8_MAX ? damaged("a memo index is too large") :
							   need(m, 1);

	if (!ret)
		ret = vec_reserve(&m->memo, index + 1);
	if (ret)
		return ret;
	m->memo.count += !m->memo.at[index];
	m->memo.at[index] = m->stack.at[m->stack.count - 1] + 1;
	return 0;
}

static int memo_get(struct pickle_machine *m, uint64_t index)
{
	if (index >= m->memo.capacity || !m->memo.at[index])
		return damaged("it refers to a value that it has not defined");
	return vec_push(&m->stack, m->memo.at[index] - 1);
}

static int run_on_mark(struct pickle_machine *m, enum pickle_opcode opcode)
{
	size_t count;
	int ret = pop_mark(m, &count);

	if (ret)
		return ret;
	switch (opcode) {
	case OP_TUPLE:
		return pack(m, PICKLE_TUPLE, count);
	case OP_FROZENSET:
		return pack(m, PICKLE_LIST, count);
	case OP_OBJ:
		return pack(m, PICKLE_TUPLE, count - !!count) ?: join(m, PICKLE_OBJECT);
	case OP_POP_MARK:
		m->stack.count -= count;
		return 0;
	default:
		return extend(m, count, opcode == OP_SETITEMS);
	}
}

static int run_opcode(struct pickle_machine *m, enum pickle_opcode opcode, uint64_t operand)
{
	switch (opcode) {
	case OP_PROTO:
		if (operand < PROTOCOL_MIN || operand > PROTOCOL_MAX)
			return fail(-EBADMSG, "it has protocol %d, and gmm reads %d to %d",
				    (int)operand, PROTOCOL_MIN, PROTOCOL_MAX);
		return 0;
	case OP_FRAME:
		return 0;
	case OP_STOP:
		return need(m, 1);
	case OP_MARK:
		return vec_push(&m->marks, m->stack.count);
	case OP_POP:
		return need(m, 1) ?: (pop(m), 0);
	case OP_NONE:
		return vec_push(&m->stack, 0);
	case OP_NEWTRUE:
	case OP_NEWFALSE:
		return push_int(m, PICKLE_BOOL, opcode == OP_NEWTRUE);
	case OP_BININT:
	case OP_BININT1:
	case OP_BININT2:
		return push_int(m, PICKLE_INT, (int32_t)operand);
	case OP_INT:
		return push_decimal(m);
	case OP_LONG1:
	case OP_LONG4:
		return push_long(m, operand);
	case OP_BINFLOAT:
		return push_float(m, operand);
	case OP_SHORT_BINSTRING:
	case OP_BINSTRING:
	case OP_SHORT_BINUNICODE:
	case OP_BINUNICODE:
	case OP_BINUNICODE8:
		return push_text(m, PICKLE_STRING, operand);
	case OP_SHORT_BINBYTES:
	case OP_BINBYTES:
	case OP_BINBYTES8:
	case OP_BYTEARRAY8:
		return push_text(m, PICKLE_BYTES, operand);
	case OP_EMPTY_TUPLE:
		return pack(m, PICKLE_TUPLE, 0);
	case OP_TUPLE1:
	case OP_TUPLE2:
	case OP_TUPLE3:
		return pack(m, PICKLE_TUPLE, opcode - OP_TUPLE1 + 1);
	case OP_EMPTY_LIST:
	case OP_EMPTY_SET:
		return pack(m, PICKLE_LIST, 0);
	case OP_EMPTY_DICT:
		return push(m, (struct pickle_value){ PICKLE_DICT, .keyed = true });
	case OP_APPEND:
		return extend(m, 1, false);
	case OP_SETITEM:
		return extend(m, 2, true);
	case OP_TUPLE:
	case OP_FROZENSET:
	case OP_OBJ:
	case OP_POP_MARK:
	case OP_APPENDS:
	case OP_ADDITEMS:
	case OP_SETITEMS:
		return run_on_mark(m, opcode);
	case OP_GLOBAL:
		return (push_line(m) ?: push_line(m)) ?: join(m, PICKLE_GLOBAL);
	case OP_STACK_GLOBAL:
		return join(m, PICKLE_GLOBAL);
	case OP_REDUCE:
	case OP_NEWOBJ:
		return join(m, PICKLE_OBJECT);
	case OP_NEWOBJ_EX:
		return pack(m, PICKLE_TUPLE, 2) ?: join(m, PICKLE_OBJECT);
	case OP_BUILD:
		return build(m);
	case OP_BINPERSID:
		return need(m, 1) ?:
			       push(m, (struct pickle_value){ PICKLE_PERSISTENT, .args = pop(m) });
	case OP_BINPUT:
	case OP_LONG_BINPUT:
		return memo_put(m, operand);
	case OP_MEMOIZE:
		return memo_put(m, m->memo.count);
	case OP_BINGET:
	case OP_LONG_BINGET:
		return memo_get(m, operand);
	}
	return fail(-EBADMSG, "opcode 0x%02x is not one that torch.save writes", opcode);
}

static int run(struct pickle_machine *m)
{
	struct pickle *p = m->pickle;
	uint8_t opcode = 0;

	if (m->at < p->size && (uint8_t)p->bytes[m->at] != OP_PROTO)
		return fail(-EBADMSG, "its pickle is damaged, or has a protocol before %d",
			    PROTOCOL_MIN);
	while (opcode != OP_STOP) {
		const size_t start = m->at;
		size_t size;
		int ret;

		if (start == p->size)
			return PICKLE_TRUNCATED;
		opcode = p->bytes[start];
		size = operand_sizes[opcode];
		if (size >= p->size - start)
			return PICKLE_TRUNCATED;
		if (++p->opcodes > PICKLE_OPCODES_MAX)
			return fail(-EBADMSG,
				    "its pickle has more than %d opcodes, which is the limit",
				    PICKLE_OPCODES_MAX);
		m->at += 1 + size;
		ret = run_opcode(m, opcode, little_endian(p->bytes + start + 1, size));
		if (ret == -EBADMSG)
			error_prefix("its pickle cannot be read at byte %zu", start);
		if (ret)
			return ret;
	}
	return 0;
}

int pickle_parse(struct pickle *pickle, size_t *at, uint32_t *root)
{
	struct pickle_machine m = { pickle, *at };
	int ret = vec_reserve(&m.stack, STACK_START);

	if (!ret && !pickle->values.count)
		ret = vec_push(&pickle->values, (struct pickle_value){}) ?:
			      vec_push(&pickle->cells, (struct pickle_cell){});
	if (!ret)
		ret = run(&m);
	if (!ret) {
		*at = m.at;
		*root = pop(&m);
	}
	free(m.stack.at);
	free(m.marks.at);
	free(m.memo.at);
	return ret;
}

void pickle_clear(struct pickle *pickle)
{
	free(pickle->bytes);
	free(pickle->values.at);
	free(pickle->cells.at);
	*pickle = (struct pickle){};
}
