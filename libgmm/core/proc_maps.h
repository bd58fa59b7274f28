/* SPDX-License-Identifier: MIT */
#ifndef CORE_MAPS_H
#define CORE_MAPS_H

#include <stdbool.h>
#include <stdint.h>

/* Whether any of these addresses is in a private mapping of a file; true if /proc cannot tell. */
bool maps_private_file(uint64_t start, uint64_t end);

#endif /* CORE_MAPS_H */
