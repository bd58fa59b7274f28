// SPDX-License-Identifier: MIT
#include <string.h>

#include "core/error.h"
#include "core/vec.h"

int vec_grow(void *at, size_t *capacity, size_t need, size_t size)
{
	size_t wanted = max_u64(need, max_u64(4, *capacity * 2));
	char *array;

	memcpy(&array, at, sizeof(array));
	array = reallocarray(array, wanted, size);
	if (!array)
		return no_memory();
	memset(array + *capacity * size, 0, (wanted - *capacity) * size);
	memcpy(at, &array, sizeof(array));
	*capacity = wanted;
	return 0;
}
