// SPDX-License-Identifier: GPL-2.0
/*
 * An input is a trace, plain or gzip. Its plan must be sound, neither gzip nor the place of the
 * reader's window may matter, and a fixed trace is JSON with the same storages that needs no fix.
 */
#include <inttypes.h>
#include <unistd.h>

#include <zlib.h>

#include "fuzz.h"

#define FIRST_WINDOW (128 << 10)

/* Nothing here is worth waiting for a disk. */
int fsync(int fd)
{
	return 0;
}

int fdatasync(int fd)
{
	return 0;
}

static void check_place(const struct gmm_trace *trace, size_t index,
			const struct gmm_traced_storage *s)
{
	struct gmm_traced_figures figures = { .size = sizeof(figures) };
	struct gmm_traced_storage other = { .size = sizeof(other) };

	CHECK(!gmm_trace_figures(trace, s->device, &figures));
	CHECK(s->bytes && s->bytes <= figures.peak_bytes && s->first <= s->last);
	CHECK(figures.peak_bytes <= figures.planned_bytes);
	CHECK(s->offset % 256 == 0 && s->offset + s->bytes <= figures.planned_bytes);
	while (index--) {
		CHECK(!gmm_trace_storage(trace, index, &other));
		CHECK(other.id != s->id && other.first <= s->first);
		CHECK(other.device != s->device || other.last < s->first ||
		      other.offset + other.bytes <= s->offset ||
		      s->offset + s->bytes <= other.offset);
	}
}

/* What a fix must keep, as text. */
static struct bytes describe(const struct gmm_trace *trace)
{
	struct gmm_trace_info info = { .size = sizeof(info) };
	struct gmm_traced_storage s = { .size = sizeof(s) };
	struct bytes text;
	FILE *to = open_memstream(&text.at, &text.size);

	CHECK(!gmm_trace_query(trace, &info));
	fprintf(to, "%" PRIu64 " nodes, %" PRIu64 " moments\n", info.nodes + info.added_nodes,
		info.moments);
	for (size_t i = 0; !gmm_trace_storage(trace, i, &s); i++) {
		check_place(trace, i, &s);
		CHECK(s.resident_first <= s.first && s.last <= s.resident_last);
		CHECK(s.resident_last < info.moments);
		fprintf(to, "resident %" PRIu64 "-%" PRIu64 "\n", s.resident_first,
			s.resident_last);
		fprintf(to, "%" PRIu64 " on %zu: %" PRIu64 " bytes, %" PRIu64 "-%" PRIu64 ", %s\n",
			s.id, s.device, s.bytes, s.first, s.last, s.last_used_by);
	}
	CHECK(!fclose(to));
	return text;
}

static void check_fix(const struct gmm_trace *trace)
{
	struct gmm_trace *fixed;

	CHECK(!gmm_trace_fix(trace, "once.json"));
	CHECK(!gmm_trace_open("once.json", NULL, &fixed));
	for (size_t i = 0; gmm_trace_warning(fixed, i); i++)
		CHECK(strstr(gmm_trace_warning(fixed, i), "schema is newer"));
	check_same(describe(trace), describe(fixed));
	CHECK(!gmm_trace_fix(fixed, "twice.json"));
	check_same(get_file("once.json"), get_file("twice.json"));
	gmm_trace_close(fixed);
	CHECK(!unlink("once.json") && !unlink("twice.json"));
}

/* @trace is NULL if the text was refused. With @spaces the first window ends inside it. */
static void check_gzipped(const struct gmm_trace *trace, const uint8_t *data, size_t size,
			  size_t spaces)
{
	static char blank[FIRST_WINDOW];
	struct gmm_trace *same = NULL;
	gzFile file = gzopen("trace.gz", "w1");

	CHECK(file && gzfwrite(memset(blank, ' ', spaces), 1, spaces, file) == spaces);
	CHECK(gzfwrite(data, 1, size, file) == size && gzclose(file) == Z_OK);
	CHECK(refused(gmm_trace_open("trace.gz", NULL, &same)) == !trace);
	if (trace)
		check_same(describe(trace), describe(same));
	gmm_trace_close(same);
	CHECK(!unlink("trace.gz"));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const uint32_t hash = crc32(0, data, size);
	struct gmm_trace *trace = NULL;

	put_file("trace", data, size);
	if (!refused(gmm_trace_open("trace", NULL, &trace)))
		check_fix(trace);
	if (size && size < FIRST_WINDOW && *data == '{' && hash % 8 == 0)
		check_gzipped(trace, data, size, hash % 64 ? 0 : FIRST_WINDOW - hash / 64 % size);
	gmm_trace_close(trace);
	return 0;
}
