// SPDX-License-Identifier: MIT
#include <string.h>

#include "load/checked_cast.h"
#include "load/worker.h"

struct slot {
	char *input; /* SLOT_SIZE bytes of the file */
	char *output; /* as many that are cut or cast for a GPU, if any target needs that */
	size_t output_used;
	VEC(struct command) copies;
	struct batch batch;
	uint64_t ticket;
};

struct lane {
	struct reading *r;
	char *scratch; /* a chunk, aligned for a cast */
	struct slot slots[2];
	struct stretch stretch;
	char *data[MAX_PIECES]; /* where each piece has been read to */
};

static uint64_t as_dtype(const struct target *t, uint64_t bytes)
{
	uint32_t from = t->entry->dtype;

	return t->dtype == from ?
		       bytes :
		       bytes / (gmm_dtype_bits(from) / 8) * (gmm_dtype_bits(t->dtype) / 8);
}

uint64_t piece_output(const struct piece *piece, uint64_t *offset)
{
	const struct target *t = piece->target;

	*offset = as_dtype(t, cut_before(&t->cut, piece->offset));
	return as_dtype(t, cut_before(&t->cut, piece->offset + piece->size)) - *offset;
}

static bool is_verbatim(const struct piece *piece, uint64_t *offset)
{
	return piece_output(piece, offset) == piece->size &&
	       piece->target->dtype == piece->target->entry->dtype;
}

/* Small enough to be in the CPU's cache still when it is verified. */
#define WARM_READ (512 * KIB)

/* Says where each piece is to be read to. Returns true if direct I/O has put them there already. */
static bool begin_stretch(struct lane *lane, struct slot *slot)
{
	const struct stretch *s = &lane->stretch;
	size_t lead = s->start % DIRECT_ALIGN;
	const struct reading *r = lane->r;
	char *at = slot->input + lead;
	bool direct = r->cold && !(r->opts->flags & GMM_LOAD_BUFFERED) && !s->shard->no_direct &&
		      probe_warmth(s->shard, s->start, s->size) == COLD &&
		      read_direct(s->shard, slot->input, s->start - lead, lead + s->size);

	for (size_t i = 0; i < s->count; at += s->pieces[i++].size) {
		const struct target *t = s->pieces[i].target;
		uint64_t offset;

		lane->data[i] = at;
		if (!direct && r->deliver && !t->on_gpu && is_verbatim(&s->pieces[i], &offset))
			lane->data[i] = t->dst + offset;
	}
	return direct;
}

/* Reads on from piece *@next, which is at *@offset of the file, and moves both. */
static int read_more(struct lane *lane, size_t *next, uint64_t *offset)
{
	const struct stretch *s = &lane->stretch;
	uint64_t start = *offset, most = lane->r->cold ? s->size : WARM_READ;
	struct iovec iov[MAX_PIECES];
	int count = 0;

	for (; *next < s->count && *offset - start < most; ++*next) {
		iov[count++] = (struct iovec){ lane->data[*next], s->pieces[*next].size };
		*offset += s->pieces[*next].size;
	}
	return shard_readv(s->shard, iov, count, start);
}

/* Copies what the target takes of a piece. Returns how many bytes that is. */
static size_t gather(char *to, const struct piece *piece, const char *data)
{
	const struct cut *cut = &piece->target->cut;
	uint64_t end = piece->offset + piece->size;
	size_t size = 0;

	for (uint64_t run = piece->offset - piece->offset % cut->period + cut->start; run < end;
	     run += cut->period) {
		uint64_t from = max_u64(run, piece->offset), until = min_u64(run + cut->size, end);

		if (from >= until)
			continue;
		memcpy(to + size, data + (from - piece->offset), until - from);
		size += until - from;
	}
	return size;
}

/* Only checks that the values fit if @to is NULL. */
static int convert(struct lane *lane, char *to, const struct piece *piece, const char *data)
{
	const struct target *t = piece->target;
	size_t width = gmm_dtype_bits(t->entry->dtype) / 8, size = piece->size;

	if (t->dtype == t->entry->dtype) {
		if (to)
			gather(to, piece, data);
		return 0;
	}
	if (t->cut.size != t->cut.period || (uintptr_t)data % width) {
		size = gather(lane->scratch, piece, data);
		data = lane->scratch;
	}
	return checked_cast(to, t->dtype, data, t->entry, size / width,
			    lane->r->opts->flags & GMM_LOAD_SATURATE);
}

static int deliver(struct lane *lane, struct slot *slot, const struct piece *piece, char *data)
{
	const struct target *t = piece->target;
	struct command copy = { COMMAND_COPY, .copy = { MEMORY_DEVICE, lane->r->ring_memory } };
	uint64_t offset;

	copy.count = piece_output(piece, &offset);
	copy.dst = t->dst + offset;
	if (!t->on_gpu)
		return data == copy.dst ? 0 : convert(lane, copy.dst, piece, data);

	if (!is_verbatim(piece, &offset)) {
		int ret = convert(lane, slot->output + slot->output_used, piece, data);

		if (ret)
			return ret;
		data = slot->output + slot->output_used;
		slot->output_used += align_up(copy.count, sizeof(uint64_t));
	}
	copy.src = data;

	/* One copy for all of a tensor's chunks. */
	if (piece != lane->stretch.pieces && piece[-1].target == t) {
		struct command *last = &slot->copies.at[slot->copies.count - 1];

		if (last->src + last->count == copy.src) {
			last->count += copy.count;
			return 0;
		}
	}
	return vec_push(&slot->copies, copy);
}

static int start_copies(const struct reading *r, struct slot *slot)
{
	struct device *device = r->gmm->device;
	int ret;

	if (!slot->copies.count)
		return 0;
	slot->batch = (struct batch){ slot->copies.at, slot->copies.count };
	ret = device_prepare(device, &slot->batch, r->queue);
	if (!ret)
		ret = device->queues->submit(r->queue, &slot->batch, &slot->ticket);
	/* A mark here keeps the wait for this slot from covering later copies too. */
	if (!ret)
		slot->ticket = device->queues->mark(r->queue);
	return ret;
}

static int finish_copies(const struct reading *r, struct slot *slot)
{
	int ret = slot->ticket ? r->gmm->device->queues->wait(r->queue, slot->ticket) : 0;

	device_unprepare(r->gmm->device, &slot->batch);
	slot->ticket = slot->copies.count = slot->output_used = 0;
	return ret;
}

static int do_stretch(struct lane *lane, struct slot *slot)
{
	const struct stretch *s = &lane->stretch;
	struct reading *r = lane->r;
	int ret = finish_copies(r, slot);
	size_t read = !ret && begin_stretch(lane, slot) ? s->count : 0;
	uint64_t offset = s->start;

	for (size_t i = 0; i < s->count && !ret; i++) {
		const struct piece *piece = &s->pieces[i];

		if (i == read)
			ret = read_more(lane, &read, &offset);
		if (!ret && !(r->opts->flags & GMM_LOAD_NO_VERIFY))
			ret = entry_verify(piece->target->entry, piece->offset, lane->data[i],
					   piece->size);
		if (!ret)
			ret = r->deliver ? deliver(lane, slot, piece, lane->data[i]) :
					   convert(lane, NULL, piece, lane->data[i]);
	}
	if (!ret)
		ret = start_copies(r, slot);
	if (!ret && r->deliver)
		counter_add(r->gmm->counters, GMM_COUNTER_LOADED, s->size);
	if (!ret)
		ret = report_progress(r, s->size);
	return ret ? fail_in(ret, "%s", s->shard->path) : 0;
}

int run_lane(void *reading, size_t number)
{
	struct lane *lane = calloc(1, sizeof(*lane));
	struct reading *r = reading;
	size_t slots = r->queue ? 2 : 1;
	struct kept_error error = {};

	if (!lane)
		return no_memory();
	lane->r = r;
	for (size_t i = 0; i < slots; i++) {
		lane->slots[i].input = r->ring + number * r->lane_bytes + i * r->slot_bytes;
		lane->slots[i].output = lane->slots[i].input + SLOT_SIZE;
	}
	lane->scratch = r->ring + number * r->lane_bytes + slots * r->slot_bytes;

	for (size_t turn = 0; !error.err && take_stretch(r, &lane->stretch); turn++)
		error_keep(&error, do_stretch(lane, &lane->slots[turn % slots]));
	if (error.err)
		stop_reading(r);
	for (size_t i = 0; i < slots; i++) {
		error_keep(&error, finish_copies(r, &lane->slots[i]));
		free(lane->slots[i].copies.at);
	}
	free(lane);
	return error_recall(&error);
}
