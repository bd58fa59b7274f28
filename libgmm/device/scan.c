// SPDX-License-Identifier: MIT
#include "device/scan.h"
#include "core/error.h"

#define TILE_SIZE MIB
/* Enough threads to fill a GPU. */
#define TILES_PER_LAUNCH 1024

struct tiled_scan {
	enum scan_kind kind;
	VEC(struct scan_tile) tiles;
	uint64_t *totals; /* one for each tile */
};

static int add_part(struct tiled_scan *scan, const char *addr, uint64_t size)
{
	int ret = 0;

	for (uint64_t at = 0; at < size && !ret; at += TILE_SIZE)
		ret = vec_push(
			&scan->tiles,
			(struct scan_tile){ addr + at, min_u64(TILE_SIZE, size - at), at / 8 });
	return ret;
}

/*
 * The mark is searched for in whole words, and in halves or more at either end. Data would match
 * fewer bytes by chance too often, so those count only in a range that has nothing longer.
 */
static int add_tiles(struct tiled_scan *scan, const struct scan_range *range)
{
	const uint64_t head = min_u64(-(uintptr_t)range->addr % 8, range->size);
	const uint64_t body = align_down(range->size - head, 8), tail = range->size - head - body;
	const uint64_t least = body ? 4 : min_u64(4, max_u64(head, tail));
	int ret;

	if (scan->kind != SCAN_MARKS)
		return add_part(scan, range->addr, range->size);
	ret = add_part(scan, range->addr + head, body);
	if (!ret && head >= least)
		ret = add_part(scan, range->addr, head);
	if (!ret && tail >= least)
		ret = add_part(scan, range->addr + head + body, tail);
	return ret;
}

static int scan_on_cpu(void *arg, size_t index)
{
	const struct tiled_scan *scan = arg;

	scan->totals[index] = scan_lane(scan->kind, scan->tiles.at[index], 0, 1);
	return 0;
}

static struct command launch(const struct device *device, struct scan_args *args, uint64_t threads)
{
	return (struct command){ COMMAND_KERNEL, threads, .kernel = { NULL, device->scan, args } };
}

/* @memory has the tiles, their totals, and the lanes of one launch. */
static int run_launches(struct device *device, const struct tiled_scan *scan, char *memory)
{
	const size_t count = scan->tiles.count, launches = div_up(count, TILES_PER_LAUNCH);
	const struct scan_tile *tiles = (void *)memory;
	uint64_t *totals = (uint64_t *)(tiles + count);
	struct command *commands = new_array(2 * launches + 2, sizeof(*commands)), *next = commands;
	struct scan_args *args = new_array(2 * launches, sizeof(*args));
	int ret = commands && args ? 0 : no_memory();

	if (!ret) {
		*next++ = (struct command){ COMMAND_COPY, count * sizeof(*tiles), memory,
					    (char *)scan->tiles.at,
					    .copy = { MEMORY_DEVICE, MEMORY_PAGEABLE } };
		for (size_t i = 0; i < launches; i++) {
			const size_t first = i * TILES_PER_LAUNCH,
				     part = min_u64(TILES_PER_LAUNCH, count - first);

			args[2 * i] = (struct scan_args){ tiles + first, totals + count,
							  totals + first, scan->kind };
			args[2 * i + 1] = args[2 * i];
			args[2 * i + 1].kind = SCAN_TOTAL;
			*next++ = launch(device, &args[2 * i], part * SCAN_LANES);
			*next++ = launch(device, &args[2 * i + 1], part);
		}
		*next++ = (struct command){ COMMAND_COPY, count * sizeof(*totals),
					    (char *)scan->totals, (char *)totals,
					    .copy = { MEMORY_PAGEABLE, MEMORY_DEVICE } };
		ret = device_run(device, commands, next - commands);
	}
	free(commands);
	free(args);
	return ret;
}

/* Its memory is not from a pool, which would keep it. */
static int scan_on_gpu(struct device *device, const struct tiled_scan *scan)
{
	const size_t count = scan->tiles.count;
	const size_t size = count * (sizeof(struct scan_tile) + sizeof(uint64_t)) +
			    min_u64(count, TILES_PER_LAUNCH) * SCAN_LANES * sizeof(uint64_t);
	void *memory;
	int ret = device->memory->alloc(device, size, &memory);

	if (ret)
		return ret;
	ret = run_launches(device, scan, memory);
	device->memory->free(device, memory);
	return ret;
}

int device_scan(struct device *device, bool on_gpu, enum scan_kind kind, const scan_vec *ranges)
{
	struct tiled_scan scan = { kind };
	size_t tile = 0;
	int ret = 0;

	/* For now, each result is where that range's tiles end. */
	for (size_t i = 0; i < ranges->count && !ret; i++) {
		ret = add_tiles(&scan, &ranges->at[i]);
		ranges->at[i].result = scan.tiles.count;
	}
	if (!ret && scan.tiles.count) {
		scan.totals = new_array(scan.tiles.count, sizeof(uint64_t));
		if (!scan.totals)
			ret = no_memory();
		else if (on_gpu)
			ret = scan_on_gpu(device, &scan);
		else
			ret = workers_run(device->workers, scan.tiles.count, scan_on_cpu, &scan);
	}
	for (size_t i = 0; i < ranges->count && !ret; i++) {
		const size_t end = ranges->at[i].result;

		for (ranges->at[i].result = 0; scan.totals && tile < end; tile++)
			ranges->at[i].result += scan.totals[tile];
	}
	free(scan.tiles.at);
	free(scan.totals);
	return ret;
}
