// SPDX-License-Identifier: GPL-2.0
/* The constants, layouts and declarations of 1.0. This file never changes. */
#include <libgmm.h>

#define VALUE(name, value) _Static_assert((name) == (value), #name " has changed")
/* Only of the structs that do not start with their size. */
#define SIZE(tag, bytes) _Static_assert(sizeof(struct tag) == (bytes), #tag " has changed")
/* NOLINTBEGIN(bugprone-macro-parentheses): a type takes none */
#define FIELD(tag, name, offset, type)                                                   \
	_Static_assert(offsetof(struct tag, name) == (offset) &&                         \
			       _Generic(((struct tag *)0)->name, type : 1, default : 0), \
		       #tag "." #name " has changed")
/* NOLINTEND(bugprone-macro-parentheses) */

VALUE(GMM_OPEN_REQUIRE_MODULE, 1);
VALUE(GMM_OPEN_NO_MODULE, 2);
VALUE(GMM_OPEN_DONTFORK, 4);

FIELD(gmm_opts, size, 0, size_t);
FIELD(gmm_opts, device, 8, const char *);
FIELD(gmm_opts, flags, 16, uint32_t);
FIELD(gmm_opts, threads, 20, uint32_t);
FIELD(gmm_opts, cache_bytes, 24, uint64_t);

FIELD(gmm_info, size, 0, size_t);
FIELD(gmm_info, device, 8, const char *);
FIELD(gmm_info, model, 16, const char *);
FIELD(gmm_info, threads, 24, uint32_t);
FIELD(gmm_info, module_abi, 28, uint32_t);

VALUE(GMM_HOST, 0);
VALUE(GMM_DEVICE, 1);

VALUE(GMM_ALLOC_SCRATCH, 1);

FIELD(gmm_alloc_opts, size, 0, size_t);
FIELD(gmm_alloc_opts, label, 8, const char *);
FIELD(gmm_alloc_opts, origin, 16, const char *);
FIELD(gmm_alloc_opts, place, 24, uint32_t);
FIELD(gmm_alloc_opts, flags, 28, uint32_t);
FIELD(gmm_alloc_opts, stream, 32, struct gmm_stream *);
FIELD(gmm_alloc_opts, arena, 40, struct gmm_arena *);

VALUE(GMM_ADOPT_READONLY, 1);
VALUE(GMM_ADOPT_STRICT, 2);
VALUE(GMM_ADOPT_TRUSTED, 4);

FIELD(gmm_adopt_opts, size, 0, size_t);
FIELD(gmm_adopt_opts, label, 8, const char *);
FIELD(gmm_adopt_opts, origin, 16, const char *);
FIELD(gmm_adopt_opts, flags, 24, uint32_t);

VALUE(GMM_OWNED, 0);
VALUE(GMM_PINNED, 1);
VALUE(GMM_WATCHED, 2);
VALUE(GMM_TRUSTED, 3);
VALUE(GMM_CHECKED, 4);

FIELD(gmm_storage_info, size, 0, size_t);
FIELD(gmm_storage_info, bytes, 8, uint64_t);
FIELD(gmm_storage_info, version, 16, uint64_t);
FIELD(gmm_storage_info, place, 24, uint32_t);
FIELD(gmm_storage_info, guarantee, 28, uint32_t);

FIELD(gmm_pool_info, size, 0, size_t);
FIELD(gmm_pool_info, limit, 8, uint64_t);
FIELD(gmm_pool_info, peak_reserved, 24, uint64_t);
FIELD(gmm_pool_info, used, 32, uint64_t);
FIELD(gmm_pool_info, peak_used, 40, uint64_t);
FIELD(gmm_pool_info, pending, 48, uint64_t);
FIELD(gmm_pool_info, largest_free, 56, uint64_t);
FIELD(gmm_pool_info, pinned, 64, uint64_t);

FIELD(gmm_arena_opts, size, 0, size_t);
FIELD(gmm_arena_opts, base, 8, uint64_t);
FIELD(gmm_arena_opts, capacity, 16, uint64_t);
VALUE(GMM_MAX_DIMS, 8);

VALUE(GMM_BOOL, 1);
VALUE(GMM_F4, 2);
VALUE(GMM_F6_E2M3, 3);
VALUE(GMM_F6_E3M2, 4);
VALUE(GMM_U8, 5);
VALUE(GMM_I8, 6);
VALUE(GMM_F8_E5M2, 7);
VALUE(GMM_F8_E4M3, 8);
VALUE(GMM_F8_E8M0, 9);
VALUE(GMM_F8_E4M3FNUZ, 10);
VALUE(GMM_F8_E5M2FNUZ, 11);
VALUE(GMM_I16, 12);
VALUE(GMM_U16, 13);
VALUE(GMM_F16, 14);
VALUE(GMM_BF16, 15);
VALUE(GMM_I32, 16);
VALUE(GMM_U32, 17);
VALUE(GMM_F32, 18);
VALUE(GMM_C64, 19);
VALUE(GMM_F64, 20);
VALUE(GMM_I64, 21);
VALUE(GMM_U64, 22);

FIELD(gmm_tensor, id, 0, gmm_id);
FIELD(gmm_tensor, offset, 8, uint64_t);
FIELD(gmm_tensor, dtype, 16, uint32_t);
FIELD(gmm_tensor, ndim, 20, uint32_t);
FIELD(gmm_tensor, shape, 24, int64_t *);
FIELD(gmm_tensor, strides, 88, int64_t *);
SIZE(gmm_tensor, 152);

FIELD(gmm_list, count, 0, size_t);
FIELD(gmm_list, tensors, 8, struct gmm_tensor *);
FIELD(gmm_list, names, 16, const char *const *);
SIZE(gmm_list, 24);

FIELD(gmm_stream_opts, size, 0, size_t);
VALUE(GMM_PUT_MAX, 4096);

VALUE(GMM_WRITE, 0);
VALUE(GMM_READ, 1);

FIELD(gmm_param, offset, 0, uint32_t);
FIELD(gmm_param, access, 4, uint32_t);
FIELD(gmm_param, dtype, 8, uint32_t);
SIZE(gmm_param, 12);

VALUE(GMM_KERNEL_HOST_CALL, 1);

FIELD(gmm_kernel_def, size, 0, size_t);
FIELD(gmm_kernel_def, name, 8, const char *);
FIELD(gmm_kernel_def, host, 16, void (*)(const void *args, uint64_t begin, uint64_t end));
FIELD(gmm_kernel_def, image, 24, const void *);
FIELD(gmm_kernel_def, image_size, 32, size_t);
FIELD(gmm_kernel_def, args_size, 40, size_t);
FIELD(gmm_kernel_def, params, 48, const struct gmm_param *);
FIELD(gmm_kernel_def, nr_params, 56, size_t);
FIELD(gmm_kernel_def, flags, 64, uint32_t);
FIELD(gmm_kernel_def, grain, 68, uint32_t);

FIELD(gmm_event, stream, 0, struct gmm_stream *);
FIELD(gmm_event, point, 8, uint64_t);
SIZE(gmm_event, 16);

VALUE(GMM_CAST_SATURATE, 1);

FIELD(gmm_cast_opts, size, 0, size_t);
FIELD(gmm_cast_opts, flags, 8, uint32_t);

FIELD(gmm_cast_cache_info, size, 0, size_t);
FIELD(gmm_cast_cache_info, limit, 8, uint64_t);
FIELD(gmm_cast_cache_info, results, 16, uint64_t);
FIELD(gmm_cast_cache_info, bytes, 24, uint64_t);
FIELD(gmm_cast_cache_info, hits, 32, uint64_t);
FIELD(gmm_cast_cache_info, misses, 40, uint64_t);

VALUE(GMM_ENTRY_CHECKSUMS, 1);
VALUE(GMM_ENTRY_REWRITTEN, 2);
VALUE(GMM_ENTRY_TIED, 4);

FIELD(gmm_entry, size, 0, size_t);
FIELD(gmm_entry, name, 8, const char *);
FIELD(gmm_entry, shape, 16, const int64_t *);
FIELD(gmm_entry, bytes, 24, uint64_t);
FIELD(gmm_entry, dtype, 32, uint32_t);
FIELD(gmm_entry, ndim, 36, uint32_t);
FIELD(gmm_entry, file, 40, const char *);
FIELD(gmm_entry, view_of, 48, const char *);
FIELD(gmm_entry, flags, 56, uint32_t);
FIELD(gmm_entry, offset, 64, uint64_t);
FIELD(gmm_entry, strides, 72, const int64_t *);

VALUE(GMM_LOAD_NO_VERIFY, 1);
VALUE(GMM_LOAD_VERIFY_FIRST, 2);
VALUE(GMM_LOAD_BUFFERED, 4);
VALUE(GMM_LOAD_CONVERT, 8);
VALUE(GMM_LOAD_SATURATE, 16);

FIELD(gmm_part, name, 0, const char *);
FIELD(gmm_part, sliced, 8, uint32_t);
FIELD(gmm_part, dim, 12, uint32_t);
FIELD(gmm_part, start, 16, int64_t);
FIELD(gmm_part, stop, 24, int64_t);
SIZE(gmm_part, 32);

FIELD(gmm_load_opts, size, 0, size_t);
FIELD(gmm_load_opts, place, 8, uint32_t);
FIELD(gmm_load_opts, flags, 12, uint32_t);
FIELD(gmm_load_opts, dtype, 16, uint32_t);
FIELD(gmm_load_opts, parts, 24, const struct gmm_part *);
FIELD(gmm_load_opts, nr_parts, 32, size_t);
FIELD(gmm_load_opts, progress, 40, gmm_progress_fn);
FIELD(gmm_load_opts, progress_arg, 48, void *);
FIELD(gmm_load_opts, arena, 56, struct gmm_arena *);

FIELD(gmm_driver_info, size, 0, size_t);
FIELD(gmm_driver_info, version, 8, uint32_t);
FIELD(gmm_driver_info, gpus, 12, uint32_t);
FIELD(gmm_driver_info, error, 16, uint32_t);

FIELD(gmm_shared_room, size, 0, size_t);
FIELD(gmm_shared_room, budget, 8, uint64_t);
FIELD(gmm_shared_room, used, 16, uint64_t);
FIELD(gmm_shared_room, available, 24, uint64_t);

VALUE(GMM_SAVE_NO_CHECKSUMS, 1);
VALUE(GMM_SAVE_NO_SYNC, 2);
VALUE(GMM_SAVE_KEEP_VIEWS, 4);

VALUE(GMM_SAVED_NOT_ATOMIC, 1);
VALUE(GMM_SAVED_BLOCKING, 2);

FIELD(gmm_save_opts, size, 0, size_t);
FIELD(gmm_save_opts, metadata, 8, const char *const *);
FIELD(gmm_save_opts, flags, 16, uint32_t);
FIELD(gmm_save_opts, shard_size, 24, uint64_t);
FIELD(gmm_save_opts, snapshot_bytes, 32, uint64_t);
FIELD(gmm_save_opts, progress, 40, gmm_progress_fn);
FIELD(gmm_save_opts, progress_arg, 48, void *);
FIELD(gmm_save_opts, caveats, 56, uint32_t *);

FIELD(gmm_writer_entry, name, 0, const char *);
FIELD(gmm_writer_entry, dtype, 8, uint32_t);
FIELD(gmm_writer_entry, ndim, 12, uint32_t);
FIELD(gmm_writer_entry, shape, 16, const int64_t *);
FIELD(gmm_writer_entry, view_of, 24, const char *);
FIELD(gmm_writer_entry, offset, 32, uint64_t);
FIELD(gmm_writer_entry, strides, 40, const int64_t *);
SIZE(gmm_writer_entry, 48);

FIELD(gmm_shared_opts, size, 0, size_t);
FIELD(gmm_shared_opts, folder, 8, const char *);
FIELD(gmm_shared_opts, budget, 16, uint64_t);
FIELD(gmm_shared_opts, flags, 24, uint32_t);

VALUE(GMM_SHARED_REQUIRE, 1);

VALUE(GMM_SHARED_HIT, 0);
VALUE(GMM_SHARED_ADDED, 1);
VALUE(GMM_SHARED_BYPASSED, 2);

FIELD(gmm_shared_info, size, 0, size_t);
FIELD(gmm_shared_info, reason, 8, const char *);
FIELD(gmm_shared_info, bytes, 16, uint64_t);
FIELD(gmm_shared_info, outcome, 24, uint32_t);
FIELD(gmm_shared_info, fd, 28, int32_t);
FIELD(gmm_shared_info, offset, 32, uint64_t);

FIELD(gmm_shared_entry, size, 0, size_t);
FIELD(gmm_shared_entry, source, 8, const char *);
FIELD(gmm_shared_entry, bytes, 16, uint64_t);
FIELD(gmm_shared_entry, tensors, 24, uint64_t);
FIELD(gmm_shared_entry, last_used, 32, int64_t);
FIELD(gmm_shared_entry, dtype, 40, uint32_t);
FIELD(gmm_shared_entry, attached, 44, uint32_t);
FIELD(gmm_shared_entry, stale, 48, uint32_t);

VALUE(GMM_ROLE_AUTO, 0);
VALUE(GMM_ROLE_INPUT, 1);
VALUE(GMM_ROLE_OUTPUT, 2);
VALUE(GMM_ROLE_WEIGHT, 3);
VALUE(GMM_ROLE_STATE, 4);
VALUE(GMM_ROLE_SCRATCH, 5);

FIELD(gmm_scratch_area_opts, size, 0, size_t);

FIELD(gmm_capture_opts, size, 0, size_t);
FIELD(gmm_capture_opts, roles, 8, const uint32_t *);
FIELD(gmm_capture_opts, area, 16, struct gmm_scratch_area *);

VALUE(GMM_BIND_IGNORE_EXTRA, 1);

VALUE(GMM_BOUND_NOT, 0);
VALUE(GMM_BOUND_IN_PLACE, 1);
VALUE(GMM_BOUND_BY_COPY, 2);

FIELD(gmm_bind_opts, size, 0, size_t);
FIELD(gmm_bind_opts, flags, 8, uint32_t);
FIELD(gmm_bind_opts, reserved, 12, uint32_t);
FIELD(gmm_bind_opts, how, 16, uint32_t *);

FIELD(gmm_binding, size, 0, size_t);
FIELD(gmm_binding, name, 8, const char *);
FIELD(gmm_binding, tensor, 16, struct gmm_tensor);
FIELD(gmm_binding, access, 168, uint32_t);
FIELD(gmm_binding, role, 172, uint32_t);
FIELD(gmm_binding, place, 176, uint32_t);
FIELD(gmm_binding, slot, 184, struct gmm_tensor);

FIELD(gmm_graph_info, size, 0, size_t);
FIELD(gmm_graph_info, nodes, 8, uint64_t);
FIELD(gmm_graph_info, edges, 16, uint64_t);
FIELD(gmm_graph_info, bindings, 24, uint64_t);
FIELD(gmm_graph_info, scratch_bytes, 32, uint64_t);
FIELD(gmm_graph_info, scratch_peak, 40, uint64_t);
FIELD(gmm_graph_info, launches, 48, uint64_t);
FIELD(gmm_graph_info, instantiations, 56, uint64_t);
FIELD(gmm_graph_info, updates, 64, uint64_t);

FIELD(gmm_output, tensor, 0, struct gmm_tensor);
FIELD(gmm_output, version, 152, uint64_t);
SIZE(gmm_output, 160);

VALUE(GMM_FATE_UNBOUND, 0);
VALUE(GMM_FATE_FREED, 1);
VALUE(GMM_FATE_UNMAPPED, 2);
VALUE(GMM_FATE_REPLACED, 3);
VALUE(GMM_FATE_DISTURBED, 4);
VALUE(GMM_FATE_RELEASED, 5);
VALUE(GMM_FATE_ORPHANED, 6);
VALUE(GMM_FATE_OUTDATED, 7);

FIELD(gmm_casualty, size, 0, size_t);
FIELD(gmm_casualty, name, 8, const char *);
FIELD(gmm_casualty, text, 16, const char *);
FIELD(gmm_casualty, label, 24, const char *);
FIELD(gmm_casualty, origin, 32, const char *);
FIELD(gmm_casualty, old_id, 40, gmm_id);
FIELD(gmm_casualty, old_address, 48, void *);
FIELD(gmm_casualty, new_id, 56, gmm_id);
FIELD(gmm_casualty, new_address, 64, void *);
FIELD(gmm_casualty, fate, 72, uint32_t);

FIELD(gmm_graph_cache_opts, size, 0, size_t);
FIELD(gmm_graph_cache_opts, limit, 8, size_t);
FIELD(gmm_graph_cache_opts, explain, 16, gmm_explain_fn);
FIELD(gmm_graph_cache_opts, explain_arg, 24, void *);

FIELD(gmm_graph_cache_info, size, 0, size_t);
FIELD(gmm_graph_cache_info, graphs, 8, uint64_t);
FIELD(gmm_graph_cache_info, hits, 16, uint64_t);
FIELD(gmm_graph_cache_info, rebinds, 24, uint64_t);
FIELD(gmm_graph_cache_info, captures, 32, uint64_t);
FIELD(gmm_graph_cache_info, recaptures, 40, uint64_t);
FIELD(gmm_graph_cache_info, evictions, 48, uint64_t);

FIELD(gmm_graphs, count, 0, size_t);
FIELD(gmm_graphs, graphs, 8, struct gmm_graph *const *);
FIELD(gmm_graphs, names, 16, const char *const *);
SIZE(gmm_graphs, 24);

VALUE(GMM_GRAPH_SAVE_TEST, 1);

VALUE(GMM_GRAPH_SAVED_GLOBALS, 1);

FIELD(gmm_graph_save_opts, size, 0, size_t);
FIELD(gmm_graph_save_opts, flags, 8, uint32_t);
FIELD(gmm_graph_save_opts, caveats, 16, uint32_t *);

VALUE(GMM_GRAPH_LOAD_ANY_DEVICE, 1);
VALUE(GMM_GRAPH_LOAD_TEST, 2);

FIELD(gmm_graph_load_opts, size, 0, size_t);
FIELD(gmm_graph_load_opts, name, 8, const char *);
FIELD(gmm_graph_load_opts, area, 16, struct gmm_scratch_area *);
FIELD(gmm_graph_load_opts, flags, 24, uint32_t);
FIELD(gmm_graph_load_opts, weights, 32, const struct gmm_checkpoint *);

VALUE(GMM_IMPORT_OPAQUE, 1);

FIELD(gmm_site, kernel, 0, const char *);
FIELD(gmm_site, offset, 8, uint64_t);
SIZE(gmm_site, 16);

FIELD(gmm_import_opts, size, 0, size_t);
FIELD(gmm_import_opts, roles, 8, const uint32_t *);
FIELD(gmm_import_opts, ignored, 16, const struct gmm_site *);
FIELD(gmm_import_opts, nr_ignored, 24, size_t);
FIELD(gmm_import_opts, flags, 32, uint32_t);

VALUE(GMM_TRACE_NO_PLAN, 1);

FIELD(gmm_trace_opts, size, 0, size_t);
FIELD(gmm_trace_opts, flags, 8, uint32_t);

FIELD(gmm_traced_figures, size, 0, size_t);
FIELD(gmm_traced_figures, device, 8, const char *);
FIELD(gmm_traced_figures, ids_in_file, 16, uint64_t);
FIELD(gmm_traced_figures, storages, 24, uint64_t);
FIELD(gmm_traced_figures, peak_bytes, 32, uint64_t);
FIELD(gmm_traced_figures, peak_moment, 40, uint64_t);
FIELD(gmm_traced_figures, peak_storages, 48, uint64_t);
FIELD(gmm_traced_figures, believed_peak_bytes, 56, uint64_t);
FIELD(gmm_traced_figures, planned_bytes, 64, uint64_t);
VALUE(GMM_TRACE_ALL_DEVICES, SIZE_MAX);

FIELD(gmm_trace_info, size, 0, size_t);
FIELD(gmm_trace_info, schema, 8, const char *);
FIELD(gmm_trace_info, nodes, 16, uint64_t);
FIELD(gmm_trace_info, moments, 24, uint64_t);
FIELD(gmm_trace_info, devices, 32, uint64_t);
FIELD(gmm_trace_info, unborn, 40, uint64_t);
FIELD(gmm_trace_info, unstrided, 48, uint64_t);
FIELD(gmm_trace_info, recorded, 56, uint64_t);

FIELD(gmm_traced_storage, size, 0, size_t);
FIELD(gmm_traced_storage, device, 8, size_t);
FIELD(gmm_traced_storage, id_in_file, 16, uint64_t);
FIELD(gmm_traced_storage, id, 24, uint64_t);
FIELD(gmm_traced_storage, bytes, 32, uint64_t);
FIELD(gmm_traced_storage, first, 40, uint64_t);
FIELD(gmm_traced_storage, last, 48, uint64_t);
FIELD(gmm_traced_storage, offset, 56, uint64_t);
FIELD(gmm_traced_storage, made_by, 64, const char *);
FIELD(gmm_traced_storage, first_used_by, 72, const char *);
FIELD(gmm_traced_storage, last_used_by, 80, const char *);
VALUE(GMM_COUNTERS_MAX_SIZE, 1048576);

VALUE(GMM_COUNTER_HOST_RESERVED, 0);
VALUE(GMM_COUNTER_HOST_USED, 1);
VALUE(GMM_COUNTER_DEVICE_RESERVED, 2);
VALUE(GMM_COUNTER_DEVICE_USED, 3);
VALUE(GMM_COUNTER_REGISTERED, 4);
VALUE(GMM_COUNTER_REGISTRATION_HITS, 5);
VALUE(GMM_COUNTER_REGISTRATION_MISSES, 6);
VALUE(GMM_COUNTER_CAST_HITS, 7);
VALUE(GMM_COUNTER_CAST_MISSES, 8);
VALUE(GMM_COUNTER_GRAPH_HITS, 9);
VALUE(GMM_COUNTER_GRAPH_MISSES, 10);
VALUE(GMM_COUNTER_SHARED_HITS, 11);
VALUE(GMM_COUNTER_SHARED_MISSES, 12);
VALUE(GMM_COUNTER_LOADED, 13);
VALUE(GMM_COUNTER_SAVED, 14);
VALUE(GMM_COUNTER_LAUNCHES, 15);
VALUE(GMM_COUNTER_REFUSALS, 16);

FIELD(gmm_counters, size, 0, size_t);
FIELD(gmm_counters, pid, 8, uint64_t);
FIELD(gmm_counters, pid_ns, 16, uint64_t);
FIELD(gmm_counters, device, 24, char *);
FIELD(gmm_counters, values, 48, uint64_t *);

/* A declaration that differs from the header's is an error. */
const char *gmm_version(void);
int gmm_open(const struct gmm_opts *opts, struct gmm **out);
void gmm_close(struct gmm *gmm);
int gmm_query(struct gmm *gmm, struct gmm_info *info);
const char *gmm_last_error(void);
size_t gmm_escape(char *buf, size_t size, const char *text);
typedef uint64_t gmm_id;
int gmm_alloc(struct gmm *gmm, size_t size, const struct gmm_alloc_opts *opts, gmm_id *out);
int gmm_adopt(struct gmm *gmm, void *addr, size_t size, const struct gmm_adopt_opts *opts,
	      gmm_id *out);
int gmm_free(struct gmm *gmm, gmm_id id);
int gmm_check(struct gmm *gmm, gmm_id id);
int gmm_address(struct gmm *gmm, gmm_id id, void **out);
int gmm_lookup(struct gmm *gmm, const void *addr, gmm_id *id, uint64_t *offset);
int gmm_touch(struct gmm *gmm, gmm_id id);
int gmm_flush(struct gmm *gmm);
int gmm_storage_query(struct gmm *gmm, gmm_id id, struct gmm_storage_info *info);
int gmm_pool_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes);
int gmm_pool_trim(struct gmm *gmm, uint32_t place, uint64_t keep);
int gmm_pool_query(struct gmm *gmm, uint32_t place, struct gmm_pool_info *info);
int gmm_arena_create(struct gmm *gmm, const struct gmm_arena_opts *opts, struct gmm_arena **out);
void gmm_arena_destroy(struct gmm_arena *arena);
const char *gmm_dtype_name(uint32_t dtype);
uint32_t gmm_dtype_bits(uint32_t dtype);
int gmm_tensor_init(struct gmm_tensor *tensor, gmm_id id, uint32_t dtype, uint32_t ndim,
		    const int64_t *shape);
int gmm_tensor_alloc(struct gmm *gmm, uint32_t dtype, uint32_t ndim, const int64_t *shape,
		     const struct gmm_alloc_opts *opts, struct gmm_tensor *out);
uint64_t gmm_tensor_count(const struct gmm_tensor *tensor);
struct gmm_tensor *gmm_list_find(const struct gmm_list *list, const char *name);
void gmm_list_release(struct gmm_list *list);
int gmm_stream_create(struct gmm *gmm, const struct gmm_stream_opts *opts, struct gmm_stream **out);
int gmm_stream_destroy(struct gmm_stream *stream);
int gmm_stream_sync(struct gmm_stream *stream);
int gmm_copy(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src);
int gmm_put(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *bytes);
int gmm_fill(struct gmm_stream *stream, const struct gmm_tensor *dst, const void *element);
int gmm_kernel_register(struct gmm *gmm, const struct gmm_kernel_def *def, struct gmm_kernel **out);
int gmm_launch(struct gmm_stream *stream, struct gmm_kernel *kernel, uint64_t count,
	       const void *args, const struct gmm_list *tensors);
int gmm_stream_adopt(struct gmm *gmm, void *custream, struct gmm_stream **out);
int gmm_stream_handle(struct gmm_stream *stream, void **custream);
int gmm_stream_use(struct gmm_stream *stream, gmm_id id);
int gmm_event_record(struct gmm_stream *stream, struct gmm_event *out);
int gmm_stream_wait(struct gmm_stream *stream, const struct gmm_event *event);
int gmm_event_poll(const struct gmm_event *event);
int gmm_event_sync(const struct gmm_event *event);
int gmm_cast(struct gmm_stream *stream, const struct gmm_tensor *dst, const struct gmm_tensor *src,
	     const struct gmm_cast_opts *opts);
int gmm_cast_list(struct gmm_stream *stream, const struct gmm_list *dst, const struct gmm_list *src,
		  const struct gmm_cast_opts *opts);
int gmm_promote(const struct gmm_list *list, uint32_t *dtype);
int gmm_autocast_dtype(struct gmm *gmm, const struct gmm_list *list, uint32_t place, uint32_t low,
		       uint32_t *dtype);
int gmm_cast_cached(struct gmm_stream *stream, const struct gmm_list *src, uint32_t dtype,
		    const struct gmm_cast_opts *opts, struct gmm_list **out);
int gmm_autocast(struct gmm_stream *stream, const struct gmm_list *src, uint32_t place,
		 uint32_t dtype, const struct gmm_cast_opts *opts, struct gmm_list **out);
int gmm_cast_cache_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes);
int gmm_cast_cache_query(struct gmm *gmm, uint32_t place, struct gmm_cast_cache_info *info);
int gmm_checkpoint_open(const char *path, struct gmm_checkpoint **out);
int gmm_checkpoint_open_memory(const void *bytes, size_t size, struct gmm_checkpoint **out);
void gmm_checkpoint_close(struct gmm_checkpoint *checkpoint);
int gmm_checkpoint_entry(const struct gmm_checkpoint *checkpoint, size_t index,
			 struct gmm_entry *entry);
int gmm_checkpoint_find(const struct gmm_checkpoint *checkpoint, const char *name, size_t *index);
int gmm_checkpoint_metadata(const struct gmm_checkpoint *checkpoint, size_t index, const char **key,
			    const char **value, size_t *length);
int gmm_checkpoint_read(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t offset,
			void *buf, size_t size, uint32_t flags);
typedef int (*gmm_progress_fn)(void *arg, uint64_t done, uint64_t total);
int gmm_checkpoint_load(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			const struct gmm_load_opts *opts, struct gmm_list **out);
int gmm_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *opts,
	     struct gmm_list **out);
int gmm_checkpoint_load_into(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			     const struct gmm_list *tensors, const struct gmm_load_opts *opts);
int gmm_checkpoint_verify(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
			  const struct gmm_load_opts *opts);
int gmm_driver_query(struct gmm_driver_info *info);
int gmm_shared_measure(const struct gmm_shared_opts *opts, struct gmm_shared_room *room, char *path,
		       size_t path_size);
int gmm_save(struct gmm *gmm, const char *path, const struct gmm_list *tensors,
	     const struct gmm_save_opts *opts);
int gmm_save_memory(struct gmm *gmm, const struct gmm_list *tensors,
		    const struct gmm_save_opts *opts, void *buf, size_t *size);
int gmm_save_async(struct gmm_stream *stream, const char *path, const struct gmm_list *tensors,
		   const struct gmm_save_opts *opts, struct gmm_saving **out);
int gmm_saving_poll(struct gmm_saving *saving);
int gmm_saving_wait(struct gmm_saving *saving);
int gmm_writer_create(struct gmm *gmm, const char *path, const struct gmm_writer_entry *entries,
		      size_t count, const struct gmm_save_opts *opts, struct gmm_writer **out);
int gmm_writer_write(struct gmm_writer *writer, size_t index, const void *bytes, size_t size);
int gmm_writer_write_tensor(struct gmm_writer *writer, size_t index,
			    const struct gmm_tensor *tensor);
int gmm_writer_commit(struct gmm_writer *writer);
void gmm_writer_abort(struct gmm_writer *writer);
int gmm_shared_load(struct gmm *gmm, const char *path, const struct gmm_load_opts *load,
		    const struct gmm_shared_opts *opts, struct gmm_list **out);
int gmm_shared_query(const struct gmm_list *list, struct gmm_shared_info *info);
typedef void (*gmm_shared_fn)(void *arg, const struct gmm_shared_entry *entry);
int gmm_shared_list(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg);
int gmm_shared_remove(const char *path, const struct gmm_shared_opts *opts, gmm_shared_fn fn,
		      void *arg);
int gmm_shared_prune(const struct gmm_shared_opts *opts, gmm_shared_fn fn, void *arg);
int gmm_parse_size(const char *text, uint64_t *bytes);
int gmm_capture_begin(struct gmm_stream *stream);
int gmm_capture_scratch(struct gmm_stream *stream, uint32_t place, uint32_t dtype, uint32_t ndim,
			const int64_t *shape, struct gmm_tensor *out);
const char *gmm_role_name(uint32_t role);
int gmm_capture_end(struct gmm_stream *stream, const struct gmm_list *bindings,
		    const struct gmm_capture_opts *opts, struct gmm_graph **out);
int gmm_scratch_area_create(struct gmm *gmm, const struct gmm_scratch_area_opts *opts,
			    struct gmm_scratch_area **out);
void gmm_scratch_area_destroy(struct gmm_scratch_area *area);
void gmm_graph_destroy(struct gmm_graph *graph);
int gmm_graph_launch(struct gmm_graph *graph, struct gmm_stream *stream);
int gmm_graph_bind(struct gmm_graph *graph, const struct gmm_list *tensors,
		   const struct gmm_bind_opts *opts);
int gmm_graph_binding(struct gmm_graph *graph, size_t index, struct gmm_binding *binding);
int gmm_graph_query(struct gmm_graph *graph, struct gmm_graph_info *info);
int gmm_graph_output(struct gmm_graph *graph, const char *name, struct gmm_output *out);
int gmm_output_check(struct gmm *gmm, const struct gmm_output *output);
typedef void (*gmm_casualty_fn)(void *arg, const struct gmm_casualty *casualty);
int gmm_graph_check(struct gmm_graph *graph, gmm_casualty_fn fn, void *arg);
typedef void (*gmm_explain_fn)(void *arg, const char *key, const char *why);
int gmm_graph_cache_create(struct gmm *gmm, const struct gmm_graph_cache_opts *opts,
			   struct gmm_graph_cache **out);
void gmm_graph_cache_destroy(struct gmm_graph_cache *cache);
typedef int (*gmm_record_fn)(void *arg, struct gmm_stream *stream, const struct gmm_list *bindings);
int gmm_graph_cache_launch(struct gmm_graph_cache *cache, struct gmm_stream *stream,
			   const char *key, const struct gmm_list *bindings, gmm_record_fn record,
			   void *arg);
int gmm_graph_cache_query(struct gmm_graph_cache *cache, struct gmm_graph_cache_info *info);
int gmm_graphs_save(const struct gmm_graphs *graphs, const char *path,
		    const struct gmm_graph_save_opts *opts);
int gmm_graph_save(struct gmm_graph *graph, const char *path,
		   const struct gmm_graph_save_opts *opts);
int gmm_graphs_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		    struct gmm_graphs **out);
void gmm_graphs_release(struct gmm_graphs *graphs);
int gmm_graph_load(struct gmm *gmm, const char *path, const struct gmm_graph_load_opts *opts,
		   struct gmm_graph **out);
int gmm_graph_import(struct gmm *gmm, void *cugraph, const struct gmm_list *bindings,
		     const struct gmm_import_opts *opts, struct gmm_graph **out);
int gmm_trace_open(const char *path, const struct gmm_trace_opts *opts, struct gmm_trace **out);
void gmm_trace_close(struct gmm_trace *trace);
const char *gmm_trace_warning(const struct gmm_trace *trace, size_t index);
int gmm_trace_figures(const struct gmm_trace *trace, size_t device,
		      struct gmm_traced_figures *figures);
int gmm_trace_query(const struct gmm_trace *trace, struct gmm_trace_info *info);
int gmm_trace_storage(const struct gmm_trace *trace, size_t index,
		      struct gmm_traced_storage *storage);
int gmm_trace_fix(const struct gmm_trace *trace, const char *path);
int gmm_trace_start(const char *path);
int gmm_trace_stop(void);
int gmm_counters_parse(const void *bytes, size_t size, struct gmm_counters *counters);
