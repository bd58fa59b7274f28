// SPDX-License-Identifier: GPL-2.0
/* The cast cache, in each place. Sources hold small whole numbers, which every dtype has exactly. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "../kmod/util.h"
#include "fixture.h"

#define COUNT 1024
#define BYTES (COUNT * sizeof(uint32_t))

FIXTURE(cached)
{
	struct rig rig;
};

FIXTURE_VARIANT(cached)
{
	enum gmm_place place;
};

FIXTURE_VARIANT_ADD(cached, host){ GMM_HOST };
FIXTURE_VARIANT_ADD(cached, device){ GMM_DEVICE };

FIXTURE_SETUP(cached)
{
	rig_open(RIG, NULL);
}

FIXTURE_TEARDOWN(cached)
{
	gate_open();
	rig_close(RIG);
	scratch_remove();
	EXPECT_FALSE(leaked());
}

#define PLACE (variant->place)

static struct gmm_tensor constant(struct rig *rig, enum gmm_place place, uint32_t value)
{
	struct gmm_tensor x = words(rig, BYTES, place);
	uint32_t all[COUNT];

	for (size_t i = 0; i < COUNT; i++)
		all[i] = value;
	upload(rig, &x, all);
	return x;
}

static struct gmm_list *cast_cached(struct gmm_stream *stream, struct gmm_tensor x, uint32_t dtype)
{
	struct gmm_list *list;

	must(gmm_cast_cached(stream, LIST(NULL, x), dtype, NULL, &list));
	return list;
}

/* The last element of a dense tensor, as the rig's stream sees it. */
static float last_of(struct rig *rig, struct gmm_tensor x)
{
	struct gmm_tensor wide;
	float all[COUNT];

	must(gmm_tensor_alloc(rig->gmm, GMM_F32, x.ndim, x.shape,
			      GMM_OPTS(gmm_alloc_opts, .place = query(rig, x.id).place), &wide));
	must(gmm_cast(rig->stream, &wide, &x, NULL));
	download(rig, &wide, all);
	must(gmm_free(rig->gmm, wide.id));
	return all[gmm_tensor_count(&x) - 1];
}

static int cached(struct rig *rig, struct gmm_tensor x)
{
	struct gmm_list *list = cast_cached(rig->stream, x, GMM_BF16);
	float last = last_of(rig, list->tensors[0]);

	gmm_list_release(list);
	return (int)last;
}

static gmm_id cached_id(struct rig *rig, struct gmm_tensor x, uint32_t dtype)
{
	struct gmm_list *list = cast_cached(rig->stream, x, dtype);
	gmm_id id = list->tensors[0].id;

	gmm_list_release(list);
	return id;
}

static struct gmm_cast_cache_info stats(struct rig *rig, enum gmm_place place)
{
	struct gmm_cast_cache_info info = { .size = sizeof(info) };

	must(gmm_cast_cache_query(rig->gmm, place, &info));
	return info;
}

static struct gmm_tensor second_half(struct gmm_tensor x)
{
	return words_at(x.id, BYTES / 2, BYTES / 2);
}

TEST_F(cached, a_result_is_reused_until_its_source_is_written)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), two = constant(RIG, PLACE, 2);

	EXPECT_EQ(1, cached(RIG, x));
	EXPECT_EQ(1, cached(RIG, x));
	OK(gmm_copy(STREAM, &x, &two));
	EXPECT_EQ(2, cached(RIG, x));

	EXPECT_EQ(1, stats(RIG, PLACE).hits);
	EXPECT_EQ(2, stats(RIG, PLACE).misses);
	EXPECT_EQ(1, stats(RIG, PLACE).results);
	EXPECT_EQ(2 * COUNT, stats(RIG, PLACE).bytes);
	EXPECT_EQ(0, stats(RIG, !PLACE).results);
}

TEST_F(cached, fresh_after_a_write_through_another_view_or_an_inner_adoption)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), half = second_half(x);
	struct gmm_tensor two = second_half(constant(RIG, PLACE, 2));
	struct gmm_tensor three = second_half(constant(RIG, PLACE, 3));
	struct gmm_tensor inner =
		adopted(RIG, (char *)address(RIG, x.id) + BYTES / 2, BYTES / 2, 0);

	EXPECT_EQ(1, cached(RIG, x));
	EXPECT_EQ(1, cached(RIG, inner));
	OK(gmm_copy(STREAM, &half, &two));
	EXPECT_EQ(2, cached(RIG, x));
	EXPECT_EQ(2, cached(RIG, inner));
	OK(gmm_copy(STREAM, &inner, &three));
	EXPECT_EQ(3, cached(RIG, x));
}

TEST_F(cached, fresh_after_a_write_through_a_second_adoption_or_a_touch)
{
	uint32_t *buffer = map(NULL, BYTES);
	struct gmm_tensor first = adopted(RIG, buffer, BYTES, 0);
	struct gmm_tensor second = adopted(RIG, buffer + COUNT / 2, BYTES / 2, 0);
	struct gmm_tensor two = second_half(constant(RIG, PLACE, 2));

	EXPECT_EQ(0, cached(RIG, first));
	OK(gmm_copy(STREAM, &second, &two));
	EXPECT_EQ(2, cached(RIG, first));
	buffer[COUNT - 1] = 3;
	OK(gmm_touch(GMM, second.id));
	EXPECT_EQ(3, cached(RIG, first));
}

static struct gmm_graph *graph_that_copies(struct rig *rig, struct gmm_tensor to,
					   struct gmm_tensor from)
{
	struct gmm_graph *graph;

	must(gmm_capture_begin(rig->stream));
	must(gmm_cast(rig->stream, &to, &from, NULL));
	must(gmm_capture_end(rig->stream, LIST(NAMES("to", "from"), to, from), NULL, &graph));
	return graph;
}

TEST_F(cached, fresh_after_a_write_by_a_graph_replay)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1);
	struct gmm_graph *graph = graph_that_copies(RIG, x, constant(RIG, PLACE, 2));

	EXPECT_EQ(1, cached(RIG, x));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_EQ(2, cached(RIG, x));
}

TEST_F(cached, fresh_after_free_and_reuse_and_the_old_result_goes)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), next;
	void *addr = address(RIG, x.id);
	gmm_id old = cached_id(RIG, x, GMM_BF16);

	OK(gmm_stream_sync(STREAM));
	OK(gmm_free(GMM, x.id));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, old));
	EXPECT_EQ(0, pool_info(RIG, PLACE).used);
	next = constant(RIG, PLACE, 2);
	ASSERT_EQ(addr, address(RIG, next.id));
	EXPECT_EQ(2, cached(RIG, next));
}

TEST_F(cached, each_dtype_view_and_overflow_mode_has_its_own_result)
{
	const struct gmm_cast_opts *saturate = GMM_OPTS(gmm_cast_opts, .flags = GMM_CAST_SATURATE);
	struct gmm_tensor x = patterned(RIG, BYTES, PLACE, 0), rows = x, columns;
	const uint32_t dtypes[] = { GMM_F16, GMM_BF16, GMM_F8_E4M3 };
	const float lasts[] = { 1023, 1024 };
	struct gmm_list *list;

	for (size_t i = 0; i < 2 * ARRAY_SIZE(dtypes); i++) {
		list = cast_cached(STREAM, x, dtypes[i % 3]);
		EXPECT_EQ(dtypes[i % 3], list->tensors[0].dtype);
		EXPECT_TRUE(i % 3 == 2 ? __builtin_isnan(last_of(RIG, list->tensors[0])) :
					 last_of(RIG, list->tensors[0]) == lasts[i % 3]);
	}
	OK(gmm_cast_cached(STREAM, LIST(NULL, x), GMM_F8_E4M3, saturate, &list));
	EXPECT_TRUE(last_of(RIG, list->tensors[0]) == 448);
	EXPECT_EQ(3, stats(RIG, PLACE).hits);

	rows.shape[0] = 8;
	columns = rows;
	columns.strides[0] = 32;
	EXPECT_EQ(7, cached(RIG, rows));
	EXPECT_EQ(7 * 32, cached(RIG, columns));
	rows.offset = 4;
	EXPECT_EQ(8, cached(RIG, rows));
}

TEST_F(cached, a_result_that_is_written_or_freed_is_not_reused)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), two = constant(RIG, PLACE, 2);
	struct gmm_list *list = cast_cached(STREAM, x, GMM_BF16);

	OK(gmm_cast(STREAM, list->tensors, &two, NULL));
	EXPECT_EQ(1, cached(RIG, x));
	EXPECT_TRUE(last_of(RIG, list->tensors[0]) == 2);
	gmm_list_release(list);

	OK(gmm_free(GMM, cached_id(RIG, x, GMM_BF16)));
	EXPECT_EQ(1, cached(RIG, x));
	EXPECT_EQ(1, stats(RIG, PLACE).results);
}

TEST_F(cached, a_miss_waits_for_the_last_write_on_another_stream)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), two = constant(RIG, PLACE, 2);
	struct gmm_graph *graph = graph_that_copies(RIG, x, constant(RIG, PLACE, 3));
	struct rig other = *RIG;

	other.stream = new_stream(RIG);
	gate_close(RIG, 100);
	OK(gmm_copy(STREAM, &x, &two));
	EXPECT_EQ(2, cached(&other, x));

	gate_close(RIG, 100);
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_EQ(3, cached(&other, x));
}

/* The kernel's verdict is a write that gmm does not see. */
TEST_F(cached, a_miss_waits_for_a_declared_write_that_was_touched)
{
	struct gmm_tensor x = constant(RIG, GMM_DEVICE, 0), probe = constant(RIG, GMM_DEVICE, 5);
	uint32_t *last = (uint32_t *)address(RIG, x.id) + COUNT - 1;
	struct rig other = *RIG;

	other.stream = new_stream(RIG);
	OK(gmm_stream_use(STREAM, x.id));
	gate_close(RIG, 100);
	OK(queue_expect(RIG, STREAM, probe, 6, last));
	OK(gmm_touch(GMM, x.id));
	EXPECT_EQ(1, cached(&other, x));
}

TEST_F(cached, a_miss_waits_for_such_a_write_through_another_adoption)
{
	struct gmm_tensor probe = constant(RIG, GMM_DEVICE, 5), part, whole;
	struct rig other = *RIG;
	uint32_t *memory;

	if (RIG->gpu)
		SKIP(return, "a GPU's kernel cannot write adopted host memory");
	memory = map(NULL, BYTES);
	part = adopted(RIG, memory + COUNT / 2, BYTES / 2, 0);
	whole = adopted(RIG, memory, BYTES, 0);
	other.stream = new_stream(RIG);
	OK(gmm_stream_use(STREAM, part.id));
	gate_close(RIG, 100);
	OK(queue_expect(RIG, STREAM, probe, 6, memory + COUNT - 1));
	OK(gmm_touch(GMM, part.id));
	EXPECT_EQ(1, cached(&other, whole));
}

TEST_F(cached, a_result_outlives_work_that_the_caller_queued_after_a_hit)
{
	struct gmm_tensor x = constant(RIG, GMM_DEVICE, 1);
	uint32_t *wrong = verdict(RIG), one = 0x3f800000;
	struct rig other = *RIG;
	struct gmm_list *list;

	other.stream = new_stream(RIG);
	warm_pool(RIG, GMM_DEVICE, 4 * MIB);
	cached_id(RIG, x, GMM_F32);
	OK(gmm_stream_sync(STREAM));

	list = cast_cached(other.stream, x, GMM_F32);
	gate_close(&other, 300);
	OK(queue_expect_unseen(RIG, other.stream, address(RIG, list->tensors[0].id), BYTES, one,
			       wrong));
	gmm_list_release(list);
	OK(gmm_fill(STREAM, &x, &(uint32_t){ 2 }));
	cached_id(RIG, x, GMM_F32);
	OK(gmm_stream_sync(STREAM));
	gate_open();
	OK(gmm_stream_sync(other.stream));
	EXPECT_FALSE(went_wrong(RIG, wrong));
}

TEST_F(cached, a_graph_keeps_the_results_that_it_is_bound_to_again)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), y = constant(RIG, PLACE, 2), a, b;
	struct gmm_tensor out[] = { words(RIG, BYTES, PLACE), words(RIG, BYTES, PLACE) };
	struct gmm_graph *graph;
	struct gmm_list *list;

	out[0].dtype = out[1].dtype = GMM_F32;
	OK(gmm_cast_cached(STREAM, LIST(NULL, x, y), GMM_BF16, NULL, &list));
	a = list->tensors[0];
	b = list->tensors[1];
	OK(gmm_capture_begin(STREAM));
	OK(gmm_cast_list(STREAM, &(struct gmm_list){ 2, out }, list, NULL));
	OK(gmm_capture_end(STREAM, LIST(NAMES("a", "b", "0", "1"), a, b, out[0], out[1]), NULL,
			   &graph));
	gmm_list_release(list);
	OK(gmm_cast_cache_set_limit(GMM, PLACE, 1));

	OK(gmm_graph_bind(graph, LIST(NAMES("a"), a), NULL));
	OK(gmm_graph_bind(graph, LIST(NAMES("a", "b"), b, a), NULL));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_EQ(2, (int)last_of(RIG, out[0]));
	OK(gmm_graph_bind(graph, LIST(NAMES("b"), b), NULL));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, a.id));
}

/* The cast was made in a warm-up, so the capture has none. */
TEST_F(cached, a_graph_refuses_a_result_whose_source_has_been_written)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), out = words(RIG, BYTES, PLACE);
	struct gmm_list *list = cast_cached(STREAM, x, GMM_BF16);
	struct gmm_graph *graph;

	out.dtype = GMM_F32;
	OK(gmm_capture_begin(STREAM));
	OK(gmm_cast(STREAM, &out, list->tensors, NULL));
	OK(gmm_capture_end(STREAM, LIST(NAMES("w", "out"), list->tensors[0], out), NULL, &graph));
	gmm_list_release(list);
	OK(gmm_graph_launch(graph, STREAM));

	upload(RIG, &x, (uint32_t[COUNT]){ [COUNT - 1] = 2 });
	FAILS(ESTALE, "\"w\" is a cached cast", gmm_graph_launch(graph, STREAM));
	OK(gmm_graph_bind(graph, LIST(NAMES("w"), cast_cached(STREAM, x, GMM_BF16)->tensors[0]),
			  NULL));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_EQ(2, (int)last_of(RIG, out));
}

TEST_F(cached, an_impossible_allocation_evicts_nothing)
{
	gmm_id id;

	cached_id(RIG, constant(RIG, PLACE, 1), GMM_BF16);
	EXPECT_EQ(-ENOMEM, gmm_alloc(GMM, pool_info(RIG, PLACE).limit + 1,
				     GMM_OPTS(gmm_alloc_opts, .place = PLACE), &id));
	EXPECT_EQ(1, stats(RIG, PLACE).results);
}

TEST_F(cached, a_hit_waits_for_the_cast_on_another_stream)
{
	struct gmm_tensor x = constant(RIG, PLACE, 9);
	struct rig other = *RIG;

	other.stream = new_stream(RIG);
	gate_close(RIG, 100);
	cached_id(RIG, x, GMM_BF16);
	EXPECT_EQ(9, cached(&other, x));
	EXPECT_EQ(1, stats(RIG, PLACE).hits);
}

TEST_F(cached, the_least_recently_used_are_evicted_first)
{
	struct gmm_tensor x[3];
	gmm_id ids[3];

	EXPECT_EQ(pool_info(RIG, PLACE).limit / 4, stats(RIG, PLACE).limit);
	OK(gmm_cast_cache_set_limit(GMM, PLACE, 2 * BYTES));
	for (size_t i = 0; i < 3; i++) {
		x[i] = constant(RIG, PLACE, i);
		ids[i] = cached_id(RIG, x[i], GMM_F32);
		EXPECT_EQ(ids[0], cached_id(RIG, x[0], GMM_F32));
	}
	EXPECT_EQ(-ESTALE, gmm_check(GMM, ids[1]));
	EXPECT_EQ(2 * BYTES, stats(RIG, PLACE).bytes);

	/* A result that can never fit is still returned, and evicts no other. */
	OK(gmm_cast_cache_set_limit(GMM, PLACE, 2 * BYTES - 1));
	EXPECT_EQ(-ESTALE, gmm_check(GMM, cached_id(RIG, x[1], GMM_F64)));
	EXPECT_EQ(ids[0], cached_id(RIG, x[0], GMM_F32));
}

TEST_F(cached, a_result_that_a_caller_holds_outlives_the_budget_and_its_source)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1);
	struct gmm_list *first = cast_cached(STREAM, x, GMM_F16),
			*second = cast_cached(STREAM, x, GMM_F16);
	struct gmm_tensor result = first->tensors[0];

	OK(gmm_cast_cache_set_limit(GMM, PLACE, 1));
	gmm_list_release(first);
	OK(gmm_free(GMM, x.id));
	EXPECT_TRUE(last_of(RIG, result) == 1);
	gmm_list_release(second);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, result.id));
}

TEST_F(cached, a_result_that_a_graph_is_bound_to_outlives_the_budget_and_its_source)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1),
			  out = cast_cached(STREAM, x, GMM_F32)->tensors[0];

	for (int source_dies = 0; source_dies < 2; source_dies++) {
		struct gmm_tensor y = constant(RIG, PLACE, 2 + source_dies);
		struct gmm_list *list = cast_cached(STREAM, y, GMM_F16);
		struct gmm_tensor result = list->tensors[0];
		struct gmm_graph *graph = graph_that_copies(RIG, out, result);

		gmm_list_release(list);
		OK(source_dies ? gmm_free(GMM, y.id) : gmm_cast_cache_set_limit(GMM, PLACE, 1));
		OK(gmm_graph_launch(graph, STREAM));
		EXPECT_TRUE(last_of(RIG, out) == 2 + source_dies);
		gmm_graph_destroy(graph);
		EXPECT_EQ(-ESTALE, gmm_check(GMM, result.id));
		OK(gmm_cast_cache_set_limit(GMM, PLACE, 0));
	}
}

TEST_F(cached, idle_results_are_evicted_before_an_allocation_fails)
{
	struct gmm_tensor x = words(RIG, 4 * MIB, PLACE);
	gmm_id result;

	OK(gmm_cast_cache_set_limit(GMM, PLACE, 64 * MIB));
	result = cached_id(RIG, x, GMM_F64);
	OK(gmm_pool_set_limit(GMM, PLACE, pool_info(RIG, PLACE).reserved));
	OK(gmm_check(GMM, result));
	words(RIG, 8 * MIB, PLACE);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, result));
}

TEST_F(cached, a_capture_records_the_cast_and_so_does_its_file)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), two = constant(RIG, PLACE, 2), out;
	struct gmm_binding scratch_binding = { .size = sizeof(scratch_binding) };
	struct gmm_graph *graph, *loaded;
	struct gmm_list *list;

	out = constant(RIG, PLACE, 0);
	out.dtype = GMM_F32;
	EXPECT_EQ(1, cached(RIG, x));
	OK(gmm_capture_begin(STREAM));
	list = cast_cached(STREAM, x, GMM_BF16);
	OK(gmm_cast(STREAM, &out, list->tensors, NULL));
	gmm_list_release(list);
	OK(gmm_cast_cache_set_limit(GMM, PLACE, 1));
	OK(gmm_capture_end(STREAM, LIST(NAMES("x", "out"), x, out), NULL, &graph));
	OK(gmm_graph_binding(graph, 2, &scratch_binding));
	EXPECT_EQ(GMM_ROLE_SCRATCH, scratch_binding.role);

	OK(gmm_copy(STREAM, &x, &two));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(last_of(RIG, out) == 2);
	OK(gmm_graph_save(graph, scratch("graph"), NULL));
	gmm_graph_destroy(graph);
	EXPECT_EQ(0, stats(RIG, PLACE).results);

	OK(gmm_graph_load(GMM, scratch("graph"), NULL, &loaded));
	OK(gmm_graph_bind(loaded, LIST(NAMES("x", "out"), constant(RIG, PLACE, 3), out), NULL));
	OK(gmm_graph_launch(loaded, STREAM));
	EXPECT_TRUE(last_of(RIG, out) == 3);
	OK(gmm_graph_binding(loaded, 2, &scratch_binding));
	gmm_graph_destroy(loaded);
	EXPECT_EQ(-ESTALE, gmm_check(GMM, scratch_binding.tensor.id));
}

TEST_F(cached, a_captured_result_is_scratch_and_goes_with_an_abandoned_capture)
{
	struct gmm_tensor x = constant(RIG, PLACE, 4), out = words(RIG, BYTES, PLACE);
	struct gmm_list *list, *again;
	struct gmm_graph *graph;
	uint32_t dtype;

	out.dtype = GMM_F32;
	OK(gmm_capture_begin(STREAM));
	list = cast_cached(STREAM, x, GMM_F16);
	OK(gmm_autocast_dtype(GMM, list, PLACE, GMM_BF16, &dtype));
	OK(gmm_autocast(STREAM, list, PLACE, dtype, NULL, &again));
	OK(gmm_copy(STREAM, &out, again->tensors));
	OK(gmm_capture_end(STREAM, LIST(NAMES("x", "out"), x, out), NULL, &graph));
	OK(gmm_graph_launch(graph, STREAM));
	EXPECT_TRUE(last_of(RIG, out) == 4);

	OK(gmm_capture_begin(STREAM));
	cached_id(RIG, x, GMM_F16);
	EXPECT_EQ(-EOPNOTSUPP, gmm_cast_cached(STREAM, LIST(NULL, x), GMM_I8, NULL, &list));
	FAILS(EOPNOTSUPP, "refused during",
	      gmm_capture_end(STREAM, LIST(NAMES("x"), x), NULL, &graph));
	OK(gmm_capture_begin(STREAM));
	cached_id(RIG, x, GMM_F16);
	OK(gmm_stream_destroy(STREAM));
	EXPECT_EQ(0, stats(RIG, PLACE).results);
}

TEST_F(cached, autocast_casts_what_is_eligible_and_passes_the_rest)
{
	struct gmm_tensor ints = constant(RIG, PLACE, 3), absent = {}, elsewhere, f64, f32, f16;
	struct gmm_list *out, *in;
	uint32_t dtype;

	elsewhere = cast_cached(STREAM, constant(RIG, !PLACE, 3), GMM_F32)->tensors[0];
	f64 = cast_cached(STREAM, ints, GMM_F64)->tensors[0];
	f32 = cast_cached(STREAM, ints, GMM_F32)->tensors[0];
	f16 = cast_cached(STREAM, ints, GMM_F16)->tensors[0];
	in = LIST(NAMES("a", "b", "c", "d", "e", "f"), f16, absent, ints, elsewhere, f64, f32);

	in->count--;
	OK(gmm_autocast_dtype(GMM, in, PLACE, GMM_F16, &dtype));
	EXPECT_EQ(GMM_F16, dtype);
	in->count++;
	OK(gmm_autocast_dtype(GMM, in, PLACE, GMM_F16, &dtype));
	EXPECT_EQ(GMM_F32, dtype);

	OK(gmm_autocast(STREAM, in, PLACE, dtype, NULL, &out));
	EXPECT_EQ(GMM_F32, gmm_list_find(out, "a")->dtype);
	EXPECT_TRUE(last_of(RIG, out->tensors[0]) == 3);
	for (size_t i = 1; i < in->count; i++)
		EXPECT_EQ(in->tensors[i].id, out->tensors[i].id);

	OK(gmm_autocast(STREAM, in, PLACE, GMM_BF16, NULL, &out));
	EXPECT_EQ(elsewhere.id, out->tensors[3].id);
	EXPECT_EQ(GMM_BF16, out->tensors[5].dtype);
}

TEST_F(cached, a_wrong_tensor_is_named_and_nothing_is_kept)
{
	struct gmm_tensor x = constant(RIG, PLACE, 1), odd = x, dead = words(RIG, 4, PLACE);
	const char **names = NAMES("good", "bad");
	struct gmm_list *list;

	OK(gmm_free(GMM, dead.id));
	FAILS(ESTALE, "tensor \"bad\"",
	      gmm_cast_cached(STREAM, LIST(names, x, dead), GMM_F16, NULL, &list));
	odd.dtype = GMM_F8_E8M0;
	FAILS(EOPNOTSUPP, "tensor 1: F8_E8M0 to F16",
	      gmm_cast_cached(STREAM, LIST(NULL, x, odd), GMM_F16, NULL, &list));
	odd = words_at(x.id, 4, BYTES);
	FAILS(EINVAL, "overrun", gmm_cast_cached(STREAM, LIST(NULL, odd), GMM_F16, NULL, &list));
	FAILS(EINVAL, "99 is not a dtype", gmm_cast_cached(STREAM, LIST(NULL, x), 99, NULL, &list));
	FAILS(EINVAL, "NULL", gmm_cast_cached(STREAM, NULL, GMM_F16, NULL, &list));
	EXPECT_EQ(0, stats(RIG, PLACE).results);
	EXPECT_EQ(1, cached(RIG, x));
}

/* Sets the first word of @x to 1, without gmm's knowing. */
static void write_undeclared(struct rig *rig, struct gmm_tensor x)
{
	uint32_t *first = address(rig, x.id);

	must(gmm_stream_sync(rig->stream));
	if (query(rig, x.id).place == GMM_HOST)
		*first = 1;
	else
		must(queue_expect(rig, rig->stream, constant(rig, GMM_DEVICE, 0), 1, first));
}

TEST_F(cached, verify_reports_an_undeclared_write)
{
	struct gmm_tensor x, first;
	struct gmm_list *list;

	rig_close(RIG);
	setenv("GMM_DEBUG", "verify", 1);
	rig_open(RIG, NULL);
	x = constant(RIG, PLACE, 2);
	first = words_at(x.id, 0, 4);
	EXPECT_EQ(2, cached(RIG, first));
	EXPECT_EQ(2, cached(RIG, first));

	write_undeclared(RIG, x);
	FAILS(EUCLEAN, "gmm_touch()",
	      gmm_cast_cached(STREAM, LIST(NULL, first), GMM_BF16, NULL, &list));
	EXPECT_EQ(1, cached(RIG, first));

	write_undeclared(RIG, cast_cached(STREAM, x, GMM_F32)->tensors[0]);
	FAILS(EUCLEAN, "a cast's result",
	      gmm_cast_cached(STREAM, LIST(NULL, x), GMM_F32, NULL, &list));
}

struct hitter {
	struct gmm_stream *stream;
	struct gmm_tensor x;
	_Atomic int state; /* 1 once it has finished, -1 if it cannot forbid system calls */
};

static void *hit_without_system_calls(void *arg)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct hitter *h = arg;

	gmm_list_release(cast_cached(h->stream, h->x, GMM_BF16));
	if (prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		  &(struct sock_fprog){ ARRAY_SIZE(rules), rules })) {
		h->state = -1;
		return NULL;
	}
	for (int i = 0; i < 1000; i++)
		gmm_list_release(cast_cached(h->stream, h->x, GMM_BF16));
	h->state = 1;
	syscall(SYS_exit, 0);
	return NULL;
}

TEST_F(cached, a_hit_makes_no_system_call_and_no_driver_call)
{
	struct hitter h = { new_stream(RIG), constant(RIG, PLACE, 1) };
	pthread_t thread;
	uint64_t calls;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
	SKIP(return, "a sanitizer makes system calls of its own");
#endif
	EXPECT_EQ(1, cached(RIG, h.x));
	calls = double_stats().calls;
	ASSERT_EQ(0, pthread_create(&thread, NULL, hit_without_system_calls, &h));
	pthread_join(thread, NULL);
	if (h.state < 0)
		SKIP(return, "seccomp is not available");
	EXPECT_EQ(1001, stats(RIG, PLACE).hits);
	EXPECT_EQ(calls, double_stats().calls);
}

struct worker {
	pthread_t thread;
	struct rig rig;
	enum gmm_place place;
	struct gmm_tensor *common;
	int wrong;
};

/* All share some sources, and each keeps writing and replacing one of its own. */
static void *work(void *arg)
{
	struct worker *w = arg;
	struct gmm_tensor own = constant(&w->rig, w->place, 0);

	for (int round = 0; round < 120; round++) {
		struct gmm_tensor *common = &w->common[round % 4];

		w->wrong += cached(&w->rig, *common) != round % 4;
		must(gmm_copy(w->rig.stream, &own, common));
		w->wrong += cached(&w->rig, own) != round % 4;
		if (round % 8)
			continue;
		must(gmm_free(w->rig.gmm, own.id));
		own = words(&w->rig, BYTES, w->place);
	}
	return NULL;
}

TEST_F(cached, threads_share_a_cache_that_is_too_small)
{
	struct gmm_tensor common[4];
	struct worker workers[4];

	OK(gmm_cast_cache_set_limit(GMM, PLACE, 3 * BYTES));
	for (uint32_t i = 0; i < 4; i++)
		common[i] = constant(RIG, PLACE, i);
	for (struct worker *w = workers; w < workers + 4; w++) {
		*w = (struct worker){ .rig = *RIG, PLACE, common };
		w->rig.stream = new_stream(RIG);
		ASSERT_EQ(0, pthread_create(&w->thread, NULL, work, w));
	}
	for (struct worker *w = workers; w < workers + 4; w++) {
		pthread_join(w->thread, NULL);
		EXPECT_EQ(0, w->wrong);
	}
	EXPECT_GE(3 * BYTES, stats(RIG, PLACE).bytes);
}

TEST_HARNESS_MAIN
