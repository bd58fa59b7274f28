// SPDX-License-Identifier: GPL-2.0
/* The backends' casts, against an exact reference. tests/cast compares them with ml_dtypes. */
#include "../cast/exact.h"
#include "../cast/fp_mode.h"
#include "fixture.h"

#define THREE_THREADS GMM_OPTS(gmm_opts, .threads = 3)
#define GUARD 0xa5
#define HARD 65536
/* The elements of a dense cast that a GPU gives to one warp. */
#define TILE 1024L

RIG_FIXTURE(cast, THREE_THREADS)

/* Views of two storages, with the input and the expected output. */
struct cast_case {
	struct rig *rig;
	struct gmm_list dst, src;
	struct gmm_tensor all_dst, all_src;
	char *in, *want;
	size_t dst_size, src_size;
	uint64_t random;
	bool saturate;
	void (*inputs)(struct pair pair, void *src, size_t count);
};

static struct cast_case case_create(struct rig *rig, size_t tensors, uint64_t seed)
{
	return (struct cast_case){ rig,
				   { 0, calloc(tensors, sizeof(struct gmm_tensor)) },
				   { 0, calloc(tensors, sizeof(struct gmm_tensor)) },
				   .random = seed,
				   .inputs = hard_inputs };
}

static uint64_t below(struct cast_case *s, uint64_t limit)
{
	return next_random(&s->random) % limit;
}

/* In bytes from the start of the storage. */
static uint64_t offset_of(const struct gmm_tensor *t, uint64_t i)
{
	uint64_t at = 0;

	for (uint32_t d = t->ndim; d--; i /= t->shape[d])
		at += i % t->shape[d] * t->strides[d];
	return t->offset + at * width_of(t->dtype);
}

/* Appends a view after the others. */
static void append(struct gmm_list *list, size_t *size, struct gmm_tensor t, uint64_t skew)
{
	t.offset = (*size + 127) / 64 * 64 + skew * width_of(t.dtype);
	*size = offset_of(&t, gmm_tensor_count(&t) - 1) + width_of(t.dtype);
	list->tensors[list->count++] = t;
}

/* Half of the views are misaligned for vector loads and stores. */
static void add(struct cast_case *s, struct pair pair, struct gmm_tensor dst, struct gmm_tensor src)
{
	dst.dtype = pair.to;
	src.dtype = pair.from;
	append(&s->dst, &s->dst_size, dst, below(s, 2) * below(s, 40));
	append(&s->src, &s->src_size, src, below(s, 2) * below(s, 40));
}

/* @skew is in elements, from a 64-byte boundary. */
static void add_skewed(struct cast_case *s, struct pair pair, int64_t count, uint32_t dst_skew,
		       uint32_t src_skew)
{
	struct gmm_tensor t = { .ndim = 1, .shape = { count }, .strides = { 1 } };

	t.dtype = pair.to;
	append(&s->dst, &s->dst_size, t, dst_skew);
	t.dtype = pair.from;
	append(&s->src, &s->src_size, t, src_skew);
}

static void add_dense(struct cast_case *s, struct pair pair, int64_t count)
{
	const struct gmm_tensor t = { .ndim = 1, .shape = { count }, .strides = { 1 } };

	add(s, pair, t, t);
}

/* Perhaps with its dimensions in another order, with gaps, or, if it is only read, repeated. */
static struct gmm_tensor random_strides(struct cast_case *s, struct gmm_tensor t, bool source)
{
	uint32_t order[GMM_MAX_DIMS] = {};
	bool shuffle = below(s, 2);
	int64_t stride = below(s, 4) ? 1 : 2 + below(s, 2);

	for (uint32_t d = 0; d < t.ndim; d++) {
		uint32_t other = shuffle ? below(s, d + 1) : d;

		order[d] = order[other];
		order[other] = d;
	}
	for (uint32_t d = t.ndim; d--;) {
		t.strides[order[d]] = source && !below(s, 12) ? 0 : stride;
		stride = stride * t.shape[order[d]] + (below(s, 3) ? 0 : below(s, 9));
	}
	return t;
}

static void add_random(struct cast_case *s, int64_t most)
{
	struct gmm_tensor t = { .ndim = below(s, 2) ? 2 : below(s, GMM_MAX_DIMS + 1) }, dst;

	for (uint32_t d = t.ndim; d--; most /= t.shape[d]) {
		int64_t limit = t.ndim > 3 || !below(s, 4) ? 5 : 200;

		t.shape[d] = 1 + below(s, limit < most ? limit : most);
	}
	dst = random_strides(s, t, false);
	add(s, nth_pair(below(s, NR_PAIRS)), dst, random_strides(s, t, true));
}

static struct gmm_tensor bytes(struct rig *rig, size_t size, enum gmm_place place)
{
	struct gmm_tensor t;

	must(gmm_tensor_alloc(rig->gmm, GMM_U8, 1, &(int64_t){ size },
			      GMM_OPTS(gmm_alloc_opts, .place = place), &t));
	return t;
}

static void clobber_output(struct cast_case *s)
{
	must(gmm_fill(s->rig->stream, &s->all_dst, &(uint8_t){ GUARD }));
	must(gmm_stream_sync(s->rig->stream));
}

static void expect_tensor(struct cast_case *s, const struct gmm_tensor *dst,
			  const struct gmm_tensor *src)
{
	const struct pair pair = { dst->dtype, src->dtype, s->saturate };
	const size_t count = gmm_tensor_count(src);
	void *inputs = malloc(count * width_of(pair.from));

	s->inputs(pair, inputs, count);
	for (size_t i = 0; i < count; i++)
		set_element(s->in + offset_of(src, i), 0, pair.from,
			    element_at(inputs, i, pair.from));
	for (size_t i = 0; i < count; i++)
		set_element(s->want + offset_of(dst, i), 0, pair.to,
			    exact_cast(pair, element_at(s->in + offset_of(src, i), 0, pair.from)));
	free(inputs);
}

static void case_prepare(struct cast_case *s, enum gmm_place place)
{
	s->dst_size += 64;
	s->all_dst = bytes(s->rig, s->dst_size, place);
	s->all_src = bytes(s->rig, s->src_size, place);
	s->in = calloc(1, s->src_size);
	s->want = memset(malloc(s->dst_size), GUARD, s->dst_size);
	upload(s->rig, &s->all_dst, s->want);
	for (size_t i = 0; i < s->dst.count; i++) {
		s->dst.tensors[i].id = s->all_dst.id;
		s->src.tensors[i].id = s->all_src.id;
		expect_tensor(s, &s->dst.tensors[i], &s->src.tensors[i]);
	}
	upload(s->rig, &s->all_src, s->in);
}

static int case_cast(struct cast_case *s)
{
	return gmm_cast_list(s->rig->stream, &s->dst, &s->src,
			     GMM_OPTS(gmm_cast_opts, .flags = s->saturate ? GMM_CAST_SATURATE : 0));
}

/* Every byte counts, those between the views too. */
static bool case_is_right(struct cast_case *s)
{
	char *got = malloc(s->dst_size);
	size_t at = 0, i = 0;

	download(s->rig, &s->all_dst, got);
	while (at < s->dst_size && got[at] == s->want[at])
		at++;
	free(got);
	if (at == s->dst_size)
		return true;
	while (i + 1 < s->dst.count && s->dst.tensors[i + 1].offset <= at)
		i++;
	printf("# byte %zu is wrong, near tensor %zu, %s to %s\n", at, i,
	       gmm_dtype_name(s->src.tensors[i].dtype), gmm_dtype_name(s->dst.tensors[i].dtype));
	return false;
}

static void case_free(struct cast_case *s)
{
	must(gmm_free(s->rig->gmm, s->all_dst.id));
	must(gmm_free(s->rig->gmm, s->all_src.id));
	free(s->dst.tensors);
	free(s->src.tensors);
	free(s->in);
	free(s->want);
}

static bool run_case(struct cast_case *s, enum gmm_place place)
{
	bool right;

	case_prepare(s, place);
	must(case_cast(s));
	right = case_is_right(s);
	case_free(s);
	return right;
}

/* A GPU has separate code for aligned, dense data, so each input is cast both ways. */
TEST_F_TIMEOUT(cast, every_pair_is_exact_at_and_beside_its_ties, 300)
{
	for (unsigned int n = 0; n < NR_PAIRS; n++) {
		struct pair pair = nth_pair(n);
		struct cast_case s = case_create(RIG, 2, n);
		const int64_t count = width_of(pair.from) == 1 ? TILE :
				      width_of(pair.from) == 2 ? HARD :
								 HARD / 4;

		s.saturate = pair.saturate;
		add_skewed(&s, pair, count, 0, 0);
		add_skewed(&s, pair, count, 1, 1);
		EXPECT_TRUE(run_case(&s, GMM_DEVICE));
	}
}

static bool is_float(uint32_t dtype)
{
	return dtype == GMM_F64 || dtype == GMM_F32 || dtype == GMM_F16 || dtype == GMM_BF16 ||
	       dtype == GMM_F8_E4M3 || dtype == GMM_F8_E5M2;
}

static uint64_t from_f32(uint32_t dtype, uint32_t bits)
{
	return exact_cast((struct pair){ dtype, GMM_F32 }, bits);
}

/*
 * Each value of the target, the tie above it, and the source's values on either side of both. The
 * ties next to zero and to infinity are left to hard_inputs().
 */
static void every_tie(struct pair pair, void *src, size_t count)
{
	const struct pair back = { pair.from, pair.to };
	const uint64_t codes = 1U << 8 * width_of(pair.to);

	for (size_t i = 0; i < count; i++) {
		const uint64_t code = i / 6 % codes;
		const uint64_t value = exact_cast(back, code),
			       next = exact_cast(back, (code + 1) % codes);
		const uint64_t at = i % 6 < 3 ? value : value + (next - value) / 2;

		set_element(src, i, pair.from, at + i % 3 - 1);
	}
}

TEST_F_TIMEOUT(cast, every_tie_of_a_narrow_type_is_exact, 300)
{
	for (unsigned int n = 0; n < NR_PAIRS; n++) {
		struct pair pair = nth_pair(n);
		struct cast_case s;

		if ((pair.from != GMM_F32 && pair.from != GMM_F64) || width_of(pair.to) > 2)
			continue;
		s = case_create(RIG, 1, n);
		s.saturate = pair.saturate;
		s.inputs = every_tie;
		add_skewed(&s, pair, width_of(pair.to) == 2 ? 6L * HARD : 2 * TILE, 0, 0);
		EXPECT_TRUE(run_case(&s, GMM_DEVICE));
	}
}

/* Ones, and in each tile two other values. Over 32 tiles they visit every place in a thread. */
static void lone_specials(struct pair pair, void *src, size_t count)
{
	/* A signalling NaN where the source has one, and an overflow of the 8-bit floats. */
	const uint64_t minus_infinity = from_f32(pair.from, 0xff800000);
	const uint64_t nan = minus_infinity | 1, large = from_f32(pair.from, 0x47780000);
	const uint64_t one = from_f32(pair.from, 0x3f800000);

	for (size_t i = 0; i < count; i++) {
		const size_t tile = i / TILE;
		const size_t at = tile / 8 * 256 + tile % 8 / 4 * 128 + tile % 8;

		set_element(src, i, pair.from,
			    i % TILE == at	  ? nan :
			    i % TILE == (at ^ 64) ? large :
						    one);
	}
}

/* A GPU's own conversion gets these wrong, so it has to notice each one without help from others. */
TEST_F_TIMEOUT(cast, a_lone_nan_or_overflow_is_exact_wherever_it_is, 300)
{
	for (unsigned int n = 0; n < NR_PAIRS; n++) {
		struct pair pair = nth_pair(n);
		struct cast_case s;

		if (!is_float(pair.from))
			continue;
		s = case_create(RIG, 2, n);
		s.saturate = pair.saturate;
		s.inputs = lone_specials;
		add_skewed(&s, pair, 32 * TILE, 0, 0);
		add_skewed(&s, pair, 8 * TILE, 1, 0);
		EXPECT_TRUE(run_case(&s, GMM_DEVICE));
	}
}

TEST_F_TIMEOUT(cast, any_alignment_and_length_around_a_tile_leaves_the_neighbours_alone, 300)
{
	static const uint32_t skews[][2] = { { 0, 0 }, { 4, 4 }, { 8, 8 }, { 0, 2 },
					     { 2, 0 }, { 0, 4 }, { 4, 0 } };

	for (unsigned int n = 0; n < NR_PAIRS; n++) {
		struct pair pair = nth_pair(n);
		struct cast_case s;

		if (!is_float(pair.from))
			continue;
		s = case_create(RIG, 3 * ARRAY_SIZE(skews), n);
		s.saturate = pair.saturate;
		for (size_t i = 0; i < 3 * ARRAY_SIZE(skews); i++)
			add_skewed(&s, pair, TILE - 1 + i % 3, skews[i / 3][0], skews[i / 3][1]);
		EXPECT_TRUE(run_case(&s, GMM_DEVICE));
	}
}

/* Worked out without the reference. Through F32, each would be rounded twice and come out wrong. */
TEST_F(cast, wide_sources_are_rounded_once)
{
	static const struct {
		uint32_t from, to;
		uint64_t in, out;
	} cases[] = {
		{ GMM_F64, GMM_BF16, 0x3ff0100000000001, 0x3f81 },
		{ GMM_F64, GMM_BF16, 0x3ff02fffffffffff, 0x3f81 },
		{ GMM_F64, GMM_BF16, 0x47efefffffffffff, 0x7f7f },
		{ GMM_F64, GMM_BF16, 0x3790000000000001, 0x0001 },
		{ GMM_F64, GMM_F16, 0x3ff0020000000001, 0x3c01 },
		{ GMM_F64, GMM_F16, 0x40effdffffffffff, 0x7bff },
		{ GMM_F64, GMM_F8_E4M3, 0x407d000000000001, 0x7f },
		{ GMM_F64, GMM_F8_E5M2, 0xbff2000000000001, 0xbd },
		{ GMM_I32, GMM_BF16, 0x40400001, 0x4e81 },
		{ GMM_U32, GMM_BF16, 0xff7fffff, 0x4f7f },
		{ GMM_I64, GMM_BF16, -0x4040000000000001, 0xde81 },
		{ GMM_U64, GMM_BF16, 0x8080000000000001, 0x5f01 },
	};
	struct gmm_tensor src = bytes(RIG, 8, GMM_DEVICE), dst = bytes(RIG, 8, GMM_DEVICE);

	src.ndim = dst.ndim = 0;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint64_t out = 0;

		src.dtype = cases[i].from;
		dst.dtype = cases[i].to;
		upload(RIG, &src, &cases[i].in);
		OK(gmm_cast(STREAM, &dst, &src, NULL));
		download(RIG, &dst, &out);
		EXPECT_EQ(cases[i].out, out) TH_LOG("case %zu", i);
		EXPECT_EQ(cases[i].out, exact_cast((struct pair){ dst.dtype, src.dtype },
						   element_at(&cases[i].in, 0, src.dtype)));
	}
}

TEST_F(cast, any_start_and_length_leaves_the_neighbours_alone)
{
	struct cast_case s = case_create(RIG, 20 * NR_PAIRS, 1);

	for (unsigned int i = 0; i < 20 * NR_PAIRS; i++)
		add_dense(&s, nth_pair(i % NR_PAIRS), 1 + i % 131);
	EXPECT_TRUE(run_case(&s, GMM_DEVICE));
}

TEST_F_TIMEOUT(cast, random_views_on_the_device_and_on_the_host, 300)
{
	for (uint64_t seed = 0; seed < 120; seed++) {
		struct cast_case s = case_create(RIG, 6, seed);

		s.saturate = seed % 2;
		for (size_t i = 0; i <= seed % 6; i++)
			add_random(&s, 15000);
		ASSERT_TRUE(run_case(&s, seed % 5 ? GMM_DEVICE : GMM_HOST))
		TH_LOG("seed %d", (int)seed);
	}
}

/* Each is large enough that one thread's share ends inside it. */
TEST_F_TIMEOUT(cast, threads_share_rows_and_tiles, 300)
{
	static const int64_t strides[][2] = { { 701, 1 }, { 710, 1 }, { 1, 433 }, { 1402, 2 } };
	struct gmm_tensor dst = { .ndim = 2, .shape = { 433, 701 }, .strides = { 701, 1 } },
			  src = dst;
	struct cast_case s = case_create(RIG, ARRAY_SIZE(strides), 1);

	for (size_t i = 0; i < ARRAY_SIZE(strides); i++) {
		memcpy(src.strides, strides[i], sizeof(strides[i]));
		add(&s, (struct pair){ GMM_F32, GMM_I16 }, dst, src);
	}
	EXPECT_TRUE(run_case(&s, GMM_DEVICE));
}

TEST_F(cast, a_dtype_to_itself_keeps_every_bit)
{
	static const uint32_t dtypes[] = { GMM_BOOL, GMM_F8_E8M0, GMM_F8_E5M2FNUZ,
					   GMM_I16,  GMM_BF16,	  GMM_I32,
					   GMM_F32,  GMM_C64,	  GMM_U64 };
	enum {
		SIDE = 40
	};
	struct gmm_tensor src = words(RIG, 8 * SIDE * SIDE, GMM_DEVICE),
			  dst = words(RIG, 8 * SIDE * SIDE, GMM_DEVICE);
	static uint64_t in[SIDE * SIDE], out[SIDE * SIDE];
	uint64_t random = 1;

	for (size_t i = 0; i < ARRAY_SIZE(in); i++)
		in[i] = next_random(&random);
	upload(RIG, &src, in);
	for (size_t n = 0; n < ARRAY_SIZE(dtypes); n++) {
		const size_t width = gmm_dtype_bits(dtypes[n]) / 8;

		dst = (struct gmm_tensor){ dst.id, 0, dtypes[n], 2, { SIDE, SIDE }, { SIDE, 1 } };
		src = (struct gmm_tensor){ src.id, 0, dtypes[n], 2, { SIDE, SIDE }, { 1, SIDE } };
		OK(gmm_cast(STREAM, &dst, &src, NULL));
		download(RIG, &dst, out);
		for (size_t i = 0; i < ARRAY_SIZE(in); i++)
			ASSERT_EQ(0,
				  memcmp((char *)out + i * width,
					 (char *)in + (i % SIDE * SIDE + i / SIDE) * width, width));
	}
}

/* The context's threads start in the mode too. */
TEST_F_TIMEOUT(cast, the_floating_point_mode_changes_nothing, 300)
{
	struct cast_case s = case_create(RIG, NR_PAIRS, 1);
	const uint64_t usual = get_mode();

	for (unsigned int n = 0; n < NR_PAIRS; n++)
		add_dense(&s, nth_pair(n), 2600);
	case_prepare(&s, GMM_HOST);

	for (size_t i = 0; i < NR_MODES; i++) {
		struct gmm_tensor dst, src;
		struct rig rig;

		memset(address(RIG, s.all_dst.id), GUARD, s.dst_size);
		set_mode(hostile_modes[i]);
		rig_open(&rig, THREE_THREADS);
		dst = adopted(&rig, address(RIG, s.all_dst.id), s.dst_size, 0);
		src = adopted(&rig, address(RIG, s.all_src.id), s.src_size, 0);
		for (size_t n = 0; n < NR_PAIRS; n++) {
			s.dst.tensors[n].id = dst.id;
			s.src.tensors[n].id = src.id;
		}
		must(gmm_cast_list(rig.stream, &s.dst, &s.src, NULL));
		rig_close(&rig);
		set_mode(usual);
		EXPECT_TRUE(case_is_right(&s)) TH_LOG("mode %#x", (int)hostile_modes[i]);
	}
	case_free(&s);
}

static uint64_t launches(struct rig *rig)
{
	must(gmm_stream_sync(rig->stream));
	return rig->gpu && on_double() ? double_stats().kernel_launches : 0;
}

/*
 * The lengths are on both sides of what fits in a kernel's arguments, and of the smallest device
 * buffer for a table. The last one's table is larger than the staging buffer.
 */
TEST_F_TIMEOUT(cast, a_list_is_one_launch_eagerly_and_in_a_graph, 300)
{
	static const size_t lengths[] = { 1, 51, 52, 1700, 110000 };
	const uint64_t one = RIG->gpu && on_double();

	for (size_t n = 0; n < ARRAY_SIZE(lengths); n++) {
		struct cast_case s = case_create(RIG, lengths[n], n);
		struct gmm_graph *graph;
		uint64_t before;

		for (size_t i = 0; i < lengths[n]; i++)
			add_dense(&s, nth_pair(i % NR_PAIRS), 1 + i % 3);
		case_prepare(&s, GMM_DEVICE);
		before = launches(RIG);
		OK(case_cast(&s));
		EXPECT_EQ(before + one, launches(RIG));
		EXPECT_TRUE(case_is_right(&s));

		OK(gmm_capture_begin(STREAM));
		OK(case_cast(&s));
		OK(gmm_capture_end(STREAM, LIST(NAMES("dst", "src"), s.all_dst, s.all_src), NULL,
				   &graph));
		for (int replay = 0; replay < 2; replay++) {
			clobber_output(&s);
			before = launches(RIG);
			OK(gmm_graph_launch(graph, STREAM));
			EXPECT_EQ(before + one, launches(RIG));
			EXPECT_TRUE(case_is_right(&s));
		}
		gmm_graph_destroy(graph);
		case_free(&s);
	}
}

TEST_F(cast, long_lists_that_are_queued_or_captured_together_keep_their_own_tables)
{
	struct gmm_tensor bound[6];
	struct gmm_graph *graph;
	struct cast_case s[3];

	for (size_t n = 0; n < ARRAY_SIZE(s); n++) {
		s[n] = case_create(RIG, 900, n);
		for (size_t i = 0; i < (n == 1 ? 900 : 60); i++)
			add_random(&s[n], 50);
		case_prepare(&s[n], GMM_DEVICE);
		bound[2 * n] = s[n].all_dst;
		bound[2 * n + 1] = s[n].all_src;
	}
	for (size_t n = 0; n < ARRAY_SIZE(s); n++)
		OK(case_cast(&s[n]));
	for (size_t n = 0; n < ARRAY_SIZE(s); n++) {
		EXPECT_TRUE(case_is_right(&s[n]));
		clobber_output(&s[n]);
	}

	OK(gmm_capture_begin(STREAM));
	for (size_t n = 0; n < ARRAY_SIZE(s); n++)
		OK(case_cast(&s[n]));
	OK(gmm_capture_end(STREAM,
			   &(struct gmm_list){ 6, bound, NAMES("a", "b", "c", "d", "e", "f") },
			   NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	for (size_t n = 0; n < ARRAY_SIZE(s); n++) {
		EXPECT_TRUE(case_is_right(&s[n]));
		case_free(&s[n]);
	}
}

TEST_HARNESS_MAIN
