// SPDX-License-Identifier: GPL-2.0
/* The test rig, its kernels, and helpers for tensors. */
#include <stdatomic.h>
#include <stdio.h>

#include <libgmm/kernel.h>

#include "support.h"

GMM_KERNEL_DECLARE(axpy);
GMM_KERNEL_DECLARE(expect);
GMM_KERNEL_DECLARE(expect_unseen);
extern const char test_kernels_image[], test_kernels_image_end[];

void must(int ret)
{
	if (!ret)
		return;
	fprintf(stderr, "# a helper failed with %d: %s\n", ret, gmm_last_error());
	abort();
}

void must_syscall(bool ok, const char *what)
{
	if (ok)
		return;
	perror(what);
	abort();
}

struct gmm_kernel_def axpy_def(void)
{
	static const struct gmm_param params[] = {
		{ offsetof(struct axpy_args, y), GMM_WRITE, GMM_U32 },
		{ offsetof(struct axpy_args, x), GMM_READ },
	};
	struct gmm_kernel_def def = {
		.size = sizeof(def),
		.name = "axpy",
		.host = axpy,
		.args_size = sizeof(struct axpy_args),
		.params = params,
		.nr_params = 2,
	};

#ifdef HAVE_IMAGE
	def.image = test_kernels_image;
	def.image_size = (uintptr_t)test_kernels_image_end - (uintptr_t)test_kernels_image;
#endif
	return def;
}

#define GPU_GATE_MS 200

static atomic_bool gate_is_open;

static void gate(const void *args, uint64_t begin, uint64_t end)
{
	for (unsigned int ms = *(const unsigned int *)args; ms && !gate_is_open; ms--)
		usleep(1000);
}

void gate_close(struct rig *rig, unsigned int ms)
{
	gate_is_open = false;
	if (rig->gpu && ms > GPU_GATE_MS)
		ms = GPU_GATE_MS;
	must(gmm_launch(rig->stream, rig->gate, 1, &ms, &(struct gmm_list){}));
}

void gate_open(void)
{
	gate_is_open = true;
}

bool gate_holds(const struct rig *rig)
{
	return !rig->gpu || on_double();
}

static void register_helpers(struct rig *rig)
{
	struct gmm_kernel_def def = axpy_def();

	def.name = "expect";
	def.host = expect;
	def.args_size = sizeof(struct expect_args);
	def.params = &(struct gmm_param){ offsetof(struct expect_args, x), GMM_READ };
	def.nr_params = 1;
	must(gmm_kernel_register(rig->gmm, &def, &rig->expect));

	def.name = "expect_unseen";
	def.host = expect_unseen;
	def.nr_params = 0;
	must(gmm_kernel_register(rig->gmm, &def, &rig->expect_unseen));

	def.name = "linger";
	def.host = gate;
	def.args_size = sizeof(struct linger_args);
	must(gmm_kernel_register(rig->gmm, &def, &rig->gate));
}

void rig_open(struct rig *rig, const struct gmm_opts *opts)
{
	struct gmm_opts with_cache = opts ? *opts : *GMM_OPTS(gmm_opts);
	struct gmm_info info = { .size = sizeof(info) };
	struct gmm_kernel_def def = axpy_def();

	/* The registration cache is under test too, and a GPU has none by default. */
	if (!with_cache.cache_bytes)
		with_cache.cache_bytes = 1024 * MIB;
	must(gmm_open(&with_cache, &rig->gmm));
	must(gmm_query(rig->gmm, &info));
	rig->gpu = strcmp(info.device, "host") != 0;
	must(gmm_stream_create(rig->gmm, NULL, &rig->stream));
	must(gmm_kernel_register(rig->gmm, &def, &rig->axpy));
	register_helpers(rig);
}

void rig_close(struct rig *rig)
{
	gmm_close(rig->gmm);
	*rig = (struct rig){};
}

uint32_t pattern_word(uint32_t pattern, size_t i)
{
	return pattern * 0x9e3779b9 + i;
}

void pattern_set(void *addr, size_t bytes, uint32_t pattern)
{
	for (size_t i = 0; i < bytes / 4; i++)
		((uint32_t *)addr)[i] = pattern_word(pattern, i);
}

bool pattern_is(const void *addr, size_t bytes, uint32_t pattern)
{
	for (size_t i = 0; i < bytes / 4; i++)
		if (((const uint32_t *)addr)[i] != pattern_word(pattern, i))
			return false;
	return true;
}

struct gmm_tensor words_at(gmm_id id, uint64_t offset, size_t bytes)
{
	struct gmm_tensor tensor;

	must(gmm_tensor_init(&tensor, id, GMM_U32, 1, (int64_t[]){ bytes / 4 }));
	tensor.offset = offset;
	return tensor;
}

static struct gmm_tensor alloc_like(struct rig *rig, struct gmm_tensor like, enum gmm_place place)
{
	must(gmm_tensor_alloc(rig->gmm, like.dtype, like.ndim, like.shape,
			      GMM_OPTS(gmm_alloc_opts, .place = place), &like));
	return like;
}

struct gmm_tensor words(struct rig *rig, size_t bytes, enum gmm_place place)
{
	return alloc_like(rig, words_at(0, 0, bytes), place);
}

struct gmm_tensor adopted(struct rig *rig, void *addr, size_t bytes, uint32_t flags)
{
	gmm_id id;

	must(gmm_adopt(rig->gmm, addr, bytes, GMM_OPTS(gmm_adopt_opts, .flags = flags), &id));
	return words_at(id, 0, bytes);
}

void *address(struct rig *rig, gmm_id id)
{
	void *addr;

	must(gmm_address(rig->gmm, id, &addr));
	return addr;
}

struct gmm_storage_info query(struct rig *rig, gmm_id id)
{
	struct gmm_storage_info info = { .size = sizeof(info) };

	must(gmm_storage_query(rig->gmm, id, &info));
	return info;
}

static size_t bytes_of(const struct gmm_tensor *tensor)
{
	return gmm_tensor_count(tensor) * gmm_dtype_bits(tensor->dtype) / 8;
}

void upload(struct rig *rig, const struct gmm_tensor *tensor, const void *bytes)
{
	struct gmm_tensor host = alloc_like(rig, *tensor, GMM_HOST);

	memcpy(address(rig, host.id), bytes, bytes_of(tensor));
	must(gmm_copy(rig->stream, tensor, &host));
	must(gmm_stream_sync(rig->stream));
	must(gmm_free(rig->gmm, host.id));
}

void download(struct rig *rig, const struct gmm_tensor *tensor, void *bytes)
{
	struct gmm_tensor host = alloc_like(rig, *tensor, GMM_HOST);

	/* The pool may hand out the very block that the expected bytes were uploaded from. */
	memset(address(rig, host.id), 0xee, bytes_of(tensor));
	must(gmm_copy(rig->stream, &host, tensor));
	must(gmm_stream_sync(rig->stream));
	memcpy(bytes, address(rig, host.id), bytes_of(tensor));
	must(gmm_free(rig->gmm, host.id));
}

struct gmm_tensor patterned(struct rig *rig, size_t bytes, enum gmm_place place, uint32_t pattern)
{
	struct gmm_tensor tensor = words(rig, bytes, place);
	void *buf = malloc(bytes + 1);

	must_syscall(buf, "malloc");
	pattern_set(buf, bytes, pattern);
	upload(rig, &tensor, buf);
	free(buf);
	return tensor;
}

bool holds_pattern(struct rig *rig, const struct gmm_tensor *tensor, uint32_t pattern)
{
	void *buf = calloc(1, bytes_of(tensor) + 1);
	bool same;

	must_syscall(buf, "calloc");
	download(rig, tensor, buf);
	same = pattern_is(buf, bytes_of(tensor), pattern);
	free(buf);
	return same;
}

int launch_axpy(struct rig *rig, struct gmm_tensor y, uint32_t a, struct gmm_tensor x)
{
	return gmm_launch(rig->stream, rig->axpy, gmm_tensor_count(&y),
			  &(struct axpy_args){ .a = a },
			  &(struct gmm_list){ 2, (struct gmm_tensor[]){ y, x } });
}

struct gmm_tensor filled_on(struct rig *rig, struct gmm_stream *stream, size_t bytes,
			    uint32_t value)
{
	struct gmm_tensor tensor = words_at(0, 0, bytes);

	must(gmm_alloc(rig->gmm, bytes,
		       GMM_OPTS(gmm_alloc_opts, .place = GMM_DEVICE, .stream = stream),
		       &tensor.id));
	must(gmm_fill(stream, &tensor, &value));
	return tensor;
}

uint32_t *verdict(struct rig *rig)
{
	struct gmm_tensor word = words(rig, sizeof(uint32_t), GMM_DEVICE);

	upload(rig, &word, &(uint32_t){ 0 });
	return address(rig, word.id);
}

int queue_expect(struct rig *rig, struct gmm_stream *stream, struct gmm_tensor x, uint32_t value,
		 uint32_t *wrong)
{
	return gmm_launch(stream, rig->expect, gmm_tensor_count(&x),
			  &(struct expect_args){ NULL, wrong, value }, &(struct gmm_list){ 1, &x });
}

int queue_expect_unseen(struct rig *rig, struct gmm_stream *stream, const void *x, size_t bytes,
			uint32_t value, uint32_t *wrong)
{
	return gmm_launch(stream, rig->expect_unseen, bytes / 4,
			  &(struct expect_args){ x, wrong, value }, &(struct gmm_list){});
}

bool went_wrong(struct rig *rig, uint32_t *wrong)
{
	struct gmm_tensor word = words_at(0, 0, sizeof(*wrong));
	uint32_t value;

	must(gmm_lookup(rig->gmm, wrong, &word.id, &word.offset));
	download(rig, &word, &value);
	return value;
}

struct gmm_stream *new_stream(struct rig *rig)
{
	struct gmm_stream *stream;

	must(gmm_stream_create(rig->gmm, NULL, &stream));
	return stream;
}

struct gmm_pool_info pool_info(struct rig *rig, enum gmm_place place)
{
	struct gmm_pool_info info = { .size = sizeof(info) };

	must(gmm_pool_query(rig->gmm, place, &info));
	return info;
}

void warm_pool(struct rig *rig, enum gmm_place place, size_t bytes)
{
	gmm_id ids[64];
	size_t count = 0;

	for (ids[count++] = words(rig, bytes, place).id; count <= bytes / MIB; count++)
		ids[count] = words(rig, MIB, place).id;
	while (count)
		must(gmm_free(rig->gmm, ids[--count]));
	pool_info(rig, place);
}
