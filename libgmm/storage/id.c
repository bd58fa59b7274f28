// SPDX-License-Identifier: MIT
#include "storage/id.h"

struct chunk {
	struct chunk *next;
	struct storage slots[ID_CHUNK_SLOTS] __attribute__((aligned(64)));
};

struct storage *_Atomic id_chunks[ID_CHUNKS];
unsigned int id_fork_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards these */
static struct list free_slots = { &free_slots, &free_slots };
static struct chunk *chunks; /* inherited ones too, or leak checkers would miss them */
static uint64_t next_index = 1;

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void in_parent(void)
{
	pthread_mutex_unlock(&lock);
}

/*
 * The child starts a new chunk and unhooks the others. Its parent's ids then
 * miss in the table, so gmm_check() needs no test for a fork on its fast path.
 */
static void in_child(void)
{
	next_index = align_up(next_index, ID_CHUNK_SLOTS);
	for (size_t i = 0; i < next_index / ID_CHUNK_SLOTS; i++)
		store_relaxed(&id_chunks[i], NULL);
	list_init(&free_slots);
	id_fork_count++;
	pthread_mutex_unlock(&lock);
}

static int atfork_error;

static void hook_fork(void)
{
	atfork_error = pthread_atfork(before_fork, in_parent, in_child);
}

int id_init(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, hook_fork);
	return atfork_error ? no_memory() : 0;
}

static int add_chunk(size_t index)
{
	struct chunk *chunk = aligned_alloc(_Alignof(struct chunk), sizeof(*chunk));

	if (!chunk)
		return no_memory();
	for (size_t i = 0; i < ID_CHUNK_SLOTS; i++) {
		chunk->slots[i] = (struct storage){ .id = index * ID_CHUNK_SLOTS + i };
		list_init(&chunk->slots[i].observers);
	}
	/* Or id 0 would match the 0 that stands for "dead". */
	if (!index)
		chunk->slots[0].live = UINT64_MAX;
	chunk->next = chunks;
	chunks = chunk;
	store_release(&id_chunks[index], chunk->slots);
	return 0;
}

static int take_new(struct storage **out)
{
	int ret;

	if (next_index == ID_GENERATION)
		return fail(-ENOMEM, "a process can have %lu storages at once", ID_GENERATION - 1);
	ret = id_slot(next_index) ? 0 : add_chunk(next_index / ID_CHUNK_SLOTS);
	if (!ret)
		*out = id_slot(next_index++);
	return ret;
}

int id_take(struct storage **out)
{
	int ret = 0;

	pthread_mutex_lock(&lock);
	*out = list_pop(&free_slots, struct storage, link);
	if (!*out)
		ret = take_new(out);
	pthread_mutex_unlock(&lock);
	return ret;
}

void id_return(struct storage *s)
{
	if (id_exhausted(s))
		return;
	pthread_mutex_lock(&lock);
	list_add(&s->link, &free_slots);
	pthread_mutex_unlock(&lock);
}

/* Returns whether the slot was still in use. */
static bool forget(struct gmm *gmm, struct storage *s)
{
	struct notes notes = {};
	bool in_use = false;

	/* A slot that @gmm has returned may be taken by another context at any moment. */
	spin_lock(&s->lock);
	if (s->gmm == gmm) {
		notes = (struct notes){ s->label, s->origin };
		s->label = s->origin = NULL;
		in_use = s->holds;
		s->holds = 0;
		s->freed = true;
		list_init(&s->observers);
		s->live = 0;
		s->gmm = NULL;
	}
	spin_unlock(&s->lock);
	notes_release(&notes);
	return in_use;
}

void id_forget(struct gmm *gmm)
{
	for (size_t i = 0; i < ID_CHUNKS; i++) {
		struct storage *chunk = load_acquire(&id_chunks[i]);

		for (size_t j = 0; chunk && j < ID_CHUNK_SLOTS; j++)
			if (load_relaxed(&chunk[j].gmm) == gmm && forget(gmm, &chunk[j]))
				id_return(&chunk[j]);
	}
}
