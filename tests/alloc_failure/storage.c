// SPDX-License-Identifier: GPL-2.0
/* Contexts, pools, adoption, streams, kernels and casts. */
#include "scenario.h"

#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))

SCENARIO(a_context, .flags = OPENS_ITS_OWN)
{
	struct gmm_kernel_def def = axpy_def();
	struct gmm *second;
	struct gmm_tensor x, y;

	TRY(gmm_open(NULL, &rig->gmm));
	TRY(gmm_open(GMM_OPTS(gmm_opts, .threads = 3), &second));
	DO(gmm_close(second));
	TRY(gmm_query(rig->gmm, INFO(gmm_info)));
	TRY(gmm_stream_create(rig->gmm, NULL, &rig->stream));
	TRY(gmm_kernel_register(rig->gmm, &def, &rig->axpy));
	x = patterned(rig, BYTES, GMM_DEVICE, 1);
	y = filled_on(rig, rig->stream, BYTES, 0);
	TRY(launch_axpy(rig, y, 1, x));
	TRY(gmm_stream_sync(rig->stream));
	CHECK(holds_pattern(rig, &y, 1));
}

SCENARIO(pools)
{
	static const size_t sizes[] = { 16, 16, BYTES, 5000, MIB / 2, 3 * MIB, 3 * MIB, 40 * MIB };
	gmm_id ids[ARRAY_SIZE(sizes)], found;

	for (uint32_t place = GMM_HOST; place <= GMM_DEVICE; place++) {
		for (size_t i = 0; i < ARRAY_SIZE(ids); i++)
			TRY(gmm_alloc(rig->gmm, sizes[i],
				      GMM_OPTS(gmm_alloc_opts, .place = place,
					       .label = i % 2 ? "label" : NULL,
					       .origin = i % 2 ? "origin" : NULL,
					       .stream = i % 3 ? NULL : rig->stream),
				      &ids[i]));
		for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
			gmm_id id = ids[i * 3 % ARRAY_SIZE(ids)];

			TRY(gmm_lookup(rig->gmm, address(rig, id), &found, &(uint64_t){ 0 }));
			CHECK(found == id);
			TRY(gmm_touch(rig->gmm, id));
			TRY(gmm_free(rig->gmm, id));
			CHECK(gmm_check(rig->gmm, id) == -ESTALE);
			if (i == 4)
				TRY(gmm_pool_trim(rig->gmm, place, 0));
		}
		TRY(gmm_pool_query(rig->gmm, place, INFO(gmm_pool_info)));
		CHECK(!pool_info(rig, place).used);
		TRY(gmm_pool_set_limit(rig->gmm, place, 8 * MIB));
		TRY(gmm_alloc(rig->gmm, 3 * MIB, GMM_OPTS(gmm_alloc_opts, .place = place), ids));
	}
}

SCENARIO(adoption)
{
	const size_t size = MIB / 8;
	struct gmm_tensor device = words(rig, size, GMM_DEVICE), whole = words_at(0, 0, size);
	struct gmm_tensor wider = whole, inner = words_at(0, 0, BYTES);
	char *buffer = map(NULL, 3 * size);

	pattern_set(buffer, size, 1);
	TRY(gmm_adopt(rig->gmm, buffer, size, GMM_OPTS(gmm_adopt_opts, .label = "l", .origin = "o"),
		      &whole.id));
	TRY(gmm_copy(rig->stream, &device, &whole));
	TRY(gmm_adopt(rig->gmm, buffer + size / 2, 5 * size / 2, NULL, &wider.id));
	wider.offset = size;
	TRY(gmm_copy(rig->stream, &wider, &device));
	TRY(gmm_adopt(rig->gmm, address(rig, device.id), BYTES, NULL, &inner.id));
	TRY(gmm_storage_query(rig->gmm, inner.id, INFO(gmm_storage_info)));
	TRY(gmm_stream_sync(rig->stream));
	CHECK(holds_pattern(rig, &inner, 1) && pattern_is(buffer + 3 * size / 2, size, 1));
	TRY(gmm_free(rig->gmm, whole.id));
	TRY(gmm_free(rig->gmm, device.id));
	TRY(gmm_flush(rig->gmm));
}

SCENARIO(streams)
{
	struct gmm_tensor x = words(rig, BYTES, GMM_DEVICE), y = words(rig, BYTES, GMM_DEVICE);
	struct gmm_stream *others[6];
	struct gmm_event event;
	char bytes[BYTES];

	pattern_set(bytes, BYTES, 1);
	TRY(gmm_put(rig->stream, &x, bytes));
	TRY(gmm_fill(rig->stream, &y, &(uint32_t){ 0 }));
	TRY(gmm_event_record(rig->stream, &event));
	for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
		TRY(gmm_stream_create(rig->gmm, NULL, &others[i]));
		TRY(gmm_stream_wait(others[i], &event));
		TRY(gmm_stream_use(others[i], x.id));
		TRY(gmm_launch(others[i], rig->axpy, BYTES / 4, &(struct axpy_args){ .a = !i },
			       LIST(NULL, y, x)));
		TRY(gmm_event_record(others[i], &event));
	}
	TRY(gmm_free(rig->gmm, x.id));
	TRY(gmm_event_sync(&event));
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		DO(must(gmm_stream_destroy(others[i])));
	CHECK(holds_pattern(rig, &y, 1));
}

#define COUNT 64

static struct gmm_tensor halves(struct rig *rig, enum gmm_place place)
{
	struct gmm_tensor tensor = words(rig, COUNT * sizeof(float), place);

	tensor.dtype = GMM_F32;
	must(gmm_fill(rig->stream, &tensor, &(float){ 0.5F }));
	must(gmm_stream_sync(rig->stream));
	return tensor;
}

static bool is_halves(struct rig *rig, const struct gmm_tensor *tensor)
{
	uint16_t got[COUNT];

	CHECK(tensor->dtype == GMM_BF16 && gmm_tensor_count(tensor) == COUNT);
	download(rig, tensor, got);
	for (size_t i = 0; i < COUNT; i++)
		if (got[i] != 0x3f00)
			return false;
	return true;
}

SCENARIO(casts)
{
	struct gmm_tensor src = halves(rig, GMM_DEVICE), dst[2], to[COUNT], from[COUNT];

	for (size_t i = 0; i < ARRAY_SIZE(dst); i++)
		TRY(gmm_tensor_alloc(rig->gmm, GMM_BF16, 1, src.shape, ON_DEVICE(gmm_alloc_opts),
				     &dst[i]));
	TRY(gmm_cast(rig->stream, &dst[0], &src, NULL));

	/* Too many for a kernel's arguments. */
	for (size_t i = 0; i < COUNT; i++) {
		to[i] = dst[1];
		from[i] = src;
		to[i].shape[0] = from[i].shape[0] = 1;
		to[i].offset = 2 * i;
		from[i].offset = 4 * i;
	}
	TRY(gmm_cast_list(rig->stream, &(struct gmm_list){ COUNT, to },
			  &(struct gmm_list){ COUNT, from }, NULL));
	TRY(gmm_stream_sync(rig->stream));
	CHECK(is_halves(rig, &dst[0]) && is_halves(rig, &dst[1]));
}

SCENARIO(cached_casts)
{
	struct gmm_tensor a = halves(rig, GMM_DEVICE), b = halves(rig, GMM_DEVICE);
	struct gmm_stream *other = new_stream(rig);
	struct gmm_list *first, *second;
	uint32_t dtype;

	TRY(gmm_promote(LIST(NULL, a, b), &dtype));
	TRY(gmm_autocast_dtype(rig->gmm, LIST(NULL, a, b), GMM_DEVICE, GMM_BF16, &dtype));
	TRY(gmm_cast_cached(rig->stream, LIST(NAMES("a", "b", "tie"), a, b, a), GMM_BF16, NULL,
			    &first));
	TRY(gmm_touch(rig->gmm, b.id));
	TRY(gmm_autocast(other, LIST(NULL, a, b), GMM_DEVICE, GMM_BF16, NULL, &second));
	TRY(gmm_stream_sync(other));
	CHECK(is_halves(rig, &first->tensors[0]) && is_halves(rig, &first->tensors[2]));
	CHECK(is_halves(rig, &second->tensors[0]) && is_halves(rig, &second->tensors[1]));
	DO(gmm_list_release(first));
	TRY(gmm_free(rig->gmm, a.id));
	TRY(gmm_cast_cache_set_limit(rig->gmm, GMM_DEVICE, 1));
	TRY(gmm_cast_cache_query(rig->gmm, GMM_DEVICE, INFO(gmm_cast_cache_info)));
}
