/* SPDX-License-Identifier: MIT */
#ifndef CORE_PROC_MAPS_H
#define CORE_PROC_MAPS_H

#include <stdbool.h>
#include <stdint.h>

/* Whether [@start, @end) overlaps a private mapping of a file. True if /proc cannot tell. */
bool proc_maps_has_private_file(uint64_t start, uint64_t end);

#endif /* CORE_PROC_MAPS_H */
