// SPDX-License-Identifier: MIT
/*
 * Keeps the verified blocks that reads have taken only a part of, since the next reads want the
 * rest. A block leaves once all of it has been taken, so a scan keeps about one for each of the
 * chunks that are side by side.
 */
#include "checkpoint/distributed/internal.h"
#include "core/fork.h"

#define BYTES_PER_CHUNK (8 * MIB)
#define MIN_BYTES (32 * MIB)
#define MAX_BYTES (256 * MIB)

struct cached_block {
	struct list lru, in_chunk;
	uint64_t at;
	size_t size, used;
	unsigned int users;
	bool ready;
	unsigned int generation; /* of the process that reads it */
	char data[];
};

/* One lock serves all caches, so that fork() can take it. It is never held during a read. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t read_ended = PTHREAD_COND_INITIALIZER;
/* Incremented in a child, where the parent's reads never end. */
static unsigned int generation;

DEFINE_FORK_LOCK(lock)

static void fork_child(void)
{
	generation++;
	pthread_cond_init(&read_ended, NULL);
	pthread_mutex_unlock(&lock);
}

static void handle_forks(void)
{
	pthread_atfork(fork_prepare, fork_parent, fork_child);
}

void distributed_cache_init(struct block_cache *cache, size_t width)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, handle_forks);
	list_init(&cache->lru);
	cache->limit = min_u64(max_u64(width * BYTES_PER_CHUNK, MIN_BYTES), MAX_BYTES);
}

void distributed_cache_clear(struct block_cache *cache)
{
	while (cache->bytes && !list_empty(&cache->lru))
		free(list_pop(&cache->lru, struct cached_block, lru));
}

int distributed_read_blocks(const struct entry *stored, uint64_t at, char *buf, size_t size)
{
	int ret = source_read(stored->shard->source, buf, size, stored->offset + at);

	for (size_t done = 0; done < size && !ret; done += CHUNK_SIZE)
		ret = entry_verify(stored, at + done, buf + done, min_u64(CHUNK_SIZE, size - done));
	return ret;
}

/* The caller of this and of the next three holds the lock. */
static void evict(struct block_cache *cache, struct cached_block *block)
{
	cache->bytes -= block->size;
	list_del(&block->lru);
	list_del(&block->in_chunk);
	free(block);
}

static void make_room(struct block_cache *cache, size_t size)
{
	struct list *link = cache->lru.next;

	while (link != &cache->lru && cache->bytes + size > cache->limit) {
		struct cached_block *block = container_of(link, struct cached_block, lru);

		link = link->next;
		if (!block->users)
			evict(cache, block);
	}
}

static struct cached_block *find(struct tensor_chunk *c, uint64_t at)
{
	struct cached_block *block;

	list_for_each_entry(block, &c->blocks, in_chunk)
		if (block->at == at && (block->ready || block->generation == generation))
			return block;
	return NULL;
}

/* Drops the lock meanwhile. */
static int read_new(struct block_cache *cache, struct tensor_chunk *c, uint64_t at,
		    struct cached_block **out)
{
	const size_t size = min_u64(CHUNK_SIZE, c->stored->size - at);
	struct cached_block *block;
	int ret;

	make_room(cache, size);
	block = malloc(sizeof(*block) + size);
	if (!block)
		return no_memory();
	*block = (struct cached_block){ .at = at, size, .users = 1, .generation = generation };
	list_add_tail(&block->lru, &cache->lru);
	list_add(&block->in_chunk, &c->blocks);
	cache->bytes += size;

	pthread_mutex_unlock(&lock);
	ret = distributed_read_blocks(c->stored, at, block->data, size);
	pthread_mutex_lock(&lock);
	block->ready = true;
	if (ret)
		evict(cache, block);
	else
		*out = block;
	pthread_cond_broadcast(&read_ended);
	return ret;
}

int distributed_get_block(struct block_cache *cache, struct tensor_chunk *c, uint64_t at,
			  struct cached_block **out, const char **data)
{
	int ret = 0;

	pthread_mutex_lock(&lock);
	while ((*out = find(c, at)) && !(*out)->ready)
		pthread_cond_wait(&read_ended, &lock);
	if (*out)
		(*out)->users++;
	else
		ret = read_new(cache, c, at, out);
	pthread_mutex_unlock(&lock);
	if (!ret)
		*data = (*out)->data;
	return ret;
}

void distributed_put_block(struct block_cache *cache, struct cached_block *block, size_t used)
{
	pthread_mutex_lock(&lock);
	block->used += used;
	list_del(&block->lru);
	list_add_tail(&block->lru, &cache->lru);
	if (!--block->users && block->used >= block->size)
		evict(cache, block);
	pthread_mutex_unlock(&lock);
}
