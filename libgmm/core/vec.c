// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/error.h"
#include "core/vec.h"

int vec_grow(void *at, size_t *room, size_t need, size_t size)
{
	size_t wanted = max_u64(need, max_u64(4, *room * 2));
	char *array;

	memcpy(&array, at, sizeof(array));
	array = reallocarray(array, wanted, size);
	if (!array)
		return no_memory();
	memset(array + *room * size, 0, (wanted - *room) * size);
	memcpy(at, &array, sizeof(array));
	*room = wanted;
	return 0;
}
