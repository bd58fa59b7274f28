// SPDX-License-Identifier: MIT
/* Splits a command into slices, and runs them on the workers. */
#include <string.h>

#include "device/device.h"
#include "device/element.h"
#include "device/host/cast.h"

/* Enough slices that threads which start late or run slowly still finish together. */
#define SLICES_PER_THREAD 4

/* The smallest slice that is worth waking a thread for, in the command's units. */
static const uint64_t min_slice[] = {
	[COMMAND_COPY] = 1 * MIB,
	[COMMAND_FILL] = 256 * KIB,
	[COMMAND_CAST] = 256 * KIB,
	[COMMAND_KERNEL] = 16 * KIB,
};

struct sliced_command {
	const struct command *command;
	uint64_t total, slice;
};

static int run_slice(void *arg, size_t index)
{
	const struct sliced_command *sliced = arg;
	const struct command c = *sliced->command;
	uint64_t begin = index * sliced->slice;
	uint64_t end = begin + min_u64(sliced->slice, sliced->total - begin);

	switch (c.kind) {
	case COMMAND_FOREIGN: /* only a GPU has these */
		break;
	case COMMAND_COPY:
		memcpy(c.dst + begin, c.src + begin, end - begin);
		break;
	case COMMAND_FILL:
		for (uint64_t i = begin; i < end; i++)
			store_element(c.dst, i, c.fill.element, c.fill.width);
		break;
	case COMMAND_CAST:
		host_cast(host_best_isa(), &c, begin, end);
		break;
	case COMMAND_KERNEL:
		c.kernel.host(c.kernel.args, begin, end);
		break;
	}
	return 0;
}

static void run_sliced(struct workers *workers, const struct command *command, uint64_t grain)
{
	uint64_t total = command->kind == COMMAND_CAST ? host_cast_cost(command) : command->count;
	uint64_t share = div_up(total, workers_count(workers) * SLICES_PER_THREAD);
	struct sliced_command sliced = { command, total, div_up(share, grain) * grain };

	workers_run(workers, div_up(total, sliced.slice), run_slice, &sliced);
}

void host_execute(struct workers *workers, const struct command *c)
{
	bool is_kernel = c->kind == COMMAND_KERNEL;

	if (is_kernel && c->kernel.on_cpu)
		c->kernel.host(c->kernel.args, 0, c->count);
	else if (is_kernel && c->kernel.grain)
		run_sliced(workers, c, c->kernel.grain);
	else
		run_sliced(workers, c, min_slice[c->kind]);
}
