// SPDX-License-Identifier: MIT
/* The cast cache's table: lookup, LRU eviction within the budget, and statistics. */
#include "core/opts.h"
#include "pool/pool.h"
#include "tensor/cast_cache.h"
#include "tensor/tensor.h"

struct cast_account {
	uint64_t limit; /* 0 for the default */
	uint64_t results, bytes; /* not counting those that are pending free */
	uint64_t misses;
	_Atomic uint64_t hits;
	struct list idle; /* least recently used first; a graph may have bound some since */
};

struct cast_cache {
	struct context_child child;
	struct gmm *gmm;
	struct span *index;
	struct list all, pending_free;
	atomic_bool has_pending_free; /* may be read without the lock */
	struct cast_account accounts[2];
};

static struct cast_account *account_of(const struct cast_result *result)
{
	return &result->table->accounts[result->key.place];
}

/* Caller holds gmm.observer_lock, as for all down to look_up(). */
static uint64_t budget(const struct cast_cache *table, enum gmm_place place)
{
	uint64_t limit = table->accounts[place].limit;

	return limit ? limit : table->gmm->pools[place]->limit / 4;
}

static bool is_held(const struct cast_result *result)
{
	const struct storage *s = result->on_result.storage;

	return result->refs || (s && storage_has_users(s));
}

/* Moves @result to the list that matches its state. */
static void update_lists(struct cast_result *result)
{
	struct cast_account *account = account_of(result);

	if (result->pending_free)
		return;
	list_del(&result->link);
	if (is_held(result))
		return;
	if (result->cached) {
		list_add_tail(&result->link, &account->idle);
		return;
	}
	result->pending_free = true;
	account->results--;
	account->bytes -= result->bytes;
	list_add_tail(&result->link, &result->table->pending_free);
	result->table->has_pending_free = true;
}

static void uncache(struct cast_result *result)
{
	if (result->cached)
		span_remove(&result->table->index, &result->node);
	result->cached = false;
	update_lists(result);
}

/* Evicts idle results until @extra more bytes fit in @limit. */
static void evict(struct cast_account *account, uint64_t extra, uint64_t limit)
{
	struct cast_result *oldest;

	while (account->bytes + extra > limit &&
	       (oldest = list_pop(&account->idle, struct cast_result, link)))
		if (!is_held(oldest))
			uncache(oldest);
}

static void enforce_budget(struct cast_cache *table)
{
	evict(&table->accounts[GMM_HOST], 0, budget(table, GMM_HOST));
	evict(&table->accounts[GMM_DEVICE], 0, budget(table, GMM_DEVICE));
}

/* If the storage is still observed, it is alive and only its registration has been renewed. */
static void source_changed(struct observer *observer, struct storage *s)
{
	if (!observer->storage)
		uncache(container_of(observer, struct cast_result, on_source));
}

static void result_changed(struct observer *observer, struct storage *s)
{
	if (!observer->storage)
		uncache(container_of(observer, struct cast_result, on_result));
}

static void result_unbound(struct observer *observer)
{
	struct cast_result *result = container_of(observer, struct cast_result, on_result);

	update_lists(result);
	enforce_budget(result->table);
}

static const struct observer_ops source_ops = { .notify = source_changed };
static const struct observer_ops result_ops = { .notify = result_changed,
						.user_detached = result_unbound };

const struct cast_key *cast_cache_key_of(const struct storage *s)
{
	const struct observer *observer;

	list_for_each_entry(observer, &s->observers, link) {
		if (observer->ops->is_user)
			break;
		if (observer->ops == &result_ops)
			return &container_of(observer, struct cast_result, on_result)->key;
	}
	return NULL;
}

/* Strides are not hashed, since that of a dimension of size 1 does not matter. */
static uint64_t hash_of(const struct cast_key *key)
{
	const struct gmm_tensor *source = &key->source;
	uint64_t hash = hash_u64(source->id) ^ hash_u64(source->offset + key->dtype);

	for (uint32_t i = 0; i < source->ndim; i++)
		hash = hash * 31 + source->shape[i];
	return hash >> 1;
}

/* Finds the result for @key, of any version of the source. */
static struct cast_result *look_up(struct cast_cache *table, const struct cast_key *key)
{
	uint64_t hash = hash_of(key);
	struct span *node;

	span_for_each(node, table->index, hash, hash + 1) {
		struct cast_result *result = container_of(node, struct cast_result, node);
		const struct cast_key *other = &result->key;

		if (other->source.id == key->source.id &&
		    other->source.offset == key->source.offset && other->dtype == key->dtype &&
		    other->flags == key->flags && tensor_same_layout(&other->source, &key->source))
			return result;
	}
	return NULL;
}

static void lock(struct cast_cache *table)
{
	pthread_mutex_lock(&table->gmm->observer_lock);
}

static void unlock(struct cast_cache *table)
{
	pthread_mutex_unlock(&table->gmm->observer_lock);
}

static void detach(struct cast_result *result)
{
	storage_unobserve(&result->on_source);
	storage_unobserve(&result->on_result);
	list_del(&result->sibling);
}

/* Takes the whole list at once, since otherwise each gmm_free() would recurse into this. */
static void tidy(struct cast_cache *table)
{
	struct cast_result *result;
	struct list pending_free;

	if (likely(!table->has_pending_free))
		return;
	list_init(&pending_free);
	lock(table);
	list_move_all(&table->pending_free, &pending_free);
	table->has_pending_free = false;
	list_for_each_entry(result, &pending_free, link)
		detach(result);
	unlock(table);

	while ((result = list_pop(&pending_free, struct cast_result, link))) {
		gmm_free(table->gmm, result->tensor.id);
		free(result);
	}
}

static void unlock_and_tidy(struct cast_cache *table)
{
	unlock(table);
	tidy(table);
}

static void shrink(struct gmm *gmm, enum gmm_place place, enum reclaim_level level)
{
	struct cast_cache *table = load_acquire(&gmm->cast_cache);

	if (level == RECLAIM_CACHES) {
		lock(table);
		evict(&table->accounts[place], 0, 0);
		unlock(table);
	}
	if (level != RECLAIM_WAIT)
		tidy(table);
}

struct cast_result *cast_cache_lookup(struct cast_cache *table, const struct cast_key *key)
{
	struct cast_result *result;

	lock(table);
	result = look_up(table, key);
	if (result && result->key.version != key->version) {
		uncache(result);
		result = NULL;
	}
	if (result) {
		result->refs++;
		list_del(&result->link);
	}
	unlock_and_tidy(table);
	return result;
}

/* Does nothing if @id is stale. */
static void observe(struct cast_cache *table, gmm_id id, struct observer *observer)
{
	struct storage *s;

	if (storage_get(table->gmm, id, &s))
		return;
	lock(table);
	storage_observe(s, id, observer);
	unlock(table);
	storage_put(s);
}

int cast_cache_new_result(struct cast_cache *table, const struct cast_key *key,
			  struct gmm_stream *stream, struct cast_result **out)
{
	const struct gmm_alloc_opts opts = { sizeof(opts), "a cast's result", .place = key->place,
					     .stream = stream };
	const struct gmm_tensor *source = &key->source;
	struct cast_account *account = &table->accounts[key->place];
	struct gmm_tensor tensor;
	struct cast_result *result;
	uint64_t bytes;
	int ret = tensor_shape_bytes(key->dtype, source->ndim, source->shape, &bytes);

	if (ret)
		return ret;
	/* A result that is too large to be cached is no reason to evict the others. */
	bytes = pool_rounded(bytes);
	lock(table);
	if (bytes <= budget(table, key->place))
		evict(account, bytes, budget(table, key->place));
	unlock_and_tidy(table);

	result = malloc(sizeof(*result));
	ret = result ? gmm_tensor_alloc(table->gmm, key->dtype, source->ndim, source->shape, &opts,
					&tensor) :
		       no_memory();
	if (ret) {
		free(result);
		return ret;
	}
	*result = (struct cast_result){ table,
					*key,
					tensor,
					.bytes = bytes,
					.refs = 1,
					.on_source.ops = &source_ops,
					.on_result.ops = &result_ops };
	list_init(&result->link);

	lock(table);
	list_add(&result->sibling, &table->all);
	account->results++;
	account->bytes += bytes;
	unlock(table);
	observe(table, tensor.id, &result->on_result);
	*out = result;
	return 0;
}

void cast_cache_insert(struct cast_result *result)
{
	struct cast_cache *table = result->table;
	struct cast_result *duplicate;

	observe(table, result->key.source.id, &result->on_source);
	lock(table);
	account_of(result)->misses++;
	counter_add(table->gmm->counters, GMM_COUNTER_CAST_MISSES, 1);
	if (result->on_source.storage && result->bytes <= budget(table, result->key.place)) {
		duplicate = look_up(table, &result->key);
		if (duplicate)
			uncache(duplicate);
		result->node.start = hash_of(&result->key);
		result->node.end = result->node.start + 1;
		span_insert(&table->index, &result->node);
		result->cached = true;
	}
	unlock_and_tidy(table);
}

void cast_cache_remove(struct cast_result *result)
{
	lock(result->table);
	uncache(result);
	unlock(result->table);
}

void cast_cache_count_hit(struct cast_result *result)
{
	account_of(result)->hits++;
	counter_add(result->table->gmm->counters, GMM_COUNTER_CAST_HITS, 1);
}

void cast_cache_put(struct cast_cache *table, struct cast_result **results, size_t count)
{
	lock(table);
	for (size_t i = 0; i < count; i++)
		if (results[i] && !--results[i]->refs)
			update_lists(results[i]);
	enforce_budget(table);
	unlock_and_tidy(table);
}

/* Called by gmm_close(), which frees the results' storage itself. */
static void destroy(struct context_child *child)
{
	struct cast_cache *table = container_of(child, struct cast_cache, child);
	struct cast_result *result;

	table->gmm->shrinkers[SHRINKER_CAST_CACHE] = NULL;
	table->gmm->cast_cache = NULL;
	context_remove(table->gmm, child);
	lock(table);
	while ((result = list_pop(&table->all, struct cast_result, sibling))) {
		detach(result);
		free(result);
	}
	unlock(table);
	free(table);
}

/* Caller holds gmm.lock. The table is destroyed last, since lists and graphs refer to it. */
static struct cast_cache *create(struct gmm *gmm)
{
	struct cast_cache *table = malloc(sizeof(*table));

	if (!table)
		return NULL;
	*table = (struct cast_cache){ { .destroy = destroy }, gmm };
	list_init(&table->all);
	list_init(&table->pending_free);
	list_init(&table->accounts[GMM_HOST].idle);
	list_init(&table->accounts[GMM_DEVICE].idle);
	list_add_tail(&table->child.link, &gmm->children);
	store_release(&gmm->cast_cache, table);
	store_release(&gmm->shrinkers[SHRINKER_CAST_CACHE], shrink);
	return table;
}

int cast_cache_get(struct gmm *gmm, struct cast_cache **out)
{
	*out = load_acquire(&gmm->cast_cache);
	if (unlikely(!*out)) {
		*out = with_lock(&gmm->lock, gmm->cast_cache ? gmm->cast_cache : create(gmm));
	}
	return *out ? 0 : no_memory();
}

static int table_for(struct gmm *gmm, uint32_t place, struct cast_cache **table)
{
	return context_check(gmm) ?: check_place(place) ?: cast_cache_get(gmm, table);
}

int gmm_cast_cache_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes)
{
	struct cast_cache *table;
	int ret = table_for(gmm, place, &table);

	if (ret)
		return ret;
	lock(table);
	table->accounts[place].limit = bytes;
	enforce_budget(table);
	unlock_and_tidy(table);
	return 0;
}

int gmm_cast_cache_query(struct gmm *gmm, uint32_t place, struct gmm_cast_cache_info *theirs)
{
	struct gmm_cast_cache_info info = {};
	const struct cast_account *account;
	struct cast_cache *table;
	int ret = table_for(gmm, place, &table);

	if (ret)
		return ret;
	account = &table->accounts[place];
	lock(table);
	enforce_budget(table);
	info.limit = budget(table, place);
	info.results = account->results;
	info.bytes = account->bytes;
	info.hits = account->hits;
	info.misses = account->misses;
	unlock_and_tidy(table);
	return info_write(theirs, &info);
}
