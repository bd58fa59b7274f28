// SPDX-License-Identifier: MIT
/* Queries on a parsed pickle. */
#include <string.h>

#include "checkpoint/torch/pickle.h"

void pickle_unpack(const struct pickle *pickle, const struct pickle_value *sequence,
		   struct pickle_value **items, size_t count)
{
	uint32_t cell = 0;

	if (sequence->type == PICKLE_TUPLE || sequence->type == PICKLE_LIST)
		cell = sequence->first;
	for (size_t i = 0; i < count; i++)
		items[i] = pickle_next(pickle, &cell);
}

bool pickle_is_string(const struct pickle *pickle, const struct pickle_value *value,
		      const char *text)
{
	return value->type == PICKLE_STRING && value->length == strlen(text) &&
	       !memcmp(pickle->bytes + value->at, text, value->length);
}

bool pickle_is_global(const struct pickle *pickle, const struct pickle_value *value,
		      const char *module, const char *name)
{
	return value->type == PICKLE_GLOBAL &&
	       (!name || pickle_is_string(pickle, pickle_at(pickle, value->name), name)) &&
	       pickle_is_string(pickle, pickle_at(pickle, value->module), module);
}

/* For each value, a list of those that refer to it. */
struct pickle_holders {
	uint32_t *first;
	VEC(struct pickle_cell) cells;
};

static int add_holder(struct pickle_holders *holders, uint32_t held, uint32_t holder)
{
	if (!held)
		return 0;
	if (vec_push(&holders->cells, (struct pickle_cell){ holder, holders->first[held] }))
		return -ENOMEM;
	holders->first[held] = holders->cells.count - 1;
	return 0;
}

static int list_holders(const struct pickle *p, struct pickle_holders *holders)
{
	int ret = vec_push(&holders->cells, (struct pickle_cell){});

	for (uint32_t i = 1; i < p->values.count && !ret; i++) {
		const struct pickle_value *value = pickle_at(p, i);

		for (uint32_t cell = value->first; cell && !ret; cell = p->cells.at[cell].next)
			ret = add_holder(holders, p->cells.at[cell].value, i);
		if (value->type != PICKLE_OBJECT || ret)
			continue;
		ret = add_holder(holders, value->callable, i) ?:
								add_holder(holders, value->args, i);
		if (!ret)
			ret = add_holder(holders, value->state, i);
	}
	return ret;
}

int pickle_mark_holders(struct pickle *p)
{
	struct pickle_holders holders = { new_array(p->values.count, sizeof(uint32_t)) };
	uint32_t *pending = new_array(p->values.count, sizeof(*pending));
	int ret = holders.first && pending ? list_holders(p, &holders) : no_memory();
	size_t count = 0;

	for (uint32_t i = 0; i < p->values.count && !ret; i++)
		if (pickle_at(p, i)->marked)
			pending[count++] = i;
	while (count) {
		for (uint32_t at = holders.first[pending[--count]]; at;
		     at = holders.cells.at[at].next) {
			const uint32_t holder = holders.cells.at[at].value;

			if (!pickle_at(p, holder)->marked)
				pending[count++] = holder;
			pickle_at(p, holder)->marked = true;
		}
	}
	free(holders.first);
	free(holders.cells.at);
	free(pending);
	return ret;
}
