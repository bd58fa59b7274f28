// SPDX-License-Identifier: MIT
/* Measures casts on the device, and hits in the cast cache. Prints JSON. */
#include <string.h>

#include "rounds.h"

#define MIB ((int64_t)1 << 20)
#define PIECES 1024

static struct gmm *gmm;
static struct gmm_stream *stream;

static struct gmm_tensor zeros(uint32_t dtype, int64_t count, enum gmm_place place)
{
	struct gmm_tensor tensor;

	need(!gmm_tensor_alloc(gmm, dtype, 1, &count, GMM_OPTS(gmm_alloc_opts, .place = place),
			       &tensor),
	     "alloc");
	need(!gmm_fill(stream, &tensor, &(uint64_t){ 0 }) && !gmm_stream_sync(stream), "fill");
	return tensor;
}

/* Times from the call until the stream is idle, for @count F32 elements in @pieces tensors. */
static double cast_ns(struct gmm_tensor dst, struct gmm_tensor src, int64_t count, size_t pieces)
{
	static struct gmm_tensor to[PIECES], from[PIECES];
	double start;

	dst.shape[0] = src.shape[0] = count / pieces;
	for (size_t i = 0; i < pieces; i++) {
		dst.offset = i * dst.shape[0] * gmm_dtype_bits(dst.dtype) / 8;
		src.offset = i * src.shape[0] * sizeof(float);
		to[i] = dst;
		from[i] = src;
	}
	start = now();
	need(!gmm_cast_list(stream, &(struct gmm_list){ pieces, to },
			    &(struct gmm_list){ pieces, from }, NULL),
	     "cast");
	need(!gmm_stream_sync(stream), "sync");
	return now() - start;
}

/* GB/s read and written in the device's memory: on 1 GiB of F32, or less on a slow device. */
static void device_rates(void)
{
	static const uint32_t targets[] = { GMM_F16, GMM_BF16, GMM_F8_E4M3, GMM_F8_E5M2 };
	struct gmm_tensor src = zeros(GMM_F32, MIB, GMM_DEVICE),
			  dst = zeros(GMM_F16, MIB, GMM_DEVICE);
	int64_t count = MIB;

	for (; count < 256 * MIB; count *= 4) {
		cast_ns(dst, src, count, 1);
		if (cast_ns(dst, src, count, 1) > 5e6)
			break;
		need(!gmm_free(gmm, src.id) && !gmm_free(gmm, dst.id), "free");
		src = zeros(GMM_F32, 4 * count, GMM_DEVICE);
		dst = zeros(GMM_F16, 4 * count, GMM_DEVICE);
	}
	printf("{\"MiB of F32\": [%d]", (int)(4 * count / MIB));

	for (size_t t = 0; t < sizeof(targets) / sizeof(*targets); t++) {
		dst.dtype = targets[t];
		for (size_t pieces = 1; pieces <= PIECES; pieces *= PIECES) {
			double bytes = count * (4 + gmm_dtype_bits(dst.dtype) / 8.0), rates[ROUNDS];
			char name[64];

			for (int i = 0; i < ROUNDS; i++)
				rates[i] = bytes / cast_ns(dst, src, count, pieces);
			snprintf(name, sizeof(name), "GB/s to %s, in a list of %zu",
				 gmm_dtype_name(dst.dtype), pieces);
			print_rounds(",\n", name, rates);
		}
	}
	puts("}");
}

/* Nanoseconds for a cache hit and its release. The sizes alternate. */
static void hit_costs(void)
{
	enum {
		SIZES = 3,
		HITS = 200000
	};
	static const int64_t counts[SIZES] = { 256, MIB / 4, 64 * MIB };
	struct gmm_tensor sources[SIZES];
	double ns[SIZES][ROUNDS + 1];
	struct gmm_list *results;

	for (int size = 0; size < SIZES; size++)
		sources[size] = zeros(GMM_F32, counts[size], GMM_HOST);
	for (int round = 0; round <= ROUNDS; round++) {
		for (int size = 0; size < SIZES; size++) {
			const struct gmm_list list = { 1, &sources[size] };
			double start = now();

			for (int i = 0; i < HITS; i++) {
				need(!gmm_cast_cached(stream, &list, GMM_BF16, NULL, &results),
				     "cast");
				gmm_list_release(results);
			}
			ns[size][round] = (now() - start) / HITS;
			need(!gmm_stream_sync(stream), "sync");
		}
	}
	for (int size = 0; size < SIZES; size++) {
		char name[32];

		snprintf(name, sizeof(name), "%d KiB", (int)(counts[size] / 256));
		/* The first round had the miss. */
		print_rounds(size ? ",\n" : "{", name, ns[size] + 1);
	}
	puts("}");
}

int main(int argc, char **argv)
{
	if (argc != 2 || (strcmp(argv[1], "device") != 0 && strcmp(argv[1], "hit") != 0)) {
		fputs("Usage: cast device|hit\n", stderr);
		return 2;
	}
	need(!gmm_open(NULL, &gmm) && !gmm_stream_create(gmm, NULL, &stream), "open");
	if (!strcmp(argv[1], "device"))
		device_rates();
	else
		hit_costs();
	gmm_close(gmm);
	return 0;
}
