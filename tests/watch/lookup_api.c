// SPDX-License-Identifier: GPL-2.0
#define LOOKUP
#include "driver_api.c" /* NOLINT(bugprone-suspicious-include) */
