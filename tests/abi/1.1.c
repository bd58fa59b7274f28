// SPDX-License-Identifier: GPL-2.0
/* The constants, layouts and declarations that 1.1 added. This file never changes. */
#include "1.0.c" /* NOLINT(bugprone-suspicious-include) */

VALUE(GMM_OPEN_EXPORTABLE, 8);
VALUE(GMM_OPEN_RDMA, 16);

VALUE(GMM_MAPPED, 5);

FIELD(gmm_arena_opts, flags, 24, uint32_t);

VALUE(GMM_ENTRY_COPY, 8);
VALUE(GMM_ENTRY_CRC32, 16);

FIELD(gmm_entry, file_offset, 80, uint64_t);
FIELD(gmm_entry, data_index, 88, size_t);

VALUE(GMM_STORE_OWN_THREAD, 1);

FIELD(gmm_store, size, 0, size_t);
FIELD(gmm_store, arg, 8, void *);
FIELD(gmm_store, open, 16, int (*)(void *arg, const char *path, void **file, uint64_t *bytes));
FIELD(gmm_store, read, 24, int (*)(void *arg, void *file, void *buf, size_t size, uint64_t offset));
FIELD(gmm_store, close, 32, void (*)(void *arg, void *file));
FIELD(gmm_store, describe, 40, const char *(*)(void *arg));
FIELD(gmm_store, stop, 48, const int *);
FIELD(gmm_store, depth, 56, uint32_t);
FIELD(gmm_store, flags, 60, uint32_t);

VALUE(GMM_LOAD_DIRECT, 32);
VALUE(GMM_LOAD_MAP, 64);
VALUE(GMM_LOAD_ONE_PASS, 128);

VALUE(GMM_EXEMPT_NONE, 0);
VALUE(GMM_EXEMPT_DTYPE, 1);
VALUE(GMM_EXEMPT_QUANTIZED, 2);
VALUE(GMM_EXEMPT_STATE, 3);

FIELD(gmm_load_opts, dtypes, 64, const uint32_t *);

FIELD(gmm_loader_opts, size, 0, size_t);
FIELD(gmm_loader_opts, budget, 8, uint64_t);

VALUE(GMM_SHARED_DEVICE, 2);

FIELD(gmm_shared_info, holders, 40, uint32_t);
FIELD(gmm_shared_info, has_builder, 44, uint32_t);

FIELD(gmm_shared_entry, device, 56, const char *);
FIELD(gmm_shared_entry, holders, 64, const uint32_t *);
FIELD(gmm_shared_entry, nr_holders, 72, size_t);

VALUE(GMM_SAVE_TIES_ONCE, 8);

FIELD(gmm_save_opts, index_extras, 64, const char *);

FIELD(gmm_registration, addr, 0, void *);
FIELD(gmm_registration, bytes, 8, size_t);
FIELD(gmm_registration, cookie, 16, void *);
FIELD(gmm_registration, access, 24, uint64_t);
SIZE(gmm_registration, 32);

VALUE(GMM_RCACHE_EXCLUSIVE, 1);
VALUE(GMM_RCACHE_REQUIRE_MODULE, 2);

FIELD(gmm_rcache_opts, size, 0, size_t);
FIELD(gmm_rcache_opts, reg, 8, gmm_register_fn);
FIELD(gmm_rcache_opts, dereg, 16, gmm_deregister_fn);
FIELD(gmm_rcache_opts, arg, 24, void *);
FIELD(gmm_rcache_opts, label, 32, const char *);
FIELD(gmm_rcache_opts, max_bytes, 40, uint64_t);
FIELD(gmm_rcache_opts, max_count, 48, uint64_t);
FIELD(gmm_rcache_opts, max_merged, 56, uint64_t);
FIELD(gmm_rcache_opts, flags, 64, uint32_t);

FIELD(gmm_rcache_info, size, 0, size_t);
FIELD(gmm_rcache_info, count, 8, uint64_t);
FIELD(gmm_rcache_info, bytes, 16, uint64_t);
FIELD(gmm_rcache_info, misses, 24, uint64_t);
FIELD(gmm_rcache_info, merges, 32, uint64_t);
FIELD(gmm_rcache_info, evictions, 40, uint64_t);
FIELD(gmm_rcache_info, invalidations, 48, uint64_t);
FIELD(gmm_rcache_info, module_abi, 56, uint32_t);
FIELD(gmm_rcache_info, pins, 60, uint32_t);

VALUE(GMM_KEEP, 0);
VALUE(GMM_DISCARD, 1);
VALUE(GMM_UNUSED, 2);

FIELD(gmm_sleep_opts, size, 0, size_t);
FIELD(gmm_sleep_opts, keep, 8, const struct gmm_list *);
FIELD(gmm_sleep_opts, discard, 16, const struct gmm_list *);
FIELD(gmm_sleep_opts, checkpoint, 24, const char *);
FIELD(gmm_sleep_opts, rest, 32, uint32_t);

FIELD(gmm_arena_info, size, 0, size_t);
FIELD(gmm_arena_info, generation, 8, uint64_t);
FIELD(gmm_arena_info, mapped, 16, uint64_t);
FIELD(gmm_arena_info, backups, 24, uint64_t);
FIELD(gmm_arena_info, copied, 32, uint64_t);
FIELD(gmm_arena_info, in_checkpoint, 40, uint64_t);
FIELD(gmm_arena_info, asleep, 48, uint32_t);

VALUE(GMM_FATE_MODIFIED, 8);

FIELD(gmm_extent, start, 0, uint64_t);
FIELD(gmm_extent, bytes, 8, uint64_t);
SIZE(gmm_extent, 16);

FIELD(gmm_operator, before, 0, void *const *);
FIELD(gmm_operator, nr_before, 8, size_t);
FIELD(gmm_operator, last, 16, void *);
FIELD(gmm_operator, memory, 24, const struct gmm_extent *);
FIELD(gmm_operator, nr_memory, 32, size_t);
SIZE(gmm_operator, 40);

FIELD(gmm_operators, each, 0, const struct gmm_operator *);
FIELD(gmm_operators, count, 8, size_t);
FIELD(gmm_operators, kernels, 16, const char *const *);
FIELD(gmm_operators, temporaries, 24, const struct gmm_extent *);
FIELD(gmm_operators, nr_temporaries, 32, size_t);
SIZE(gmm_operators, 40);

FIELD(gmm_import_opts, operators, 40, const struct gmm_operators *);

FIELD(gmm_traced_figures, resident_peak_bytes, 72, uint64_t);
FIELD(gmm_traced_figures, resident_peak_moment, 80, uint64_t);
FIELD(gmm_traced_figures, resident_peak_phase, 88, const char *);
FIELD(gmm_traced_figures, resident_peak_operator, 96, const char *);

FIELD(gmm_trace_info, added_nodes, 64, uint64_t);

FIELD(gmm_traced_storage, resident_first, 88, uint64_t);
FIELD(gmm_traced_storage, resident_last, 96, uint64_t);
FIELD(gmm_traced_storage, phase, 104, const char *);

int gmm_pool_purge(struct gmm *gmm, uint64_t keep);
int gmm_pool_reclaim(struct gmm *gmm, uint32_t place);
int gmm_list_digest(struct gmm *gmm, const struct gmm_list *list, uint64_t *out);
int gmm_copy_peer(struct gmm_stream *stream, const struct gmm_tensor *dst,
		  const struct gmm_tensor *src);
int gmm_device_sync(struct gmm *gmm);
int gmm_checkpoint_locate(const char *path, const char *variant, char *buf, size_t size);
int gmm_checkpoint_digest(const struct gmm_checkpoint *checkpoint, uint64_t *out);
int gmm_checkpoint_read_file(const struct gmm_checkpoint *checkpoint, uint64_t offset, void *buf,
			     size_t size, uint64_t *length);
int gmm_checkpoint_open_store(const struct gmm_store *store, const char *path,
			      struct gmm_checkpoint **out);
char *gmm_redact(const char *path, char *buf, size_t size);
int gmm_checkpoint_exemption(const struct gmm_checkpoint *checkpoint, size_t index,
			     uint32_t *exemption);
int gmm_checkpoint_read_cast(const struct gmm_checkpoint *checkpoint, size_t index, uint64_t first,
			     void *buf, size_t count, uint32_t dtype, uint32_t flags);
int gmm_loader_open(struct gmm *gmm, const struct gmm_checkpoint *checkpoint,
		    const struct gmm_load_opts *load, const struct gmm_loader_opts *opts,
		    struct gmm_loader **out);
int gmm_loader_next(struct gmm_loader *loader, int timeout_ms, struct gmm_list **out);
void gmm_loader_close(struct gmm_loader *loader);
int gmm_shared_describe(int fd, gmm_shared_fn fn, void *arg);
typedef int (*gmm_register_fn)(void *arg, struct gmm_registration *registration);
typedef void (*gmm_deregister_fn)(void *arg, const struct gmm_registration *registration);
int gmm_rcache_create(const struct gmm_rcache_opts *opts, struct gmm_rcache **out);
void gmm_rcache_destroy(struct gmm_rcache *cache);
int gmm_rcache_get(struct gmm_rcache *cache, void *addr, size_t size, uint64_t access,
		   const struct gmm_registration **out);
void gmm_rcache_put(struct gmm_rcache *cache, const struct gmm_registration *registration);
int gmm_rcache_flush(struct gmm_rcache *cache);
int gmm_rcache_query(struct gmm_rcache *cache, struct gmm_rcache_info *info);
int gmm_arena_sleep(struct gmm_arena *arena, const struct gmm_sleep_opts *opts);
int gmm_arena_wake(struct gmm_arena *arena);
int gmm_arena_check(struct gmm_arena *arena);
int gmm_check_access(struct gmm *gmm, const void *addr, size_t size, uint32_t access);
int gmm_arena_declare(struct gmm_arena *arena, const void *addr, size_t size);
int gmm_arena_pin_backups(struct gmm_arena *arena, const struct gmm_sleep_opts *opts);
int gmm_arena_release_backups(struct gmm_arena *arena);
int gmm_arena_register(struct gmm_arena *arena, gmm_id id, gmm_register_fn reg,
		       gmm_deregister_fn dereg, void *arg, const struct gmm_registration **out);
void gmm_arena_deregister(struct gmm_arena *arena, const struct gmm_registration *registration);
int gmm_arena_query(struct gmm_arena *arena, struct gmm_arena_info *info);
int gmm_graphs_describe(const char *path, const char *name, char **out);
int gmm_import_position(struct gmm *gmm, void *custream, void *const **nodes, size_t *count);
typedef void (*gmm_pointer_fn)(void *arg, const char *kernel, uint64_t addr, size_t param_size);
int gmm_import_list_pointers(struct gmm *gmm, void *cugraph, const struct gmm_operators *operators,
			     gmm_pointer_fn fn, void *arg);
