// SPDX-License-Identifier: MIT
#include <string.h>

#include "checkpoint/metadata.h"
#include "core/error.h"

static int by_key(const void *a, const void *b)
{
	return strcmp((*(struct metadata_pair *const *)a)->key,
		      (*(struct metadata_pair *const *)b)->key);
}

static int by_key_and_position(const void *a, const void *b)
{
	struct metadata_pair *const *left = a, *const *right = b;

	return by_key(a, b) ?: compare(*left, *right);
}

static void sort(struct metadata *m)
{
	for (size_t i = 0; i < m->pairs.count; i++)
		m->sorted[i] = &m->pairs.at[i];
	qsort(m->sorted, m->pairs.count, sizeof(struct metadata_pair *), by_key_and_position);
}

int metadata_index(struct metadata *m, bool last_wins)
{
	const size_t count = m->pairs.count;

	m->sorted = new_array(count, sizeof(struct metadata_pair *));
	if (!m->sorted)
		return no_memory();
	sort(m);
	for (size_t first = 0, i = 1; i < count; i++) {
		if (by_key(&m->sorted[first], &m->sorted[i])) {
			first = i;
			continue;
		}
		if (last_wins)
			*m->sorted[first] = *m->sorted[i];
		m->sorted[i]->key = NULL;
	}

	m->pairs.count = 0;
	for (size_t i = 0; i < count; i++)
		if (m->pairs.at[i].key)
			m->pairs.at[m->pairs.count++] = m->pairs.at[i];
	if (m->pairs.count < count)
		sort(m);
	return 0;
}

const struct metadata_pair *metadata_find(const struct metadata *m, const char *key)
{
	const struct metadata_pair *wanted = &(struct metadata_pair){ key };
	struct metadata_pair **found = NULL;

	if (m->sorted)
		found = bsearch(&wanted, m->sorted, m->pairs.count, sizeof(struct metadata_pair *),
				by_key);
	return found ? *found : NULL;
}

void metadata_clear(struct metadata *m)
{
	free(m->pairs.at);
	free(m->sorted);
	*m = (struct metadata){};
}
