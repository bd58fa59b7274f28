// SPDX-License-Identifier: MIT
#include "core/opts.h"
#include "pool/pool.h"
#include "tensor/cast_cache_table.h"
#include "tensor/tensor.h"

struct account {
	uint64_t limit; /* 0 for the default */
	uint64_t results, bytes; /* not counting the doomed */
	uint64_t misses;
	_Atomic uint64_t hits;
	struct list idle; /* least recently used first; a graph may have bound some since */
};

struct results {
	struct hoard hoard;
	struct dependant dependant;
	struct gmm *gmm;
	struct span *findable;
	struct list all, doomed;
	atomic_bool any_doomed; /* may be read without the lock */
	struct account accounts[2];
};

static struct account *account_of(const struct result *result)
{
	return &result->table->accounts[result->recipe.place];
}

/* Everything down to the first use of the lock runs under it. */
static uint64_t budget(const struct results *table, enum gmm_place place)
{
	uint64_t limit = table->accounts[place].limit;

	return limit ? limit : table->gmm->pools[place]->limit / 4;
}

static bool is_held(const struct result *result)
{
	const struct storage *s = result->on_itself.storage;

	return result->loans || (s && storage_is_kept(s));
}

/* Puts it in the list that its state calls for. */
static void refile(struct result *result)
{
	struct account *account = account_of(result);

	if (result->doomed)
		return;
	list_del(&result->link);
	if (is_held(result))
		return;
	if (result->findable) {
		list_add_tail(&result->link, &account->idle);
		return;
	}
	result->doomed = true;
	account->results--;
	account->bytes -= result->bytes;
	list_add_tail(&result->link, &result->table->doomed);
	result->table->any_doomed = true;
}

static void withdraw(struct result *result)
{
	if (result->findable)
		span_remove(&result->table->findable, &result->node);
	result->findable = false;
	refile(result);
}

/* Evicts until @room more bytes fit in @limit, or all that is left is held. */
static void evict(struct account *account, uint64_t room, uint64_t limit)
{
	struct result *oldest;

	while (account->bytes + room > limit &&
	       (oldest = list_pop(&account->idle, struct result, link)))
		if (!is_held(oldest))
			withdraw(oldest);
}

static void keep_to_budget(struct results *table)
{
	evict(&table->accounts[GMM_HOST], 0, budget(table, GMM_HOST));
	evict(&table->accounts[GMM_DEVICE], 0, budget(table, GMM_DEVICE));
}

/* A storage that is still observed has only had its registration renewed. */
static void source_changed(struct observer *observer, struct storage *s)
{
	if (!observer->storage)
		withdraw(container_of(observer, struct result, on_source));
}

static void result_changed(struct observer *observer, struct storage *s)
{
	if (!observer->storage)
		withdraw(container_of(observer, struct result, on_itself));
}

static void graph_let_go(struct observer *observer)
{
	struct result *result = container_of(observer, struct result, on_itself);

	refile(result);
	keep_to_budget(result->table);
}

static const struct observer_ops source_ops = { .notify = source_changed };
static const struct observer_ops result_ops = { .notify = result_changed, .let_go = graph_let_go };

const struct recipe *result_recipe(const struct storage *s)
{
	const struct observer *observer;

	list_for_each_entry(observer, &s->observers, link) {
		if (observer->ops->keeps)
			break;
		if (observer->ops == &result_ops)
			return &container_of(observer, struct result, on_itself)->recipe;
	}
	return NULL;
}

/* Strides are left out, since those of a dimension of size 1 mean nothing. */
static uint64_t hash_of(const struct recipe *recipe)
{
	const struct gmm_tensor *source = &recipe->source;
	uint64_t hash = hash_u64(source->id) ^ hash_u64(source->offset + recipe->dtype);

	for (uint32_t i = 0; i < source->ndim; i++)
		hash = hash * 31 + source->shape[i];
	return hash >> 1;
}

/* Whatever its version is. */
static struct result *look_up(struct results *table, const struct recipe *recipe)
{
	uint64_t hash = hash_of(recipe);
	struct span *node;

	span_for_each(node, table->findable, hash, hash + 1) {
		struct result *result = container_of(node, struct result, node);
		const struct recipe *its = &result->recipe;

		if (its->source.id == recipe->source.id &&
		    its->source.offset == recipe->source.offset && its->dtype == recipe->dtype &&
		    its->flags == recipe->flags && same_layout(&its->source, &recipe->source))
			return result;
	}
	return NULL;
}

static void lock(struct results *table)
{
	pthread_mutex_lock(&table->gmm->observer_lock);
}

static void unlock(struct results *table)
{
	pthread_mutex_unlock(&table->gmm->observer_lock);
}

static void detach(struct result *result)
{
	storage_unobserve(&result->on_source);
	storage_unobserve(&result->on_itself);
	list_del(&result->sibling);
}

/* All are taken at once, or each gmm_free() would call this for the next, a level deeper. */
static void tidy(struct hoard *hoard)
{
	struct results *table = container_of(hoard, struct results, hoard);
	struct result *result;
	struct list doomed;

	if (likely(!table->any_doomed))
		return;
	list_init(&doomed);
	lock(table);
	list_move_all(&table->doomed, &doomed);
	table->any_doomed = false;
	list_for_each_entry(result, &doomed, link)
		detach(result);
	unlock(table);

	while ((result = list_pop(&doomed, struct result, link))) {
		gmm_free(table->gmm, result->tensor.id);
		free(result);
	}
}

static void unlock_and_tidy(struct results *table)
{
	unlock(table);
	tidy(&table->hoard);
}

static void give_up(struct hoard *hoard, enum gmm_place place)
{
	struct results *table = container_of(hoard, struct results, hoard);

	lock(table);
	evict(&table->accounts[place], 0, 0);
	unlock_and_tidy(table);
}

struct result *result_find(struct results *table, const struct recipe *recipe)
{
	struct result *result;

	lock(table);
	result = look_up(table, recipe);
	if (result && result->recipe.version != recipe->version) {
		withdraw(result);
		result = NULL;
	}
	if (result) {
		result->loans++;
		list_del(&result->link);
	}
	unlock_and_tidy(table);
	return result;
}

/* Does nothing if the storage is dead. */
static void observe(struct results *table, gmm_id id, struct observer *observer)
{
	struct storage *s;

	if (storage_get(table->gmm, id, &s))
		return;
	lock(table);
	storage_observe(s, id, observer);
	unlock(table);
	storage_put(s);
}

int result_create(struct results *table, const struct recipe *recipe, struct gmm_stream *stream,
		  struct result **out)
{
	const struct gmm_alloc_opts opts = { sizeof(opts), "a cast's result",
					     .place = recipe->place, .stream = stream };
	const struct gmm_tensor *source = &recipe->source;
	struct account *account = &table->accounts[recipe->place];
	struct gmm_tensor tensor;
	struct result *result;
	uint64_t bytes;
	int ret = shape_bytes(recipe->dtype, source->ndim, source->shape, &bytes);

	if (ret)
		return ret;
	/* One that will not be kept is no reason to evict the others. */
	bytes = pool_rounded(bytes);
	lock(table);
	if (bytes <= budget(table, recipe->place))
		evict(account, bytes, budget(table, recipe->place));
	unlock_and_tidy(table);

	result = malloc(sizeof(*result));
	ret = result ? gmm_tensor_alloc(table->gmm, recipe->dtype, source->ndim, source->shape,
					&opts, &tensor) :
		       no_memory();
	if (ret) {
		free(result);
		return ret;
	}
	*result = (struct result){ table,
				   *recipe,
				   tensor,
				   .bytes = bytes,
				   .loans = 1,
				   .on_source.ops = &source_ops,
				   .on_itself.ops = &result_ops };
	list_init(&result->link);

	lock(table);
	list_add(&result->sibling, &table->all);
	account->results++;
	account->bytes += bytes;
	unlock(table);
	observe(table, tensor.id, &result->on_itself);
	*out = result;
	return 0;
}

void result_publish(struct result *result)
{
	struct results *table = result->table;
	struct result *rival;

	observe(table, result->recipe.source.id, &result->on_source);
	lock(table);
	account_of(result)->misses++;
	counter_add(table->gmm->counters, GMM_COUNTER_CAST_MISSES, 1);
	if (result->on_source.storage && result->bytes <= budget(table, result->recipe.place)) {
		rival = look_up(table, &result->recipe);
		if (rival)
			withdraw(rival);
		result->node.start = hash_of(&result->recipe);
		result->node.end = result->node.start + 1;
		span_insert(&table->findable, &result->node);
		result->findable = true;
	}
	unlock_and_tidy(table);
}

void result_withdraw(struct result *result)
{
	lock(result->table);
	withdraw(result);
	unlock(result->table);
}

void result_count_hit(struct result *result)
{
	account_of(result)->hits++;
	counter_add(result->table->gmm->counters, GMM_COUNTER_CAST_HITS, 1);
}

void results_return(struct results *table, struct result **results, size_t count)
{
	lock(table);
	for (size_t i = 0; i < count; i++)
		if (results[i] && !--results[i]->loans)
			refile(results[i]);
	keep_to_budget(table);
	unlock_and_tidy(table);
}

/* The context is closing, and takes the storages along. */
static void destroy(struct dependant *dependant)
{
	struct results *table = container_of(dependant, struct results, dependant);
	struct result *result;

	table->gmm->hoard = NULL;
	context_remove(table->gmm, dependant);
	lock(table);
	while ((result = list_pop(&table->all, struct result, sibling))) {
		detach(result);
		free(result);
	}
	unlock(table);
	free(table);
}

/* Under gmm.lock. It goes after every other dependant, since loans and graphs give back to it. */
static struct hoard *create(struct gmm *gmm)
{
	struct results *table = malloc(sizeof(*table));

	if (!table)
		return NULL;
	*table = (struct results){ { tidy, give_up }, { .destroy = destroy }, gmm };
	list_init(&table->all);
	list_init(&table->doomed);
	list_init(&table->accounts[GMM_HOST].idle);
	list_init(&table->accounts[GMM_DEVICE].idle);
	list_add_tail(&table->dependant.link, &gmm->dependants);
	store_release(&gmm->hoard, &table->hoard);
	return &table->hoard;
}

int results_of(struct gmm *gmm, struct results **out)
{
	struct hoard *hoard = load_acquire(&gmm->hoard);

	if (unlikely(!hoard)) {
		pthread_mutex_lock(&gmm->lock);
		hoard = gmm->hoard ? gmm->hoard : create(gmm);
		pthread_mutex_unlock(&gmm->lock);
	}
	if (!hoard)
		return no_memory();
	*out = container_of(hoard, struct results, hoard);
	return 0;
}

static int table_for(struct gmm *gmm, uint32_t place, struct results **table)
{
	int ret = context_check(gmm);

	if (!ret)
		ret = check_place(place);
	return ret ? ret : results_of(gmm, table);
}

int gmm_cast_cache_set_limit(struct gmm *gmm, uint32_t place, uint64_t bytes)
{
	struct results *table;
	int ret = table_for(gmm, place, &table);

	if (ret)
		return ret;
	lock(table);
	table->accounts[place].limit = bytes;
	keep_to_budget(table);
	unlock_and_tidy(table);
	return 0;
}

int gmm_cast_cache_query(struct gmm *gmm, uint32_t place, struct gmm_cast_cache_info *theirs)
{
	struct gmm_cast_cache_info info;
	const struct account *account;
	struct results *table;
	int ret = table_for(gmm, place, &table);

	if (ret)
		return ret;
	account = &table->accounts[place];
	lock(table);
	keep_to_budget(table);
	info = (struct gmm_cast_cache_info){ 0,
					     budget(table, place),
					     account->results,
					     account->bytes,
					     account->hits,
					     account->misses };
	unlock_and_tidy(table);
	return info_write(theirs, &info);
}
